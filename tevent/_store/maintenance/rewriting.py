"""Replaces files of events/ by one with some of their rows, while the job may go on.

The new file first goes to live/, with a higher revision. From then on readers prefer it, and any
settling removes the old files and moves it to events/. So a kill leaves the old rows or the new.
"""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from tevent._store import records
from tevent._store.files.content import Copy, Overtaken
from tevent._store.files.folder import RunFolder
from tevent._store.format import COMPACTIONS, FORMAT_VERSION, LIVE, EventFile
from tevent._store.parquet.columns import with_unknown_columns
from tevent._store.parquet.event_files import read_source, write_events
from tevent._store.places import Places
from tevent._store.read.catalog import by_writer, list_event_files
from tevent._store.read.roster import Roster
from tevent._store.read.row_groups import RowGroups
from tevent._store.records import CompactionRecord
from tevent._store.write.settling import Settling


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
        numbers = (int(path.rpartition("/")[2].partition("-")[0]) for path in earlier)
        path = (
            f"{COMPACTIONS}/{self._new_number(max(numbers, default=0))}-{secrets.token_hex(4)}.json"
        )
        self._folder.add(path, records.encode(record))
        self._folder.remove(earlier)
        return path

    def replace(self, files: Sequence[EventFile], change: Callable[[pa.Table], pa.Table]) -> None:
        """Puts what `change` makes of these neighbouring files' rows in their place.

        Raises `Overtaken` or `FileNotFoundError` if another process has moved one of them.
        """
        first, last = files[0], files[-1]
        revision = self._new_number(max(file.revision for file in files))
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
            if listed - {target} != set(files):
                raise Overtaken(f"the rows of {target.path} have moved")

        self._folder.add(
            target.path, Copy(functools.partial(write, self._groups.record(last)), check)
        )
        self._settle(target)

    def finish_earlier(self) -> None:
        """Completes the replacements that a killed process has left in live/."""
        waiting = (file for file in list_event_files(self._folder, [LIVE]) if file.revision)
        for files in by_writer(waiting).values():
            self._settle(files[-1])

    def _settle(self, file: EventFile) -> None:
        def concerned() -> set[str]:
            places = Places(self._folder)
            return places.history([p.rank for id, p in places.known.items() if id == file.writer])

        (roster := Roster(self._folder, concerned)).refresh()
        # The writer is not told, since it is done with these rows.
        settling = Settling(roster, self._folder.add, self._compression, own_id=file.writer)
        settling.settle(lambda writer: writer.start.writer == file.writer, file.last_seq)
