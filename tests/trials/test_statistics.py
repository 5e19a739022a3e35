"""`Trial.statistics` gives what `Tensor` gives, for many names at once."""

import numpy as np
import pytest

import tevent
from tests.cli.running import lines_of
from tests.conftest import ROOT
from tests.runs import every_step
from tests.trials.test_shards import SPLITS, matrices, ranks, recorded  # noqa: F401
from tevent._core.extras import EXTRA_REDUCTIONS
from tevent._store.read import reader
from tevent.exceptions import InvalidWorker, ShardsMissing, SMDebugValueError
from tevent.trials import _run
from tevent.trials._reductions import COUNT_COLUMNS, REDUCTIONS

GLOBAL, TRAIN, EVAL = tevent.modes.GLOBAL, tevent.modes.TRAIN, tevent.modes.EVAL
NAMES = [name for name in (*REDUCTIONS, *COUNT_COLUMNS) if name not in EXTRA_REDUCTIONS]


@pytest.fixture
def trial(out_dir, monkeypatch, rng):
    """Two workers, two modes, repeats, gaps, integers, NaN, Inf and an empty tensor."""
    monkeypatch.setenv("WORLD_SIZE", "2")
    config = tevent.ReductionConfig(reductions=["median"])
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        with every_step(out_dir, include_workers="all", reduction_config=config) as hook:
            for step in range(12):
                hook.set_mode(EVAL if step % 4 == 3 else TRAIN)
                hook.begin_step()
                for _ in range(2):
                    hook.save_tensor("twice", rng.normal(size=5))
                if step % 2 == rank:
                    hook.save_tensor("by_turns", rng.integers(-9, 9, 4))
                if step % 3 == 0:
                    odd = [[np.nan, 1], [np.inf, 1], [-np.inf, 1], []][step // 3]
                    hook.save_tensor("odd", np.array(odd))
    return tevent.create_trial(out_dir)


def assert_as_each_tensor(trial, reduction, mode=GLOBAL, worker=None):
    found = trial.statistics(reduction, mode=mode, worker=worker)
    assert found.names == trial.tensor_names()
    assert np.isnan(found.values[~found.known]).all() and found.known.any(axis=1).all()
    for name, values, known in zip(found.names, found.values.T, found.known.T, strict=True):
        tensor = trial.tensor(name)
        steps, expected = tensor.series(reduction, mode, worker)
        assert found.steps[known].tolist() == steps.tolist()
        np.testing.assert_array_equal(values[known], expected)
        if reduction in REDUCTIONS:  # which finds its row in another way
            singly = [tensor.reduction_value(step, reduction, mode, worker) for step in steps]
            np.testing.assert_allclose(values[known], singly, 1e-12)


@pytest.mark.slow
def test_every_reduction_and_count(trial):
    for reduction in (*NAMES, "median"):
        assert_as_each_tensor(trial, reduction)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [GLOBAL, TRAIN, EVAL])
@pytest.mark.parametrize("worker", [None, "worker_1"])
def test_modes_and_workers_in_small_pieces(trial, monkeypatch, mode, worker):
    monkeypatch.setattr(_run, "WINDOW_ROWS", 7)
    monkeypatch.setattr(reader, "_PIECE_ROWS", 1)
    assert_as_each_tensor(trial, "sum", mode, worker)


def test_only_a_window_of_rows_is_held(trial, monkeypatch):
    monkeypatch.setattr(_run, "WINDOW_ROWS", 7)
    sizes, table = [], trial._run.reader.table
    monkeypatch.setattr(
        trial._run.reader, "table", lambda *a: sizes.append(len(t := table(*a))) or t
    )
    trial.statistics()
    assert sum(sizes) == 68 and max(sizes) < 14


def test_names_and_steps_can_be_chosen(trial):
    whole = trial.statistics("max", mode=EVAL)
    for steps, at in (([2, 0, 99], [0, 2]), (range(1, 10**12), [1, 2]), (1, [1]), ([], [])):
        found = trial.statistics("max", regex="^tw", steps=steps, mode=EVAL)
        assert (found.steps.tolist(), found.names) == (at, ["twice"])
        np.testing.assert_array_equal(found.values, whole.values[at, 2:])
    assert trial.statistics(regex="nothing").values.shape == (0, 0)
    assert trial.statistics(regex="odd").steps.tolist() == [0, 3, 6, 9]


def test_a_nan_is_known_and_what_has_no_number_is_not(out_dir):
    with every_step(out_dir) as hook:
        hook.save_tensors({"nan": np.array([np.nan]), "words": "a"})
    trial = tevent.create_trial(out_dir)
    for reduction, known in (("mean", [True, False]), ("nan_count", [True, False])):
        assert trial.statistics(reduction).known.tolist() == [known]
    assert not trial.statistics("median").known.any()


def test_mistakes_are_named(trial):
    with pytest.raises(SMDebugValueError, match="did you mean 'mean'"):
        trial.statistics("maen")
    with pytest.raises(InvalidWorker):
        trial.statistics(worker="worker_2")


@pytest.mark.slow
@pytest.mark.parametrize("split", SPLITS)
def test_shards_answer_as_one(ranks, matrices, split):  # noqa: F811
    trial = recorded(ranks(SPLITS[split]), matrices).trial
    for reduction in ("std", "sum", "zero_count"):
        assert_as_each_tensor(trial, reduction)


def test_one_shard_never_passes_for_the_whole(ranks, matrices):  # noqa: F811
    trial = recorded(ranks(SPLITS["uneven"], include_workers="one"), matrices[:1]).trial
    with pytest.raises(ShardsMissing):
        trial.statistics()
    assert trial.statistics("max", worker="worker_0").values == matrices[0][:3].max()


def test_imported_rows_have_what_smdebug_saved(out_dir):
    source = ROOT / "tests/fixtures/smdebug/pytorch"
    lines_of("import-smdebug", source, out_dir)
    trial = tevent.create_trial(out_dir)
    rows = trial.events(columns=["name", "step", "worker", "dtype", "extra"]).to_pylist()
    imported = [row for row in rows if (row["dtype"], row["worker"]) == ("unknown", "worker_0")]
    seen = set()
    for reduction in ("max", "abs_max", "l2", "abs_min"):
        found = trial.statistics(reduction, worker="worker_0")
        for row in imported:
            cell = found.steps.tolist().index(row["step"]), found.names.index(row["name"])
            saved = dict(row["extra"] or ())
            seen.add(reduction in saved)
            assert found.known[cell] == (reduction in saved)
            np.testing.assert_equal(found.values[cell], np.float64(saved.get(reduction)))
    assert seen == {True, False}
