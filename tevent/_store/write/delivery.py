"""Gets one writer's files into its run, through passing faults and outages."""

from __future__ import annotations

import contextlib
import math
import threading
import time

from tevent._store import records
from tevent._store.files import presence
from tevent._store.files.content import Content, Overtaken
from tevent._store.files.folder import MOMENT_SECONDS, RunFolder
from tevent._store.files.presence import Absence
from tevent._store.files.retries import jittered, retried
from tevent._store.format import EVENTS, TENSORS, EventFile, head_path
from tevent._store.heads import HeadFiles
from tevent._store.liveness import HEARTBEAT_SECONDS
from tevent._store.records import Head
from tevent._store.write.options import StoreOptions
from tevent._store.write.spool import Spool
from tevent._warnings import warn_safely
from tevent.exceptions import DamagedRunError

WRITE_TRIES = 6
OVERTAKE_SECONDS = 15.0
"""For how long rows wait for values that the store refuses while it takes heads."""


class RunDeleted(Exception):
    """The run was deleted, and must not be made again."""


class RunMissing(OSError):
    """The writer's first head is not there, and the run may have been deleted."""


class SpoolLost(BaseException):
    """The spool cannot be read, which ends the writer.

    It is no `Exception`, so that no handler takes it for one dropped file.
    """


_NO_FAULT_OF_THE_STORE = (RunDeleted, Overtaken, DamagedRunError)


class Delivery:
    """Sends files to the store, or keeps them in the spool until the store is back.

    Spooled files arrive in the order in which they were sent. The exception is a nearly full disk,
    where rows overtake the values that do not fit.
    """

    def __init__(self, folder: RunFolder, head: Head, options: StoreOptions, first_id: str) -> None:
        """The run counts as present while the first head of the writer `first_id` exists, or this
        writer's newest head does."""
        self._first_head = head_path(first_id)
        self._folder, self._fsync, self._own_head = folder, options.fsync, head
        self._head, self._last_head = head_path(head.writer), records.encode(head)
        self._heads = HeadFiles(folder, head.writer, options.fsync)
        self._head_lock = threading.RLock()
        self._head_sent_at = time.time()
        self.progress_at = time.monotonic()
        """When a file last arrived."""
        self.is_failing = self._stopped = self._warned = False
        self._cause = ""
        """The last failure, as text."""
        self._missing_since = self._beating_since = self._unreadable_since = math.inf
        self._fatal: BaseException | None = None
        self._spool = Spool(head.writer, options.spool_memory_bytes, options.fsync)
        self._presence = folder.presence()
        self._changed = threading.Condition()
        self._rounds_wanted = self._rounds_failed = 0
        self._thread = threading.Thread(target=self._work, name="tevent-spool", daemon=True)
        self._thread.start()
        self.threads = [self._thread]

    @property
    def backlog(self) -> str | None:
        """Says what waits in the spool, if anything does."""
        if not self._spool:
            return None
        return f"{len(self._spool)} files for {self._folder.url} wait in {self._spool.place}"

    @property
    def holds_rows(self) -> bool:
        """Whether event rows wait in the spool."""
        return self._spool.holds_rows

    def send(self, path: str, content: Content, fsync: bool = False) -> None:
        """Stores or spools the file, or raises. While a store keeps failing each file gets one try
        or none, so that it does not hold up training."""
        if self._fatal:
            raise self._fatal
        # Values may overtake the spool; rows and heads depend on what is in it.
        if not self._spool or (path.startswith(TENSORS) and not self.is_failing):
            try:
                tries = 1 if self.is_failing or self._spool else WRITE_TRIES
                self._send_now(path, content, tries, fsync)
                return
            except RunDeleted:
                raise
            except Exception:
                pass
        try:
            self._spool.add(path, content)
        except OSError as error:
            raise OSError(f"{self._cause}; {error}") from None
        with self._changed:
            self._changed.notify_all()
        if not self._warned:
            self._warned = True
            warn_safely(
                f"cannot write to {self._folder.url}, so files wait in {self._spool.place}: "
                f"{self._cause}"
            )

    def send_replacement(self, path: str, content: Content) -> None:
        """Stores a file durably, or raises. It is never spooled, since the caller goes on to remove
        the files that it replaces."""
        if self._fatal:
            raise self._fatal
        if self.holds_rows:
            raise OSError(self.backlog)
        self._keep_beating(2 * HEARTBEAT_SECONDS)  # closing may have many files to move
        self._send_now(path, content, 1 if self.is_failing else WRITE_TRIES, fsync=True)
        file, head = EventFile.parse(EVENTS, path.removeprefix(f"{EVENTS}/")), self._own_head
        if file and file.writer == head.writer:
            head.merged = max(file.seqs, head.merged or file.seqs)

    def check_run_remains(self) -> None:
        """Raises `RunDeleted` or `SpoolLost` if either is known. It makes no request."""
        if self._fatal:
            raise self._fatal
        if self._presence.absence() is Absence.DELETED:
            raise self._deleted()

    def _deleted(self) -> RunDeleted:
        self._fatal = deleted = RunDeleted()
        self._spool.clear()
        return deleted

    def _find_run(self) -> None:
        if self._folder.exists(self._first_head) or self._folder.exists(self._heads.newest):
            self._missing_since = math.inf
            return
        self._missing_since = min(self._missing_since, time.monotonic())
        if self._presence.absence() is Absence.DELETED or (
            self._folder.is_remote and self._has_been_missing(presence.MISSING_SECONDS)
        ):
            raise self._deleted()
        raise RunMissing("it was deleted, or is out of sight")

    def _has_been_missing(self, seconds: float) -> bool:
        return time.monotonic() - self._missing_since >= seconds

    def _put(self, path: str, content: Content, fsync: bool = False) -> None:
        self._find_run()
        if path != self._head:
            self._folder.publish(path, content, fsync or self._fsync)
            return
        assert isinstance(content, bytes)
        with self._head_lock:
            self._heads.put(content)
            self._last_head, self._head_sent_at = content, time.time()

    def _send_now(self, path: str, content: Content, tries: int, fsync: bool = False) -> None:
        try:
            retried(lambda: self._put(path, content, fsync), tries, final=_NO_FAULT_OF_THE_STORE)
        except _NO_FAULT_OF_THE_STORE:
            raise
        except Exception as error:
            self.is_failing, self._cause = True, self._folder.describe(error)
            raise
        self.is_failing = False
        if path != self._head:
            self.progress_at = time.monotonic()

    def await_spool(self, patience: float = 0.0, since: float = 0.0) -> None:
        """Waits for the spool to empty.

        It gives up once a new try has failed and no file has arrived for `patience` seconds,
        counted from `since` at the earliest. It gives up sooner on a run that seems deleted.
        """
        with self._changed:
            while self._spool and not (self._fatal or self._stopped):
                self._rounds_wanted += 1
                wanted = self._rounds_wanted
                self._changed.notify_all()
                while self._spool and self._rounds_failed < wanted and not self._fatal:
                    self._changed.wait()
                if self._seems_deleted() or (
                    time.monotonic() - max(since, self.progress_at) >= patience
                ):
                    return
                self._changed.wait(0.1 if self._spool else 0)

    def _seems_deleted(self) -> bool:
        is_unexplained = self._presence.absence() is Absence.UNKNOWN
        return is_unexplained and self._has_been_missing(MOMENT_SECONDS)

    def give_up(self) -> list[str]:
        """Ends the wait for the store. Returns the paths that neither it nor the spool's disk would
        take, or raises `RunDeleted`."""
        self.check_run_remains()
        if not self._spool:
            return []
        self._stop_draining()
        self._thread.join()
        if self._seems_deleted():
            self._spool.empty_memory()  # the spool stays, in case it is only out of sight
            raise RunDeleted
        lost = []
        for waiting in self._spool.empty_memory():
            try:
                if waiting.path == self._head:  # it must first count the other losses
                    lost.append(waiting.path)
                else:
                    self._put(waiting.path, waiting.held or b"")
            except Exception:
                lost.append(waiting.path)
        return lost

    def send_last_head(self, content: bytes) -> None:
        """Stores the head after `give_up`. If files remain in the spool it joins them, for a repair
        to send. Otherwise it gets one try."""
        with contextlib.suppress(Exception):
            if self._spool:
                self._spool.add(self._head, content)
                self._spool.empty_memory()
            else:
                self._put(self._head, content)

    def _stop_draining(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def stop(self) -> None:
        self._stop_draining()
        self._presence.close()

    def _work(self) -> None:
        pause = 0.0
        while not (self._stopped or self._fatal):
            with self._changed:
                self._changed.wait_for(lambda: self._spool or self._stopped)
                self._changed.wait_for(
                    lambda: self._stopped or self._rounds_wanted > self._rounds_failed,
                    jittered(pause),
                )
                round_number = self._rounds_wanted
            pause = 0.0 if self._drain() else min(2 * pause + 0.5, HEARTBEAT_SECONDS)
            with self._changed:
                if pause:
                    self._rounds_failed = round_number
                self._changed.notify_all()

    def _drain(self) -> bool:
        """Sends the spool's files, oldest first. Returns False if the store failed."""
        with_values = True
        while not (self._stopped or self._fatal):
            try:
                oldest = self._spool.oldest(with_values)
            except OSError as error:  # what follows in the spool may depend on this file
                self._unreadable_since = min(self._unreadable_since, time.monotonic())
                if time.monotonic() - self._unreadable_since >= presence.MISSING_SECONDS:
                    self._fatal = SpoolLost(f"the spool cannot be read: {error}")
                return False
            self._unreadable_since = math.inf
            if oldest is None:
                break
            waiting, content = oldest
            try:
                if content:  # it is empty if a repair has sent it
                    self._send_now(waiting.path, content, WRITE_TRIES - 2, fsync=True)
            except Exception:
                if (has_arrived := self._keep_beating(HEARTBEAT_SECONDS)) is not None:
                    since = min(self._beating_since, time.monotonic())
                    self._beating_since = since if has_arrived else math.inf
                has_waited = time.monotonic() - self._beating_since >= OVERTAKE_SECONDS
                if not (waiting.is_values and has_waited):
                    return False
                with_values = False
            else:
                self._spool.remove(waiting)
                self._keep_beating(2 * HEARTBEAT_SECONDS)
                if waiting.is_values or not self._spool:
                    self._beating_since = math.inf
        return with_values and not self._fatal

    def _keep_beating(self, after_seconds: float) -> bool | None:
        """Repeats the last head with a new heartbeat, if that is over `after_seconds` old.

        Otherwise readers would take the writer for stalled while newer heads wait. Returns whether
        the store took the head, or None if none was due.
        """
        with self._head_lock:
            if time.time() - self._head_sent_at <= after_seconds:
                return None
            head = records.decode(Head, self._last_head, self._head)
            head.heartbeat = time.time()
            try:
                self._put(self._head, records.encode(head))
            except Exception:
                return False
            return True
