"""The CUDA kernel's own source, run on the host."""

import numpy as np
import pytest

from tests.core.inputs import DISTRIBUTIONS, draw
from tests.core.reference import assert_within_bound
from tests.devices.properties import KernelProperties, amid_poison
from tests.devices.shim import HostKernel, library
from tevent._core.scan import summarize_parts
from tevent._devices import kernel

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host():
    return HostKernel()


class TestOnTheHost(KernelProperties):
    @pytest.fixture
    def summarize(self, host):
        return host.summarize


def test_the_parameter_has_the_kernels_layout_and_fits_a_launch():
    assert library().launch_bytes() == kernel.LAUNCH_BYTES <= 4096


def mixed_tensors(rng, count):
    return [
        draw(rng, rng.choice(list(DISTRIBUTIONS)), rng.choice(kernel.DTYPES), int(size))
        for size in 10 ** rng.uniform(0, 5.2, count)
    ]


@pytest.mark.parametrize(("count", "launches"), [(2, 1), (160, 1), (161, 2)])
def test_many_tensors_share_a_launch(rng, count, launches):
    host, arrays = HostKernel(), mixed_tensors(rng, count)
    for values, parts in zip(arrays, host.parts(arrays), strict=True):
        assert_within_bound(summarize_parts(parts, values.size), values)
    assert host.launches == launches


def test_no_bit_depends_on_the_schedule_or_on_the_other_tensors(host, rng):
    values = draw(rng, "plateaus", "float32", 9 * kernel.BLOCK_BYTES // 4)
    alone = host.parts([values])[0].tobytes()
    for seed in range(1, 5):
        assert host.parts([*mixed_tensors(rng, seed), values], seed)[-1].tobytes() == alone


@pytest.mark.parametrize("blocks", [2, 31, 33, 256, 257, 600])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", "mean_1e6"), ("float64", "plateaus_double")]
)
def test_any_number_of_blocks_is_merged(host, rng, monkeypatch, blocks, dtype, shape):
    """Some blocks here get nothing to read."""
    values = amid_poison(draw(rng, shape, dtype, 200_003), 8)
    monkeypatch.setattr(kernel, "BLOCK_BYTES", 16)
    monkeypatch.setattr(kernel, "MOST_BLOCKS_OF_A_TENSOR", blocks)
    assert_within_bound(host.summarize(values), values)
    assert not host.workspace[: kernel.COUNTER_BYTES].any()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("shape", ["huge_outlier_first", "mean_1e6", "nearly_constant_double"])
def test_bound_when_each_thread_reads_as_much_as_of_a_16_gib_tensor(
    host, rng, monkeypatch, dtype, shape
):
    values = draw(rng, shape, dtype, (16 << 30) // kernel.MOST_BLOCKS_OF_A_TENSOR // 4)
    monkeypatch.setattr(kernel, "MOST_BLOCKS_OF_A_TENSOR", 1)
    assert_within_bound(host.summarize(values), values)


def test_launches_are_split_where_the_workspace_would_overflow():
    operands = [kernel.Operand(0, 1 << 33, "float32")] * 9
    blocks = [blocks for blocks, _ in kernel.launches(operands, 0, 0)]
    assert blocks == [kernel.MOST_BLOCKS, kernel.MOST_BLOCKS, kernel.MOST_BLOCKS_OF_A_TENSOR]


@pytest.mark.parametrize("counted", [0, 4, 6, np.nan, 1e300])
def test_results_that_do_not_cover_the_tensor_are_refused(host, counted):
    parts = host.parts([np.ones(5)])[0]
    parts[0, 7] = counted
    with pytest.raises(ValueError, match="elements in a tensor of 5"):
        summarize_parts(parts, 5)
