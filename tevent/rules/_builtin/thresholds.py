"""The rules that hold one statistic of each tensor against a threshold."""

from __future__ import annotations

import math

import numpy as np

from tevent.config._validators import Magnitude, Names, OptionalMagnitude, Patterns, Percent
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import BuiltIn, Finding, Selective, crossing
from tevent.rules._builtin.selection import GRADIENTS, WEIGHT_GRADIENTS
from tevent.trials._rows import Rows


class VanishingGradient(BuiltIn):
    """Fires when a finite gradient's mean magnitude is under `threshold`.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        threshold: The least healthy mean magnitude.
        collection_names: Collections to judge, in place of the gradients.
        tensor_regex: Patterns of names to judge, besides those collections.
        relative_threshold: If given, a gradient must also be under this share of the step's
            largest, and be neither zero nor a bias's. That spares a converged model, and the layers
            behind one that begins at zero.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(VanishingGradient(trial, threshold=1e-9), end_step=1000)
    """

    _ROLE = GRADIENTS
    _NEEDS = ("abs_mean",)

    threshold: Magnitude = 1e-7
    collection_names: Names = None
    tensor_regex: Patterns = None
    relative_threshold: OptionalMagnitude = None

    def _prepare(self) -> None:
        if self.relative_threshold is not None and not (self.collection_names or self.tensor_regex):
            self._chosen = self._selection(WEIGHT_GRADIENTS)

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
        words = "has a mean magnitude of {:.3g}, under {:g}"
        self._fire_where(rows, fires, crossing(sizes, self.threshold, words))

    def _shortfall(self) -> str:
        return "no gradient was finite"


class AllZero(Selective):
    """Fires when `threshold` percent of a tensor's elements, or more, are zero.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge. This or `tensor_regex` is required.
        tensor_regex: Patterns of names to judge, besides those collections.
        threshold: The percentage of zeros at which it fires.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(AllZero(trial, collection_names="gradients"), end_step=1000)
    """

    _JUDGES_NONFINITE = True

    threshold: Percent = 100

    def _prepare(self) -> None:
        self._require_selection()

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).whole()
        shares = 100 * rows["zero_count"] / rows["numel"]
        finding = crossing(shares, self.threshold, "is {:.4g}% zeros, which reaches {:g}%")
        self._fire_where(rows, shares >= self.threshold, finding)


class TensorVariance(Selective):
    """Fires when the variance of a tensor's finite elements leaves a band, or none is finite.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge. This or `tensor_regex` is required.
        tensor_regex: Patterns of names to judge, besides those collections.
        max_threshold: The greatest healthy variance. This or `min_threshold` is required.
        min_threshold: The least healthy variance.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(TensorVariance(trial, "weights", max_threshold=10), end_step=1000)
    """

    _NEEDS = ("std",)
    _JUDGES_NONFINITE = True

    max_threshold: OptionalMagnitude = None
    min_threshold: OptionalMagnitude = None

    def _prepare(self) -> None:
        self._require_selection()
        if self.max_threshold is None and self.min_threshold is None:
            raise SMDebugValueError("TensorVariance needs max_threshold or min_threshold")
        self._low = self.min_threshold or 0.0
        self._high = math.inf if self.max_threshold is None else self.max_threshold
        if self._low > self._high:
            raise SMDebugValueError("TensorVariance's min_threshold is above its max_threshold")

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
