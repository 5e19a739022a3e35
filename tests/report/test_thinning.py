"""What the page holds, read back without a browser."""

import base64
import json
import re
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tevent
from benchmarks.workloads.report import record
from tests.analysis.runs import write, write_workers
from tests.runs import every_step
from tevent.cli import main
from tevent.report import _thinning, write_report

pytestmark = pytest.mark.slow


def embedded(path):
    return json.loads(re.search(r'id="runs">(.*?)</script>', path.read_text("utf-8"))[1])


def cells_of(run, name, mode=None):
    def decoded(text, dtype):
        return np.frombuffer(base64.b64decode(text), dtype)

    cells = {
        key: (decoded(text, "<u4").astype(np.uint64) << np.uint64(32)).view(np.float64)
        for key, text in run["numbers"].items()
    }
    cells.update(step=decoded(run["steps"], "<f8"), marks=decoded(run["marks"], "u1"))
    (series,) = (s for s in run["series"] if s["name"] == name and mode in (None, s["mode"]))
    return {key: values[series["from"] : series["to"]] for key, values in cells.items()}


@pytest.fixture
def document(tmp_path):
    return lambda trial, **options: embedded(write_report(trial, tmp_path / "r.html", **options))[0]


def test_each_cell_holds_the_extremes_of_its_steps(out_dir, rng, document, monkeypatch):
    monkeypatch.setattr(_thinning, "_MOST_SPANS", 7)
    monkeypatch.setattr("tevent._store.read.reader._PIECE_ROWS", 1)
    values = rng.normal(size=(200, 3)) * 10 ** rng.uniform(-300, 300, (200, 1))
    with every_step(out_dir) as hook:
        for step, value in enumerate(values):
            hook.begin_step(3 * step)
            hook.save_tensor("x", value)
            if step % 20 == 0:  # so that a cell's rows come in several pieces
                hook.flush()
        hook.flush()
        run = document(tevent.create_trial(out_dir))
    cells, spans = cells_of(run, "x"), run["spans"]["tensors"]
    assert len(cells["step"]) == 7
    for at, (first, last) in enumerate(zip(spans["first"], spans["last"], strict=True)):
        part = values[first // 3 : last // 3 + 1]
        rms, means = np.hypot.reduce(part, axis=1) / 3**0.5, part.mean(axis=1)
        expected = {"minLow": part.min(), "maxHigh": part.max(), "rmsLow": rms.min()}
        expected.update(rmsHigh=rms.max(), meanLow=means.min(), meanHigh=means.max())
        assert {key: cells[key][at] for key in expected} == pytest.approx(expected, 1e-5, 0)
        assert cells["step"][at] == first + 3 * rms.argmax()


def test_a_spike_or_nan_on_one_worker_or_in_one_repeat_survives(out_dir, document, monkeypatch):
    monkeypatch.setattr(_thinning, "_MOST_SPANS", 2)
    quiet = [[("x", "output", [1, 1])] for _ in range(20)]
    loud = [list(rows) for rows in quiet]
    loud[3].insert(0, ("x", "output", [1, 500]))
    loud[14].insert(0, ("x", "output", [1, np.nan]))
    cells = cells_of(document(write_workers(out_dir, monkeypatch, quiet, loud)), "x")
    assert [cells[key].tolist() for key in ("step", "maxHigh", "marks")] == [
        [3, 14],
        [500, 1],
        [0, 1],
    ]


def test_masks_are_not_marked_and_captures_are_not_drawn(out_dir, document):
    rows = [("mask", "input", [0, -np.inf]), ("capture/x", "capture", [np.nan])]
    run = document(write(out_dir, [rows, rows]))
    assert [series["name"] for series in run["series"]] == ["mask"]
    assert cells_of(run, "mask")["marks"].tolist() == [0, 0]


def test_a_regex_keeps_the_losses_and_the_order_is_that_of_execution(out_dir, document):
    rows = [("z1", "output", 1), ("y", "output", 1), ("a1", "output", 1), ("L", "loss", 1)]
    run = document(write(out_dir, [rows]), regex="1")
    assert [series["name"] for series in run["series"]] == ["z1", "a1", "L"]


def test_a_loss_saved_by_hand_is_a_loss_and_a_loss_scale_is_not(out_dir, document):
    rows = [("val_loss", "custom", 1), ("scalar/amp/loss_scale", "scalar", 65536)]
    series = document(write(out_dir, [[*rows, ("loss_fn.weight", "custom", 1)]]))["series"]
    assert [(s["name"], s["kind"]) for s in series if s["loss"]] == [("val_loss", "loss")]


def test_a_run_without_rows_is_not_shown_as_sound(tmp_path, document):
    assert document(write(tmp_path / "a", [[("loss", "loss", 1)]] * 12))["tone"] == "good"
    assert document(write(tmp_path / "b", []))["tone"] == ""


def test_many_small_runs_keep_all_their_steps(out_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("tevent.report._page.PAGE_BYTES", 5_500_000)  # as if there were many more
    trial = write(out_dir, [[("x", "custom", step)] for step in range(5)])
    runs = embedded(write_report([trial] * 10, tmp_path / "r.html"))
    assert cells_of(runs[-1], "x")["step"].tolist() == list(range(5))


def test_two_full_runs_fill_the_page_and_do_not_pass_15_mb(tmp_path):
    record(tmp_path / "run", 1000, 220)  # more cells than fit, as with any longer run
    trials = [tevent.create_trial(tmp_path / "run") for _ in range(2)]
    path = write_report(trials, tmp_path / "report.html")
    assert 11e6 < path.stat().st_size < 15e6
    assert cells_of(embedded(path)[1], "layer3_output_0")["maxHigh"].max() == 1e6


def test_the_default_name_spares_another_runs_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (write(tmp_path / name, [[("x", "custom", 1)]]) for name in "ab")
    names = [write_report(trial).name for trial in (first, second, first)]
    assert names == ["report.html", "report-2.html", "report.html"]


def test_mistakes_are_named_and_nothing_is_written(out_dir, tmp_path, monkeypatch):
    trial, path = write(out_dir, [[("x", "custom", 1)]]), tmp_path / "report.html"
    for arguments, options, message in [
        (([], path), {}, "at least one run"),
        ((trial, tmp_path), {}, "is a folder"),
        ((trial, "memory://bucket/report.html"), {}, "local file"),
        ((trial, path), {"regex": "y"}, "no tensor matches 'y'"),
        ((str(out_dir), path), {}, "create_trial"),
    ]:
        with pytest.raises(tevent.exceptions.SMDebugError, match=message):
            write_report(*arguments, **options)
    monkeypatch.setitem(sys.modules, "plotly", None)
    with pytest.raises(ModuleNotFoundError, match="'report' extra"):
        write_report(trial, path)
    assert not path.exists()


def test_the_command_takes_runs_and_a_range_of_steps(tmp_path):
    for folder in "ab":
        write(tmp_path / folder / "run", [[("x", "custom", step)] for step in range(9)])
    runs, path = [str(tmp_path / folder / "run") for folder in "ab"], tmp_path / "new/report.html"
    options = ["-o", str(path), "--from-step", "2", "--to-step", "4", "--json"]
    result = CliRunner().invoke(main, ["report", *runs, *options])
    assert json.loads(result.output) == {"path": str(path), "bytes": path.stat().st_size}
    first, second = embedded(path)
    assert first["name"] != second["name"]
    assert cells_of(second, "x")["step"].tolist() == [2, 3, 4]
