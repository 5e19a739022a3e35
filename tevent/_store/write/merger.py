"""Publishes a writer's live/ files as one file of events/, and settles earlier attempts."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import xxhash

from tevent._store.files.content import Copy, Overtaken
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, EVENTS_SCHEMA, EventFile, taken_marker_path
from tevent._store.liveness import is_gone
from tevent._store.parquet import event_files
from tevent._store.parquet.event_files import fills_window, read_source, write_events
from tevent._store.places import Places
from tevent._store.read.roster import Roster, Writer
from tevent._store.read.summaries import is_worth_summarising
from tevent._store.records import RUNNING, FileRecord
from tevent._store.write.delivery import Delivery, SpoolLost
from tevent._store.write.options import StoreOptions
from tevent._store.write.settling import Settling
from tevent._store.write.summarising import summarise
from tevent.exceptions import DamagedRunError

MERGE_SECONDS = 300.0
MERGE_ROWS = 1_000_000
MERGE_BYTES = 512 << 20  # in Arrow's form; only rows that hold their values come near it
MERGE_FILES = 1000
RETRY_SECONDS = 60.0
SHORT_CLOSING_SECONDS = 0.25
_CLOSING_SUMMARY_SECONDS = 2.0
_TABLE_BYTES = 64 << 10  # about what a table takes besides its buffers


@dataclass
class _Group:
    """Consecutive files of live/ that become one. A retry merges exactly the same rows, since the
    failed try may have stored them."""

    record: FileRecord
    files: list[EventFile] = field(default_factory=list)
    unstored: pa.Table | None = None
    """The rows of the last of `files`, if that file was never written."""
    known: dict[EventFile, tuple[int, pa.Table | None]] = field(default_factory=dict)
    """The files that need no decoding while they have this digest. Either their rows are still in
    memory, or those have their final form and are copied."""
    size: int = 0
    stored_bytes: int = 0
    opened: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    """How long the store took for the files. Merging them takes it about twice that."""

    def is_due(self, most_seconds: float) -> bool:
        return (
            self.seconds >= most_seconds
            or time.monotonic() - self.opened >= MERGE_SECONDS
            or self.files[-1].last_seq - self.files[0].first_seq + 1 >= MERGE_ROWS
            or self.size >= MERGE_BYTES
            or len(self.files) >= MERGE_FILES
        )


def _precedes(writer: Writer, own: Writer) -> bool:
    """Whether `own` must settle `writer`: an earlier attempt of its rank or, for rank 0 and any
    that stands in for it, of a rank that readers no longer wait for."""
    earlier, later = writer.start, own.start
    leads = not (later.rank and later.writing_workers)
    is_left_over = leads and earlier.rank >= later.writing_workers
    return earlier.attempt < later.attempt and (earlier.rank == later.rank or is_left_over)


def _has_died(writer: Writer) -> bool:
    return writer.head.status == RUNNING and is_gone(writer.head)


class Merger:
    """Merges on its own thread, so that new rows do not wait. A failed merge loses nothing."""

    def __init__(
        self, folder: RunFolder, writer: str, delivery: Delivery, options: StoreOptions
    ) -> None:
        self._folder, self._delivery, self._compression = folder, delivery, options.compression
        self._writer, self._most_kept = writer, options.row_bytes // 2
        self._began = time.monotonic()
        self.closing_share = math.inf
        """Of the writer's lifetime, about the most that closing should wait for the last merge.
        Behind a slow store that takes more files, whose lengths grow with the run's."""
        self.store_seconds = 0.0
        """How long the store has taken for all files of live/."""
        self._has_predecessors = False
        """Whether earlier attempts are yet to be settled."""
        self._open: _Group | None = None
        self._due: queue.SimpleQueue[list[_Group] | None] = queue.SimpleQueue()
        self._unmerged: list[_Group] = []
        self._most_bytes, self._merged_value_bytes = math.inf, 0
        self._value_bytes: Callable[[], int] = int
        self._on_merged: Callable[[], object] = int
        self._unsummarised: list[EventFile] = []
        self._changed: set[str] = set()
        """The writers whose summaries are out of date."""
        self._closing = self._has_leftovers = self._peers_may_have_died = False
        self._has_settled = False
        """Whether it has settled before. If so it settles again at the end, since a folder that was
        out of sight looks settled."""
        self.error: BaseException | None = None
        """Why the last merge failed, if it did."""
        self.thread = threading.Thread(target=self._work, name="tevent-merge", daemon=True)
        self.thread.start()

    def add(
        self, file: EventFile, content: bytearray, rows: pa.Table, record: FileRecord, took: float
    ) -> None:
        """Takes note of a file that was stored, in `took` seconds."""
        group = self._open = self._open or _Group(record)
        group.files.append(file)
        group.size += rows.get_total_buffer_size()
        group.stored_bytes += len(content)
        group.record, group.seconds = record, group.seconds + took
        self.store_seconds += took
        if fills_window(rows):
            group.known[file] = xxhash.xxh3_64_intdigest(content), None
        elif group.size + _TABLE_BYTES * len(group.files) <= self._most_kept and not self._unmerged:
            group.known[file] = xxhash.xxh3_64_intdigest(content), rows

    def merge_if_due(self) -> None:
        allowed = self.closing_share * (time.monotonic() - self._began) / 2
        if not (group := self._open):
            return
        is_large = (
            group.stored_bytes + self._value_bytes() - self._merged_value_bytes >= self._most_bytes
        )
        if is_large or group.is_due(max(allowed, SHORT_CLOSING_SECONDS)):
            self._due.put([group])
            self._open, self._merged_value_bytes = None, self._value_bytes()

    def hurry(
        self, most_bytes: float, value_bytes: Callable[[], int], on_merged: Callable[[], object]
    ) -> None:
        """From now on it also merges once the new rows and their values take so many bytes."""
        self._most_bytes, self._value_bytes, self._on_merged = most_bytes, value_bytes, on_merged

    def settle_predecessors(self) -> None:
        """Starts settling the earlier attempts. Call it once the start record has been sent."""
        self._has_predecessors = True
        self._due.put([])

    @property
    def is_busy(self) -> bool:
        return self._has_predecessors or bool(self._unmerged)

    def stop(self) -> None:
        self._due.put(None)

    def finish(self, record: FileRecord, last: tuple[EventFile, pa.Table] | None = None) -> bool:
        """Merges all that is left, together with `last`, the rows that are in no file yet.

        Returns False if that failed. `last` is then not stored, and this may be called again.
        """
        self._closing = True  # training is waiting, so its cores are free
        self.stop()
        self.thread.join()
        self._merge_unmerged()
        group = self._open or _Group(record)
        files, unstored = ([*group.files, last[0]], last[1]) if last else (group.files, None)
        if files and not self._merge(_Group(record, files, unstored, group.known, group.size)):
            return False
        self._open = None
        return True

    def settle_at_end(self, peers_may_have_died: bool) -> None:
        """Moves to events/ whatever `finish` could not, and the rows of dead writers."""
        self._peers_may_have_died |= peers_may_have_died
        try:
            self._check_not_taken()
        except Exception as error:
            self.error = error
        if peers_may_have_died or self._has_predecessors or self._has_settled or self.error:
            self.error = None
            self._settle(lambda w, own: w is own or _precedes(w, own) or _has_died(w))
        elif self._has_leftovers:
            self._settle(operator.is_)
            self.error = None  # a leftover in live/ does not harm events/

    def _check_not_taken(self) -> None:
        """A repair or a restart that takes this writer for dead says so before it moves a file."""
        if self._folder.exists(taken_marker_path(self._writer)):
            raise Overtaken("another process has moved rows of this writer")

    def _to_read(self) -> set[str] | None:
        return Places(self._folder).to_settle(self._writer, self._peers_may_have_died)

    def _settle(self, is_chosen: Callable[[Writer, Writer], bool], last: float = math.inf) -> bool:
        """Settles each writer for which `is_chosen(writer, own)`. Returns False if that failed."""
        roster, self._has_settled = Roster(self._folder, self._to_read), True
        settling = Settling(
            roster, self._delivery.send_replacement, self._compression, self._writer
        )
        try:
            roster.refresh()
            if self._writer not in roster.writers:
                raise OSError("its start record has not arrived")
            settling.settle(lambda writer: is_chosen(writer, roster.writers[self._writer]), last)
        except (Exception, SpoolLost) as error:
            self.error = error
            return False
        self._changed |= settling.moved
        for file, damage in settling.damage.items():
            if file.writer == self._writer:  # readers report damage in other writers' files
                self.error = DamagedRunError(damage)
        return True

    def _work(self) -> None:
        while True:
            try:
                has_work = self._unmerged or self._has_predecessors
                groups = self._due.get(timeout=RETRY_SECONDS if has_work else None)
                if groups is None:
                    return
                self._unmerged += groups
                del groups  # or the rows that they hold would stay until the next merge
            except queue.Empty:
                pass
            self._merge_unmerged()
            if self._has_predecessors and self._settle(_precedes):
                self._has_predecessors = False
            self._summarise(is_called_off=lambda: self._closing)
            self._on_merged()
            pa.default_memory_pool().release_unused()  # the next merge is minutes away

    def summarise_at_end(self) -> None:
        """Gives up where that would keep the job waiting."""
        began = time.monotonic()
        allowed = min(self.closing_share * (began - self._began), _CLOSING_SUMMARY_SECONDS)
        self._summarise(lambda: time.monotonic() - began > allowed)

    def _summarise(self, is_called_off: Callable[[], bool]) -> None:
        """Brings the changed writers' summaries up to date. Readers can do without them."""
        if is_worth_summarising(self._unsummarised):
            self._changed.add(self._writer)
            self._unsummarised.clear()
        for writer in list(self._changed):
            if is_called_off() or self._delivery.is_failing:
                return
            with contextlib.suppress(Exception):
                summarise(self._folder, writer, is_called_off)
            if not is_called_off():
                self._changed.remove(writer)

    def _merge_unmerged(self) -> None:
        self.error = None
        self._unmerged = [group for group in self._unmerged if not self._merge(group)]

    def _merge(self, group: _Group) -> bool:
        """Publishes the group's file and removes its sources. Returns False if that failed."""
        first, last = group.files[0], group.files[-1]
        stored = group.files if group.unstored is None else group.files[:-1]
        merged = EventFile(EVENTS, first.writer, first.first_seq, last.last_seq)
        content = Copy(functools.partial(self._write, group, stored), self._check_not_taken)
        try:
            self._delivery.send_replacement(merged.path, content)
        except Overtaken:
            # Rows that are in no file yet go to live/, and the next call settles them.
            return group.unstored is None and self._settle(operator.is_, last.last_seq)
        except (Exception, SpoolLost) as error:
            self.error = error
            return False
        self._unsummarised.append(merged)
        try:
            self._check_not_taken()  # a PUT that was on its way could not be stopped
            self._has_leftovers |= not self._folder.remove(file.path for file in stored)
        except Overtaken:
            self._settle(operator.is_, last.last_seq)
        except Exception:  # readers prefer the merged file, so what is left is harmless for now
            self._has_leftovers = True
        return True

    def _write(self, group: _Group, stored: list[EventFile], sink: pa.NativeFile) -> None:
        def sources() -> Iterator[pa.Table | bytes]:
            for file in stored:
                if (source := self._known_source(file, group)) is not None:
                    yield source
                else:  # this also tells what is wrong with a file that has changed or gone
                    yield from read_source(self._folder, file, EVENTS_SCHEMA)
            if group.unstored is not None:
                yield group.unstored

        # For less than a window, a second thread would cost more than it saves.
        hurry = self._closing and group.size >= event_files.SORT_WINDOW_BYTES
        write_events(sink, sources(), group.record, self._compression, hurry)

    def _known_source(self, file: EventFile, group: _Group) -> pa.Table | bytes | None:
        if file in group.known:
            digest, rows = group.known[file]
            with contextlib.suppress(FileNotFoundError):
                if xxhash.xxh3_64_intdigest(content := self._folder.read(file.path)) == digest:
                    return content if rows is None else rows
        return None
