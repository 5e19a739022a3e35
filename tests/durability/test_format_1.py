"""Every release must pass these as they stand."""

import ml_dtypes
import numpy as np

import tevent


def test_steps_workers_and_attempts(run):
    trial = tevent.create_trial(run)
    assert (trial.status, trial.workers()) == ("finished", ["worker_0", "worker_1"])
    assert trial.steps() == [0, 1, 2, 3, 4]
    assert trial.steps(tevent.modes.TRAIN) == [0, 1, 2, 3]
    assert trial.mode_modestep(2) == (tevent.modes.EVAL, 0)
    assert trial.tensor_names() == ["frozen", "half", "large", "scalar/mark", "spread", "words"]
    assert trial.tensor_names(collection="reduced") == ["spread"]
    mark = trial.tensor("scalar/mark")
    assert mark.series()[1].tolist() == [0, 1, 2, 103, 104]
    assert mark.series(worker="worker_1")[1].tolist() == [10, 11, 12, 113, 114]


def test_values(run):
    trial = tevent.create_trial(run)
    frozen = np.arange(1100, dtype=np.float32).reshape(2, 550)
    for step in range(5):
        np.testing.assert_array_equal(trial.tensor("frozen").value(step), frozen)
    assert len(set(trial.events("frozen")["blob"].to_pylist())) == 4
    large = trial.tensor("large").value(3, worker="worker_1")
    assert (large.dtype, large.shape, set(large.tolist())) == (np.int64, (300_000,), {113})
    half = trial.tensor("half").value(0)
    assert (half.dtype, half.tobytes().hex()) == (ml_dtypes.bfloat16, "c03fc07f80ff")
    assert trial.tensor("words").value(0).tolist() == ["a", "naïve"]


def test_statistics(run):
    trial = tevent.create_trial(run)
    assert trial.tensor("spread").reduction_values(1) == {("median", False): 1, ("max", False): 8}
    spread, half = (trial.events(name).to_pylist()[0] for name in ("spread", "half"))
    assert dict(spread["histogram"]) == {-1076: 1, 0: 1, 1075: 2, 1078: 1}
    assert (spread["mean"], spread["zero_count"], spread["data"]) == (1.5, 1, None)
    assert (half["nan_count"], half["neginf_count"], half["max"]) == (1, 1, 1.5)


def test_it_verifies(run):
    found = tevent.verify(run)
    assert (found.problems, found.status, found.rows, found.blobs) == ([], "finished", 56, 8)
