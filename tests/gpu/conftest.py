"""These tests need a CUDA device. With TEVENT_TEST_STAND_IN=1, CPU tensors and a stand-in driver
play one, which shows that the tests and the launch code run, and nothing about real hardware."""

import os
import types

import pytest
import torch

from tests.gpu.waiting import STAND_IN
from tevent._devices import dlpack, paths
from tevent.pytorch import _devices, _tensors


@pytest.fixture
def device(monkeypatch):
    _devices.choice_for.cache_clear()
    dlpack.choice_for.cache_clear()
    if not STAND_IN:
        if not torch.cuda.is_available():
            (pytest.fail if os.environ.get("TEVENT_TEST_NEEDS_GPU") else pytest.skip)("no GPU")
        yield torch.device("cuda", 0)
        return

    from tests.devices.stand_in import installed

    driver = installed()
    driver.reset()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    exchange = exchange and driver.on_a_gpu(exchange)
    on_a_gpu = type("Tensor", (), {"__dlpack_c_exchange_api__": exchange})
    lender, methods = _tensors.lender, (torch.Tensor.untyped_storage, torch.Tensor.is_neg)
    lender.__init__((on_a_gpu, *_tensors.PLAIN_TYPES), *methods)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=0)
    )
    monkeypatch.setattr(_devices, "_is_nvidia", lambda device: True)
    monkeypatch.setattr("tevent.pytorch._snapshots.reports_late", lambda device: True)
    yield torch.device("cpu")
    lender.__init__(_tensors.PLAIN_TYPES, *methods)
    assert driver.violations == []


@pytest.fixture(params=[paths.FUSED, paths.PORTABLE])
def path(request, device, monkeypatch):
    """The path in use, already past its check."""
    monkeypatch.setenv("TEVENT_DEVICE_PATH", request.param)
    choice = _devices.choice_for(device)
    assert choice.path == request.param, choice.check
    return choice.device
