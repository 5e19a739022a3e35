"""A snapshot of a run's rows, which moves on only when it is refreshed."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent.exceptions import DamagedRunError, TeventWarning
from tevent.store import records
from tevent.store.catalog import Catalog, gaps
from tevent.store.folder import RunFolder
from tevent.store.format import EVENTS_SCHEMA, LIVE, EventFile, collections_path
from tevent.store.records import FINISHED, RUNNING, CollectionsRecord
from tevent.store.roster import Roster, Writer, status_of
from tevent.store.row_groups import RowGroups
from tevent.store.values import read_value

ALL_STEPS = (0, math.inf)
_PIECE_ROWS = 1 << 16  # rows filtered at once; many small files cost little more than one


class RunReader:
    """Rows of abandoned attempts, and those outside `steps` (both ends included), are hidden."""

    def __init__(
        self, folder: RunFolder, steps: tuple[float, float] = ALL_STEPS, warns: bool = True
    ) -> None:
        self.folder, self._warns = folder, warns
        self.roster = Roster(folder)
        self.status = RUNNING
        self.visible: dict[str, int] = {}
        """Each writer's last `seq` in the snapshot. A new dict whenever it changes."""
        self.generation = 0
        """Goes up when rows that were visible may have become hidden."""
        self.steps = steps
        self._catalog = Catalog(folder)
        self._groups = RowGroups(folder)
        self._listed_for: dict[str, tuple[int, str]] = {}
        self._hidden_from: dict[str, float] = {}
        self._collections: dict[str, list[dict[str, Any]]] = {}
        self._warned: set[object] = set()
        self._losses: dict[object, str] = {}

    def refresh(self) -> None:
        self.roster.refresh()
        if self.status != FINISHED and self.roster.status() == FINISHED:
            self.roster.refresh()  # a successor's head may have come just after the listing
        writers = self.roster.writers
        # Judged before the listing, so that the last files of a writer found dead are in it.
        self.status = self.roster.status()
        state = {id: (w.head.last_seq, status_of(w.head)) for id, w in writers.items()}
        if state != self._listed_for:
            # A writer that stopped may have left a file that its head does not mention.
            stopped = any(now[1] != RUNNING for _, now in state.items() - self._listed_for.items())
            self._relist(thorough=stopped or not self._listed_for)
            self._listed_for = state
            self.visible = {id: self._catalog.last_seq(id) for id in writers}
            self._warn_of_losses()
        for id, writer in writers.items():
            if self.visible[id] > writer.head.last_seq:
                self._catch_head_up(writer)

        hidden_from = {id: writer.hidden_from for id, writer in writers.items()}
        if any(hidden_from.get(id) != step for id, step in self._hidden_from.items()):
            self.generation += 1
        self._hidden_from = hidden_from

    def _relist(self, thorough: bool) -> None:
        self._catalog.relist([writer.head for writer in self.roster.writers.values()], thorough)
        for file in self._groups.sizes.keys() - self._catalog.sizes.keys():
            self._groups.forget(file)
        self._groups.sizes.update(self._catalog.sizes)

    def _catch_head_up(self, writer: Writer) -> None:
        """The writer is, or died, between its last file and its head."""
        head = writer.head
        files = self._catalog.files.get(head.writer, [])
        file = next((f for f in reversed(files) if f.last_seq <= self.visible[head.writer]), None)
        if file is None:
            return
        try:
            record = self._groups.record(file)
        except (FileNotFoundError, DamagedRunError):
            return  # the scan that needs the file will say so
        if record.last_ended_step > head.last_ended_step:
            head.last_ended_step, head.mode_steps = record.last_ended_step, record.mode_steps

    def _warn_once(self, key: object, message: str) -> None:
        if key not in self._warned and self._warns:
            self._warned.add(key)
            warnings.warn(f"{self.folder.url}: {message}", TeventWarning, stacklevel=2)

    def _note_loss(self, key: object, message: str) -> None:
        self._losses[key] = message
        self._warn_once(key, message)

    @property
    def losses(self) -> list[str]:
        """A sentence for each thing that was dropped, is missing or could not be read. Damage
        inside a file is known only once a scan has met it."""
        return list(self._losses.values())

    def _warn_of_losses(self) -> None:
        for path, damage in self.roster.damage.items():
            self._note_loss(path, damage)
        identities: set[tuple[str, int]] = set()
        for id, writer in self.roster.writers.items():
            head, worker = writer.head, writer.start.worker
            if head.drop_cause:
                self._note_loss(("dropped", id), f"{worker} {head.describe_losses()}")
            for first, last in gaps(self._catalog.files.get(id, []), head):
                self._note_loss(
                    (id, first), f"no file holds rows {first} to {last} of {worker} (writer {id})"
                )
            if (identity := (worker, writer.start.attempt)) in identities:
                self._warn_once(identity, f"several processes wrote as {worker}; set RANK for each")
            identities.add(identity)

    def collections(self) -> list[dict[str, Any]]:
        """Every writer's, oldest attempt first."""
        documents = []
        for id, writer in self.roster.writers.items():
            if revision := writer.head.collections_revision:
                path = collections_path(id, revision)
                if path not in self._collections:
                    self._collections[path] = self._read_collections(path, writer)
                documents += self._collections[path]
            else:
                documents += writer.start.collections
        return documents

    def _read_collections(self, path: str, writer: Writer) -> list[dict[str, Any]]:
        try:
            return records.decode(CollectionsRecord, self.folder.read(path), path).collections
        except (DamagedRunError, FileNotFoundError) as error:
            self._warn_once(path, f"later edits to the collections are lost with {path}: {error}")
            return writer.start.collections

    def scan(
        self,
        columns: Sequence[str],
        names: Collection[str] | None = None,
        steps: tuple[float, float] = ALL_STEPS,
        after: Mapping[str, int] | None = None,
    ) -> Iterator[pa.Table]:
        """The matching rows, in pieces and in no set order. `after` is an earlier `visible`."""
        wanted = None if names is None else sorted(names)
        needed = list(dict.fromkeys([*columns, *(["name"] if names is not None else [])]))
        piece: list[pa.Table] = []
        rows, after = 0, after or {}
        files = (file for files in self._catalog.files.values() for file in files)
        self._groups.prefetch([f for f in files if f.last_seq > after.get(f.writer, -1)])
        for id, last_seq in self.visible.items():
            first_seq = after.get(id, -1) + 1
            shown = self._shown(id, steps)
            for table in self._tables(id, needed, wanted, shown, first_seq, last_seq):
                piece.append(table)
                rows += table.num_rows
                if rows >= _PIECE_ROWS:
                    yield _only(pa.concat_tables(piece), wanted, columns)
                    piece, rows = [], 0
        if rows:
            yield _only(pa.concat_tables(piece), wanted, columns)

    def table(
        self,
        columns: Sequence[str],
        names: Collection[str] | None = None,
        steps: tuple[float, float] = ALL_STEPS,
        after: Mapping[str, int] | None = None,
    ) -> pa.Table:
        pieces = list(self.scan(columns, names, steps, after))
        return pa.concat_tables(pieces) if pieces else EVENTS_SCHEMA.empty_table().select(columns)

    def holds(self, name: str) -> bool:
        """Reads no further than the first row of that name."""
        return any(
            _only(table, [name], ["name"]).num_rows
            for id, last_seq in self.visible.items()
            for table in self._tables(id, ["name"], [name], self._shown(id, ALL_STEPS), 0, last_seq)
        )

    def _shown(self, writer: str, steps: tuple[float, float]) -> tuple[float, float]:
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
        """One writer's rows within both ranges; `names` only rules out row groups."""
        vanished: set[EventFile] = set()
        while first_seq <= last_seq and steps[0] <= steps[1]:
            for file in self._catalog.files.get(writer, []):
                if file.last_seq < first_seq or file.first_seq > last_seq:
                    continue
                try:
                    tables = self._file_tables(file, columns, names, steps, (first_seq, last_seq))
                    # A live file may vanish half read, and its rows must not come twice.
                    yield from list(tables) if file.folder == LIVE else tables
                except FileNotFoundError:
                    if file not in vanished:  # merged since it was listed
                        vanished.add(file)
                        self._relist(thorough=True)
                        self._warn_of_losses()
                        break
                    self._note_loss(file, f"{file.path} is listed but cannot be opened")
                except DamagedRunError as error:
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
    ) -> Iterator[pa.Table]:
        read = None
        for group, zone in enumerate(self._groups.zones(file)):
            if not zone.may_hold(names, steps, seqs):
                continue
            read = read or self._groups.reading(file, cache=names is not None)
            cuts = {
                column: wanted
                for column, held, wanted in (("step", zone.step, steps), ("seq", zone.seq, seqs))
                if held is None or held[0] < wanted[0] or held[1] > wanted[1]
            }
            try:
                table = read(group, [*columns, *cuts])
            except DamagedRunError as error:
                self._note_loss(file, f"some rows of one file are left out: {error}")
            else:
                yield within(table, cuts).select(columns)


def within(table: pa.Table, ranges: Mapping[str, tuple[float, float]]) -> pa.Table:
    if not ranges:
        return table
    values = {column: table[column].to_numpy() for column in ranges}
    masks = [(values[c] >= low) & (values[c] <= high) for c, (low, high) in ranges.items()]
    kept = np.flatnonzero(functools.reduce(np.logical_and, masks))
    if len(kept) and kept[-1] - kept[0] + 1 == len(kept):
        return table.slice(kept[0], len(kept))
    return table.take(kept)


def _only(table: pa.Table, names: Sequence[str] | None, columns: Sequence[str]) -> pa.Table:
    if names is None:
        return table
    return table.select(columns).filter(pc.is_in(table["name"], pa.array(names, pa.string())))
