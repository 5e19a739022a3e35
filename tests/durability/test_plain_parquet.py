"""events/ is the run, to an engine that knows nothing of tevent."""

import itertools
import os
import shutil
import signal
import struct
import subprocess
import sys
import time

import duckdb
import fastparquet
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tevent
from tests.durability.jobs import (
    ANOTHER_MACHINE,
    advance,
    edit_head,
    head_file,
    identities,
    kill,
    plain_rows,
    worker,
)
from tests.runs import every_step, record_steps
from tevent._store import liveness
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS_SCHEMA
from tevent._store.parquet import event_files
from tevent._store.write import merger
from tevent._store.write.ending import training_has_ended
from tevent._store.write.settling import Settling
from tevent.exceptions import SMDebugRuntimeError

pytestmark = pytest.mark.slow


def assert_is_the_run(out_dir):
    assert identities(plain_rows(out_dir)) == identities(tevent.create_trial(out_dir).events())
    found = tevent.verify(out_dir)
    assert (found.problems, found.notes) == ([], [])


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_footer_is_one_struct_that_other_readers_decode_rightly(out_dir, compression):
    steps = [n**4 for n in range(300)]
    with every_step(out_dir, compression=compression) as hook:
        for step in steps:
            hook.begin_step(step)
            hook.save_scalar("x", 1.0, timestamp=step / 1000)
        hook.save_tensor("values", np.ones(2000))
    for file in out_dir.rglob("*.parquet"):
        content = file.read_bytes()
        assert content[-9] == 0  # Thrift's end of a struct
        assert pq.read_metadata(file).serialized_size == struct.unpack("<I", content[-8:-4])[0]
    [file] = out_dir.glob("events/*")
    with file.open("rb") as stream:
        theirs = fastparquet.ParquetFile(stream).to_pandas()
    ours = pq.read_table(file).to_pandas()
    ours["time"] = ours["time"].dt.tz_localize(None)
    for column in ("seq", "step", "mode_step", "time", "name", "mean"):
        assert theirs[column].tolist() == ours[column].tolist()
    assert theirs["step"].tolist()[:300] == steps


def test_a_run_without_rows_has_its_columns(out_dir):
    tevent.Hook(out_dir).close()
    rows = duckdb.sql(f"SELECT * FROM '{out_dir}/events/*.parquet'")
    assert (rows.columns, rows.fetchall()) == (EVENTS_SCHEMA.names, [])
    assert_is_the_run(out_dir)


def test_a_file_and_its_name_are_synced_before_its_sources_go(out_dir, monkeypatch):
    synced, fsync, remove = set(), os.fsync, os.remove
    checked = []

    def remove_checked(path):
        if "/heads/" not in path:
            files = [*out_dir.glob("events/*"), *out_dir.glob("abandoned/*")]
            files += out_dir.glob("live/*-v2*")
            checked.append({p.stat().st_ino for f in files for p in (f, f.parent)} <= synced)
        remove(path)

    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "remove", remove_checked)
    with record_steps(every_step(out_dir), 2) as hook:
        state = hook.state_dict()
        record_steps(hook, 2).flush()
        hook.load_state_dict(state)
        record_steps(hook, 1)
    assert len(checked) >= 3 and all(checked)


@pytest.fixture
def unsettled(out_dir, monkeypatch):
    """Steps 0 to 5 in events/ and 6 to 9 in live/, and a killed restart from step 4."""
    monkeypatch.setattr(merger.Merger, "settle_predecessors", lambda self: None)
    monkeypatch.setattr(merger.Merger, "settle_at_end", lambda self, peers_may_have_died: None)
    hook = record_steps(every_step(out_dir), 4)
    state = hook.state_dict()
    record_steps(hook, 2).session.end("failure")
    kill(out_dir, record_steps(every_step(out_dir), 4))
    hook = every_step(out_dir)
    hook.load_state_dict(state)
    kill(out_dir, record_steps(hook, 2, offset=100))
    monkeypatch.undo()
    return out_dir


def test_settling_may_be_cut_short_anywhere(unsettled, tmp_path, monkeypatch):
    expected = tevent.create_trial(unsettled).events()
    assert expected["mean"].to_pylist() == [0, 1, 2, 3, 104, 105]
    for allowed in itertools.count():
        run, left = shutil.copytree(unsettled, tmp_path / str(allowed)), [allowed]

        def counted(real, left=left):
            def call(*arguments):
                left[0] -= 1
                if left[0] < 0:
                    raise KeyboardInterrupt
                real(*arguments)

            return call

        with monkeypatch.context() as patch:
            for method in ("publish", "remove_once"):
                patch.setattr(RunFolder, method, counted(getattr(RunFolder, method)))
            try:
                tevent.repair(run)
                break
            except KeyboardInterrupt:
                pass
        assert tevent.create_trial(run).events() == expected
        shown = identities(plain_rows(run)) if any(run.glob("events/*")) else []
        assert len(set(shown)) == len(shown)
        tevent.repair(run)
        assert_is_the_run(run)
        assert sorted(plain_rows(run, "abandoned")["step"].to_pylist()) == [4, 5, 6, 7, 8, 9]
    assert allowed >= 8


def test_verify_fails_an_ended_run_that_plain_readers_would_get_wrong(unsettled, monkeypatch):
    found = tevent.verify(unsettled)
    assert found.ok and "in live/" in " ".join(found.notes)
    with monkeypatch.context() as patch:
        patch.setattr(Settling, "settle", lambda *_: None)
        record_steps(every_step(unsettled), 1).close()
    problems = " ".join(tevent.verify(unsettled).problems)
    assert "in live/" in problems and "abandoned" in problems
    tevent.repair(unsettled)
    assert_is_the_run(unsettled)


def test_declaring_a_run_ended_settles_it(unsettled):
    training_has_ended(unsettled)
    assert_is_the_run(unsettled)


@pytest.mark.parametrize("folder", ["events", "abandoned"])
def test_a_half_written_copy_is_passed_over_and_replaced(unsettled, tmp_path, folder):
    expected = tevent.create_trial(unsettled).events()
    tevent.repair(done := shutil.copytree(unsettled, tmp_path / "done"))
    for file in done.glob(f"{folder}/*"):
        (unsettled / folder / file.name).write_bytes(file.read_bytes()[:1000])
    assert tevent.create_trial(unsettled).events() == expected
    assert tevent.repair(unsettled).left == []
    assert_is_the_run(unsettled)


def test_a_worker_that_fails_moves_the_rows_of_one_that_was_killed(out_dir):
    killed, failing = (advance(worker(out_dir, rank, 2), 3) for rank in (1, 0))
    kill(out_dir, killed)
    edit_head(head_file(out_dir, killed), process={**liveness.this_process(), "start_ticks": -1})
    failing.session.end("RuntimeError")
    assert tevent.create_trial(out_dir).status == "failed"
    assert_is_the_run(out_dir)


@pytest.mark.parametrize("rows_after", [0, 2])
def test_a_writer_that_repair_took_for_dead_goes_on_unharmed(out_dir, rows_after):
    hook = record_steps(every_step(out_dir, flush_seconds=3600), 3, size=5000)
    hook.flush()
    record_steps(hook, rows_after, size=5000)
    hook.session.attempt.writer.staging.seal()  # values whose rows are yet to come
    edit_head(head_file(out_dir, hook), process=ANOTHER_MACHINE, heartbeat=time.time() - 100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tevent._store.maintenance.verify.flush_writers_of", lambda folder: None)
        assert tevent.repair(out_dir).published
    hook.close()
    assert tevent.create_trial(out_dir).steps() == list(range(3 + rows_after))
    assert_is_the_run(out_dir)


def test_a_paused_process_is_running_however_long_it_is_silent(out_dir, monkeypatch):
    script = "import sys, tevent; tevent.Hook(sys.argv[1]).begin_step(); input('\\n')"
    job = subprocess.Popen([sys.executable, "-c", script, out_dir], stdin=-1, stdout=-1)
    with job:
        job.stdout.readline()
        job.send_signal(signal.SIGSTOP)
        try:
            monkeypatch.setattr(liveness, "heartbeat_is_fresh", lambda head: False)
            assert tevent.create_trial(out_dir).status == "running"
            with pytest.raises(SMDebugRuntimeError, match="still being written"):
                tevent.repair(out_dir)
        finally:
            job.kill()
    assert tevent.create_trial(out_dir).status == "stalled"


def test_late_rows_of_an_earlier_step_stay_in_events(out_dir):
    record_steps(every_step(out_dir), 4).session.end("failure")
    [file] = out_dir.glob("events/*")
    rows = pq.read_table(file).to_pylist()
    rows[1]["step"], rows[2]["step"] = 2, 1
    record = event_files.FileRecord(3, {})
    table = pa.Table.from_pylist(rows, EVENTS_SCHEMA)
    RunFolder(out_dir).add(
        f"events/{file.name}", lambda sink: event_files.write_events(sink, [table], record, None)
    )
    with every_step(out_dir) as hook:
        hook.begin_step(2)
    assert sorted(plain_rows(out_dir)["seq"].to_pylist()) == [0, 2]
    assert_is_the_run(out_dir)


def test_settling_at_exit_needs_no_pandas(run, run_python):
    script = """
        import atexit, sys
        atexit.register(lambda: print("pandas" in sys.modules))
        import tevent
        from tevent._store.write.merger import Merger
        Merger.settle_predecessors = lambda self: setattr(self, "_has_predecessors", True)
        hook = tevent.Hook(sys.argv[1], resume=True)
        hook.load_state_dict({"step": 0, "mode_steps": {}})
        hook.save_scalar("x", 1.0)
    """
    result = run_python(script, run)
    assert (result.stdout, result.stderr) == ("False\n", "")
    assert_is_the_run(run)
