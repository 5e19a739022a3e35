"""Tells apart the data sets that are evaluated one after another, for rules and for curves."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tevent._store.read.reader import RunReader
from tevent.config._naming import names_a_loss
from tevent.trials._index import Index, StepIndex
from tevent.trials._rows import TRAIN, Integers, Rows, Source

DataSet = tuple[str, int]
"""Identifies a data set by the name of a result that was saved at its end, and by how many
earlier data sets of the stretch ended with that name."""


def is_result(name: str, kind: str = "") -> bool:
    """Whether the name is that of a scalar or a metric. `Rows.where` also passes a kind."""
    return name.startswith(("scalar/", "metrics/"))


def _ends_marked(
    name: str, steps: Sequence[int], start: int, since: int, last: int
) -> Sequence[int]:
    """The `steps` of a result at which a data set ends. The stretch began after `start` and ends
    with `last`, and `since` is the last step before `steps` that has any result."""
    gaps = {b - a for a, b in itertools.pairwise(steps)}
    if gaps == {1} and (len(steps) > 2 or steps[0] - since == 1):
        return steps[-1:]
    is_progress = len(steps) > 2 and len(gaps) == 1 and steps[0] - since < 2 * min(gaps)
    # A loss at the first step is that of a data set of one batch, unless it recurs and then ceases.
    is_summary = names_a_loss(name) and (len(steps) == 1 or steps[-1] == last)
    is_opening = steps[0] - start == 1 and not is_summary
    return () if is_progress or is_opening else steps


def data_sets(results: Mapping[str, Sequence[int]], start: int, last: int) -> dict[float, DataSet]:
    """Cuts an unbroken stretch of evaluation into data sets, and returns each by its last step.

    A script or a trainer saves its results for a data set in the last step of that data set.
    Scalars that are saved at every batch mark the end by ceasing. `results` has the steps of each
    name, in the order of their first rows, and the stretch goes from after `start` to `last`.
    """
    marked = sorted({start, *itertools.chain(*results.values())})
    names = {math.inf: ""}  # the steps after the last result are a data set too
    for name, steps in results.items():
        since = marked[max(bisect.bisect_left(marked, steps[0]) - 1, 0)]
        # Other results, such as the best accuracy so far, may not be saved each time.
        is_regular = names_a_loss(name) or name.count("/") > 1
        for end in _ends_marked(name, steps, start, since, last):
            names[end] = names.get(end) or (name if is_regular else "")
    seen: Counter[str] = Counter()
    found = {}
    for cut, name in sorted(names.items()):
        found[cut] = name, seen[name]
        seen[name] += 1
    return found


class PointIndex(Index):
    """Which saved steps make one point on the axis of train steps.

    They are neighbours of one mode and `train_step`, and in an evaluation of one data set. A point
    is known by its last global step.
    """

    def __init__(self, reader: RunReader, steps: StepIndex) -> None:
        super().__init__(reader)
        self._steps = steps
        self._results: dict[str, Integers] = {}
        """The steps of evaluation and prediction at which each result was saved."""
        self._ends = np.empty(0, np.int64)
        self._own_ends: dict[str, Integers] = {}

    def _add_rows(self, after: Mapping[str, int]) -> None:
        for table in self._reader.scan(["name", "mode", "step"], after=after):
            rows = Source(self._reader).rows_of(table)
            rows = rows.take(rows.map("name", is_result) & (rows["mode"] > TRAIN))
            for name in rows.distinct("name"):
                known = self._results.get(name, self._ends[:0])
                self._results[name] = np.union1d(known, rows.named(name)["step"])
        starts, ends = self._steps.stretches()
        stretches: dict[int, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for name, steps in self._results.items():
            for at, step in zip(np.searchsorted(ends, steps).tolist(), steps.tolist(), strict=True):
                stretches[at][name].append(step)
        cuts = (
            end for at, found in stretches.items() for end in data_sets(found, starts[at], ends[at])
        )
        self._ends = np.union1d(ends, np.fromiter(filter(math.isfinite, cuts), np.int64))
        # A result that skips steps is no batch's own, and may be that of a whole data set, even
        # where its even spacing looks like notes of progress. So it is never pooled across a skip.
        self._own_ends = {}
        for name, steps in self._results.items():
            skips = (np.diff(steps) > 1) & (np.diff(self.of(steps)) == 0)
            if skips.any():
                self._own_ends[name] = np.union1d(self._ends, steps[:-1][skips])

    def of(self, steps: Integers, name: str = "") -> Integers:
        """The point of each saved global step. One name's points may be finer than the others'."""
        ends = self._own_ends.get(name, self._ends)
        return ends[np.searchsorted(ends, steps)]

    def of_rows(self, rows: Rows) -> Integers:
        """The point of each row, by its `step` and `name`."""
        points = self.of(rows["step"])
        for name in rows.distinct("name").intersection(self._own_ends):
            chosen = rows.map("name", name.__eq__)
            points[chosen] = self.of(rows["step"][chosen], name)
        return points
