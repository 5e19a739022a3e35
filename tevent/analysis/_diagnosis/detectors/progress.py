"""A loss that never falls, or that rises and stays up."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import noise
from tevent.analysis._diagnosis.detectors.loss_inputs import given
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.first_mover import first_mover
from tevent.analysis._diagnosis.history import History, Moment, Unchecked
from tevent.analysis._diagnosis.sample import Curve
from tevent.analysis._rises import LEAST_VALUES, Rises

_STEPS, _STEPS_IF_RUNNING = 100, 2000  # a loss may stay at chance for a while
_NEAR_CHANCE = 0.95


def _chance(h: History, name: str) -> float:
    """The loss of a model that ignores its input. It is NaN for a loss that is not known."""
    for loss in (each for each in given(h) if each.loss == name):
        if loss.sort in ("softmax", "log") and (loss.classes != 2 or loss.target is None):
            return math.log(loss.classes)
        if loss.target is not None and loss.sort != "distance":
            means, stds = (loss.grid[key][:, loss.target] for key in ("mean", "std"))
            if len(means := means[~np.isnan(means)]):
                mean, variance = means.mean(), np.nanmean(stds**2) + means.var()
                entropy = -mean * np.log(mean) - (1 - mean) * np.log(1 - mean)
                return float(variance if loss.sort == "squares" else entropy)
    return math.nan


def stuck(h: History) -> Iterator[Clue]:
    losses = h.require_losses(20)
    chances = [_chance(h, loss.name) for loss in losses]
    # Of several terms, the first whose chance is known is taken for the task, and so is judged.
    loss, chance = losses[task := int(np.argmax(np.array(chances) > 0))], chances[task]
    if loss.ticks[-1] - loss.ticks[0] < (_STEPS if h.is_over else _STEPS_IF_RUNNING) - 1:
        raise Unchecked("the run is too short")
    if h.is_contest or (len(losses) > 1 and not chance > 0):
        raise Unchecked("none of its several losses is a standard loss that is meant to fall")
    end = loss.values[-len(loss.values) // 4 :]
    level = float(np.median(end) + end.mean()) / 2
    # An adversary's loss is meant to stay at chance, while a term of its size falls.
    starts, ends = (
        [np.median(each.values[part]) for each in losses] for part in (slice(3), slice(-10, None))
    )
    another_falls = len(losses) > 1 and max(np.subtract(starts, ends)) > 0.3 * chance
    is_at_chance = level > _NEAR_CHANCE * chance > 0 and not another_falls
    spans = np.array_split(loss.values, min(20, len(loss.values) // 5))
    means = np.array([span.mean() for span in spans])
    if 0 < means.min() < 0.7 * min(level, np.fmin(chance, means[0])):
        if level > (means.min() + means[0]) / 2:
            is_up = means > (means.min() + means[0]) / 2
            is_up[: means.argmin()] = False
            since = loss.steps[sum(map(len, spans[: is_up.argmax() + 1])) - 1]
            at = h.moment(*_start_of_rise(loss, since if is_up.any() else loss.steps[-1]))
            yield _relapse(h, loss, at, means.min(), level, bool(is_at_chance))
        return
    is_high = level > 0.8 * chance > 0 or (np.isnan(chance) and h.loss_left() > 0.9)
    if not (is_at_chance or (is_high and len(losses) == 1)):
        return
    earlier = loss.values[-2 * len(end) : -len(end)]
    is_falling = earlier.mean() - end.mean() > max(0.03 * level, 4 * noise(end) / len(end) ** 0.5)
    guess = f"guessing gives {chance:.4g}" if chance > 0 else f"it began at {loss.values[0]:.4g}"
    yield Clue(
        "no_progress",
        h.moment(loss.steps[0]),
        f"After {loss.ticks[-1] - loss.ticks[0] + 1:,} steps the loss is {level:.4g}, and {guess}.",
        series(h, "training loss", loss, level=level, chance=chance),
        tensor=loss.name,
        is_sure=bool(is_at_chance and not is_falling),
        until=int(loss.steps[-1]),
    )


def _relapse(h: History, loss: Curve, at: Moment, best: float, level: float, is_sure: bool) -> Clue:
    """It has learnt, and lost most of that again, too slowly or too unevenly to have diverged."""
    module, _, lead = first_mover(h, at.step)
    return Clue(
        "divergence",
        at,
        f"From {at} on, {loss.name} rises from {best:.4g} to {level:.4g}{lead}.",
        series(h, "training loss", loss, before=best, after=level),
        loss.name,
        module,
        is_sure=is_sure,
    )


def diverged(h: History) -> Iterator[Clue]:
    rises, losses = Rises(are_rivals=h.is_contest), h.require_losses(LEAST_VALUES)
    for loss in losses:
        highs = [
            high if n > 1 else None
            for high, n in zip(loss.highs.tolist(), loss.repeats, strict=True)
        ]
        for point in zip(loss.steps.tolist(), loss.lows.tolist(), highs, strict=True):
            rises.add(loss.name, *point)
        rises.curves[loss.name].close()
    for loss in losses:
        if rise := rises.rise(loss.name, False) or (h.is_over and rises.rise(loss.name, True)):
            at = h.moment(*_start_of_rise(loss, rise.since))
            module, _, lead = first_mover(h, at.step)
            yield Clue(
                "divergence",
                at,
                f"From {at} on, {loss.name} rises from {rise.lowest:.4g} to {rise.level:.4g}, and "
                f"stays up{lead}.",
                series(h, "training loss", loss, before=rise.lowest, after=rise.level),
                loss.name,
                module,
            )


def _start_of_rise(loss: Curve, since: int) -> tuple[int, int]:
    """The step at which it left its best level for good, and how early that may be."""
    values, end = loss.lows, int((loss.steps <= since).sum())
    width = min(max(1, end // 12), 64)
    means = np.convolve(values[:end], np.ones(width) / width, "valid")
    best = float(np.quantile(means[means.argmin() :], 0.1))
    wobble = noise(values[means.argmin() :][:width])
    last = int(np.flatnonzero(means <= best + 0.3 * abs(best))[-1]) + width - 1
    row = np.flatnonzero(values[: last + 2] <= best + 0.3 * abs(best))[-1] + 1
    # Noise may have lifted the steps before a leap, which is then the real beginning.
    high = best + 2 * abs(best) + 4 * wobble
    for leap in row + np.flatnonzero(values[row : end + 2 * width] > high)[:1]:
        if values[leap : leap + 3].max() > 3 * abs(np.median(values[max(0, leap - 8) : leap])):
            return loss.steps[leap], loss.steps[max(0, leap - 2)]
    row = min(row, len(values) - 1)
    return loss.steps[row], loss.steps[max(0, row - width)]
