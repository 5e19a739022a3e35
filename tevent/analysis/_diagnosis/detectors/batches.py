"""A loader that gives the same batch at every step."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import lasting, previous
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import INPUT

_STEPS = 30
_LARGEST_BATCH = 256  # more examples, or an odd number of them, may be the whole data set


def repeated(h: History) -> Iterator[Clue]:
    h.require(INPUT, steps=4)
    grid, known = h.inputs, h.inputs.known.any(1)
    # Without digests, statistics tell batches apart, unless all hold the same few values.
    keys = ["digest"] if (grid["digest"][grid.known] != 0).all() else ["mean", "std", "max"]
    if keys != ["digest"] and not (grid["peak"][grid.known] != 1).any():
        return
    is_same = np.all([(grid[key] == previous(grid[key])) | ~grid.known for key in keys], (0, 2))
    if (row := int(lasting(is_same, known, strictness=1e9))) < 0:
        return
    rows = np.flatnonzero(known)
    first, examples = rows[rows < row][-1], (grid.tensors[0].shape or (1,))[0]
    ticks = h.ticks[rows[rows >= first]]
    # Steps that lie an epoch apart have the same batch, if the data is not shuffled.
    stride = np.gcd.reduce(np.diff(ticks))
    was_different = first > rows[0]
    if ticks[-1] - ticks[0] < _STEPS or (
        stride > 1 and not h.loss_left() < 0.5 * h.loss_left(h.steps[first])
    ):
        return
    is_batch = examples <= _LARGEST_BATCH and examples % 8 == 0
    if not (was_different or is_batch):
        return
    at = h.moment(
        h.steps[first], h.steps[rows[rows < first][-1]] + 1 if was_different else h.span[0]
    )
    yield Clue(
        *("repeated_batch", at),
        f"From {at} on, the model is given the same batch at every step.",
        series(h, "mean of the input", grid["mean"][:, 0]),
        tensor=grid.tensors[0].name,
    )
