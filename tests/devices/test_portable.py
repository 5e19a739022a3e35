"""PyTorch's portable path, on CPU tensors."""

import contextlib
import types

import numpy as np
import pytest
import torch

from tests.core.reference import assert_within_bound
from tests.devices.portable_properties import PortableProperties, summaries
from tests.devices.tensors import as_array, as_tensor
from tevent._devices import kernel
from tevent.pytorch._device_portable import TorchPortable, in_memory_order
from tevent.pytorch._devices import described

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.fixture
def portable():
    return TorchPortable(CPU)


@pytest.fixture
def describe(portable):
    return lambda values: described(portable, as_tensor(values))


class TestInFloat64(PortableProperties):
    @pytest.fixture(params=[name for name in kernel.DTYPES if hasattr(torch, name)])
    def dtype(self, request):
        return request.param


class TestWithoutFloat64(PortableProperties):
    """As on MPS."""

    @pytest.fixture
    def portable(self):
        return TorchPortable(CPU, "float32")

    @pytest.fixture(params=["float32", "float16", "bfloat16", "int8", "int16", "uint8", "bool"])
    def dtype(self, request):
        return request.param

    def test_what_float32_would_round_is_left_to_the_host(self, portable):
        assert not any(map(portable.reduces, ["float64", "int32", "int64", "complex64"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_any_layout_is_read_and_left_as_it_was(portable, dtype):
    base = torch.randn(2, 3, 4, 6, dtype=dtype, requires_grad=True)
    before = base.detach().clone()
    dense = [base, base.permute(2, 0, 3, 1), base[1, 2, 3, 4], base[1, 2, 3, ::6]]
    tensors = [*dense, base[..., ::2], base[:, :1].expand(2, 5, 4, 6)]
    for tensor in tensors:
        (summary,) = summaries(portable, [described(portable, tensor)])
        assert_within_bound(summary, as_array(tensor))
        target = np.empty(tensor.numel() * tensor.itemsize, np.uint8)
        portable.reader(described(portable, tensor))(0, target)()
        assert target.tobytes() == as_array(tensor).tobytes()
    assert torch.equal(base, before)
    assert [in_memory_order(t).data_ptr() for t in dense] == [t.data_ptr() for t in dense]


def test_fetches_and_waits_select_their_own_device(portable, describe, monkeypatch):
    selected, calls = [], []

    @contextlib.contextmanager
    def select(device):
        selected.append(device)
        yield
        selected.pop()

    def noted(name):
        return lambda *_: calls.append((name, *selected)) or contextlib.nullcontext()

    monkeypatch.setattr(torch.cpu, "device", select, raising=False)
    monkeypatch.setattr(torch.cpu, "stream", noted("stream"))
    monkeypatch.setattr(torch.cpu.Event, "synchronize", noted("wait"))
    tensor = describe(np.ones(3))
    summaries(portable, [tensor])
    portable.reader(tensor)(0, np.empty(24, np.uint8))()
    assert calls == [("stream", CPU), ("wait", CPU), ("wait", CPU)]


def test_autocast_and_the_default_device_change_nothing(portable, describe, rng):
    values = rng.standard_normal(1000).astype(np.float32)
    tensor = describe(values)
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"), torch.inference_mode():
        (summary,) = summaries(portable, [tensor])
    assert_within_bound(summary, values)


def test_a_wait_is_relaxed_so_that_it_voids_no_graph_capture(monkeypatch):
    thread = {"mode": 0}

    def exchange(pointer):
        pointer._obj.value, thread["mode"] = thread["mode"], pointer._obj.value

    monkeypatch.setattr(
        "tevent.pytorch._device_portable._capture_mode_exchange", lambda _: exchange
    )
    seen = []
    event = types.SimpleNamespace(synchronize=lambda: seen.append(thread["mode"]))
    TorchPortable(torch.device("cpu"))._wait(event)
    assert (seen, thread["mode"]) == ([2], 0)


def test_float32_sums_keep_the_mean_beside_an_outlier():
    portable = TorchPortable(torch.device("cpu"), "float32")
    tensors = [torch.ones(size) for size in range(3000, 4000)]
    for tensor in tensors:
        tensor[0] = 1.2852989e18
    found = summaries(portable, [described(portable, tensor) for tensor in tensors])
    expected = [tensor.double().mean().item() for tensor in tensors]
    assert [summary["mean"] for summary in found] == pytest.approx(expected, rel=5e-7)
