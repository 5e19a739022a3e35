"""One name's history in a run."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tevent._core.extras import EXTRA_REDUCTIONS, extra_reductions
from tevent._store.read.reader import Removed
from tevent._store.read.values import VALUE_COLUMNS, has_value
from tevent.config._modes import ModeKeys, checked_mode
from tevent.config._spelling import did_you_mean
from tevent.exceptions import (
    InvalidWorker,
    ShapeUnavailableForStep,
    ShardsMissing,
    SMDebugNotImplementedError,
    SMDebugTypeError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailableForStep,
    TeventWarning,
)
from tevent.trials import _reductions, _shards
from tevent.trials._index import Position
from tevent.trials._notebook import tensor_html
from tevent.trials._reductions import COUNT_COLUMNS, Floats
from tevent.trials._rows import Integers, Mask
from tevent.trials._run import FROZEN, Run, StepState, Subset
from tevent.trials._series import (
    ANSWER_COLUMNS,
    answering_rows,
    counts_train_steps,
    pools_across_steps,
)

GLOBAL = ModeKeys.GLOBAL
Parts = list[dict[str, Any]]


class _Gone(TensorUnavailableForStep):
    """A compaction has removed what was asked for."""


class Tensor:
    """One name's history in a run. `Trial.tensor` gives it.

    Step numbers are those of `mode`. GLOBAL, the default, means any mode, by global step. `worker`
    defaults to the first, in alphabetical order, that saved the tensor at the step; but the shards
    of a distributed tensor answer as one. A reduction covers all of a step's micro-batches of a
    loss, input or output. Otherwise, where a step holds the name twice, the last row answers.
    The examples use the run that `Trial` describes.

    Args:
        name: The tensor's name.
        trial: The trial that holds it.

    Example:
        >>> trial.tensor("weight").steps()
        [0, 2, 4]
    """

    def __init__(self, name: str, trial: Any) -> None:
        self.name = name
        self.trial = trial

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} of {self.trial.name!r}>"

    def _repr_html_(self) -> str:
        return tensor_html(self._run.refresh(), self.trial.name, self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.trial.tensor, (self.name,)

    @property
    def _run(self) -> Run:
        run: Run = self.trial._run
        return run

    @property
    def layer(self) -> str | None:
        """The path of the tensor's module in its model, which is "" for the model itself.

        It is None for a loss module's tensors, for those saved by hand, and in older runs.
        """
        return self._run.refresh().layers().get(self.name, (None, None))[0]

    @property
    def layer_type(self) -> str | None:
        """The class of the tensor's module, such as `ReLU`; None where that was not recorded."""
        return self._run.refresh().layers().get(self.name, (None, None))[1]

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        """The steps at which the tensor was saved, in order.

        Args:
            mode: The mode whose steps are listed, by its own numbers.
            show_incomplete_steps: Whether to list steps that some worker has not ended.

        Example:
            >>> trial.tensor("scalar/loss").steps(tevent.modes.EVAL)
            [0]
        """
        self._run.refresh()
        steps, global_steps = self._recorded(checked_mode(mode), None)
        if not show_incomplete_steps:
            steps = steps[self._run.are_complete(global_steps)]
        return list(steps.tolist())

    def _recorded(self, mode: ModeKeys, worker: str | None) -> tuple[Integers, Integers]:
        """As `Positions.steps`, without the steps at which some shards were thinned."""
        run = self._run
        steps, saved = run.positions(self.name).steps(mode, worker)
        if worker is None and len(run.workers()) > 1 and self._thinned(saved, None).any():
            rows = run.read([*ANSWER_COLUMNS, *_shards.MERGED_COLUMNS, "shard"], [self.name])
            whole = np.isin(saved, run.without_thinned_shards(rows)["step"])
            return steps[whole], saved[whole]
        return steps, saved

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The saved steps up to and including `step`.

        Args:
            step: The last step that may be listed.
            n: How many of the last ones to list. None lists all.
            mode: The mode that counts the steps.

        Example:
            >>> trial.tensor("weight").prev_steps(4, 2)
            [2, 4]
        """
        steps = [saved for saved in self.steps(mode) if saved <= step]
        return steps[-n:] if n else steps

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        """The workers that saved the tensor at a step, in alphabetical order.

        Args:
            step_num: The step.
            mode: The mode that counts it.

        Raises:
            TensorUnavailableForStep: If none did.

        Example:
            >>> trial.tensor("weight").workers(0)
            ['worker_0']
        """
        positions = self._run.refresh().positions_near(self.name, step_num, checked_mode(mode))
        if position := positions.find(step_num, checked_mode(mode)):
            return list(positions.peers(position))
        absence = TensorUnavailableForStep(self.name, step_num, mode)
        raise self._explained(absence, step_num, mode, None)

    def value(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> NDArray[Any]:
        """The tensor at a step: a fresh array, bit for bit as it was recorded.

        Args:
            step_num: The step.
            mode: The mode that counts it.
            worker: The worker whose tensor, or shard, is wanted.

        Raises:
            TensorUnavailableForStep: If the step was saved without the tensor, with its statistics
                alone, or (`ShardsMissing`) with only some of its shards. It says so if a budget
                left the tensor out.
            StepUnavailable: If the step was skipped, or the job ended before it.
            StepNotYetAvailable: If the step may still come.
            InvalidWorker: If that worker did not save the tensor at the step.
            DamagedRunError: If the stored bytes are missing or have changed.

        Example:
            >>> trial.tensor("weight").value(2).tolist()
            [2.0, -4.0]
        """
        self._run.refresh()
        return self._value(step_num, mode, worker)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        """`value` at every step that has ended, by step. It raises as `value` does.

        Args:
            mode: The mode whose steps are read.
            worker: The worker whose tensors, or shards, are wanted.

        Example:
            >>> trial.tensor("weight").values()[4].tolist()
            [4.0, -8.0]
        """
        found = {}
        for step in self._ended(mode, worker):
            with contextlib.suppress(_Gone):
                found[step] = self._value(step, mode, worker)
        return found

    def _ended(self, mode: ModeKeys, worker: str | None) -> list[int]:
        check_worker(self._run.refresh(), worker)
        steps, global_steps = self._recorded(checked_mode(mode), worker)
        return list(steps[self._run.are_complete(global_steps)].tolist())

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        """The tensor's shape at a step. It needs no kept values.

        Args:
            step_num: The step.
            mode: The mode that counts it.
            worker: For a distributed tensor, the worker whose shard's shape is wanted.

        Raises:
            ShapeUnavailableForStep: If the step was saved without the tensor.

        Example:
            >>> trial.tensor("weight").shape(0)
            (2,)
        """
        self._run.refresh()
        position = self._find(step_num, mode, worker, ShapeUnavailableForStep)
        row = self._read(position, ["shape", "shard"])
        if row["shard"] and worker is None:
            return tuple(row["shard"]["global_shape"])
        if row["shape"] == [-1]:  # imported from smdebug, which did not save it
            raise ShapeUnavailableForStep(self.name, step_num, mode)
        return tuple(row["shape"])

    def shapes(
        self, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[int, tuple[int, ...]]:
        """`shape` at every step that has ended, by step.

        Args:
            mode: The mode whose steps are read.
            worker: For a distributed tensor, the worker whose shard's shapes are wanted.

        Example:
            >>> trial.tensor("weight").shapes()
            {0: (2,), 2: (2,), 4: (2,)}
        """
        return {step: self.shape(step, mode, worker) for step in self._ended(mode, worker)}

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> np.float64:
        """A reduction at one step, as NumPy would give it: one NaN in the tensor makes it NaN.

        Args:
            step_num: The step.
            reduction_name: `min`, `max`, `mean`, `std`, `variance`, `sum`, `prod`, `median`, `l1`
                or `l2`, with or without `abs_` before it.
            mode: The mode that counts the step.
            worker: The worker whose tensor, or shard, is reduced.
            abs: Whether to reduce the elements' magnitudes.

        Raises:
            TensorUnavailableForStep: For `prod`, `median`, `abs_std` or `abs_variance`, if neither
                they nor the values were kept. Other errors are those of `value`.

        Example:
            >>> float(trial.tensor("weight").reduction_value(2, "max", abs=True))
            4.0
        """
        name = _reductions.stored_name(reduction_name, abs)
        self._run.refresh()
        return self._reduction([step_num], name, mode, worker)

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], np.float64]:
        """The reductions that the `ReductionConfig` asked for, by `(reduction_name, abs)`.

        A median of several micro-batches or shards needs their values. If those were not kept, it
        is left out with a warning.

        Args:
            step_num: The step.
            mode: The mode that counts it.
            worker: The worker whose tensor, or shard, is reduced.

        Example:
            >>> trial.tensor("weight").reduction_values(2)  # this run asked for none
            {}
        """
        self._run.refresh()
        names = self._read(self._find(step_num, mode, worker), ["reductions"])["reductions"]
        values = {}
        for name in names:
            try:
                values[name] = self._reduction([step_num], name, mode, worker)
            except ShardsMissing:
                raise
            except TensorUnavailableForStep:
                warnings.warn(f"{self._unpooled(name)}; it is left out", TeventWarning, 2)
        return {(n.removeprefix("abs_"), n.startswith("abs_")): x for n, x in values.items()}

    def series(
        self,
        reduction_name: str = "mean",
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        *,
        axis: str = "step",
    ) -> tuple[Integers, Floats]:
        """A reduction or count at every step that has arrived, whether it has ended or not.

        Args:
            reduction_name: One that `reduction_value` takes, or `numel`, `nan_count`,
                `posinf_count`, `neginf_count` or `zero_count`.
            mode: The mode whose steps are read, by its own numbers.
            worker: The worker whose tensors, or shards, are reduced.
            axis: `"train_step"` numbers the points by the training iterations that were complete,
                in any mode. The batches of one data set's evaluation are then one point.

        Returns:
            Two arrays of one length: the steps, and the float64 number at each.

        Example:
            >>> steps, means = trial.tensor("weight").series("abs_mean")
            >>> steps.tolist(), means.tolist()
            ([0, 2, 4], [0.0, 3.0, 6.0])
        """
        name = _reductions.stored_name(reduction_name, counts=True)
        run, subset = self._run.refresh(), Subset([self.name], checked_mode(mode), worker)
        check_worker(run, worker)
        by_train_step = counts_train_steps(run, axis)
        rows = answering_rows(run, subset, name, by_train_step=by_train_step)
        values, known = rows.reduction(name)
        self._refuse_strings(name != "numel" and "string" in rows.distinct("dtype"))
        if name not in COUNT_COLUMNS and not known.all():  # kept values may answer; else it raises
            own, saved = run.positions(self.name).steps(mode, worker)
            points = run.points.of(saved, self.name) if by_train_step else saved
            for at in np.flatnonzero(~known).tolist():
                pooled = [rows[subset.step_column][at]]
                if by_train_step and pools_across_steps(self.name, rows.text("kind", at)):
                    pooled = own[points == rows["point"][at]].tolist()
                values[at] = self._reduction(list(map(int, pooled)), name, mode, worker)
        steps = rows[subset.step_column if axis == "step" else "step"]
        return run.steps.train_steps(steps) if by_train_step else steps, values

    def step(self, *args: object, **kwargs: object) -> NoReturn:
        """smdebug's internal method, which has no counterpart.

        Args:
            *args: Ignored.
            **kwargs: Ignored.

        Raises:
            SMDebugNotImplementedError: Always.
        """
        raise SMDebugNotImplementedError("Tensor.step() does not exist; use value() or steps()")

    def _refuse_strings(self, holds_strings: bool) -> None:
        if holds_strings:
            raise SMDebugTypeError(f"{self.name!r} holds strings, which have no statistics")

    def _value(self, step: int, mode: ModeKeys, worker: str | None) -> NDArray[Any]:
        return self._assembled(self._parts(step, mode, worker, VALUE_COLUMNS), step, mode)

    def _assembled(self, parts: Parts, step: int, mode: ModeKeys) -> NDArray[Any]:
        read = self._run.value
        with contextlib.suppress(Removed):
            if all(map(has_value, parts)):
                return _shards.assembled(parts, read) if parts[0].get("shard") else read(parts[0])
            is_old = parts[0]["step"] < self._run.reader.compaction().values_before
            if not is_old or any(part["digest"] is None for part in parts):
                raise TensorUnavailableForStep(self.name, step, mode, has_reductions=True)
        gone = _Gone(self.name, step, mode, has_reductions=True)
        gone.args = (
            f"retention has removed the values of {self.name!r} at step {step} of mode {mode.name}",
        )
        raise gone

    def _reduction(
        self, steps: list[int], name: str, mode: ModeKeys, worker: str | None
    ) -> np.float64:
        """One reduction over all the micro-batches of these steps."""
        columns = [*_reductions.columns_for(name), *_shards.MERGED_COLUMNS * (len(steps) > 1)]
        batches = [parts for step in steps for parts in self._batches(step, mode, worker, columns)]
        row, *others = rows = [row for parts in batches for row in parts]
        self._refuse_strings(row["dtype"] == "string")
        if _reductions.is_imported(row["dtype"]):
            return self._imported_reduction(steps[-1], name, mode, worker)
        if name not in EXTRA_REDUCTIONS:
            integers = _reductions.is_integer_dtype(rows[-1]["dtype"])
            whole = _shards.merged_row(rows) if others else row
            return np.float64(_reductions.from_columns(name, whole, integers))
        saved = _shards.merged_extra(name, rows) if others else dict(row["extra"] or ())
        if name not in saved:
            stored = [p for step in steps for p in self._batches(step, mode, worker, VALUE_COLUMNS)]
            if others and not all(has_value(part) for parts in stored for part in parts):
                error = TensorUnavailableForStep(self.name, steps[-1], mode, has_reductions=True)
                error.args = (f"at step {steps[-1]} of mode {mode.name}, {self._unpooled(name)}",)
                raise error
            values = [self._assembled(parts, steps[-1], mode).ravel() for parts in stored]
            saved = extra_reductions(np.concatenate(values), [name])
        return np.float64(saved[name])  # which makes NaN of a null

    def _unpooled(self, name: str) -> str:
        return (
            f"the {name} of {self.name!r} over several batches or shards needs their values, "
            "which ReductionConfig(save_raw_tensor=True) keeps"
        )

    def _batches(
        self, step: int, mode: ModeKeys, worker: str | None, columns: Sequence[str]
    ) -> list[Parts]:
        """As `_parts`, for each of the step's micro-batches that a reduction covers."""
        last, position = self._parts(step, mode, worker, columns), self._find(step, mode, worker)
        if not self._run.positions_near(self.name, step, mode).is_repeat(position):
            return [last]
        columns = [*columns, *ANSWER_COLUMNS, *_shards.MERGED_COLUMNS, "shard"]
        rows = Subset([self.name], mode).read(self._run, columns, (position.step, position.step))
        if not (joins := bool(last[0].get("shard"))):
            rows = rows.take(rows.map("writer", position.writer.__eq__))
        rows = rows.sorted(rows.ranks("worker"), rows["seq"]).unreplaced()
        turns = (rows.take(rows["turn"] == turn) for turn in np.unique(rows["turn"]))
        batches = [turn.arrow().to_pylist() for turn in turns]
        if not joins:
            return [[{**row, "shard": None}] for (row,) in batches]
        if all(batches := list(map(_shards.covering, batches))):
            return batches
        raise ShardsMissing(self.name, step, mode)

    def _imported_reduction(
        self, step: int, name: str, mode: ModeKeys, worker: str | None
    ) -> np.float64:
        saved = dict(self._read(self._find(step, mode, worker), ["extra"])["extra"] or ())
        if name in saved:
            return np.float64(saved[name])
        error = TensorUnavailableForStep(self.name, step, mode, has_reductions=bool(saved))
        error.args = (
            f"{name} of {self.name!r} at step {step} of mode {mode.name} is not known: smdebug "
            f"saved only its {', '.join(saved) or 'shape'}",
        )
        raise error

    def _parts(
        self, step: int, mode: ModeKeys, worker: str | None, columns: Sequence[str]
    ) -> Parts:
        """The one row that answers at a step, or the shards that answer together.

        Only such shards have a `shard` that is set. They also have the `MERGED_COLUMNS`, unless
        their values are asked for.
        """
        position = self._find(step, mode, worker)
        joins = worker is None and self._run.may_be_sharded()
        row = self._read(position, [*columns, "shard"] if joins else columns)
        if not row.get("shard"):
            return [row]
        more = () if "data" in columns else _shards.MERGED_COLUMNS
        columns = list({*columns, *more, "shard"})
        peers = self._run.positions_near(self.name, step, mode).peers(position).values()
        if parts := _shards.covering([self._read(peer, columns) for peer in peers]):
            return parts
        if self._run.state_of(step, mode) is StepState.NOT_YET_AVAILABLE:
            raise StepNotYetAvailable(step, mode)
        raise self._explained(ShardsMissing(self.name, step, mode), step, mode, None)

    def _find(
        self,
        step: int,
        mode: ModeKeys,
        worker: str | None,
        absent: Callable[[str, int, ModeKeys], Exception] = TensorUnavailableForStep,
    ) -> Position:
        """The row that answers at a step, or the error that says why there is none."""
        if not isinstance(step, int | np.integer):
            raise SMDebugTypeError(f"a step is a whole number, not {step!r}")
        positions = self._run.positions_near(self.name, step, checked_mode(mode))
        if position := positions.find(step, checked_mode(mode), worker):
            return position
        position = None if worker is None else positions.find(step, mode)
        if worker is not None and position and not self._thinned(np.array([position.step]), worker):
            raise InvalidWorker(worker, did_you_mean(worker, list(positions.peers(position))))
        if self._run.state_of(step, mode) is StepState.NOT_YET_AVAILABLE:
            raise StepNotYetAvailable(step, mode)
        if len(self._run.global_steps(step, mode)):  # whether it ended, or a crash cut it short
            raise self._explained(absent(self.name, step, mode), step, mode, worker)
        raise StepUnavailable(step, mode)

    @functools.cached_property
    def _kind(self) -> str:
        return next(
            (rows.text("kind", 0) for rows in self._run.scan(["kind"], [self.name]) if rows), ""
        )

    def _thinned(self, steps: Integers, worker: str | None) -> Mask:
        if not self._run.strides():
            return np.zeros(len(steps), bool)
        kinds = [self._kind, *[FROZEN] * self._run.was_frozen(self.name)]
        return self._run.thinned(kinds, steps, worker)

    def _explained(
        self, error: Exception, step: int, mode: ModeKeys, worker: str | None
    ) -> Exception:
        """The error for a saved step, reworded if it is the budget that left the tensor out."""
        run, saved = self._run, self._run.global_steps(step, mode)[-1:]
        if not self._thinned(saved, worker).any():
            return error
        positions, own_mode = run.positions(self.name), run.steps.mode_and_step(saved[0])[0]
        if len(positions.steps(own_mode or mode, worker)[0]):  # unlike a gradient in evaluation
            steps, saved = positions.steps(mode, worker)
            if worker is None and len(run.workers()) > 1:
                steps = steps[~self._thinned(saved, None)]
            at = np.searchsorted(steps, step)
            nearest = " and ".join(map(str, steps[max(at - 1, 0) : at + 1])) or "none"
            absence = TensorUnavailableForStep(self.name, step, mode)
            error.args = (f"{absence}: {run.thinner()} left it out; nearest saved: {nearest}",)
        return error

    def _read(self, position: Position, columns: Sequence[str]) -> dict[str, Any]:
        try:
            return self._run.reader.row(position.writer, position.seq, self.name, columns)
        except Removed:
            gone = _Gone(self.name, position.step, GLOBAL)
            gone.args = (f"retention has removed {self.name!r} at global step {position.step}",)
            raise gone from None


def check_worker(run: Run, worker: str | None) -> None:
    if worker is not None and worker not in run.workers():
        raise InvalidWorker(worker, did_you_mean(worker, run.workers()))


def rows_behind(
    tensor: Tensor, step: int, mode: ModeKeys, worker: str | None, columns: Sequence[str]
) -> list[dict[str, Any]]:
    """The given columns of the rows that a reduction covers at a step: shards and micro-batches."""
    tensor._run.refresh()
    return [row for parts in tensor._batches(step, mode, worker, columns) for row in parts]
