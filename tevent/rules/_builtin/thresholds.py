"""The rules that hold one statistic of each tensor against a threshold."""

from __future__ import annotations

import math
from collections.abc import Hashable

import numpy as np

from tevent.config._validators import (
    Magnitude,
    Names,
    OptionalCount,
    OptionalMagnitude,
    Patterns,
    Percent,
)
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import KEEP_VALUES, BuiltIn, Finding, Selective, crossing
from tevent.rules._builtin.selection import (
    GRADIENTS,
    UPDATES,
    WEIGHT_GRADIENTS,
    WEIGHTS,
    skipped_steps,
)
from tevent.trials._descriptions import some
from tevent.trials._rows import Column, Rows
from tevent.trials.trial import run_of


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
        rows = self._whole(rows)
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
        rows = self._whole(rows)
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
        rows = self._whole(rows)
        variances = rows["std"] ** 2

        def finding(at: int) -> Finding:
            variance = variances[at]
            if math.isnan(variance):
                return variance, None, "has no finite element, and so no variance"
            side, bound = ("under", self._low) if variance < self._low else ("over", self._high)
            return variance, bound, f"has a variance of {variance:.3g}, {side} {bound:g}"

        self._fire_where(rows, ~((self._low <= variances) & (variances <= self._high)), finding)


class WeightUpdateRatio(BuiltIn):
    """Fires when the L2 norm of a weight's change, over that of the weight, leaves a band.

    The change comes from the collection `updates`, or else from the weights' kept values.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        num_steps: The fewest steps over which to measure a change. More than 1 needs the values.
        large_threshold: The greatest healthy ratio.
        small_threshold: The least healthy ratio.
        epsilon: Added to the weight's norm before dividing.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(WeightUpdateRatio(trial, large_threshold=0.1), end_step=1000)
    """

    _ROLE = WEIGHTS

    num_steps: OptionalCount = None
    large_threshold: Magnitude = 10.0
    small_threshold: Magnitude = 1e-8
    epsilon: Magnitude = 1e-9

    def _prepare(self) -> None:
        if self.small_threshold > self.large_threshold:
            raise SMDebugValueError("WeightUpdateRatio's small_threshold is above large_threshold")
        self._updates = self._selection(UPDATES)
        self._updated: set[str] = set()
        """The weights that have a row in `updates` at some step."""

    def _begin(self) -> None:
        self._earlier: dict[Hashable, tuple[int, Column]] = {}

    def _judge(self, rows: Rows) -> None:
        rows = rows.training()
        weights = self._chosen(rows).latest()
        # A step that a scaler skipped changes nothing, and is no start for a comparison either.
        weights = weights.take(~np.isin(weights["step"], skipped_steps(rows)))
        weights = weights.take(weights.nonfinite() == 0)
        changes = self._recorded_changes(weights, rows)
        norms = weights["l2"].copy()
        without = np.isnan(changes) & (weights["digest"] == 0)
        for code in np.unique(weights["name"][without]):
            self._valueless[rows.source.names[code]] = None
        series = weights.series()
        for at in np.flatnonzero(np.isnan(changes) & ~without).tolist():
            changes[at], norms[at] = self._measured_change(weights, at, series[at])

        known = (changes >= 0) & (norms > 0)  # a weight that begins at zero has no ratio
        weights, ratios = weights.take(known), (changes / (norms + self.epsilon))[known]

        def finding(at: int) -> Finding:
            side, bound = "under", self.small_threshold
            if ratios[at] > self.large_threshold:
                side, bound = "over", self.large_threshold
            if not ratios[at]:
                return 0, bound, "did not change: it is frozen, or no update reaches it"
            return ratios[at], bound, f"changed by {ratios[at]:.3g} of its norm, {side} {bound:g}"

        fires = (ratios > self.large_threshold) | (ratios < self.small_threshold)
        self._fire_where(weights, fires, finding)

    def _recorded_changes(self, weights: Rows, rows: Rows) -> Column:
        """The norm of each weight's row in `updates`, or NaN."""
        updates = self._updates(rows)
        if (self.num_steps or 1) > 1 or not len(updates):
            return np.full(len(weights), np.nan)
        names = rows.source.names
        self._updated.update(names[code].partition("/")[2] for code in np.unique(updates["name"]))
        updates = updates.replacing({"l2": np.where(updates.nonfinite(), np.inf, updates["l2"])})
        norms = {
            (step, worker, names[name].partition("/")[2]): norm
            for step, worker, name, norm in updates.tuples("step", "worker", "name", "l2")
        }
        keys = weights.tuples("step", "worker", "name")
        return np.array([norms.get((s, w, names[n]), np.nan) for s, w, n in keys], np.float64)

    def _measured_change(self, weights: Rows, at: int, series: Hashable) -> tuple[float, float]:
        """From kept values: the norms of a weight's change and of its earlier value, or NaN."""
        step = int(weights["mode_step"][at])
        then, earlier = self._earlier.get(series, (-math.inf, None))
        if step - then >= (self.num_steps or 1) and (value := self._value(weights, at)) is not None:
            self._earlier[series] = step, value
            if earlier is not None and earlier.shape == value.shape:
                before = earlier.astype(np.float64)
                change = float(np.linalg.norm(value - before))
                # Nobody chose a budget's stride, so a change over it is no update to judge.
                is_asked = self.num_steps not in (None, 1) or step - then == 1
                if is_asked or not change or not run_of(self.base_trial).strides():
                    return change, float(np.linalg.norm(before))
        return math.nan, math.nan

    def _without_values(self) -> str | None:
        # Once the optimizer's steps have been seen, a weight without an update got none.
        return None if self._updated else super()._without_values()

    def _remedy(self) -> str:
        if (self.num_steps or 1) > 1:
            return KEEP_VALUES
        if run_of(self.base_trial).includes("updates"):
            return f"register the optimizer, so that its updates are seen, or {KEEP_VALUES}"
        return f'save "updates" too, or {KEEP_VALUES}'

    def _shortfall(self) -> str:
        if self._updated:
            return "no finite weight but zeros was saved at a step that has its update"
        return super()._shortfall()

    def _caveat(self) -> str | None:
        frozen = [name for name in self._valueless if name not in self._updated]
        if not (frozen and self._updated):
            return None
        return f"passed over as frozen, or in no known optimizer: {some(frozen, 3)}"
