"""Compares the workers' copies of each parameter, or of each shard of one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tevent.trials._rows import Rows

_EXACT = ("numel", "zero_count", "nan_count", "min", "max")
_ROUNDING = 1e-5


class Replicas:
    """`rows` has at most one row for each step, worker and name.

    Attributes:
        differs: Whether each row's copies are not all the same.
        settled: How many rows are known to equal their copies, or to differ from one.
        unsettled_names: The numbers of the names that agree in their statistics, but lack digests.
    """

    def __init__(self, rows: Rows) -> None:
        group, last = rows.groups("step", "name", "part")
        digested = np.bincount(group, rows["digest"] == 0) == 0
        # Without digests, the statistics that are exact can still prove a difference.
        marks = [np.where(digested[group], rows["digest"], 0)]
        marks += [np.nan_to_num(rows[column]) for column in _EXACT]
        # So can sums that lie further apart than rounding on another processor would put them.
        size = np.nan_to_num(rows["l2"] / np.sqrt(rows["numel"]))
        for sums in (size, np.nan_to_num(rows["mean"])):
            marks.append(np.abs(sums - sums[last][group]) > _ROUNDING * size)
        odd = np.logical_or.reduce([mark != mark[last][group] for mark in marks])
        differs, replicated = np.bincount(group, odd) > 0, np.bincount(group) > 1
        self._rows, self._group, self._marks, self.differs = rows, group, marks, differs[group]
        self.settled = int((replicated & (digested | differs))[group].sum())
        self.unsettled_names = np.unique(rows["name"][last[replicated & ~digested & ~differs]])

    def outliers(self) -> Iterator[tuple[int, str, int, int]]:
        """Each row outside the majority, with a worker of that majority, and the numbers of
        workers and of versions."""
        copies: dict[int, dict[int, tuple[object, ...]]] = {}
        for at in np.flatnonzero(self.differs).tolist():
            copies.setdefault(self._group[at], {})[at] = tuple(mark[at] for mark in self._marks)
        for versions in copies.values():
            counts = Counter(versions.values())
            usual = counts.most_common(1)[0][0]
            worker = self._rows.text("worker", next(at for at, v in versions.items() if v == usual))
            for at in (at for at, version in versions.items() if version != usual):
                yield at, worker, len(versions), len(counts)
