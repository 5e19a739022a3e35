"""Holds every set of kernels to the bound. `make test-neon` runs this file on emulated NEON."""

import os

import ml_dtypes
import numpy as np
import pytest

from tests.core.inputs import DISTRIBUTIONS, draw
from tests.core.kernels import Driver, summarize_here
from tests.core.reference import (
    COMPLEX_DTYPES,
    DTYPES,
    EXACT,
    EXTREMES,
    FLOAT8_DTYPES,
    INTEGER_DTYPES,
    MOMENTS,
    VECTOR_DTYPES,
    assert_within_bound,
    dtype_of,
    random_bits,
    reference,
)
from tevent._core import scan

BLOCK = 8192
# Every vector, round, float32 run and block of every instruction set is a power of two long.
EDGE_SIZES = sorted({2**power + step for power in range(1, 15) for step in (-1, 0, 1)})

DRIVER = os.environ.get("TEVENT_TEST_DRIVER")


@pytest.fixture(
    scope="module",
    params=[os.environ["TEVENT_TEST_DRIVER_ISA"]] if DRIVER else scan.supported_instruction_sets(),
)
def summarize(request):
    if DRIVER:
        driver = Driver(DRIVER)
        with driver.process:
            assert driver.instruction_set == request.param
            yield driver.summarize
    else:
        before = scan.instruction_set()
        scan.use_instruction_set(request.param)
        assert scan.instruction_set() == request.param
        yield summarize_here
        scan.use_instruction_set(before)


def check_distributions(summarize, rng, dtype, sizes, **options):
    for distribution in DISTRIBUTIONS:
        for size in sizes:
            values = draw(rng, distribution, dtype, size)
            assert_within_bound(summarize(values, **options), values, distribution)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_vector_kernels_keep_the_bound_at_every_edge(summarize, rng, dtype):
    check_distributions(summarize, rng, dtype, [*EDGE_SIZES, rng.integers(3 * BLOCK, 6 * BLOCK)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [name for name in DTYPES if name not in VECTOR_DTYPES])
def test_widened_dtypes_keep_the_bound(summarize, rng, dtype):
    sizes = [rng.integers(1, 70), rng.integers(1023, 1026), BLOCK + rng.integers(-1, 2)]
    check_distributions(summarize, rng, dtype, sizes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, "int64"])
def test_error_does_not_grow_with_the_size(summarize, rng, dtype):
    def without_histogram(values):  # its reference would double the time
        return summarize(values) | {"histogram": None}

    check_distributions(without_histogram, rng, dtype, [rng.integers(500_000, 1_000_000)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*VECTOR_DTYPES, *COMPLEX_DTYPES])
def test_subnormals_count_in_a_thread_that_flushes_them(summarize, rng, dtype):
    check_distributions(summarize, rng, dtype, [3, BLOCK + 77], flush_subnormals=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_empty_tensor_has_counts_and_no_statistics(summarize, dtype):
    expected = dict.fromkeys(EXACT, 0) | dict.fromkeys(EXTREMES + MOMENTS)
    actual = summarize(np.zeros(0, dtype_of(dtype)))
    assert actual.pop("histogram", {}) == {}  # a device gives none
    assert actual == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [name for name in DTYPES if name not in COMPLEX_DTYPES])
def test_random_bits_keep_the_bound(summarize, rng, dtype):
    for size in EDGE_SIZES[::2]:
        values = random_bits(rng, dtype, size)
        assert_within_bound(summarize(values), values)


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_no_lane_or_tail_element_is_missed(summarize, dtype):
    size = 2 * 64 + 5  # two of the widest rounds, and a tail
    plain = np.resize([2.0, -3.0, 4.0], size).astype(dtype_of(dtype))
    for special in (np.nan, np.inf, -np.inf, -0.0, 0.5, 9.0, -9.0):
        for place in range(size):
            values = plain.copy()
            values[place] = special
            assert_within_bound(summarize(values), values, f"{special} at {place}")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", *FLOAT8_DTYPES])
def test_all_bit_patterns_together(summarize, rng, dtype):
    size = dtype_of(dtype).itemsize
    values = np.arange(256**size, dtype=f"u{size}").view(dtype_of(dtype))
    for order in (values, rng.permutation(values)):
        assert_within_bound(summarize(order), order)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_each_half_pattern_is_decoded_exactly_by_the_vector_load(summarize, dtype):
    patterns = np.arange(2**16, dtype="u2").view(dtype_of(dtype))
    with np.errstate(invalid="ignore"):
        decoded = patterns.astype(float).tolist()
    for values, x in zip(np.repeat(patterns, 64).reshape(-1, 64), decoded, strict=True):
        result = summarize(values)
        finite = x if np.isfinite(x) else None
        counts = [64 * (x != x), 64 * (x == np.inf), 64 * (x == -np.inf), 64 * (x == 0)]
        assert [result[name] for name in ("min", "max", *scan.COUNTS)] == [finite, finite, *counts]


@pytest.mark.parametrize("dtype", VECTOR_DTYPES)
def test_histogram_holds_each_binade_at_any_depth_below_the_largest(summarize, rng, dtype):
    """The kernel counts a window of 32 binades. How it counts the rest depends on their number."""
    limits = ml_dtypes.finfo(dtype_of(dtype))
    lowest, highest = limits.minexp - limits.nmant, limits.maxexp - 1
    for top in (highest, 0, limits.minexp + 31, limits.minexp + 32, limits.minexp):
        for depth in (1, 31, 32, 33, 63, 64, 65, 130, 3000):
            for share, signs in [(0.002, [1, -1]), (0.7, [1, -1, 0]), (0.5, [-1, -0.0])]:
                exponents = top - np.where(
                    rng.random(2077) < share, rng.integers(depth, depth + 2), 0
                )
                values = np.ldexp(rng.choice(signs, 2077), np.clip(exponents, lowest, highest))
                values = values.astype(dtype_of(dtype))
                assert_within_bound(summarize(values), values, f"{top=} {depth=} {share=}")


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
def test_integers_at_their_limits(summarize, dtype):
    limits = np.iinfo(dtype)
    for pair in [(limits.min, limits.max), (limits.max - 1, limits.max), (limits.min, 0)]:
        values = np.resize(np.array(pair, dtype), 2001)
        assert_within_bound(summarize(values), values)


def test_any_nonzero_byte_is_true(summarize):
    values = np.arange(256, dtype="u1")
    assert_within_bound(summarize(values.view(bool)), values != 0)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("complex64", scale) for scale in (1, 1e30, 1e-30)]
    + [("complex128", scale) for scale in (1, 1e160, 1e-160, 1e300, 1e-300)],
)
def test_complex_statistics_are_of_the_magnitude(summarize, rng, dtype, scale):
    values = (scale * rng.standard_normal(2 * 3000)).view(complex).astype(dtype)
    values[:4] = [complex(np.nan, 1), complex(1, -np.inf), complex(np.inf, np.nan), -0j]
    actual, expected = summarize(values), reference(values)
    for name in EXTREMES:  # a magnitude is itself rounded, and libraries differ in its last bit
        assert abs(actual[name] - expected[name]) <= 2 * np.spacing(expected[name])
    assert_within_bound(actual | {name: expected[name] for name in EXTREMES}, values)


def rounding_against_the_mean(rng, round_length, blocks):
    """One large element, then tiny ones chosen so that a float32 sum around the running mean
    rounds upwards at every addition. Such errors add up as the logarithm of the size."""
    values = np.zeros((blocks, BLOCK // (8 * round_length), 8, round_length), np.float32)
    values.flat[0] = total = 1e4
    for block in range(1, blocks):
        shift, part = np.float32(total / (block * BLOCK)), np.float32(0)
        for index in range(8):
            tiny = (64 * np.spacing(shift) * rng.random(256)).astype(np.float32)
            sums = part + np.float32(4) * (tiny - shift)
            best = np.argmax(sums - 4 * tiny.astype(float))
            values[block, :, index], part = tiny[best], sums[best]
        total += BLOCK * (float(shift) + float(part) / 32)
    return values.ravel()


@pytest.mark.slow
@pytest.mark.parametrize("round_length", [16, 32, 64])
def test_mean_survives_rounding_that_always_goes_one_way(summarize, rng, round_length):
    values = rounding_against_the_mean(rng, round_length, blocks=1000)
    assert_within_bound(summarize(values), values)
