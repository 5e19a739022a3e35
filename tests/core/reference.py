"""What the core must answer, in plain float64 NumPy, and the bound that it is held to."""

import math

import ml_dtypes
import numpy as np

BOUND = 1e-6
EXACT = ("numel", "nan_count", "posinf_count", "neginf_count", "zero_count")
EXTREMES = ("min", "max", "abs_min", "abs_max")
MOMENTS = ("mean", "std", "abs_mean", "l2")

VECTOR_DTYPES = ["float16", "bfloat16", "float32", "float64"]
FLOAT8_DTYPES = [
    f"float8_{name}"
    for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
COMPLEX_DTYPES = ["complex64", "complex128"]
DTYPES = [*VECTOR_DTYPES, *FLOAT8_DTYPES, *INTEGER_DTYPES, "bool", *COMPLEX_DTYPES]


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_bits(rng, name, shape):
    """Any bit pattern of the dtype: NaNs with payloads, subnormals, both zeros."""
    dtype = dtype_of(name)
    size = math.prod(np.atleast_1d(shape).tolist()) * dtype.itemsize
    return (
        rng.integers(2 if name == "bool" else 256, size=size, dtype="u1").view(dtype).reshape(shape)
    )


@np.errstate(all="ignore")
def as_float64(values):
    values = np.asarray(values).ravel()
    if values.dtype.kind == "c":
        return np.hypot(values.real.astype(float), values.imag.astype(float))
    return values.astype(float)


@np.errstate(all="ignore")
def reference(values):
    x = as_float64(values)
    counts = (x.size, np.isnan(x).sum(), (x == np.inf).sum(), (x == -np.inf).sum(), (x == 0).sum())
    result = dict(zip(EXACT, map(int, counts), strict=True))
    x = x[np.isfinite(x)]
    if not x.size:
        return result | dict.fromkeys(EXTREMES + MOMENTS)
    result.update(min=x.min(), max=x.max(), abs_min=abs(x).min(), abs_max=abs(x).max())
    # Scaling by a power of two keeps the squares in range. Taking off one element keeps the
    # rounding of the mean out of the deviation of nearly constant data.
    exponent = math.frexp(result["abs_max"])[1]
    x = np.ldexp(x, -exponent)
    moments = np.array([x.mean(), (x - x[0]).std(), abs(x).mean(), np.sqrt((x * x).sum())])
    return result | dict(zip(MOMENTS, np.ldexp(moments, exponent).tolist(), strict=True))


def reference_histogram(values):
    x = as_float64(values)
    x = x[np.isfinite(x)]
    bins = np.bincount(2098 + np.sign(x).astype(int) * (np.frexp(x)[1] + 1074))
    return {int(index) - 2098: int(bins[index]) for index in np.flatnonzero(bins)}


def relative_error(name, actual, expected):
    gap = abs(actual[name] - expected[name])
    # Neighbouring subnormals are as near as two float64 results can be.
    if actual[name] == expected[name] or gap == math.ulp(0.0):
        return 0.0
    scale = expected["abs_mean" if name == "mean" else name]
    return gap / scale if scale else math.inf


def assert_within_bound(actual, values, label=""):
    expected = reference(values)
    where = f"{label} {np.asarray(values).dtype}{np.shape(values)}"
    exact = EXACT + EXTREMES + (MOMENTS if expected["min"] is None else ())
    assert {k: actual[k] for k in exact} == {k: expected[k] for k in exact}, (
        where,
        actual,
        expected,
    )
    if isinstance(actual.get("histogram"), dict):
        assert actual["histogram"] == reference_histogram(values), where
    for name in set(MOMENTS).difference(exact):
        error = relative_error(name, actual, expected)
        assert error <= BOUND, f"{where}: {name} is {actual[name]}, not {expected[name]}"
