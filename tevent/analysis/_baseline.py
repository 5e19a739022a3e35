"""Holds a series against its own recent past, to tell a spike from noise."""

from __future__ import annotations

import itertools
import math
from collections import deque

LEAST_LOSS_DEVIATION, LEAST_GRADIENT_DEVIATION = 0.05, 0.5  # as shares of the level
_MEDIAN_STEP = 0.954  # of normal noise with a deviation of 1
_ROUGHEST = 10.0


class Baseline:
    """The last `window` values of one series."""

    def __init__(self, window: int) -> None:
        self.values: deque[float] = deque(maxlen=window)
        self._changes: deque[float] = deque(maxlen=window)
        self.steps: deque[int] = deque(maxlen=window)
        self.median = self.peak = 0.0
        self.added = 0
        self.judged_at = -1
        """The last step whose value had enough before it."""

    @classmethod
    def of(cls, values: list[float], peak: float) -> Baseline:
        """The same as adding these values, none of them a spike, after an earlier `peak`."""
        made = cls(len(values))
        made.values.extend(values)
        made._changes.extend(abs(b - a) for a, b in itertools.pairwise(values))
        made.median, made.peak = (
            sorted(values)[(len(values) - 1) // 2],
            max(peak, *map(abs, values)),
        )
        return made

    def add(self, value: float, is_spike: bool, step: int) -> None:
        self.steps.append(step)
        if self.values:
            self._changes.append(abs(value - self.values[-1]))
        self.values.append(value)
        self.added += 1
        self.median = sorted(self.values)[(len(self.values) - 1) // 2]
        self.peak = max(self.peak, abs(self.median if is_spike else value))

    def limit_crossed(self, value: float, threshold: float, least: float) -> float | None:
        """The limit of `threshold` deviations above the median, if `value` is over it."""
        if value <= self.median + threshold * least * abs(self.median):  # most values stop here
            return None
        limit = self.median + threshold * self.deviation(least)
        return limit if value > limit else None

    def space_out(self, gap: int) -> None:
        """Forgets the values that lie much closer together than the next one's `gap`. A stretch
        of steps in a row says little of how far a series moves over a long stride."""
        kept: list[tuple[int, float]] = []
        for step, value in zip(self.steps, self.values, strict=True):
            if not kept or step - kept[-1][0] >= gap / 4:
                kept.append((step, value))
        if len(kept) < len(self.steps):
            for past in (self.steps, self.values, self._changes):
                past.clear()
            for step, value in kept:
                self.add(value, True, step)

    def deviation(self, least: float) -> float:
        """The size of the noise. It comes from changes between neighbours, so a trend is no noise.

        It is at least the share `least` of the series' level. A converged series has a heavy tail
        that a median misses, so a share of the earlier peak is a floor too, and grows with noise.
        """
        noise = sorted(self._changes)[len(self._changes) // 2] / _MEDIAN_STEP
        level = abs(self.median)
        roughness = _ROUGHEST
        if level:
            tail = abs(sorted(self.values)[-1 - len(self.values) // 20]) / level
            roughness = min(4 * noise / level, 2) * math.log(max(tail, math.e))
        return max(noise, least * level, least * self.peak * min(max(roughness, 0.2), _ROUGHEST))
