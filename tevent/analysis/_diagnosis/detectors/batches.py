"""A loader that gives the same batch at every step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import INPUT
from tevent.trials._rows import Column

_STEPS, _MOST_BATCHES = 30, 8
_LARGEST_BATCH = 256  # more examples, or an odd number of them, may be the whole data set


def _batches(h: History) -> tuple[Column, Column]:
    """The rows that have inputs, and a number for the batch of each."""
    grid, rows = h.inputs, np.flatnonzero(h.inputs.known.any(1))
    # Without digests, statistics tell batches apart, unless all hold the same few values.
    has_digests = (grid["digest"][grid.known] != 0).all()
    if not has_digests and (grid["peak"][grid.known] == 1).all():
        raise Unchecked("the model's inputs have no digests")
    marks = np.hstack(
        [grid[key][rows] for key in ["digest"] * bool(has_digests) or ["mean", "std"]]
    )
    return rows, np.unique(np.nan_to_num(marks), axis=0, return_inverse=True)[1].ravel()


def repeated(h: History) -> Iterator[Clue]:
    h.require(INPUT, steps=4)
    rows, batches = _batches(h)
    # Going back from the end, the loop is left at the first batch that never comes again.
    counts = np.bincount(batches[-4 * _MOST_BATCHES :], minlength=batches.max() + 1)
    if len(cycle := np.flatnonzero(counts >= 3)) > _MOST_BATCHES or batches[-1] not in cycle:
        return
    first = int(np.flatnonzero(np.append(True, ~np.isin(batches, cycle)))[-1])
    ticks, step = h.ticks[rows[first:]], h.steps[rows[first]]
    if ticks[-1] - ticks[0] < _STEPS or len(ticks) < 3 * len(cycle):
        return
    # Steps that lie an epoch apart have the same batch too, if the data is not shuffled.
    is_thinned = np.diff(ticks).min() > 1
    at = h.onset(step, h.inputs.known.any(1), direction=-1) if first else h.moment(step)
    if is_thinned and not h.loss_left() < 0.5 * h.loss_left(at.earliest):
        return
    examples = (h.inputs.tensors[0].shape or (1,))[0]
    if not first and (examples > _LARGEST_BATCH or examples % 8):
        return
    # A few batches may be all the data there is, which is a fault only if they are too few.
    ends = [np.median(curves[0].values[-3:]) for curves in (h.losses, h.validations) if curves]
    is_memorised = len(ends) == 2 and len(cycle) <= 4 and bool(ends[1] > 10 * ends[0] > 0)
    same = f"the same {len(cycle)} batches in turn" if len(cycle) > 1 else "the same batch"
    yield Clue(
        "repeated_batch",
        at,
        f"From {at} on, the model is given {same} at every step.",
        series(h, "mean of the input", h.inputs["mean"][:, 0], batches=len(cycle)),
        h.inputs.tensors[0].name,
        is_sure=bool(first) or len(cycle) == 1 or is_memorised,
    )
