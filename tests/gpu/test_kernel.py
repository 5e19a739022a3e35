import pytest
import torch

from tests.core.inputs import draw
from tests.core.reference import assert_within_bound
from tests.devices.portable_properties import PortableProperties
from tests.devices.properties import KernelProperties
from tests.devices.tensors import as_tensor
from tests.gpu.waiting import STAND_IN
from tevent._core.scan import summarize
from tevent._devices import kernel, paths
from tevent.pytorch import _devices

pytestmark = pytest.mark.gpu


@pytest.fixture
def fused(device):
    choice = _devices.choice_for(device)
    assert choice.check == "passed"
    return choice.device


class TestFused(KernelProperties):
    @pytest.fixture
    def summarize(self, fused, device):
        def on_the_device(values):
            if not values.size:  # which is never launched
                return summarize(values)
            tensor = _devices.described(fused, as_tensor(values, device))
            return paths.summaries(fused, [tensor])[0]

        return on_the_device


class TestPortable(PortableProperties):
    @pytest.fixture(params=kernel.DTYPES)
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
    tensors = [_devices.described(fused, as_tensor(values, device)) for values in arrays]
    first = paths.summaries(fused, tensors)
    for summary, values in zip(first, arrays, strict=True):
        assert_within_bound(summary, values)
    for _ in range(3 if STAND_IN else 200):
        assert paths.summaries(fused, tensors) == first


def test_more_elements_than_32_bits_count(fused, device):
    size = 1000 if STAND_IN else 2**32 + 1000
    tensor = torch.zeros(size, dtype=torch.int8, device=device)
    tensor[-1:].fill_(-7)
    (summary,) = paths.summaries(fused, [_devices.described(fused, tensor)])
    assert (summary["zero_count"], summary["min"]) == (size - 1, -7)
    assert summary["l2"] == pytest.approx(7, rel=1e-6)
