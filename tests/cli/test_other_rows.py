"""Rows that are shards, or that were imported from smdebug without statistics."""

from contextlib import closing

import numpy as np
import pytest

import tevent
from tests.cli.running import error_of, json_of, lines_of
from tests.conftest import ROOT
from tests.runs import every_step
from tests.tensorboard_export.test_tensorboard import scalars
from tevent._core.recorder import Request
from tevent._store.files.folder import RunFolder
from tevent._store.write.imported import ImportedRun, ImportedWorker

WHOLE = np.arange(12.0).reshape(6, 2) ** 2


@pytest.fixture
def sharded(out_dir, monkeypatch):
    """Three workers hold 4, 2 and 0 rows of `w`. Only the first saves its shard of `half`."""
    monkeypatch.setenv("WORLD_SIZE", "3")
    hooks = []
    for rank, (start, stop) in enumerate([(0, 4), (4, 6), (6, 6)]):
        monkeypatch.setenv("RANK", str(rank))
        hooks.append(hook := every_step(out_dir, include_workers="all"))
        hook.begin_step()
        hook.save_scalar("rank", rank)
        for name in ["w", "half"][: 1 if rank else 2]:
            request = Request(name, "parameter", keep=True, shard=(WHOLE.shape, (start, 0)))
            hook.session.sink.record(request, WHOLE[start:stop])
    for hook in hooks:
        hook.close()
    return out_dir


@pytest.mark.slow
def test_shards_are_listed_as_the_whole_tensor(sharded):
    listed = json_of("ls", sharded)["tensors"][-1]
    (shown,) = json_of("show", sharded, "w")["rows"]
    for row in (listed, shown):
        assert (row["name"], row["worker"], row["shape"]) == ("w", "all", [6, 2])
        assert (row["mean"], row["std"]) == pytest.approx((WHOLE.mean(), WHOLE.std()))
    assert json_of("show", sharded, "w", "--step", 0)["value"] == WHOLE.tolist()
    assert lines_of("show", sharded, "w", "--worker", "worker_1")[0].endswith("2x2 of 6x2")
    assert "4x2 of 6x2" in lines_of("ls", sharded, "-r", "half")[-1]
    assert "only some shards" in lines_of("show", sharded, "half", "--step", 0)[-1]


def test_export_joins_shards_and_names_what_it_cannot(sharded):
    assert lines_of("export", sharded, "x.npz")[1] == "left out, since shards are missing: half"
    with np.load("x.npz") as archive:
        np.testing.assert_array_equal(archive["w"], WHOLE)
    assert "--worker" in error_of("export", sharded, "-r", "half")
    (part,) = json_of("export", sharded, "-r", "half", "--worker", "worker_0")["tensors"]
    assert part["shape"] == [4, 2]


def test_each_worker_has_its_line(sharded):
    expected = [f"step 0  worker_{rank}  scalar/rank={rank}" for rank in range(3)]
    assert lines_of("tail", sharded)[:-1] == expected
    assert lines_of("show", sharded, "scalar/rank")[-1].split() == ["0", "worker_2", "2"]


@pytest.mark.slow
def test_imported_reductions_are_shown_and_the_rest_is_unknown(out_dir):
    lines_of("import-smdebug", ROOT / "tests/fixtures/smdebug/pytorch", out_dir)
    trial = tevent.create_trial(out_dir)
    imported = [row for row in json_of("ls", out_dir)["tensors"] if row["dtype"] == "unknown"]
    known = 0
    for row in imported:
        tensor = trial.tensor(row["name"])
        saved = tensor.reduction_values(row["step"])
        for statistic in ("mean", "std", "min", "max", "abs_max", "l2"):
            expected = saved.get((statistic.removeprefix("abs_"), statistic.startswith("abs_")))
            np.testing.assert_equal(*(x and float(x) for x in (row[statistic], expected)))
            known += expected is not None
        assert "only" in lines_of("show", out_dir, row["name"], "--step", row["step"])[-1]
        assert "Tensor" in tensor._repr_html_()
    assert known
    names = {row["name"] for row in imported}
    assert names <= set(json_of("export", out_dir, "--tensorboard")["without_values"])
    assert lines_of("tail", out_dir, "-r", ".")[-1] == "the run has finished"


@pytest.fixture
def reduced(out_dir):
    """As imported from smdebug, whose `std` of one element is NaN."""
    reductions = {
        "nan": {"l2": np.nan},
        "inf": {"abs_max": np.inf},
        "large": {"l2": np.inf},
        "single": {"std": np.nan, "l2": 2.0},
    }
    with ImportedRun(RunFolder(out_dir)) as run, closing(ImportedWorker(run, 0)) as worker:
        worker.begin_step(0, "GLOBAL", 0)
        for name, saved in reductions.items():
            worker.add_summary(name, "custom", None, saved, 1)
        worker.end_step()
        worker.finish(1, [], {})
    return out_dir


@pytest.mark.parametrize("options", [[], ["--statistic", "std"]])
def test_imported_reductions_tell_what_is_not_finite(reduced, options):
    tensors = json_of("ls", reduced, *options)["tensors"]
    assert [t["name"] for t in tensors if t["first_nonfinite_step"] == 0] == ["inf", "nan"]
    assert lines_of("tail", reduced, *options)[0].endswith("NON-FINITE: nan, inf")


def test_imported_reductions_can_be_charted(reduced):
    lines_of("export", reduced, "--tensorboard", "board", "--statistic", "l2")
    np.testing.assert_equal(
        scalars("board/GLOBAL"),
        {"l2/nan": [(0, np.nan)], "l2/large": [(0, np.inf)], "l2/single": [(0, 2)]},
    )
