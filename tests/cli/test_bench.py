"""`tevent bench` on folders. What it measures is checked against other counts, never a clock."""

import glob
import math
import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow.fs import LocalFileSystem

from tests.cli.running import error_of, invoke, json_of, start
from tevent.cli._bench import results, rounds
from tevent.cli._bench.rank import Load, Rank
from tevent.cli._bench.rounds import Case, Measurement, Round
from tevent.cli._bench.scratch import Scratch
from tevent.cli._bench.values import Values
from tevent.cli._bench.waiting import Waiter
from tevent.cli._commands.bench import _DTYPES, _bytes, _size
from tevent.exceptions import DamagedRunError

QUICK = ("--seconds", 0.01)
# A test run that was started in the background hands down an ignored SIGINT.
MAIN = (
    "import signal, tevent.cli; signal.signal(signal.SIGINT, signal.default_int_handler); "
    "tevent.cli.main()"
)


def children_of(pid):
    listed = Path(f"/proc/{pid}/task/{pid}/children").read_text()
    return list(map(int, listed.split()))


def everything_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def free_space(monkeypatch):
    usage = shutil.disk_usage(".")
    return lambda size: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=size)
    )


@pytest.mark.slow
def test_it_stores_every_byte_within_the_free_space_and_changes_nothing(
    tmp_path, monkeypatch, spool, free_space
):
    store = tmp_path / "a [b]*"
    (store / "run").mkdir(parents=True)
    (store / "probe").write_text("mine")
    (tmp_path / "checkpoints.json").write_text("what no hook could read")
    monkeypatch.setenv("CHECKPOINT_CONFIG_FILE_PATH", str(tmp_path / "checkpoints.json"))
    monkeypatch.setenv("RANK", "5"), monkeypatch.setenv("WORLD_SIZE", "8")
    monkeypatch.setattr(rounds, "MOST_ROUNDS", 2)
    monkeypatch.setattr(rounds, "_POOL_BYTES", 0)
    monkeypatch.setattr(rounds, "_SMALLEST_POOL_BYTES", 1 << 20)  # so that it is used many times
    free_space(64 << 20)
    before, children = everything_in(tmp_path), children_of(os.getpid())

    found = json_of("bench", store, "--size", "256KiB", "--workers", 2, "--seconds", 600)

    assert everything_in(tmp_path) == before and not spool.exists()
    assert children_of(os.getpid()) == children
    (row,) = found["results"]
    assert (row["tensor_bytes"], row["workers"], len(row["rounds"])) == (256 << 10, 2, 2)
    for each in row["rounds"]:
        assert 8 << 20 <= each["value_bytes"] < each["stored_bytes"] < 1.02 * each["value_bytes"]
        assert each["value_bytes"] <= 16 << 20
        assert each["device_bytes"] is None or each["device_bytes"] >= each["stored_bytes"]
    stored, seconds = (sum(r[key] for r in row["rounds"]) for key in ("stored_bytes", "seconds"))
    assert row["stored_bytes_per_second"] == stored / seconds
    assert found["compared_tensors"] >= 4 and found["model_bytes"] == 10**9


@pytest.mark.slow
def test_the_table_has_a_row_for_each_choice_and_says_that_memory_is_no_disk(tmp_path):
    folder = Path("/dev/shm", f"tevent-{os.getpid()}")
    options = "--dtype", "bfloat16", "--compression", "none,zstd", "--model-size", "14 GB"
    result = invoke("bench", folder / "new", *options, *QUICK)
    lines = result.stdout.splitlines()
    assert lines[0] == f"store    {folder}/new (tmpfs)" and result.stderr == ""
    assert [line.split()[3:5] for line in lines[5:7]] == [
        ["bfloat16", codec] for codec in ("none", "zstd")
    ]
    assert lines[8].startswith("At best, a model of 14 GB can be saved every ")
    assert "note: this folder is in memory (tmpfs), so these are no disk's figures" in lines
    assert any("smaller than --size" in line for line in lines)
    assert not folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["Ctrl-C", "SIGTERM", "a killed worker"])
def test_nothing_is_left_after(ending, tmp_path, spool):
    arguments = "bench", tmp_path / "new/folder", "--seconds", 600
    with start(*arguments, python=("-c", MAIN), start_new_session=True) as process:
        while not glob.glob(f"{tmp_path}/new/folder/*/run/*"):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        (worker,) = children_of(process.pid)
        if ending == "a killed worker":
            os.kill(worker, signal.SIGKILL)
        elif ending == "SIGTERM":
            process.terminate()
        while ending == "Ctrl-C" and any(tmp_path.iterdir()):  # again and again, to the group
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.02)
        output, errors = process.communicate(timeout=60)
    if ending == "a killed worker":
        assert process.returncode == 2 and errors.endswith(b"process ended: Killed\n")
    elif ending == "SIGTERM":
        assert (process.returncode, errors) == (143, b"")
    else:
        assert process.returncode in (130, -signal.SIGINT)
    assert output == b"" and not os.path.exists(f"/proc/{worker}")
    assert list(tmp_path.iterdir()) == [] and not spool.exists()


class LikeHdfs(ArrowFSWrapper):
    """As with any of pyarrow's filesystems, its `rmdir` removes a folder with all that it holds."""

    protocol = "likehdfs"

    def __init__(self, **options):
        super().__init__(LocalFileSystem(), **options)


fsspec.register_implementation(LikeHdfs.protocol, LikeHdfs, clobber=True)


@pytest.mark.parametrize("scheme", ["", "likehdfs://"])
def test_a_parent_that_it_made_stays_if_someone_else_has_used_it(scheme, tmp_path):
    with Scratch(f"{scheme}{tmp_path}/new/folder", Waiter(math.inf)):
        (tmp_path / "new/theirs").write_bytes(b"kept")
    assert everything_in(tmp_path) == {tmp_path / "new": False, tmp_path / "new/theirs": b"kept"}


def test_the_plain_write_has_as_many_threads_as_the_hook(tmp_path):
    rank = Rank()
    rank.begin(str(tmp_path), "float32", "none", 1 << 20)
    rank.prepare(Load(10_000, tensors=1, in_step=1))
    with mock.patch("tevent.cli._bench.rank.ThreadPoolExecutor") as pool:
        rank.write_plainly()
    rank.open()
    threads = rank._hook.session.attempt.writer._publisher.uploads.threads
    rank.close()
    pool.assert_called_once_with(len(threads))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([""], "blank"),
        (["file"], "file is not a folder"),
        (["file/below"], "file is not a folder"),
        (["/proc/tevent"], "cannot measure /proc/tevent: "),
        (["s3:/bucket"], "drops a slash"),
        (["memory://x"], "memory of one process"),
        (["nonesuch://me:p@hunter22@x"], "cannot measure nonesuch://x: "),
        (["new", "--size", "4 apples"], "'--size': '4 apples' is not a size"),
        (["new", "--size", "0"], "'0' is not a size"),
        (["new", "--size", "1,024"], "comma"),
        (["new", "--size", "3"], "holds no float32"),
        (["new", "--size", "1PB"], "of memory"),
        (["new", "--workers", "1,x"], "'x'"),
        (["new", "--workers", "0"], "--workers"),
        (["new", "--dtype", "float"], "'bfloat16'"),
        (["new", "--compression", "zip"], "'zstd'"),
        (["new", "--model-size", "big"], "'--model-size': 'big' is not a size"),
        (["new", "--model-size", "7B"], "not parameters"),
        (["new", "--seconds", "nan"], "above 0"),
        (["new", "--size", "30MB"], "100.0 MB free, and needs 240.0 MB"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(arguments, words, free_space):
    Path("file").touch()
    free_space(10**8)
    line = error_of("bench", *arguments)
    assert words in line and "hunter22" not in line
    assert os.listdir() == ["file"]


@pytest.mark.parametrize(
    ("text", "size", "shown"),
    [
        ("4096", 4096, "4 KiB"),
        ("64k", 64_000, "64 kB"),
        ("512 MiB", 512 << 20, "512 MiB"),
        ("1.5gb", 1_500_000_000, "1.5 GB"),
        ("2Gi", 2 << 30, "2 GiB"),
        ("1e9", 10**9, "1 GB"),
        ("999_999 bytes", 999_999, "1 MB"),
    ],
)
def test_sizes(text, size, shown):
    assert _size(text) == size and _bytes(size) == shown


@pytest.mark.slow
@pytest.mark.parametrize("dtype", _DTYPES)
def test_tensors_all_differ_and_hardly_compress_and_the_plain_write_has_their_bytes(dtype):
    values, count, size = Values(dtype, 1 << 20), 20, 300_000
    values.prepare(count * size)
    tensors = [values.tensor(number, size) for number in range(count)]
    contents = [tensor.tobytes() for tensor in tensors]
    assert len(set(contents)) == count and set(map(len, contents)) == {size}
    assert b"".join(values.stretches(count, size)) == b"".join(contents)
    assert np.isfinite(tensors[-1].astype(float)).all()
    assert len(pa.compress(contents[0], "zstd")) > 0.65 * size


def test_the_check_finds_what_is_missing_or_changed(tmp_path):
    rank = Rank()
    rank.begin(str(tmp_path), "float32", "none", 1 << 20)
    rank.prepare(Load(10_000, tensors=7, in_step=3))
    rank.open()
    rank.save_all()
    (file,) = tmp_path.glob("run/tensors/*")
    files = {f"tensors/{file.name}"}
    assert rank.check(files, seconds=600) == 7
    with pytest.raises(DamagedRunError, match=f"{file.name} is missing"):
        rank.check(set(), seconds=600)
    rank._values.tensor(4, 10_000)[0] += 1
    with pytest.raises(DamagedRunError, match="t1 of step 1 came back with other values"):
        rank.check(files, seconds=600)
    rank.prepare(Load(10_000, tensors=8, in_step=3))
    with pytest.raises(DamagedRunError, match="7 of 8 tensors"):
        rank.check(files, seconds=600)


def test_damage_is_a_finding(tmp_path, monkeypatch):
    def damaged(*_):
        raise DamagedRunError("t0 is wrong")

    monkeypatch.setattr(Measurement, "run", damaged)
    assert "does not give back what was stored: t0" in invoke("bench", "new", code=1).stderr
    assert os.listdir() == []


@pytest.mark.parametrize(("model", "wait", "interval"), [(200, 0.2, 2), (1000, 6, 10)])
def test_a_model_waits_for_its_copy_or_for_what_the_buffers_cannot_hold(model, wait, interval):
    measured = Measurement(Case(1, 4, "float32", "zstd"), None, None, 0)
    measured.rounds = [Round(4, 200, 100, None, seconds, 1) for seconds in (1, 3)]
    measured.wait_seconds_per_byte, measured.buffer_bytes = 0.001, 400
    row = results.figures_of(measured, model)
    assert (row.model_wait_seconds, row.model_interval_seconds) == (wait, interval)
    rates = row.stored_bytes_per_second, row.value_bytes_per_second, row.plain_bytes_per_second
    assert rates == (50, 100, 200)
