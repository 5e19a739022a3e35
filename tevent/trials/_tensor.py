"""One name's history in a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.extras import EXTRA_REDUCTIONS, extra_reductions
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
)
from tevent.trials import _reductions, _shards
from tevent.trials._index import POSITION_COLUMNS, Integers, Positions, TensorIndex, may_be_sharded
from tevent.trials._reductions import COUNT_COLUMNS, Floats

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
    Where a step holds the name twice, the last row answers. Without `worker`, the shards of a
    distributed tensor answer as one.
    """

    def __init__(self, name: str, trial: Trial) -> None:
        self.name = name
        self.trial = trial
        self._index = TensorIndex(trial._reader, name)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} of {self.trial.name!r}>"

    def _repr_html_(self) -> str:
        from tevent.trials._notebook import tensor_html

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
            steps = steps[self.trial._run.are_complete(positions.step[rows])]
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
        return self._value(*self._find(step_num, mode, worker), step_num, mode, worker)

    def values(self, mode: ModeKeys = GLOBAL, worker: str | None = None) -> dict[int, NDArray[Any]]:
        positions = self._positions()
        self._check_worker(positions, worker)
        steps, rows = positions.answers(checked_mode(mode), worker)
        complete = self.trial._run.are_complete(positions.step[rows])
        return {
            step: self._value(positions, row, step, mode, worker)
            for step, row in zip(steps[complete].tolist(), rows[complete], strict=True)
        }

    def shape(
        self, step_num: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> tuple[int, ...]:
        positions, at = self._find(step_num, mode, worker, ShapeUnavailableForStep)
        if shard := self._shard(positions, at, worker):
            return tuple(shard["global_shape"])
        shape = tuple(self._read(positions, at, ["shape"])["shape"])
        if shape == (-1,):  # imported from smdebug, which did not save it
            raise ShapeUnavailableForStep(self.name, step_num, mode)
        return shape

    def reduction_value(
        self,
        step_num: int,
        reduction_name: str,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        abs: bool = False,
    ) -> np.float64:
        """As NumPy would answer from the values, so NaN if they held one."""
        name = _reductions.stored_name(reduction_name, abs)
        positions, at = self._find(step_num, mode, worker)
        row, parts = self._read(positions, at, _reductions.columns_for(name)), None
        if self._shard(positions, at, worker):
            columns = ["shard", "extra", *_shards.MERGED_COLUMNS]
            parts = self._parts(positions, at, step_num, mode, columns)
        self._refuse_strings(row["dtype"] == "string")
        if _reductions.is_imported(row["dtype"]):
            extra = self._read(positions, at, ["extra"])["extra"]
            return _reductions.from_imported(name, extra, self.name, step_num, mode)
        if name not in EXTRA_REDUCTIONS:
            integers = _reductions.is_integer_dtype(row["dtype"])
            whole = _shards.merged_row(parts) if parts else row
            return np.float64(_reductions.from_columns(name, whole, integers))
        if parts:
            result = _shards.merged_extra(name, parts)
        elif name in (extra := dict(row["extra"] or ())):
            result = math.nan if extra[name] is None else extra[name]
        else:
            result = None
        if result is None:
            result = extra_reductions(self.value(step_num, mode, worker), [name])[name]
        return np.float64(result)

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
        name = _reductions.stored_name(reduction_name, counts=True)
        self.trial._refresh()
        reader, columns = self.trial._reader, _reductions.columns_for(name)
        merging = worker is None and may_be_sharded(reader)
        table = reader.table([*POSITION_COLUMNS, *columns, *["shard"] * merging], [self.name])
        positions = Positions(reader, table)
        self._check_worker(positions, worker)
        steps, rows = positions.answers(checked_mode(mode), worker)
        dtypes = table["dtype"].take(rows)
        distinct = dtypes.unique().to_pylist()
        self._refuse_strings("string" in distinct and name != "numel")

        numbers: Mapping[str, Any]
        if merging and table["shard"].null_count < table.num_rows:
            steps, dtypes, numbers = self._merged_series(mode)
        else:
            numbers = {c: table[c].take(rows).to_numpy() for c in columns[1:] if c != "extra"}
        if name in COUNT_COLUMNS:
            counts = numbers[name].astype(np.float64)
            return steps, np.where(counts < 0, np.nan, counts)  # an imported row's may be unknown
        if name in EXTRA_REDUCTIONS or any(map(_reductions.is_imported, distinct)):
            values = [self.reduction_value(step, name, mode, worker) for step in steps.tolist()]
            return steps, np.array(values, np.float64)
        integers = np.zeros(len(steps), bool)
        for dtype in filter(_reductions.is_integer_dtype, distinct):
            integers |= pc.equal(dtypes, dtype).to_numpy()
        return steps, _reductions.from_columns(name, numbers, integers)

    def _merged_series(self, mode: ModeKeys) -> tuple[Integers, pa.ChunkedArray, dict[str, Any]]:
        """The steps, dtypes and statistics. A step whose shards are still to come is left out."""
        reader = self.trial._reader
        columns = [*POSITION_COLUMNS, "dtype", "shard", *_shards.MERGED_COLUMNS]
        table = reader.table(columns, [self.name])
        positions = Positions(reader, table)
        steps, rows = positions.answers(mode)
        places, numels = table["shard"].to_pylist(), table["numel"].to_numpy()
        complete = self.trial._run.are_complete(positions.step[rows])
        whole: list[int] = []
        parts: list[int] = []
        group: list[int] = []
        for index, (row, peers) in enumerate(zip(rows, positions.peers(rows), strict=True)):
            chosen = [row]
            if places[row]:
                covering = _shards.covering([places[at] for at in peers], numels[peers].tolist())
                if covering is None and complete[index]:
                    raise ShardsMissing(self.name, int(steps[index]), mode)
                chosen = peers[covering or []].tolist()
            if chosen:
                parts += chosen
                group += [len(whole)] * len(chosen)
                whole.append(index)
        numbers = {c: table[c].to_numpy()[parts] for c in _shards.MERGED_COLUMNS}
        merged = _shards.merged(numbers, np.array(group, np.int64))
        return steps[whole], table["dtype"].take(rows[whole]), merged

    def step(self, *args: object, **kwargs: object) -> NoReturn:
        raise SMDebugNotImplementedError("Tensor.step() does not exist; use value() or steps()")

    def _refuse_strings(self, holds_strings: bool) -> None:
        if holds_strings:
            raise SMDebugTypeError(f"{self.name!r} holds strings, which have no statistics")

    def _check_worker(self, positions: Positions, worker: str | None) -> None:
        if worker is not None and worker not in positions.worker_names:
            raise InvalidWorker(worker, did_you_mean(worker, positions.worker_names))

    def _value(
        self, positions: Positions, row: int, step: int, mode: ModeKeys, worker: str | None
    ) -> NDArray[Any]:
        if sharded := self._shard(positions, row, worker):
            parts = self._parts(positions, row, step, mode, [*VALUE_COLUMNS, "shard"])
        else:
            parts = [self._read(positions, row, VALUE_COLUMNS)]
        if not all(map(has_value, parts)):
            raise TensorUnavailableForStep(self.name, step, mode, has_reductions=True)
        read = self.trial._reader.value
        return _shards.assembled(parts, read) if sharded else read(parts[0])

    def _read(self, positions: Positions, row: int, columns: Sequence[str]) -> dict[str, Any]:
        writer = positions.writer_ids[positions.writer[row]]
        return self.trial._reader.row(writer, int(positions.seq[row]), self.name, columns)

    def _row(
        self, step: int, mode: ModeKeys, worker: str | None, columns: Sequence[str]
    ) -> dict[str, Any]:
        """One worker's, even if it is a shard."""
        return self._read(*self._find(step, mode, worker), columns)

    def _shard(self, positions: Positions, row: int, worker: str | None) -> dict[str, Any] | None:
        if worker is None and may_be_sharded(self.trial._reader):
            return self._read(positions, row, ["shard"])["shard"]  # type: ignore[no-any-return]
        return None

    def _parts(
        self, positions: Positions, row: int, step: int, mode: ModeKeys, columns: Sequence[str]
    ) -> list[dict[str, Any]]:
        """The shards that make up the tensor of which `row` is one."""
        rows = [self._read(positions, at, columns) for at in positions.peers(np.array([row]))[0]]
        if covering := _shards.covering([r["shard"] for r in rows], [r["numel"] for r in rows]):
            return [rows[index] for index in covering]
        if self.trial._state_of(step, mode) is StepState.NOT_YET_AVAILABLE:
            raise StepNotYetAvailable(step, mode)
        raise ShardsMissing(self.name, step, mode)

    def _find(
        self,
        step: int,
        mode: ModeKeys,
        worker: str | None,
        absent: Callable[[str, int, ModeKeys], Exception] = TensorUnavailableForStep,
    ) -> tuple[Positions, int]:
        if not isinstance(step, int | np.integer):
            raise SMDebugTypeError(f"a step is a whole number, not {step!r}")
        positions = self._positions()
        if (row := positions.find(step, checked_mode(mode), worker)) is not None:
            return positions, row
        if worker is not None and (row := positions.find(step, mode)) is not None:
            raise InvalidWorker(worker, did_you_mean(worker, positions.workers_at(row)))
        state = self.trial._state_of(step, mode)
        if state is StepState.AVAILABLE:
            raise absent(self.name, step, mode)
        if state is StepState.NOT_YET_AVAILABLE:
            raise StepNotYetAvailable(step, mode)
        if step in self.trial._run.steps.of_mode(mode)[0]:  # cut short by a crash
            raise absent(self.name, step, mode)
        raise StepUnavailable(step, mode)
