import numpy as np
import pytest
import torch

from tests.core.inputs import draw
from tests.core.reference import assert_within_bound
from tests.devices.portable_properties import PortableProperties
from tests.devices.properties import KernelProperties
from tests.devices.tensors import as_array, as_tensor
from tests.gpu.waiting import STAND_IN
from tevent._core.view import itemsize_of
from tevent._devices import kernel
from tevent._devices.fused import LEGACY_STREAM
from tevent._devices.launches import dense_view
from tevent.pytorch import _devices

pytestmark = pytest.mark.gpu


@pytest.fixture
def fused(device):
    choice = _devices.choice_for(device)
    assert choice.check == "passed"
    return choice.device.kernel


def launched(fused, dtype, tensors, request=kernel.STATISTICS, others=None, scale=None):
    """Takes each tensor's bytes for the `dtype`, since PyTorch lacks some."""

    def views(tensors):
        return [dense_view(t.data_ptr(), dtype, (t.nbytes // itemsize_of(dtype),)) for t in tensors]

    launches = fused.launch(
        *(request and [request] * len(tensors), views(tensors), LEGACY_STREAM),
        *(others and views(others), 0 if scale is None else scale.data_ptr()),
    )
    if request:
        return [summary for launch in launches for summary in launch.summaries()]
    launches[-1].wait()
    return list(map(as_array, others))


class TestFused(KernelProperties):
    @pytest.fixture
    def launch(self, fused, device):
        def launch(arrays, request=kernel.STATISTICS, others=None, scale=None):
            tensors = [as_tensor(values.view(np.uint8), device) for values in arrays]
            others = others and [as_tensor(values.view(np.uint8), device) for values in others]
            scale = None if scale is None else as_tensor(scale, device)
            return launched(fused, arrays[0].dtype.name, tensors, request, others, scale)

        return launch


class TestPortable(PortableProperties):
    @pytest.fixture(params=[name for name in kernel.DTYPES if hasattr(torch, name)])
    def dtype(self, request):
        return request.param

    @pytest.fixture
    def portable(self, device):
        return _devices.TorchPortable(device)

    @pytest.fixture
    def describe(self, portable, device):
        return lambda values: _devices.described(portable, as_tensor(values, device))


def test_many_launches_of_many_large_tensors_give_the_same_bits(fused, device, rng):
    """Blocks race to finish last, and every launch reuses the counters."""
    sizes = rng.integers(1, 200_000 if STAND_IN else 2_000_000, 5 if STAND_IN else 200)
    arrays = [draw(rng, "plateaus", "float32", size) for size in sizes]
    tensors = [as_tensor(values, device) for values in arrays]
    first = launched(fused, "float32", tensors, kernel.HISTOGRAM)
    for summary, values in zip(first, arrays, strict=True):
        assert_within_bound(summary, values)
    for _ in range(3 if STAND_IN else 200):
        assert launched(fused, "float32", tensors, kernel.HISTOGRAM) == first


def test_more_elements_than_32_bits_count(fused, device):
    size = 1000 if STAND_IN else 2**32 + 1000
    tensor = torch.zeros(size, dtype=torch.int8, device=device)
    tensor[-1:].fill_(-7)
    (summary,) = launched(fused, "int8", [tensor], kernel.HISTOGRAM)
    assert (summary["zero_count"], summary["min"]) == (size - 1, -7)
    assert summary["histogram"] == {0: size - 1, -1077: 1}
    assert summary["l2"] == pytest.approx(7, rel=1e-6)
