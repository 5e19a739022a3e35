"""Finds and reads the rows of a snapshot."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS_SCHEMA, STATE, EventFile
from tevent._store.parquet.columns import from_buffers, from_integers, to_integers, within
from tevent._store.read.snapshot import Snapshot
from tevent._store.read.values import read_value
from tevent.exceptions import DamagedRunError

ALL_STEPS = (0, math.inf)
_PIECE_ROWS = 1 << 16  # rows filtered at once; many small files cost little more than one
_STATE = from_buffers(pa.string(), 1, np.array([0, len(STATE)], np.int32), STATE.encode())[0]


class RunReader(Snapshot):
    """Reads a snapshot's rows. Abandoned rows are hidden, and so are those outside `steps`, whose
    ends are both included."""

    def __init__(
        self, folder: RunFolder, steps: tuple[float, float] = ALL_STEPS, warns: bool = True
    ) -> None:
        super().__init__(folder, warns)
        self.steps = steps

    def scan(
        self,
        columns: Sequence[str],
        names: Collection[str] | None = None,
        steps: tuple[float, float] = ALL_STEPS,
        after: Mapping[str, int] | None = None,
        states: bool = False,
    ) -> Iterator[pa.Table]:
        """Yields the matching rows, in pieces and in no set order.

        `after` is an earlier value of `visible`; only the rows that have come since are read.
        State rows are no tensors, and come only with `states`. Those from before the reader's own
        `steps` come too, since they may still hold.
        """
        wanted = None if names is None else sorted(names)
        needed = list(dict.fromkeys([*columns, "kind", *(["name"] if names is not None else [])]))
        piece: list[pa.Table] = []
        rows, after = 0, after or {}
        files = (file for files in self._catalog.files.values() for file in files)
        self._groups.prefetch([f for f in files if f.last_seq > after.get(f.writer, -1)])
        for id, last_seq in self.visible.items():
            first_seq = after.get(id, -1) + 1
            first, last = self._shown(id, steps)
            shown = steps[0] if states else first, last
            for table in self._tables(id, needed, wanted, shown, first_seq, last_seq):
                piece.append(table)
                rows += table.num_rows
                if rows >= _PIECE_ROWS:
                    yield _only(pa.concat_tables(piece), wanted, columns, states)
                    piece, rows = [], 0
        if rows:
            yield _only(pa.concat_tables(piece), wanted, columns, states)

    def table(
        self,
        columns: Sequence[str],
        names: Collection[str] | None = None,
        steps: tuple[float, float] = ALL_STEPS,
        after: Mapping[str, int] | None = None,
    ) -> pa.Table:
        """All that `scan` yields, as one table."""
        pieces = list(self.scan(columns, names, steps, after))
        return pa.concat_tables(pieces) if pieces else EVENTS_SCHEMA.empty_table().select(columns)

    def last_rows(self, writer: str, columns: Sequence[str]) -> list[pa.Table]:
        """The rows of the writer's last readable file."""
        for file in reversed(self._catalog.files.get(writer, [])):
            if tables := list(self._tables(writer, columns, None, ALL_STEPS, *file.seqs)):
                return tables
        return []

    def holds(self, name: str) -> bool:
        """Whether any visible row but a state's has this name. It stops at the first one."""
        columns = ["name", "kind"]
        return any(
            _only(table, [name], ["name"]).num_rows
            for id, last_seq in self.visible.items()
            for table in self._tables(id, columns, [name], self._shown(id, ALL_STEPS), 0, last_seq)
        )

    def _shown(self, writer: str, steps: tuple[float, float]) -> tuple[float, float]:
        """The part of `steps` that is visible for this writer."""
        last = min(steps[1], self.steps[1], self._hidden_from[writer] - 1)
        return max(steps[0], self.steps[0]), last

    def row(self, writer: str, seq: int, name: str, columns: Sequence[str]) -> dict[str, Any]:
        for table in self._tables(writer, columns, [name], ALL_STEPS, seq, seq):
            if table.num_rows:
                return {column: table[column][0].as_py() for column in columns}
        raise DamagedRunError(
            f"row {seq} of writer {writer} ({name!r}) cannot be read from {self.folder.url}"
        )

    def value(self, row: Mapping[str, Any]) -> NDArray[Any]:
        """The kept values of a row that has the `VALUE_COLUMNS`."""
        return read_value(self.folder, row)

    def _tables(
        self,
        writer: str,
        columns: Sequence[str],
        names: Sequence[str] | None,
        steps: tuple[float, float],
        first_seq: int,
        last_seq: int,
    ) -> Iterator[pa.Table]:
        """Yields one writer's rows within both ranges, following them if they move to other files.

        `names` only rules out row groups, so rows of other names may come too.
        """
        vanished: set[EventFile] = set()
        given: list[pa.ChunkedArray] = []  # the `seq` of the rows that came from the present file
        repeats = np.empty(0, np.int64)  # the same, for files that vanished half read
        while first_seq <= last_seq and steps[0] <= steps[1]:
            for file in self._catalog.files.get(writer, []):
                if file.last_seq < first_seq or file.first_seq > last_seq:
                    continue
                given.clear()
                try:
                    seqs, may_repeat = (first_seq, last_seq), bool(len(repeats))
                    for table in self._file_tables(file, columns, names, steps, seqs, may_repeat):
                        if may_repeat:
                            is_new = ~np.isin(to_integers(table["seq"]), repeats)
                            table = table.take(from_integers(np.flatnonzero(is_new)))
                        if "seq" in table.schema.names:
                            given.append(table["seq"])
                        yield table.select(columns)
                except FileNotFoundError:
                    repeats = np.concatenate([repeats, *map(to_integers, given)])
                    if file not in vanished:  # its rows have moved since it was listed
                        vanished.add(file)
                        self._find_again(file)
                        self._warn_of_losses()
                        break
                    self._note_loss(file, f"{file.path} is listed but cannot be opened")
                except DamagedRunError as error:
                    if not self._is_replaced_from(writer, file.first_seq):
                        self._note_loss(file, f"the rows of one file are left out: {error}")
                first_seq = file.last_seq + 1
            else:
                return

    def _file_tables(
        self,
        file: EventFile,
        columns: Sequence[str],
        names: Sequence[str] | None,
        steps: tuple[float, float],
        seqs: tuple[int, int],
        needs_seq: bool,
    ) -> Iterator[pa.Table]:
        """Yields a file's matching rows, a row group at a time, perhaps with further columns.

        `seq` is among those if there are several groups, since the file may vanish between two.
        """
        zones = enumerate(self._groups.zones(file))
        chosen = [(group, zone) for group, zone in zones if zone.may_hold(names, steps, seqs)]
        if not chosen:
            return
        read = self._groups.reading(file, cache=names is not None)
        wanted = [*columns, "seq"] if needs_seq or len(chosen) > 1 else columns
        for group, zone in chosen:
            cuts = {
                column: bounds
                for column, held, bounds in (("step", zone.step, steps), ("seq", zone.seq, seqs))
                if held is None or held[0] < bounds[0] or held[1] > bounds[1]
            }
            try:
                table = read(group, [*wanted, *cuts])
            except DamagedRunError as error:
                self._note_loss(file, f"some rows of one file are left out: {error}")
            else:
                yield within(table, cuts)


def _only(
    table: pa.Table, names: Sequence[str] | None, columns: Sequence[str], states: bool = False
) -> pa.Table:
    if names is not None:
        table = table.filter(pc.is_in(table["name"], pa.array(names, pa.string())))
    kept = (pc.equal if states else pc.not_equal)(table["kind"], _STATE)
    table = table.select(columns)
    return table if pc.all(kept).as_py() else table.filter(kept)
