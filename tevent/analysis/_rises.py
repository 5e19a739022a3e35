"""Tells a loss that rises and stays up from noise, warm restarts and rival losses."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tevent.config import _naming
from tevent.trials._rows import Column

_RIVAL = re.compile(
    r"\b(g|d|gen|generator|dis|disc|discriminator|critic|adv|adversarial|gan|fake|real|kld?"
    r"|policy|actor|value|q|td|commit|commitment|vq)\b"
)
LEAST_VALUES, _ENOUGH = 3, 8  # values
_FAR, _EXPLODED = 10.0, 1000.0  # times the size at which a loss began
_MOST_IN_A_SPAN = 100
_NOISE_SPANS = 20


def _scale_of(level: Any) -> Any:
    """What `threshold` is a share of. A negative loss's distance from 0 means little."""
    return np.where(level < 0, -level / 5, level)


class _Curve:
    """One loss, in spans. The first 4 values stand alone. A later span takes 5 steps, or a 20th of
    the steps so far if that is more."""

    def __init__(self) -> None:
        self.levels: list[float] = []
        """The median of each span."""
        self.lows: list[float] = []
        """The tenth percentile of each span."""
        self.counts: list[int] = []
        """How many values had come by the end of each span."""
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.lowest = math.inf
        self.last_step = -1
        self._open: list[float] = []

    def add(self, step: int, value: float) -> bool:
        """Returns whether this value ended a span."""
        if not (value or self.starts):  # a term that is switched off has set no level
            return False
        if not self._open:
            self.starts.append(step)
        self._open.append(value)
        self.last_step = step
        is_full = len(self.ends) < 4 or len(self._open) == _MOST_IN_A_SPAN
        return (is_full or step - self.ends[-1] >= max(5, self.age / 20)) and self.close()

    def close(self) -> bool:
        if not (values := sorted(self._open)):
            return False
        self._open = []
        self.levels.append(values[len(values) // 2])
        self.lows.append(values[len(values) // 10])
        self.counts.append(len(values) + sum(self.counts[-1:]))
        self.ends.append(self.last_step)
        self.lowest = min(self.lowest, self.levels[-1])
        return True

    @property
    def age(self) -> int:
        return self.last_step - self.starts[0]

    def change(self, level: float | None = None) -> float:
        """From the first value to `level`, or to the latest one, as a share of the first."""
        if not (levels := self.levels):
            return 0
        return ((levels[-1] if level is None else level) - levels[0]) / abs(levels[0])

    def references(self) -> tuple[Column, Column]:
        """For each span but the first: the best level before it, and the noise to allow for."""
        levels = np.array(self.levels)
        # One lucky span sets no best, unless it is the first.
        pairs = np.maximum(levels, np.append(levels[0], levels[:-1]))
        best = np.minimum.accumulate(pairs)[:-1]
        # Only a turn counts as noise, so that a trend does not.
        moves = np.diff(levels)
        turns = np.where(moves[1:] * moves[:-1] < 0, np.minimum(abs(moves[1:]), abs(moves[:-1])), 0)
        if not len(turns):
            return best, np.zeros(1)
        totals = np.append([0, 0], np.cumsum(turns))[:-1]
        recent = totals - np.append(np.zeros(_NOISE_SPANS), totals)[: len(totals)]
        before = recent / np.clip(np.arange(len(best)) - 1, 1, _NOISE_SPANS)
        # The first spans tell little of the noise, so the later ones have a say, within bounds.
        overall = np.quantile(turns, 0.6)
        return best, np.maximum(before, np.minimum(overall, np.maximum(abs(best), abs(levels[0]))))


class Rise(NamedTuple):
    since: int
    """The step from which the loss has been over `limit`."""
    lowest: float
    level: float
    limit: float


class Rises:
    """Follows the training losses of one worker. `DivergingLoss` has the first arguments."""

    def __init__(
        self, threshold: float = 0.5, patience: int = 100, are_rivals: bool = False
    ) -> None:
        self.threshold, self.patience, self._are_rivals = threshold, patience, are_rivals
        self.curves: dict[str, _Curve] = defaultdict(_Curve)
        """By name. Of a loss that repeats within a step, the least value counts."""
        self._greatest: dict[str, _Curve] = defaultdict(_Curve)
        """The greatest of a step's repeats, since a GAN's two sides often share one criterion."""

    def add(self, name: str, step: int, least: float, greatest: float | None = None) -> bool:
        """Takes one step's values of a loss, and returns whether there is more to judge."""
        if greatest is not None:
            self._greatest[name].add(step, greatest)
        return self.curves[name].add(step, least)

    def rise(self, name: str, at_end: bool) -> Rise | None:
        curve = self.curves[name]
        if len(curve.levels) < 2:
            return None
        least = max(
            self.threshold * _scale_of(curve.lowest), (curve.levels[0] - curve.lowest) / 100
        )
        if curve.lows[-1] <= curve.lowest + least / 2:  # most spans stop here
            return None
        limits = self._limits(curve, at_end)
        if self._has_rivals(name):
            sizes = (abs(c.levels[0]) for c in self.curves.values() if c.levels)
            limits = np.maximum(limits, 2 * _FAR * max(1, *sizes))
        floors = np.minimum.accumulate(curve.lows[:0:-1])[::-1]
        if not len(rises := np.flatnonzero(floors > limits)):
            return None
        return Rise(curve.starts[rises[0] + 1], curve.lowest, curve.levels[-1], limits[rises[0]])

    def _limits(self, curve: _Curve, at_end: bool) -> Column:
        """For each span but the first, the level that the loss must have stayed over since then
        to count as risen. docs/rules.md gives the terms."""
        best, noise = curve.references()
        start, starts = curve.levels[0], np.array(curve.starts[1:])
        steps, before = curve.last_step - starts + 1, np.array(curve.counts[:-1])
        values = curve.counts[-1] - before
        given_up = (start - best) / 3
        if at_end:  # a steep start must not excuse all that follows
            tenfold = np.maximum(10 * abs(best), (start - best) / 50)
            is_stuck = curve.levels[-1] >= 0.9 * np.maximum.accumulate(curve.levels[:0:-1])[::-1]
            lasts = is_stuck & (steps >= curve.age / 10)
            given_up = np.where(lasts, np.minimum(given_up, tenfold), given_up)
        # A level that rests on few values may be a lucky one.
        share = self.threshold * np.where(before < _ENOUGH, 2, 1) * _scale_of(best)
        margin = np.maximum(share, given_up) + 3 * noise
        size = max(abs(start), abs(curve.lowest))
        if at_end:  # the fewer values show the rise, the greater it must be
            usual = max(size, float(np.mean(np.abs(curve.levels[:-1]))))  # the first may be lucky
            far = np.maximum(best + margin, start + _FAR * usual)
            limits = np.where(values > 1, best + margin * np.maximum(1, LEAST_VALUES / values), far)
            # A shorter rise may be a spike that the end of the run has cut short.
            stays = curve.last_step - np.array(curve.ends[:-1]) >= min(20, max(2, curve.age / 3))
            return np.where(stays, limits, np.inf)
        # Warm restarts grow longer as a run goes on.
        patience = np.clip((starts - curve.starts[0]) / 2, self.patience, 20 * self.patience)
        far = np.maximum(best + margin, start + _EXPLODED * size)
        limits = np.where((steps >= patience) & (values >= _ENOUGH), best + margin, far)
        return np.where(values >= LEAST_VALUES, limits, np.inf)

    def _has_rivals(self, name: str) -> bool:
        """Whether the loss trades off against another loss, as a generator's or a KL term does."""
        if self._are_rivals or names_a_rival(name):
            return True
        curves = self.curves
        own, others = curves[name], [*curves.values(), self._greatest[name]]
        if own.change() < -0.1:
            return any(other.change() > 0.5 for other in others)
        return own.change(own.lowest) > -0.5 and any(other.change() < -0.1 for other in others)


def names_a_rival(name: str) -> bool:
    """Whether the name is that of a loss which is not meant to fall, as `g_loss` is."""
    return bool(_RIVAL.search(_naming._words(name)))
