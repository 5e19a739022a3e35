"""What must hold alike on every store that can keep a run."""

import threading

import numpy as np
import pytest

from tests.filesystems import stand_ins
from tests.runs import eventually, record_steps, with_nan_at
from tevent._store.write import merger
from tevent.exceptions import (
    DamagedRunError,
    SMDebugRuntimeError,
    StopTraining,
    StoreUnavailable,
    TeventWarning,
)
from tevent.rules import ExplodingTensor, invoke_rule


def rows(steps, offset=0):
    """As `record_steps` makes them."""
    return [(step, step + offset) for step in steps]


def assert_whole(run, status, expected, abandoned=()):
    trial = run.trial()
    assert (trial.status, trial.steps()) == (status, [step for step, _ in expected])
    assert [(step, trial.tensor("x").value(step)[-1]) for step in trial.steps()] == expected
    assert (run.plain_rows(), run.files("live")) == (expected, [])
    assert run.plain_rows("abandoned") == list(abandoned)
    assert run.verify().problems == []


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_round_trip(run, rng, compression):
    values = {
        "small": rng.integers(0, 9, (2, 3)),
        "empty": np.zeros((0, 4), np.float16),
        "text": np.array(["ä", "b" * 5000]),
        "over the cap": rng.standard_normal((600, 700)),
    }
    run.url += "/"
    with run.hook(max_buffer_bytes=2 << 20, compression=compression) as hook:
        hook.save_tensors(values)
    trial = run.trial()
    assert (trial.status, trial.tensor_names()) == ("finished", sorted(values))
    for name, value in values.items():
        read = trial.tensor(name).value(0)
        assert read.dtype == value.dtype and np.array_equal(read, value)
    assert (run.verify().problems, run.files("meta/staging")) == ([], [])


@pytest.mark.slow
def test_a_reader_follows_the_writer_through_merges(run, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_FILES", 2)
    hook = record_steps(run.hook(), 1, size=2000)
    trial = run.trial()
    for step in range(1, 6):
        record_steps(hook, 1, size=2000).flush()
        assert (trial.status, trial.steps()) == ("running", list(range(step)))
        assert trial.tensor("x").value(step)[-1] == step
    eventually(lambda: len(run.files("events")) >= 2)
    hook.close()
    assert (trial.status, trial.steps()) == ("finished", list(range(6)))
    assert_whole(run, "finished", rows(range(6)))


@pytest.mark.slow
def test_a_reader_never_meets_a_file_half_way(run, monkeypatch):
    monkeypatch.setattr(merger, "MERGE_FILES", 3)
    hook = record_steps(run.hook(flush_seconds=0.01), 2, size=2000)
    hook.flush()
    trial, has_read, counts = run.trial(), threading.Event(), []
    job = threading.Thread(target=_record_between_reads, args=(hook, has_read))
    job.start()
    try:
        while job.is_alive():
            assert trial.status in ("running", "finished")
            steps = trial.steps()
            assert steps == list(range(max([len(steps), *counts])))
            assert trial.tensor("x").value(steps[-1])[-1] == steps[-1]
            assert trial.tensor("x").series()[1][: len(steps)].tolist() == steps
            counts.append(len(steps))
            has_read.set()
    finally:
        job.join()
    assert len(set(counts)) > 1
    assert_whole(run, "finished", rows(range(14)))


def _record_between_reads(hook, has_read):
    with hook:
        for _ in range(4):
            for _ in range(3):
                record_steps(hook, 1, size=2000).flush()
            has_read.clear()
            has_read.wait(5)


def test_an_unchanged_tensor_is_stored_once(run, rng):
    value = rng.standard_normal(50_000)
    with run.hook() as hook:
        for _ in range(3):
            hook.begin_step()
            hook.save_tensor("x", value)
            hook.flush()
    assert sum(map(run.fs.size, run.files("tensors"))) < 1.1 * value.nbytes
    assert np.array_equal(run.trial().tensor("x").value(2), value)


@pytest.mark.slow
def test_a_restart_moves_the_abandoned_steps_aside(run):
    with pytest.raises(KeyError), run.hook() as hook:
        state = record_steps(hook, 2).state_dict()
        record_steps(hook, 3)
        raise KeyError
    follower = run.trial()
    assert (follower.status, follower.steps()) == ("failed", [0, 1, 2, 3, 4])
    with run.hook() as hook:
        hook.load_state_dict(state)
        record_steps(hook, 1, offset=100)
    assert (follower.tensor("x").series()[1].tolist(), follower.seams()) == ([0, 1, 102], [])
    assert_whole(run, "finished", [(0, 0), (1, 1), (2, 102)], abandoned=rows([2, 3, 4]))
    with pytest.raises(SMDebugRuntimeError, match="resume=True"):
        run.hook()


@pytest.mark.slow
def test_a_restart_publishes_what_a_killed_job_left(run, killed):
    run.copy_from(killed)
    with run.hook() as hook:
        hook.begin_step(3)
        hook.save_tensor("x", np.full(2000, 103.0))
    assert_whole(run, "finished", [*rows(range(3)), (3, 103)], abandoned=rows([3, 4]))


@pytest.mark.slow
def test_a_restart_that_is_not_told_its_step_hides_nothing(run, killed):
    run.copy_from(killed)
    record_steps(run.hook(), 2, offset=100).close()
    assert run.trial().seams() == [5]
    assert_whole(run, "finished", rows(range(5)) + rows([5, 6], offset=100))


def test_a_rule_in_the_job_stores_its_firing_and_stops_it(run):
    hook = run.hook(rules=["ExplodingTensor:action_str=stoptraining"])
    with pytest.raises(StopTraining, match="after step 2"), hook:
        with_nan_at(hook, 10, bad=[2])
    trial = run.trial()
    assert (trial.status, [(f.step, f.tensor) for f in trial.firings()]) == ("failed", [(2, "x")])


@pytest.mark.slow
def test_a_reader_stores_a_firing_and_stops_one_attempt(run):
    hook = run.hook(flush_seconds=0.02)
    with_nan_at(hook, 4, bad=[1])
    hook.flush()
    assert not hook.should_stop
    invoke_rule(ExplodingTensor(run.trial(), action_str="stoptraining"), end_step=3)
    eventually(lambda: hook.should_stop)
    with pytest.raises(StopTraining, match="ExplodingTensor"), hook:
        hook.begin_step()
    assert [firing.step for firing in run.trial().firings()] == [1]
    with run.hook(flush_seconds=0.02) as restarted:
        for _ in range(2):
            record_steps(restarted, 1).flush()
        assert not restarted.should_stop


@pytest.mark.slow
def test_a_deleted_run_is_not_made_again(run):
    hook = record_steps(run.hook(), 2)
    hook.flush()
    run.fs.rm(run.root, recursive=True)
    with pytest.warns(TeventWarning, match="deleted"):
        record_steps(hook, 2, size=2000).close()
    assert run.files() == []


def test_verify_finds_damaged_values(run):
    record_steps(run.hook(flush_seconds=3600), 2, size=50_000).close()
    verification = run.verify()
    assert (verification.ok, verification.rows, verification.blobs) == (True, 2, 2)
    [path] = run.files("tensors")
    content = bytearray(run.fs.cat_file(path))
    content[1000] ^= 1
    run.put(path, bytes(content))
    for cache in run.options.values():  # which may hold a sound copy
        cache["cache_storage"] += "-2"
    assert path.rpartition("/")[2] in run.verify().problems[0]
    with pytest.raises(DamagedRunError):
        run.trial().tensor("x").value(0)


@pytest.mark.slow
def test_repair_publishes_live_rows_and_removes_orphans(run, killed):
    run.copy_from(killed)
    kept = run.files("tensors")
    run.put(kept[0].replace("-00000000.", "-00000099."), b"orphan")
    before = run.files()
    assert len(run.files("tensors")) == len(kept) + 1
    plan = run.repair(dry_run=True)
    assert (run.files(), run.plain_rows()) == (before, [])
    assert (run.repair(), plan.left, run.files("tensors")) == (plan, [], kept)
    assert_whole(run, "stalled", rows(range(5)))


def test_repair_refuses_a_run_that_is_being_written(run):
    with record_steps(run.hook(), 2), pytest.raises(SMDebugRuntimeError, match="being written"):
        run.repair()


@pytest.mark.parametrize("filesystem", [stand_ins.DeniesWrites, stand_ins.CannotWrite])
def test_a_read_only_store_is_read_but_a_hook_is_refused(through_stand_in, killed, filesystem):
    run = through_stand_in(filesystem)
    with pytest.raises(StoreUnavailable, match="cannot write"):
        run.hook()
    run.copy_from(killed)
    with pytest.raises(StoreUnavailable, match="cannot write"):
        run.hook()
    assert (run.trial().tensor("x").value(4)[-1], run.verify().problems) == (4, [])
