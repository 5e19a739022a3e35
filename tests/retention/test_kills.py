"""Compactions that are killed, or that meet another process at the worst moment."""

import contextlib
import io
import itertools
import multiprocessing
import os
import shutil
import signal
import warnings

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest

import tevent
from tests.filesystems import stand_ins
from tests.runs import every_step
from tevent._retention.compaction import Compactor
from tevent._store.files.folder import RunFolder
from tevent._store.maintenance import verify
from tevent._store.maintenance.rewriting import Rewriting
from tevent._store.read.catalog import in_order, list_event_files
from tevent._store.read.compactions import read_compactions
from tevent._store.read.roster import Roster
from tevent._store.write import merger, summarising
from tevent.exceptions import DamagedRunError, TensorUnavailableForStep
from tevent.trials.trial import run_of

STEPS, FILES, THIN = 30, 3, {"age": 1e-6}


def train(hook, steps):
    for step in steps:
        hook.begin_step()
        hook.save_scalar("rate", step)
        hook.save_tensor("w", np.full(2000, 99.0 if step == 13 else step))
    hook.flush()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run = tmp_path_factory.mktemp("original") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(merger, "MERGE_SECONDS", 0)
        with every_step(run) as hook:
            for steps in np.split(np.arange(STEPS), FILES):
                train(hook, steps.tolist())
    return run


@pytest.fixture
def run(original, out_dir):
    return shutil.copytree(original, out_dir)


def seqs_of(run):
    return sorted(tevent.create_trial(run).events(columns=["seq"])["seq"].to_pylist())


def assert_tidy(run):
    assert tevent.verify(run).problems == []
    assert sorted(pq.read_table(run / "events")["seq"].to_pylist()) == seqs_of(run)
    assert not list((run / "live").iterdir())


def once(monkeypatch, owner, name, interruption, when=lambda *_, **__: True):
    """Runs the interruption before the first call for which `when` holds."""
    call, waiting = getattr(owner, name), [interruption]

    def interrupted(*arguments, **options):
        if waiting and when(*arguments, **options):
            waiting.pop()()
        return call(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)
    return waiting


def kills_of(work, run, folder):
    """Copies of the run as a kill at each change by `work` leaves it, without a rename."""
    copies = []

    def copy():
        copies.append(shutil.copytree(run, folder / str(len(copies))))

    class Halting(io.FileIO):
        def write(self, data):
            super().write(data[: len(data) // 2])
            if "staging" not in self.name:
                copy()
            return len(data) // 2 + super().write(data[len(data) // 2 :])

    class Watched(stand_ins.NoRename):
        def _open(self, path, mode="rb", **options):
            return open(path, mode) if mode == "rb" else Halting(path, mode)

        def _rm(self, path):
            if "staging" not in path:
                copy()
            super()._rm(path)

    fsspec.register_implementation(stand_ins.PROTOCOL, Watched, clobber=True)
    work(f"{stand_ins.PROTOCOL}://{run}")
    return copies


def resume(run):
    with every_step(run, resume=True) as hook:
        hook.begin_step(24)
        train(hook, range(25, STEPS))


@pytest.mark.parametrize("sequel", [None, tevent.repair, resume])
def test_a_kill_at_each_change_without_a_rename(run, tmp_path, sequel):
    before = seqs_of(run)
    copies = kills_of(lambda url: tevent.compact(url, THIN), run, tmp_path / "kills")
    after = seqs_of(run)
    assert len(copies) >= 10
    assert len(after) < len(before) - 20
    for copy in copies:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert seqs_of(copy) in (before, after)
            assert tevent.create_trial(copy).tensor("w").reduction_value(13, "max") == 99
            run_of(tevent.create_trial(copy)).strides()  # which reads the records
        whole = []
        for path in (copy / "events").iterdir():
            with contextlib.suppress(ValueError):  # half written
                whole += pq.read_table(path)["seq"].to_pylist()
        assert len(set(whole)) == len(whole)
        if sequel:
            sequel(copy)
        if sequel is tevent.repair:
            assert_tidy(copy)
        tevent.compact(copy, THIN)
        assert_tidy(copy)
        assert seqs_of(copy) == after or sequel is resume
        tensor = tevent.create_trial(copy).tensor("w")
        assert len(tensor.steps()) < 10
        assert (tensor.reduction_value(13, "max"), tensor.value(STEPS - 1)[0]) == (99, STEPS - 1)


def test_two_records_are_cut_short_in_a_row(run, tmp_path):
    tevent.compact(run, {"value_steps": 5})
    for folder in "ab":
        run = kills_of(lambda url: tevent.compact(url, THIN), run, tmp_path / folder)[0]
    assert len(list((run / "meta/compactions").iterdir())) == 3
    assert tevent.compact(run, THIN).rows_removed


def test_the_only_record_is_not_taken_for_one_that_a_kill_cut_short(run):
    tevent.compact(run, THIN)
    [path] = (run / "meta/compactions").iterdir()
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(DamagedRunError, match=path.name):
        tevent.compact(run, THIN)


def test_a_listing_that_misses_a_record_and_its_successor(run, monkeypatch):
    tevent.compact(run, {"value_steps": 5})
    fsspec.register_implementation(stand_ins.PROTOCOL, stand_ins.Folders, clobber=True)
    folder = RunFolder(f"{stand_ins.PROTOCOL}://{run}")
    once(monkeypatch, stand_ins.Folders, "info", lambda: tevent.compact(run, THIN))
    assert read_compactions(Roster(folder))[0].thinned


def job(run, pipe):
    """It stores ten steps whenever it is told to. No head tells of them after a False."""
    merger.MERGE_SECONDS, publish = 0, RunFolder.publish
    hook = every_step(run)

    def dying(folder, path, *arguments, **options):
        if "heads" in path and not is_in_head and any(run.glob("live/*-000000000020-*")):
            os.kill(os.getpid(), signal.SIGKILL)
        publish(folder, path, *arguments, **options)

    RunFolder.publish = dying
    for first in itertools.count(0, 10):
        is_in_head = pipe.recv()
        merger.MERGE_SECONDS = 0 if is_in_head else 300
        train(hook, range(first, first + 10))
        while any(run.glob("live/*")):
            pass
        pipe.send(None)


@pytest.fixture
def running(out_dir):
    """A function that lets a job store ten further steps, after its first ten, and then die."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=job, args=(out_dir, theirs), daemon=True)
    process.start()
    ours.send(True)
    ours.recv()

    def finish(is_in_head=True):
        ours.send(is_in_head)
        if is_in_head:
            ours.recv()
            process.kill()
        process.join()

    yield finish
    process.kill()
    process.join()


def test_a_job_that_stores_more_and_dies_meanwhile_keeps_its_values(out_dir, running, monkeypatch):
    waiting = once(monkeypatch, Compactor, "_layout", running)
    tevent.compact(out_dir, {"value_steps": 3})
    assert not waiting
    assert tevent.create_trial(out_dir).tensor("w").value(18)[0] == 18
    assert tevent.verify(out_dir).problems == []


def test_a_listing_cannot_miss_the_rows_that_no_head_tells_of(out_dir, running, monkeypatch):
    running(is_in_head=False)
    tevent.repair(out_dir)
    before = tevent.create_trial(out_dir).tensor("scalar/rate").series("max")[0].tolist()
    assert len(before) > 10

    def compact_halfway():
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            once(patch, RunFolder, "add", interrupt, lambda _, path, *__: "events/" in path)
            tevent.compact(out_dir, THIN)

    def lists_events(folder, name, *_):
        return name == "events"

    with monkeypatch.context() as patch:  # so that each file is replaced by itself
        patch.setattr("tevent._retention.plan.MERGE_ROWS", 1)
        once(patch, Rewriting, "replace", interrupt, lambda _, files, __: files[0].first_seq)
        with contextlib.suppress(KeyboardInterrupt):
            tevent.compact(out_dir, THIN)
    monkeypatch.setattr("tevent._retention.plan.MERGE_ROWS", 1)
    once(monkeypatch, RunFolder, "list", compact_halfway, lists_events)
    assert tevent.create_trial(out_dir).tensor("scalar/rate").series("max")[0].tolist() == before


def interrupt():
    raise KeyboardInterrupt


def replacement_of(run, chosen, scratch):
    """What a rival puts in live/ for these files, with every row and value."""
    reader = run_of(tevent.create_trial(shutil.copytree(run, scratch))).reader
    rewriting = Rewriting(reader.folder, reader.groups)
    rewriting._settle = lambda file: None
    rewriting.replace(in_order(list_event_files(reader.folder))[chosen], lambda table: table)
    [path] = (scratch / "live").iterdir()
    return path


@pytest.mark.parametrize("chosen", [(slice(2), slice(1, 3)), (slice(3), slice(1, 2))])
def test_two_killed_compactions_have_left_replacements_that_overlap(run, tmp_path, chosen):
    before = seqs_of(run)
    paths = [replacement_of(run, each, tmp_path / str(at)) for at, each in enumerate(chosen)]
    for path in paths:
        shutil.copy(path, run / "live")
    assert seqs_of(run) == before
    reader = run_of(tevent.create_trial(run)).reader
    first = min((f for f in reader.sizes if f.revision), key=lambda f: f.last_seq)
    Rewriting(reader.folder, reader.groups)._settle(first)
    assert seqs_of(run) == before
    assert_tidy(run)


def test_values_stay_if_a_rival_that_keeps_them_wins(run, tmp_path, monkeypatch):
    path = replacement_of(run, slice(3), tmp_path / "rival")
    later = run / "live" / f"{path.name.partition('-r')[0]}-r9999999999999.parquet"
    once(monkeypatch, Rewriting, "_settle", lambda: shutil.copy(path, later))
    tevent.compact(run, {"value_steps": 1})
    assert_tidy(run)


def test_a_repeat_mends_what_a_rival_has_stored_too_late(run, tmp_path):
    """Its PUT was on its way, and points at values that have gone since."""
    path = replacement_of(run, slice(3), tmp_path / "rival")
    tevent.compact(run, {"value_steps": 1})
    shutil.copy(path, run / "live" / f"{path.name.partition('-r')[0]}-r9999999999999.parquet")
    assert tevent.create_trial(run).tensor("w").value(STEPS - 1)[0] == STEPS - 1
    tevent.compact(run, {"value_steps": 1})
    assert_tidy(run)


def test_a_rival_replaces_a_file_that_is_being_summarised(run, monkeypatch):
    monkeypatch.setattr("tevent._store.read.summaries.SUMMARY_FILES", 1)
    waiting = once(monkeypatch, summarising, "read_pieces", lambda: tevent.compact(run, THIN))
    tevent.compact(run)
    assert not waiting
    assert_tidy(run)


def test_verify_finds_no_fault_in_values_that_go_meanwhile(run, monkeypatch):
    tevent.compact(run)
    once(monkeypatch, verify, "check_value", lambda: tevent.compact(run, {"value_steps": 1}))
    assert tevent.verify(run).problems == []


def test_lost_values_are_not_put_down_to_retention(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step()
        hook.save_tensor("seldom", np.arange(2000.0))
        hook.flush()
        train(hook, range(1, 9))
    stale = tevent.create_trial(out_dir).tensor("w")
    assert stale.value(2)[0] == 2
    tevent.compact(out_dir, {"value_steps": 1})
    for path in (out_dir / "tensors").iterdir():
        path.unlink()
    with pytest.raises(TensorUnavailableForStep, match="retention has removed"):
        stale.value(2)
    with pytest.raises(DamagedRunError):
        tevent.create_trial(out_dir).tensor("seldom").value(0)
