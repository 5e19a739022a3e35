"""What programs that were written for smdebug call on trials, tensors and rules."""

import pickle

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent.exceptions import (
    NoMoreData,
    NoMoreProfilerData,
    RuleEvaluationConditionMet,
    SMDebugTypeError,
    SMDebugValueError,
    TeventWarning,
)
from tevent.rules import AllZero, Rule, invoke_rule, no_refresh
from tevent.trials import LocalTrial, S3Trial


@pytest.fixture
def trial(out_dir):
    record_steps(every_step(out_dir), 4).close()
    return tevent.create_trial(out_dir)


def test_spaces_around_a_path_are_dropped_unless_a_folder_has_them(trial):
    for path in (f" {trial.path}", f"{trial.path} \n"):
        assert tevent.create_trial(path, timeout=0) == trial == LocalTrial(trial.name, path)
    record_steps(every_step(f"{trial.path} "), 1).close()
    assert tevent.create_trial(f"{trial.path} ").steps() == [0]


def test_members(trial):
    part = pickle.loads(pickle.dumps(LocalTrial(name="a", dirname=trial.path, range_steps=(1, 3))))
    assert (trial.last_complete_step, part.last_complete_step, part.range_steps) == (3, 2, (1, 3))
    assert (trial.trial_dir, trial.worker_set) == (trial.path, {"worker_0"})
    assert trial.tensors(collection="default") == ["x"] and trial.steps(None) == [0, 1, 2, 3]
    assert trial.collection_manager.get("default").tensor_names == {"x"}
    assert part.tensor("x").shapes() == {1: (3,), 2: (3,)}
    assert not hasattr(trial, "bucket_name")


def test_what_would_have_no_effect_says_so(trial):
    with pytest.raises(AttributeError):
        trial.range_steps = 0, 1
    with pytest.warns(TeventWarning, match="step="):
        trial.tensor_names(2)
    with pytest.raises(SMDebugValueError, match="ends before"):
        LocalTrial("a", trial.path, (3, 1))
    with pytest.raises(SMDebugTypeError, match="a pair"):
        LocalTrial("a", trial.path, 3)
    with pytest.raises(SMDebugValueError, match="bucket_name and prefix_name"):
        S3Trial("a", bucket_name="bucket")


def test_refresh_data_moves_a_trial_that_is_held_still(out_dir):
    with every_step(out_dir) as hook:
        trial = tevent.create_trial(out_dir)
        assert trial.last_complete_step == -1
        with no_refresh(trial):
            record_steps(hook, 3).flush()
            trial.maybe_refresh()
            assert trial.last_complete_step == -1
            trial.refresh_data()
            assert trial.last_complete_step == 1


def test_inputs_and_labels_are_found_by_collection_and_by_word(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("images", np.ones(1), "inputs")
        hook.save_tensor("true_labels", np.zeros(1))
    trial = tevent.create_trial(out_dir)
    assert (trial.inputs(0), trial.labels(0), trial.predictions(0)) == ([[1]], [[0]], [])


class Own:
    """A rule that owes nothing to `Rule`."""

    def __init__(self, trial=None, ending=None):
        self.base_trial, self.ending, self.steps = trial, ending, []

    def invoke(self, step):
        if self.base_trial:
            self.base_trial.wait_for_steps([step])
        self.steps.append(step)
        if step == 2 and self.ending:
            raise self.ending


class Uninitialised(Own, Rule):
    invoke_at_step = None


@pytest.mark.parametrize("kind", [Own, Uninitialised])
@pytest.mark.parametrize(
    ("ending", "last"),
    [
        (RuleEvaluationConditionMet("Own", 2), 4),
        (RuleEvaluationConditionMet("Own", 2, end_of_rule=True), 2),
        (NoMoreProfilerData(0), 2),
    ],
)
def test_invoke_rule_needs_only_invoke(kind, ending, last):
    invoke_rule(rule := kind(ending=ending), 1, 5)
    assert rule.steps == list(range(1, last + 1))


def test_such_a_rule_ends_and_fires_as_any_other(trial):
    with pytest.raises(NoMoreData):
        invoke_rule(Own(trial, RuleEvaluationConditionMet("Own", 2)))
    assert [(firing.rule, firing.step) for firing in trial.firings()] == [("Own", 2)]
    with pytest.raises(RuleEvaluationConditionMet):
        invoke_rule(Own(trial, RuleEvaluationConditionMet("Own", 2)), raise_eval_cond=True)
    for no_rule in (object(), Own):
        with pytest.raises(SMDebugTypeError, match="invoke"):
            invoke_rule(no_rule)


def test_a_built_in_rule_heeds_required_tensors_that_a_subclass_adds(trial):
    class Later(AllZero):
        def set_required_tensors(self, step):
            self.req_tensors.add("x", [step - 1])

    for kind, firings in ((AllZero, 1), (Later, 0)):
        invoke_rule(rule := kind(trial, tensor_regex="x"), end_step=4)
        assert rule.report["RuleTriggered"] == firings
