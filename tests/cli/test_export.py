import shutil
import zipfile
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import numpy as np
import pytest

import tevent
from tests.cli.running import error_of, invoke, json_of, lines_of
from tests.runs import every_step, record_steps


def test_a_steps_values_and_what_had_none(run):
    wrote, left_out = lines_of("export", run, "--step", 20)
    assert wrote.startswith("wrote 4 tensors of step 20 to run-step-20.npz")
    assert left_out == "left out, since no values were kept: gradient/fc1.weight"
    trial = tevent.create_trial(run)
    with np.load("run-step-20.npz") as archive:
        assert archive.files == ["fc1.weight", "fc10.weight", "fc2.weight", "scalar/loss"]
        for name, value in archive.items():
            np.testing.assert_array_equal(value, trial.tensor(name).value(20))


@pytest.mark.parametrize(
    ("arguments", "path", "count"),
    [
        ([], "run-step-390.npz", 4),
        (["-r", "loss"], "run-step-399.npz", 1),
        (["--step", -1, "."], "run-step-399.npz", 1),
        (["--mode", "eval", "-c", "weights"], "run-eval-step-0.npz", 3),
        (["--mode", "train", "mine.npz"], "mine.npz", 4),
    ],
)
def test_the_step_and_the_path(run, tmp_path, arguments, path, count):
    assert len(json_of("export", run, *arguments)["tensors"]) == count
    assert [file.name for file in tmp_path.iterdir()] == [path]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "names"),
    [
        (["export", "RUN"], ["last-step-0.npz", "last-step-0-2.npz"]),
        (["export", "RUN", "."], ["./last-step-0.npz", "./last-step-0-2.npz"]),
        (["export", "RUN", "--tensorboard"], ["last-tensorboard", "last-tensorboard-2"]),
        (["report", "RUN"], ["report.html", "report-2.html"]),
    ],
)
def test_a_default_name_is_used_again_only_by_the_same_run(command, names):
    def content(name):
        return [file.read_bytes() for file in [name, *sorted(name.rglob("*"))] if file.is_file()]

    def written_for(run):
        return Path(json_of(*(run if word == "RUN" else word for word in command))["path"])

    for number in (0, 1):
        record_steps(every_step(f"{number}/last"), 1, offset=number).close()
    first = written_for("0/last")
    before = content(first)
    assert [first, written_for("1/last")] == list(map(Path, names))
    assert content(first) == before != content(Path(names[1]))
    assert [written_for("1/last"), written_for("0/last")] == list(map(Path, names[::-1]))

    shutil.rmtree("0/last")
    record_steps(every_step("0/last"), 1).close()
    assert written_for("0/last") == Path(names[1].replace("-2", "-3"))


def test_a_default_name_spares_a_file_of_the_users(run):
    Path("run-step-390.npz").write_text("mine")
    assert json_of("export", run)["path"] == "run-step-390-2.npz"
    assert Path("run-step-390.npz").read_text() == "mine"


def test_every_dtype_loads_with_plain_numpy_and_keeps_its_values(odd_run, odd_values):
    document = json_of("export", odd_run, "odd.npz")
    widened = {t["name"]: t["dtype"] for t in document["tensors"] if t["widened"]}
    assert widened == {"bfloat16": "bfloat16", "float8": "float8_e5m2"}
    with np.load("odd.npz") as archive:
        assert archive.zip.getinfo("bfloat16.npy").comment == b"bfloat16"
        values = {unquote(key): value for key, value in archive.items()}
    assert values.keys() == odd_values.keys()
    for name, original in odd_values.items():
        assert values[name].dtype == (np.float32 if name in widened else original.dtype)
        assert values[name].shape == original.shape
        assert values[name].astype(original.dtype).tobytes() == original.tobytes()


def test_names_cannot_lead_out_of_a_folder(odd_run, tmp_path):
    lines = lines_of("export", odd_run)
    assert lines[1].startswith("widened to float32, exactly: bfloat16")
    assert lines[2].startswith("renamed: ")
    (file,) = tmp_path.iterdir()
    assert file.name == "__0m__b_odd-step-0.npz"
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            assert member.isprintable() and not PureWindowsPath(member).anchor
            assert not {"", ".", ".."} & set(member.split("/"))


def test_no_file_is_written_without_values(run, tmp_path):
    assert "save_raw_tensor" in error_of("export", run, "-c", "gradients")
    assert "save_raw_tensor" in error_of("export", run, "-c", "gradients", "--step", 10)
    assert list(tmp_path.iterdir()) == []


def test_a_place_that_cannot_be_written(run):
    assert "there is no folder nowhere" in error_of("export", run, "nowhere/x.npz")
    assert "not to a URL" in error_of("export", run, "memory://x.npz")


def test_damage_leaves_an_earlier_file_as_it_was(out_dir, tmp_path):
    record_steps(every_step(out_dir), 1, size=5000).close()
    next(out_dir.glob("tensors/*")).write_bytes(b"")
    Path("x.npz").write_text("earlier")
    assert "tensors/" in error_of("export", out_dir, "x.npz")
    assert Path("x.npz").read_text() == "earlier"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["run", "x.npz"]


def test_an_unfinished_step_is_exported_with_a_warning(out_dir):
    record_steps(every_step(out_dir), 2).flush()
    assert "step 1 has not ended" in invoke("export", out_dir, "x.npz").stderr
    with np.load("x.npz") as archive:
        assert archive["x"].tolist() == [1, 1, 1]


def test_nothing_is_put_among_the_tables_of_a_run(out_dir):
    record_steps(every_step(out_dir), 1).close()
    files = sorted(out_dir.rglob("*"))
    assert "only the files of the run" in error_of("export", out_dir, out_dir / "events")
    assert "own events/" in error_of("export", out_dir, "--tensorboard", out_dir / "events/board")
    assert sorted(out_dir.rglob("*")) == files


def test_a_name_that_no_zip_file_can_hold(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("%" * 22_000, np.ones(1))
    assert "too long" in error_of("export", out_dir)
