"""The CPU kernel's property tests, for the fused kernel wherever it runs."""

import numpy as np
import pytest

from tests.core import test_kernels as cpu
from tests.core.inputs import draw
from tests.core.reference import INTEGER_DTYPES, VECTOR_DTYPES, assert_within_bound, dtype_of
from tevent._devices import kernel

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
    """A subclass has a `summarize` fixture, which keeps an array's place within 16 bytes."""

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
        size = rng.uniform(2, 3) * kernel.BLOCK_BYTES / dtype_of(dtype).itemsize
        cpu.check_distributions(summarize, rng, dtype, [int(size)])

    @pytest.mark.parametrize("dtype", kernel.DTYPES)
    def test_random_bits(self, summarize, rng, dtype):
        cpu.test_random_bits_keep_the_bound(summarize, rng, dtype)

    @pytest.mark.parametrize("dtype", kernel.DTYPES)
    def test_empty_tensor(self, summarize, dtype):
        cpu.test_empty_tensor_has_counts_and_no_statistics(summarize, dtype)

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
