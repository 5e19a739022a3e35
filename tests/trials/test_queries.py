"""Trial and Tensor on a finished run."""

import pickle
import shutil

import numpy as np
import pytest

import tevent
from tests.runs import every_step, record_steps
from tevent import modes
from tevent.exceptions import (
    InvalidWorker,
    NoMoreData,
    RunNotFound,
    ShapeUnavailableForStep,
    SMDebugValueError,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
    TeventWarning,
)
from tevent.trials import StepState


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Global steps 0, 2, 4 are TRAIN 0, 2, 4, and 5, 7 are EVAL 0, 2."""
    path = tmp_path_factory.mktemp("queries") / "runs" / "first"
    with tevent.Hook(path, save_config=tevent.SaveConfig(save_interval=2)) as hook:
        for mode in [modes.TRAIN] * 5 + [modes.EVAL] * 3:
            hook.set_mode(mode)
            hook.begin_step()
            hook.save_tensor("fc.weight", np.full((2, 3), hook.step, np.float32))
            hook.save_tensor("labels", [hook.step])
            hook.save_tensor("gradient/fc.weight", -np.ones(3), "gradients")
    return path


@pytest.fixture
def trial(run):
    return tevent.create_trial(run)


def test_attributes_and_identity(run, trial):
    assert (trial.name, trial.path, trial.status) == ("first", str(run), "finished")
    assert (trial.num_workers, trial.workers(), trial.loaded_all_steps) == (1, ["worker_0"], True)
    assert len({trial, tevent.create_trial(run), tevent.create_trial(run, "other")}) == 2
    assert tevent.create_trial(f"{run}/").name == "first"


def test_steps_and_modes(trial):
    assert trial.steps() == [0, 2, 4, 5, 7]
    assert (trial.steps(modes.EVAL), trial.steps(modes.PREDICT)) == ([0, 2], [])
    assert trial.modes() == {modes.TRAIN, modes.EVAL}
    assert (trial.mode(7), trial.mode_step(7)) == trial.mode_modestep(7) == (modes.EVAL, 2)
    assert (trial.mode(1), trial.mode_modestep(99)) == (None, (None, None))
    assert [trial.global_step(modes.EVAL, step) for step in (0, 1, 2)] == [5, None, 7]
    assert trial.global_step(modes.GLOBAL, 99) == 99
    states = [trial.has_passed_step(step) for step in (2, 3, 99)]
    assert states == [StepState.AVAILABLE, StepState.UNAVAILABLE, StepState.UNAVAILABLE]


def test_tensor_names(trial):
    assert trial.tensor_names() == ["fc.weight", "gradient/fc.weight", "labels"]
    assert trial.tensor_names(regex=["^lab", "^grad"]) == ["gradient/fc.weight", "labels"]
    assert trial.tensor_names(collection="weights") == ["fc.weight"]
    assert trial.tensor_names(collection=tevent.Collection("own", "s$")) == ["labels"]
    evaluated = ["fc.weight", "labels"]
    assert trial.tensor_names(step=5) == trial.tensor_names(mode=modes.EVAL) == evaluated
    assert trial.tensor_names(step=2, mode=modes.EVAL) == evaluated
    assert trial.collection("weights").tensor_names == {"fc.weight"}
    assert [value.tolist() for value in trial.labels(2, modes.EVAL)] == [[7]]
    assert trial.inputs(0) == trial.predictions(0) == []
    with pytest.raises(ValueError, match="not both"):
        trial.tensor_names(regex="a", collection="weights")
    with pytest.raises(SMDebugValueError, match=r"'\*weight'"):
        trial.tensor_names(regex="*weight")


def test_d18_queries_about_what_is_absent_are_empty_and_change_nothing(trial):
    assert trial.tensor_names(mode=modes.PREDICT) == trial.tensor_names(step=1) == []
    assert trial.tensor_names(step=1, mode=modes.EVAL) == []
    with pytest.warns(TeventWarning, match="'wieghts'; did you mean 'weights'"):
        assert trial.tensor_names(collection="wieghts") == []
    with pytest.raises(SMDebugValueError, match="'wieghts'; did you mean 'weights'"):
        trial.collection("wieghts")
    assert "wieghts" not in trial.collections()


def test_d18_smdebugs_reader_options_change_nothing(run):
    trial = tevent.create_trial(run, index_mode=False, cache=True, parallel=False, check=True)
    assert trial.steps() == [0, 2, 4, 5, 7]


def test_range_steps_hides_the_rest(run):
    trial = tevent.create_trial(run, range_steps=(2, 5))
    assert trial.steps() == trial.tensor("labels").steps() == [2, 4]
    assert tevent.create_trial(run, range_steps=(5, None)).tensor_names(regex="grad") == []


def test_tensor_lookups(trial):
    weight = trial.tensor("fc.weight")
    assert weight.value(2, modes.EVAL, "worker_0")[0, 0] == 7
    assert (weight.shape(0), weight.workers(0)) == ((2, 3), ["worker_0"])
    assert list(weight.values(modes.EVAL)) == [0, 2]
    assert (weight.prev_steps(5, 2), weight.prev_steps(3)) == ([4, 5], [0, 2])
    steps, means = weight.series("abs_mean", modes.EVAL)
    assert (steps.tolist(), means.tolist()) == ([0, 2], [5, 7])
    weight.value(0)[:] = 9
    assert weight.value(0).max() == 0


@pytest.mark.parametrize(
    ("query", "error", "message"),
    [
        (lambda t: t.tensor("fc.wieght"), TensorUnavailable, "did you mean 'fc.weight'"),
        (lambda t: t.tensor("labels").value(1), StepUnavailable, "step 1"),
        (lambda t: t.tensor("labels").value(99), StepUnavailable, "step 99"),
        (lambda t: t.tensor("gradient/fc.weight").value(5), TensorUnavailableForStep, "step 5"),
        (lambda t: t.tensor("gradient/fc.weight").workers(5), TensorUnavailableForStep, "step 5"),
        (lambda t: t.tensor("gradient/fc.weight").shape(5), ShapeUnavailableForStep, "step 5"),
        (lambda t: t.tensor("labels").value(0, worker="worker_1"), InvalidWorker, "'worker_0'"),
        (lambda t: t.tensor("labels").series(worker="worker_1"), InvalidWorker, "'worker_0'"),
        (lambda t: t.tensor("labels").series("abs_men"), SMDebugValueError, "mean 'abs_mean'"),
        (lambda t: t.tensor("labels").reduction_value(0, "maxx"), SMDebugValueError, "mean 'max'"),
        (lambda t: t.tensor("labels").step(0), NotImplementedError, "value"),
        (lambda t: t.steps("TRAIN"), SMDebugValueError, "modes.TRAIN"),
        (lambda t: t.events(columns=["men"]), SMDebugValueError, "did you mean 'mean'"),
        (lambda t: t.wait_for_steps([0, 1]), StepUnavailable, "step 1"),
        (lambda t: t.wait_for_steps([3], modes.EVAL), NoMoreData, "last saved step is 2"),
    ],
)
def test_failures_say_what_is_missing(trial, query, error, message):
    with pytest.raises(error, match=message):
        query(trial)


def test_events_select_rows_and_columns(trial):
    assert trial.events()["seq"].to_pylist() == list(range(13))
    table = trial.events(regex="weight", steps=[4, 7], columns=["name", "max"])
    assert table.to_pydict() == {
        "name": ["fc.weight", "gradient/fc.weight", "fc.weight"],
        "max": [4, -1, 7],
    }
    assert trial.events(collection="gradients", steps=range(1, 9))["step"].to_pylist() == [2, 4]
    assert trial.events(steps=5).num_rows == 2
    for nothing in (trial.events(steps=[]), trial.events(regex="absent")):
        assert (nothing.num_rows, nothing.schema) == (0, trial.events().schema)


def test_trials_and_tensors_can_be_sent_to_another_process(run):
    tensor = pickle.loads(
        pickle.dumps(tevent.create_trial(run, range_steps=(0, 3)).tensor("labels"))
    )
    assert (tensor.name, tensor.steps()) == ("labels", [0, 2])


@pytest.mark.parametrize("relative", ["../frist", "..", "events", "meta/heads"])
def test_d4_a_wrong_path_names_the_run_that_was_probably_meant(run, relative):
    with pytest.raises(RunNotFound, match=f"did you mean '{run}'"):
        tevent.create_trial(run / relative, timeout=0.05)


def test_a_file_or_an_smdebug_folder_is_no_run(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunNotFound, match="no tevent run at .*file"):
        tevent.create_trial(tmp_path / "file", timeout=0)
    for name in ("collections", "index", "events"):
        (tmp_path / name).mkdir()
    with pytest.raises(RunNotFound, match="written by smdebug"):
        tevent.create_trial(tmp_path)


def test_a_run_may_be_moved(tmp_path, out_dir):
    record_steps(every_step(out_dir), 2, size=5000).close()
    shutil.move(out_dir, tmp_path / "elsewhere")
    assert tevent.create_trial(tmp_path / "elsewhere").tensor("x").value(1)[0] == 1


@pytest.mark.slow
def test_a_run_of_many_row_groups_answers_like_a_small_one(out_dir):
    names = [f"layer{index}" for index in range(30)]
    with every_step(out_dir) as hook:
        for step in range(1000):
            hook.begin_step()
            for index, name in enumerate(names):
                hook.save_scalar(name, step + index / 100)
            if step == 400:
                hook.flush()
    trial = tevent.create_trial(out_dir)
    assert trial.events()["seq"].to_pylist() == list(range(30_000))
    for index, name in enumerate(names):
        tensor = trial.tensor(f"scalar/{name}")
        assert np.array_equal(tensor.series()[1], np.arange(1000) + index / 100)
        assert tensor.value(777) == 777 + index / 100
