"""`verify` and `export` take memory and reads that follow the job, not the tensor or the run."""

import tracemalloc

import ml_dtypes
import numpy as np
import pyarrow.parquet as pq
import pytest

import tevent
from tests.cli.running import error_of, json_of
from tests.runs import every_step, record_steps
from tevent._store.format import EVENTS, EventFile
from tevent._store.parquet import event_files
from tevent._store.read import row_groups, values
from tevent._store.read.reader import RunReader
from tevent._store.records import FileRecord
from tevent.cli import _stored_values

MIB = 1 << 20


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (values, _stored_values):
        monkeypatch.setattr(module, "WHOLE_BYTES", MIB)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_large_tensor_is_never_whole_in_memory(out_dir, small_pieces):
    value = np.resize(np.arange(251, dtype=ml_dtypes.bfloat16), (32, MIB))
    with every_step(out_dir, max_buffer_bytes=32 * MIB) as hook:
        hook.save_tensor("x", value)
    record_steps(every_step("warm"), 1).close()
    json_of("export", "warm", "--tensorboard")  # imports take memory too
    for command in (["verify"], ["export", "x.npz"], ["export", "--tensorboard"]):
        assert peak_of(lambda c=command: json_of(c[0], out_dir, *c[1:])) < 0.6 * value.nbytes
    with np.load("x.npz") as archive:
        assert np.array_equal(archive["x"], value.astype(np.float32))

    with max(out_dir.glob("tensors/*"), key=lambda file: file.stat().st_size).open("r+b") as file:
        file.seek(MIB // 2)
        file.write(b"\xff" * 4)
    assert "not those that were recorded" in tevent.verify(out_dir).problems[0]
    assert "not those that were recorded" in error_of("export", out_dir, "y.npz")


def test_large_shards_are_joined_along_any_axis(tmp_path, small_pieces):
    whole = np.arange(3 * MIB // 2, dtype=np.int32).reshape(3, -1, 4)
    with every_step(tmp_path / "run") as hook:
        hook.save_tensors({"left": whole[..., :3], "right": whole[..., 3:]})
    trial = tevent.create_trial(tmp_path / "run")
    parts = trial.events(columns=list(values.VALUE_COLUMNS)).sort_by("name").to_pylist()
    for part, at in zip(parts, (0, 3), strict=True):
        part["shard"] = {"global_shape": list(whole.shape), "offsets": [0, 0, at]}
    shape, pieces = _stored_values.in_pieces(trial._run, parts, str(tmp_path))
    assert np.array_equal(np.concatenate(list(pieces)).reshape(shape), whole)


def test_many_names_share_their_reads(out_dir, monkeypatch):
    saved = {f"n{number}": np.full(2, number) for number in range(3000)}
    with every_step(out_dir) as hook:
        hook.save_tensors(saved)
    reads, read = [], row_groups.read_groups
    monkeypatch.setattr(row_groups, "read_groups", lambda *a: reads.append(1) or read(*a))
    monkeypatch.setattr(RunReader, "row", None)
    monkeypatch.setattr(_stored_values, "_READ_BYTES", MIB // 2)
    json_of("export", out_dir, "x.npz")
    assert len(reads) < 30
    with np.load("x.npz") as archive:
        assert archive.files == sorted(saved)
        assert all(np.array_equal(archive[name], saved[name]) for name in archive.files[::50])


def test_only_the_values_of_the_exported_step_are_read(out_dir, monkeypatch):
    record_steps(every_step(out_dir), 50).close()
    steps, scan = set(), RunReader.scan

    def watched(reader, columns, *arguments, **options):
        for table in scan(reader, columns, *arguments, **options):
            steps.update(table["step"].to_pylist() if "data" in columns else ())
            yield table

    monkeypatch.setattr(RunReader, "scan", watched)
    assert json_of("export", out_dir)["step"] == 49
    assert steps == {49}


@pytest.mark.parametrize(
    ("revision", "kept", "is_sound"),
    [
        (0, [0, 1, 2, 3], True),
        (0, [0, 1, 3], False),
        (0, [1, 2, 3], False),
        (0, [], False),
        (1, [3, 1], True),
        (1, [], True),
        (1, [1, 1], False),
        (1, [1, 4], False),
    ],
)
def test_only_a_compacted_file_may_lack_rows(out_dir, monkeypatch, revision, kept, is_sound):
    for folder, count in ((out_dir, 4), ("longer", 5)):
        with every_step(folder) as hook:
            hook.save_tensors({f"n{number}": np.ones(2) for number in range(count)})
    (old,) = out_dir.glob("events/*")
    old.unlink()
    rows = pq.read_table("longer/events").sort_by("seq").take(np.array(kept, int))
    file = EventFile(EVENTS, old.name[:16], 0, 3, revision=revision)
    (out_dir / file.path).write_bytes(event_files.live_content(rows, FileRecord(0, {}), None))
    monkeypatch.setattr(event_files, "_FETCHED_WHOLE_BYTES", 0)
    found = tevent.verify(out_dir)
    assert [p.endswith("once each") for p in found.problems] == ([] if is_sound else [True])
    assert found.rows == len(kept)
