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
from tevent.trials._tensor import rows_behind

_BIAS = 1075  # a stored key is the sign times the sum of this and the power of two
_FORMATS = (
    *("float32", "float16", "bfloat16"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"),
)


class Estimate(NamedTuple):
    """An answer from a histogram, with its bounds. `float()` gives its `value`.

    Attributes:
        value: The answer, if each bin is evenly filled.
        low: The true answer is not below this.
        high: The true answer is not above this.
    """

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
    """A tensor's finite values, counted by sign and power of two. `histogram` gives it.

    Shares are of the finite values, zeros included.

    Attributes:
        bins: `(low, high, size)` of each bin, in order.

    Example:
        The examples of the methods use these values.

        >>> config = tevent.ReductionConfig(histogram=True)
        >>> with tevent.Hook("runs/spread", reduction_config=config) as hook:
        ...     hook.save_tensor("x", np.array([1e-9, 0.5, 3.0, 1e6]))
        >>> spread = histogram(tevent.create_trial("runs/spread").tensor("x"), 0)
    """

    bins: tuple[Bin, ...]

    @property
    def size(self) -> int:
        """How many finite values there are."""
        return sum(bin.size for bin in self.bins)

    def quantile(self, q: float) -> Estimate:
        """A quantile of the finite values. The bounds hold for `numpy.quantile`.

        Args:
            q: From 0 to 1. Both ends are exact.

        Example:
            >>> spread.quantile(1).value
            1000000.0
        """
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
        """The share that is not zero, but rounds to zero in a narrower format.

        Args:
            dtype: `float16`, `bfloat16`, `float32` or a float8 format, as a name or a dtype.
            scale: What the values are multiplied by first, such as a loss scale.

        Example:
            >>> spread.underflow("float16").value, spread.underflow("float16", scale=1024).value
            (0.25, 0.0)
        """
        limit = float(_limits(dtype).smallest_subnormal) / 2
        return self._share(0.0, limit, scale)  # a tie rounds to zero, which is even

    def overflow(self, dtype: object = "float16", scale: float = 1.0) -> Estimate:
        """The share that rounds beyond the largest number of a narrower format.

        Args:
            dtype: `float16`, `bfloat16`, `float32` or a float8 format, as a name or a dtype.
            scale: What the values are multiplied by first, such as a loss scale.

        Example:
            >>> spread.overflow("float16").value
            0.25
        """
        info = _limits(dtype)
        largest = float(info.max)
        spacing = 2.0 ** (math.frexp(largest)[1] - 1 - info.nmant)
        tie_rounds_up = largest / spacing % 2
        tie = largest + spacing / 2
        return self._share(math.nextafter(tie, 0) if tie_rounds_up else tie, math.inf, scale)

    def _share(self, least: float, most: float, scale: float) -> Estimate:
        """The share whose scaled magnitude is above `least`, and not above `most`."""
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
    """The histogram that `ReductionConfig(histogram=True)` recorded of a tensor at one step.

    Args:
        tensor: What `trial.tensor(name)` gave.
        step: The step.
        mode: The mode that counts it.
        worker: The worker whose tensor, or shard, is wanted. None takes all shards together.

    Raises:
        SMDebugValueError: If no histogram was recorded, or the tensor has no finite value.
        ShardsMissing: If only some of its shards were saved.

    Example:
        >>> histogram(tevent.create_trial("runs/spread").tensor("x"), 0).size  # see `Histogram`
        4
    """
    if not isinstance(tensor, Tensor):
        raise SMDebugTypeError(f"expected a Tensor, such as trial.tensor(name), not {tensor!r}")
    rows = rows_behind(tensor, step, mode, worker, ["histogram", "min", "max", "abs_min"])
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
