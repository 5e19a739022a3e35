"""A statistic over many steps: of one name for `Tensor.series`, of many for `Trial.statistics`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevent.exceptions import ShardsMissing
from tevent.trials._reductions import COUNT_COLUMNS, columns_for
from tevent.trials._rows import Column, Rows
from tevent.trials._run import ALL_STEPS, Run, Steps, Subset, step_windows
from tevent.trials._shards import MERGED_COLUMNS

ANSWER_COLUMNS = ("name", "step", "mode_step", "worker", "writer", "seq")
"""The columns that `Rows.answers` needs."""


class Statistics(NamedTuple):
    """One statistic of many tensors over many steps, from `Trial.statistics`.

    Attributes:
        values: A float64 array, with a row for each step and a column for each name.
        steps: The steps at which any of the tensors was saved, in order.
        names: The tensors' names, sorted.
        known: A bool array like `values`. Where it is False there is no number, and `values` has
            NaN. A NaN where it is True is the tensor's own.

    Example:
        >>> found = trial.statistics("max", regex="weight|loss", steps=range(2))
        >>> found.names
        ['scalar/loss', 'weight']
        >>> found.known.tolist()
        [[True, True], [True, False]]
    """

    values: NDArray[np.float64]
    steps: NDArray[np.int64]
    names: list[str]
    known: NDArray[np.bool_]


def answering_rows(run: Run, subset: Subset, reduction: str, steps: Steps = ALL_STEPS) -> Rows:
    """One row for each step and name, with what `Rows.reduction` needs.

    A tensor whose shards are still to come is left out. One whose shards never will come raises.
    """
    joins = subset.worker is None and run.may_be_sharded()
    columns = [*ANSWER_COLUMNS, *columns_for(reduction), "nan_count", *["shard"] * joins]
    columns += [] if reduction in COUNT_COLUMNS else ["extra"]
    rows = subset.read(run, columns, steps)
    if not (joins and rows["part"].any()):
        return rows.answers(subset.step_column, joins=False)
    rows = subset.read(run, [*columns, *MERGED_COLUMNS], steps).answers(subset.step_column, joins)
    partial = rows["part"] > 0
    if lost := rows.take(partial & run.are_complete(rows["step"])):
        raise ShardsMissing(lost.text("name", 0), int(lost[subset.step_column][0]), subset.mode)
    return rows.take(~partial)


def statistics(run: Run, subset: Subset, reduction: str, global_steps: Column) -> Statistics:
    """Fills the result one window of rows at a time. The names of `subset` must be sorted."""
    places = {name: at for at, name in enumerate(subset.names or ())}
    bounds = global_steps.min(initial=np.iinfo(np.int64).max), global_steps.max(initial=-1)
    steps = np.empty(0, np.int64)
    for rows in subset.scan(run, ["step", subset.step_column], bounds):
        steps = np.union1d(steps, rows[subset.step_column][np.isin(rows["step"], global_steps)])

    shape = len(steps), len(places)
    found = Statistics(np.full(shape, np.nan), steps, list(places), np.zeros(shape, bool))
    for window in step_windows([run], subset.names, bounds):
        rows = answering_rows(run, subset, reduction, window)
        rows = rows.take(np.isin(rows["step"], global_steps))
        cells = np.searchsorted(steps, rows[subset.step_column]), rows.map("name", places.get, int)
        found.values[cells], found.known[cells] = rows.reduction(reduction)
    return found
