"""One name's history in a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.extras import EXTRA_REDUCTIONS, extra_reductions
from tevent.config.modes import ModeKeys, checked_mode
from tevent.config.spelling import did_you_mean
from tevent.exceptions import (
    InvalidWorker,
    ShapeUnavailableForStep,
    SMDebugNotImplementedError,
    SMDebugTypeError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailableForStep,
)
from tevent.store.values import VALUE_COLUMNS, has_value
from tevent.trials import reductions
from tevent.trials.index import POSITION_COLUMNS, Integers, Positions, TensorIndex
from tevent.trials.reductions import COUNT_COLUMNS, Floats

if TYPE_CHECKING:
    from tevent.trials.trial import Trial

GLOBAL = ModeKeys.GLOBAL


class StepState(Enum):
    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


class Tensor:
    """Comes from `Trial.tensor`. Step numbers are the mode's own; GLOBAL means any mode, by global
    step. `worker` defaults to the first, in alphabetical order, that saved the tensor at the step.
    Where a step holds the name twice, the last row answers.
    """

    def __init__(self, name: str, trial: Trial) -> None:
        self.name = name
        self.trial = trial
        self._index = TensorIndex(trial._reader, name)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} of {self.trial.name!r}>"

    def _repr_html_(self) -> str:
        from tevent.trials.summaries import tensor_html

        return tensor_html(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.trial.tensor, (self.name,)

    def _positions(self) -> Positions:
        self.trial._refresh()
        return self._index.positions()

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        positions = self._positions()
        steps, rows = positions.answers(checked_mode(mode))
        if not show_incomplete_steps:
            steps = steps[self.trial._are_complete(positions.step[rows])]
        return list(steps.tolist())

    def prev_steps(self, step: int, n: int | None = None, mode: ModeKeys = GLOBAL) -> list[int]:
        """The last `n` saved steps, or all, up to and including `step`."""
        steps = [saved for saved in self.steps(mode) if saved <= step]
        return steps[-n:] if n else steps

    def workers(self, step_num: int, mode: ModeKeys = GLOBAL) -> list[str]:
        positions = self._positions()
        row = positions.find(step_num, checked_mode(mode))
        if row is None:
            raise TensorUnavailableForStep(self.name, step_num, mode)
        return positions.workers_at(row)

    def value(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> NDArray[Any]:
        """A fresh array, bit for bit as it was recorded."""
        return self._value(self._row(step_num, mode, worker, VALUE_COLUMNS), step_num, mode)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        positions = self._positions()
        self._check_worker(positions, worker)
        steps, rows = positions.answers(checked_mode(mode), worker)
        complete = self.trial._are_complete(positions.step[rows])
        return {
            step: self._value(self._read(positions, row, VALUE_COLUMNS), step, mode)
            for step, row in zip(steps[complete].tolist(), rows[complete], strict=True)
        }

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        return tuple(self._row(step_num, mode, worker, ["shape"], ShapeUnavailableForStep)["shape"])

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> np.float64:
        """As NumPy would answer from the values, so NaN if they held one."""
        name = reductions.stored_name(reduction_name, abs)
        row = self._row(step_num, mode, worker, reductions.columns_for(name))
        self._refuse_strings(row["dtype"] == "string")
        if name not in EXTRA_REDUCTIONS:
            integers = reductions.is_integer_dtype(row["dtype"])
            return np.float64(reductions.from_columns(name, row, integers))
        extra = dict(row["extra"] or ())
        if name not in extra:
            extra = extra_reductions(self.value(step_num, mode, worker), [name])
        return np.float64(math.nan if extra[name] is None else extra[name])

    def reduction_values(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[tuple[str, bool], np.float64]:
        """Those that the configuration asked for, by (name, abs)."""
        names = self._row(step_num, mode, worker, ["reductions"])["reductions"]
        return {
            (name.removeprefix("abs_"), name.startswith("abs_")): self.reduction_value(
                step_num, name, mode, worker
            )
            for name in names
        }

    def series(
        self, reduction_name: str = "mean", mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[Integers, Floats]:
        """The steps that have arrived, and a reduction (`abs_mean`) or count at each."""
        name = reductions.stored_name(reduction_name, counts=True)
        self.trial._refresh()
        reader, columns = self.trial._reader, reductions.columns_for(name)
        table = reader.table([*POSITION_COLUMNS, *columns], [self.name])
        positions = Positions(reader, table)
        self._check_worker(positions, worker)
        steps, rows = positions.answers(checked_mode(mode), worker)
        table = table.select(columns).take(rows)
        dtypes = table["dtype"].unique().to_pylist()
        self._refuse_strings("string" in dtypes and name != "numel")

        if name in EXTRA_REDUCTIONS:
            values = [self.reduction_value(step, name, mode, worker) for step in steps.tolist()]
            return steps, np.array(values, np.float64)
        if name in COUNT_COLUMNS:
            return steps, table[name].to_numpy().astype(np.float64)
        integers = np.zeros(len(rows), bool)
        for dtype in filter(reductions.is_integer_dtype, dtypes):
            integers |= pc.equal(table["dtype"], dtype).to_numpy()
        numbers = {column: table[column].to_numpy() for column in columns[1:]}
        return steps, reductions.from_columns(name, numbers, integers)

    def step(self, *args: object, **kwargs: object) -> NoReturn:
        raise SMDebugNotImplementedError("Tensor.step() does not exist; use value() or steps()")

    def _refuse_strings(self, holds_strings: bool) -> None:
        if holds_strings:
            raise SMDebugTypeError(f"{self.name!r} holds strings, which have no statistics")

    def _check_worker(self, positions: Positions, worker: str | None) -> None:
        if worker is not None and worker not in positions.worker_names:
            raise InvalidWorker(worker, did_you_mean(worker, positions.worker_names))

    def _value(self, row: dict[str, Any], step: int, mode: ModeKeys) -> NDArray[Any]:
        if not has_value(row):
            raise TensorUnavailableForStep(self.name, step, mode, has_reductions=True)
        return self.trial._reader.value(row)

    def _read(self, positions: Positions, row: int, columns: Sequence[str]) -> dict[str, Any]:
        writer = positions.writer_ids[positions.writer[row]]
        return self.trial._reader.row(writer, int(positions.seq[row]), self.name, columns)

    def _row(
        self,
        step: int,
        mode: ModeKeys,
        worker: str | None,
        columns: Sequence[str],
        absent: Callable[[str, int, ModeKeys], Exception] = TensorUnavailableForStep,
    ) -> dict[str, Any]:
        if not isinstance(step, int | np.integer):
            raise SMDebugTypeError(f"a step is a whole number, not {step!r}")
        positions = self._positions()
        if (row := positions.find(step, checked_mode(mode), worker)) is not None:
            return self._read(positions, row, columns)
        if worker is not None and (row := positions.find(step, mode)) is not None:
            raise InvalidWorker(worker, did_you_mean(worker, positions.workers_at(row)))
        state = self.trial._state_of(step, mode)
        if state is StepState.AVAILABLE:
            raise absent(self.name, step, mode)
        if state is StepState.NOT_YET_AVAILABLE:
            raise StepNotYetAvailable(step, mode)
        if step in self.trial._steps.update().of_mode(mode)[0]:  # cut short by a crash
            raise absent(self.name, step, mode)
        raise StepUnavailable(step, mode)
