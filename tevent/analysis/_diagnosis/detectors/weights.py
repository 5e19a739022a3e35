"""Weights that something other than their gradients changes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, filled, lasting, latest, median, previous
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import PARAMETER, UPDATE
from tevent.trials._rows import Column

_SHRUNK, _SMALL, _CRUSHED = 0.5, 0.35, 0.1  # of the first norm
_MUCH = 0.25  # of a weight's norm, in one step


def crushed(h: History) -> Iterator[Clue]:
    h.require(PARAMETER)
    norms = h.parameters["l2"]
    moves = h.parameters.having(lambda t: t.is_matrix) & (latest(norms) != earliest(norms))
    left = median((norms / earliest(norms))[:, moves], 1)
    if not (last := float(latest(left))) < _SHRUNK:
        return
    # A few weights may simply belong near zero.
    is_general = bool(moves.sum() > 1 and np.nansum(h.parameters["numel"][0, moves]) > 100)
    highest = np.fmax.accumulate(left)
    row = np.flatnonzero(left >= 0.97 * highest)[-1]
    at = h.moment(
        h.steps[0] if highest[-1] < 1.03 and h.ticks[row] < h.ticks[0] + 32 else h.steps[row],
        h.steps[0],
    )
    yield Clue(
        "weight_decay_too_high",
        at,
        f"From {at} on, the weights shrink to {last:.2g} of their first size, as under "
        "too much weight decay.",
        series(h, "the median weight's norm, as a share of its first", left, share=last),
        is_sure=is_general
        and last < _SMALL
        and not h.loss_left() < (0.1 if last < _CRUSHED else 0.5),
    )


def _excess(h: History, key: str, size: str) -> Column:
    """By how much a statistic changed beyond the `size` of its update, as a share of its own."""
    grid = h.parameters
    change = np.abs(np.diff(grid[key], axis=0)) - 1.01 * h.updates[size][:-1]
    excess = np.where(np.diff(h.ticks)[:, None] == 1, change / grid[size][:-1], np.nan)
    return np.vstack([np.zeros_like(grid[key][:1]), np.nan_to_num(excess, posinf=0)])


def tampered(h: History) -> Iterator[Clue]:
    """No norm can change by more than the norm of its update, and nor can an extreme."""
    h.require(PARAMETER, UPDATE)
    grid, norms = h.parameters, h.parameters["l2"]
    yield from _between_records(h)
    excess = np.maximum(of_norm := _excess(h, "l2", "l2"), _excess(h, "max", "peak"))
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
    is_off &= is_clear.any(0) | (is_off.sum(0) < 3)
    if (found := is_clear if is_clear.any() else is_off).any():
        row = int(found.any(1).argmax())
        column = int(np.where(found[row], excess[row], -np.inf).argmax())
        row = row if of_norm[row, column] > _MUCH else int(is_off[:, column].argmax())
        is_sure = is_clear.any() or (h.worsens(h.steps[row]) and not is_wholesale[row])
        clue = _clue(h, row, column, "its update explains", bool(is_sure))
        clue.until = int(h.steps[is_off[:, column]][-1])
        yield clue


def _between_records(h: History) -> Iterator[Clue]:
    """Where updates were thinned: one layer's norm leaps, unlike the others' and its own past."""
    rows = np.flatnonzero(h.parameters.recorded)
    if not ((gaps := np.diff(h.ticks[rows])[:, None]) > 1).any():
        return
    is_weight = h.parameters.having(lambda t: len(t.shape) > 1) & h.updates.known.any(0)
    leaps = np.abs(np.diff(np.log(h.parameters["l2"][rows]), axis=0))
    leaps = np.where(is_weight, np.nan_to_num(leaps, posinf=0), 0)
    owners = np.array([tensor.owner for tensor in h.parameters.tensors])
    # Or it grows, gap after gap, by far more than updates like the recorded ones could add up to.
    sizes = np.fmax(filled(h.updates["l2"]), filled(h.updates["l2"][::-1])[::-1])[rows]
    changes = np.diff(h.parameters["l2"][rows], axis=0)
    is_over = changes > 1.5 * gaps * np.maximum(sizes[1:], sizes[:-1])
    for column in np.flatnonzero(is_weight & ((since := lasting(is_over, gaps > 0)) >= 0))[:1]:
        if leaps[since[column] :, column].sum() > np.log(2):
            clue = _clue(h, rows[since[column] + 1], column, "its updates explain", is_sure=True)
            clue.until = h.span[1]
            yield clue
    for at in np.flatnonzero((leaps.max(1) > _MUCH / 4) & (gaps[:, 0] > 1)).tolist():
        column, past = int(leaps[at].argmax()), slice(max(0, at - 4), at)
        leap, first, last = leaps[at, column], *h.steps[rows[at : at + 2]]
        usual = (leaps[past, column] / gaps[past, 0]).max(initial=0) * gaps[at, 0]
        rates = [rate.values[(rate.steps >= first - 1) & (rate.steps < last)] for rate in h.rates]
        is_steady = all(len(values) and values.max() <= 2 * values[0] for values in rates)
        others = np.nan_to_num(-median(-leaps[at, is_weight & (owners != owners[column])]))
        if at >= 4 and is_steady and leap > 4 * max(usual, others):
            is_sure = leap > max(_MUCH, 10 * usual, 10 * others)
            yield _clue(h, rows[at + 1], column, "the updates before it would", bool(is_sure))


def _clue(h: History, row: int, column: int, than: str, is_sure: bool) -> Clue:
    tensor, norms = h.parameters.tensors[column], h.parameters["l2"][:, column]
    before, after = previous(norms)[row], norms[row]
    return Clue(
        "unexplained_change",
        at := h.onset(h.steps[row], ~np.isnan(norms)),
        f"At {at}, {tensor.name} changes by more than {than}: its norm goes from {before:.4g} to "
        f"{after:.4g}.",
        series(h, "norm of the parameter", norms, before=before, after=after),
        tensor.name,
        tensor.layer,
        is_sure=is_sure,
    )
