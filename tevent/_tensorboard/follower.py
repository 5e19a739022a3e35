"""Exports one writer's rows as they are stored, on a thread of its own."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import threading

from tevent._store.files.folder import RunFolder
from tevent._store.read.reader import RunReader
from tevent._warnings import warn_safely

_SHORTEST_PAUSE = 0.1
_SHORTEST_REMOTE_PAUSE = 10.0  # each round makes requests, and adds a file


class Follower:
    """Keeps a writer's export up to date.

    Its methods warn and never raise, since the run holds everything and can be exported again.
    """

    def __init__(
        self, folder: RunFolder, writer_id: str, destination: str, flush_seconds: float
    ) -> None:
        from tevent._tensorboard.conversion import Conversion

        self._reader = RunReader(folder, warns=False)
        self._reader.roster.choose = lambda: {writer_id}
        self._conversion = Conversion(self._reader, writer_id, destination)
        self._failure: str | None = None
        self._has_warned = False
        self._process = os.getpid()
        shortest = _SHORTEST_REMOTE_PAUSE if folder.is_remote else _SHORTEST_PAUSE
        self._pause = min(max(flush_seconds, shortest), threading.TIMEOUT_MAX)
        # A SimpleQueue is reentrant, so a signal handler may flush too.
        self._requests: queue.SimpleQueue[tuple[threading.Event, bool]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._follow, name="tevent-tensorboard", daemon=True)
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            self._thread.start()

    def flush(self, seconds: float = math.inf) -> None:
        """Waits until what the run holds now has been exported."""
        self._wait_for_a_round(seconds, last=False)

    def close(self, seconds: float = math.inf) -> None:
        """Exports what is left, and ends the thread. Call nothing after it."""
        if failure := self._wait_for_a_round(seconds, last=True):
            warn_safely(
                f"the TensorBoard export of {self._reader.folder.url} is incomplete: {failure}; "
                "`tevent export --tensorboard` writes it anew"
            )

    def _wait_for_a_round(self, seconds: float, last: bool) -> str | None:
        """Waits for one export. Returns why the export is not up to date, or None if it is."""
        if os.getpid() != self._process:
            return None
        if not self._thread.is_alive():
            self._export()
            return self._failure
        done = threading.Event()
        self._requests.put((done, last))
        if not done.wait(min(seconds, threading.TIMEOUT_MAX)):
            return f"it had not caught up after {seconds:g} s"
        return self._failure

    def _follow(self) -> None:
        last = False
        while not last:
            try:
                done, last = self._requests.get(timeout=self._pause)
            except queue.Empty:
                done = None
            self._export(with_open_step=done is not None)
            if self._failure and not (self._has_warned or last):
                self._has_warned = True
                warn_safely(f"cannot export to TensorBoard, and will keep trying: {self._failure}")
            if done:
                done.set()

    def _export(self, with_open_step: bool = True) -> None:
        try:
            self._reader.refresh()
            self._conversion.catch_up(with_open_step=with_open_step)
            self._failure = None
        except Exception as error:
            self._failure = self._reader.folder.describe(error)
