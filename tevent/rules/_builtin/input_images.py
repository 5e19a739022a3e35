"""The rule on unnormalised images."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tevent.config._validators import Count, Magnitude, Patterns, Whole
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import BuiltIn
from tevent.trials._rows import Column, Rows


class CheckInputImages(BuiltIn):
    """Fires when the input images are not centred on zero.

    It judges each channel if the values were kept, and else the mean of all channels.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        threshold_mean: How far from 0 a channel's mean may be.
        threshold_samples: Over how many images a mean is taken.
        regex: Patterns of the names of the model's input.
        channel: The axis of the channels.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(CheckInputImages(trial, regex="^Net_input_0$"), end_step=1000)
    """

    _JUDGES_NONFINITE = True

    threshold_mean: Magnitude = 0.2
    threshold_samples: Count = 500
    regex: Patterns = ".*hybridsequential0_input_0"
    channel: Whole = 1

    def _prepare(self) -> None:
        self._chosen = self._selection(None, self.regex)

    def _begin(self) -> None:
        self._gathered: dict[Hashable, tuple[Column, int]] = {}

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows)
        overall = np.where(rows.nonfinite() > 0, np.nan, rows["mean"])
        for at, series in enumerate(rows.series()):
            stored = rows.stored(at)
            shape, means = stored["shape"] or [1], overall[at : at + 1]
            if len(shape) > 2 and (value := rows.source.value(stored)) is not None:
                if self.channel >= len(shape):
                    name = rows.text("name", at)
                    raise SMDebugValueError(f"{name} of shape {shape} has no axis {self.channel}")
                others = tuple(axis for axis in range(len(shape)) if axis != self.channel)
                means = value.mean(others, np.float64)
            key = series, len(means)
            totals, samples = self._gathered.pop(key, (0, 0))
            totals, samples = totals + means * shape[0], samples + shape[0]
            if samples < self.threshold_samples:
                self._gathered[key] = totals, samples
                continue
            self._judged += 1
            worst = int(np.abs(totals).argmax())
            if not abs(mean := totals[worst] / samples) <= self.threshold_mean:
                where = f" in channel {worst}" if len(totals) > 1 else ""
                words = f"has a mean of {mean:.3g}{where} over {samples} samples"
                words += f", further than {self.threshold_mean:g} from 0"
                self._fire_at(rows, at, (mean, self.threshold_mean, words))

    def _shortfall(self) -> str:
        advice = self._chosen.more_steps()
        return f"under threshold_samples={self.threshold_samples} samples were saved; {advice}"
