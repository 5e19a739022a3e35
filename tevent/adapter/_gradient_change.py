"""Tells averaging and unscaling from clipping, where a script's arithmetic cannot be watched."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
_SMALLEST_LOSS_SCALE = 16
# Few factors of clipping lie so close to a whole number below this limit.
_LARGEST_COUNT, _PRECISION_OF_A_COUNT = 20_000, 5e-7


class GradientChange:
    """Compares what backward passes computed with what an optimizer was handed.

    Clipping moves no element away from zero. Averaging and unscaling divide all by one whole
    number, which clipping hits only by chance.

    Args:
        computed: The same elements of each gradient, as `sample` picks them.
        handed: Those elements afterwards.
        is_coarse: Whether any of them went through a 16-bit type.

    Attributes:
        is_shrunk: Whether scaling and clipping can explain the change. A sum over ranks is not.
        is_uniform: Whether all elements changed by one factor.
        ratio: That factor, or else the factor of the elements that were clipped least.

    Example:
        >>> import numpy as np
        >>> GradientChange([np.array([3.0, 6.0])], [np.array([1.0, 2.0])]).divisor(passes=3)
        3
    """

    def __init__(
        self, computed: Sequence[Array], handed: Sequence[Array], is_coarse: bool = False
    ) -> None:
        self._tolerance = tolerance = 1e-2 if is_coarse else 1e-5
        before, after = np.concatenate(computed), np.concatenate(handed)
        # The rounding of a sum is relative to the tensor's large elements.
        peaks = [np.full(len(a), abs(a[np.isfinite(a)]).max(initial=0)) for a in computed]
        finite = np.isfinite(before) & np.isfinite(after)
        keeps_faults = np.array_equal(np.isfinite(before), np.isfinite(after))
        before, after, peak = before[finite], after[finite], np.concatenate(peaks)[finite]
        self._handed = after
        with np.errstate(all="ignore"):
            self.ratio = float(after @ before / (before @ before)) if before.any() else 1.0
            noise = tolerance * peak
            self.is_uniform = bool(
                keeps_faults and (abs(after - self.ratio * before) <= noise * self.ratio).all()
            )
            self.is_shrunk = bool(
                (after >= np.minimum(before, 0) - noise).all()
                and (after <= np.maximum(before, 0) + noise).all()
            )
            if not self.is_uniform:
                unclipped = (abs(after) < abs(after).max(initial=0)) & (abs(before) > peak / 1000)
                self.ratio = float((after / before)[unclipped].max(initial=0))

    @staticmethod
    def stride(size: int) -> int:
        """The distance between the elements of a sample. It is odd, so that they span the columns.

        Args:
            size: The gradient's number of elements.
        """
        return size // 256 | 1

    @classmethod
    def sample(cls, array: Array, *places: int) -> Array:
        """A copy of a few hundred evenly spaced elements.

        Args:
            array: A gradient.
            *places: Further elements, by their place in the flattened array.
        """
        flat, stride = array.reshape(-1), cls.stride(array.size)
        further = flat[[place for place in places if place % stride]]
        return np.concatenate([flat[::stride], further]).astype(float)

    def divisor(self, passes: int, scale: float = 1) -> float | None:
        """What to divide the computed gradients by, to get those applied as before any clipping.

        Args:
            passes: How many passes they are the sum of. The script may have taken the mean.
            scale: Their loss scale, if one is known.

        Returns:
            None if no mean, such as over a batch, and no loss scale explains `ratio`.
        """
        if not (self.is_shrunk and self.ratio > 0):
            return None
        for count in 1, passes:
            if any(self._is_close(1 / self.ratio, count * unit) for unit in (1, scale)):
                return count * scale
        for count in (1, passes) if scale == 1 else ():
            if found := self._loss_scale(1 / self.ratio / count):
                return count * found
        count = round(min(1 / self.ratio / scale, _LARGEST_COUNT))
        is_whole = math.isclose(1 / self.ratio, count * scale, rel_tol=_PRECISION_OF_A_COUNT)
        is_at_limit = self._one_digit(np.linalg.norm(self._handed))
        return count * scale if is_whole and not is_at_limit else None

    def _loss_scale(self, number: float) -> float | None:
        """A script's own scale is a power of two, or has one digit, as limits of clipping do."""
        if not _SMALLEST_LOSS_SCALE - 1 < number < 2.0**64:
            return None
        if self._is_close(number, power := 2.0 ** round(math.log2(number))):
            return power
        sizes = np.linalg.norm(self._handed), abs(self._handed).max()
        return None if any(map(self._one_digit, sizes)) else self._one_digit(number)

    def _one_digit(self, number: Any) -> float | None:
        rounded = float(f"{number:.0e}")
        return rounded if self._is_close(number, rounded) else None

    def _is_close(self, first: float, second: float) -> bool:
        return math.isclose(first, second, rel_tol=self._tolerance)
