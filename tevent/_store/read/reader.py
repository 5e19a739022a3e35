"""A snapshot of a run's rows, which moves on only when it is refreshed."""

from __future__ import annotations

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.files.spooled import spool_folder, spooled_files
from tevent._store.format import EVENTS_SCHEMA, HEADS, STATE, EventFile, collections_path
from tevent._store.heads import head_numbers
from tevent._store.liveness import STALL_SECONDS, is_gone
from tevent._store.parquet.columns import from_buffers, from_integers, to_integers, within
from tevent._store.read.catalog import Catalog, gaps
from tevent._store.read.firings import StoredFirings
from tevent._store.read.roster import Roster, Writer, status_of
from tevent._store.read.values import read_value
from tevent._store.records import FINISHED, RUNNING, CollectionsRecord, Documents
from tevent.exceptions import DamagedRunError, TeventWarning

ALL_STEPS = (0, math.inf)
_PIECE_ROWS = 1 << 16  # rows filtered at once; many small files cost little more than one
_STATE = from_buffers(pa.string(), 1, np.array([0, len(STATE)], np.int32), STATE.encode())[0]


class RunReader:
    """Reads a snapshot of a run. Abandoned rows are hidden, and so are those outside `steps`, whose
    ends are both included."""

    def __init__(
        self, folder: RunFolder, steps: tuple[float, float] = ALL_STEPS, warns: bool = True
    ) -> None:
        self.folder, self._warns = folder, warns
        self.roster = Roster(folder)
        self.firings = StoredFirings(self.roster)
        self.status = RUNNING
        self.visible: dict[str, int] = {}
        """Each writer's last `seq` in the snapshot. A new dict whenever it changes."""
        self.generation = 0
        """Goes up when rows that were visible may have become hidden."""
        self.steps = steps
        self._catalog = Catalog(folder)
        self._groups = self._catalog.groups
        self._listed_for: dict[str, tuple[int, str]] = {}
        self._hidden_from: dict[str, float] = {}
        self._collections: dict[str, tuple[int, Documents, dict[int, CollectionsRecord]]] = {}
        """Each writer's revision as last read, its collections, and the records behind them."""
        self._warned: set[object] = set()
        self._losses: dict[object, str] = {}
        self._gaps: list[str] = []

    def refresh(self) -> None:
        """Moves the snapshot on to what the run holds now."""
        self.roster.refresh()
        if self.status != FINISHED and self.roster.status() == FINISHED:
            self.roster.refresh()  # a successor's head may have come just after the listing
        while self._is_yet_to_hear_from_writers():
            time.sleep(0.5)
            self.roster.refresh()
        writers = self.roster.writers
        # Judged before the listing, so that the last files of a writer found dead are in it.
        status = self.roster.status()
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
        self.status = status  # last, since nobody refreshes a finished run again

    def _is_yet_to_hear_from_writers(self) -> bool:
        """Whether the run only looks ended because an outage has just silenced its writers."""
        return (
            time.monotonic() - self.folder.last_outage < STALL_SECONDS
            and self.roster.status() != RUNNING
            and any(w and not is_gone(w.head) for w in self.roster.current())
        )

    def _relist(self, thorough: bool) -> None:
        self._catalog.relist([writer.head for writer in self.roster.writers.values()], thorough)

    def _catch_head_up(self, writer: Writer) -> None:
        """Takes the writer's progress from its last file, which is newer than its head."""
        head = writer.head
        files = self._catalog.files.get(head.writer, [])
        for file in reversed(files):
            if head.last_seq < file.last_seq <= self.visible[head.writer]:
                try:
                    record = self._groups.record(file)
                except (FileNotFoundError, DamagedRunError):
                    continue  # the scan that needs the file will say so
                if record.last_ended_step > head.last_ended_step:
                    head.last_ended_step = record.last_ended_step
                    head.mode_steps = record.mode_steps
                return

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
        headless = self._catalog.files.keys() - self.roster.heads.keys()
        if headless:  # unless it began after the roster was read
            headless -= head_numbers(self.folder.list(HEADS)).keys()
        unseen = (f"writer {id} has rows and no head, so they are not shown" for id in headless)
        return [*self._losses.values(), *self._gaps, *self.firings.damage, *sorted(unseen)]

    def _is_replaced_from(self, id: str, seq: int) -> bool:
        """Whether a restart has replaced every step that the rows from `seq` on could belong to.
        Then their loss does not matter."""
        writer = self.roster.writers[id]
        if writer.hidden_from == math.inf:
            return False
        ended = writer.start.first_step - 1
        for file in [f for f in self._catalog.files.get(id, []) if f.last_seq < seq][-1:]:
            with contextlib.suppress(FileNotFoundError, DamagedRunError):
                ended = max(ended, self._groups.record(file).last_ended_step)
        return ended + 1 >= writer.hidden_from

    def _warn_of_losses(self) -> None:
        self._gaps = []
        for path, damage in self.roster.damage.items():
            self._note_loss(path, damage)
        identities: set[tuple[str, int]] = set()
        for id, writer in self.roster.writers.items():
            head, worker = writer.head, writer.start.worker
            if head.drop_cause:
                self._note_loss(("dropped", id), f"{worker} {head.describe_losses()}")
            if status_of(head) != RUNNING and (spooled := spooled_files(id)):
                waiting = f"{len(spooled)} files of {worker} wait in {spool_folder(id)}"
                self._note_loss(("spooled", id), f"{waiting}; `tevent repair` sends them")
            for first, last in gaps(self._catalog.files.get(id, []), head):
                if not self._is_replaced_from(id, first):
                    message = f"no file holds rows {first} to {last} of {worker} (writer {id})"
                    self._gaps.append(message)
                    self._warn_once((id, first), message)
            if (identity := (worker, writer.start.attempt)) in identities:
                self._warn_once(identity, f"several processes wrote as {worker}; set RANK for each")
            identities.add(identity)

    def collections(self) -> list[dict[str, Any]]:
        """The stored collections of every writer, oldest attempt first."""
        writers = self.roster.writers.values()
        return [document for writer in writers for document in self._collections_of(writer)]

    def _collections_of(self, writer: Writer) -> Documents:
        id, revision = writer.start.writer, writer.head.collections_revision
        known_at, documents, known = self._collections.get(id, (0, writer.start.collections, {}))
        needed: dict[int, CollectionsRecord] = {}

        def read(number: int) -> CollectionsRecord:
            path = collections_path(id, number)
            try:
                needed[number] = known.get(number) or records.decode(
                    CollectionsRecord, self.folder.read(path), path
                )
            except (DamagedRunError, FileNotFoundError) as error:
                self._warn_once(
                    path, f"later edits to the collections are lost with {path}: {error}"
                )
            return needed.get(number) or CollectionsRecord([], adds_to=0)

        if revision != known_at:
            documents = _at_revision(revision, writer.start.collections, read)
            self._collections[id] = revision, documents, needed
        return documents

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
                        self._relist(thorough=True)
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


def _at_revision(
    revision: int, at_start: Documents, read: Callable[[int], CollectionsRecord]
) -> Documents:
    """A writer's collections. `read` gives the record of any revision but 0."""
    if not revision:
        return at_start
    record = read(revision)
    if record.adds_to is None:
        return record.collections
    added = {document["name"]: document["tensor_names"] for document in record.collections}
    return [
        {**d, "tensor_names": d["tensor_names"] + added[d["name"]]} if d["name"] in added else d
        for d in _at_revision(min(record.adds_to, revision - 1), at_start, read)
    ]


def _only(
    table: pa.Table, names: Sequence[str] | None, columns: Sequence[str], states: bool = False
) -> pa.Table:
    if names is not None:
        table = table.filter(pc.is_in(table["name"], pa.array(names, pa.string())))
    kept = (pc.equal if states else pc.not_equal)(table["kind"], _STATE)
    table = table.select(columns)
    return table if pc.all(kept).as_py() else table.filter(kept)
