"""Keeps the run within the hook's `retention`, on a thread of the leading rank."""

from __future__ import annotations

import threading

import pyarrow as pa

from tevent._retention.compaction import Compactor
from tevent._session.attempt import Attempt
from tevent._session.listener import Listener
from tevent._store.places import is_large
from tevent._store.records import RUNNING
from tevent._warnings import warn_safely
from tevent.config._retention import Retention
from tevent.trials import create_trial

_MERGE_SHARE = 1 / 16  # of the size: what all writers together may hold back from compaction
_MERGE_BYTES = 256 << 20  # the same for each writer, where only the values are limited
_LEAST_MERGE_BYTES = 256 << 10
_ROUNDS_BEFORE_WARNING = 8  # a burst of rows may keep the run over its size for a few
_FAILING_SECONDS = 10.0  # how long a job that fails waits for a file that is being replaced


class _CalledOff(Exception):
    """The hook is closing."""


class Keeper(Listener):
    """Only merged rows can be compacted, so it looks after each merge, and at the end."""

    def __init__(self, attempt: Attempt, retention: Retention, compression: str | None) -> None:
        self._attempt, self._retention, self._compression = attempt, retention, compression
        pa.array([])  # pyarrow imports more at its first use, which would fail while Python exits
        self._merged = threading.Event()
        self._thread: threading.Thread | None = None
        self._compactor: Compactor | None = None
        self._has_begun = self._is_closing = self._has_failed = False
        self._is_large, self._rounds_over = False, 0
        self._warned: set[str] = set()

    def attempt_began(self) -> None:
        self._has_failed = False
        if not (writer := self._attempt.writer):
            return
        self._has_begun, self._is_large = True, is_large(writer.start.world_size)
        size, writers = self._retention.size, max(writer.start.writing_workers, 1)
        most_bytes = min(size * _MERGE_SHARE / writers, _MERGE_BYTES) if size else _MERGE_BYTES
        writer.hurry_merges(max(most_bytes, _LEAST_MERGE_BYTES), self._merged.set)
        if writer.leads and not self._attempt.shards_only:
            if not self._thread:
                self._thread = threading.Thread(target=self._work, name="tevent-keep", daemon=True)
                self._thread.start()
            writer.count_as_background(self._thread)

    def attempt_ending(self, failed: bool) -> None:
        self._has_failed = failed

    def _check(self) -> None:
        if self._is_closing:
            raise _CalledOff

    def _work(self) -> None:
        while self._merged.wait() and not self._is_closing:
            self._merged.clear()
            self._round(is_last=False)

    def _round(self, is_last: bool, leads: bool = True) -> None:
        folder = self._attempt.folder
        try:
            if not self._compactor:
                trial = create_trial(folder.address[0], storage_options=folder.address[1])
                if not leads and trial.status == RUNNING:
                    return
                self._compactor = Compactor(trial, self._retention, self._compression, self._check)
            left = self._compactor.compact(is_last=is_last).left
            self._rounds_over = self._rounds_over + 1 if left else 0
            is_final = is_last and (self._is_large or self._compactor.has_ended)
            if left and (is_final or self._rounds_over >= _ROUNDS_BEFORE_WARNING):
                self._warn_once("size", f"{folder.url}: {left[0]}")
        except _CalledOff:
            pass
        except Exception as error:
            self._compactor = None
            self._warn_once("error", f"cannot compact {folder.url}: {folder.describe(error)}")

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warn_safely(message)

    def detach(self) -> None:
        thread, self._thread = self._thread, None
        if not (self._has_begun and (writer := self._attempt.writer)):  # a forked child has none
            return
        self._has_begun = False
        if thread:
            self._is_closing = True
            self._merged.set()
            thread.join(_FAILING_SECONDS if self._has_failed else None)
        # Any rank may be the last to close. In a large job, looking would cost them all too much.
        is_concerned = thread or not self._is_large
        if is_concerned and not (self._has_failed or writer.run_was_deleted):
            self._is_closing = False
            self._round(is_last=True, leads=bool(thread))
