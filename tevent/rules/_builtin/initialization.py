"""The rule on a run's first steps."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np

from tevent.config._validators import Count, Magnitude, Patterns
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._builtin.selection import LOSSES, WEIGHT_GRADIENTS
from tevent.trials._rows import Rows

_NORMAL_RANGE = 3.29  # from the 5th to the 95th percentile, in deviations
_FLAT = 1e-3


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
