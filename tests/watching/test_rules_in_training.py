import threading

import pytest

import tevent
from tests.rules.verdicts import losses, record
from tests.runs import eventually, every_step, record_steps, with_nan_at
from tests.store.faulty import faulty
from tevent._core.recorder import Request
from tevent._store.write import recent
from tevent.exceptions import RuleEvaluationConditionMet, StopTraining, TeventWarning
from tevent.rules import ExplodingTensor, LossSpike, Rule, StalledTrainingRule, invoke_rule


class Reader(Rule):
    """As written for smdebug: notes what it can read of `x` at each step."""

    def __init__(self, base_trial, back=0):
        super().__init__(base_trial, "")
        self.back, self.seen = back, {}

    def set_required_tensors(self, step):
        self.req_tensors.add("x", steps=[step])

    def invoke_at_step(self, step):
        tensor = self.base_trial.tensor("x")
        earlier = max(step - self.back, 0)
        self.seen[step] = tensor.value(earlier).mean(), tensor.reduction_value(earlier, "max")
        return False


@pytest.mark.parametrize(
    "rule",
    [
        ExplodingTensor,
        "ExplodingTensor:only_nan=true",
        {"name": "ExplodingTensor", "tensor_regex": "x"},
    ],
    ids=["class", "string", "mapping"],
)
def test_firings_are_stored_with_the_run_and_training_goes_on(out_dir, rule):
    with every_step(out_dir, rules=[rule]) as hook:
        with_nan_at(hook, 6, bad=[5])  # the last step, which only closing ends
        assert not hook.should_stop
    trial = tevent.create_trial(out_dir)
    assert [(f.rule, f.step, f.tensor, f.worker) for f in trial.firings()] == [
        ("ExplodingTensor", 5, "x", "worker_0")
    ]
    assert tevent.verify(out_dir).ok


def test_one_rule_object_runs_inside_training_and_then_on_the_finished_run(out_dir):
    rule = Reader(None)
    with every_step(out_dir, rules=rule) as hook:
        record_steps(hook, 4)
    inside, rule.seen = rule.seen, {}
    assert rule.base_trial.status == "finished"
    invoke_rule(rule, end_step=4)
    assert inside == rule.seen == {step: (step, step) for step in range(4)}


@pytest.mark.parametrize("size", [3, 300_000], ids=["inline", "staged"])
def test_a_rule_sees_each_step_while_the_store_takes_nothing(out_dir, size):
    open_again = threading.Event()

    def before_write(path):
        if "/meta/" not in path:
            open_again.wait()

    rule = Reader(None, back=2)
    hook = every_step(**faulty(out_dir, before_write), rules=[rule], flush_seconds=0.01)
    try:
        record_steps(hook, 6, size)
        assert rule.seen == {step: (max(step - 2, 0),) * 2 for step in range(5)}
        assert not [*out_dir.glob("*/*.parquet")]
    finally:
        open_again.set()
    hook.close()


@pytest.mark.slow
@pytest.mark.parametrize("superseding", [False, True])
def test_steps_and_values_that_left_memory_come_from_the_run(out_dir, monkeypatch, superseding):
    monkeypatch.setattr(recent, "MOST_BYTES", 200_000)
    rule = Reader(None, back=15)
    with every_step(out_dir, rules=[rule], max_buffer_bytes=64 << 10) as hook:
        for _ in range(30):
            record_steps(hook, 1, size=10_000)
            for _ in range(2 * superseding):  # the stored rows are then numbered otherwise
                hook.session.sink.record(Request("g", "gradient", replaces=True), 1.0)
            hook.flush()
        assert len(rule.base_trial.recent._recent) <= 5
        assert rule.base_trial.steps() == list(range(29))
        assert rule.base_trial.events().num_rows == 29 * (1 + superseding)
    assert rule.seen == {step: (max(step - 15, 0),) * 2 for step in range(30)}


def test_after_a_restart_a_rule_sees_the_steps_that_still_count(out_dir):
    with every_step(out_dir) as hook:
        record_steps(hook, 3)
        state = hook.state_dict()
        record_steps(hook, 5)
    rule = Reader(None, back=2)
    with every_step(out_dir, resume=True, rules=[rule]) as hook:
        hook.load_state_dict(state)
        record_steps(hook, 3, offset=100)
    assert rule.seen == {3: (1, 1), 4: (2, 2), 5: (103, 103)}


def test_going_back_hides_the_firings_of_the_abandoned_steps(out_dir):
    with every_step(out_dir, rules=[ExplodingTensor]) as hook:
        with_nan_at(hook, 3, bad=[1])
        state = hook.state_dict()
        with_nan_at(hook, 3, bad=[4])
        hook.load_state_dict(state)
        with_nan_at(hook, 3, bad=[5])
    assert [firing.step for firing in tevent.create_trial(out_dir).firings()] == [1, 5]


class Broken(Rule):
    def invoke_at_step(self, step):
        return 1 / 0


class Waiting(Rule):
    def invoke_at_step(self, step):
        self.base_trial.wait_for_steps([step + 1])


@pytest.mark.parametrize(("rule", "cause"), [(Broken, "ZeroDivision"), (Waiting, "WaitTimeout")])
def test_a_rule_that_fails_is_named_once_and_the_others_go_on(out_dir, rule, cause):
    stopping = ExplodingTensor(action_str="stoptraining")
    hook = every_step(out_dir, rules=[rule, stopping])
    with pytest.warns(TeventWarning, match=f"{rule.__name__} failed.*{cause}") as warned:  # noqa: SIM117
        with pytest.raises(StopTraining):
            with_nan_at(hook, 9, bad=[4])
    assert len(warned) == 1
    with pytest.warns(TeventWarning, match="cannot be evaluated"):
        hook.close()


def test_on_error_raise_lets_a_rules_error_through(out_dir):
    hook = every_step(out_dir, rules=[Broken], on_error="raise")
    with pytest.raises(ZeroDivisionError):
        record_steps(hook, 2)
    with pytest.warns(TeventWarning, match="cannot be evaluated"):
        hook.close()


def test_a_rule_without_its_data_says_what_to_save(out_dir):
    hook = record_steps(every_step(out_dir, rules=["VanishingGradient"]), 3)
    with pytest.warns(TeventWarning, match="VanishingGradient.*gradients"):
        hook.close()


@pytest.mark.slow
def test_it_says_so_long_before_the_end_of_a_long_run(out_dir):
    hook = every_step(out_dir, rules=["VanishingGradient"])
    with pytest.warns(TeventWarning, match="checked nothing so far.*gradients"):
        record_steps(hook, 1001)
    hook.close()


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (["ExplodingTensr"], "did you mean 'ExplodingTensor'"),
        (["ExplodingTensor:only_nans=1"], "only_nan"),
        ([3], "not 3"),
    ],
)
def test_a_wrong_rule_raises_before_anything_is_written(out_dir, rules, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tevent.Hook(out_dir, rules=rules)
    assert not out_dir.exists()


@pytest.mark.slow
def test_a_stall_is_noticed_while_the_training_thread_stands_still(out_dir):
    rule = StalledTrainingRule(threshold=0.2, stop_training_on_fire=True)
    with every_step(out_dir, rules=[rule], flush_seconds=0.05) as hook:
        record_steps(hook, 1)
        eventually(lambda: hook.should_stop)
    assert {f.rule for f in tevent.create_trial(out_dir).firings()} == {"StalledTrainingRule"}


def test_a_damaged_file_of_firings_is_named(out_dir):
    with every_step(out_dir, rules=[ExplodingTensor]) as hook:
        with_nan_at(hook, 2, bad=[0])
    (file,) = out_dir.glob("meta/firings/*")
    file.write_bytes(file.read_bytes().replace(b'"x"', b'"y"'))
    with pytest.warns(TeventWarning, match=file.name):
        assert tevent.create_trial(out_dir).firings() == []
    assert file.name in tevent.verify(out_dir).problems[0]


class OwnInvoke(Rule):
    """As smdebug's rules on something other than tensors."""

    acts = False

    def invoke_at_step(self, step):
        pass

    def invoke(self, step):
        if step == 2:
            if self.acts:
                self._actions.invoke()
                self.report["RuleTriggered"] += 1
            raise RuleEvaluationConditionMet(self.rule_name, step)


class Wrapping(Rule):
    def invoke_at_step(self, step):
        return step >= 2

    def invoke(self, step):
        if step < 3:
            super().invoke(step)


@pytest.mark.parametrize(("kind", "acts"), [(OwnInvoke, False), (OwnInvoke, True), (Wrapping, 0)])
def test_a_rules_own_invoke_is_called_and_its_firing_counts_once(out_dir, kind, acts):
    calls = []
    rule = kind(None, calls.append)
    rule.acts = acts
    with every_step(out_dir, rules=[rule]) as hook:
        record_steps(hook, 5)
    assert [firing.step for firing in tevent.create_trial(out_dir).firings()] == [2]
    assert len(calls) == rule.report["RuleTriggered"] == 1
    invoke_rule(rule, end_step=5)
    assert len(calls) == rule.report["RuleTriggered"] == 2


def test_a_callable_may_raise_the_stop(out_dir):
    def give_up(firing):
        raise StopTraining("enough", firing.step)

    hook = every_step(out_dir, rules=[ExplodingTensor(actions=give_up)])
    with pytest.raises(StopTraining, match="after step 1: .*enough"), hook:
        with_nan_at(hook, 5, bad=[1])


@pytest.mark.slow
@pytest.mark.parametrize(("is_told", "later"), [(True, [13, 25]), (False, [25])])
def test_a_spike_just_after_a_restart_has_a_baseline_unless_there_is_a_seam(
    out_dir, is_told, later
):
    with every_step(out_dir, rules=["LossSpike"]) as hook:
        state = record(hook, losses([1] * 12 + [9])).state_dict()
    with every_step(out_dir, resume=True, rules=[rule := LossSpike()]) as hook:
        if is_told:
            hook.load_state_dict(state)
        record(hook, losses([9] + [1] * 11 + [90]))
    assert [firing.step for firing in tevent.create_trial(out_dir).firings()] == [12, *later]
    assert rule.report["RuleTriggered"] == len(later)
