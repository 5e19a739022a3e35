"""Cuts a run's saved steps into chunks whose rows fit in memory."""

from collections.abc import Iterator

import numpy as np

from tevent.trials._run import Run

_CHUNK_ROWS = 1 << 18


def chunks(run: Run, start: int, end: float) -> Iterator[list[int]]:
    """The saved global steps from `start` up to `end`. If there are none, one empty chunk."""
    saved = run.saved_steps()
    rows_per_step = max(1, run.row_count() // max(1, len(saved)))
    size = max(1, _CHUNK_ROWS // rows_per_step)
    steps = saved[np.searchsorted(saved, start) : np.searchsorted(saved, end)]
    return (steps[at : at + size].tolist() for at in range(0, max(1, len(steps)), size))
