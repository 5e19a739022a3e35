"""Long series thinned to a few cells, without losing an extreme or a non-finite value."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tevent.trials._fold import NEVER, Fold
from tevent.trials._reductions import Floats
from tevent.trials._rows import Column, Integers, Mask

BLOCKS = "▁▂▃▄▅▆▇█"
ASCII_BLOCKS = "_.-:=+*#"
NONFINITE_MARK = "!"
_DIP_FACTOR = 2  # at 1, plain noise would flip between the two and look like bumps


@dataclass(frozen=True)
class Trend:
    """One series. `low`, `high` and `peak` are NaN in a cell that holds no finite value."""

    low: Floats
    high: Floats
    peak: Floats
    """`high`, unless `low` lies much further from the cell's mean."""
    nonfinite: Mask

    def sparkline(self, blocks: str = BLOCKS) -> str:
        """One character for each cell. A cell in which nothing was saved is blank."""
        top = len(blocks) - 1
        return "".join(
            NONFINITE_MARK if bad else " " if math.isnan(height) else blocks[round(height * top)]
            for height, bad in zip(heights(self.peak).tolist(), self.nonfinite, strict=True)
        )


def heights(values: Floats) -> Floats:
    """Scales the values so that the least is 0 and the greatest is 1. NaN stays NaN."""
    finite = values[np.isfinite(values)]
    if not finite.size or finite.min() == finite.max():
        return values * 0
    scale = np.abs(finite).max()  # the plain difference may overflow
    low, high = finite.min() / scale, finite.max() / scale
    return np.asarray((values / scale - low) / (high - low))


class Trends:
    """Any number of series over the same `steps`, in memory that does not grow with the rows."""

    def __init__(self, steps: Integers, most_cells: int) -> None:
        self._steps, self._cells = steps, max(min(most_cells, len(steps)), 1)
        self._low, self._high = Fold(np.fmin, np.nan), Fold(np.fmax, np.nan)
        self._total, self._count, self._nonfinite = (Fold(np.add, 0.0) for _ in range(3))

    def add(self, series: Integers, steps: Integers, values: Floats, known: Mask) -> None:
        """Adds points. `series` has the number, from 0, of the series that each belongs to."""
        cells, finite = self._cells_of(series, steps), known & np.isfinite(values)
        self._nonfinite.add(cells[known & ~finite], 1.0)
        cells, values = cells[finite], values[finite]
        for fold in (self._low, self._high, self._total):
            fold.add(cells, values)
        self._count.add(cells, 1.0)

    def add_cells(self, series: Integers, steps: Integers, summed: Column) -> None:
        """Adds the cells of a summary, each at one step."""
        cells = self._cells_of(series, steps)
        folds = {"low": self._low, "high": self._high, "total": self._total, "count": self._count}
        for name, fold in folds.items():
            fold.add(cells, summed[name].astype(float))
        self._nonfinite.add(cells[summed["first_nonfinite"] != NEVER], 1.0)

    def _cells_of(self, series: Integers, steps: Integers) -> Integers:
        places = np.minimum(np.searchsorted(self._steps, steps), len(self._steps) - 1)
        return np.asarray(series * self._cells + places * self._cells // len(self._steps))

    def of(self, series: int) -> Trend:
        folds = self._low, self._high, self._total, self._count, self._nonfinite
        end = (series + 1) * self._cells
        low, high, total, count, nonfinite = (fold.first(end)[-self._cells :] for fold in folds)
        with np.errstate(all="ignore"):
            mean = total / count
            peak = np.where(mean - low > _DIP_FACTOR * (high - mean), low, high)
        return Trend(low, high, peak, nonfinite > 0)
