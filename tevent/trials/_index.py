"""What a trial keeps in memory of a run. Each index reads only the rows that are new to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store.read.reader import RunReader
from tevent.config._modes import ModeKeys

Integers = NDArray[np.int64]

# GLOBAL comes first, so that of two rows of one step, one in a real mode decides the step's mode.
MODES = (ModeKeys.GLOBAL, ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT)
POSITION_COLUMNS = ("step", "mode", "mode_step", "writer", "seq")


def _codes(column: pa.ChunkedArray, labels: Sequence[str]) -> Integers:
    codes = pc.index_in(column, pa.array(labels, pa.string()))
    return np.asarray(codes.fill_null(0).to_numpy(), np.int64)


def _mode_codes(table: pa.Table) -> Integers:
    return _codes(table["mode"], [mode.name for mode in MODES])


def _last_of_each(keys: Integers) -> NDArray[np.bool_]:
    """For sorted keys."""
    return np.append(keys[1:] != keys[:-1], True)[: len(keys)]


def may_be_sharded(reader: RunReader) -> bool:
    """Saves reading the `shard` column of a run that had one process."""
    return any(writer.start.world_size > 1 for writer in reader.roster.writers.values())


class _Growing:
    """Columns of one length, with room to add to them at a cost that does not grow."""

    def __init__(self, columns: Integers) -> None:
        self.columns = self._room = columns

    def extend(self, more: Integers) -> None:
        length = self.columns.shape[1]
        total = length + more.shape[1]
        if total > self._room.shape[1]:
            self._room = np.empty((len(more), total + length // 2), np.int64)
            self._room[:, :length] = self.columns
        self._room[:, length:total] = more
        self.columns = self._room[:, :total]

    def is_followed_by(self, more: Integers) -> bool:
        """Whether its first column stays strictly ascending."""
        return not (self.columns.size and more.size) or bool(self.columns[0, -1] < more[0, 0])


class Follower:
    """Hands out each visible row once, or all of them anew when a restart has hidden some."""

    def __init__(self, reader: RunReader, columns: Sequence[str], name: str | None = None) -> None:
        self._reader, self._columns = reader, columns
        self._names = None if name is None else [name]
        self._seen: dict[str, int] = {}
        self._generation = reader.generation

    def must_start_over(self, anyway: bool = False) -> bool:
        if self._generation == self._reader.generation and not anyway:
            return False
        self._seen, self._generation = {}, self._reader.generation
        return True

    def new_rows(self) -> Iterator[pa.Table]:
        visible = self._reader.visible
        if visible is not self._seen:
            yield from self._reader.scan(self._columns, self._names, after=self._seen)
            self._seen = visible


class NameIndex:
    def __init__(self, reader: RunReader) -> None:
        self._follower = Follower(reader, ["name"])
        self._names: set[str] = set()

    def names(self) -> set[str]:
        if self._follower.must_start_over():
            self._names = set()
        for table in self._follower.new_rows():
            self._names.update(table["name"].unique().to_pylist())
        return self._names


class StepIndex:
    """The steps that hold any row, in order, as three arrays of one length."""

    def __init__(self, reader: RunReader) -> None:
        self._follower = Follower(reader, ["step", "mode", "mode_step"])
        self._known = _Growing(np.empty((3, 0), np.int64))

    def update(self) -> StepIndex:
        if self._follower.must_start_over():
            self._known = _Growing(np.empty((3, 0), np.int64))
        pieces = [
            self._distinct(
                np.stack([t["step"].to_numpy(), _mode_codes(t), t["mode_step"].to_numpy()])
            )
            for t in self._follower.new_rows()
        ]
        if pieces:
            new = self._distinct(np.concatenate(pieces, axis=1))
            if self._known.is_followed_by(new):
                self._known.extend(new)
            else:
                self._known = _Growing(self._distinct(np.hstack([self._known.columns, new])))
        return self

    @staticmethod
    def _distinct(columns: Integers) -> Integers:
        ordered = columns[:, np.argsort(columns[0] * len(MODES) + columns[1], kind="stable")]
        return ordered[:, _last_of_each(ordered[0])]

    def of_mode(self, mode: ModeKeys) -> tuple[Integers, Integers]:
        """The mode's own step numbers, and the global ones beside them."""
        steps, modes, mode_steps = self._known.columns
        if mode is ModeKeys.GLOBAL:
            return steps, steps
        chosen = modes == MODES.index(mode)
        return mode_steps[chosen], steps[chosen]

    def modes(self) -> list[ModeKeys]:
        return [MODES[code] for code in np.unique(self._known.columns[1]) if code]

    def position(self, step: int) -> tuple[ModeKeys, int] | None:
        steps, modes, mode_steps = self._known.columns
        at = np.searchsorted(steps, step)
        if at == len(steps) or steps[at] != step:
            return None
        return MODES[modes[at]], int(mode_steps[at])


class Positions:
    """Where some rows of one tensor lie, and which of them answers for each step."""

    def __init__(self, reader: RunReader, table: pa.Table) -> None:
        writers = list(reader.roster.writers.values())
        self.writer_ids = [writer.start.writer for writer in writers]
        self.worker_names = sorted({writer.start.worker for writer in writers})
        workers = [self.worker_names.index(writer.start.worker) for writer in writers]
        self._worker_of = np.array(workers, np.int64)
        self._rows = _Growing(np.empty((6, 0), np.int64))
        self._answers: dict[tuple[ModeKeys, str | None], _Growing] = {}
        self.extend(table)

    def extend(self, table: pa.Table) -> None:
        """Adds rows of the same writers. Earlier rows keep their indexes."""
        first, writer = self._rows.columns.shape[1], _codes(table["writer"], self.writer_ids)
        numbers = (table[column].to_numpy() for column in ("step", "mode_step", "seq"))
        self._rows.extend(np.stack([*numbers, _mode_codes(table), writer, self._worker_of[writer]]))
        columns: list[Integers] = list(self._rows.columns)
        self.step, self._mode_step, self.seq, self._mode, self.writer, self.worker = columns
        self._latest: Integers | None = None
        for key, known in list(self._answers.items()):
            if known.is_followed_by(new := self._answers_from(first, *key)):
                known.extend(new)
            else:
                del self._answers[key]

    def answers(self, mode: ModeKeys, worker: str | None = None) -> tuple[Integers, Integers]:
        """The mode's steps in order, and for each the index of the last row of the worker: by
        default, of the first worker in alphabetical order that has one."""
        if (mode, worker) not in self._answers:
            self._answers[mode, worker] = _Growing(self._answers_from(0, mode, worker))
        steps, rows = self._answers[mode, worker].columns
        return steps, rows

    def _answers_from(self, first: int, mode: ModeKeys, worker: str | None) -> Integers:
        rows = np.arange(first, len(self.step))
        if mode is not ModeKeys.GLOBAL:
            rows = rows[self._mode[rows] == MODES.index(mode)]
        if worker is not None:
            known = worker in self.worker_names
            rows = rows[self.worker[rows] == (self.worker_names.index(worker) if known else -1)]
        keys = self.step if mode is ModeKeys.GLOBAL else self._mode_step
        rows = rows[np.lexsort((self.seq[rows], self.writer[rows], -self.worker[rows], keys[rows]))]
        rows = rows[_last_of_each(keys[rows])]
        return np.stack([keys[rows], rows])

    def find(self, step: int, mode: ModeKeys, worker: str | None = None) -> int | None:
        steps, rows = self.answers(mode, worker)
        at = np.searchsorted(steps, step)
        return int(rows[at]) if at < len(steps) and steps[at] == step else None

    def peers(self, rows: Integers) -> list[Integers]:
        """For each of these, the last row of every worker at its step, in the workers' order."""
        if self._latest is None:
            order = np.lexsort((self.seq, self.writer, self.worker, self.step))
            keys = self.step[order] * len(self.worker_names) + self.worker[order]
            self._latest = order[_last_of_each(keys)]
        steps = self.step[self._latest]
        starts, ends = (np.searchsorted(steps, self.step[rows], s) for s in ("left", "right"))
        return [self._latest[start:end] for start, end in zip(starts, ends, strict=True)]

    def workers_at(self, row: int) -> list[str]:
        """Of all rows at the step of this one."""
        codes = np.unique(self.worker[self.step == self.step[row]])
        return [self.worker_names[code] for code in codes]


class TensorIndex:
    def __init__(self, reader: RunReader, name: str) -> None:
        self._reader = reader
        self._follower = Follower(reader, POSITION_COLUMNS, name)
        self._empty = reader.table(POSITION_COLUMNS, names=[], steps=(0, -1))
        self._positions = Positions(reader, self._empty)

    def positions(self) -> Positions:
        has_other_writers = self._positions.writer_ids != list(self._reader.roster.writers)
        if self._follower.must_start_over(anyway=has_other_writers):
            self._positions = Positions(self._reader, self._empty)
        if pieces := [table for table in self._follower.new_rows() if table.num_rows]:
            self._positions.extend(pa.concat_tables(pieces))
        return self._positions
