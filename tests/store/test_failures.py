"""A slow or failing store holds up training only at the cap, and never loses data in silence."""

import threading
import time

import numpy as np
import pytest

import tevent
from tests.runs import eventually, every_step, record_steps
from tests.store.faulty import FullDisk, faulty
from tevent._store.files import retries
from tevent._store.write import outbox
from tevent.exceptions import DataLossError, TensorUnavailableForStep, TeventWarning


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY", 0.0001)


@pytest.fixture
def no_spool(monkeypatch):
    monkeypatch.setenv("TEVENT_SPOOL_BYTES", "0")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "most_steps"), [(25_000, 11), (3, 1100)], ids=["values", "rows"])
def test_training_waits_at_the_cap_and_then_loses_nothing(out_dir, size, most_steps):
    flowing = threading.Event()
    flowing.set()
    hook = every_step(**faulty(out_dir, lambda path: flowing.wait()), max_buffer_bytes=1 << 20)
    record_steps(hook, 1, size)
    flowing.clear()
    trainer = threading.Thread(target=record_steps, args=(hook, 3 * most_steps, size))
    trainer.start()
    eventually(lambda: hook.step > 1)
    time.sleep(0.3)
    held_at = hook.step
    flowing.set()
    trainer.join()
    hook.close()
    assert held_at <= most_steps
    tensor = tevent.create_trial(out_dir).tensor("x")
    assert tensor.series()[1].tolist() == list(range(3 * most_steps + 1))
    assert tensor.value(held_at)[-1] == held_at


def test_a_tensor_larger_than_the_cap_goes_through(out_dir, rng):
    value = rng.standard_normal((700, 900)).T
    with every_step(out_dir, max_buffer_bytes=1 << 20, fsync=True) as hook:
        hook.save_tensor("x", value)
    assert np.array_equal(tevent.create_trial(out_dir).tensor("x").value(0), value)


def test_values_appear_before_the_rows_that_point_at_them(out_dir):
    order = []

    def slow_tensors(path):
        time.sleep(0.1 * ("/tensors/" in path))
        order.append(path.split("/")[-2])

    record_steps(every_step(**faulty(out_dir, slow_tensors)), 2, size=5000).flush()
    assert order[-4:] == ["tensors", "collections", "live", "heads"]


def test_a_passing_fault_is_retried(out_dir):
    failures = []

    def fail_each_file_twice(path):
        if "/heads/" not in path and failures.count(path) < 2:
            failures.append(path)
            raise OSError("try again")

    record_steps(every_step(**faulty(out_dir, fail_each_file_twice)), 3, size=5000).close()
    assert len(failures) == 8
    assert list(tevent.create_trial(out_dir).tensor("x").values()) == [0, 1, 2]
    assert not list(out_dir.glob("meta/staging/*"))


def test_dropped_rows_are_counted_raised_and_told_to_readers(out_dir, no_spool):
    disk = FullDisk()
    hook = record_steps(every_step(**faulty(out_dir, disk)), 2)
    hook.flush()
    disk.full = ("live",)
    with (
        pytest.warns(TeventWarning, match="No space left"),
        pytest.raises(DataLossError, match="store 3 rows.*No space left"),
    ):
        record_steps(hook, 3).flush()
    disk.full = ()
    with pytest.raises(DataLossError, match="store 3 rows"):
        record_steps(hook, 1).close()
    with pytest.warns(TeventWarning, match="worker_0 could not store 3 rows") as caught:
        assert tevent.create_trial(out_dir).steps() == [0, 1, 5]
    assert len(caught) == 1


def test_a_dropped_blob_is_never_pointed_at_and_its_statistics_stay(out_dir, no_spool):
    disk, frozen = FullDisk(), np.arange(5000.0)
    hook = every_step(**faulty(out_dir, disk))
    with pytest.warns(TeventWarning, match="No space left"):
        for disk.full in (("tensors",), ()):
            hook.begin_step()
            hook.save_tensor("frozen", frozen)
            with pytest.raises(DataLossError, match="values of 1 more"):
                hook.flush()
    with pytest.warns(TeventWarning, match="values of 1 more"):
        tensor = tevent.create_trial(out_dir).tensor("frozen")
    assert tensor.series("max")[1].tolist() == [4999, 4999]
    assert np.array_equal(tensor.value(1), frozen)
    with pytest.raises(TensorUnavailableForStep):
        tensor.value(0)


def test_on_error_raise_raises_at_the_next_step(out_dir, no_spool):
    disk = FullDisk()
    hook = every_step(**faulty(out_dir, disk), on_error="raise", flush_seconds=0.01)
    disk.full = ("live",)
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="No space left"):
        eventually(lambda: not record_steps(hook, 1))
    disk.full = ()


def test_rows_that_cannot_be_merged_stay_readable(out_dir, monkeypatch):
    monkeypatch.setenv("TEVENT_CLOSE_SECONDS", "0")
    disk = FullDisk()
    hook = record_steps(every_step(**faulty(out_dir, disk)), 2)
    hook.flush()
    disk.full = ("events",)
    with pytest.warns(TeventWarning, match="is not the whole run"):
        record_steps(hook, 1).close()
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("finished", [0, 1, 2])


def test_a_dead_writer_never_hangs_training(out_dir, monkeypatch):
    hook = record_steps(every_step(out_dir, max_buffer_bytes=1 << 16), 2)
    hook.flush()
    monkeypatch.setattr(outbox.Outbox, "release", lambda *_: 1 / 0)
    with pytest.warns(TeventWarning, match="broke down.*ZeroDivisionError"):
        record_steps(hook, 500, size=5000)
    with pytest.raises(DataLossError, match="broke down"):
        hook.close()
    with pytest.warns(TeventWarning, match="ZeroDivisionError"):
        trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.steps()) == ("failed", [0])


def test_any_fsspec_url_works(seed):
    url = f"memory://runs/{seed}"
    hook = record_steps(every_step(url), 3, size=5000)
    trial = tevent.create_trial(url)
    assert trial.steps() == [0, 1]
    hook.close()
    assert (trial.status, trial.tensor("x").value(2)[0]) == ("finished", 2)
