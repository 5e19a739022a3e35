import copy
import json
import sys
import types
from collections import Counter

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import benchmarks.gpu
import tevent
import tevent.pytorch
from tests.core.reference import assert_within_bound
from tests.devices.tensors import as_array
from tests.gpu.jobs import Job, needs_hardware, rows_of
from tests.gpu.waiting import STAND_IN, no_synchronisation
from tests.runs import every_step
from tevent._devices import kernel, paths
from tevent.cli import main
from tevent.exceptions import TeventWarning
from tevent.pytorch import _devices

pytestmark = pytest.mark.gpu
REDUCED = tevent.ReductionConfig()


def hook_for(out_dir, **arguments):
    return every_step(out_dir, tevent.pytorch.Hook, on_error="raise", save_all=True, **arguments)


def fall_behind():
    """Keeps the current stream busy, so that the host runs ahead of it."""
    if not STAND_IN:
        torch.cuda._sleep(20_000_000)


@pytest.mark.parametrize("reduction", [None, REDUCED])
def test_neither_an_update_nor_a_reuse_of_the_memory_changes_a_row(
    out_dir, device, path, reduction
):
    with hook_for(out_dir, reduction_config=reduction) as hook, no_synchronisation():
        for step in range(20):
            hook.begin_step()
            fall_behind()
            tensor = torch.full((300, 70), float(step), device=device)
            hook.save_tensor("x", tensor)
            hook.save_scalar("loss", tensor[0, 0])
            tensor.fill_(-1)
            del tensor
            torch.full((300, 70), -2.0, device=device)
    found = [(row["step"], row["name"], row["min"], row["max"]) for row in rows_of(out_dir)]
    assert found == [(s, name, s, s) for s in range(20) for name in ("x", "scalar/loss")]


def test_the_first_nonfinite_loss_is_stored_without_a_wait(out_dir, device, path):
    net, criterion = nn.Identity(), nn.L1Loss()
    batches = [torch.full((4,), value, device=device) for value in [1.0] * 5 + [torch.nan] * 3]
    with tevent.pytorch.Hook(out_dir, on_error="raise") as hook, no_synchronisation():
        hook.register_module(net)
        hook.register_loss(criterion)
        for batch in batches:
            fall_behind()
            criterion(net(batch), torch.zeros_like(batch))
    assert [(row["step"], row["nan_count"]) for row in rows_of(out_dir)] == [(0, 0), (5, 1)]


@pytest.mark.parametrize("reduction", [None, REDUCED])
def test_every_layout_and_dtype(out_dir, device, path, reduction):
    base = torch.randn(2, 6, 5, 40, device=device)
    pair = torch.complex(base, torch.zeros_like(base))
    tensors = {
        "parameter": nn.Parameter(base),
        "channels_last": base.to(memory_format=torch.channels_last),
        "offset": base.flatten()[3:],
        "strided": base[:, ::2, :, 1],
        "one_of_a_column": base[0, 0, :1, 0],
        "expanded": base[0, 0].expand(3, 5, 40),
        "zero_d": base[0, 0, 0, 1],
        "empty": base[:0],
        "conjugate": pair.conj(),
        "negative": torch.complex(base, base).conj().imag,
        "bool": base > 0,
        **{str(d): (9 * base).to(d) for d in (torch.bfloat16, torch.float8_e4m3fn, torch.int16)},
    }
    with hook_for(out_dir, reduction_config=reduction) as hook:
        with no_synchronisation():
            hook.save_tensors(tensors)
        hook.save_tensor("sparse", base[0, 0].relu().to_sparse())
    trial, expected = tevent.create_trial(out_dir), tensors | {"sparse": base[0, 0].relu()}
    for row, (name, tensor) in zip(rows_of(out_dir), expected.items(), strict=True):
        values = as_array(tensor)
        assert (row["name"], row["dtype"], row["shape"]) == (
            name,
            values.dtype.name,
            [*values.shape],
        )
        assert_within_bound(row, values, name)
        assert reduction or trial.tensor(name).value(0).tobytes() == values.tobytes()


def test_freed_storage_is_refused_rather_than_read(out_dir, device, path):
    tensor = torch.ones(100, device=device)
    view = tensor[10:]
    tensor.untyped_storage().resize_(0)
    with hook_for(out_dir, reduction_config=REDUCED) as hook:
        hook.save_scalar("something", 1.0)
        for freed in (tensor, view):
            with pytest.raises(TypeError, match="storage has been freed"):
                hook.save_tensor("x", freed)


def test_a_tensor_larger_than_the_cap(out_dir, device, path):
    tensor = torch.randn(501, 400, device=device).T
    with hook_for(out_dir, max_buffer_bytes=256 << 10) as hook:
        hook.save_tensor("x", tensor)
    assert np.array_equal(tevent.create_trial(out_dir).tensor("x").value(0), as_array(tensor))


def small_model(device):
    return nn.Sequential(nn.Linear(8, 30), nn.ReLU(inplace=True), nn.Linear(30, 2)).to(device)


def test_a_step_is_a_few_launches_with_no_python_for_each_tensor(out_dir, device, monkeypatch):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this PyTorch lends no tensor to C")
    job, located = Job(device, steps=2), []
    with tevent.watch(job.model, out_dir=out_dir, budget=None, on_error="raise") as hook:
        job.run()
        monkeypatch.setattr(hook.session.sink, "source", located.append)
        job.run()
    rows = [row for row in rows_of(out_dir) if row["step"] == 3 and row["kind"] != "scalar"]
    times = Counter((row["kind"], row["time"]) for row in rows)
    together = {kind: count for (kind, _), count in times.items() if count > 1}
    assert (located, together) == ([], {"parameter": 6, "gradient": 6, "update": 6})


def test_scaled_gradients_are_recorded_without_waiting(out_dir, device, path):
    """Only the hook's part is held to that: GradScaler.step itself waits."""
    model, batch = small_model(device), torch.randn(4, 8, device=device)
    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler(device.type)
    scaler.scale(torch.ones((), device=device))
    with hook_for(out_dir, reduction_config=REDUCED) as hook:
        hook.register_module(model)
        hook.register_optimizer(torch.optim.SGD(model.parameters(), lr=0.1), scaler=scaler)
        with no_synchronisation():
            scaler.scale(model(batch).sum()).backward()
            hook.begin_step()
    twin(batch).sum().backward()
    row = rows_of(out_dir, regex="^gradient/.*0.weight")[0]
    assert row["l2"] == pytest.approx(twin[0].weight.grad.norm().item(), rel=1e-5)


@pytest.mark.parametrize("interval", [1, 500])
def test_the_step_that_went_non_finite_is_captured_late(out_dir, device, path, interval):
    model, batches = small_model(device), torch.randn(4, 4, 8, device=device)
    batches[2, 0, 0] = torch.inf
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with hook_for(out_dir, reduction_config=REDUCED, capture_on_nonfinite=True) as hook:
        hook.save_config = tevent.SaveConfig(save_interval=interval)
        hook.register_module(model)
        for step, batch in enumerate(batches):
            if step == 2:
                before = as_array(model[0].weight)
            with no_synchronisation():
                model(batch).sum().backward()
                optimizer.step()
    (cause,) = rows_of(out_dir, regex="^capture/cause")
    assert json.loads(json.loads(cause["data"])[0])["step"] == 2
    (weight,) = rows_of(out_dir, regex="^capture/.*/parameter/0.weight")
    assert weight["data"] == before.tobytes()


@needs_hardware
@pytest.mark.parametrize("reduction", [None, REDUCED])
def test_training_runs_ahead_of_a_busy_device(out_dir, device, path, reduction):
    """PyTorch's debug mode sees neither the driver's waits nor polling. The steps are few,
    since a launch also waits once the driver's queue is full."""
    tensor, busy = torch.ones(1000, device=device), torch.cuda.Event()
    with hook_for(out_dir, reduction_config=reduction) as hook:
        for is_warm in (False, True):
            hook.flush()
            torch.cuda._sleep(4_000_000_000)
            busy.record()
            for _ in range(3):
                hook.begin_step()
                hook.save_tensor("x", tensor)
                hook.save_scalar("loss", tensor[0])
            assert not (is_warm and busy.query())
    assert len(rows_of(out_dir)) == 12


@needs_hardware
def test_streams_and_devices(out_dir, device, path):
    streams = [torch.cuda.Stream(i) for i in range(torch.cuda.device_count()) for _ in range(2)]
    with hook_for(out_dir, reduction_config=REDUCED) as hook:
        for step in range(5):
            hook.begin_step()
            for index, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    tensor = torch.zeros(1 << 20, device=stream.device)
                    fall_behind()
                    hook.save_tensor(f"x{index}", tensor.fill_(100 * step + index))
    expected = [100 * step + index for step in range(5) for index in range(len(streams))]
    assert [row["mean"] for row in rows_of(out_dir)] == expected


@needs_hardware
def test_a_graph_is_captured_without_the_hook(out_dir, device, path):
    model, batch, graph = (
        small_model(device),
        torch.randn(4, 8, device=device),
        torch.cuda.CUDAGraph(),
    )
    with hook_for(out_dir, reduction_config=REDUCED) as hook, torch.no_grad():
        hook.register_module(model)
        expected = model(batch)
        hook.flush()
        with pytest.warns(TeventWarning, match="graph capture") as warned, torch.cuda.graph(graph):
            output = model(batch)
        graph.replay()
        model(batch)
    assert sum(warning.category is TeventWarning for warning in warned) == 1
    torch.testing.assert_close(output, expected)
    assert {row["step"] for row in rows_of(out_dir)} == {0, 2}


def test_graph_capture_is_noticed_before_a_devices_first_use(out_dir, device, monkeypatch):
    model, batch = small_model(device), torch.randn(4, 8, device=device)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with hook_for(out_dir) as hook, pytest.warns(TeventWarning, match="graph capture") as warned:
        hook.register_module(model)
        hook.save_scalar("host", 1.0)
        model(batch).sum().backward()
    assert (len(warned), _devices.choice_for.cache_info().currsize) == (1, 0)
    assert [row["name"] for row in rows_of(out_dir)] == ["scalar/host"]


@pytest.mark.parametrize("fault", ["cannot compile", "on a test tensor"])
def test_a_kernel_that_fails_its_check_gives_way_to_the_portable_path(
    out_dir, device, monkeypatch, fault, tmp_path
):
    monkeypatch.setattr(paths, "kernel_on", paths.kernel_on.__wrapped__)
    if fault == "cannot compile":
        monkeypatch.setattr(kernel, "source", lambda: b"not C++")
    else:
        monkeypatch.setattr(kernel, "widen", lambda codes: np.ones(256))
    tensor = torch.arange(5, device=device).bfloat16()
    with (
        hook_for(out_dir, reduction_config=REDUCED) as hook,
        pytest.warns(TeventWarning, match=f"slower portable path: .*{fault}") as warned,
    ):
        hook.save_tensors({"a": tensor, "b": tensor})
    assert len(warned) == 1
    assert [row["mean"] for row in rows_of(out_dir)] == [2, 2]


@pytest.mark.parametrize("module", [None, types.ModuleType("cuda")], ids=["absent", "unrelated"])
def test_without_the_extra_the_portable_path_is_taken_in_silence(device, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "cuda", module)
    monkeypatch.delitem(sys.modules, "cuda.bindings", raising=False)
    assert _devices.choice_for(device)[1:] == (
        "portable",
        "not run: the 'cuda' extra is not installed",
    )


def test_doctor_finds_the_device(device, monkeypatch):
    if STAND_IN:
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: device)
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0, result.output
    (line, *_) = [line for line in result.stdout.splitlines() if line.startswith("torch: ")]
    assert line.startswith(f"torch: {device.type}:0")
    assert line.endswith(": fused path; kernel check passed")


def test_the_benchmark_runs(device, path):
    report = benchmarks.gpu.run(device, smoke=True)
    assert len(report.targets) >= 4
