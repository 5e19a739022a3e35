"""The shards of a distributed tensor answer as the whole would, however it was split."""

import numpy as np
import pytest

import tevent
from tests.runs import every_step
from tevent.exceptions import ShardsMissing, StepNotYetAvailable, TensorUnavailableForStep
from tevent.trials._reductions import COUNT_COLUMNS, REDUCTIONS

# Each rank's rows and columns of a 5 x 4 matrix.
SPLITS = {
    "uneven": [np.s_[0:3, 0:4], np.s_[3:5, 0:4]],
    "empty first": [np.s_[0:0, 0:4], np.s_[0:5, 0:4]],
    "grid": [np.s_[0:2, 0:3], np.s_[0:2, 3:4], np.s_[2:5, 0:3], np.s_[2:5, 3:4]],
    "replicated shards": [np.s_[0:3, 0:4], np.s_[3:5, 0:4]] * 2,
}


@pytest.fixture
def ranks(out_dir, monkeypatch):
    """Makes a function for each rank, which saves its part of a matrix as the next step."""

    def build(boxes, name="x", **arguments):
        monkeypatch.setenv("WORLD_SIZE", str(len(boxes)))

        def saver(rank, box):
            monkeypatch.setenv("RANK", str(rank))
            hook = every_step(out_dir, **{"include_workers": "all", **arguments})

            def save(whole):
                monkeypatch.setenv("RANK", str(rank))
                hook.begin_step()
                if hook.session.step_plan:
                    request = hook.session.step_plan.request(name, "custom", ("default",))
                    place = whole.shape, [axis.start for axis in box]
                    hook.session.sink.record(request.changed(shard=place), whole[box])

            save.hook = hook
            return save

        return [saver(rank, box) for rank, box in enumerate(boxes)]

    return build


def recorded(savers, matrices, name="x"):
    for save in savers:
        for matrix in matrices:
            save(matrix)
    for save in savers:
        save.hook.close()
    return tevent.create_trial(savers[0].hook.out_dir).tensor(name)


@pytest.fixture
def matrices(rng):
    faulty, half_lost = rng.normal(size=(2, 5, 4))
    faulty[4, 3], half_lost[3:] = -np.inf, np.nan
    return [
        rng.normal(size=(5, 4)) + np.arange(5)[:, None],
        rng.normal(size=(5, 4)) * 1e200,
        rng.integers(-3, 4, (5, 4)),
        *(np.full((5, 4), 0.1), faulty, half_lost, np.full((5, 4), np.nan)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_the_answers_are_those_of_one_rank(tmp_path, ranks, matrices, split):
    with every_step(tmp_path / "whole") as hook:
        for matrix in matrices:
            hook.begin_step()
            hook.save_tensor("x", matrix)
    whole = tevent.create_trial(tmp_path / "whole").tensor("x")
    tensor = recorded(ranks(SPLITS[split]), matrices)
    for name in (*REDUCTIONS, *COUNT_COLUMNS):
        steps, expected = whole.series(name)
        assert tensor.series(name)[0].tolist() == steps.tolist()
        np.testing.assert_allclose(tensor.series(name)[1], expected, 1e-6, 1e-12, err_msg=name)
        if name in REDUCTIONS:
            found = [tensor.reduction_value(step, name) for step in steps]
            np.testing.assert_allclose(found, expected, 1e-6, 1e-12, err_msg=name)
    for step, value in tensor.values().items():
        assert (value.tobytes(), tensor.shape(step)) == (matrices[step].tobytes(), (5, 4))
    local = matrices[0][SPLITS[split][1]]
    assert np.array_equal(tensor.value(0, worker="worker_1"), local)
    assert tensor.shape(0, worker="worker_1") == local.shape
    assert tensor.series("max", worker="worker_1")[1][0] == local.max()


def test_without_values_only_the_median_cannot_be_merged(ranks, matrices):
    names = ["prod", "std", "variance", "median"]
    config = tevent.ReductionConfig(reductions=["prod"], abs_reductions=names)
    tensor, matrix = recorded(ranks(SPLITS["grid"], reduction_config=config), matrices), matrices[0]
    assert tensor.reduction_value(0, "prod") == pytest.approx(matrix.prod())
    assert tensor.reduction_value(0, "abs_std") == pytest.approx(abs(matrix).std())
    assert tensor.reduction_value(0, "abs_variance") == pytest.approx(abs(matrix).var())
    assert np.isnan(tensor.reduction_value(4, "abs_std"))
    with pytest.raises(TensorUnavailableForStep, match="save_raw_tensor"):
        tensor.reduction_value(0, "abs_median")


def test_one_shard_never_passes_for_the_whole(ranks, matrices):
    tensor = recorded(ranks(SPLITS["uneven"], include_workers="one"), matrices[:1])
    for query in (lambda: tensor.value(0), lambda: tensor.reduction_value(0, "l2"), tensor.series):
        with pytest.raises(ShardsMissing, match="every rank needs a hook"):
            query()
    assert tensor.shape(0) == (5, 4)
    assert np.array_equal(tensor.value(0, worker="worker_0"), matrices[0][:3])


def test_a_step_waits_for_the_rank_that_is_behind(out_dir, ranks, matrices):
    ahead, behind = ranks(SPLITS["uneven"])
    for step in range(2):
        ahead(matrices[0])
        ahead.hook.flush()
        tensor = tevent.create_trial(out_dir).tensor("x")
        assert tensor.series()[0].tolist() == list(range(step))
        with pytest.raises(StepNotYetAvailable):
            tensor.value(step)
        behind(matrices[0])
        behind.hook.flush()
        assert np.array_equal(tensor.value(step), matrices[0])


def test_a_loss_with_one_infinite_shard(ranks):
    matrices = np.ones((2, 5, 4))
    matrices[1, 4, 0] = np.inf
    loss = recorded(ranks(SPLITS["uneven"], name="loss"), matrices, "loss")
    assert loss.series()[1].tolist() == loss.series("max")[1].tolist() == [1, np.inf]
    assert [loss.reduction_value(1, name) for name in ("mean", "min")] == [np.inf, 1]
    assert loss.reduction_value(1, "mean", worker="worker_0") == 1
