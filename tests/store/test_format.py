"""The files of a run, as other programs see them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash

import tevent
from tests.runs import eventually, every_step, record_steps, stored
from tevent._store.format import EVENTS_SCHEMA, TENSORS_SCHEMA
from tevent._store.parquet import event_files
from tevent._store.write import merger
from tevent.exceptions import DamagedRunError, TeventWarning, UnsupportedFormatVersion


def only(paths):
    (path,) = paths
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_layout_of_a_running_and_of_a_finished_run(out_dir):
    def files():
        found = (str(path.relative_to(out_dir)) for path in out_dir.rglob("*") if path.is_file())
        names = (re.sub("[0-9a-f]{16}", "W", name) for name in found)
        return sorted({re.sub(r"(?<=heads/W-)\d+", "N", name) for name in names})

    hook = every_step(out_dir)
    record_steps(hook, 2, size=5000).flush()
    record_steps(hook, 1).flush()
    constant = [
        "meta/collections/W-1.json",
        "meta/heads/W-N.json",
        "meta/heads/W.json",
        "meta/starts/W.json",
        "tensors/W-00000000.parquet",
    ]
    assert files() == [
        "live/W-000000000000-000000000001.parquet",
        "live/W-000000000002-000000000002.parquet",
        *constant,
    ]
    footer = pq.read_metadata(max(out_dir.glob("live/*"))).metadata[b"tevent"]
    assert json.loads(footer)["last_ended_step"] == 1

    record_steps(hook, 1).close()
    assert files() == ["events/W-000000000000-000000000003.parquet", *constant]
    head = json.loads(only(out_dir.glob("meta/heads/*-*")).read_text())
    assert (head["status"], head["last_seq"], head["last_ended_step"]) == ("finished", 3, 3)
    start = json.loads(only(out_dir.glob("meta/starts/*")).read_text())
    assert (start["format_version"], start["worker"], start["first_step"]) == (2, "worker_0", 0)
    assert start["environment"]["libraries"]["tevent"] == tevent.__version__


@pytest.mark.slow
@pytest.mark.parametrize("limit", [("MERGE_ROWS", 4), ("MERGE_SECONDS", 0), ("MERGE_BYTES", 1)])
def test_live_files_move_to_events_while_the_job_runs(out_dir, monkeypatch, limit):
    monkeypatch.setattr(merger, *limit)
    hook = every_step(out_dir)
    for _ in range(4):
        record_steps(hook, 2).flush()
    eventually(lambda: not list(out_dir.glob("live/*")))
    assert sorted(pq.read_table(out_dir / "events")["seq"].to_pylist()) == list(range(8))


def test_other_engines_read_the_tables_as_they_are(out_dir):
    config = tevent.ReductionConfig(["median"], save_raw_tensor=True, histogram=True)
    with every_step(out_dir, reduction_config=config) as hook:
        record_steps(hook, 3, size=5000)
        hook.save_tensor("y", [np.nan, 1.0])
    assert pq.read_table(out_dir / "events").schema.equals(EVENTS_SCHEMA)
    query = f"select name, step, max from '{out_dir}/events/*.parquet' where nan_count > 0"
    assert duckdb.sql(query).fetchall() == [("y", 2, 1.0)]
    assert polars.read_parquet(out_dir / "events")["mean"].to_list() == [0, 1, 2, 1]
    assert polars.read_parquet(out_dir / "tensors")["offset"].to_list() == [0, 0, 0]


@pytest.mark.slow
def test_a_large_tensor_is_chunks_in_small_row_groups(out_dir, rng):
    value = rng.standard_normal(5_000_001)
    stored(out_dir, value)
    row = only(pq.read_table(out_dir / "events").to_pylist())
    chunks = []
    for part in row["blob_parts"]:
        file = pq.ParquetFile(out_dir / part["file"])
        group = file.metadata.row_group(part["row_group"])
        assert group.total_byte_size <= 16 << 20
        assert not (group.column(3).is_stats_set or group.column(3).has_dictionary_page)
        rows = file.read_row_group(part["row_group"]).slice(part["first_row"], part["rows"])
        chunks += rows.to_pylist()
    assert {(chunk["blob"], chunk["dtype"]) for chunk in chunks} == {(row["blob"], "float64")}
    for chunk in chunks:
        assert len(chunk["data"]) <= 1 << 20
        assert np.frombuffer(chunk["data"])[0] == value[chunk["offset"]]
    assert b"".join(chunk["data"] for chunk in chunks) == value.tobytes()
    assert row["digest"] % 2**64 == xxhash.xxh3_64_intdigest(value.tobytes())


def test_an_unchanged_tensor_is_stored_once(out_dir, rng):
    frozen = rng.standard_normal(100_000)
    with every_step(out_dir) as hook:
        for _ in range(5):
            hook.begin_step()
            hook.save_tensor("frozen", frozen)
            hook.flush()
    assert pq.read_table(out_dir / "tensors").num_rows == 1
    values = tevent.create_trial(out_dir).tensor("frozen").values()
    assert [np.array_equal(value, frozen) for value in values.values()] == [True] * 5


def test_a_row_in_both_live_and_events_is_read_once(out_dir):
    hook = record_steps(every_step(out_dir), 2)
    hook.flush()
    live = only(out_dir.glob("live/*"))
    content = live.read_bytes()
    record_steps(hook, 1).close()
    live.write_bytes(content)
    assert tevent.create_trial(out_dir).events()["seq"].to_pylist() == [0, 1, 2]


def test_a_missing_file_is_never_a_silent_gap(out_dir):
    record_steps(every_step(out_dir), 3).close()
    only(out_dir.glob("events/*")).unlink()
    with pytest.warns(TeventWarning, match="no file holds rows 0 to 2 of worker_0"):
        tevent.create_trial(out_dir)


def test_damaged_values_are_never_returned(out_dir):
    tensor = stored(out_dir, np.zeros(5000))
    file = only(out_dir.glob("tensors/*"))
    content = bytearray(file.read_bytes())
    content[20_000] = 1
    file.write_bytes(content)
    with pytest.raises(DamagedRunError, match="'x' at step 0"):
        tensor.value(0)
    file.unlink()
    with pytest.raises(DamagedRunError, match=file.name):
        tensor.value(0)


def test_a_newer_format_is_refused_by_name(out_dir):
    stored(out_dir, 1)
    edit_json(only(out_dir.glob("meta/starts/*")), format_version=3)
    for open_run in (tevent.create_trial, tevent.Hook):
        with pytest.raises(UnsupportedFormatVersion, match="format version 3"):
            open_run(out_dir)


def test_unknown_columns_keys_and_files_are_ignored(out_dir):
    stored(out_dir, 7)
    edit_json(only(out_dir.glob("meta/heads/*-*")), later_key=1)
    file = only(out_dir.glob("events/*"))
    table = pq.read_table(file).add_column(0, "later_column", pa.array([1]))
    pq.write_table(table.replace_schema_metadata(pq.read_metadata(file).metadata), file)
    for folder in ("events", "meta/heads"):
        (out_dir / folder / ".DS_Store").touch()
    trial = tevent.create_trial(out_dir)
    assert (trial.tensor("x").value(0), trial.events().schema) == (7, EVENTS_SCHEMA)


@pytest.mark.slow
def test_tevents_own_layout_of_many_chunks_is_parquet_to_every_reader(out_dir, rng):
    values = [rng.bytes(size) for size in rng.integers(4097, 20_000, 1500)]
    with every_step(out_dir) as hook:
        hook.save_tensors(values)
    file = only(out_dir.glob("tensors/*"))
    assert pq.read_metadata(file).num_row_groups > 1
    assert pq.read_table(file).schema == TENSORS_SCHEMA
    assert pq.read_table(file)["data"].to_pylist() == values
    assert polars.read_parquet(file)["data"].to_list() == values
    assert duckdb.sql(f"select data from '{file}'").fetchall() == [(value,) for value in values]
    assert tevent.create_trial(out_dir).tensor("1499").value(0).tobytes() == values[-1]


@pytest.mark.parametrize("exiting", [False, True])
def test_rows_are_sorted_by_name_within_windows(out_dir, monkeypatch, exiting):
    def refuse(*_):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    if exiting:
        monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    monkeypatch.setattr(event_files, "ROW_GROUP_ROWS", 4)
    monkeypatch.setattr(event_files, "SORT_WINDOW_BYTES", 1)
    with every_step(out_dir) as hook:
        for _ in range(3):
            for name in "ba" * 2:
                hook.save_scalar(name, 1.0)
                hook.save_scalar(name, 2.0)
            hook.flush()
    rows = pq.read_table(out_dir / "events").to_pydict()
    assert sorted(rows["seq"]) == list(range(24))
    assert rows["name"] == (["scalar/a"] * 4 + ["scalar/b"] * 4) * 3


def test_a_run_may_lie_under_a_name_that_is_not_utf_8(tmp_path):
    values = np.arange(5000.0)
    assert np.array_equal(stored(tmp_path / "caf\udce9", values).value(0), values)
