"""Gets one writer's files into its run, through passing faults and outages."""

from __future__ import annotations

import json
import threading
import time

from tevent.store.content import Content
from tevent.store.folder import RunFolder
from tevent.store.format import TENSORS, head_path
from tevent.store.liveness import HEARTBEAT_SECONDS
from tevent.store.notices import warn_safely
from tevent.store.retries import jittered, retried
from tevent.store.spool import Spool, path_in_run

WRITE_TRIES = 6


class RunDeleted(Exception):
    """The writer's head is gone, so the run was deleted, and must not be recreated."""


class SpoolLost(BaseException):
    """Ends the writer: it is not an `Exception`, so that nothing takes it for one dropped file."""


class Delivery:
    """Files that went to the spool arrive in the order in which they were sent."""

    def __init__(self, folder: RunFolder, writer: str, fsync: bool) -> None:
        self._folder, self._fsync = folder, fsync
        self._head = head_path(writer)
        self._last_head: bytes | None = None
        self._head_sent_at = self.progress_at = time.monotonic()
        """When a file last arrived."""
        self._failing = self._stopped = self._warned = False
        self._fatal: BaseException | None = None
        self._spool = Spool(writer) if folder.is_remote else None
        self._changed = threading.Condition()
        self._rounds_wanted = self._rounds_failed = 0
        if self._spool is not None:
            threading.Thread(target=self._drain_for_good, name="tevent-spool", daemon=True).start()

    @property
    def backlog(self) -> str | None:
        """Says what waits in the spool, if anything does."""
        if not self._spool:
            return None
        return f"{len(self._spool)} files for {self._folder.url} wait in {self._spool.folder}"

    @property
    def is_failing(self) -> bool:
        return self._failing

    def send(self, path: str, content: Content, may_spool: bool = True) -> None:
        """Stores or spools the file, or raises. While a store keeps failing each file gets one try
        or none, so that it does not hold up training."""
        if self._fatal:
            raise self._fatal
        # Values may overtake the spool; rows and heads depend on what is in it.
        must_queue = self._spool and (self._failing or not path.startswith(TENSORS))
        if must_queue and not may_spool:
            raise OSError(self.backlog)
        if not must_queue:
            try:
                self._send_now(path, content, 1 if self._failing else WRITE_TRIES)
                return
            except Exception as error:
                if isinstance(error, RunDeleted) or self._spool is None or not may_spool:
                    raise
                if not self._warned:
                    self._warned = True
                    warn_safely(
                        f"cannot write to {self._folder.url}, so files wait in "
                        f"{self._spool.folder}: {self._folder.describe(error)}"
                    )
        assert self._spool is not None
        self._spool.add(path, content, self._fsync)
        with self._changed:
            self._changed.notify_all()

    def check_run_remains(self) -> None:
        """Raises `RunDeleted`, and nothing else."""
        try:
            remains = self._failing or self._folder.exists(self._head)
        except Exception:
            return
        if not remains:
            raise RunDeleted

    def _send_now(self, path: str, content: Content, tries: int) -> None:
        def send() -> None:
            if not self._folder.exists(self._head):
                raise RunDeleted
            self._folder.publish(path, content, self._fsync)

        try:
            retried(send, tries, final=(RunDeleted,))
        except Exception as error:
            self._failing = not isinstance(error, RunDeleted)
            raise
        self.progress_at = time.monotonic()
        if path == self._head and isinstance(content, bytes):
            self._last_head, self._head_sent_at = content, self.progress_at
        if path != self._head or self._spool is not None:  # a disk may have room for a head alone
            self._failing = False

    def await_spool(self, patience: float = 0.0, since: float = 0.0) -> None:
        """Until the spool is empty; or a new try has failed, and no file has arrived for `patience`
        seconds since the moment `since`."""
        with self._changed:
            while self._spool and not (self._fatal or self._stopped):
                self._rounds_wanted += 1
                wanted = self._rounds_wanted
                self._changed.notify_all()
                while self._spool and self._rounds_failed < wanted and not self._fatal:
                    self._changed.wait()
                if time.monotonic() - max(since, self.progress_at) >= patience:
                    return

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _drain_for_good(self) -> None:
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
        """False if the store failed."""
        assert self._spool is not None
        while not self._stopped:
            try:
                oldest = self._spool.oldest()
            except OSError as error:  # what follows in the spool may depend on this file
                self._fatal = SpoolLost(f"the spool cannot be read: {error}")
                return False
            if oldest is None:
                break
            try:
                self._send_now(path_in_run(oldest[0]), oldest[1], WRITE_TRIES - 2)
                self._spool.remove(oldest[0])
                self._keep_beating()
            except RunDeleted as deleted:
                self._fatal = deleted
                self._spool.clear()
            except Exception:
                return False
        return True

    def _keep_beating(self) -> None:
        """The newest head is last in the spool, and readers must not take the wait for a stall."""
        overdue = time.monotonic() - self._head_sent_at > 2 * HEARTBEAT_SECONDS
        if self._spool and self._last_head and overdue:
            head = {**json.loads(self._last_head), "heartbeat": time.time()}
            self._send_now(self._head, json.dumps(head).encode(), 1)
