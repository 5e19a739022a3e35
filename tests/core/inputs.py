"""Distributions that are hard on a one-pass reduction. Each takes a generator and a size."""

import numpy as np

from tests.core.reference import dtype_of


def normal(scale=1.0, mean=0.0):
    return lambda rng, n: mean + scale * rng.standard_normal(n)


def sprinkled(base, specials, share):
    def make(rng, n):
        x = base(rng, n)
        places = rng.integers(n, size=max(1, int(share * n)))
        x[places] = rng.choice(specials, places.size)
        return x

    return make


def outlier(place, size):
    def make(rng, n):
        x = rng.standard_normal(n)
        x[place] = size * rng.uniform(1, 2)
        return x

    return make


def nearly_constant(step):
    return lambda rng, n: rng.uniform(1, 1000) * (1 + step * (np.arange(n) == rng.integers(n)))


def plateaus(low, high):
    """Runs of unrelated magnitude, so that neighbouring blocks share neither mean nor scale."""

    def make(rng, n):
        levels = rng.choice([-1, 0, 1, 1], 5) * 10 ** rng.uniform(low, high, 5)
        noise = 10 ** rng.uniform(-8, -1) * rng.standard_normal(n)
        return levels[np.sort(rng.integers(5, size=n))] * (1 + noise)

    return make


NONFINITE = [np.nan, np.inf, -np.inf]

DISTRIBUTIONS = {
    "normal": normal(),
    "1e30": normal(1e30),
    "1e-30": normal(1e-30),
    "squares_near_overflow": normal(3e18),
    "squares_near_underflow": lambda rng, n: normal(10 ** rng.uniform(-24, -14))(rng, n),
    "mean_1e6": normal(mean=1e6),
    "mean_100": normal(mean=100),
    "mean_near_deviation": lambda rng, n: normal(mean=rng.uniform(0.3, 1.5))(rng, n),
    "zeros": lambda rng, n: rng.choice([0.0, -0.0], n),
    "constant": lambda rng, n: np.full(n, rng.uniform(-100, 100)),
    "constant_1e30": lambda rng, n: np.full(n, 1e30),
    "nearly_constant_half": nearly_constant(2**-7),
    "nearly_constant_single": nearly_constant(2**-23),
    "nearly_constant_double": nearly_constant(2**-52),
    "two_values": lambda rng, n: np.resize(rng.uniform(0, 9, 2), n),
    "outlier_first": outlier(0, 3e4),
    "outlier_last": outlier(-1, 3e4),
    "huge_outlier_first": outlier(0, 1e18),
    "huge_outlier_last": outlier(-1, -1e30),
    "ramp": lambda rng, n: np.linspace(*rng.uniform(-1000, 1000, 2), n),
    "sorted": lambda rng, n: np.sort(rng.lognormal(0, 3, n))[::-1],
    "relu": lambda rng, n: np.maximum(rng.standard_normal(n), 0),
    "gradients": lambda rng, n: rng.standard_normal(n) * rng.lognormal(-9, rng.uniform(1, 9), n),
    "late_zero": lambda rng, n: rng.standard_normal(n) * (np.arange(n) != rng.integers(n)),
    "masked": sprinkled(normal(), [-np.inf], 0.7),
    "masked_by_lowest": sprinkled(normal(), [-3.38e38], 0.7),
    "high_start": lambda rng, n: np.where(np.arange(n) < 128, 50, 1e-3 * rng.random(n)),
    "sparse": sprinkled(normal(0), [0.1, -7.3], 0.001),
    "plateaus": plateaus(-4, 4),
    "plateaus_single": plateaus(-44, 38),
    "plateaus_double": plateaus(-322, 307),
    "one_nonfinite": sprinkled(normal(mean=100), NONFINITE, 0),
    "many_nonfinite": sprinkled(normal(), NONFINITE, 0.5),
    "all_nonfinite": lambda rng, n: rng.choice(NONFINITE, n),
    "nonfinite_among_1e300": sprinkled(normal(1e300), [*NONFINITE, 0, 1e-300], 0.1),
    "subnormal_half": normal(1e-6),
    "subnormal_single": normal(1e-39),
    "subnormal_double": normal(1e-320),
    "1e-308": normal(1e-308),
    "1e308": lambda rng, n: rng.uniform(-1, 1, n) * np.finfo(float).max,
    "all_near_1e308": lambda rng, n: rng.uniform(0.999, 1, n) * np.finfo(float).max,
}


@np.errstate(all="ignore")
def draw(rng, distribution, dtype_name, size):
    x, dtype = DISTRIBUTIONS[distribution](rng, size), dtype_of(dtype_name)
    if dtype.kind == "c":  # along an axis, where the magnitude is exact
        values, imaginary = np.zeros(size, dtype), rng.random(size) < 0.5
        values.real, values.imag = np.where(imaginary, 0, x), np.where(imaginary, x, 0)
        return values
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        x = np.clip(np.nan_to_num(x), limits.min, np.nextafter(float(limits.max), 0))
    return np.ascontiguousarray(x.astype(dtype))
