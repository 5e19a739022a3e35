"""The launch path, through NVIDIA's bindings. test_stand_in.py gives these their own process."""

import json
import threading

import numpy as np
import pytest
from click.testing import CliRunner

import tevent
from tests.core.reference import assert_within_bound
from tests.devices.stand_in import LEGACY, Array, CupyLike, JaxLike, installed
from tests.runs import every_step
from tevent._core.recorder import Request
from tevent._devices import dlpack, paths
from tevent._devices.jobs import Mark
from tevent.cli import main
from tevent.exceptions import DataLossError, TeventWarning


@pytest.fixture(autouse=True)
def driver():
    driver = installed()
    dlpack.choice_for.cache_clear()
    driver.reset()
    yield driver
    assert driver.violations == []
    assert (driver._thread.contexts, driver._thread.capture_mode) == ([], 0)
    driver.reset()


@pytest.fixture
def hook(out_dir, driver):
    """Its devices are past their first use."""
    assert [dlpack.choice_for(index).check for index in (0, 1)] == ["passed"] * 2
    driver.reset()
    hook = every_step(out_dir, flush_seconds=1e6, on_error="raise")
    hook.get_collection("reduced").reduction_config = tevent.ReductionConfig()
    hook.save_tensor("first", 0.0, "reduced")
    return hook


def closed(hook):
    hook.close()
    return tevent.create_trial(hook.out_dir).events().to_pylist()[1:]


@pytest.mark.parametrize("collection", ["reduced", "default"])
@pytest.mark.parametrize("library", [Array, JaxLike, CupyLike])
def test_a_later_update_in_place_changes_nothing(hook, driver, library, collection):
    stream = LEGACY if library is Array else driver.new_stream(0)
    array = library(np.zeros((40, 50), np.float32), stream=stream)
    for step in range(4):
        hook.begin_step()
        hook.save_tensor("x", array.fill(step), collection)
        array.fill(-1)
        # The producer's stream gets ahead of any other.
        with driver._lock:
            own = driver.stream(stream, 0)
            own.run_to(own.queued)
    rows = closed(hook)
    assert [(r["shape"], r["min"], r["max"]) for r in rows] == [([40, 50], s, s) for s in range(4)]
    assert driver.waiters <= {"tevent-devices"}
    if collection == "reduced":
        assert ({launch[1] for launch in driver.launched_on} == {stream}) == (
            library is not JaxLike
        )


def test_streams_and_devices_keep_their_order(hook, driver):
    places = [(device, driver.new_stream(device)) for device in (0, 1, 0, 1)]
    arrays = [CupyLike(np.zeros(70_000), *place) for place in places]
    for step in range(3):
        hook.begin_step()
        for index, array in enumerate(arrays):
            hook.save_tensor(f"x{index}", array.fill(10 * step + index), "reduced")
    assert [row["mean"] for row in closed(hook)] == [10 * s + i for s in range(3) for i in range(4)]
    assert [launch[:2] for launch in driver.launched_on] == places * 3
    assert len({launch[2] for launch in driver.launched_on}) == 4, "streams share a workspace"
    assert not {"cuMemcpyDtoHAsync", "cuEventRecord"} & driver.calls.keys()


def test_a_steady_step_allocates_nothing_nor_does_the_next_hook(hook, driver, tmp_path):
    array = CupyLike(np.ones(3000))
    for step in range(12):
        if step == 2:
            driver.reset()
        hook.begin_step()
        hook.save_tensor("a", array, "reduced")
        hook.save_tensor("b", array)
        hook.flush()
    assert driver.calls["cuLaunchKernel"] == 10
    hook.close()
    with every_step(tmp_path / "next") as hook:
        hook.save_tensor("b", array)
    assert not {"cuMemAlloc", "cuMemHostAlloc", "cuEventCreate"} & driver.calls.keys()


def test_steps_that_wait_for_a_slow_store_take_no_device_memory(hook, driver):
    array, store = CupyLike(np.ones(3)), threading.Event()
    hook.save_tensor("x", array, "reduced")
    hook.session.sink.scheduler._collector.put(Mark(lambda: store.wait(60)))
    driver.reset()
    for step in range(50):
        hook.begin_step()
        hook.save_tensor("x", array.fill(step), "reduced")
    store.set()
    assert [row["max"] for row in closed(hook)] == [1, *range(50)]
    assert not {"cuMemAlloc", "cuMemHostAlloc"} & driver.calls.keys()


def test_more_tensors_than_a_launch_holds(hook, driver, rng):
    values = [rng.standard_normal(size) for size in rng.integers(1, 50, 300)]
    hook.begin_step()
    requests = [Request(f"p{index}", "parameter") for index in range(300)]
    hook.session.sink.record_many(requests, [CupyLike(array) for array in values])
    for row, array in zip(closed(hook), values, strict=True):
        assert_within_bound(row, array)
    assert driver.calls["cuLaunchKernel"] == 3


def test_histograms_and_small_values_fill_sheets_that_are_reused(hook, driver, rng):
    values = [rng.standard_normal(size, np.float32) for size in rng.integers(1, 1025, 150)]
    arrays = list(map(CupyLike, values))
    requests = [Request(f"p{k}", "custom", histogram=True, keep=k % 2) for k in range(150)]
    for _ in range(12):
        hook.begin_step()
        hook.session.sink.record_many(requests, arrays)
        hook.flush()
    for index, (row, array) in enumerate(zip(closed(hook), values * 12, strict=True)):
        assert_within_bound(row | {"histogram": dict(row["histogram"])}, array)
        assert row["data"] == (array.tobytes() if index % 2 else None)
    assert not {"cuMemcpyDtoHAsync", "cuMemHostAlloc"} & driver.calls.keys()


def test_at_the_cap_a_step_that_never_ends_waits_for_its_rows(out_dir, driver):
    array = CupyLike(np.ones(3))
    with every_step(out_dir, flush_seconds=1e6, max_buffer_bytes=256 << 10) as hook:
        hook.begin_step()
        for index in range(600):
            hook.session.sink.record(Request("x", "custom"), array.fill(index))
        assert driver.stream(LEGACY, 0).queued - driver.stream(LEGACY, 0).done <= 2 * 257
    rows = tevent.create_trial(out_dir).events().to_pylist()
    assert [row["max"] for row in rows] == list(range(600))


def test_the_time_of_the_device_counts_as_a_cost(hook, driver):
    """Under the shim a launch for one tensor takes 4 microseconds."""
    writer, array = hook.session.attempt.writer, CupyLike(np.ones(3))
    for _ in range(10):
        hook.save_tensor("x", array, "reduced")
    hook.flush()
    assert writer._meter.device_seconds == pytest.approx(10 * 4e-6, rel=0.01)


def test_a_tensor_larger_than_the_cap_goes_through_pinned_pieces(out_dir, rng):
    values = rng.standard_normal(100_001)
    with every_step(out_dir, max_buffer_bytes=256 << 10) as hook:
        hook.save_tensor("x", CupyLike(values))
    assert np.array_equal(tevent.create_trial(out_dir).tensor("x").value(0), values)


def test_layouts_and_dtypes_that_the_kernel_does_not_read(hook):
    values = np.arange(6.0).reshape(2, 3)
    hook.save_tensor("strided", CupyLike(values, strides=(1, 2)))
    hook.save_tensor("complex", CupyLike(np.array([3 + 4j])), "reduced")
    hook.save_tensor("empty", CupyLike(np.zeros((0, 2))), "reduced")
    with pytest.raises(TypeError, match="save a contiguous copy"):
        hook.save_tensor("refused", Array(values, strides=(1, 2)))
    strided, complex_, empty = closed(hook)
    assert np.frombuffer(strided["data"]).tolist() == [0, 2, 4, 1, 3, 5]
    assert (complex_["max"], empty["numel"], empty["max"]) == (5, 0, None)


def test_work_from_before_a_graph_capture_comes_back_without_voiding_it(hook, driver):
    array = CupyLike(np.ones(5), stream=driver.new_stream(0))
    hook.save_tensor("before", array, "reduced")
    stream = driver.stream(array.stream, 0)
    stream.capturing = True
    try:
        with pytest.warns(TeventWarning, match="graph capture") as warned:
            hook.begin_step()
            hook.save_tensor("within", array, "reduced")
            hook.save_tensor("kept", array)
        rows = closed(hook)
    finally:
        stream.capturing = False
    assert (len(warned), [row["name"] for row in rows]) == (1, ["before"])


def test_a_fault_on_the_device_is_reported_by_name(hook, driver):
    hook.save_tensor("x", CupyLike(np.ones(5)), "reduced")
    driver.failing["cuStreamQuery"] = driver.failing["cuLaunchKernel"] = 700
    with pytest.raises(RuntimeError, match="'y': cuLaunchKernel failed with CUDA_ERROR_ILLEGAL"):
        hook.save_tensor("y", CupyLike(np.ones(5)), "reduced")
    with pytest.warns(TeventWarning), pytest.raises(DataLossError, match="ILLEGAL_ADDRESS"):
        hook.close()


def test_without_a_framework_the_fallback_is_the_host(out_dir, driver, monkeypatch):
    monkeypatch.setattr(paths, "kernel_on", paths.kernel_on.__wrapped__)
    driver.failing["cuLaunchKernel"] = 209
    with every_step(out_dir) as hook, pytest.warns(TeventWarning, match="NO_BINARY") as warned:
        hook.save_tensor("x", JaxLike(np.ones(3)))
        hook.save_tensor("y", JaxLike(np.ones(3)))
    assert len(warned) == 1
    assert tevent.create_trial(out_dir).tensor("y").value(0).tolist() == [1, 1, 1]


def test_a_driver_that_is_older_than_nvrtc_is_named(driver, monkeypatch):
    monkeypatch.setattr(paths, "kernel_on", paths.kernel_on.__wrapped__)
    driver.version = 11_080
    with pytest.warns(TeventWarning, match="too new for a driver of CUDA 11.*cuda12"):
        assert dlpack.choice_for(0).path == paths.HOST


@pytest.mark.parametrize("launches", [True, False])
def test_doctor_checks_each_device(driver, monkeypatch, launches):
    monkeypatch.setattr(paths, "kernel_on", paths.kernel_on.__wrapped__)
    monkeypatch.setattr("tevent.cli._commands.doctor.FRAMEWORKS", {})
    driver.failing["cuLaunchKernel"] = 0 if launches else 209
    result = CliRunner().invoke(main, ["doctor", "--json"])
    devices = json.loads(result.stdout)["devices"]
    path = paths.FUSED if launches else paths.HOST
    assert [(d["device"], d["name"], d["path"]) for d in devices] == [
        (f"cuda:{index}", "Stand-in", path) for index in (0, 1)
    ]
    assert ("NO_BINARY_FOR_GPU" in devices[0]["check"]) != launches
    assert result.exit_code == (0 if launches else 1)
