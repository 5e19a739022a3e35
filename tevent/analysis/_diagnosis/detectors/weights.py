"""Weights that something other than their gradients changes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, filled, latest, median, previous
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import PARAMETER, UPDATE
from tevent.trials._rows import Column

_SHRUNK, _CRUSHED = 0.5, 0.1  # of the first norm
_MUCH = 0.25  # of a weight's norm, in one step


def crushed(h: History) -> Iterator[Clue]:
    h.require(PARAMETER)
    norms = h.parameters["l2"]
    moves = h.parameters.having(lambda t: t.is_matrix) & (latest(norms) != earliest(norms))
    left = median((norms / earliest(norms))[:, moves], 1)
    if not (last := float(latest(left))) < _SHRUNK:
        return
    highest = np.fmax.accumulate(left)
    row = np.flatnonzero(left >= 0.97 * highest)[-1]
    at = h.moment(
        h.steps[0] if highest[-1] < 1.03 and h.ticks[row] < h.ticks[0] + 32 else h.steps[row],
        h.steps[0],
    )
    yield Clue(
        "weight_decay_too_high",
        at,
        f"From {at} on, the weights shrink to {last:.2g} of their first size.",
        series(h, "the median weight's norm, as a share of its first", left, share=last),
        is_sure=last < _CRUSHED and not h.loss_left() < 0.1,
    )


def _excess(h: History, key: str, size: str, gaps: Column) -> Column:
    """By how much a statistic changed beyond the `size` of the updates, as a share of its own."""
    grid, updates = h.parameters, h.updates[size]
    allowed = 1.01 * (last := previous(updates))
    if not (is_exact := (gaps == 1) & np.roll(h.updates.known, 1, 0))[1:].all():
        # The updates that were not recorded are taken to be like those around them.
        around = np.maximum(last, np.fmax(last, filled(updates[::-1])[::-1]))
        allowed = np.where(is_exact, allowed, 3 * gaps * around)
    excess = (np.abs(grid[key] - previous(grid[key])) - allowed) / previous(grid[size])
    return np.where(np.isfinite(excess), excess, -1)


def tampered(h: History) -> Iterator[Clue]:
    """No norm can change by more than the norm of its update, and nor can an extreme."""
    h.require(PARAMETER, UPDATE)
    grid, norms = h.parameters, h.parameters["l2"]
    gaps = h.ticks[:, None] - previous(np.where(grid.known, h.ticks[:, None], np.nan))
    of_norm = _excess(h, "l2", "l2", gaps)
    excess = np.maximum(of_norm, _excess(h, "max", "peak", gaps))
    is_off = excess > np.where(grid.having(lambda t: "16" in t.dtype), 0.02, 1e-3)
    is_off &= grid.having(lambda t: t.size > 1)  # a temperature is often clamped
    is_off[h.ticks <= 1] = False  # a constraint may first be applied after an update
    if not is_off.any():
        return
    is_off &= previous(grid["numel"]) == grid["numel"]
    # A constraint, such as clipping, corrects a weight often and leaves its size as it was.
    growth = np.cumsum(np.where(is_off & (of_norm > 0), np.log(norms / previous(norms)), 0), 0)
    is_clear = is_off & ((of_norm > _MUCH) | (np.abs(growth) > np.log(2)))
    # When most weights change at once, a checkpoint or an average has been loaded.
    is_wholesale = is_off.sum(1) > 0.75 * h.updates.known.any(0).sum()
    is_clear[is_wholesale] &= of_norm[is_wholesale] > 4 * _MUCH
    if not (found := is_clear if is_clear.any() else is_off).any():
        return
    row = int(found.any(1).argmax())
    tensor = grid.tensors[column := int(np.where(found[row], excess[row], -np.inf).argmax())]
    if of_norm[row, column] <= _MUCH:
        row = int(is_off[:, column].argmax())
    before, after = previous(norms[:, column])[row], norms[row, column]
    yield Clue(
        "unexplained_change",
        at := h.onset(h.steps[row], grid.known[:, column]),
        f"At {at}, {tensor.name} changes by more than its update explains: its norm goes from "
        f"{before:.4g} to {after:.4g}.",
        series(h, "norm of the parameter", norms[:, column], before=before, after=after),
        tensor.name,
        tensor.layer,
        is_sure=bool(is_clear.any()),
    )
