"""A step's losses, inputs and outputs answer as all of its micro-batches would together."""

import numpy as np
import pytest

import tevent
from tests.runs import every_step
from tevent.analysis import compare_runs, histogram
from tevent.exceptions import ShardsMissing, TensorUnavailableForStep, TeventWarning
from tevent.trials._reductions import COUNT_COLUMNS, REDUCTIONS, get_numpy_reduction

BATCHES = [np.array([[1.0, -2.0], [0.0, 4.0]]) * k + 1e3 * (k == 3) for k in (1, 2, 3)]


def save(hook, kind, value, name="x", **changes):
    request = hook.session.step_plan.request(name, kind, ("default",))
    hook.session.sink.record(request.changed(**changes), np.asarray(value))


def recorded(out_dir, kind, steps, name="x", **arguments):
    with every_step(out_dir, **arguments) as hook:
        for batches in steps:
            hook.begin_step()
            for batch in batches:
                save(hook, kind, batch, name)
    return tevent.create_trial(out_dir)


def assert_answers(trial, wholes, worker=None):
    tensor = trial.tensor("x")
    for name in REDUCTIONS:
        expected = [get_numpy_reduction(name, whole) for whole in wholes]
        single = [tensor.reduction_value(step, name, worker=worker) for step in trial.steps()]
        found = trial.statistics(name, worker=worker)
        np.testing.assert_allclose(single, expected, 1e-6, err_msg=name)
        np.testing.assert_allclose(tensor.series(name, worker=worker)[1], expected, 1e-6)
        np.testing.assert_allclose(found.values[found.known], np.c_[expected][found.known], 1e-6)
    counts = [[tensor.series(n, worker=worker)[1][at] for n in COUNT_COLUMNS] for at in (0, -1)]
    assert counts == [
        [w.size, *(np.sum(m) for m in (np.isnan(w), w == np.inf, w == -np.inf, w == 0))]
        for w in (wholes[0], wholes[-1])
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loss", "input", "output", "activation_gradient"])
def test_reductions_cover_every_micro_batch(out_dir, kind):
    steps = [
        [*BATCHES, np.ones((1, 2))],
        BATCHES[:1],
        [np.full((2, 2), -np.inf), np.empty((0, 2)), *BATCHES],
        [np.array([[np.nan, 1]]), *BATCHES],
    ]
    trial = recorded(out_dir, kind, steps)
    assert_answers(trial, list(map(np.concatenate, steps)))
    assert trial.tensor("x").value(0).tolist() == [[1, 1]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["parameter", "gradient", "custom", "scalar"])
def test_a_later_row_replaces_an_earlier_of_anything_else(out_dir, kind):
    assert_answers(recorded(out_dir, kind, [BATCHES]), BATCHES[-1:])


def test_what_is_saved_by_hand_is_pooled_if_it_is_a_loss_or_held_nan(out_dir):
    with every_step(out_dir) as hook:
        for first in (1, np.nan):
            hook.begin_step()
            for value in (first, 3):
                hook.save_scalar("loss", value)
                hook.save_scalar("rate", value)
                hook.save_tensor("error", value, "losses")
    found = tevent.create_trial(out_dir).statistics()
    assert found.names == ["error", "scalar/loss", "scalar/rate"]
    np.testing.assert_array_equal(found.values, [[2, 2, 3], [np.nan] * 3])
    assert np.isnan(tevent.create_trial(out_dir).tensor("scalar/rate").reduction_value(1, "max"))


def test_saved_reductions_are_pooled_without_values(out_dir):
    config = tevent.ReductionConfig(["prod"], ["std"])
    tensor = recorded(out_dir, "output", [[[1.0, -2], [3.0]]], reduction_config=config).tensor("x")
    expected = {("prod", False): -6, ("std", True): np.std([1, 2, 3])}
    assert tensor.reduction_values(0) == pytest.approx(expected)


def test_a_median_that_cannot_be_pooled_costs_no_other_reduction(out_dir):
    config = tevent.ReductionConfig(["min", "median", "mean"], ["median"])
    steps = [[[1.0, -2], [7.0]], [[1.0, -2]]]
    tensor = recorded(out_dir, "output", steps, reduction_config=config).tensor("x")
    with pytest.warns(TeventWarning, match="median of 'x' over several batches .* left out"):
        assert tensor.reduction_values(0) == {("min", False): -2, ("mean", False): 2}
    with pytest.raises(TensorUnavailableForStep, match="save_raw_tensor=True"):
        tensor.reduction_value(0, "median")
    assert tensor.reduction_values(1)["median", True] == 1.5


def test_a_histogram_covers_every_micro_batch(out_dir):
    config = tevent.ReductionConfig(histogram=True)
    found = histogram(
        recorded(out_dir, "output", [BATCHES], reduction_config=config).tensor("x"), 0
    )
    assert (found.size, found.quantile(0).value) == (12, -4)


def on_two_workers(out_dir, monkeypatch, work):
    monkeypatch.setenv("WORLD_SIZE", "2")
    hooks = []
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        hooks.append(every_step(out_dir, include_workers="all"))
        hooks[-1].begin_step()
        work(hooks[-1], rank)
    for hook in hooks:
        hook.close()
    return tevent.create_trial(out_dir)


@pytest.mark.slow
def test_each_worker_is_pooled_by_itself(out_dir, monkeypatch):
    trial = on_two_workers(
        out_dir, monkeypatch, lambda hook, rank: [save(hook, "loss", b + rank) for b in BATCHES]
    )
    assert_answers(trial, [np.concatenate(BATCHES)])
    assert_answers(trial, [np.concatenate(BATCHES) + 1], "worker_1")


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
def test_the_shards_of_every_micro_batch_are_joined(out_dir, monkeypatch, lost):
    def work(hook, rank):
        for batch in BATCHES[lost * rank :]:
            save(hook, "output", batch[rank : rank + 1], shard=(batch.shape, [rank, 0]))

    trial = on_two_workers(out_dir, monkeypatch, work)
    assert_answers(trial, [np.array([batch[0] for batch in BATCHES])], "worker_0")
    if not lost:
        assert_answers(trial, [np.concatenate(BATCHES)])
        return
    with pytest.raises(ShardsMissing):
        trial.tensor("x").series()
    with pytest.raises(ShardsMissing):
        trial.tensor("x").reduction_value(0, "mean")


def test_comparisons_of_runs_see_a_nan_in_any_micro_batch(tmp_path):
    two, spoilt, longer = (
        recorded(tmp_path / str(at), "loss", [batches])
        for at, batches in enumerate([[[1.0], [2.0]], [[np.nan], [2.0]], [[1.0], [2.0], [np.nan]]])
    )
    for a, b, place in ((two, spoilt, "1 of the step's 2"), (longer, two, "3 of the step's 3")):
        for found in (compare_runs(a, b).divergence, compare_runs(b, a).divergence):
            assert found.column == "nan_count" and place in found.notes[0]
    with pytest.raises(tevent.exceptions.RuleEvaluationConditionMet):
        tevent.rules.SimilarAcrossRuns(two, [spoilt]).invoke(0)
