"""Runs stored with fewer columns than the format has today, and with more."""

import shutil

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tevent
from tests.durability.columns import LATER, add_column, drop_columns
from tests.durability.jobs import kill, snapshot
from tests.runs import every_step, record_steps
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS_SCHEMA
from tevent._store.write import merger
from tevent.exceptions import TeventWarning


@pytest.fixture
def run(out_dir):
    """Steps 0 to 2 in a file that settling made, 3 and 4 in a writer's own, 5 and 6 in live/."""
    kill(out_dir, record_steps(every_step(out_dir), 3, size=2000))
    record_steps(every_step(out_dir), 2, size=2000).session.end("failure")
    hook = record_steps(every_step(out_dir), 1, size=2000)
    hook.flush()
    kill(out_dir, record_steps(hook, 1, size=2000))
    assert len([*out_dir.glob("events/*-v2.parquet")]) == 1
    return out_dir


def row_files(run):
    return [*run.glob("events/*"), *run.glob("live/*")]


def assert_is_plain(run, steps):
    assert all(pq.read_schema(file).names == EVENTS_SCHEMA.names for file in run.glob("events/*"))
    rows = duckdb.read_parquet(f"{run}/events/*.parquet").select("step", *LATER).order("step")
    assert rows.fetchall() == [(step, *[None] * len(LATER)) for step in steps]
    found = tevent.verify(run)
    assert (found.problems, found.notes) == ([], [])


@pytest.mark.slow
def test_a_column_that_files_lack_reads_as_null(run):
    expected = tevent.create_trial(run).events()
    drop_columns(row_files(run))
    before, trial = snapshot(run), tevent.create_trial(run)
    assert trial.events() == expected
    assert trial.events(columns=LATER[:1])[LATER[0]].to_pylist() == [None] * 7
    assert [trial.tensor("x").value(step)[0] for step in range(7)] == list(range(7))
    assert tevent.verify(run).ok
    assert snapshot(run) == before


def test_a_finished_run_without_a_column_is_sound(out_dir):
    record_steps(every_step(out_dir), 2).close()
    drop_columns(row_files(out_dir))
    found = tevent.verify(out_dir)
    assert (found.problems, found.notes) == ([], [])


def test_a_missing_column_that_cannot_be_null_is_damage(out_dir):
    record_steps(every_step(out_dir), 2).close()
    drop_columns(row_files(out_dir), ["numel"])
    assert "numel" in " ".join(tevent.verify(out_dir).problems)
    with pytest.warns(TeventWarning, match="damaged"):
        tevent.create_trial(out_dir).events()


def test_a_continued_run_has_the_same_columns_in_all_of_events(run):
    drop_columns(row_files(run))
    record_steps(every_step(run), 2).close()
    assert_is_plain(run, range(9))


def test_so_has_a_run_that_first_ended_without_rows(out_dir):
    tevent.Hook(out_dir).close()
    drop_columns(row_files(out_dir))
    record_steps(every_step(out_dir, resume=True), 2).close()
    assert_is_plain(out_dir, range(2))


@pytest.mark.slow
def test_verify_notes_files_that_differ_and_repair_widens_them(run):
    tevent.repair(run)
    drop_columns(sorted(run.glob("events/*"))[:1])
    found = tevent.verify(run)
    assert found.ok and "differ in their columns" in found.notes[0]
    repaired = tevent.repair(run)
    assert len(repaired.published) == 1 and repaired.published != repaired.removed
    assert_is_plain(run, range(7))


@pytest.mark.slow
def test_widening_may_be_cut_short_anywhere(out_dir, tmp_path, monkeypatch):
    hook = every_step(out_dir)
    with monkeypatch.context() as patch:
        patch.setattr(merger, "MERGE_ROWS", 1)
        for _ in range(2):
            record_steps(hook, 1).flush()
    record_steps(hook, 1).close()
    first = min(out_dir.glob("events/*"))
    first.rename(first.with_stem(f"{first.stem}-v2"))
    drop_columns(row_files(out_dir))
    expected, publish = tevent.create_trial(out_dir).events(), RunFolder.publish
    for allowed in range(6):  # each of three files is written twice
        run, left = shutil.copytree(out_dir, tmp_path / str(allowed)), [None] * allowed

        def limited(*arguments, left=left):
            if not left:
                raise KeyboardInterrupt
            left.pop()
            publish(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(RunFolder, "publish", limited)
            tevent.repair(run)
        assert tevent.create_trial(run).events() == expected
        tevent.repair(run)
        assert_is_plain(run, range(3))
        assert not (run / "events" / f"{first.stem}-v2.parquet").exists()


def marks(run, folder):
    tables = [pq.read_table(file) for file in run.glob(f"{folder}/*")]
    rows = pa.concat_tables(tables, promote_options="default").sort_by("step")
    return rows["mark"].to_pylist()


def test_repair_keeps_a_column_that_it_does_not_know(run):
    add_column(sorted(run.glob("live/*"))[-1:])
    assert tevent.repair(run).left == []
    assert marks(run, "events") == [None] * 6 + ["step 6"]


@pytest.mark.slow
def test_a_restart_keeps_it_on_both_sides_of_a_split(run):
    add_column(row_files(run))
    drop_columns(row_files(run))
    with every_step(run) as hook:
        hook.begin_step(2)
    assert marks(run, "events") == ["step 0", "step 1"]
    assert marks(run, "abandoned") == [f"step {step}" for step in range(2, 7)]


def test_a_writers_own_merge_keeps_it(out_dir):
    with record_steps(every_step(out_dir), 2) as hook:
        hook.flush()
        add_column(row_files(out_dir))
        record_steps(hook, 1)
    assert marks(out_dir, "events") == ["step 0", "step 1", None]
    assert not any(out_dir.glob("live/*"))
