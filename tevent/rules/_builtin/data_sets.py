"""Tells where, in an unbroken stretch of evaluation, one data set ends and the next begins.

A script or a trainer saves its results for a data set when it is through with it, and they lie in
that evaluation's last step. Scalars that are saved at every batch mark its end by ceasing.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from tevent.config._naming import names_a_loss

DataSet = tuple[str, int]
"""Identifies a data set by the name of a result that was saved at its end, and by how many
earlier data sets of the stretch ended with that name."""

UNNAMED: DataSet = "", 0


def is_result(name: str, kind: str = "") -> bool:
    """Goes by the name alone. It takes a kind so that `Rows.where` can call it."""
    return name.startswith(("scalar/", "metrics/"))


def _ends_marked(name: str, steps: Sequence[int], start: int, since: int) -> Sequence[int]:
    """Those of a result's `steps` at which a data set ends. The stretch began after `start`, and
    `since` is the last step before `steps` that has any result."""
    gaps = {b - a for a, b in itertools.pairwise(steps)}
    if gaps == {1} and (len(steps) > 2 or steps[0] - since == 1):
        return steps[-1:]
    is_progress = len(steps) > 2 and len(gaps) == 1 and steps[0] - since < 2 * min(gaps)
    is_opening = steps[0] - start == 1 and (len(steps) > 1 or not names_a_loss(name))
    return () if is_progress or is_opening else steps


def data_sets(results: Mapping[str, Sequence[int]], start: int) -> dict[int, DataSet]:
    """Each data set by its last step, ascending. `results` has the steps of each name, in the order
    of their first rows, and the stretch began after the step `start`."""
    marked = sorted({start, *itertools.chain(*results.values())})
    names: dict[int, str] = {}
    for name, steps in results.items():
        since = marked[max(bisect.bisect_left(marked, steps[0]) - 1, 0)]
        # Other results, such as the best accuracy so far, may not be saved each time.
        is_regular = names_a_loss(name) or name.count("/") > 1
        for end in _ends_marked(name, steps, start, since):
            names[end] = names.get(end) or (name if is_regular else "")
    seen: Counter[str] = Counter()
    found = {}
    for end, name in sorted(names.items()):
        found[end] = name, seen[name]
        seen[name] += 1
    return found
