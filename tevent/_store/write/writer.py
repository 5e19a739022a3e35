"""One hook's writer: the thread that flushes, and the calls that training makes on it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tevent._core.recorder import Recorder
from tevent._core.staging import Staging
from tevent._store.files.folder import RunFolder
from tevent._store.firings import LOOK_SECONDS, Firing
from tevent._store.format import head_path
from tevent._store.heads import numbers_of
from tevent._store.records import FAILED, FINISHED, StartRecord
from tevent._store.write.delivery import RunDeleted, SpoolLost
from tevent._store.write.meter import CLOSING, FLUSHES, ROWS
from tevent._store.write.options import StoreOptions
from tevent._store.write.publisher import Publisher
from tevent._warnings import warn_safely
from tevent.exceptions import DataLossError

EARLY_FLUSH_BYTES = 16 << 20
HANG_SECONDS = 90.0

_WENT_BACK = "went back to an earlier step"

_open_writers: set[RunWriter] = set()
os.register_at_fork(after_in_child=_open_writers.clear)


def is_open_here(writer_id: str) -> bool:
    return any(writer.id == writer_id for writer in list(_open_writers))


def flush_writers_of(folder: RunFolder) -> None:
    """Publishes what this process has recorded into `folder`."""
    for writer in list(_open_writers):
        if writer.folder.identity == folder.identity:
            writer.flush(is_for_reader=True)


@dataclass
class _Request:
    """Wakes the flushing thread. Waiting uses a queue, which is safe in a signal handler."""

    everything: bool = False
    ending: tuple[str, str | None] | None = None
    done: queue.SimpleQueue[None] = field(default_factory=queue.SimpleQueue)


class RunWriter:
    """Writes one attempt of one worker into a run, whose folder must exist.

    It stores its first head when it is built, and takes rows after `begin`.
    """

    def __init__(
        self, folder: RunFolder, options: StoreOptions, first_id: str | None = None
    ) -> None:
        """`first_id` is that of the hook's first writer, if this is a later one."""
        self.folder = folder
        self.id = secrets.token_hex(8)
        self.stopped = False
        """Once true, nothing more is stored."""
        self.run_was_deleted = False
        self.flush_seconds = options.flush_seconds
        self.before_flush: Callable[[float], object] | None = None
        """If set, `flush` calls it with a time limit, to wait for the rows still on a device."""
        self.before_taking: Callable[[], object] = int
        """The flushing thread calls it before it takes the rows."""
        self._options = options
        self._publisher = Publisher(folder, self.id, options, first_id)
        self._meter = self._publisher.meter
        self.note_end = functools.partial(setattr, self._publisher, "ended")
        """As `end_step`, with its arguments in a tuple, at less cost and with no look at waits."""
        self._first_id = first_id or self.id
        self._earlier: list[RunWriter] = []
        """The hook's earlier writers that have files waiting, or have lost some."""
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._early_flush: _Request | None = None
        self._breakdown: str | None = None
        self._flushing_since, self._last_flush_seconds = math.inf, 0.0
        self._thread = threading.Thread(target=self._work, name="tevent-flush", daemon=True)
        self._meter.own([self._thread])
        self._thread.start()
        _open_writers.add(self)

    def begin(self, start: StartRecord, seconds_in_hook: Callable[[], float]) -> Recorder:
        """Stores the start record, and returns the recorder that takes this writer's rows."""
        self._meter.begin(seconds_in_hook, is_first=self._first_id == self.id)
        self.start = start
        full_bytes = min(self._options.row_bytes, EARLY_FLUSH_BYTES)
        recorder = self._recorder = Recorder(
            start.worker, start.attempt, self.id, self.staging, full_bytes, self._drain
        )
        self._publisher.start = start
        self._publisher.recorder = recorder
        self.flush()  # another writer can now see that this worker is taken
        return recorder

    def successor(self) -> RunWriter:
        """Returns the writer of the next attempt, for a job that goes back to an earlier step.

        This writer is closed now or, if it has files waiting for the store, when the next one
        closes.
        """
        self.flush()
        if self.run_was_deleted:
            return self
        self._meter.stop()
        following = RunWriter(self.folder, self._options, self._first_id)
        following._meter.has_warned = self._meter.has_warned
        following.flush()  # its head, so that the run never looks ended in between
        if not self._publisher.delivery.backlog:
            self._await_close(FAILED, _WENT_BACK)
        following._earlier = [w for w in (*self._earlier, self) if w.loss_count or not w.stopped]
        return following

    def set_collections(self, collections: list[dict[str, Any]]) -> None:
        self._publisher.collections = collections

    def end_step(self, step: int, mode_steps: dict[str, int]) -> None:
        """Says that the recorder has all the rows of this step."""
        self._publisher.ended = step, mode_steps
        self._meter.judge()

    @property
    def collections(self) -> list[dict[str, Any]]:
        return self._publisher.collections or self.start.collections

    @property
    def ended(self) -> tuple[int, dict[str, int]]:
        """What `end_step` was last given."""
        return self._publisher.ended

    @property
    def last_published_step(self) -> int:
        return self._publisher.head.last_ended_step

    @property
    def background_seconds(self) -> float:
        """See `Meter.background_seconds`."""
        return self._meter.background_seconds

    def keep_closing_short(self, share: float) -> None:
        """See `Merger.closing_share`."""
        self._publisher.merger.closing_share = share

    def hurry_merges(self, most_bytes: float, on_merged: Callable[[], object]) -> None:
        """See `Merger.hurry`."""
        uploads = self._publisher.uploads
        self._publisher.merger.hurry(most_bytes, lambda: uploads.stored_bytes, on_merged)

    def count_as_background(self, thread: threading.Thread) -> None:
        self._meter.own([thread])

    @property
    def leads(self) -> bool:
        """Whether this is rank 0, or stands in for it."""
        return not (self.start.rank and self.start.writing_workers)

    @property
    def store_seconds(self) -> float:
        """See `Merger.store_seconds`."""
        return self._publisher.merger.store_seconds

    def count_device_time(self, seconds: float) -> None:
        self._meter.device_seconds += seconds

    @property
    def is_falling_behind(self) -> bool:
        """Whether a flush is overdue and takes longer than the last, as on a store too slow."""
        usual = max(self.flush_seconds, self._last_flush_seconds)
        return time.monotonic() - self._flushing_since > usual

    @property
    def staging(self) -> Staging:
        return self._publisher.uploads.staging

    @property
    def requested_stop(self) -> str | None:
        """Why someone has asked this attempt to stop."""
        return self._publisher.requested_stop

    def count_lost(self, rows: int, cause: BaseException) -> None:
        """Counts rows that never reached the recorder as dropped. Any thread may call it."""
        self._publisher.unrecorded.append((rows, cause))

    def set_gaps(self, gaps: list[str]) -> None:
        """The next head stores them. The list must not change afterwards."""
        self._publisher.head.gaps = gaps

    def add_firings(self, firings: Iterable[Firing]) -> None:
        self._publisher.firings.extend(firings)

    def request_stop(self, reason: str) -> None:
        """Stores a request that all workers stop, without waiting for the store."""
        self._publisher.own_stop = reason
        self._ask(_Request())

    def flush(self, seconds: float = math.inf, is_for_reader: bool = False) -> None:
        """Waits, for at most `seconds`, until all that was recorded is stored or spooled.

        A reader's wait is no cost of recording.
        """
        if self.before_flush:
            self.before_flush(seconds)
        with contextlib.nullcontext() if is_for_reader else self._meter.waiting(FLUSHES):
            self._await(self._ask(_Request(everything=True)), seconds)
        if not is_for_reader:
            self._meter.judge()

    def close(self, status: str, error: str | None = None) -> None:
        with self._meter.waiting(CLOSING):
            for earlier in self._earlier:
                earlier._await_close(FAILED, _WENT_BACK)
            self._await_close(status, error)

    def _await_close(self, status: str, error: str | None) -> None:
        """Closes this writer. It gives up on a store that hangs, so that the process can exit."""
        began, publisher = time.monotonic(), self._publisher
        request = self._ask(_Request(ending=(status, error)))
        patience = publisher.patience + HANG_SECONDS
        while not self._await(request, 1.0):
            if time.monotonic() - max(began, publisher.delivery.progress_at) > patience:
                self._break_down(f"the store has taken nothing for {patience:g} s")
                self.disown()

    def withdraw(self) -> None:
        """Closes a writer that never began, and removes its heads."""
        self.close(FINISHED)
        with contextlib.suppress(OSError):
            numbers = numbers_of(self.folder, self.id)
            self.folder.remove(head_path(self.id, number) for number in reversed(numbers))

    def disown(self) -> None:
        """Stops using the writer without closing it, as a forked child must: it has no threads."""
        self.stopped = True
        _open_writers.discard(self)

    @property
    def is_empty(self) -> bool:
        """Whether it closed in good order without one row."""
        head = self._publisher.head
        return head.status == FINISHED and head.last_seq < 0

    @property
    def loss_count(self) -> int:
        """A number that grows whenever more data is lost."""
        head = self._publisher.head
        return head.rows_dropped + head.values_dropped + (self._breakdown is not None)

    def raise_losses(self, strict: bool = False) -> None:
        """Raises `DataLossError` if anything was dropped or is left in the spool.

        The spool of a run that seems deleted counts only if `strict`.
        """
        for earlier in self._earlier:
            earlier.raise_losses(strict)
        head = self._publisher.head
        if self._breakdown is not None:
            raise DataLossError(self._breakdown_message())
        if head.drop_cause:
            raise DataLossError(f"the writer of {self.folder.url} {head.describe_losses()}")
        if (
            self.stopped
            and (strict or not self.run_was_deleted)
            and (backlog := self._publisher.delivery.backlog)
        ):
            raise DataLossError(f"{backlog}; `tevent repair` sends them")

    def _break_down(self, cause: str) -> None:
        self._breakdown = cause
        warn_safely(self._breakdown_message())

    def _breakdown_message(self) -> str:
        return (
            f"the writer of {self.folder.url} broke down after step "
            f"{self._publisher.head.last_ended_step} and records no more: {self._breakdown}"
        )

    def _ask(self, request: _Request) -> _Request:
        self._requests.put(request)
        return request

    def _await(self, request: _Request, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        while not self.stopped:
            with contextlib.suppress(queue.Empty):
                request.done.get(timeout=0.05)
                break
            if time.monotonic() > deadline:
                return False
        return True

    def _drain(self) -> None:
        """Starts a flush, and at the cap waits until the rows have been taken."""
        while not (self.stopped or threading.current_thread() is self._thread):
            if self._early_flush is None:
                self._early_flush = _Request()
                self._ask(self._early_flush)
            if self._recorder.waiting_bytes < self._options.row_bytes:
                time.sleep(0)  # a loop that never gives up the GIL would starve the flush
                return
            with self._meter.waiting(ROWS):
                time.sleep(0.001)
        if self.stopped:
            self._recorder.take()  # nothing will store them

    def _work(self) -> None:
        request = None
        # Readers can then tell a paused writer from a process that has given up on its run.
        head = self._publisher.head
        head.process = {**head.process, "thread": threading.get_native_id()}
        try:
            request = self._flush_until_closed()
        except RunDeleted:
            self.run_was_deleted = True
            backlog = self._publisher.delivery.backlog
            doubt = f"; if it comes back, {backlog} for `tevent repair`" if backlog else ""
            warn_safely(
                f"{self.folder.url} was deleted, so nothing more is recorded into it{doubt}"
            )
        except BaseException as error:
            self._break_down(self.folder.describe(error))
            with contextlib.suppress(Exception, SpoolLost):
                self._publisher.record_breakdown(self.folder.describe(error))
        finally:
            self._publisher.stop()
            self.disown()
            if request:
                request.done.put(None)

    def _flush_until_closed(self) -> _Request:
        interval = self.flush_seconds
        due = time.monotonic() + interval
        looked_at = time.monotonic()
        while True:
            try:
                wait = min(due, looked_at + LOOK_SECONDS) - time.monotonic()
                wait = min(wait, self._publisher.seconds_to_beat)
                request = self._requests.get(timeout=max(wait, 0.0))
            except queue.Empty:
                if time.monotonic() < due:
                    self._publisher.beat()
                    if time.monotonic() >= looked_at + LOOK_SECONDS:
                        looked_at = time.monotonic()
                        self._publisher.look_for_stop()
                    continue
                request = _Request()
            if request.ending:
                self._publisher.finish(*request.ending)
                return request
            due = time.monotonic() + interval
            early = self._early_flush
            self.before_taking()
            began = self._flushing_since = time.monotonic()
            self._publisher.flush(hold_seconds=0.0 if request.everything else interval)
            self._flushing_since, self._last_flush_seconds = math.inf, time.monotonic() - began
            if request.everything:
                self._publisher.delivery.await_spool()
            if request is self._early_flush:
                self._early_flush = None
            # Early flushes may be many.
            if request is not early or time.monotonic() > looked_at + min(interval, LOOK_SECONDS):
                looked_at = time.monotonic()
                self._publisher.look_for_stop()
            request.done.put(None)
