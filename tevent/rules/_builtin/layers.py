"""The rules on a model's layers: their units, and how they were initialized."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np

from tevent.config._validators import Count, Magnitude, Names, Number, Patterns, Percent
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._builtin.selection import (
    LOSSES,
    RELU_INPUTS,
    RELU_OUTPUTS,
    SQUASHED_INPUTS,
    WEIGHT_GRADIENTS,
    Selection,
)
from tevent.trials._rows import Column, Rows

_LEAST_SAMPLES = 16
_NORMAL_RANGE = 3.29  # from the 5th to the 95th percentile, in deviations
_FLAT = 1e-3
_CALL = "step", "worker", "name", "call"


class _Calls:
    """Each call of the selected layers in a forward pass, pooled over the step's micro-batches.

    A layer that the model calls twice, as a block does its one ReLU, so has two `rows` in a step.
    """

    def __init__(self, selection: Selection, rows: Rows) -> None:
        parts = selection(rows).unreplaced()
        calls = np.ones(len(parts), np.int64)
        if parts["turn"].any():
            # Each tensor of a batch is saved a whole number of times in each micro-batch.
            batches = rows.take(rows.of_kind("input", "output", "loss"))
            group, last = batches.groups("step", "worker", "name")
            counts: dict[Hashable, int] = defaultdict(int)
            keys = batches.take(last).tuples("step", "worker")
            for key, count in zip(keys, np.bincount(group).tolist(), strict=True):
                counts[key] = math.gcd(counts[key], count)
            micro_batches = [counts[key] or 1 for key in parts.tuples("step", "worker")]
            group = parts.groups("step", "worker", "name")[0]
            calls = np.maximum(np.bincount(group)[group] // micro_batches, 1)
        self._parts = parts.replacing({"call": parts["turn"] % calls})
        self._group, _ = self._parts.groups(*_CALL)
        self.rows = self._parts.replacing({"group": self._group}).merged(*_CALL)

    def values(self, group: int) -> Column | None:
        """A call's values as samples by units, if they were kept. A unit is a channel (axis 1) in
        four or more dimensions, and else an index of the last axis."""
        samples = []
        for at in np.flatnonzero(self._group == group).tolist():
            if (value := self._parts.value(at)) is None:
                return None
            value = np.moveaxis(value, 1, -1) if value.ndim >= 4 else np.atleast_2d(value)
            samples.append(value.reshape(-1, value.shape[-1]))
        return np.concatenate([part for part in samples if part.shape[1] == samples[-1].shape[1]])


class DeadRelu(BuiltIn):
    """Fires when too many of a layer's units are almost never active.

    A unit is a channel (axis 1) in four or more dimensions, and else an index of the last axis.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        tensor_regex: Patterns of the names of the layers' outputs. By default they are those of
            ReLU layers, told by their class where that is recorded.
        threshold_inactivity: A unit is dead if it is non-zero in under this percentage of the
            samples.
        threshold_layer: It fires if over this percentage of a layer's units are dead.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(DeadRelu(trial, tensor_regex="relu.*_output"), end_step=1000)
    """

    tensor_regex: Patterns = RELU_OUTPUTS
    threshold_inactivity: Percent = 1.0
    threshold_layer: Percent = 50.0

    def _begin(self) -> None:
        self._gathered: dict[Hashable, tuple[Column, int]] = {}

    def _judge(self, rows: Rows) -> None:
        calls = _Calls(self._chosen, rows)
        rows = calls.rows.take(calls.rows["nan_count"] == 0)  # a NaN is neither active nor dead
        active = 100 - 100 * rows["zero_count"] / rows["numel"]
        # The share of zeros bounds that of dead units from both sides.
        most = 100 * (100 - active) / (100 - self.threshold_inactivity)
        least = np.where(active > 0, 100 - 100 * active / self.threshold_inactivity, 100)
        healthy = most <= self.threshold_layer
        self._judged += int(healthy.sum())
        series = rows.series()
        for at in np.flatnonzero(~healthy).tolist():
            if (value := calls.values(rows["group"][at])) is not None:
                counts, samples = np.count_nonzero(value, axis=0), len(value)
                key = series[at], rows["call"][at], len(counts)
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

    The limits go by the layer's class. Failing that, they are sigmoid's if the tensor's name has
    `sigmoid`, and else tanh's. Units are as in `DeadRelu`.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, besides what `tensor_regex` matches.
        tensor_regex: Patterns of the names of the activations' inputs. By default they are those of
            Tanh and Sigmoid layers, told by their class where that is recorded.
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
    tensor_regex: Patterns = SQUASHED_INPUTS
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
        calls = _Calls(self._chosen, rows)
        rows = calls.rows.take(calls.rows["nan_count"] == 0)
        is_sigmoid = rows.map("name", lambda name: "sigmoid" in name.lower())
        is_sigmoid &= rows.map("layer_type", "Tanh".__ne__)
        is_sigmoid |= rows.map("layer_type", "Sigmoid".__eq__)
        limits = np.where(is_sigmoid[:, None], self._limits["sigmoid"], self._limits["tanh"])
        within = (limits[:, 0] <= rows["min"]) & (rows["max"] <= limits[:, 1])
        within &= rows.nonfinite() == 0  # the extremes are those of the finite elements
        self._judged += int(within.sum())
        for at in np.flatnonzero(~within).tolist():
            low, high = limits[at]
            if (value := calls.values(rows["group"][at])) is not None:
                counts = ((value < low) | (value > high)).sum(0)
                share = 100 * np.mean(100 * counts > self.threshold_inactivity * len(value))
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
        activation_inputs_regex: Patterns of the names of the activations' inputs. By default they
            are those of ReLU layers, told by their class where that is recorded.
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

    activation_inputs_regex: Patterns = RELU_INPUTS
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
        for chosen, judge in (
            (_Calls(self._chosen, rows).rows, self._judge_variances),
            (self._gradients(rows).latest(), self._judge_gradients),
        ):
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
