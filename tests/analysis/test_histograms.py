"""The bounds are checked against NumPy and against real casts."""

import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.analysis.runs import write_workers
from tests.runs import stored
from tevent.analysis import histogram

FORMATS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


def histogram_of(out_dir, values):
    return histogram(
        stored(out_dir, values, reduction_config=tevent.ReductionConfig(histogram=True)), 0
    )


def lost(values, dtype, scale=1.0):
    with np.errstate(over="ignore"):
        cast = (values * np.float32(scale)).astype(getattr(ml_dtypes, dtype, dtype)).astype(float)
    return np.mean((cast == 0) & (values != 0)), np.mean(~np.isfinite(cast))


@pytest.fixture
def values(rng):
    signs = rng.choice([-1, 0, 1], 20_000, p=[0.4, 0.1, 0.5])
    return (signs * 2 ** rng.normal(-5, 12, 20_000)).astype(np.float32)


def test_quantiles_lie_within_their_bounds_and_those_within_two_bins(out_dir, values):
    found = histogram_of(out_dir, np.append(values, np.float32([np.nan, np.inf])))
    for q in (0, 0.01, 0.25, 0.45, 0.75, 0.99, 1):
        estimate, truth = found.quantile(q), np.quantile(values.astype(float), q)
        assert estimate.low <= truth <= estimate.high
        assert estimate.low <= estimate.value <= estimate.high
        assert estimate.high - estimate.low <= 3 * abs(truth)
    assert (found.quantile(0).value, found.quantile(1).value) == (values.min(), values.max())


@pytest.mark.parametrize("scale", [1, 1024, 0.3])
def test_shares_bound_a_real_cast(out_dir, values, scale):
    found = histogram_of(out_dir, values)
    for dtype in FORMATS:
        estimates = found.underflow(dtype, scale), found.overflow(dtype, scale)
        for estimate, truth in zip(estimates, lost(values, dtype, scale), strict=True):
            assert estimate.low <= truth <= estimate.high < estimate.low + 0.05
            assert estimate.value == pytest.approx(truth, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tie"),
    [
        *[("float16", 2.0**-25), ("float16", 65520), ("float8_e4m3fn", 2.0**-10)],
        *[("float8_e4m3fn", 464), ("float8_e5m2", 61440), ("float8_e4m3fnuz", 248)],
    ],
)
def test_the_limits_are_those_of_rounding_to_nearest_even(tmp_path, dtype, tie):
    tie, shares = np.float32(tie), set()
    for at, value in enumerate([np.nextafter(tie, -tie), tie, np.nextafter(tie, tie + tie)]):
        values = np.array([-value, value])
        found, truth = histogram_of(tmp_path / str(at), values), lost(values, dtype)
        assert (found.underflow(dtype), found.overflow(dtype)) == ((truth[0],) * 3, (truth[1],) * 3)
        shares.add(truth)
    assert len(shares) == 2


def test_the_ends_of_float64(out_dir):
    found = histogram_of(out_dir, np.array([5e-324, 0, 1.7e308, -1.7e308]))
    assert (found.underflow(np.float32, 1e-9).low, found.overflow(np.float32, 1e9).low) == (
        0.25,
        0.5,
    )


def test_shards_are_taken_together_and_replicas_are_not(out_dir, monkeypatch):
    def part(values, offset):
        return [[("w", "parameter", values, ((3,), (offset,)))]]

    parts = part([1, 1], 0), part([1e6], 2), part([], 3), part([1, 1], 0)
    tensor = write_workers(out_dir, monkeypatch, *parts).tensor("w")
    assert histogram(tensor, 0).overflow("float16").low == 1 / 3
    assert histogram(tensor, 0, worker="worker_1").size == 1


def test_a_missing_shard_is_not_passed_over(out_dir, monkeypatch):
    half = [[("w", "parameter", [1], ((2,), (0,)))]]
    tensor = write_workers(out_dir, monkeypatch, half, world_size=2, include_workers="one")
    with pytest.raises(tevent.exceptions.ShardsMissing):
        histogram(tensor.tensor("w"), 0)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="histogram=True"):
        histogram(stored(tmp_path / "a", np.ones(2)), 0)
    with pytest.raises(ValueError, match="no finite value"):
        histogram_of(tmp_path / "b", np.array([np.nan]))
    found = histogram_of(tmp_path / "c", np.ones(2))
    with pytest.raises(ValueError, match="float8_e4m3fn, float8_e5m2"):
        found.underflow("float8")
    with pytest.raises(ValueError, match="scale"):
        found.overflow("float16", 0)
    with pytest.raises(ValueError, match="between 0 and 1"):
        found.quantile(50)
