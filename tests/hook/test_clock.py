"""The clock alone, on sequences of events."""

import pytest

from tevent._session.clock import MOST_CALLS_IN_A_STEP, Clock
from tevent._session.rounds import MOST_UPDATES_IN_A_STEP, OptimizerTurn


class Steps:
    """Notes each boundary among the events: `|` where a step begins, and `.` where one ends.

    `call`, `free` and `eval` are calls with gradients, without, and as in validation; a `2` after
    them means the second model. The optimizers `a` and `b` are registered, and `x` and `y` found.
    """

    def __init__(self, models=1):
        self.models, self.places = range(models), []
        self.clock, self.seen, self.warnings, self.turns = Clock(self), [], {}, {}

    def _before_step(self, step):
        pass

    def _round_began(self):
        pass

    def _step_began(self):
        self.seen.append("|")
        self.places.append(f"{self.clock.step_mode[0]}{self.clock.train_step}")

    def _mode_settled(self):
        self.places[-1] = f"{self.clock.step_mode[0]}{self.clock.train_step}"

    def _step_ending(self):
        if self.event in ("end", "+a"):
            self.seen.append(".")

    def warn_once(self, key, message):
        self.warnings.setdefault(key, message)

    report_gap = warn_once

    def play(self, script):
        clock = self.clock
        for self.event in script.split():
            match event := self.event:
                case "call" | "free" | "eval" | "call2" | "free2" | "eval2":
                    clock.model_called(event[0] == "c", event[4:] or "1", event[0] == "e")
                case "back":
                    clock.backward_ended()
                case "+a" | "+b":
                    self.turns[event[1]] = clock.optimizer_added("SGD")
                    self.turns[event[1]].models = frozenset("1" if event == "+a" else "2")
                case "a>c":
                    self.turns["c"] = clock.optimizer_added("Adam", [self.turns["a"]])
                case "a" | "b" | "c" | "x" | "y":
                    clock.update_began(self.turns.setdefault(event, OptimizerTurn()))
                    clock.update_ended(self.turns[event])
                case "begin":
                    clock.step_named()
                case "end":
                    clock.end_step()
                case _:
                    clock.mode_named(event)
            self.seen.append(event)
        return " ".join(self.seen)


@pytest.mark.parametrize(
    "marked",
    [
        # Each call is a step.
        "| call back | call back",
        "| call | call back | eval",
        # With an optimizer, each update is.
        "+a | call back a | call back a",
        "+a | call back call back a | call back call back a",
        "+a | free call back a | free call back a",
        "+a +b | call back a b | call back a b",
        "+a +b | call back a call2 back b | call back a call2 back b",
        "+a +b | call2 call back a call back b | call2 call back a call back b",
        "+a +b | free2 call back a free2 call back a call2 call back b | free2",
        # No step waits for an optimizer that is not in use.
        "+a +b | call back a | call back a | call back a b | call back a b",
        "+a +b | call back a | call back a | call2 back b | call2 back b",
        # Finding an optimizer changes no step.
        "| call back | call back x | call back",
        # Validation has steps of its own, unless a loss is waiting for its result.
        "+a | call back a | eval | eval | call back a",
        "+a | call back a | call eval back a | call",
        # Evaluation counts calls again, and cuts a training step short.
        "+a TRAIN | call back a EVAL | eval | eval TRAIN | call back call back a",
        "+a TRAIN | call back EVAL | eval TRAIN | call back a",
        "+a | call back GLOBAL | call back a",
        "+a | call back TRAIN call back a",
        # Where calls go unseen, backward passes or updates count.
        "| back | back | back",
        "+a | back back a | back back a",
        "+a | call back a | back a | back a",
        "+a | a | a",
        # An optimizer that comes late, or takes over.
        "| call back . +a | call back a | call",
        "| call +a back a | call",
        "+a | call back a a>c | call back c | call",
        "+a | call back a>c c | call",
        # Once the script names a step, nothing else begins one.
        "| begin call back call back | begin call",
        "+a | begin call back a call back a | begin",
        "| call | begin call back back",
        # A trainer ends a step early.
        "| begin . end end call | begin",
        "+a | call back . end | call back a",
    ],
)
def test_steps_begin_at_the_marks(marked):
    steps = Steps()
    assert steps.play(marked.replace("|", "").replace(".", "")) == marked
    assert steps.clock.step == marked.count("|") - 1
    assert steps.warnings == {}


@pytest.mark.parametrize(
    "marked",
    [
        "| call call2 back | call call2 back",
        "| free2 call back | free2 call back",
        "| call call2 call2 back | eval eval2 eval2 | eval eval2",
        "| call call2 back | call call call2 back",
        "| call back | call2 back",
        "| call call2 | call call2",
        "| eval | eval | eval eval2",
    ],
)
def test_several_models_share_a_step(marked):
    assert Steps(models=2).play(marked.replace("|", "")) == marked


@pytest.mark.parametrize(
    ("script", "places"),
    [
        ("call back call back eval call", "T0 T1 E2 T2"),
        ("+a call back call back a eval eval call back a call", "T0 E1 E1 T1 T2"),
        ("+a +b call back a b call back a b call", "T0 T1 T2"),
        ("call back x call back call back x eval call", "T0 T1 T1 E2 T2"),
        ("call back x y call back x call back y call", "T0 T1 T1 T2"),
        ("call back x call back x call back y call back y call", "T0 T1 T2 T3 T4"),
        ("call back x call back y x call back y x call back y x call", "T0 T1 T2 T3 T4"),
        ("begin call back x call back x call back y begin", "T0 T1"),
        ("+a begin call back begin call back a begin eval begin call", "T0 T0 E1 T1"),
        ("GLOBAL call eval", "G0 G1"),
        ("TRAIN call eval EVAL call", "T0 T1 E2"),
    ],
)
def test_the_mode_and_the_train_step_of_each_step(script, places):
    (steps := Steps()).play(script)
    assert " ".join(steps.places) == places


def test_each_mode_counts_its_own_steps():
    steps = Steps()
    steps.play("call TRAIN call call EVAL eval TRAIN call PREDICT")
    assert steps.clock.counters == {
        "GLOBAL": 4,
        "TRAIN": 3,
        "EVAL": 0,
        "PREDICT": -1,
        "train_step": 4,
    }
    assert (steps.clock.step_mode, steps.clock.mode) == ("TRAIN", "PREDICT")


def test_steps_stop_waiting_for_an_idle_optimizer_until_it_updates():
    steps = Steps()
    steps.play("+a +b" + " free2 call back a" * (MOST_UPDATES_IN_A_STEP + 2))
    assert steps.clock.step == 2
    assert list(steps.warnings) == [("idle", 2)]
    assert steps.clock.train_step == MOST_UPDATES_IN_A_STEP + 1
    steps.play("call back b call back a call back a call")
    assert steps.clock.step == 4


def test_a_step_that_no_update_ends_gets_a_warning():
    steps = Steps()
    steps.play("+a call back a" + " call" * 3)
    assert "holds 3 calls" in steps.clock.doubt_about_last_step()
    steps.play("call " * MOST_CALLS_IN_A_STEP)
    assert list(steps.warnings) == ["no updates"]


def test_a_stopped_clock_begins_no_step():
    steps = Steps()
    steps.clock.is_stopped = True
    assert steps.play("call back begin") == "call back begin"
