"""Parameters that get gradients, and do not move."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import latest, median, previous
from tevent.analysis._diagnosis.detectors.loop import PASSES_IF_RUNNING
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import GRADIENT, PARAMETER
from tevent.analysis._names import STEP_SKIPPED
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
    h.require(PARAMETER)
    since = still_since(h)
    if (since >= 0)[h.parameters.known.any(0)].all():
        yield from _nothing_moves(h, int(since.max(initial=-1)))
        return
    h.require(GRADIENT)
    sizes, is_later = h.gradients["rms"], np.arange(len(h.steps))[:, None] > since
    pull = median(np.where(is_later, sizes, np.nan))
    is_stuck = (since >= 0) & (pull > 0)
    moves = (since < 0) & h.parameters.known.any(0) & h.gradients.known.any(0)
    if not (is_stuck.any() and moves.any()):
        return
    # Without rows of updates, a gradient too small to move its parameter looks the same.
    is_felt = h.updates.known.any() | (pull > 1e-3 * median(median(sizes)[moves]))
    held = {name for name, (_, numbers) in h.states("optimizer/").items() if numbers[-1]}
    is_stuck &= h.parameters.having(lambda t: t.name not in held)
    if (left_out := is_stuck & is_felt & ~(h.updates.known & is_later).any(0)).any():
        yield _not_in_optimizer(h, left_out, moves, since)


def _nothing_moves(h: History, row: int) -> Iterator[Clue]:
    gradients, updates = h.gradients["l2"][row + 1 :], h.updates["l2"][row + 1 :]
    skips = h.settings.get(STEP_SKIPPED)
    is_off = bool(h.rates) and not any(rate.values[-1] for rate in h.rates)
    is_narrow = h.parameters.having(lambda t: "16" in t.dtype).any()
    if row < 0 or (updates > 0).any() or h.loss_left() < 0.01 or (skips and skips.values[-1]):
        return
    kind, steps = "no_update", bool((updates == 0).any())
    # After some updates `endless_step` judges. Before any, this may still be a long accumulation.
    if not steps and (h.rates if row else not h.is_over and h.ticks[-1] < PASSES_IF_RUNNING):
        return
    if (gradients > 0).any():
        why = "though there are gradients"
        if steps and (is_narrow or is_off or h.ticks[row] > h.ticks[0] + 1):
            return  # its updates have become too small, which other detectors explain
    elif steps and (gradients == 0).any() and not row:
        why = "since every gradient is zero by the time that the optimizer steps"
    elif steps and not row:
        kind, why = "detached", "since no gradient reaches any of them from the loss"
    else:
        return
    yield Clue(
        kind,
        at := h.moment(h.steps[row], h.steps[max(0, row - 1)]),
        f"No parameter has changed since {at}, {why}.",
        series(h, "norm of the first parameter", h.parameters["l2"][:, 0]),
        h.parameters.tensors[0].name,
    )


def _not_in_optimizer(h: History, left_out: Mask, moves: Mask, since: Column) -> Clue:
    tensors, columns = h.parameters.tensors, np.flatnonzero(left_out).tolist()
    tensor = tensors[column := max(columns, key=lambda column: tensors[column].size)]
    at = h.onset(h.steps[since[column]], h.parameters.known[:, column])
    has_orphans = any(values[-1] for _, values in h.states("orphans/").values())
    why = ", and one holds parameters that the model has lost" * has_orphans
    # To train only a head, many scripts leave the rest out of the optimizer without freezing it.
    is_probe = columns[-1] < moves.argmax() and len(columns) >= 2 * moves.sum()
    return Clue(
        "not_in_optimizer",
        at,
        f"From {at} on, no optimizer applies the gradients of "
        f"{named(tensor, h.parameters.those(left_out))}{why}.",
        series(h, "norm of the parameter", h.parameters["l2"][:, column]),
        tensor.name,
        tensor.layer,
        is_sure=bool(has_orphans or since[column] or not is_probe or not h.loss_left() < 0.5),
    )
