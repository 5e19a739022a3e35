"""The rules on a model's layers: their units, and how they were initialized."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np

from tevent.config._validators import Count, Magnitude, Names, Number, Patterns, Percent
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._builtin.selection import LOSSES, WEIGHT_GRADIENTS
from tevent.trials._rows import Column, Mask, Rows

_LEAST_SAMPLES = 16
_NORMAL_RANGE = 3.29  # from the 5th to the 95th percentile, in deviations
_FLAT = 1e-3


def _count_by_unit(marked: Mask) -> tuple[Column, int]:
    """How often each unit is marked, and out of how many samples. A unit is a channel (axis 1) in
    four or more dimensions, and else an index of the last axis."""
    marked = np.atleast_2d(marked)
    unit_axis = 1 if marked.ndim >= 4 else marked.ndim - 1
    counts = marked.sum(tuple(axis for axis in range(marked.ndim) if axis != unit_axis))
    return counts, marked.size // len(counts)


class DeadRelu(BuiltIn):
    """Fires when too many of a layer's units are almost never active.

    A unit is a channel (axis 1) in four or more dimensions, and else an index of the last axis.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        tensor_regex: Patterns of the names of the layers' outputs.
        threshold_inactivity: A unit is dead if it is non-zero in under this percentage of the
            samples.
        threshold_layer: It fires if over this percentage of a layer's units are dead.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(DeadRelu(trial, tensor_regex="relu.*_output"), end_step=1000)
    """

    tensor_regex: Patterns = ".*relu_output"
    threshold_inactivity: Percent = 1.0
    threshold_layer: Percent = 50.0

    def _begin(self) -> None:
        self._gathered: dict[Hashable, tuple[Column, int]] = {}

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).latest()
        rows = rows.take(rows["nan_count"] == 0)  # a NaN is neither active nor dead
        active = 100 - 100 * rows["zero_count"] / rows["numel"]
        # The share of zeros bounds that of dead units from both sides.
        most = 100 * (100 - active) / (100 - self.threshold_inactivity)
        least = np.where(active > 0, 100 - 100 * active / self.threshold_inactivity, 100)
        healthy = most <= self.threshold_layer
        self._judged += int(healthy.sum())
        series = rows.series()
        for at in np.flatnonzero(~healthy).tolist():
            if (value := rows.value(at)) is not None:
                counts, samples = _count_by_unit(value != 0)
                key = series[at], len(counts)
                earlier = self._gathered.pop(key, (0, 0))
                counts, samples = counts + earlier[0], samples + earlier[1]
                # Steps are pooled until there are enough samples. If all are zero, units count too.
                if samples * (1 if counts.any() else len(counts)) < _LEAST_SAMPLES:
                    self._gathered[key] = counts, samples
                    continue
                dead, bound = 100 * np.mean(100 * counts < self.threshold_inactivity * samples), ""
            elif least[at] > self.threshold_layer:
                dead, bound = least[at], "at least "
            else:
                self._valueless[rows.text("name", at)] = None
                continue
            self._judged += 1
            if dead > self.threshold_layer:
                words = f"has {bound}{dead:.3g}% dead units, over {self.threshold_layer:g}%"
                self._fire_at(rows, at, (dead, self.threshold_layer, words))

    def _shortfall(self) -> str:
        advice = self._chosen.more_steps()
        return f"its layers were saved for under {_LEAST_SAMPLES} samples without NaN; {advice}"


class SaturatedActivation(BuiltIn):
    """Fires when too many of a layer's units get inputs at which tanh or sigmoid is flat.

    The limits are sigmoid's if the tensor's name has `sigmoid`, and else tanh's. Units are as in
    `DeadRelu`.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, besides what `tensor_regex` matches.
        tensor_regex: Patterns of the names of the activations' inputs.
        threshold_tanh_min: The lower limit for tanh.
        threshold_tanh_max: The upper limit for tanh.
        threshold_sigmoid_min: The lower limit for sigmoid.
        threshold_sigmoid_max: The upper limit for sigmoid.
        threshold_inactivity: A unit is saturated if over this percentage of its inputs lie beyond
            the limits.
        threshold_layer: It fires if over this percentage of a layer's units are saturated.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(SaturatedActivation(trial, threshold_layer=20), end_step=1000)
    """

    _NEEDS = ("min", "max")

    collection_names: Names = None
    tensor_regex: Patterns = ".*tanh_input|.*sigmoid_input"
    threshold_tanh_min: Number = -9.4999
    threshold_tanh_max: Number = 9.4999
    threshold_sigmoid_min: Number = -23
    threshold_sigmoid_max: Number = 16.99999
    threshold_inactivity: Percent = 1.0
    threshold_layer: Percent = 50.0

    def _prepare(self) -> None:
        self._limits = {
            "tanh": (self.threshold_tanh_min, self.threshold_tanh_max),
            "sigmoid": (self.threshold_sigmoid_min, self.threshold_sigmoid_max),
        }
        for name, (low, high) in self._limits.items():
            if low >= high:
                raise SMDebugValueError(f"threshold_{name}_min must be under threshold_{name}_max")

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).latest()
        rows = rows.take(rows["nan_count"] == 0)
        is_sigmoid = rows.map("name", lambda name: "sigmoid" in name.lower())
        limits = np.where(is_sigmoid[:, None], self._limits["sigmoid"], self._limits["tanh"])
        within = (limits[:, 0] <= rows["min"]) & (rows["max"] <= limits[:, 1])
        within &= rows.nonfinite() == 0  # the extremes are those of the finite elements
        self._judged += int(within.sum())
        for at in np.flatnonzero(~within).tolist():
            low, high = limits[at]
            if (value := rows.value(at)) is not None:
                counts, samples = _count_by_unit((value < low) | (value > high))
                share = 100 * np.mean(100 * counts > self.threshold_inactivity * samples)
            elif rows["min"][at] > high or rows["max"][at] < low:
                share = 100
            else:
                self._valueless[rows.text("name", at)] = None
                continue
            self._judged += 1
            if share > (bound := self.threshold_layer):
                words = f"drives {share:.3g}% of the units outside [{low:g}, {high:g}]"
                self._fire_at(rows, at, (share, bound, f"{words}, over {bound:g}%"))

    def _shortfall(self) -> str:
        return "all of its inputs hold NaN"


class PoorWeightInitialization(BuiltIn):
    """Fires when the variances, gradients or loss of the first training steps show a bad start.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        activation_inputs_regex: Patterns of the names of the activations' inputs.
        threshold: It fires if the variances of two neighbouring inputs differ by more than this
            factor.
        distribution_range: It fires if the median layer's weight gradient spans less than this from
            its 5th to its 95th percentile.
        patience: It fires if the loss moves by under 0.1% in this many saved steps.
        steps: How many training steps to judge.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(PoorWeightInitialization(trial), end_step=10)
    """

    _COVERS_THE_RUN = False

    activation_inputs_regex: Patterns = ".*relu_input"
    threshold: Magnitude = 10.0
    distribution_range: Magnitude = 0.001
    patience: Count = 5
    steps: Count = 10

    def _prepare(self) -> None:
        self._chosen = self._selection(None, self.activation_inputs_regex)
        self._gradients, self._losses = self._selection(WEIGHT_GRADIENTS), self._selection(LOSSES)

    def _begin(self) -> None:
        self._recent: dict[Hashable, deque[float]] = defaultdict(deque)

    def _judge(self, rows: Rows) -> None:
        rows = rows.take(rows["mode_step"] < self.steps).training()
        for selection, judge in (
            (self._chosen, self._judge_variances),
            (self._gradients, self._judge_gradients),
        ):
            chosen = selection(rows).latest()
            group, last = chosen.groups("step", "worker")
            for index in range(len(last)):
                judge(chosen.take(group == index))
        self._judge_losses(self._losses(rows).averaged())

    def _judge_variances(self, layers: Rows) -> None:
        layers = layers.take(layers.nonfinite() == 0)
        variances = layers["std"] ** 2
        for before, at in itertools.pairwise(range(len(layers))):
            self._judged += 1
            pair = variances[[before, at]]
            if (ratio := pair.max() / pair.min()) > self.threshold:
                words = (
                    f"has a variance of {pair[1]:.3g} after {pair[0]:.3g} in "
                    f"{layers.text('name', before)}, a ratio over {self.threshold:g}"
                )
                self._fire_at(layers, at, (ratio, self.threshold, words))

    def _judge_gradients(self, gradients: Rows) -> None:
        gradients = gradients.take((gradients["numel"] > 1) & (gradients.nonfinite() == 0))
        if not len(gradients):
            return
        widths = _NORMAL_RANGE * gradients["std"]
        for at in range(len(gradients)):
            if (value := gradients.value(at)) is not None:
                widths[at] = np.ptp(np.percentile(value.astype(np.float64), [5, 95]))
        self._judged += len(gradients)
        median = int(np.argsort(widths)[len(widths) // 2])
        if (width := widths[median]) < self.distribution_range:
            words = (
                f"spans {width:.3g} from its 5th to its 95th percentile, under "
                f"{self.distribution_range:g}, and half the layers span no more"
            )
            self._fire_at(gradients, median, (width, self.distribution_range, words))

    def _judge_losses(self, losses: Rows) -> None:
        for at, series in enumerate(losses.series()):
            recent = self._recent[series]
            recent.append(losses["mean"][at])
            if len(recent) > self.patience:
                moved, least = np.ptp(recent), _FLAT * abs(recent.popleft())
                if moved < least:
                    words = f"moved by only {moved:.3g} in {self.patience} saved steps"
                    self._fire_at(losses, at, (moved, least, words))

    def _lack(self) -> str | None:
        if self._judged or self._ledger.firing_steps:
            return None
        return self._caveat() or "it takes two layers or a finite gradient"

    def _doubt(self) -> str | None:
        lacking = (s for s in (self._chosen, self._gradients, self._losses) if s.left_out)
        return next((selection.imported_lack() for selection in lacking), None)

    def _caveat(self) -> str | None:
        parts = [s.advice() for s in (self._chosen, self._gradients, self._losses) if not s.matched]
        return f"in the first {self.steps} steps, {'; '.join(parts)}" if parts else None
