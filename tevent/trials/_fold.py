"""Running sums and extremes, for reading a run in pieces without keeping its rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._store.read import summaries

NEVER = summaries.NEVER
"""The initial value of a running minimum of steps. It stays in a cell that gets no step."""


class Fold:
    """One running result in each of any number of cells, which are numbered from 0."""

    def __init__(self, operation: np.ufunc, initial: float) -> None:
        self._operation, self._initial = operation, initial
        self.results = np.full(0, initial)
        """The result in each cell, at least up to the last one that was added to."""

    def first(self, count: int) -> NDArray[Any]:
        """A view of the first `count` cells."""
        if (missing := count - len(self.results)) > 0:
            self.results = np.append(self.results, np.full(missing, self._initial))
        return self.results[:count]

    def add(self, cells: NDArray[Any], values: Any) -> None:
        with np.errstate(all="ignore"):
            self._operation.at(self.first(cells.max(initial=-1) + 1), cells, values)
