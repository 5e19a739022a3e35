"""Whether two recorded tensors are close, told from their rows where those suffice."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tevent.trials._rows import Column, Mask, Rows

_EXTREMES, _AVERAGES = ("min", "max"), ("mean", "abs_mean", "std")
_STATISTICS_ERROR = 2e-6
COMPARED = ("numel", "nan_count", "posinf_count", "neginf_count", "digest", *_EXTREMES, *_AVERAGES)

Columns = Rows | dict[str, Column]


@dataclass(frozen=True)
class Tolerance:
    """As in `numpy.allclose`."""

    rtol: float
    atol: float
    equal_nan: bool

    def settle(self, a: Columns, b: Columns) -> tuple[Mask, Mask, Column]:
        """For each pair of rows: whether the tensors are surely close, whether they are surely not,
        and by how much some element differs at least."""
        largest = np.fmax(np.abs(b["min"]), np.abs(b["max"]))
        extremes, averages = (
            np.fmax.reduce([np.abs(a[column] - b[column]) for column in columns])
            for columns in (_EXTREMES, _AVERAGES)
        )
        gaps = np.fmax(extremes, averages - _STATISTICS_ERROR * largest)
        apart = gaps > self.atol + self.rtol * largest
        for count in COMPARED[:4]:
            apart |= a[count] != b[count]
        if not self.equal_nan:
            apart |= a["nan_count"] > 0
        same = (a["digest"] == b["digest"]) & (a["digest"] != 0)
        same |= (a["min"] == a["max"]) & (b["min"] == b["max"]) & (extremes == 0)
        return same & ~apart, apart, gaps

    def compare(self, a: Column, b: Column) -> tuple[bool, float]:
        """Whether the values are close, and their largest difference."""
        if a.shape != b.shape:
            return False, np.nan
        close = np.allclose(a, b, self.rtol, self.atol, self.equal_nan)
        return close, float(np.fmax.reduce(np.abs(np.subtract(a, b, dtype=np.float64)), axis=None))
