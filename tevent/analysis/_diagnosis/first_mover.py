"""Which layer went astray before the loss did."""

from __future__ import annotations

import numpy as np

from tevent.analysis._diagnosis.changes import median
from tevent.analysis._diagnosis.finding import named
from tevent.analysis._diagnosis.history import History
from tevent.trials._descriptions import counted
from tevent.trials._rows import Column

_LEAD, _FEWEST = 32, 8  # steps: the longest lead, and the fewest that show what is usual


def _distances(norms: Column) -> Column:
    """How far each norm lies from those of the first half. Beyond 1 is more than noise and
    ordinary learning explain."""
    logs = np.log(norms + 1e-30)
    earlier, later = np.array_split(base := logs[: max(_FEWEST, len(logs) // 2)], 2)
    usual = median(later)
    spread = np.fmax(6 * median(np.abs(base - usual)), 5 * np.abs(usual - median(earlier)))
    return np.asarray((logs - usual) / np.fmax(np.log(2.5), spread))


def first_mover(h: History, step: int) -> tuple[str | None, int, str]:
    """The layer whose tensors left their usual range first, and stayed out of it up to this step;
    by how many steps; and a clause that says so. It takes a record of the steps before."""
    end, best = int(np.searchsorted(h.steps, step, "right")), -1
    found: tuple[str | None, int, str] = None, 0, ""
    grids = h.parameters, h.outputs, h.updates, h.gradients
    for what, grid in zip(("weights", "output", "update", "gradient"), grids, strict=True):
        rows = np.flatnonzero(grid.known[:end].any(1))[-2 * _LEAD :]
        if len(rows) <= _FEWEST or step - h.steps[rows[-1]] > _FEWEST:
            continue
        distances = _distances(grid["l2"][rows])
        lengths = np.cumprod(np.abs(distances[::-1]) > 1, 0).sum(0)
        if not (length := lengths.max()):
            continue
        # An error spreads to all later outputs, and to all gradients, where it is then smaller.
        sizes = 1 if what == "output" else np.abs(distances[-length])
        tensor = grid.tensors[int(np.where(lengths == length, sizes, 0).argmax())]
        if (
            best
            < (lead := int(h.ticks[end - 1] - h.ticks[rows[-length]] + step - h.steps[end - 1]))
            <= _LEAD
        ):
            when = f"{counted(lead, 'step')} earlier" if lead else "in that step"
            best, found = (
                lead,
                (tensor.layer, lead, f"; the {what} of {named(tensor)} moved first, {when}"),
            )
    return found
