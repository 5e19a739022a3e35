"""What must hold alike on a local disk, in memory and on S3."""

import secrets
from dataclasses import dataclass

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tevent
from tests.runs import eventually, every_step, record_steps
from tevent.exceptions import DamagedRunError, SMDebugRuntimeError, TeventWarning
from tevent.store import merger


@dataclass
class Run:
    url: str
    fs: object

    def files(self, folder=""):
        return self.fs.find(f"{self.url}/{folder}")

    def published_steps(self):
        files = [pa.BufferReader(self.fs.cat_file(path)) for path in self.files("events")]
        return sorted(step for file in files for step in pq.read_table(file)["step"].to_pylist())


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def run(request, out_dir):
    if request.param == "s3":
        return Run(request.getfixturevalue("url"), request.getfixturevalue("server").fs)
    url = str(out_dir) if request.param == "disk" else f"memory://{secrets.token_hex(4)}/run"
    return Run(url, fsspec.core.url_to_fs(url)[0])


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_round_trip(run, rng, compression):
    values = {
        "small": rng.integers(0, 9, (2, 3)),
        "empty": np.zeros((0, 4), np.float16),
        "text": np.array(["ä", "b" * 5000]),
        "over the cap": rng.standard_normal((600, 700)),
    }
    with every_step(f"{run.url}/", max_buffer_bytes=2 << 20, compression=compression) as hook:
        hook.save_tensors(values)
    trial = tevent.create_trial(run.url)
    assert (trial.status, trial.tensor_names()) == ("finished", sorted(values))
    for name, value in values.items():
        np.testing.assert_array_equal(trial.tensor(name).value(0), value, strict=True)


def test_a_reader_follows_the_writer_through_merges(run, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_FILES", 2)
    hook = record_steps(every_step(run.url), 1, size=2000)
    trial = tevent.create_trial(run.url)
    for step in range(1, 6):
        record_steps(hook, 1, size=2000).flush()
        assert (trial.status, trial.steps()) == ("running", list(range(step)))
        assert trial.tensor("x").value(step)[-1] == step
    eventually(lambda: len(run.files("events")) == 3)
    hook.close()
    assert (trial.status, trial.steps()) == ("finished", list(range(6)))
    assert (run.published_steps(), run.files("live")) == (list(range(6)), [])


def test_an_unchanged_tensor_is_stored_once(run, rng):
    value = rng.standard_normal(50_000)
    with every_step(run.url) as hook:
        for _ in range(3):
            hook.begin_step()
            hook.save_tensor("x", value)
            hook.flush()
    assert sum(map(run.fs.size, run.files("tensors"))) < 1.1 * value.nbytes
    assert np.array_equal(tevent.create_trial(run.url).tensor("x").value(2), value)


def test_a_restart_hides_the_abandoned_steps(run):
    with pytest.raises(KeyError), every_step(run.url) as hook:
        state = record_steps(hook, 2).state_dict()
        record_steps(hook, 3)
        raise KeyError
    with every_step(run.url) as hook:
        hook.load_state_dict(state)
        record_steps(hook, 1, offset=100)
    assert tevent.create_trial(run.url).tensor("x").series()[1].tolist() == [0, 1, 102]
    assert run.published_steps() == [0, 1, 2, 2, 3, 4]
    with pytest.raises(SMDebugRuntimeError, match="resume=True"):
        every_step(run.url)


def test_a_deleted_run_is_not_recreated(run):
    hook = record_steps(every_step(run.url), 2)
    hook.flush()
    run.fs.rm(run.url, recursive=True)
    with pytest.warns(TeventWarning, match="was deleted"):
        record_steps(hook, 2, size=2000).close()
    assert run.files() == []


def test_verify_finds_damaged_values(run):
    record_steps(every_step(run.url), 2, size=50_000).close()
    verification = tevent.verify(run.url)
    assert (verification.ok, verification.rows, verification.blobs) == (True, 2, 2)
    [path] = run.files("tensors")
    content = bytearray(run.fs.cat_file(path))
    content[1000] ^= 1
    run.fs.pipe_file(path, bytes(content))
    assert path.rpartition("/")[2] in tevent.verify(run.url).problems[0]
    with pytest.raises(DamagedRunError):
        tevent.create_trial(run.url).tensor("x").value(0)


def test_repair_publishes_live_rows_and_removes_orphans(run, monkeypatch):
    monkeypatch.setattr(merger.Merger, "finish", lambda *arguments: False)
    record_steps(every_step(run.url), 3, size=2000).close()
    kept = run.files("tensors")
    run.fs.pipe_file(kept[0].replace("-00000000.", "-00000099."), b"orphan")
    before = run.files()
    plan = tevent.repair(run.url, dry_run=True)
    assert (run.files(), run.published_steps()) == (before, [])
    assert tevent.repair(run.url) == plan
    assert (run.published_steps(), run.files("live"), run.files("tensors")) == ([0, 1, 2], [], kept)
    assert tevent.verify(run.url).ok
