"""Publishes a writer's live/ files as one file of events/."""

from __future__ import annotations

import functools
import queue
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from tevent.store.delivery import Delivery, SpoolLost
from tevent.store.event_files import read_whole, write_events
from tevent.store.folder import RunFolder
from tevent.store.format import EVENTS, EventFile
from tevent.store.records import FileRecord

MERGE_SECONDS = 300.0
MERGE_ROWS = 1_000_000
MERGE_BYTES = 512 << 20  # in Arrow's form; only rows that hold their values come near it
MERGE_FILES = 1000
RETRY_SECONDS = 60.0


@dataclass
class _Group:
    """Consecutive rows. A retry covers the same ones, in case the failed try did store them."""

    record: FileRecord
    files: list[EventFile] = field(default_factory=list)
    unstored: pa.Table | None = None
    """The rows of the last of `files`, if that file was never written."""
    size: int = 0
    opened: float = field(default_factory=time.monotonic)

    def is_due(self) -> bool:
        return (
            time.monotonic() - self.opened >= MERGE_SECONDS
            or self.files[-1].last_seq - self.files[0].first_seq + 1 >= MERGE_ROWS
            or self.size >= MERGE_BYTES
            or len(self.files) >= MERGE_FILES
        )


class Merger:
    """Merges on its own thread, so that new rows do not wait. A failed merge loses nothing."""

    def __init__(self, folder: RunFolder, delivery: Delivery, compression: str | None) -> None:
        self._folder, self._delivery, self._compression = folder, delivery, compression
        self._open: _Group | None = None
        self._due: queue.SimpleQueue[_Group | None] = queue.SimpleQueue()
        self._unmerged: list[_Group] = []
        self._closing = False
        self.error: BaseException | None = None
        """Why the last merge failed, if it did."""
        self._thread = threading.Thread(target=self._work, name="tevent-merge", daemon=True)
        self._thread.start()

    def add(self, file: EventFile, size: int, record: FileRecord) -> None:
        self._open = self._open or _Group(record)
        self._open.files.append(file)
        self._open.size += size
        self._open.record = record

    def merge_if_due(self) -> None:
        if self._open and self._open.is_due():
            self._due.put(self._open)
            self._open = None

    def stop(self) -> None:
        self._due.put(None)

    def finish(self, record: FileRecord, last: tuple[EventFile, pa.Table] | None = None) -> bool:
        """Merges all that is left, with `last`, rows that are in no file yet. After a failure it
        has not stored those, and may be called again."""
        self._closing = True  # training is waiting, so its cores are free
        self.stop()
        self._thread.join()
        self._merge_unmerged()
        files = [*(self._open.files if self._open else []), *([last[0]] if last else [])]
        if files and not self._merge(_Group(record, files, last[1] if last else None)):
            return False
        self._open = None
        return True

    def _work(self) -> None:
        while True:
            try:
                group = self._due.get(timeout=RETRY_SECONDS if self._unmerged else None)
                if group is None:
                    return
                self._unmerged.append(group)
            except queue.Empty:
                pass
            self._merge_unmerged()
            pa.default_memory_pool().release_unused()  # the next merge is minutes away

    def _merge_unmerged(self) -> None:
        self.error = None
        self._unmerged = [group for group in self._unmerged if not self._merge(group)]

    def _merge(self, group: _Group) -> bool:
        first, last = group.files[0], group.files[-1]
        stored = group.files if group.unstored is None else group.files[:-1]
        merged = EventFile(EVENTS, first.writer, first.first_seq, last.last_seq)
        try:
            self._delivery.send(
                merged.path, functools.partial(self._write, group, stored), may_spool=False
            )
        except (Exception, SpoolLost) as error:
            self.error = error
            return False
        try:
            self._folder.remove(file.path for file in stored)
        except Exception as error:  # readers prefer the merged file, so what is left is harmless
            self.error = error
        return True

    def _write(self, group: _Group, stored: list[EventFile], sink: pa.NativeFile) -> None:
        def tables() -> Iterator[pa.Table]:
            for file in stored:
                yield from read_whole(self._folder, file)
            if group.unstored is not None:
                yield group.unstored

        write_events(sink, tables(), group.record, self._compression, hurry=self._closing)
