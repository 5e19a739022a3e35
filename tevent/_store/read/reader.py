"""Finds and reads the rows of a snapshot."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import operator
import os
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store.files.filesystems import LastingExecutor, has_one_connection
from tevent._store.files.folder import RunFolder
from tevent._store.format import (
    ABANDONED,
    COMPACTIONS,
    EVENTS_SCHEMA,
    FOLDERS,
    ROW_FOLDERS,
    STATE,
    SUMMARIES,
    EventFile,
)
from tevent._store.parquet.columns import from_buffers, from_integers, to_integers, within
from tevent._store.read.compactions import read_compactions
from tevent._store.read.row_groups import WHOLE_FILE_BYTES, RowGroups
from tevent._store.read.snapshot import Snapshot
from tevent._store.read.summaries import (
    Summary,
    is_worth_summarising,
    list_summaries,
    read_summaries,
    seqs_after,
    summary_path,
)
from tevent._store.read.values import VALUE_COLUMNS, has_value, read_value
from tevent._store.records import CompactionRecord
from tevent.exceptions import DamagedRunError, SMDebugRuntimeError

ALL_STEPS = (0, math.inf)
_PIECE_ROWS = 1 << 16  # rows filtered at once; many small files cost little more than one
_PIECE_BYTES = 32 << 20  # only rows that hold their values come near it
_FEW_NAMES, _MANY_FILES = 16, 8
_LOCAL_THREADS, _REMOTE_THREADS = min(os.cpu_count() or 1, 4), 16
_STATE = from_buffers(pa.string(), 1, np.array([0, len(STATE)], np.int32), STATE.encode())[0]


class Removed(SMDebugRuntimeError):
    """A compaction has removed the row, or its values, since the reader found it."""


class RunReader(Snapshot):
    """Reads a snapshot's rows. Abandoned rows are hidden, and so are those outside `steps`, whose
    ends are both included."""

    def __init__(
        self, folder: RunFolder, steps: tuple[float, float] = ALL_STEPS, warns: bool = True
    ) -> None:
        super().__init__(folder, warns)
        self.steps = steps
        self._summaries: dict[str, Summary] = {}
        self._summaries_for: object = None
        self._compaction = (0, 0), CompactionRecord()

    @property
    def revision(self) -> int:
        """Goes up once the reader has seen that a compaction has rewritten some files."""
        return len(self._catalog.revisions) - 1

    @property
    def groups(self) -> RowGroups:
        return self._groups

    @property
    def sizes(self) -> dict[EventFile, int]:
        return self._catalog.sizes

    def files_of(self, writer: str) -> list[EventFile]:
        """In order, without repeats."""
        return self._catalog.files.get(writer, [])

    def relist(self) -> None:
        """Looks for the snapshot's rows again, since they may have moved."""
        self._relist(thorough=True)
        self._warn_of_losses()

    def compaction(self) -> CompactionRecord:
        """What compactions have removed, as far as the listed files show any."""
        if self.revision and self._compaction[0] != (version := (self.revision, len(self.visible))):
            self._compaction = version, read_compactions(self.roster)[0]
        return self._compaction[1]

    def stored_bytes(self) -> int:
        """The size of all the run's files."""
        others = (part for part in (*FOLDERS, SUMMARIES, COMPACTIONS) if part not in ROW_FOLDERS)
        listed = (entry.size for part in others for entry in self.folder.list(part).values())
        return sum(self._catalog.sizes.values()) + sum(listed)

    def summaries(self) -> dict[str, Summary]:
        """The summaries that describe the first files of their writers, with no row hidden. Each
        is read once, so the rows that a follower gets later are in none."""
        if (version := (self.generation, self.revision, len(self.visible))) != self._summaries_for:
            files, paths = self._catalog.files, {}
            large = [id for id in self.visible if is_worth_summarising(files.get(id, []))]
            stored = list_summaries(self.folder, large) if large else {}
            for id in large:
                names = (name for name in stored.get(id, []) if name[1] <= self.visible[id])
                if name := next(names, None):
                    paths[id] = summary_path(id, *name)
            self._summaries = {
                id: summary
                for id, summary in read_summaries(self.folder, paths).items()
                if summary.holds_for(files[id], self.sizes, self._hidden_from[id])
            }
            self._summaries_for = version
        return self._summaries

    def _files(
        self, writer: str, steps: tuple[float, float], first_seq: int, last_seq: int
    ) -> list[EventFile]:
        """The writer's files that may hold rows within both ranges."""
        files, spans = self._catalog.files.get(writer, []), [(first_seq, last_seq)]
        # A follower asks for the newest rows, and needs no summary to find them.
        if steps != ALL_STEPS and not first_seq and (summary := self.summaries().get(writer)):
            spans = [summary.seqs_of(steps), (summary.last_seq + 1, last_seq)]
        chosen: list[EventFile] = []
        for first, last in spans:
            begin = bisect.bisect_left(files, first, key=operator.attrgetter("last_seq"))
            end = bisect.bisect_right(files, last, key=operator.attrgetter("first_seq"))
            chosen += files[begin:end]
        if steps[1] < self._hidden_from.get(writer, math.inf) < math.inf:
            return [file for file in chosen if file.folder != ABANDONED]
        return chosen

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
        rows, size, after = 0, 0, after or {}
        ranges = {}
        for id, last_seq in self.visible.items():
            if (first_seq := after.get(id, -1) + 1) <= last_seq:
                first, last = self._shown(id, steps)
                ranges[id] = (steps[0] if states else first, last), first_seq, last_seq
        if self.folder.is_remote:
            self._groups.prefetch([f for id in ranges for f in self._files(id, *ranges[id])])
        for id in ranges:
            for table in self._tables(id, needed, wanted, *ranges[id]):
                piece.append(table)
                rows, size = rows + table.num_rows, size + table.get_total_buffer_size()
                if rows >= _PIECE_ROWS or size >= _PIECE_BYTES:
                    yield _only(pa.concat_tables(piece), wanted, columns, states)
                    piece, rows, size = [], 0, 0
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
        labelled = self.labelled()
        if any(
            label[0] == name and label[1] != STATE
            for s in labelled.values()
            for label in s.labels or ()
        ):
            return True
        after, columns = seqs_after(labelled), ["name", "kind"]
        return any(
            _only(table, [name], ["name"]).num_rows
            for id, last_seq in self.visible.items()
            for table in self._tables(
                id, columns, [name], self._shown(id, ALL_STEPS), after.get(id, -1) + 1, last_seq
            )
        )

    def labelled(self) -> dict[str, Summary]:
        """Those summaries that can stand in for their rows, in questions about names."""
        summaries = self.summaries() if self.steps == ALL_STEPS else {}
        return {id: summary for id, summary in summaries.items() if summary.labels is not None}

    def _shown(self, writer: str, steps: tuple[float, float]) -> tuple[float, float]:
        """The part of `steps` that is visible for this writer."""
        last = min(steps[1], self.steps[1], self._hidden_from[writer] - 1)
        return max(steps[0], self.steps[0]), last

    def row(self, writer: str, seq: int, name: str, columns: Sequence[str]) -> dict[str, Any]:
        for table in self._tables(writer, columns, [name], ALL_STEPS, seq, seq):
            if table.num_rows:
                return {column: table[column][0].as_py() for column in columns}
        if any(file.revision for file in self._files(writer, ALL_STEPS, seq, seq)):
            raise Removed
        raise DamagedRunError(
            f"row {seq} of writer {writer} ({name!r}) cannot be read from {self.folder.url}"
        )

    def value(self, row: Mapping[str, Any]) -> NDArray[Any]:
        """The kept values of a row that has the `VALUE_COLUMNS`."""
        try:
            return read_value(self.folder, row)
        except DamagedRunError:
            # A compaction removes a file of tensors/ only once no row points at it.
            self.relist()
            if not (row["blob_parts"] and self.revision):
                raise
            now = self.table(VALUE_COLUMNS, [row["name"]], (row["step"], row["step"])).to_pylist()
            if any(other["blob_parts"] == row["blob_parts"] for other in now):
                raise
        for other in now:
            if other["digest"] == row["digest"] and has_value(other):
                return self.value({**row, "blob_parts": other["blob_parts"]})
        raise Removed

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
            files = self._files(writer, steps, first_seq, last_seq)
            for file, found in self._read_ahead(files, columns, names, steps):
                given.clear()
                try:
                    seqs, may_repeat = (first_seq, last_seq), bool(len(repeats))
                    if (
                        found is None
                        or may_repeat
                        or not seqs[0] <= file.first_seq <= file.last_seq <= seqs[1]
                    ):
                        tables = self._file_tables(file, columns, names, steps, seqs, may_repeat)
                    else:
                        tables = iter([found])
                    for table in tables:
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

    def _read_ahead(
        self,
        files: list[EventFile],
        columns: Sequence[str],
        names: Sequence[str] | None,
        steps: tuple[float, float],
    ) -> Iterator[tuple[EventFile, pa.Table | None]]:
        """Yields each file. If a few names are wanted from many files, other threads find their
        rows beforehand. The rows are None otherwise, and after any failure."""
        if names is None or len(names) > _FEW_NAMES or len(files) < _MANY_FILES:
            yield from ((file, None) for file in files)
            return
        cuts = {} if steps == ALL_STEPS else {"step": steps}

        def read(file: EventFile) -> pa.Table | None:
            with contextlib.suppress(FileNotFoundError, DamagedRunError):
                rows = self._groups.rows_named(file, [*columns, *cuts], names, steps)
                return None if rows is None else within(rows, cuts)
            return None

        # Small files on a disk are mostly work for Python, which threads would only slow.
        is_small = self.sizes.get(files[len(files) // 2], 0) <= WHOLE_FILE_BYTES
        if has_one_connection(self.folder.fs) or (is_small and not self.folder.is_remote):
            yield from ((file, read(file)) for file in files)
            return
        threads = _REMOTE_THREADS if self.folder.is_remote else _LOCAL_THREADS
        with LastingExecutor(threads, "reader") as pool:
            reads = (pool.submit(read, file) for file in files)
            ahead = deque(itertools.islice(reads, 2 * threads))
            for file in files:
                ahead.extend(itertools.islice(reads, 1))
                yield file, ahead.popleft().result()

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
