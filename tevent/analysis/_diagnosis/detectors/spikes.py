"""A loss that jumps."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._baseline import LEAST_LOSS_DEVIATION, Baseline
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.first_mover import first_mover
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.sample import Curve
from tevent.trials._rows import Column

_THRESHOLD, _WINDOW, _WARMUP = 10, 50, 10  # those of the rule LossSpike
_MOST_CANDIDATES, _FEW = 256, 3
_BLOWN, _BLOWN_UP = 2.0, 10.0  # times the first loss, within the warm-up


def _spikes(loss: Curve, overview: Curve) -> Iterator[tuple[int, float]]:
    """The rows at which a spike begins, each with the level before it."""
    values = loss.values
    peaks = np.maximum.accumulate(
        np.append(
            np.abs(overview.values[overview.steps < loss.steps[0]]).max(initial=0), np.abs(values)
        )
    )[:-1]
    # Only a value that is far above one of those before it needs a baseline.
    floors = np.min(
        [np.append(values[:1].repeat(k), values)[: len(values)] for k in (1, 2, 4, 8, 16, 32)], 0
    )
    rises = (values - floors) / peaks
    rows = np.flatnonzero(
        (rises > _THRESHOLD * LEAST_LOSS_DEVIATION / 5)
        & (np.arange(len(values)) >= _WARMUP)
        & (peaks > 0)
    )
    after = 0
    for row in np.sort(rows[np.argsort(-rises[rows])[:_MOST_CANDIDATES]]).tolist():
        if row >= after:
            baseline = Baseline.of(
                values[max(0, row - _WINDOW) : row].tolist(), peaks[max(0, row - _WINDOW)]
            )
            if baseline.limit_crossed(values[row], _THRESHOLD, LEAST_LOSS_DEVIATION) is not None:
                yield row, baseline.median
                after = row + _WINDOW


def find(h: History) -> Iterator[Clue]:
    overviews = {loss.name: loss for loss in h.overview.require_losses(_WARMUP + 1)}
    for loss in (loss for loss in h.losses if loss.name in overviews):
        values, whole = loss.values, overviews[loss.name]
        first, start = float(np.median(whole.values[:3])), values[: 2 * _WARMUP]
        if loss.steps[0] == whole.steps[0] and 0 < _BLOWN * values[0] < start.max():
            row = int((start > _BLOWN * values[0]).argmax())
            is_sure = start.max() > _BLOWN_UP * max(values[0], np.median(values[row:]))
            # A first update may overshoot, and do no harm.
            if not (h.overview.is_contest or h.loss_left() < 0.25):
                yield _clue(h, loss, row, values[0], bool(is_sure and not h.loss_left() < 0.5))
        spikes = list(_spikes(loss, whole))
        is_calm = np.ones(len(whole.steps), bool)
        for row, _ in spikes:
            is_calm &= np.abs(whole.steps - loss.steps[row] - _WINDOW / 4) > 3 * _WINDOW / 4
        for row, level in spikes:
            peak = values[row : row + _WARMUP].max()
            highest = np.abs([*values[:row], *whole.values[whole.steps < loss.steps[row]]]).max()
            if h.overview.is_contest:  # each side's loss jumps whenever the other gains
                if peak > _BLOWN_UP * max(1, highest):
                    yield _clue(h, loss, row, level, is_sure=True)
                continue
            # At first, one term of a loss may well rise as another falls.
            may_trade = len(h.losses) > 1 and loss.ticks[row] <= 3 * _WARMUP
            is_record = peak > highest * (2 * _BLOWN_UP if may_trade else 3)
            # A moving target, as a value function has, sets the loss back again and again.
            calm = whole.values[is_calm & (np.minimum.accumulate(whole.values) < 1.2 * level)]
            is_rare = h.is_over or whole.ticks[-1] - whole.ticks[0] > 6 * _WINDOW
            is_rare &= len(spikes) <= _FEW or peak > _BLOWN * first
            is_rare &= np.quantile(np.append(calm, level), 0.998) < level + 0.4 * (peak - level)
            is_sure = is_record or (is_rare and _undoes(values[row:], level, first))
            yield _clue(h, loss, row, level, bool(is_sure))


def _undoes(values: Column, level: float, first: float) -> bool:
    """Whether a spike gives up most of the progress, or much of it for several steps."""
    peaks = np.sort(values[:_WARMUP])[::-1]
    shares = np.where(peaks > 1.7 * level, (peaks - level) / (first - level), 0)
    return bool(level < 0.9 * first and (shares[0] > 0.6 or shares[2:].max(initial=0) > 0.25))


def _clue(h: History, loss: Curve, row: int, level: float, is_sure: bool) -> Clue:
    values = loss.values
    peak, rise = values[row : row + _WARMUP].max(), values[row] - level
    # Damaged weights take some steps to mend, so a jump that is gone at once was the batch's.
    around = values[[row - 1, *range(row + 1, min(row + 4, len(values)))]]
    is_single = len(around) > 1 and around.max() < level + 0.3 * rise
    # So was a vast leap that the next step does not keep up.
    is_sudden = values[row] > max([3 * _BLOWN_UP * abs(values[row - 1]), *(1.5 * around[1:2])])
    while row > 1 and values[row - 1] > max(level + 0.2 * rise, values[row - 2]):
        row -= 1
    at, near = h.moment(loss.steps[row]), slice(max(0, row - 100), row + 100)
    evidence = series(h, "training loss", loss.take(near), before=level, peak=peak)
    jump = f"At {at}, {loss.name} jumps from {level:.4g} to {peak:.4g}"
    module, steps_ahead, lead = first_mover(h, at.step)
    is_sudden &= not steps_ahead
    if (is_single or is_sudden) and is_sure and loss.ticks[row] == loss.ticks[row - 1] + 1:
        message = f"{jump} {'for' if is_single else 'in'} one batch."
        return Clue("loss_spike", at, message, evidence, loss.name, shown_as="corrupt_batch")
    return Clue("loss_spike", at, f"{jump}{lead}.", evidence, loss.name, module, is_sure)
