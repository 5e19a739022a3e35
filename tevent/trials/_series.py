"""A statistic over many steps: of one name for `Tensor.series`, of many for `Trial.statistics`."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevent.config._naming import HAND_SAVED_KINDS
from tevent.exceptions import ShardsMissing, SMDebugValueError, TeventWarning
from tevent.trials._reductions import COUNT_COLUMNS, columns_for
from tevent.trials._rows import BATCH_KINDS, NONFINITE_COUNTS, Column, Rows
from tevent.trials._run import ALL_STEPS, Run, Steps, Subset, step_windows
from tevent.trials._shards import MERGED_COLUMNS

ANSWER_COLUMNS = ("name", "kind", "step", "mode_step", "worker", "writer", "seq")
"""The columns that `Rows.answers` needs; and the `MERGED_COLUMNS` where rows are merged."""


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


def counts_train_steps(run: Run, axis: str) -> bool:
    """Whether the user's `axis` is `train_step`, and the run has it. If it has not, this warns."""
    if axis not in ("step", "train_step"):
        raise SMDebugValueError(f'axis is "step" or "train_step", not {axis!r}')
    if axis == "train_step" and not run.steps.has_train_steps:
        lack = f"{run.url} has steps that were stored without a train_step; global steps stand in"
        warnings.warn(lack, TeventWarning, stacklevel=3)
        return False
    return axis == "train_step"


def answering_rows(
    run: Run, subset: Subset, reduction: str, steps: Steps = ALL_STEPS, by_train_step: bool = False
) -> Rows:
    """One row for each step and name, with what `Rows.reduction` needs. With `by_train_step` it is
    one for each point of `Run.points`, and the column "point" says which.

    A tensor whose shards are still to come, or were thinned, is left out. Any other lack raises.
    """
    joins = subset.worker is None and run.may_be_sharded()
    columns = [*ANSWER_COLUMNS, *columns_for(reduction), *NONFINITE_COUNTS, *["shard"] * joins]
    columns += [] if reduction in COUNT_COLUMNS else ["extra"]
    rows = subset.read(run, columns, steps)
    joins = joins and bool(rows["part"].any())
    if joins or by_train_step or rows.unreplaced()["turn"].any():
        rows = subset.read(run, [*columns, *MERGED_COLUMNS], steps)
    rows = rows.answers("step" if by_train_step else subset.step_column, joins)
    if joins:
        partial = rows["part"] > 0
        lost = rows.take(partial & run.are_complete(rows["step"]))
        if lost := lost.take(~run.thinned_out(lost)):
            raise ShardsMissing(lost.text("name", 0), int(lost[subset.step_column][0]), subset.mode)
        rows = rows.take(~partial)
    if not by_train_step:
        return rows
    rows = rows.replacing({"point": run.points.of_rows(rows)})
    stays = rows.where(pools_across_steps) & rows["counted"]
    stays[rows.groups("point", "name")[1]] = True
    return rows.take(stays).merged("point", "name")


def pools_across_steps(name: str, kind: str) -> bool:
    """What a script saves at one step does not replace what it saved at another."""
    return kind in (*BATCH_KINDS, *HAND_SAVED_KINDS)


def statistics(
    run: Run, subset: Subset, reduction: str, global_steps: Column, by_train_step: bool
) -> Statistics:
    """Fills the result one window of rows at a time. The names of `subset` must be sorted."""
    places = {name: at for at, name in enumerate(subset.names or ())}
    bounds = global_steps.min(initial=np.iinfo(np.int64).max), global_steps.max(initial=-1)

    def keys(rows: Rows) -> Column:
        return run.points.of_rows(rows) if by_train_step else rows[subset.step_column]

    known_keys = np.empty(0, np.int64)
    for rows in subset.scan(run, ["step", subset.step_column, *["name"] * by_train_step], bounds):
        known_keys = np.union1d(known_keys, keys(rows)[np.isin(rows["step"], global_steps)])

    steps = run.steps.train_steps(known_keys) if by_train_step else known_keys
    shape, done = (len(steps), len(places)), -1.0
    found = Statistics(np.full(shape, np.nan), steps, list(places), np.zeros(shape, bool))
    for first, last in step_windows([run], subset.names, bounds):
        if by_train_step:  # a window must not end within a point
            first, last = max(first, done + 1), run.points.of(np.array([last]))[0]
        rows = answering_rows(run, subset, reduction, (first, done := last), by_train_step)
        rows = rows.take(np.isin(rows["step"], global_steps))
        cells = np.searchsorted(known_keys, keys(rows)), rows.map("name", places.get, int)
        found.values[cells], found.known[cells] = rows.reduction(reduction)
    return found
