"""Weights that something other than their gradients changes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, filled, latest, median, previous
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import PARAMETER, UPDATE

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
        *("weight_decay_too_high", at),
        f"From {at} on, the weights shrink to {last:.2g} of their first size.",
        series(h, "the median weight's norm, as a share of its first", left, share=last),
        is_sure=last < _CRUSHED and not h.loss_left() < 0.1,
    )


def tampered(h: History) -> Iterator[Clue]:
    """No norm can change by more than the norm of its update, and nor can an extreme."""
    h.require(PARAMETER, UPDATE)
    grid, updates = h.parameters, h.updates
    gaps = h.ticks[:, None] - previous(np.where(grid.known, h.ticks[:, None], np.nan))
    excesses = []
    for key, bound in (("l2", "l2"), ("max", "peak"), ("min", "peak")):
        last = np.vstack([updates[bound][:1] * np.nan, updates[bound][:-1]])
        # Over a gap, the updates that were not recorded are taken to be like those around them.
        around = np.fmax(previous(updates[bound]), filled(updates[bound][::-1])[::-1])
        allowed = np.where((gaps == 1) & ~np.isnan(last), 1.01 * last, 3 * gaps * around)
        allowed[np.isnan(previous(updates[bound]))] = np.nan
        before = previous(grid[key])
        excesses.append((np.abs(grid[key] - before) - allowed) / previous(grid[bound]))
    excess = np.where(previous(grid["numel"]) == grid["numel"], excesses, np.nan)
    excess[..., ~grid.having(lambda t: t.size > 1)] = np.nan  # such as a clamped temperature
    excess[:, h.ticks <= 1] = np.nan  # a constraint may first be applied after an update
    excess[np.isinf(excess)] = np.nan
    is_off = (excess > np.where(grid.having(lambda t: "16" in t.dtype), 0.02, 1e-3)).any(0)
    growth = np.nancumsum(np.where(excess[0] > 0, np.log(grid["l2"] / previous(grid["l2"])), 0), 0)
    # A constraint, such as clipping, corrects a weight often and leaves its size as it was.
    is_clear = (excess[0] > _MUCH) | (np.abs(growth) > np.log(2))
    # When most weights change at once, a checkpoint or an average has been loaded.
    is_wholesale = is_off.sum(1) > 0.75 * updates.known.any(0).sum()
    is_clear[is_wholesale] &= excess[0][is_wholesale] > 4 * _MUCH
    for found, is_sure in ((is_clear, True), (is_off, False)):
        if found.any():
            row = int(found.any(1).argmax())
            column = int(np.argmax(np.where(found[row], np.fmax.reduce(excess[:, row]), -np.inf)))
            if not excess[0, row, column] > _MUCH:
                row = int((is_off[:, column] | found[:, column]).argmax())
            tensor, norms = grid.tensors[column], grid["l2"][:, column]
            at = h.onset(h.steps[row], grid.known[:, column])
            yield Clue(
                *("unexplained_change", at),
                f"At {at}, {tensor.name} of {named(tensor)} changes by more than its update "
                f"explains: its norm goes from {previous(norms)[row]:.4g} to {norms[row]:.4g}.",
                series(
                    h, "norm of the parameter", norms, before=previous(norms)[row], after=norms[row]
                ),
                *(tensor.name, tensor.layer, is_sure),
            )
            return
