"""The rule on a loss that rises and stays up."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from tevent.config import _naming
from tevent.config._validators import Count, Magnitude
from tevent.rules._builtin.base import Selective
from tevent.rules._builtin.loss_series import Summaries
from tevent.rules._builtin.selection import LOSSES
from tevent.trials._rows import TRAIN, Column, Rows

_VALIDATION = re.compile(r"\b(val|valid|validation|eval|test)\b")
_RIVAL = re.compile(
    r"\b(g|d|gen|generator|dis|disc|discriminator|critic|adv|adversarial|gan|fake|real|kld?"
    r"|policy|actor|value|q|td|commit|commitment|vq)\b"
)
_LEAST, _ENOUGH = 3, 8  # values
_FAR, _EXPLODED = 10.0, 1000.0  # times the size at which a loss began
_MOST_IN_A_SPAN = 100
_NOISE_SPANS = 20


def _is_validation(name: str, kind: str) -> bool:
    return bool(_VALIDATION.search(_naming._words(name)))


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


class DivergingLoss(Selective):
    """Fires when a training loss rises and stays up.

    The loss must have risen by more than its noise, and have given up a third of its progress.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of the training losses.
        tensor_regex: Patterns of names to judge, besides those collections.
        threshold: The least rise, as a share of the best level.
        patience: The fewest steps for which the loss must stay up, unless it explodes or the run
            ends.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(DivergingLoss(trial, threshold=1), end_step=1000)
    """

    _ROLE = LOSSES
    _RECALLS = True
    _NEEDS = ("mean",)

    threshold: Magnitude = 0.5
    patience: Count = 100

    def _prepare(self) -> None:
        self._told: dict[tuple[str, str], int] = {}
        """The last step at which each loss fired, so that the end does not repeat it."""

    def _begin(self) -> None:
        self._summaries = Summaries()
        self._curves: dict[str, dict[str, _Curve]] = defaultdict(lambda: defaultdict(_Curve))
        """By worker and name. Of a loss that repeats within a step, the least value counts."""
        self._greatest: dict[tuple[str, str], _Curve] = defaultdict(_Curve)
        """The greatest of a step's repeats, since a GAN's two sides often share one criterion."""

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows)
        rows = rows.take((rows["mode"] <= TRAIN) | self._summaries.mask(rows))
        if self._chosen.role:  # a validation loss that the user chose is judged
            rows = rows.take(~rows.where(_is_validation))
        rows = rows.take(rows.nonfinite() == 0)
        names, workers = rows.source.names, rows.source.labels["worker"].texts
        repeats = defaultdict(list)
        for step, worker, name, mean in rows.tuples("step", "worker", "name", "mean"):
            repeats[step, workers[worker], names[name]].append(mean)
        for (step, worker, name), values in repeats.items():
            if len(values) > 1:
                self._greatest[worker, name].add(step, max(values))
            if self._curves[worker][name].add(step, min(values)):
                self._judge_curve(worker, name, at_end=False)

    def _finish(self) -> None:
        for worker, curves in self._curves.items():
            for name, curve in curves.items():
                curve.close()
                self._judge_curve(worker, name, at_end=True)

    def _judge_curve(self, worker: str, name: str, at_end: bool) -> None:
        curve = self._curves[worker][name]
        self._judged += len(curve.levels) >= _LEAST
        if len(curve.levels) < 2:
            return
        least = max(
            self.threshold * _scale_of(curve.lowest), (curve.levels[0] - curve.lowest) / 100
        )
        if curve.lows[-1] <= curve.lowest + least / 2:  # most spans stop here
            return
        limits = self._limits(curve, at_end)
        if self._has_rivals(worker, name):
            sizes = (abs(c.levels[0]) for c in self._curves[worker].values() if c.levels)
            limits = np.maximum(limits, 2 * _FAR * max(1, *sizes))
        floors = np.minimum.accumulate(curve.lows[:0:-1])[::-1]
        if not len(rises := np.flatnonzero(floors > limits)):
            return
        if self._told.get((worker, name)) != curve.last_step:
            self._told[worker, name] = curve.last_step
            since, value, limit = curve.starts[rises[0] + 1], curve.levels[-1], limits[rises[0]]
            words = (
                f"rose from {curve.lowest:.4g} to {value:.4g}, and has been over {limit:.4g} "
                f"since {self._step_words(since)}"
            )
            self._fire(curve.last_step, name, worker, (value, limit, words))

    def _limits(self, curve: _Curve, at_end: bool) -> Column:
        """For each span but the first, the level that the loss must have stayed over since then
        for the rule to fire. docs/rules.md gives the terms."""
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
            limits = np.where(values > 1, best + margin * np.maximum(1, _LEAST / values), far)
            # A shorter rise may be a spike that the end of the run has cut short.
            stays = curve.last_step - np.array(curve.ends[:-1]) >= min(20, max(2, curve.age / 3))
            return np.where(stays, limits, np.inf)
        # Warm restarts grow longer as a run goes on.
        patience = np.clip((starts - curve.starts[0]) / 2, self.patience, 20 * self.patience)
        far = np.maximum(best + margin, start + _EXPLODED * size)
        limits = np.where((steps >= patience) & (values >= _ENOUGH), best + margin, far)
        return np.where(values >= _LEAST, limits, np.inf)

    def _has_rivals(self, worker: str, name: str) -> bool:
        """Whether the loss trades off against another loss, as a generator's or a KL term does."""
        if _RIVAL.search(_naming._words(name)):
            return True
        curves = self._curves[worker]
        own, others = curves[name], [*curves.values(), self._greatest[worker, name]]
        if own.change() < -0.1:
            return any(other.change() > 0.5 for other in others)
        return own.change(own.lowest) > -0.5 and any(other.change() < -0.1 for other in others)

    def _shortfall(self) -> str:
        advice = self._chosen.more_steps() if self._curves else "only validation losses were saved"
        return f"it takes {_LEAST} finite values of a training loss; {advice}"
