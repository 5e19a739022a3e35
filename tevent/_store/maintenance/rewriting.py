"""Replaces files of events/ by one with some of their rows, while the job may go on.

The new file first goes to live/, with a higher revision. From then on readers prefer it, and any
settling removes the old files and moves it to events/. So a kill leaves the old rows or the new.
"""

from __future__ import annotations

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence, Set

import pyarrow as pa

from tevent._store import records
from tevent._store.files.content import Copy, Overtaken
from tevent._store.files.folder import RunFolder
from tevent._store.format import (
    COMPACTIONS,
    FORMAT_VERSION,
    LIVE,
    EventFile,
    copy_time,
    tensor_file_path,
    tensor_file_writer,
)
from tevent._store.parquet.columns import with_unknown_columns
from tevent._store.parquet.event_files import read_source, write_events
from tevent._store.parquet.tensor_files import Place, copy_parts
from tevent._store.places import Places
from tevent._store.read.catalog import by_writer, cover, list_event_files, uncovered
from tevent._store.read.compactions import BLANK_RECORD
from tevent._store.read.roster import Roster
from tevent._store.read.row_groups import RowGroups
from tevent._store.records import CompactionRecord
from tevent._store.write.settling import Settling

_GENERATION = 10**13  # a revision is a multiple of this, plus the time in milliseconds
_LONGEST_COMPACTION_SECONDS = 86400


def may_await_its_rows(tensor_path: str) -> bool:
    """Whether a compaction that is still going on may have made this file."""
    return time.time() - (copy_time(tensor_path) or 0) < _LONGEST_COMPACTION_SECONDS


class Rewriting:
    def __init__(
        self, folder: RunFolder, groups: RowGroups, compression: str | None = None
    ) -> None:
        self._folder, self._groups = folder, groups
        self._compression, self._last_number = compression, 0

    def _new_number(self, above: int) -> int:
        """By the clock, so that two processes do not give one name to different files."""
        self._last_number = max(time.time_ns() // 10**6, above + 1, self._last_number + 1)
        return self._last_number

    def store_record(self, record: CompactionRecord, earlier: Sequence[str]) -> str:
        """Stores a record that repeats the earlier ones, and removes those. Returns its path."""
        if not earlier:
            self._folder.add(BLANK_RECORD, b"")
            earlier = [BLANK_RECORD]
        numbers = (int(path.rpartition("/")[2].partition("-")[0]) for path in earlier)
        path = (
            f"{COMPACTIONS}/{self._new_number(max(numbers, default=0))}-{secrets.token_hex(4)}.json"
        )
        self._folder.add(path, records.encode(record))
        self._folder.remove(earlier)
        return path

    def replace(
        self,
        files: Sequence[EventFile],
        change: Callable[[pa.Table], pa.Table],
        half_written: Set[EventFile] = frozenset(),
        moves_values: bool = False,
    ) -> None:
        """Puts what `change` makes of these neighbouring files' rows in their place, and in that of
        any `half_written` replacement.

        Raises `Overtaken` or `FileNotFoundError` if another process has moved one of them.
        """
        first, last = files[0], files[-1]
        # A paused rival's replacement of the same files may yet arrive. It must lose to one that
        # moves values, whose old places are about to go.
        generation = max(file.revision for file in (*files, *half_written)) // _GENERATION
        revision = (generation + 1 + moves_values) * _GENERATION + self._new_number(0)
        target = EventFile(
            LIVE, first.writer, first.first_seq, last.last_seq, FORMAT_VERSION, 0, revision
        )
        schema = with_unknown_columns(map(self._groups.schema, files))

        def tables() -> Iterator[pa.Table]:
            for file in files:
                yield from map(change, read_source(self._folder, file, schema))

        def write(record: records.FileRecord, sink: pa.NativeFile) -> None:
            write_events(sink, tables(), record, self._compression, schema=schema)

        def check() -> None:
            listed = {
                file
                for file in list_event_files(self._folder, writers=[first.writer])
                if file.overlaps(target)
            }
            if listed - {target} - half_written != set(files):
                raise Overtaken(f"the rows of {target.path} have moved")

        self._folder.add(
            target.path, Copy(functools.partial(write, self._groups.record(last)), check)
        )
        self._settle(target)

    def copy_values(
        self, path: str, places: Sequence[Place]
    ) -> tuple[str, dict[Place, Place]] | None:
        """Stores a file of tensors/ with only these parts of one. Returns its path and their new
        places, or None if nothing would be saved."""
        if not (copy := copy_parts(self._folder, path, places)):
            return None
        new = tensor_file_path(tensor_file_writer(path), self._new_number(0))
        self._folder.add(new, copy[0])
        return new, copy[1]

    def finish_earlier(self) -> None:
        """Completes the replacements that a killed process has left in live/."""
        waiting = (file for file in list_event_files(self._folder, [LIVE]) if file.revision)
        for files in by_writer(waiting).values():
            half_written = self._settle(files[-1]).half_written
            supersede(self._folder, half_written, self._compression)

    def _settle(self, file: EventFile) -> Settling:
        def concerned() -> set[str]:
            places = Places(self._folder)
            return places.history([p.rank for id, p in places.known.items() if id == file.writer])

        (roster := Roster(self._folder, concerned)).refresh()
        # The writer is not told, since it is done with these rows.
        settling = Settling(roster, self._folder.add, self._compression, own_id=file.writer)
        settling.settle(lambda writer: writer.start.writer == file.writer, file.last_seq)
        return settling


def supersede(folder: RunFolder, halves: Set[EventFile], compression: str | None = None) -> None:
    """Gets rid of half-written replacements, by replacing their files with a plain copy.

    To just remove one would not be safe: it may be finished, and its files removed, at any moment.
    """
    for half in halves:
        (groups := RowGroups(folder)).relist(list_event_files(folder, writers=[half.writer]))
        files = cover(file for file in groups.sizes.keys() - halves if half.replaces(file))
        if half in groups.sizes and not uncovered(half.seqs, (file.seqs for file in files)):
            own = set(filter(half.overlaps, halves))
            with contextlib.suppress(FileNotFoundError, Overtaken):
                Rewriting(folder, groups, compression).replace(files, lambda rows: rows, own)
