"""What a tensor's counts by sign and power of two say of its values."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from tevent.config._modes import ModeKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.trials import Tensor

_BIAS = 1075
_FORMATS = (
    *("float32", "float16", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)


class Estimate(NamedTuple):
    """The true answer lies between `low` and `high`, both included."""

    value: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.value


class Bin(NamedTuple):
    """`size` values lie between `low` and `high`, both included. No bin spans zero."""

    low: float
    high: float
    size: int


@dataclass(frozen=True)
class Histogram:
    """Of a tensor's finite values, in order. Shares are of those, zeros included."""

    bins: tuple[Bin, ...]

    @property
    def size(self) -> int:
        return sum(bin.size for bin in self.bins)

    def quantile(self, q: float) -> Estimate:
        """The bounds hold for `numpy.quantile` of the finite values."""
        if not isinstance(q, Real) or not 0 <= q <= 1:
            raise SMDebugValueError(f"a quantile lies between 0 and 1, and {q!r} does not")
        place = q * (self.size - 1)
        below, above = self._ranked(math.floor(place)), self._ranked(math.ceil(place))
        between = below.value * (1 - place % 1) + above.value * (place % 1)
        return Estimate(min(max(between, below.low), above.high), below.low, above.high)

    def _ranked(self, rank: int) -> Estimate:
        """The value that has `rank` others below it."""
        if rank in (0, self.size - 1):
            known = self.bins[-1].high if rank else self.bins[0].low
            return Estimate(known, known, known)
        for low, high, size in self.bins:
            if rank < size:
                return Estimate(low + (high - low) * ((rank + 0.5) / size), low, high)
            rank -= size
        raise AssertionError(rank)

    def underflow(self, dtype: object = "float16", scale: float = 1.0) -> Estimate:
        """The share that is not zero, but rounds to zero in `dtype` once multiplied by `scale`."""
        limit = float(_limits(dtype).smallest_subnormal) / 2
        return self._share(0.0, limit, scale)  # a tie rounds to zero, which is even

    def overflow(self, dtype: object = "float16", scale: float = 1.0) -> Estimate:
        """The share that rounds beyond the largest number of `dtype` once multiplied by `scale`."""
        info = _limits(dtype)
        largest = float(info.max)
        spacing = 2.0 ** (math.frexp(largest)[1] - 1 - info.nmant)
        tie_rounds_up = largest / spacing % 2
        tie = largest + spacing / 2
        return self._share(math.nextafter(tie, 0) if tie_rounds_up else tie, math.inf, scale)

    def _share(self, least: float, most: float, scale: float) -> Estimate:
        """Of the values whose scaled magnitude is above `least`, and not above `most`."""
        if not isinstance(scale, Real) or not 0 < scale < math.inf:
            raise SMDebugValueError(f"a scale is a positive, finite number, and {scale!r} is not")
        likely = surely = possibly = 0.0
        for low, high, size in self.bins:
            small, large = sorted(max(abs(edge) * scale, math.ulp(0)) for edge in (low, high))
            if low == 0 or large <= least or small > most:
                continue
            possibly += size
            if least < small and large <= most:
                surely, likely = surely + size, likely + size
            else:
                likely += size * (min(large, most) - max(small, least)) / (large - small)
        return Estimate(likely / self.size, surely / self.size, possibly / self.size)


def _limits(dtype: object) -> Any:
    import ml_dtypes  # slow to import

    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _FORMATS:
        hint = f"; choose from {', '.join(_FORMATS)}"
        raise SMDebugValueError(f"{name!r} is not a known floating-point format{hint}")
    return ml_dtypes.finfo(name)  # type: ignore[no-untyped-call]


def histogram(
    tensor: Tensor, step: int, mode: ModeKeys = ModeKeys.GLOBAL, worker: str | None = None
) -> Histogram:
    """Of one step. Without `worker`, the shards of a distributed tensor are taken together."""
    if not isinstance(tensor, Tensor):
        raise SMDebugTypeError(f"expected a Tensor, such as trial.tensor(name), not {tensor!r}")
    columns = ["histogram", "numel", "min", "max", "abs_min", "shard"]
    positions, at = tensor._find(step, mode, worker)
    rows = [tensor._read(positions, at, columns)]
    if worker is None and rows[0]["shard"]:
        rows = tensor._parts(positions, at, step, mode, columns)
    if any(row["histogram"] is None for row in rows):
        raise SMDebugValueError(
            f"{tensor.name!r} has no histogram at step {step}; "
            "ReductionConfig(histogram=True) records one"
        )
    rows = [row for row in rows if row["min"] is not None]
    if not rows:
        raise SMDebugValueError(f"{tensor.name!r} has no finite value at step {step}")

    sizes: Counter[int] = Counter()
    for row in rows:
        sizes.update(dict(row["histogram"]))
    lowest, highest = min(row["min"] for row in rows), max(row["max"] for row in rows)
    nearest_zero = min(row["abs_min"] for row in rows)
    bins = []
    for key, size in sorted(sizes.items()):
        power = math.ldexp(1, abs(key) - _BIAS) if key else 0.0
        small, large = max(power, nearest_zero), math.nextafter(2 * power, 0)
        low, high = (small, large) if key >= 0 else (-large, -small)
        bins.append(Bin(max(low, lowest), min(high, highest), size))
    return Histogram(tuple(bins))
