"""Scheduling, against a simulated device whose work completes late."""

import json
import signal
import threading
import time

import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.core.reference import assert_within_bound
from tests.devices.simulated import SimulatedDevice, SimulatedHook
from tests.runs import eventually, every_step
from tevent._core.recorder import Request
from tevent.adapter import NonfiniteCapture
from tevent.exceptions import DataLossError, StopTraining, TeventWarning
from tevent.rules import ExplodingTensor

KIB = 1 << 10
NEVER = 1e6


@pytest.fixture
def device():
    device = SimulatedDevice()
    yield device
    device.running.set()


@pytest.fixture
def make_hook(out_dir):
    def make(**arguments):
        arguments = {"flush_seconds": NEVER, "on_error": "raise"} | arguments
        return every_step(out_dir, SimulatedHook, **arguments)

    return make


def offer(hook, name, value, kind="custom", **options):
    hook.session.sink.record(Request(name, kind, **options), value)


def rows_of(out_dir, *columns):
    rows = tevent.create_trial(out_dir).events().to_pylist()
    return [tuple(row[column] for column in columns) for row in rows] if columns else rows


def started(function):
    thread = threading.Thread(target=function, name="training")
    thread.start()
    return thread


def test_rows_keep_the_order_and_the_values_of_their_capture(make_hook, out_dir, device, rng):
    other, expected = SimulatedDevice(), []
    arrays = [d.array(np.zeros(size)) for d in (device, other) for size in (3, 2000)]
    with make_hook() as hook:
        for step in range(30):
            hook.begin_step()
            for _ in range(rng.integers(8)):
                name, value, choice = f"t{len(expected)}", float(len(expected)), rng.integers(5)
                if choice == 0:
                    hook.save_scalar(name, value)
                    name = f"scalar/{name}"
                elif choice == 1:
                    host = np.full(rng.choice([3, 2000]), value)
                    offer(hook, name, host, keep=bool(rng.integers(2)))
                    host[:] = -1
                else:
                    array = arrays[rng.integers(4)]
                    offer(hook, name, array.fill(value), keep=choice == 2)
                    array.fill(-1)
                expected.append((len(expected), step, name, value, value))
    assert rows_of(out_dir, "seq", "step", "name", "min", "max") == expected
    assert tevent.create_trial(out_dir).steps() == sorted({row[1] for row in expected})
    assert device.waiters | other.waiters == {"tevent-devices"}
    assert tevent.verify(out_dir).ok


def test_each_device_is_fetched_once_a_step_and_a_list_is_one_launch(make_hook, out_dir, device):
    other = SimulatedDevice()
    arrays = [d.array(np.ones(4)) for d in (device, other) for _ in range(20)]
    requests = [Request(f"p{index}", "parameter") for index in range(40)]
    with make_hook() as hook:
        for _ in range(5):
            hook.begin_step()
            hook.session.sink.record_many(requests, arrays)
            hook.save_scalar("between", 1.0)
            offer(hook, "output", arrays[0])
    assert (device.launches, other.launches) == ([20, 1] * 5, [20] * 5)
    assert device.fetches == other.fetches == ["MainThread"] * 5
    assert len(rows_of(out_dir)) == 5 * 42


def test_a_mixed_list_keeps_its_order_and_skips_only_what_is_bad(make_hook, out_dir, device):
    values = [device.array([0.0]), device.array([1.0]), np.array([2.0]), object()]
    values += [device.array([4.0]), device.array([5j]), device.array([6.0])]
    with make_hook(on_error="warn") as hook, pytest.warns(TeventWarning, match="'3' is not rec"):
        hook.begin_step()
        hook.session.sink.record_many(
            [Request(str(index), "parameter") for index in range(7)], values
        )
    assert rows_of(out_dir, "name", "max") == [(str(i), i) for i in (0, 1, 2, 4, 5, 6)]
    assert device.launches == [2, 1, 1]


def test_a_step_ends_only_once_its_rows_are_in(make_hook, out_dir, device):
    hook = make_hook(flush_seconds=0.02)
    hook.begin_step()
    offer(hook, "x", device.array([1.0]))
    hook.begin_step()
    hook.flush()
    writer = hook.session.attempt.writer
    device.running.clear()
    for _ in range(3):
        offer(hook, "x", device.array([1.0]))
        hook.save_scalar("s", 1.0)
        hook.begin_step()
    time.sleep(0.1)
    assert writer.ended[0] == writer.last_published_step == 0
    device.running.set()
    eventually(lambda: writer.last_published_step == 3)


def test_a_step_that_never_ends_is_still_published(make_hook, device):
    hook = make_hook(flush_seconds=0.05)
    hook.begin_step()
    offer(hook, "x", device.array([1.0]))
    eventually(lambda: hook.session.attempt.writer._publisher.head.last_seq == 0)
    assert device.fetches == ["tevent-devices"]
    assert hook.session.attempt.writer.ended[0] == -1


def test_a_trial_in_the_training_process_sees_rows_that_were_on_the_device(
    make_hook, out_dir, device
):
    hook = make_hook()
    hook.save_tensor("before any step", device.array([3.0]))
    assert rows_of(out_dir, "step", "max") == [(0, 3.0)]


def test_a_row_has_the_time_of_its_capture(make_hook, out_dir, device):
    with make_hook() as hook:
        hook.begin_step()
        device.running.clear()
        before = time.time()
        offer(hook, "reduced", device.array([1.0]))
        offer(hook, "kept", device.array([1.0]), keep=True)
        hook.save_scalar("host", 1.0)
        after = time.time()
        hook.save_scalar("dated", device.array(1.0), timestamp=86400.0)
        time.sleep(0.05)
        device.running.set()
    *times, dated = (stamp.timestamp() for (stamp,) in rows_of(out_dir, "time"))
    assert before - 1e-5 <= times[0] <= times[1] <= times[2] <= after + 1e-5
    assert dated == 86400.0


EVERYTHING = {"digest": True, "histogram": True, "reductions": ("median", "abs_std", "max")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"keep": True}, {"digest": True}, {"histogram": True}, EVERYTHING], ids=repr
)
def test_a_row_is_what_the_host_would_have_made(make_hook, out_dir, device, rng, options):
    """With this cap, the largest go through in pieces."""
    arrays = [
        np.array(100 * rng.standard_normal(shape)).astype(dtype)
        for shape in [(), (0, 3), (5, 7), (3, 1001), (70, 1001)]
        for dtype in ("float32", ml_dtypes.bfloat16, "int64", "complex64")
    ]
    with make_hook(max_buffer_bytes=256 * KIB) as hook:
        hook.begin_step()
        for index, values in enumerate(arrays):
            shard = ((99,) * values.ndim, (2,) * values.ndim) if index % 2 else None
            offer(hook, f"device{index}", device.array(values), shard=shard, **options)
            hook.flush()  # so that it is the device's bytes that are stored, and not the host's
            offer(hook, f"host{index}", values, shard=shard, **options)
    rows, trial = rows_of(out_dir), tevent.create_trial(out_dir)
    same = ["dtype", "shape", "numel", "reductions", "extra", "histogram", "digest", "shard"]
    same += ["data", "min", "max"]
    for values, found, host in zip(arrays, rows[::2], rows[1::2], strict=True):
        assert {key: found[key] for key in same} == {key: host[key] for key in same}
        if values.dtype.kind != "c":
            assert_within_bound(found, values)
        if options.get("keep") and not found["shard"]:
            assert trial.tensor(found["name"]).value(0).tobytes() == values.tobytes()
    assert bool(device.launches) == (not options)
    assert tevent.verify(out_dir).ok


@pytest.mark.parametrize("size", [2000, 100_000])
def test_an_unchanged_tensor_is_stored_once(make_hook, out_dir, device, size):
    frozen = device.array(np.arange(size, dtype=float))
    with make_hook(max_buffer_bytes=256 * KIB) as hook:
        for _ in range(3):
            hook.begin_step()
            hook.save_tensor("frozen", frozen)
            hook.save_tensor("reshaped", device.array(frozen.values.reshape(2, -1)))
    assert tevent.create_trial(out_dir).tensor("reshaped").value(0)[1, 0] == size // 2
    assert len(set(rows_of(out_dir, "blob"))) == 1


def test_only_the_last_gradient_of_a_step_is_kept(make_hook, out_dir, device):
    gradient = device.array(np.zeros(3))
    with make_hook() as hook:
        for step in range(2):
            hook.begin_step()
            for backward in range(3):
                offer(hook, "g", gradient.fill(10 * step + backward), "gradient", replaces=True)
    assert rows_of(out_dir, "seq", "step", "max") == [(0, 0, 2.0), (1, 1, 12.0)]


@pytest.mark.slow
def test_pinned_buffers_are_reused_and_share_the_cap(make_hook, out_dir, device, rng):
    cap, sizes = 512 * KIB, rng.integers(1, 12_000, 300)
    with make_hook(max_buffer_bytes=cap) as hook:
        for index, size in enumerate(sizes):
            if index % 10 == 0:
                hook.begin_step()
            hook.save_tensor(f"t{index}", device.array(np.full(size, index, float)))
        staging, row_bytes = (
            hook.session.attempt.writer.staging,
            hook.session.attempt._options.row_bytes,
        )
        assert sum(device.pinned) + staging.capacity + 2 * row_bytes <= cap
    assert len(device.pinned) == 2 and sum(device.pinned) < 8 * sizes.sum() / 20
    assert rows_of(out_dir, "numel", "min", "max") == [(n, i, i) for i, n in enumerate(sizes)]
    assert device.waiters == {"tevent-devices"}


def test_scalars_pin_little(make_hook, device):
    with make_hook() as hook:
        for _ in range(50):
            hook.begin_step()
            hook.save_scalar("loss", device.array(0.5))
    assert device.pinned == [1 << 20]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "keep", "most"), [(4000, True, 8), (4, False, 300)])
def test_at_the_cap_training_waits(make_hook, out_dir, device, size, keep, most):
    hook, offered = make_hook(max_buffer_bytes=512 * KIB), []
    hook.begin_step()
    device.running.clear()

    def train():
        for index in range(2 * most):
            offer(hook, "x", device.array(np.full(size, index, float)), keep=keep)
            offered.append(index)

    training = started(train)
    eventually(lambda: device.waiters)
    training.join(0.1)
    assert training.is_alive() and 0 < len(offered) < most
    device.running.set()
    training.join()
    hook.close()
    assert rows_of(out_dir, "max") == [(index,) for index in range(2 * most)]


@pytest.mark.slow
def test_threads_that_record_at_once_lose_nothing(make_hook, out_dir):
    with make_hook(max_buffer_bytes=256 * KIB) as hook:
        hook.begin_step()

        def replica(name):
            device = SimulatedDevice()
            for index in range(60):
                offer(hook, name, device.array(np.full(3000, index, float)), keep=index % 2)

        for thread in [started(lambda name=name: replica(name)) for name in "abc"]:
            thread.join()
    rows = rows_of(out_dir, "name", "min", "max")
    for name in "abc":
        assert [row[1:] for row in rows if row[0] == name] == [(i, i) for i in range(60)]


def test_during_graph_capture_the_hook_stays_out_and_says_so_once(make_hook, out_dir, device):
    array = device.array([1.0])
    with make_hook() as hook:
        hook.begin_step()
        offer(hook, "before", array)
        device.capturing = True
        with pytest.warns(TeventWarning, match="CUDA graph capture") as warned:
            hook.begin_step()
            hook.save_tensor("a", array)
            hook.save_scalar("b", array)
            hook.session.sink.record_many([Request("c", "parameter")], [array])
        assert (len(warned), device.launches, device.fetches) == (1, [1], [])
        device.capturing = False
        hook.begin_step()
        offer(hook, "after", array)
    assert rows_of(out_dir, "step", "name") == [(0, "before"), (2, "after")]


def test_a_scalar_that_cannot_be_copied_is_skipped(make_hook, device):
    device.pin = lambda size: 1 / 0
    with make_hook(on_error="warn") as hook, pytest.warns(TeventWarning, match="'scalar/s' is not"):
        hook.save_scalar("s", device.array(1.0))


def test_a_scalar_on_a_device_must_be_one_number(make_hook, device):
    with make_hook() as hook, pytest.raises(TypeError, match="not 2 elements"):
        hook.save_scalar("s", device.array([1.0, 2.0]))


@pytest.mark.parametrize("where", ["fault", "fetch"])
def test_rows_that_a_failed_device_owes_are_counted_as_lost(make_hook, out_dir, device, where):
    hook = make_hook(on_error="warn")
    hook.begin_step()
    hook.session.sink.record_many(
        [Request(name, "parameter") for name in "ab"], [device.array([1.0])] * 2
    )
    hook.save_scalar("host", 1.0)
    if where == "fault":
        device.fault = RuntimeError("device-side assert")
    else:
        device.fetch = lambda works: 1 / 0
    with (
        pytest.warns(TeventWarning, match="cannot record into"),
        pytest.raises(DataLossError, match=r"2 rows.*(device-side assert|division by zero)"),
    ):
        hook.close()
    with pytest.warns(TeventWarning, match="2 rows"):
        assert rows_of(out_dir, "name") == [("scalar/host",)]


def test_closing_gives_up_on_a_device_that_hangs(make_hook, out_dir, device, monkeypatch):
    hook = make_hook(on_error="warn")
    for _ in range(3):
        hook.begin_step()
        offer(hook, "x", device.array([1.0]))
        hook.save_scalar("host", 1.0)
        if hook.step == 0:
            hook.flush()
            device.running.clear()
    monkeypatch.setenv("TEVENT_CLOSE_SECONDS", "0.05")
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="no result came"):
        hook.close()
    device.running.set()
    with pytest.warns(TeventWarning, match="2 rows"):
        trial = tevent.create_trial(out_dir)
    assert hook.session.attempt.writer.last_published_step == 0
    found = trial.events(columns=["step", "name"]).to_pydict()
    assert found == {"step": [0, 0, 1, 2], "name": ["x", *["scalar/host"] * 3]}


def test_a_breakdown_of_the_waiting_thread_leaves_no_one_waiting(make_hook, device):
    hook = make_hook()
    hook.begin_step()
    offer(hook, "x", device.array([np.nan]))
    offer(hook, "y", device.array([1.0]))
    hook.session.sink.scheduler._on_nonfinite = lambda *_: 1 / 0
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="division by zero"):
        hook.flush()
    with pytest.raises(RuntimeError, match="'z': rows no longer come back"):
        offer(hook, "z", device.array([1.0]))


def test_going_back_to_a_checkpoint_drains_the_earlier_attempt(make_hook, out_dir, device):
    array = device.array([0.0])
    with make_hook() as hook:
        for value in range(6):
            hook.begin_step()
            offer(hook, "x", array.fill(value))
            if value == 1:
                state = hook.state_dict()
            elif value == 3:
                hook.load_state_dict(state)
    expected = [(0, 0, 0), (0, 1, 1), (1, 2, 4), (1, 3, 5)]
    assert rows_of(out_dir, "attempt", "step", "max") == expected
    assert "tevent-devices" not in {thread.name for thread in threading.enumerate()}


def test_a_rule_stops_training_once_the_step_has_come_back(make_hook, out_dir, device):
    array = device.array([1.0])
    with make_hook(rules=[ExplodingTensor(action_str="stoptraining")]) as hook:
        for step in range(3):
            hook.begin_step()
            if step == 1:
                eventually(lambda: hook.session.attempt.writer.ended[0] == 0)
                device.running.clear()
            offer(hook, "x", array.fill(np.nan if step == 1 else 1), "parameter")
        device.running.set()
        eventually(lambda: hook.session.attempt.writer.ended[0] == 1)
        with pytest.raises(StopTraining):
            hook.begin_step()
    assert tevent.create_trial(out_dir).firings()[0].step == 1


@pytest.mark.parametrize("examined", [False, True])
def test_the_first_non_finite_step_is_captured_though_a_later_one_is_known_sooner(
    make_hook, out_dir, device, examined
):
    device.running.clear()
    with make_hook(capture_on_nonfinite=True) as hook:
        for step in range(2):
            hook.begin_step()
            late = device.array([np.nan if step == 1 else 0.0])
            offer(hook, "late", late, "output", due=not examined)
            offer(hook, "at once", np.array([np.nan if step >= 1 else 0.0]))
        device.running.set()
    cause = tevent.create_trial(out_dir).events(regex="^capture/cause").to_pylist()
    assert [json.loads(json.loads(row["data"])[0]) for row in cause] == [
        {"tensor": "late", "step": 1}
    ]
    assert ("late" in tevent.create_trial(out_dir).tensor_names()) != examined


def test_a_fault_is_known_while_the_adapter_still_holds_its_step(make_hook, device):
    hook, kept = make_hook(capture_on_nonfinite=True), []
    hook.session.find(NonfiniteCapture).keep_step = lambda step: kept.append((step, hook.step))
    device.running.clear()

    def train():
        for step in range(9):
            hook.begin_step()
            offer(hook, "x", device.array([np.nan if step == 0 else 0.0]))

    training = started(train)
    eventually(lambda: hook.step == 2)
    training.join(0.1)
    device.running.set()
    training.join()
    assert kept == [(0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "sigterm"])
def test_the_end_of_the_process_drains_the_device(run_python, out_dir, ending):
    script = """
        import os, signal, sys, threading
        from tests.devices.simulated import SimulatedDevice, SimulatedHook

        device, hook = SimulatedDevice(), SimulatedHook(sys.argv[1], flush_seconds=1e6)
        device.running.clear()
        for step in range(3):
            hook.begin_step()
            hook.save_scalar("loss", device.array(float(step)))
        timer = threading.Timer(0.2, device.running.set)
        timer.daemon = True
        timer.start()
        if sys.argv[2] == "sigterm":
            signal.raise_signal(signal.SIGTERM)
    """
    result = run_python(script, out_dir, ending, check=False)
    assert (result.returncode, result.stderr) == (-signal.SIGTERM if ending == "sigterm" else 0, "")
    assert rows_of(out_dir, "step", "max") == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize(("size", "keeps_values"), [(1, True), (3000, True), (100_000, False)])
def test_a_first_nonfinite_loss_comes_back_within_its_step_and_holds_up_nothing(
    out_dir, device, size, keeps_values
):
    hook = SimulatedHook(out_dir, flush_seconds=NEVER, on_error="raise")
    device.running.clear()
    for step in range(12):
        hook.set_mode(tevent.modes.EVAL if step in (3, 4, 5) else tevent.modes.TRAIN)
        hook.begin_step()
        loss = device.array(np.ones(size, np.float32))
        if step in (4, 5) or step >= 7:
            loss.values[-1] = np.nan
        hook.save_tensor("loss", loss, "losses")
        hook.save_tensor("host_loss", np.inf if step >= 5 else 1.0)
        loss.fill(0)
    assert hook.session.attempt.writer.ended[0] == -1
    device.running.set()
    hook.close()
    rows = rows_of(out_dir, "step", "name", "mean")
    assert [row[:2] for row in rows if row[2] is None] == [
        (4, "loss"),
        (5, "host_loss"),
        (6, "host_loss"),
        (7, "loss"),
    ]
    assert {row[0] for row in rows if row[2] is not None} == {0, 3}
    (row,) = (row for row in rows_of(out_dir) if row["step"] == 7)
    assert (row["nan_count"], bool(row["data"] or row["blob"])) == (1, keeps_values)
    assert device.waiters == {"tevent-devices"} and tevent.verify(out_dir).ok


def test_a_rule_stops_the_job_for_a_loss_that_was_not_due(out_dir, device):
    hook = SimulatedHook(out_dir, rules=[ExplodingTensor(action_str="stoptraining")])
    with pytest.raises(StopTraining), hook:
        for step in range(20):
            hook.begin_step()
            hook.save_tensor("loss", device.array([np.nan if step >= 3 else 1.0]))
            hook.flush()
    assert [firing.step for firing in tevent.create_trial(out_dir).firings()] == [3]
