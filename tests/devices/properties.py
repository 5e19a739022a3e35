"""The CPU kernel's property tests, for the fused kernel wherever it runs."""

import numpy as np
import pytest

from tests.core import test_kernels as cpu
from tests.core.inputs import DISTRIBUTIONS, draw
from tests.core.reference import (
    INTEGER_DTYPES,
    VECTOR_DTYPES,
    assert_within_bound,
    dtype_of,
    random_bits,
)
from tevent._core.scan import summarize as cpu_summarize
from tevent._devices import kernel
from tevent._devices.launches import BLOCK_BYTES

slow = pytest.mark.slow
ROUND_BYTES = 2048  # what a warp reads at a time


def amid_poison(values, misalignment=0):
    """A copy that starts so many bytes into a vector, with bytes around it that would show."""
    memory = np.full(values.nbytes + 128, 0x7B, np.uint8)
    start = 32 + (misalignment - memory.ctypes.data) % 16
    copy = memory[start : start + values.nbytes].view(values.dtype)
    copy[:] = values
    return copy


class KernelProperties:
    """A subclass has a `launch` fixture, which takes the arguments of `HostKernel.launch`. It keeps
    each array's place within 16 bytes, and gives the summaries, or for a copy the targets."""

    @pytest.fixture
    def summarize(self, launch):
        # An empty tensor is never launched.
        return lambda values: launch([values])[0] if values.size else cpu_summarize(values)

    @slow
    @pytest.mark.parametrize("dtype", VECTOR_DTYPES)
    def test_bound_at_every_edge(self, summarize, rng, dtype):
        cpu.test_vector_kernels_keep_the_bound_at_every_edge(summarize, rng, dtype)

    @pytest.mark.parametrize("dtype", [*INTEGER_DTYPES, "bool"])
    @pytest.mark.slow
    def test_bound_for_integers(self, summarize, rng, dtype):
        cpu.test_widened_dtypes_keep_the_bound(summarize, rng, dtype)

    @slow
    @pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, "int64"])
    def test_bound_over_several_blocks(self, summarize, rng, dtype):
        size = rng.uniform(2, 3) * BLOCK_BYTES / dtype_of(dtype).itemsize
        cpu.check_distributions(summarize, rng, dtype, [int(size)])

    @pytest.mark.parametrize("dtype", kernel.DTYPES)
    def test_random_bits(self, summarize, rng, dtype):
        cpu.test_random_bits_keep_the_bound(summarize, rng, dtype)

    @pytest.mark.parametrize("dtype", sorted({*kernel.DTYPES} - {"float64"}))
    def test_histogram(self, launch, rng, dtype):
        arrays = [random_bits(rng, dtype, size) for size in (1, 77, 9001, BLOCK_BYTES + 77)]
        arrays += [
            draw(rng, shape, dtype, 9001) for shape in DISTRIBUTIONS if dtype in VECTOR_DTYPES
        ]
        for _ in range(2):  # the second finds the bins as the first has left them
            for found, values in zip(launch(arrays, kernel.HISTOGRAM), arrays, strict=True):
                assert_within_bound(found, values)
                assert "histogram" in found

    @pytest.mark.parametrize("dtype", VECTOR_DTYPES)
    def test_a_difference_is_rounded_to_the_dtype(self, launch, rng, dtype):
        for size in (1, 77, 9001, BLOCK_BYTES + 77):
            normal = rng.standard_normal((2, size)).astype(dtype_of(dtype))
            for pair in normal, random_bits(rng, dtype, (2, size)):
                now, then = (amid_poison(values, 8) for values in pair)
                with np.errstate(all="ignore"):
                    assert_within_bound(launch([now], others=[then])[0], now - then)

    @pytest.mark.parametrize("scale", [1, 3, 65536, 0.1])
    def test_a_loss_scale_is_taken_out(self, launch, rng, scale):
        scale = np.array([scale], np.float32)
        for values in draw(rng, "mean_100", "float32", 9001), random_bits(rng, "float32", 9001):
            with np.errstate(all="ignore"):
                expected = values * np.float32(1 / float(scale[0]))
            assert_within_bound(launch([values], scale=scale)[0], expected)

    def test_a_copy_has_every_byte(self, launch, rng):
        sizes = [1, 15, 16, 17, 2047, 2049, 2 * BLOCK_BYTES + 5]
        arrays = [amid_poison(random_bits(rng, "uint8", n), k) for k in (0, 1, 15) for n in sizes]
        targets = [amid_poison(np.zeros_like(a), a.ctypes.data % 16) for a in arrays]
        for found, values in zip(launch(arrays, None, targets), arrays, strict=True):
            assert found.tobytes() == values.tobytes()

    @pytest.mark.parametrize("dtype", VECTOR_DTYPES)
    @pytest.mark.slow
    def test_no_element_of_a_short_tensor_is_missed(self, summarize, dtype):
        cpu.test_no_lane_or_tail_element_is_missed(summarize, dtype)

    @pytest.mark.parametrize("dtype", VECTOR_DTYPES)
    @pytest.mark.slow
    def test_no_element_of_a_vector_load_is_missed(self, summarize, rng, dtype):
        plain = np.resize([2.0, -3.0, 4.0], ROUND_BYTES // dtype_of(dtype).itemsize + 9)
        specials = np.resize([np.nan, np.inf, -np.inf, -0.0, 0.5, 9.0, -9.0], plain.size)
        for place, special in enumerate(rng.permutation(specials)):
            values = amid_poison(plain.astype(dtype_of(dtype)), 8)
            values[place] = special
            assert_within_bound(summarize(values), values, f"{special} at {place}")

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    def test_all_bit_patterns(self, summarize, rng, dtype):
        cpu.test_all_bit_patterns_together(summarize, rng, dtype)

    @pytest.mark.parametrize("dtype", INTEGER_DTYPES)
    def test_integers_at_their_limits(self, summarize, dtype):
        cpu.test_integers_at_their_limits(summarize, dtype)

    def test_any_nonzero_byte_is_true(self, summarize):
        cpu.test_any_nonzero_byte_is_true(summarize)

    @slow
    def test_mean_survives_rounding_that_always_goes_one_way(self, summarize, rng):
        values = cpu.rounding_against_the_mean(rng, 16, blocks=200)
        assert_within_bound(summarize(values), values)

    @pytest.mark.parametrize("dtype", kernel.DTYPES)
    def test_every_misalignment_reads_the_tensor_and_nothing_else(self, summarize, rng, dtype):
        itemsize = dtype_of(dtype).itemsize
        for misalignment in range(0, 16, itemsize):
            for size in (1, 2, 16 // itemsize + 1, 31, rng.integers(2, 4) * ROUND_BYTES + 3):
                values = amid_poison(draw(rng, "mean_100", dtype, size), misalignment)
                assert_within_bound(summarize(values), values, f"at byte {misalignment}")
