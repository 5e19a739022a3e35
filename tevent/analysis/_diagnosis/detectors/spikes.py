"""A loss that jumps, and the layer that moved before it did."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._baseline import LEAST_LOSS_DEVIATION, Baseline
from tevent.analysis._diagnosis.changes import median
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.sample import Curve
from tevent.trials._descriptions import counted

_THRESHOLD, _WINDOW, _WARMUP = 10, 50, 10  # those of the rule LossSpike
_MOST_CANDIDATES = 256
_BLOWN, _BLOWN_UP = 2.0, 10.0  # times the first loss, within the warm-up
_LEAD = 32  # steps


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
            if not h.overview.is_contest:
                yield _clue(h, loss, row, values[0], bool(is_sure and not h.loss_left() < 0.5))
        for row, level in _spikes(loss, whole):
            peak, highest = values[row : row + _WARMUP].max(), np.abs(values[:row]).max()
            if h.overview.is_contest:  # each side's loss jumps whenever the other gains
                is_sure = peak > _BLOWN_UP * max(1, highest)
            else:
                # A loss that has never fallen, as a value function's, has a moving target.
                undoes = level < 0.9 * first and peak > max(_BLOWN * level, 0.8 * first)
                is_sure = undoes or peak > _BLOWN**2 * highest
            if is_sure or not h.overview.is_contest:
                yield _clue(h, loss, row, level, bool(is_sure))


def _clue(h: History, loss: Curve, row: int, level: float, is_sure: bool) -> Clue:
    values = loss.values
    peak, rise = values[row : row + _WARMUP].max(), values[row] - level
    # Damaged weights take some steps to mend, so a jump that is gone at once was the batch's.
    around = values[[row - 1, *range(row + 1, min(row + 4, len(values)))]]
    is_single = len(around) > 1 and around.max() < level + 0.3 * rise
    while row > 1 and values[row - 1] > max(level + 0.2 * rise, values[row - 2]):
        row -= 1
    at, near = h.moment(loss.steps[row]), slice(max(0, row - 100), row + 100)
    evidence = series(h, "training loss", loss.take(near), before=level, peak=peak)
    jump = f"At {at}, {loss.name} jumps from {level:.4g} to {peak:.4g}"
    if is_single and is_sure and loss.ticks[row + 1] == loss.ticks[row] + 1:
        message = f"{jump} for one batch."
        return Clue("loss_spike", at, message, evidence, loss.name, shown_as="corrupt_batch")
    module, lead = first_mover(h, at.step)
    return Clue("loss_spike", at, f"{jump}{lead}.", evidence, loss.name, module, is_sure)


def first_mover(h: History, step: int) -> tuple[str | None, str]:
    """The layer whose tensors left their usual range first, and stayed out of it up to this step;
    and a clause that says so. Of those that left together, the first in the model counts."""
    end = int(np.searchsorted(h.steps, step, "right"))
    best, found = (0, 0, 0.0), (None, "")
    grids = {
        "weights": h.parameters,
        "output": h.outputs,
        "update": h.updates,
        "gradient": h.gradients,
    }
    for priority, (what, grid) in enumerate(grids.items()):
        rows = np.flatnonzero(grid.known[:end].any(1))[-3 * _LEAD :]
        if len(rows) < 12 or step - h.steps[rows[-1]] > _LEAD:
            continue
        logs = np.log(grid["l2"][rows] + 1e-30)
        usual = median(base := logs[: max(8, len(rows) - _LEAD)][-_LEAD:])
        distance = (logs - usual) / np.fmax(np.log(1.5), 6 * median(np.abs(base - usual)))
        lengths = np.cumprod(np.abs(distance[::-1]) > 1, 0).sum(0)
        if lengths.size and (length := lengths.max()):
            column = int((lengths == length).argmax())
            if what in ("update", "gradient"):  # one layer's error spreads to all the others
                column = int(np.where(lengths == length, distance[-length], -np.inf).argmax())
            lead = int(h.ticks[end - 1] - h.ticks[rows[-length]] + (step - h.steps[end - 1]))
            if (key := (lead + 1, -priority, 0.0)) > best:
                tensor, when = (
                    grid.tensors[column],
                    f"{counted(lead, 'step')} earlier" if lead else "in that step",
                )
                best, found = (
                    key,
                    (tensor.layer, f"; the {what} of {named(tensor)} moved first, {when}"),
                )
    return found
