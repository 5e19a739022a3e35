"""Does a writer's flushes. Files go in such an order that a crash after any leaves a valid run."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tevent._core.recorder import Recorder
from tevent._environment import number_from_environment
from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.firings import Firing, firings_file, requested_stop, stop_file
from tevent._store.format import (
    EVENTS,
    LIVE,
    NO_EVENTS,
    EventFile,
    collections_path,
    head_path,
    start_path,
)
from tevent._store.heads import numbers_of
from tevent._store.liveness import HEARTBEAT_SECONDS, REMOTE_HEARTBEAT_SECONDS, this_process
from tevent._store.parquet.event_files import events_content, live_content
from tevent._store.places import is_large, place_path
from tevent._store.records import FAILED, CollectionsRecord, FileRecord, Head, StartRecord
from tevent._store.write.delivery import Delivery, RunDeleted
from tevent._store.write.merger import Merger
from tevent._store.write.meter import Meter
from tevent._store.write.options import StoreOptions
from tevent._store.write.outbox import Outbox, without_lost_blobs
from tevent._store.write.revisions import Revisions
from tevent._store.write.uploads import Uploads
from tevent._warnings import warn_safely
from tevent.exceptions import DamagedRunError, StoreUnavailable

CLOSE_SECONDS = 30.0
LOCAL_UPLOAD_THREADS = 2
SYNCING_UPLOAD_THREADS = 4  # they mostly wait for the disk, which would idle between their files
REMOTE_UPLOAD_THREADS = 8
NAMED_FILES = 8  # in a head; a follower that has missed more must list


def upload_threads(folder: RunFolder, fsync: bool) -> int:
    local_threads = SYNCING_UPLOAD_THREADS if fsync else LOCAL_UPLOAD_THREADS
    return REMOTE_UPLOAD_THREADS if folder.is_remote else local_threads


def _announce(folder: RunFolder, head: Head) -> None:
    """Stores the writer's first head, and refuses a store that does not give it back."""
    path, content = head_path(head.writer), records.encode(head)
    folder.add(path, content)

    def check() -> None:
        if not numbers_of(folder, head.writer) or folder.read(path) != content:
            raise OSError("it does not give back a file that was written to it")

    folder.writing(check)


class Publisher:
    """Stores a writer's rows and records. Only the flushing thread calls its methods.

    Other threads may assign `start`, `recorder`, `collections`, `ended` and `own_stop`, and append
    to `firings` and `unrecorded`.
    """

    def __init__(
        self, folder: RunFolder, writer: str, options: StoreOptions, first_id: str | None
    ) -> None:
        self._folder, self._options = folder, options
        period = REMOTE_HEARTBEAT_SECONDS if folder.is_remote else HEARTBEAT_SECONDS
        self.head = Head(writer, this_process(), period, time.time())
        self.patience = number_from_environment("TEVENT_CLOSE_SECONDS", CLOSE_SECONDS)
        """How long closing waits for a store that takes nothing."""
        if first_id is None:
            _announce(folder, self.head)

        self.start: StartRecord | None = None
        self.recorder: Recorder | None = None
        self.collections: list[dict[str, Any]] | None = None
        self.ended: tuple[int, dict[str, int]] = (-1, {})
        """The last step that has all its rows in the recorder, and the mode counters then."""

        self.firings: deque[Firing] = deque()
        self.unrecorded: deque[tuple[int, BaseException]] = deque()
        self.own_stop: str | None = None
        """The reason of this writer's own stop request, until that is stored."""
        self.requested_stop: str | None = None
        """The reason of a stop request that was found in the run."""

        self.delivery = Delivery(folder, self.head, options, first_id or writer)
        threads = upload_threads(folder, options.fsync)
        # Anywhere but on a local disk, an upload holds a second copy of its segment.
        max_bytes = options.staging_bytes // (1 if folder.is_local else 2)
        self.uploads = Uploads(self.delivery, writer, max_bytes, options.compression, threads)
        self.merger = Merger(folder, writer, self.delivery, options)
        self.meter = Meter(folder.url, self.uploads.staging)
        self.meter.own([*self.delivery.threads, *self.uploads.threads, self.merger.thread])
        self._outbox = Outbox()
        self._revisions = Revisions()
        self._stored_head = b"" if first_id else records.encode(self.head)

    def flush(self, hold_seconds: float = 0.0) -> None:
        """Stores the new rows, and then the head, which counts whatever could not be stored.

        It raises only `RunDeleted`.
        """
        last, record = self._collect(hold_seconds)
        if last:
            self._store_live(*last, record)
        self.merger.merge_if_due()
        self._store_head(record)

    def finish(self, status: str, error: str | None) -> None:
        """Stores all that is left, merges it into events/, and records how the writer ended."""
        began, url = time.monotonic(), self._folder.url
        self.meter.cost()  # reads the merging thread's clock, which ends with it
        if self.merger.is_busy:  # a pre-empted job may be killed before that ends
            self.flush()
        last, record = self._collect(0.0)
        if self.delivery.backlog or not self.merger.finish(record, last):
            # Everything is made safe first, in case the process is killed while it waits.
            if last:
                self._store_live(*last, record)
            self._store_head(record)
            self.delivery.await_spool(self.patience, began)
            self.merger.finish(record)
        if self.start and self.head.started and not self.delivery.holds_rows:
            has_peers = self.start.world_size > 1
            self.merger.settle_at_end(peers_may_have_died=has_peers and status == FAILED)
            while (
                self.merger.error
                and self.delivery.is_failing
                and time.monotonic() - began < self.patience
            ):
                time.sleep(0.5)
                self.merger.settle_at_end(peers_may_have_died=False)
            if self.head.last_seq < 0 and not (self.start.rank and self.start.writing_workers):
                self._store_no_events(record)
            if status != FAILED:
                self.merger.summarise_at_end()
        self.head.status, self.head.error = status, error
        is_stored = self._store_head(record)
        self.delivery.await_spool(self.patience, began)
        self._give_up()
        if not is_stored:
            warn_safely(f"could not record that {url} has ended")
        if self.delivery.backlog:
            warn_safely(f"{self.delivery.backlog}; `tevent repair` sends them")
        elif self.merger.error:
            warn_safely(
                f"{url}/events, which other engines than tevent read, is not the whole run until "
                f"`tevent repair` has mended it: {self._folder.describe(self.merger.error)}"
            )

    def _store_no_events(self, record: FileRecord) -> None:
        with contextlib.suppress(OSError, DamagedRunError):
            if not self._folder.list(EVENTS):
                self.delivery.send_replacement(NO_EVENTS, events_content([], record))

    def _give_up(self) -> None:
        """Stops waiting for the store, and counts the files that only memory held as lost."""
        lost, head = self.delivery.give_up(), self.head
        for path in lost:
            cause = OSError(f"{path} could not be stored, and neither could the spool hold it")
            folder, _, name = path.rpartition("/")
            if file := EventFile.parse(folder, name):
                self._drop(file, cause)
            elif path != head_path(head.writer):
                self._note_loss(cause)
        if lost:
            self.delivery.send_last_head(records.encode(head))

    @property
    def seconds_to_beat(self) -> float:
        return self.head.heartbeat + self.head.heartbeat_seconds - time.time()

    def beat(self) -> None:
        self._store_head(FileRecord(self.head.last_ended_step, self.head.mode_steps))

    def look_for_stop(self) -> None:
        if self.start and self.requested_stop is None and not self.delivery.is_failing:
            with contextlib.suppress(StoreUnavailable, FileNotFoundError):
                self.requested_stop = requested_stop(self._folder, self.start.attempt)

    def record_breakdown(self, cause: str) -> None:
        self.head.status, self.head.error, self.head.drop_cause = FAILED, cause, cause
        self.merger.finish(FileRecord(self.head.last_ended_step, self.head.mode_steps))
        self.beat()

    def stop(self) -> None:
        self.uploads.stop()
        self.merger.stop()
        self.delivery.stop()

    def _collect(self, hold_seconds: float) -> tuple[tuple[EventFile, pa.Table] | None, FileRecord]:
        """Takes the new rows, after storing the values and records that they depend on."""
        # Read before the rows are taken, so that no row of an ended step is left behind.
        record = FileRecord(*self.ended)
        recorder = self.recorder
        first_seq = self._outbox.next_seq
        rows = self._outbox.release(recorder.take(), hold_seconds) if recorder else None
        self.uploads.settle()
        failure = self._store_meta()
        self._store_firings_and_stop()
        while self.unrecorded:
            count, cause = self.unrecorded.popleft()
            self.head.rows_dropped += count
            self._note_loss(cause, "cannot record into")
        if rows is None:
            return None, record

        file = EventFile(LIVE, self.head.writer, first_seq, self._outbox.next_seq - 1)
        self.head.last_seq = file.last_seq
        if failure and not self.head.started:
            self._drop(file, failure)
            return None, record
        if lost_files := dict(self.uploads.lost):
            rows, lost = without_lost_blobs(rows, lost_files)
            if lost:
                if isinstance(cause := next(reversed(lost_files.values())), RunDeleted):
                    raise cause
                self.head.values_dropped += lost
                self._note_loss(cause)
        return (file, rows), record

    def _try_to_send(self, path: str, content: bytes) -> Exception | None:
        """For records. They are synced, being rare, small, and needed by all that follows."""
        try:
            self.delivery.send(path, content, fsync=True)
        except RunDeleted:
            raise
        except Exception as error:
            return error
        return None

    def _store_meta(self) -> Exception | None:
        """Stores the start record and changed collections. Returns the error, if any."""
        head, start = self.head, self.start

        def send(record: CollectionsRecord) -> None:
            if head.started:
                path = collections_path(head.writer, head.collections_revision + 1)
                self.delivery.send(path, records.encode(record), fsync=True)
            elif start:
                content = records.encode(replace(start, collections=record.collections))
                self.delivery.send(start_path(head.writer), content, fsync=True)

        try:
            if start and not head.started:
                head.started = self._revisions.store(start.collections, 0, send)
                # A reader must know the writer before it can meet the writer's rows.
                failure = self._try_to_send(head_path(head.writer), records.encode(head))
                if is_large(start.world_size) and not (failure or self.delivery.backlog):
                    self._try_to_send(place_path(start), b"\n")
                if start.attempt:
                    self.merger.settle_predecessors()
            if start and (collections := self.collections or start.collections):
                revision = head.collections_revision + 1
                head.collections_revision += self._revisions.store(collections, revision, send)
        except RunDeleted:
            raise
        except Exception as error:
            return error
        return None

    def _store_firings_and_stop(self) -> None:
        if not self.start:
            return
        files = []
        if firings := [self.firings.popleft() for _ in range(len(self.firings))]:
            files.append(firings_file(self.start.attempt, firings))
        if (reason := self.own_stop) is not None:
            self.own_stop = None
            files.append(stop_file(self._folder, self.start.attempt, reason))
        for path, content in files:
            if error := self._try_to_send(path, content):
                warn_safely(f"cannot store {path}: {self._folder.describe(error)}")

    def _store_live(self, file: EventFile, rows: pa.Table, record: FileRecord) -> None:
        try:
            content = live_content(rows, record, self._options.compression)
            began = time.monotonic()
            self.delivery.send(file.path, [memoryview(content)])
        except RunDeleted:
            raise
        except Exception as error:
            self._drop(file, error)
        else:
            named = [*self.head.live_files, (*file.seqs, len(content))]
            self.head.live_files = named[-NAMED_FILES:]
            self.merger.add(file, content, rows, record, time.monotonic() - began)

    def _drop(self, file: EventFile, cause: Exception) -> None:
        ranges = self.head.dropped_ranges
        if ranges and ranges[-1][1] + 1 == file.first_seq:
            ranges[-1] = ranges[-1][0], file.last_seq
        else:
            ranges.append(file.seqs)
        self.head.rows_dropped += file.last_seq - file.first_seq + 1
        self._note_loss(cause)

    def _note_loss(self, error: BaseException, failure: str = "cannot write to") -> None:
        first = self.head.drop_cause is None
        self.head.drop_cause = cause = self._folder.describe(error)
        if first:
            warn_safely(f"{failure} {self._folder.url}, so data is being dropped: {cause}")

    def _store_head(self, record: FileRecord) -> bool:
        """Stores the head if it has changed or a heartbeat is due. Returns False if that failed."""
        head = self.head
        head.last_ended_step, head.mode_steps = record.last_ended_step, record.mode_steps
        # A little early, since the flushing thread wakes at just this interval.
        beat_is_due = time.time() - head.heartbeat >= 0.9 * head.heartbeat_seconds
        if not beat_is_due and records.encode(head) == self._stored_head:
            self.delivery.check_run_remains()
            return True
        head.heartbeat, head.cost = time.time(), self.meter.cost()
        content = records.encode(head)
        if self._try_to_send(head_path(head.writer), content):
            return False
        self._stored_head = content
        return True
