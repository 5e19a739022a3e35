"""What a trial keeps in memory of a run. Each index reads only the rows that are new to it.

An index is valid until a writer joins the run or a restart hides rows. `Run` then builds a new one.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._store.read.reader import RunReader
from tevent.config._modes import ModeKeys
from tevent.trials._rows import MODES, Integers

_MODE_NAMES = [mode.name for mode in MODES]


def _codes(column: pa.ChunkedArray, labels: Sequence[str]) -> Integers:
    codes = pc.index_in(column, pa.array(labels, pa.string()))
    return np.asarray(codes.fill_null(0).to_numpy(), np.int64)


def _greatest_of_each(columns: Integers) -> Integers:
    """For each value of the first column, in order, the row that sorts last by the others."""
    ordered = columns[:, np.lexsort(columns[::-1])]
    return ordered[:, np.diff(ordered[0], append=-1) != 0]


class Index:
    """Follows a reader, and hands each visible row to `_add_rows` once."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._seen: dict[str, int] = {}

    def update(self) -> None:
        if (visible := self._reader.visible) is not self._seen:
            self._add_rows(after=self._seen)
            self._seen = visible

    def _add_rows(self, after: Mapping[str, int]) -> None:
        raise NotImplementedError


class NameIndex(Index):
    """The names that hold any row."""

    def __init__(self, reader: RunReader) -> None:
        super().__init__(reader)
        self.names: set[str] = set()

    def _add_rows(self, after: Mapping[str, int]) -> None:
        for table in self._reader.scan(["name"], after=after):
            self.names.update(table["name"].unique().to_pylist())


class _OnePerStep(Index):
    """Columns of integers, of which the first is the step. They hold one row for each step."""

    def __init__(self, reader: RunReader, width: int) -> None:
        super().__init__(reader)
        self._columns = self._room = np.empty((width, 0), np.int64)

    def _merge(self, pieces: Iterable[Integers]) -> None:
        """Keeps the greatest row of each step, in order of the steps.

        Spare room makes appending cheap. Any other change is made in a copy, since callers may
        hold views of the columns.
        """
        known, new = self._columns, [_greatest_of_each(piece) for piece in pieces if piece.size]
        if not new:
            return
        start = np.searchsorted(known[0], min(piece[0, 0] for piece in new))
        tail = _greatest_of_each(np.hstack([known[:, start:], *new]))
        end = start + tail.shape[1]
        if start < known.shape[1] or end > self._room.shape[1]:
            self._room = np.empty((len(known), end + start // 2), np.int64)
            self._room[:, :start] = known[:, :start]
        self._room[:, start:end] = tail
        self._columns = self._room[:, :end]

    def _row_at(self, step: int) -> list[int] | None:
        at = np.searchsorted(steps := self._columns[0], step)
        return self._columns[:, at].tolist() if at < len(steps) and steps[at] == step else None


class StepIndex(_OnePerStep):
    """The global steps that hold any row, each with its mode and its number in that mode."""

    def __init__(self, reader: RunReader) -> None:
        super().__init__(reader, width=3)

    def _add_rows(self, after: Mapping[str, int]) -> None:
        self._merge(
            np.stack([t["step"], _codes(t["mode"], _MODE_NAMES), t["mode_step"]])
            for t in self._reader.scan(["step", "mode", "mode_step"], after=after)
        )

    def of_mode(self, mode: ModeKeys) -> tuple[Integers, Integers]:
        """The mode's own step numbers, and the global ones beside them."""
        steps, modes, mode_steps = self._columns
        if mode is ModeKeys.GLOBAL:
            return steps, steps
        chosen = modes == MODES.index(mode)
        return mode_steps[chosen], steps[chosen]

    def modes(self) -> list[ModeKeys]:
        return [MODES[code] for code in np.unique(self._columns[1]) if code]

    def mode_and_step(self, step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        row = self._row_at(step)
        return (MODES[row[1]], row[2]) if row else (None, None)


class Position(NamedTuple):
    """Where one row lies. `step` is global."""

    writer: str
    seq: int
    step: int


class Positions(_OnePerStep):
    """For each step of a mode, the row that answers for one tensor.

    That is the worker's last row. Without a worker, it is the last row of the first worker in
    alphabetical order that has one.
    """

    def __init__(self, reader: RunReader, name: str, mode: ModeKeys, worker: str | None) -> None:
        super().__init__(reader, width=4)
        self._name, self._mode = name, mode
        workers = {id: writer.start.worker for id, writer in reader.roster.writers.items()}
        chosen = [id for id in workers if worker in (None, workers[id])]
        # A later writer in this list wins. One worker's writers stay in the order of attempts.
        self._writers = sorted(chosen, key=workers.__getitem__, reverse=True)

    def _add_rows(self, after: Mapping[str, int]) -> None:
        # Other workers' rows count as seen, so that they are not read.
        after = self._reader.visible | {id: after.get(id, -1) for id in self._writers}
        columns = "step", "mode", "mode_step", "writer", "seq"
        self._merge(map(self._numbers, self._reader.scan(columns, [self._name], after=after)))

    def _numbers(self, table: pa.Table) -> Integers:
        own_steps = table["step" if self._mode is ModeKeys.GLOBAL else "mode_step"]
        writers = _codes(table["writer"], self._writers)
        numbers = np.stack([own_steps, writers, table["seq"], table["step"]])
        if self._mode is ModeKeys.GLOBAL:
            return numbers
        return numbers[:, _codes(table["mode"], _MODE_NAMES) == MODES.index(self._mode)]

    def steps(self) -> tuple[Integers, Integers]:
        """The mode's own step numbers, and the global ones beside them."""
        return self._columns[0], self._columns[3]

    def find(self, step: int) -> Position | None:
        row = self._row_at(step)
        return Position(self._writers[row[1]], row[2], row[3]) if row else None
