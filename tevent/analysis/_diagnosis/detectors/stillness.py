"""Parameters that get gradients, and do not move."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import latest, median, previous
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import GRADIENT, PARAMETER
from tevent.trials._rows import Column, Mask

_STEPS = 20  # without a change; accumulation and taking turns explain fewer


def still_since(h: History) -> Column:
    """For each parameter, the row since which it has been the same for long; or -1."""
    grid = h.parameters
    moved = np.any([grid[key] != previous(grid[key]) for key in ("mean", "l2", "max")], 0)
    since = len(moved) - 1 - (moved & grid.known)[::-1].argmax(0)
    span = latest(np.where(grid.known, h.ticks[:, None], np.nan)) - h.ticks[since]
    least = np.where(since > 0, max(_STEPS, (h.ticks[-1] - h.ticks[0]) / 8), _STEPS / 4)
    return np.where(span >= least, since, -1)


def find(h: History) -> Iterator[Clue]:
    h.require(PARAMETER, GRADIENT)
    since, sizes = still_since(h), h.gradients["rms"]
    is_later = np.arange(len(h.steps))[:, None] > since
    pull = median(np.where(is_later, sizes, np.nan))
    is_stuck = (since >= 0) & (pull > 0) & ~((h.updates["l2"] > 0) & is_later).any(0)
    if not is_stuck.any():
        return
    moves = (since < 0) & h.parameters.known.any(0) & h.gradients.known.any(0)
    if not moves.any():
        if not (h.updates.known & is_later).any():  # else the optimizer does step, to no effect
            yield from _no_update(h, int(is_stuck.argmax()), since[is_stuck].max())
        return
    # Without rows of updates, a gradient too small to move its parameter looks the same.
    is_felt = h.updates.known.any() | (pull > 1e-3 * median(median(sizes)[moves]))
    if (left_out := is_stuck & is_felt & ~(h.updates.known & is_later).any(0)).any():
        yield _not_in_optimizer(h, left_out, moves, since)


def _no_update(h: History, column: int, row: int) -> Iterator[Clue]:
    if not h.loss_left() < 0.01:  # else the updates have become too small to count
        yield Clue(
            "no_update",
            at := h.moment(h.steps[row], h.steps[max(0, row - 1)]),
            f"No parameter has changed since {at}, though there are gradients.",
            series(h, "norm of the parameter", h.parameters["l2"][:, column]),
            h.parameters.tensors[column].name,
        )


def _not_in_optimizer(h: History, left_out: Mask, moves: Mask, since: Column) -> Clue:
    tensors, columns = h.parameters.tensors, np.flatnonzero(left_out)
    tensor = tensors[column := max(columns, key=lambda column: tensors[column].size)]
    at = h.onset(h.steps[since[column]], h.parameters.known[:, column])
    has_orphans = any(values[-1] for _, values in h.states("orphans/").values())
    why = "was replaced after the optimizer was built" if has_orphans else "is in no optimizer"
    # To train only a head, many scripts leave the rest out of the optimizer without freezing it.
    is_probe = columns[-1] < moves.argmax() and len(columns) >= 2 * moves.sum()
    return Clue(
        "not_in_optimizer",
        at,
        f"From {at} on, {named(tensor, [tensors[k] for k in columns])} gets gradients and never "
        f"changes: it {why}.",
        series(h, "norm of the parameter", h.parameters["l2"][:, column]),
        tensor.name,
        tensor.layer,
        is_sure=bool(has_orphans or since[column] or not is_probe or not h.loss_left() < 0.5),
    )
