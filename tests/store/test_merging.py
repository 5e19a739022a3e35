"""A merge copies large files of live/, and decodes no file whose rows it still has."""

import duckdb
import fastparquet
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tevent
from tests.runs import every_step
from tevent._store.parquet import event_files
from tevent._store.write import merger
from tevent.exceptions import TeventWarning

FLUSHES = [2, 3, 60, 70, 1, 90]  # the steps in each; the large ones fill a window


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(event_files, "ROW_GROUP_ROWS", 32)
    monkeypatch.setattr(event_files, "SORT_WINDOW_BYTES", 80_000)


def record(out_dir, **arguments):
    config = tevent.ReductionConfig(["median"], save_raw_tensor=True, histogram=True)
    hook = every_step(out_dir, reduction_config=config, flush_seconds=3600, **arguments)
    for steps in FLUSHES:
        for _ in range(steps):
            hook.set_mode(tevent.modes.EVAL if hook.step > 200 else tevent.modes.TRAIN)
            hook.begin_step()
            hook.save_tensor("b", np.array([hook.step, -0.0 if hook.step % 2 else 0.0]))
            hook.save_tensor("a", np.full(3, hook.step, np.int32))
            hook.save_scalar("c", hook.step / 4)
        hook.flush()
    return hook


def in_order(table):
    return table.sort_by("seq").to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize(("compression", "buffer_bytes"), [(None, 1 << 29), ("zstd", 2 << 20)])
def test_every_engine_reads_a_file_that_was_joined(out_dir, compression, buffer_bytes):
    hook = record(out_dir, compression=compression, max_buffer_bytes=buffer_bytes)
    live = sorted(out_dir.glob("live/*"))
    expected = in_order(pa.concat_tables(map(pq.read_table, live)))
    pages = live[-1].read_bytes()[4 : -8 - pq.read_metadata(live[-1]).serialized_size]
    hook.close()

    [file] = out_dir.glob("events/*")
    assert pages in file.read_bytes()
    assert in_order(pq.read_table(file, page_checksum_verification=True)) == expected
    assert [row["mean"] for row in expected[2::3]] == [step / 4 for step in range(sum(FLUSHES))]
    assert [row["mode"] for row in expected[::3]] == ["TRAIN"] * 202 + ["EVAL"] * 24
    with file.open("rb") as stream:
        frames = [fastparquet.ParquetFile(stream).to_pandas()]
    frames += [polars.read_parquet(file).to_pandas(), duckdb.sql(f"FROM '{file}'").df()]
    for frame in frames:
        for column in ("seq", "worker", "mode", "kind", "name", "step", "max"):
            assert frame.sort_values("seq")[column].tolist() == [row[column] for row in expected]
    groups = map(pq.read_metadata(file).row_group, range(pq.read_metadata(file).num_row_groups))
    codecs = {group.column(0).compression for group in groups}
    assert codecs == {"ZSTD" if compression else "UNCOMPRESSED"}
    assert tevent.verify(out_dir).problems == []
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("a").value(100).tolist() == [100] * 3
    assert trial.steps() == list(range(sum(FLUSHES)))


def test_no_file_of_a_short_run_is_decoded(out_dir, monkeypatch):
    monkeypatch.setattr(merger, "read_source", None)
    record(out_dir).close()
    assert pq.read_table(out_dir / "events").num_rows == 3 * sum(FLUSHES)


@pytest.mark.parametrize("index", [0, 2], ids=["small", "large"])
def test_damage_is_not_copied_in_silence(out_dir, index):
    hook = record(out_dir)
    file = sorted(out_dir.glob("live/*"))[index]
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 0xFF
    file.write_bytes(content)
    with pytest.warns(TeventWarning, match=f"{file.name} is damaged"):
        hook.close()
