"""Custom rules as smdebug has them, `invoke_rule`, and the ways to name a rule."""

import pickle
import threading

import numpy as np
import pytest

import tevent
from tests.rules.verdicts import losses, record, recorded
from tests.runs import eventually, every_step, record_steps
from tevent.exceptions import (
    InsufficientInformationForRuleInvocation,
    NoMoreData,
    RuleEvaluationConditionMet,
    SMDebugError,
    StepUnavailable,
    StoreUnavailable,
    TensorUnavailable,
    TeventWarning,
)
from tevent.rules import (
    ExplodingTensor,
    LossNotDecreasing,
    LossSpike,
    RequiredTensors,
    Rule,
    StalledTrainingRule,
    VanishingGradient,
    invoke_rule,
)
from tevent.rules._builtin.base import BUILT_IN
from tevent.rules._driver import Driver
from tevent.rules._specs import check_spec, rule_from

NAN = float("nan")


class Above(Rule):
    def __init__(self, base_trial, limit=4.5, name="x", ahead=0):
        super().__init__(base_trial)
        self.limit, self.name, self.ahead, self.seen = float(limit), name, ahead, []

    def set_required_tensors(self, step):
        self.req_tensors.add(self.name, steps=[step + self.ahead])

    def invoke_at_step(self, step):
        self.seen.append(step)
        (tensor,) = self.req_tensors.get()
        return self._check(tensor.reduction_value(step + self.ahead, "mean"))

    def _check(self, mean):  # a likely name, which the engine must not take for its own
        return mean > self.limit


@pytest.fixture
def trial(out_dir):
    """Statistics of `x`, which holds the step, at steps 0, 2, 4, 6 and 8."""
    schedule, statistics = tevent.SaveConfig(save_interval=2), tevent.ReductionConfig()
    with tevent.Hook(out_dir, save_config=schedule, reduction_config=statistics) as hook:
        record_steps(hook, 10)
    return tevent.create_trial(out_dir)


def test_a_custom_rule_runs_on_statistics_and_its_report_is_kept(trial):
    rule = Above(trial)
    assert (rule.rule_name, rule.trials, rule.other_trials) == ("Above", [trial], None)
    assert invoke_rule(rule, end_step=9) is None
    assert rule.seen == [0, 2, 4, 6, 8]
    assert [rule.report[key] for key in ("RuleTriggered", "Violations", "Datapoints")] == [2, 2, 5]
    assert list(rule.report["Details"]) == ["step_6", "step_8"]
    assert [(f.rule, f.step) for f in tevent.create_trial(trial.path).firings()] == [
        ("Above", 6),
        ("Above", 8),
    ]
    assert trial.dynamic_refresh


@pytest.mark.parametrize("end_step", [None, 10])
def test_no_more_data_ends_a_range_that_the_run_does_not_fill(trial, end_step):
    rule = Above(trial)
    with pytest.raises(NoMoreData) as end:
        invoke_rule(rule, 3, end_step)
    assert (rule.seen, end.value.step, end.value.last_step) == ([4, 6, 8], 9, 8)


def test_raise_eval_cond_stops_at_the_first_firing(trial):
    rule = Above(trial)
    with pytest.raises(RuleEvaluationConditionMet) as met:
        invoke_rule(rule, raise_eval_cond=True)
    assert (met.value.rule_name, met.value.step, rule.seen[-1]) == ("Above", 6, 6)


def test_invoke(trial):
    rule = Above(trial)
    rule.invoke(4)
    for step, error in ((5, StepUnavailable), (6, RuleEvaluationConditionMet), (9, NoMoreData)):
        with pytest.raises(error):
            rule.invoke(step)
    with pytest.raises(TensorUnavailable):
        Above(trial, name="y").invoke(0)
    assert trial.dynamic_refresh


def test_skipped_steps_are_reported(trial):
    rule = Above(trial, ahead=2)
    invoke_rule(rule, end_step=9)
    assert rule.seen == [0, 2, 4, 6]
    assert rule.report["Details"]["skipped"]["last"] == 8
    with pytest.warns(TeventWarning, match="Above cannot be evaluated: no tensor named 'y'"):
        invoke_rule(Above(trial, name="y"), end_step=9)


def test_a_built_in_rule_without_data_raises_instead_of_ending(trial):
    with pytest.raises(InsufficientInformationForRuleInvocation, match="gradients"):
        invoke_rule(VanishingGradient(trial))


def test_a_rule_that_counts_for_itself_is_not_counted_twice(trial):
    class Counting(Above):
        def invoke_at_step(self, step):
            self.report["RuleTriggered"] += step > 4
            return step > 4

    invoke_rule(rule := Counting(trial), end_step=9)
    assert (rule.report["RuleTriggered"], rule.report["Violations"]) == (2, 2)


@pytest.mark.parametrize("method", ["invoke", "invoke_at_step"])
def test_a_rule_may_end_itself(trial, method):
    def judge(self, step):
        self.seen.append(step)
        if step == 2:
            raise RuleEvaluationConditionMet("R", 2, True)

    invoke_rule(rule := type("Ending", (Above,), {method: judge})(trial))
    assert rule.seen == ([0, 1, 2] if method == "invoke" else [0, 2])


def test_required_tensors(trial, tmp_path):
    other = recorded(tmp_path / "other", [{"x1": 1, "x2": 2}])
    required = RequiredTensors(trial, [other])
    steps = [0]
    required.add("x", steps)
    required.add("x", [2])
    required.add(r"x\d", steps, other, should_match_regex=True)
    required.add("nothing", steps, should_match_regex=True)
    required.fetch()
    assert (steps, required.get_tensor_steps("x")) == ([0], [0, 2])
    assert [t.name for t in required.get(other)] == list(required.get_names(other)) == ["x1", "x2"]
    required.clear()
    assert not required.get_names()


@pytest.mark.slow
def test_a_rule_written_for_smdebug_runs_unchanged(trial, run_python):
    script = """
        import sys
        import tevent.compat; tevent.compat.install()
        from smdebug.analysis.utils import no_refresh
        from smdebug.exceptions import RuleEvaluationConditionMet
        from smdebug.rules import RequiredTensors, RequiredTensorsForTrial
        from smdebug.rules.action import Actions
        from smdebug.rules.req_tensors import RequiredTensors
        from smdebug.rules.rule import Rule
        from smdebug.rules.rule_invoker import invoke_rule
        from smdebug.trials import create_trial

        class Large(Rule):
            def __init__(self, base_trial, threshold=3):
                super().__init__(base_trial, action_str="")
                self.threshold = float(threshold)

            def invoke_at_step(self, step):
                for name in self.base_trial.tensor_names(regex="x"):
                    if self.base_trial.tensor(name).reduction_value(step, "mean", abs=True) > self.threshold:
                        self.logger.info("%s is large", name)
                        return True

        try:
            invoke_rule(Large(create_trial(sys.argv[1])), raise_eval_cond=True)
        except RuleEvaluationConditionMet as met:
            print(met.step)
    """  # noqa: E501
    lines = run_python(script, trial.path).stdout.splitlines()
    assert "x is large" in lines[0] and "Large fired at step 4" in lines[1] and lines[2] == "4"


def test_a_subclass_may_refine_a_built_in_rule(out_dir):
    class Late(ExplodingTensor):
        def invoke_at_step(self, step):
            return super().invoke_at_step(step) if step else False

    trial = recorded(out_dir, [{"x": NAN}, {"x": 1.0}, {"x": NAN}])
    invoke_rule(Late(trial, only_nan="true"), end_step=3)
    assert [(f.rule, f.step, f.tensor) for f in trial.firings()] == [("Late", 2, "x")]


def test_going_on_after_a_raised_firing_keeps_the_baseline(out_dir):
    trial = recorded(out_dir, losses([9 if step in (12, 15) else 1 for step in range(20)]))
    rule, fired = LossSpike(trial), [-1]
    for _ in range(2):
        with pytest.raises(RuleEvaluationConditionMet) as met:
            invoke_rule(rule, fired[-1] + 1, raise_eval_cond=True)
        fired.append(met.value.step)
    assert (fired[1:], rule.report["RuleTriggered"]) == ([12, 15], 2)


@pytest.mark.slow
def test_a_rule_that_always_fires_is_thinned_out(out_dir):
    trial = recorded(out_dir, [{f"x{n}": NAN for n in range(12)}] * 130)
    rule, called = ExplodingTensor(trial, actions=lambda firing: called.append(firing.step)), []
    for step in range(130):
        Driver(trial, [rule]).feed([step])
    assert called == list(range(130))
    assert (rule.report["RuleTriggered"], rule.report["Violations"]) == (130, 130 * 12)
    assert [f.step for f in trial.firings()] == sorted([*range(32), 63, 127] * 10)
    assert len(list((out_dir / "meta/firings").iterdir())) == 34


def test_firings_that_cannot_be_stored_warn_once(trial, monkeypatch):
    def refuse(firings):
        raise StoreUnavailable("read-only")

    monkeypatch.setattr(trial._run, "store_firings", refuse)
    with pytest.warns(TeventWarning, match="could not be stored: read-only") as warned:
        invoke_rule(rule := Above(trial), end_step=9)
    assert (len(warned), rule.report["RuleTriggered"]) == (1, 2)


def following(rule):
    def follow():
        with pytest.raises(NoMoreData):
            invoke_rule(rule)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    return thread


def test_a_follower_checks_the_steps_that_a_restart_replaces(out_dir):
    hook = record(every_step(out_dir), losses([1] * 12))
    checkpoint = hook.state_dict()
    record(hook, losses([1] * 9)).flush()
    rule = LossSpike(tevent.create_trial(out_dir))
    follower = following(rule)
    eventually(lambda: rule.report["Datapoints"] == 10)
    hook.load_state_dict(checkpoint)
    record(hook, losses([1, 9, 1])).close()
    follower.join(30)
    assert [firing.step for firing in rule.base_trial.firings()] == [13]


@pytest.mark.slow
def test_a_stall_fires_once_while_it_lasts_and_stops_the_job(out_dir):
    hook = record_steps(every_step(out_dir, flush_seconds=0.05), 2)
    rule = StalledTrainingRule(tevent.create_trial(out_dir), "0.2", stop_training_on_fire="True")
    follower = following(rule)
    eventually(lambda: hook.should_stop)
    hook.close()
    follower.join(30)
    (firing,) = rule.base_trial.firings()
    assert firing.value > firing.threshold == 0.2 and firing.worker == "worker_0"


@pytest.mark.slow
def test_the_step_that_a_crash_cut_short_is_checked(out_dir, run_python):
    script = """
        import os, sys
        from tests.runs import every_step, record_steps
        hook = record_steps(every_step(sys.argv[1]), 6)
        hook.save_tensor("y", float("nan"))
        hook.flush()
        os._exit(0)
    """
    run_python(script, out_dir)
    trial = tevent.create_trial(out_dir)
    assert trial.steps()[-1] == 4
    for rule in (ExplodingTensor(trial), Above(trial), StalledTrainingRule(trial)):
        with pytest.raises(RuleEvaluationConditionMet, match="step 5"):
            invoke_rule(rule, raise_eval_cond=True)
    assert "died without closing" in trial.firings()[-1].message


def test_the_ways_to_name_a_rule(trial, tmp_path):
    rule = rule_from(r"AllZero: tensor_regex=a{1,2},b:c , collection_names=x,y,threshold=5", trial)
    assert (rule.tensor_regex, rule.collection_names) == (["a{1,2}", "b:c"], ["x", "y"])
    assert rule_from({"name": "LossNotDecreasing", "mode": "train"}, trial).mode.name == "TRAIN"
    assert rule_from(Above, trial).base_trial is trial
    assert rule_from("tevent.rules.LossSpike:window=20", trial).window == 20
    path = tmp_path / "mine.py"
    path.write_text(
        "from tevent.rules import Rule\n"
        "class Mine(Rule):\n"
        "    def __init__(self, trial, action_str, k):\n"
        "        super().__init__(trial, action_str)\n"
        "        self.k = k\n"
        "    def invoke_at_step(self, step): pass\n"
    )
    assert rule_from(f"{path}:Mine:k=3", trial).k == "3"
    with pytest.raises(SMDebugError, match="needs the parameter k"):
        check_spec(f"{path}:Mine")


def test_a_rule_object_begins_anew_on_another_trial(trial, tmp_path):
    rule = ExplodingTensor()
    with pytest.raises(SMDebugError, match="has no trial"):
        invoke_rule(rule)
    invoke_rule(rule_from(rule, recorded(tmp_path / "bad", [{"y": NAN}])), end_step=1)
    assert rule.report["RuleTriggered"] == 1
    invoke_rule(rule_from(rule, trial), end_step=9)
    assert (rule.report["RuleTriggered"], rule.report["Datapoints"]) == (0, 5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ExplodingTensors", "did you mean 'ExplodingTensor'"),
        ("LossSpike:treshold=3", "did you mean 'threshold'"),
        ("LossSpike:threshold", "must read NAME:key=value"),
        ("LossSpike:window=3,window=4", "gives window twice"),
        ("LossSpike:threshold=nan", "LossSpike's threshold must be a number, 0 or more"),
        ("LossSpike:window=5", "warmup cannot exceed"),
        ("LossSpike:action=shutdown", "an action's name cannot be 'shutdown'"),
        ("DeadRelu:threshold_layer=101", "from 0 to 100"),
        ("DeadRelu:tensor_regex=*relu", "not globs"),
        ("AllZero", "needs collection_names or tensor_regex"),
        ("TensorVariance:tensor_regex=x", "needs max_threshold or min_threshold"),
        ("SimilarAcrossRuns", "needs other_trials"),
        ("nowhere.py:Mine", "there is no file"),
        ({"threshold": 3}, 'needs a "name"'),
        (Rule, "does not implement"),
        (3, "not 3"),
    ],
    ids=str,
)
def test_a_bad_spec_is_refused_without_a_trial(spec, message):
    with pytest.raises(SMDebugError, match=message):
        check_spec(spec)


def test_a_parameter_in_place_of_the_trial_is_refused():
    with pytest.raises(TypeError, match="takes a trial first"):
        VanishingGradient(1e-5)


def test_every_rule_survives_being_spelt_out_and_being_pickled(trial):
    needs = {"tensor_regex": "x", "max_threshold": np.float32(1), "other_trials": trial}
    for name, kind in BUILT_IN.items():
        rule = kind(**{key: needs[key] for key in needs if key in kind.__dataclass_fields__})
        parameters = rule.report["RuleParameters"]
        assert rule_from(f"{name}:{parameters}", trial).report["RuleParameters"] == parameters
        assert repr(pickle.loads(pickle.dumps(rule))) == repr(rule)
    assert LossNotDecreasing(trial, "losses", None, "False", "20").num_steps == 20
