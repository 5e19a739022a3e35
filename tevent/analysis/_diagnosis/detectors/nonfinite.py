"""Words what the search for NaN and Inf has found as a clue."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Moment
from tevent.analysis._nonfinite import Examination


def find(found: Examination, h: History) -> Iterator[Clue]:
    if first := found.first:
        steps, sizes = np.array([*first.history], float).reshape(-1, 2).T
        evidence = series(
            h, "largest magnitude", sizes, steps.astype(int), nan_count=first.nan_count
        )
        # A run without layers has only the name to go by.
        layer = first.module and h.run.layers().get(first.name, (first.module,))[0]
        at = Moment(first.step, first.train_step, first.step)
        yield Clue(
            "nonfinite",
            at,
            first.headline,
            evidence,
            first.name,
            None if first.kind == "loss" else layer or None,
            worker=first.worker,
        )
    elif found.unrecorded:
        at = h.moment(min((made.step for made in found.captures), default=h.span[1]))
        loss = (
            series(h, "training loss", h.losses[0])
            if h.losses
            else series(h, "", np.zeros(0), h.steps[:0])
        )
        yield Clue("nonfinite", at, found.unrecorded[0], loss)
