"""Folders that real smdebug 1.0.34 wrote become runs that answer as its own reader did."""

import json
import shlex
import shutil

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner

import tevent
from tests.conftest import ROOT
from tests.durability.jobs import snapshot
from tests.test_docs import examples
from tevent._smdebug_import.convert import convert
from tevent._smdebug_import.layout import StepFiles
from tevent._smdebug_import.steps import Step
from tevent._smdebug_import.train_steps import TrainSteps
from tevent._store.files.folder import RunFolder
from tevent._store.write.imported import ImportedWorker
from tevent.cli import main
from tevent.exceptions import (
    RunNotFound,
    ShapeUnavailableForStep,
    TensorUnavailableForStep,
    TeventWarning,
)

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures/smdebug"
EVENTS = "events/000000000002/000000000002_worker_0.tfevents"
INDEX = "index/000000000/000000000002_worker_0.json"
GRADIENT = "gradient/Sequential_0.weight"


def run_import(*arguments):
    return CliRunner().invoke(
        main, ["import-smdebug", *map(str, arguments)], catch_exceptions=False
    )


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    root = tmp_path_factory.mktemp("imported")
    for name in ("pytorch", "mxnet", "devices"):
        assert convert(FIXTURES / name, root / name).problems == []
    return {run.name: tevent.create_trial(run) for run in root.iterdir()}


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(FIXTURES / "pytorch", tmp_path / "old [1] run")


def contents(trial):
    """Each value, each reduction without one, and each shape without one."""
    facts = set()
    for row in trial.events().to_pylist():
        place = tuple(row[column] for column in ("worker", "step", "mode", "mode_step", "name"))
        facts.update((*place, *reduction) for reduction in row["extra"] or ())
        if row["numel"] >= 0:
            facts.add((*place, *row["shape"], row["digest"]))
    return facts


@pytest.mark.parametrize("name", ["pytorch", "mxnet", "devices"])
def test_a_run_answers_as_smdebug_did(imported, name):
    trial, smdebug = imported[name], json.loads((FIXTURES / f"{name}.json").read_text())
    workers = dict(zip(smdebug["workers"], trial.workers(), strict=True))
    assert trial.status == "finished" and tevent.verify(trial.path).ok
    assert trial.tensor_names() == smdebug["names"]
    assert {mode.name: trial.steps(mode) for mode in tevent.modes} == smdebug["steps"]
    assert [[s, trial.mode(s).name, trial.mode_step(s)] for s in trial.steps()] == smdebug[
        "positions"
    ]
    collections = {name: trial.tensor_names(collection=name) for name in trial.collections()}
    assert collections == smdebug["collections"]
    rows = trial.events("^(?!dtype/)", columns=["name", "step", "worker"]).to_pylist()
    assert {tuple(row.values()) for row in rows} == {
        (saved["name"], saved["step"], workers[saved["worker"]]) for saved in smdebug["tensors"]
    }
    for saved in smdebug["tensors"]:
        assert_as_saved(trial.tensor(saved["name"]), saved, workers[saved["worker"]])


def assert_as_saved(tensor, saved, worker):
    at = {"step_num": saved["step"], "worker": worker}
    if saved["value"] is None:
        with pytest.raises(TensorUnavailableForStep):
            tensor.value(**at)
    else:
        value = tensor.value(**at)
        assert (value.dtype.str, value.tobytes().hex()) == (saved["dtype"], saved["value"])
    if saved["shape"] is None:
        with pytest.raises(ShapeUnavailableForStep):
            tensor.shape(**at)
    else:
        assert list(tensor.shape(**at)) == saved["shape"]
    found = {"abs_" * abs + name: x for (name, abs), x in tensor.reduction_values(**at).items()}
    np.testing.assert_equal(found, saved["reductions"])


def test_nothing_is_invented_for_a_tensor_without_values(imported):
    trial = imported["pytorch"]
    for row in trial.events("^gradient|^1_output|^0_input").to_pylist():
        known = {column for column, value in row.items() if value is not None}
        assert known == {
            "train_step",
            *("worker", "attempt", "writer", "seq", "step", "mode", "mode_step", "time", "name"),
            *("kind", "dtype", "shape", "numel", "reductions", "extra"),
        }
        assert row["dtype"] == "unknown" and row["reductions"] == list(dict(row["extra"]))
        sizes = {"gradient": ([-1], -1), "output": ([5, 4], 20), "input": ([5, 3], 15)}
        assert (row["shape"], row["numel"]) == sizes[row["kind"]]

    gradient = trial.tensor(GRADIENT)
    steps, sums = gradient.series("sum", tevent.modes.TRAIN, "worker_1")
    assert steps.tolist() == [0, 2, 4] and np.isnan(sums).tolist() == [False, False, True]
    assert sums[1] == gradient.reduction_value(2, "sum", worker="worker_1")
    for count in ("numel", "nan_count"):
        assert np.isnan(gradient.series(count)[1]).all()
    for unsaved in ("max", "variance", "median"):
        with pytest.raises(TensorUnavailableForStep, match="saved only its mean, std, sum, l1"):
            gradient.reduction_value(0, unsaved)
        with pytest.raises(TensorUnavailableForStep):
            gradient.series(unsaved)


def test_values_gain_statistics_kinds_and_their_own_times(imported):
    trial = imported["pytorch"]
    weight = trial.tensor("Sequential_0.weight")
    assert weight.reduction_value(2, "l2") == pytest.approx(np.linalg.norm(weight.value(2)))
    rows = {row["name"]: row for row in trial.events(steps=5).to_pylist()}
    assert rows["scalar/accuracy"]["time"].timestamp() == 1_600_000_005.5
    assert rows["MSELoss_output_0"]["posinf_count"] == 1
    names = ["scalar/accuracy", "MSELoss_output_0", "Sequential_2.bias", GRADIENT]
    assert [rows[name]["kind"] for name in names] == ["scalar", "loss", "parameter", "gradient"]
    assert trial.collection("gradients").reduction_config.abs_reductions == ["max"]
    assert trial.collection("weights").save_config == tevent.SaveConfig(save_interval=2)


def test_train_steps_follow_from_the_modes_and_layers_are_unknown(imported):
    trial = imported["pytorch"]  # TRAIN three times, EVAL, and TRAIN twice
    for row in trial.events().to_pylist():
        assert row["train_step"] == [0, 1, 2, 3, 3, 4][row["step"]]
        assert row["layer"] is row["layer_type"] is None
    for name in ("mxnet", "devices"):  # mode GLOBAL; a PREDICT step after five unknown ones
        assert set(imported[name].events()["train_step"].to_pylist()) == {None}


def test_a_train_step_is_right_or_null_whichever_steps_were_saved(rng):
    for _ in range(300):
        names = ["TRAIN", "EVAL", "PREDICT", "GLOBAL"][: rng.integers(2, 5)]
        modes = [str(mode) for mode in rng.choice(names, 8) for _ in range(rng.integers(1, 4))]
        share, train_steps = rng.choice([0.3, 0.7, 1]), TrainSteps()
        for step in np.flatnonzero(rng.random(len(modes)) < share).tolist():
            mode, before = modes[step], modes[:step]
            found = train_steps.at(step, mode, step if mode == "GLOBAL" else before.count(mode))
            is_certain = mode == "TRAIN" or (share == 1 and "GLOBAL" not in modes[: step + 1])
            assert found == before.count("TRAIN") or (found is None and not is_certain)


def test_every_dtype_and_every_repeat_comes_through(imported):
    trial = imported["devices"]
    names = trial.tensor_names(regex="^dtype/")
    assert len(names) == 14
    for name in names:
        expected = np.array([[-1], [0], [100]]).astype(name.removeprefix("dtype/"))
        value = trial.tensor(name).value(7)
        assert value.dtype == expected.dtype and np.array_equal(value, expected)
    assert trial.events("twice")["mean"].to_pylist() == [1, 2, 1, 2]
    blobs = imported["mxnet"].events("^dense0_weight")["blob"].to_pylist()
    assert blobs[0] and blobs == [blobs[0]] * 2


def test_create_trial_names_a_command_that_works(source, out_dir, imported):
    before = snapshot(source)
    with pytest.raises(RunNotFound, match="written by smdebug") as error:
        tevent.create_trial(source)
    _, _, folder, _ = words = shlex.split(str(error.value).split("`")[1])
    assert words[:2] == ["tevent", "import-smdebug"]
    result = run_import(folder, out_dir)
    assert result.exit_code == 0
    assert result.output == "imported 84 rows (44 with values) of 4 steps and 2 workers\n"
    assert contents(tevent.create_trial(out_dir)) == contents(imported["pytorch"])
    assert snapshot(source) == before


def test_urls_and_many_files(source, imported, monkeypatch):
    monkeypatch.setattr("tevent._store.write.imported.FILE_ROWS", 10)
    monkeypatch.setattr("tevent._smdebug_import.layout._STEPS_AT_ONCE", 3)
    memory, root = fsspec.filesystem("memory"), f"memory://{source.parent.name}"
    for path, content in snapshot(source).items():
        memory.pipe_file(f"{root}/old/{path}", content)
    assert json.loads(run_import(f"{root}/old/", f"{root}/new", "--json").output)["rows"] == 84
    assert len(memory.ls(f"{root}/new/events")) > 4 and tevent.verify(f"{root}/new").ok
    assert contents(tevent.create_trial(f"{root}/new")) == contents(imported["pytorch"])
    memory.rm(root, recursive=True)


def edited(path, change):
    return lambda source: (source / path).write_bytes(change((source / path).read_bytes()))


def removed(*patterns):
    return lambda source: [file.unlink() for p in patterns for file in list(source.glob(p))]


# A worker saves 5 values, 26 reductions and 2 shapes in each of three steps, and 5, 2 and 2 in
# the fourth, which evaluates and so has no gradients. It also saves 2 scalars.
@pytest.mark.parametrize(
    ("damage", "message", "lost"),
    [
        (edited(EVENTS, lambda data: data[:-9]), "the file ends inside it", 1),
        (edited(EVENTS, lambda data: b""), f"{EVENTS} is empty", 31),
        (edited(EVENTS, lambda data: b"\xff" + data[1:]), "length does not match", 1),
        (
            edited(EVENTS, lambda data: data.replace(b"MSELoss", b"MSEToss")),
            "no sound record holds: 'MSELoss_output_0'",
            1,
        ),
        (removed(EVENTS), f"{INDEX} lists what no sound record holds", 31),
        (removed(INDEX), f"{EVENTS} has no index", 2),
        (edited(INDEX, lambda data: data[:100]), f"{INDEX} is damaged", 2),
        (removed("*/*/*worker_1*"), "worker_1 left no files", 110),
        (removed("*/*/*worker_0*"), "worker_0 left no files", 110),
        (removed("collections/*/*"), "worker_1 left no collections", 0),
        (
            edited("collections/000000000/worker_0_collections.json", lambda data: data[:-1]),
            "its collections are lost",
            0,
        ),
    ],
)
def test_damage_is_reported_and_remembered(source, out_dir, imported, damage, message, lost):
    damage(source)
    result = run_import(source, out_dir)
    assert result.exit_code == 1 and message in result.output
    with pytest.warns(TeventWarning, match="in smdebug's output"):
        trial = tevent.create_trial(out_dir)
    assert trial.status == "finished" and not tevent.verify(out_dir).ok
    whole, found = contents(imported["pytorch"]), contents(trial)
    assert found <= whole and len(whole - found) == lost


def test_the_last_step_of_a_killed_job_is_kept_and_incomplete(source, out_dir, imported):
    (source / "training_job_end.ts").unlink()
    [events], [index] = (source.glob(f"{top}/*/*5_worker_0*") for top in ("events", "index"))
    events.with_suffix(".tfevents.tmp").write_bytes(events.read_bytes()[:2000])
    index.with_suffix(".json.tmp").touch()
    events.unlink()
    index.unlink()
    result = run_import(source, out_dir)
    assert result.exit_code == 1
    assert "step 5 of worker_0 was still being written" in result.output
    assert "did not mark this job as ended" in result.output
    with pytest.warns(TeventWarning, match="still being written"):
        trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("failed", [0, 2, 3])
    weights = (t.tensor("Sequential_0.weight") for t in (trial, imported["pytorch"]))
    np.testing.assert_array_equal(*(w.value(4, tevent.modes.TRAIN, "worker_0") for w in weights))


def test_no_cut_passes_unnoticed_and_no_changed_byte_crashes():
    files = StepFiles("worker", 7, "events", "index")
    events, index = (
        next(FIXTURES.glob(f"devices/{top}/*/*GPU-1*")).read_bytes() for top in ("events", "index")
    )
    whole = Step(files, {"events": events, "index": index})
    assert not whole.problems and len(whole.captures) == 5
    for at in range(len(events)):
        assert Step(files, {"events": events[:at], "index": index}).problems
        for bit in (0x01, 0x02, 0x80):
            changed = events[:at] + bytes([events[at] ^ bit]) + events[at + 1 :]
            step = Step(files, {"events": changed, "index": index})
            assert len(step.captures) >= 4  # the index leads past the damage
            assert step.problems or len(step.captures) == 5


def test_a_length_that_reaches_the_next_footer_is_noticed():
    events, index = (
        next(FIXTURES.glob(f"devices/{top}/*/*GPU-1*")).read_bytes() for top in ("events", "index")
    )
    starts = sorted(entry["start_idx"] for entry in json.loads(index)["tensor_payload"])
    for start, after_next in zip(starts, starts[2:], strict=False):
        length = (after_next - start - 16).to_bytes(8, "little")
        changed = events[:start] + length + events[start + 8 :]
        step = Step(StepFiles("worker", 7, "events", "index"), {"events": changed, "index": index})
        assert step.problems and step.lost_records
    assert len(starts) > 2


def test_mistakes_get_one_line_and_change_nothing(source, tmp_path, imported):
    run, new = imported["mxnet"].path, tmp_path / "new"
    (tmp_path / "file").touch()
    before = snapshot(tmp_path)
    for arguments, message in [
        ((tmp_path / "absent", new), "there is no smdebug output at"),
        ((source / "events", new), "give the folder that holds"),
        ((run, new), "is a tevent run already"),
        ((source, source), "cannot be converted in place"),
        ((source, run), "is not empty"),
        ((source, tmp_path), "is not empty"),
        ((source, tmp_path / "file" / "run"), "cannot write to"),
    ]:
        result = run_import(*arguments)
        assert result.exit_code == 2 and message in result.output, arguments
        assert result.output.count("\n") == 1
    assert snapshot(tmp_path) == before and not new.exists()


@pytest.mark.parametrize("failing", ["tensors/", "events/", "meta/heads/"])
def test_a_failed_import_leaves_no_file_and_can_be_repeated(out_dir, monkeypatch, failing):
    def publish(folder, path, content, fsync, original=RunFolder.publish):
        if path.startswith(failing):
            raise OSError("No space left on device")
        original(folder, path, content, fsync)

    monkeypatch.setattr("tevent._store.files.retries.FIRST_DELAY", 0.001)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "publish", publish)
        result = run_import(FIXTURES / "mxnet", out_dir)
    assert result.exit_code == 2 and "No space left" in result.output
    assert snapshot(out_dir) == {}
    assert run_import(FIXTURES / "mxnet", out_dir).exit_code == 0


def test_the_manual_without_smdebug_or_protobuf(run_python, tmp_path, imported):
    shutil.copytree(FIXTURES / "pytorch", tmp_path / "old/debug-output")
    command = (ROOT / "docs/importing.md").read_text().split("```sh\n")[1].splitlines()[0]
    script = f"""
import contextlib, sys
sys.modules.update(dict.fromkeys(["smdebug", "google.protobuf", "tensorboard"]))
from tevent.cli import main
with contextlib.suppress(SystemExit):
    main({shlex.split(command)[1:]})
{examples("docs/importing.md")}
print(weight.shape, steps.tolist(), norms[0])
"""
    norm = imported["pytorch"].tensor(GRADIENT).reduction_value(0, "l2")
    assert run_python(script).stdout.splitlines()[-1] == f"(4, 3) [0, 2, 5] {norm}"


def test_an_imported_loss_that_holds_nan_has_no_mean(tmp_path, monkeypatch):
    add_value = ImportedWorker.add_value

    def spoilt(worker, name, kind, value, *rest):
        add_value(worker, name, kind, np.array([1.0, np.nan]), *rest)

    monkeypatch.setattr(ImportedWorker, "add_value", spoilt)
    convert(FIXTURES / "pytorch", tmp_path / "run")
    rows = tevent.create_trial(tmp_path / "run").events().to_pylist()
    means = {(row["kind"], row["mean"]) for row in rows if row["nan_count"]}
    assert {("loss", None), ("scalar", 1)} <= means and ("loss", 1) not in means
