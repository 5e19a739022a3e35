"""The CUDA kernel's own source, run on the host."""

import numpy as np
import pytest

from tests.core.inputs import DISTRIBUTIONS, draw
from tests.core.reference import assert_within_bound
from tests.devices.properties import KernelProperties, amid_poison
from tests.devices.shim import HostKernel, library
from tevent._core.scan import summarize_parts
from tevent._devices import kernel
from tevent._devices.launches import BLOCK_BYTES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def host():
    return HostKernel()


class TestOnTheHost(KernelProperties):
    @pytest.fixture
    def launch(self, host):
        def launch(arrays, request=kernel.STATISTICS, others=None, scale=None):
            launches = host.launch(arrays, request, others, scale)
            return [each for done in launches for each in done.summaries()] if request else others

        return launch


def test_the_parameter_fits_a_launch():
    assert library().launch_bytes() <= 4096


def test_the_check_at_first_use_passes(host):
    kernel.check(host.kernel)
    assert len(host.gpu.blocks) > len(kernel.DTYPES)


@pytest.mark.parametrize("dtype", kernel.BYTES)
def test_the_check_at_first_use_tries_each_table(dtype):
    host = HostKernel()
    host.gpu.allocations[0].view(np.float64).reshape(-1, 256)[kernel.BYTES.index(dtype)] *= 2
    with pytest.raises(RuntimeError, match="on a test tensor"):
        kernel.check(host.kernel)


def mixed_tensors(rng, count):
    dtypes = [name for name in kernel.DTYPES if not name.startswith("float8")]
    return [
        draw(rng, rng.choice(list(DISTRIBUTIONS)), rng.choice(dtypes), int(size))
        for size in 10 ** rng.uniform(0, 5.2, count)
    ]


@pytest.mark.parametrize(("count", "launches"), [(2, 1), (126, 1), (127, 2)])
def test_many_tensors_share_a_launch(rng, count, launches):
    host, arrays = HostKernel(), mixed_tensors(rng, count)
    for values, parts in zip(arrays, host.parts(arrays), strict=True):
        assert_within_bound(summarize_parts(parts, values.size), values)
    assert len(host.gpu.blocks) == launches


def test_no_bit_depends_on_the_schedule_or_on_the_other_tensors(host, rng):
    values = draw(rng, "plateaus", "float32", 9 * BLOCK_BYTES // 4)
    alone = host.parts([values])[0].tobytes()
    for count in range(1, 5):
        assert host.parts([*mixed_tensors(rng, count), values])[-1].tobytes() == alone


@pytest.mark.parametrize("blocks", [2, 31, 33, 256, 257, 600])
@pytest.mark.parametrize(
    ("dtype", "shape"), [("float32", "mean_1e6"), ("float64", "plateaus_double")]
)
def test_any_number_of_blocks_is_merged(rng, blocks, dtype, shape):
    """Some blocks here get nothing to read."""
    host, values = HostKernel(), amid_poison(draw(rng, shape, dtype, 200_003), 8)
    host.kernel.block_bytes, host.kernel.most_blocks = 16, blocks
    for _ in range(2):  # the second finds the counters as the first has left them
        assert_within_bound(host.summarize(values), values)
    assert host.gpu.blocks == [blocks] * 2


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("shape", ["huge_outlier_first", "mean_1e6", "nearly_constant_double"])
def test_bound_when_each_thread_reads_as_much_as_of_a_16_gib_tensor(rng, dtype, shape):
    host = HostKernel()
    values = draw(rng, shape, dtype, (16 << 30) // host.kernel.most_blocks // 4)
    host.kernel.most_blocks = 1
    assert_within_bound(host.summarize(values), values)


def test_launches_are_split_where_the_workspace_would_overflow(monkeypatch):
    host, huge = HostKernel(), np.broadcast_to(np.float32(0), 1 << 33)
    monkeypatch.setattr(library(), "launch", lambda *_: None)
    host.launch([huge] * 9)
    assert host.gpu.blocks == [16384, 16384, 4096]


@pytest.mark.parametrize("counted", [0, 4, 6, np.nan, 1e300])
def test_results_that_do_not_cover_the_tensor_are_refused(host, counted):
    parts = host.parts([np.ones(5)])[0]
    parts[0, 7] = counted
    with pytest.raises(ValueError, match="elements in a tensor of 5"):
        summarize_parts(parts, 5)
