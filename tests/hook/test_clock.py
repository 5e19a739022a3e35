"""The clock alone, on sequences of events."""

import pytest

from tevent._session.clock import MOST_CALLS_IN_A_STEP, MOST_UPDATES_IN_A_STEP, Clock


class Steps:
    """Notes each boundary among the events: `|` where a step begins, and `.` where one ends."""

    def __init__(self):
        self.clock, self.seen, self.warnings, self.turns = Clock(self), [], {}, {}

    def _before_step(self, step):
        pass

    def _round_began(self):
        pass

    def _step_began(self):
        self.seen.append("|")

    def _step_ending(self):
        if self.event in ("end", "+a"):
            self.seen.append(".")

    def report_gap(self, key, message):
        pass

    def warn_once(self, key, message):
        self.warnings.setdefault(key, message)

    def play(self, script):
        clock = self.clock
        for self.event in script.split():
            match event := self.event:
                case "call" | "eval":
                    clock.model_called(with_gradients=event == "call")
                case "back":
                    clock.backward_ended()
                case "+a" | "+b":
                    self.turns[event[1]] = clock.optimizer_added("SGD")
                case "a>c":
                    self.turns["c"] = clock.optimizer_added("Adam", [self.turns["a"]])
                case "a" | "b" | "c":
                    clock.work_began()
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
        "+a | eval call back a | eval call back a",
        "+a +b | call back a call back b | call back a call back b",
        "+a +b | call back a call back a call back b | call",
        # Evaluation counts calls again, and cuts a training step short.
        "+a TRAIN | call back a EVAL | eval | eval TRAIN | call back call back a",
        "+a TRAIN | call back EVAL | eval TRAIN | call back a",
        "+a | call back TRAIN | call back a",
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


def test_each_mode_counts_its_own_steps():
    steps = Steps()
    steps.play("call TRAIN call call EVAL eval TRAIN call PREDICT")
    assert steps.clock.counters == {"GLOBAL": 4, "TRAIN": 2, "EVAL": 0, "PREDICT": -1}
    assert (steps.clock.step_mode, steps.clock.mode) == ("TRAIN", "PREDICT")


def test_steps_stop_waiting_for_an_idle_optimizer_until_it_updates():
    steps = Steps()
    steps.play("+a +b" + " call back a" * (MOST_UPDATES_IN_A_STEP + 2))
    assert steps.clock.step == 2
    assert list(steps.warnings) == [("idle", 2)]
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
