"""Long series thinned to a few cells, without losing an extreme or a non-finite value."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from tevent.trials._imported import Flags
from tevent.trials._index import Integers
from tevent.trials._reductions import Floats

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
    nonfinite: Flags

    def sparkline(self, blocks: str = BLOCKS) -> str:
        """A cell in which nothing was saved is blank."""
        top = len(blocks) - 1
        return "".join(
            NONFINITE_MARK if bad else " " if math.isnan(height) else blocks[round(height * top)]
            for height, bad in zip(heights(self.peak).tolist(), self.nonfinite, strict=True)
        )


def heights(values: Floats) -> Floats:
    """From 0 at the least to 1 at the greatest. NaN stays."""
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
        self._low, self._high, self._total, self._count = np.empty((4, 0))
        self._nonfinite = np.empty(0, bool)

    def add(self, series: Integers, steps: Integers, values: Floats, known: Flags) -> None:
        """`series` numbers the series from 0."""
        if (missing := (series.max(initial=-1) + 1) * self._cells - len(self._low)) > 0:
            self._low, self._high = (
                np.pad(extremes, (0, missing), constant_values=np.nan)
                for extremes in (self._low, self._high)
            )
            self._total, self._count, self._nonfinite = (
                np.pad(sums, (0, missing)) for sums in (self._total, self._count, self._nonfinite)
            )
        places = np.minimum(np.searchsorted(self._steps, steps), len(self._steps) - 1)
        cells = series * self._cells + places * self._cells // len(self._steps)
        finite = known & np.isfinite(values)
        self._nonfinite[cells[known & ~finite]] = True
        cells, values = cells[finite], values[finite]
        with np.errstate(all="ignore"):
            np.fmin.at(self._low, cells, values)
            np.fmax.at(self._high, cells, values)
            self._total += np.bincount(cells, values, len(self._total))
        self._count += np.bincount(cells, minlength=len(self._count))

    def of(self, series: int) -> Trend:
        cells = slice(series * self._cells, (series + 1) * self._cells)
        low, high = self._low[cells], self._high[cells]
        with np.errstate(all="ignore"):
            mean = self._total[cells] / self._count[cells]
            peak = np.where(mean - low > _DIP_FACTOR * (high - mean), low, high)
        return Trend(low, high, peak, self._nonfinite[cells])
