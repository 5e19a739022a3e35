"""A loader that gives the same batch at every step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Moment, Unchecked
from tevent.analysis._diagnosis.tensors import INPUT
from tevent.trials._rows import Column

_STEPS, _MOST_BATCHES = 30, 8
_USUAL_SIZES = (8, 16, 32, 64)  # of a batch, and too small for a whole data set


def _batches(h: History) -> tuple[Column, Column]:
    """The rows that have inputs, and a number for the batch of each."""
    grid, rows = h.inputs, np.flatnonzero(h.inputs.recorded)
    # Without digests, statistics tell batches apart, unless all hold the same few values.
    has_digests = (grid["digest"][grid.known] != 0).all()
    if not has_digests and (grid["peak"][grid.known] == 1).all():
        raise Unchecked("the model's inputs have no digests")
    marks = np.hstack([grid[key][rows] for key in ("digest", "mean", "std")])
    return rows, np.unique(np.nan_to_num(marks), axis=0, return_inverse=True)[1].ravel()


def repeated(h: History) -> Iterator[Clue]:
    h.require(INPUT, steps=4)
    rows, batches = _batches(h)
    if len(rows) < 4:
        raise Unchecked("the model's inputs are seldom finite")
    # Going back from the end, the loop is left at the first batch that never comes again.
    counts = np.bincount(batches[-4 * _MOST_BATCHES :], minlength=batches.max() + 1)
    counts[batches[-1]] += batches[-1] == batches[-2]  # a thinned record may have no third
    if len(cycle := np.flatnonzero(counts >= 3)) > _MOST_BATCHES or batches[-1] not in cycle:
        return
    first = int(np.flatnonzero(np.append(True, ~np.isin(batches, cycle)))[-1])
    ticks, step = h.ticks[rows[first:]], h.steps[rows[first]]
    if ticks[-1] - ticks[0] < _STEPS or len(ticks) < 3 * len(cycle) - 1:
        return
    at = _onset(h, step, h.steps[rows[first - 1]]) if first else h.moment(step)
    # Unshuffled data gives the same batch at steps that lie an epoch apart, as thinned ones may.
    is_new = first > _MOST_BATCHES and not np.isin(batches[:first], cycle).any()
    if (np.diff(ticks)[:_MOST_BATCHES] > 1).any() and not (
        is_new and h.loss_left() < 0.5 * h.loss_left(at.earliest)
    ):
        return
    # From the first step on, these may be all the data there is, which is no fault if they suffice.
    examples = (h.inputs.tensors[0].shape or (1,))[0]
    is_one_of_many = len(cycle) == 1 and examples in _USUAL_SIZES
    is_one_of_many &= h.inputs.tensors[0].size > 3 * examples  # else they are points of a grid
    ends = [np.median(curves[0].values[-3:]) for curves in (h.losses, h.validations) if curves]
    is_memorised = len(ends) == 2 and len(cycle) <= 4 and ends[1] > 5 * ends[0] > 0
    if (
        first > _MOST_BATCHES
        or is_one_of_many
        or (is_memorised and examples % 8 == 0 and examples <= 256)
    ):
        same = f"the same {len(cycle)} batches in turn" if len(cycle) > 1 else "the same batch"
        yield Clue(
            "repeated_batch",
            at,
            f"From {at} on, the model is given {same} at every step.",
            series(h, "training loss", h.losses[0], batches=len(cycle))
            if h.losses
            else series(h, "mean of the input", h.inputs["mean"][:, 0], batches=len(cycle)),
            h.inputs.tensors[0].name,
        )


def _onset(h: History, step: int, before: int) -> Moment:
    """Between two records: where the loss last rose, since on one batch it only falls."""
    for loss in h.losses[:1]:
        within = loss.take((loss.steps >= before) & (loss.steps <= step))
        rises = np.flatnonzero(np.diff(within.values) > 0)
        if len(rises) and len(within.steps) - rises[-1] > 8:
            return h.moment(within.steps[rises[-1] + 1], before + 1)
    return h.moment(step, before + 1)
