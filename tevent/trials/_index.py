"""What a trial keeps in memory of a run. Each index reads only the rows that are new to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store.read.reader import RunReader
from tevent.config._modes import ModeKeys
from tevent.trials._rows import MODES

Integers = NDArray[np.int64]

POSITION_COLUMNS = ("step", "mode", "mode_step", "writer", "seq")
_MODE_NAMES = [mode.name for mode in MODES]


def _codes(column: pa.ChunkedArray, labels: Sequence[str]) -> Integers:
    codes = pc.index_in(column, pa.array(labels, pa.string()))
    return np.asarray(codes.fill_null(0).to_numpy(), np.int64)


def _last_of_each(keys: Integers) -> NDArray[np.bool_]:
    """Marks the last of each run of equal keys."""
    return np.append(keys[1:] != keys[:-1], True)[: len(keys)]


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
        """Whether the first column would still be strictly ascending with `more` added."""
        return not (self.columns.size and more.size) or bool(self.columns[0, -1] < more[0, 0])


class _Follower:
    """Hands out each visible row once, or all of them anew when a restart has hidden some."""

    def __init__(self, reader: RunReader, columns: Sequence[str], name: str | None = None) -> None:
        self._reader, self._columns = reader, columns
        self._names = None if name is None else [name]
        self._seen: dict[str, int] = {}
        self._generation = -1

    def must_start_over(self, anyway: bool = False) -> bool:
        """True at the first call too. The caller then forgets what it was handed."""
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
    """The names that hold any row."""

    def __init__(self, reader: RunReader) -> None:
        self._follower = _Follower(reader, ["name"])

    def names(self) -> set[str]:
        if self._follower.must_start_over():
            self._names: set[str] = set()
        for table in self._follower.new_rows():
            self._names.update(table["name"].unique().to_pylist())
        return self._names


class StepIndex:
    """The steps that hold any row, in order, as three arrays of one length."""

    def __init__(self, reader: RunReader) -> None:
        self._follower = _Follower(reader, ["step", "mode", "mode_step"])

    def update(self) -> StepIndex:
        if self._follower.must_start_over():
            self._known = _Growing(np.empty((3, 0), np.int64))
        pieces = [
            self._distinct(
                np.stack(
                    [
                        t["step"].to_numpy(),
                        _codes(t["mode"], _MODE_NAMES),
                        t["mode_step"].to_numpy(),
                    ]
                )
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
    """Where the rows of one tensor lie, and which of them answers for each step."""

    def __init__(self, reader: RunReader, name: str) -> None:
        self._reader, self._name = reader, name
        self._follower = _Follower(reader, POSITION_COLUMNS, name)
        self._writer_ids: list[str] = []

    def update(self) -> Positions:
        writers = self._reader.roster.writers
        if self._follower.must_start_over(anyway=self._writer_ids != list(writers)):
            self._writer_ids = list(writers)
            self._worker_names = sorted({writer.start.worker for writer in writers.values()})
            workers = [self._worker_names.index(w.start.worker) for w in writers.values()]
            self._worker_of = np.array(workers, np.int64)
            self._rows = _Growing(np.empty((6, 0), np.int64))
            self._answers: dict[tuple[ModeKeys, str | None], _Growing] = {}
        if pieces := list(self._follower.new_rows()):
            self.extend(pa.concat_tables(pieces))
        return self

    @property
    def step(self) -> Integers:
        """The global step of each row."""
        return np.asarray(self._rows.columns[0])

    def extend(self, table: pa.Table) -> None:
        """Adds rows of the same writers. Earlier rows keep their indexes."""
        first, writer = len(self.step), _codes(table["writer"], self._writer_ids)
        numbers = (table[column].to_numpy() for column in ("step", "mode_step", "seq"))
        modes = _codes(table["mode"], _MODE_NAMES)
        self._rows.extend(np.stack([*numbers, modes, writer, self._worker_of[writer]]))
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
        steps, mode_steps, seqs, modes, writers, workers = self._rows.columns
        rows = np.arange(first, len(steps))
        if mode is not ModeKeys.GLOBAL:
            rows = rows[modes[rows] == MODES.index(mode)]
        if worker is not None:
            known = worker in self._worker_names
            rows = rows[workers[rows] == (self._worker_names.index(worker) if known else -1)]
        keys = steps if mode is ModeKeys.GLOBAL else mode_steps
        rows = rows[np.lexsort((seqs[rows], writers[rows], -workers[rows], keys[rows]))]
        rows = rows[_last_of_each(keys[rows])]
        return np.stack([keys[rows], rows])

    def find(self, step: int, mode: ModeKeys, worker: str | None = None) -> int | None:
        steps, rows = self.answers(mode, worker)
        at = np.searchsorted(steps, step)
        return int(rows[at]) if at < len(steps) and steps[at] == step else None

    def peers(self, row: int) -> dict[str, int]:
        """The last row of each worker at the step of this one, in alphabetical order."""
        found = {w: self.find(self.step[row], ModeKeys.GLOBAL, w) for w in self._worker_names}
        return {worker: at for worker, at in found.items() if at is not None}

    def read(self, row: int, columns: Sequence[str]) -> dict[str, Any]:
        _, _, seq, _, writer, _ = self._rows.columns[:, row].tolist()
        return self._reader.row(self._writer_ids[writer], seq, self._name, columns)
