"""The rules that hold one statistic of each tensor against a threshold."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tevent.config._validators import Magnitude, Names, OptionalMagnitude, Patterns, Percent
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import BuiltIn, Finding, Selective
from tevent.rules._builtin.selection import GRADIENTS, WEIGHT_GRADIENTS
from tevent.trials._rows import Rows


@dataclass(eq=False, repr=False)
class VanishingGradient(BuiltIn):
    """Fires when a gradient's mean magnitude is under `threshold`.

    With `relative_threshold`, it must also be a weight's, not zero, and under that share of the
    step's largest. That spares a converged model, and layers behind one that begins at zero.
    """

    _NEEDS = ("abs_mean",)

    threshold: Magnitude = 1e-7
    collection_names: Names = None
    tensor_regex: Patterns = None
    relative_threshold: OptionalMagnitude = None

    def _begin(self) -> None:
        role = GRADIENTS if self.relative_threshold is None else WEIGHT_GRADIENTS
        self._chosen = self._selection(role, self.collection_names, self.tensor_regex)

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).whole()
        rows = rows.take(rows.nonfinite() == 0)
        sizes = rows["abs_mean"]
        fires = sizes < self.threshold
        if self.relative_threshold is not None and fires.any():
            for span in rows.by_step():
                own = sizes[span.start : span.stop]
                limit = self.relative_threshold * np.fmax.reduce(own)
                fires[span.start : span.stop] &= (own > 0) & (own < limit)

        def finding(at: int) -> Finding:
            words = f"has a mean magnitude of {sizes[at]:.3g}, under {self.threshold:g}"
            return sizes[at], self.threshold, words

        self._fire_where(rows, fires, finding)

    def _shortfall(self) -> str:
        return "no gradient was finite"


@dataclass(eq=False, repr=False)
class AllZero(Selective):
    """Fires when `threshold` percent of a tensor's elements, or more, are zero."""

    _JUDGES_NONFINITE = True

    threshold: Percent = 100

    def _validate(self) -> None:
        self._require_selection()

    def _begin(self) -> None:
        self._chosen = self._select()

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).whole()
        shares = 100 * rows["zero_count"] / rows["numel"]

        def finding(at: int) -> Finding:
            words = f"is {shares[at]:.4g}% zeros, which reaches {self.threshold:g}%"
            return shares[at], self.threshold, words

        self._fire_where(rows, shares >= self.threshold, finding)


@dataclass(eq=False, repr=False)
class TensorVariance(Selective):
    """Fires when the variance of a tensor's finite elements leaves the band."""

    _NEEDS = ("std",)
    _JUDGES_NONFINITE = True

    max_threshold: OptionalMagnitude = None
    min_threshold: OptionalMagnitude = None

    def _validate(self) -> None:
        self._require_selection()
        if self.max_threshold is None and self.min_threshold is None:
            raise SMDebugValueError("TensorVariance needs max_threshold or min_threshold")
        self._low = self.min_threshold or 0.0
        self._high = math.inf if self.max_threshold is None else self.max_threshold
        if self._low > self._high:
            raise SMDebugValueError("TensorVariance's min_threshold is above its max_threshold")

    def _begin(self) -> None:
        self._chosen = self._select()

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).whole()
        variances = rows["std"] ** 2

        def finding(at: int) -> Finding:
            variance = variances[at]
            if math.isnan(variance):
                return variance, None, "has no finite element, and so no variance"
            side, bound = ("under", self._low) if variance < self._low else ("over", self._high)
            return variance, bound, f"has a variance of {variance:.3g}, {side} {bound:g}"

        self._fire_where(rows, ~((self._low <= variances) & (variances <= self._high)), finding)
