"""Measures what one writer costs its job, and tells of a store that holds training up."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator

from tevent._core.staging import Staging
from tevent._store.records import Cost
from tevent._warnings import warn_safely

WARNING_SECONDS = 2.0
"""How long training must have waited before the warning, not counting its longest stall."""

VALUES, ROWS, FLUSHES, CLOSING = "values", "rows", "flushes", "closing"
_ADVICE = {
    VALUES: "it cannot take the values as fast as they are kept. Raise save_interval, keep "
    "statistics alone with ReductionConfig(), or use a faster store; `tevent bench` measures one",
    ROWS: "it cannot take the rows as fast as they are made. Raise save_interval, select fewer "
    "tensors, or use a faster store",
    FLUSHES: "each flush() waits for it. Call that less often, since the hook also flushes by "
    "itself, in the background",
}

# A thread without an owner, such as the S3 client's, counts for whichever meter reads it first.
_owners: weakref.WeakKeyDictionary[threading.Thread, Meter] = weakref.WeakKeyDictionary()
_counted: weakref.WeakKeyDictionary[threading.Thread, float] = weakref.WeakKeyDictionary()


class Meter:
    """The script's threads tell it of their waits, and the flushing thread reads `cost`."""

    def __init__(self, url: str, staging: Staging) -> None:
        self._url, self._staging = url, staging
        self.has_warned = False
        self.device_seconds = 0.0
        self._in_hook: Callable[[], float] | None = None
        self._final: Cost | None = None
        self._began = self._in_hook_before = self._background = self._waited_before = 0.0
        self._waits = dict.fromkeys((ROWS, FLUSHES, CLOSING), 0.0)
        self._waiting_since: float | None = None
        # The stretch of time, from the end of one wait to the last, that was mostly spent waiting.
        self._stretch_began, self._judged, self._longest = -math.inf, 0.0, 0.0
        self._stretch_waits = self._waits_by_cause()

    def own(self, threads: Iterable[threading.Thread]) -> None:
        _owners.update(dict.fromkeys(threads, self))

    def begin(self, seconds_in_hook: Callable[[], float], is_first: bool) -> None:
        """Starts measuring. The function gives the script's time in the hook, waits included. The
        hook's first writer also bears what setting up has taken."""
        self._new_cpu_seconds()
        self._in_hook_before = 0.0 if is_first else seconds_in_hook()
        self._began = time.monotonic() - (seconds_in_hook() - self._in_hook_before)
        self._waited_before, self._in_hook = self._waited(), seconds_in_hook

    def stop(self) -> None:
        """For a writer that is replaced, since what follows is its successor's."""
        self._final = self.cost()

    @contextlib.contextmanager
    def waiting(self, cause: str) -> Iterator[None]:
        """Counts its block as a wait. Waits that overlap count once."""
        if self._waiting_since is not None:
            yield
            return
        since = self._waiting_since = time.monotonic()
        try:
            yield
        finally:
            self._waiting_since = None
            self._waits[cause] += time.monotonic() - since

    def _waited(self) -> float:
        return sum(self._waits.values(), self._staging.waited_seconds)

    def cost(self) -> Cost | None:
        """The totals so far, or None if nothing is measured."""
        if self._final or self._in_hook is None:
            return self._final
        self._background += self._new_cpu_seconds()
        waited, since = self._waited() - self._waited_before, self._waiting_since
        in_hook, now = self._in_hook() - self._in_hook_before, time.monotonic()
        # A device's thread may wait for a segment too, while the script goes on.
        waited = min(waited + (0.0 if since is None else now - since), in_hook)
        return Cost(
            elapsed=round(now - self._began, 6),
            recording=round(in_hook - waited, 6),
            waiting=round(waited, 6),
            background=round(self.background_seconds, 6) if sys.platform == "linux" else None,
        )

    @property
    def background_seconds(self) -> float:
        """The devices' time so far, and the threads' CPU time as of the last `cost`."""
        return self._background + self.device_seconds

    def _new_cpu_seconds(self) -> float:
        """What tevent's threads have used since they were last read."""
        seconds = 0.0
        for thread in threading.enumerate() if sys.platform == "linux" else ():
            is_ours = thread.name.startswith("tevent-") and _owners.get(thread, self) is self
            if is_ours and thread.native_id:
                # Linux's number for a thread's clock. pthread_getcpuclockid may crash on a thread
                # that has just ended.
                with contextlib.suppress(OSError):
                    used = time.clock_gettime(~thread.native_id << 3 | 6)
                    seconds += used - _counted.get(thread, 0.0)
                    _counted[thread] = used
        return seconds

    def _waits_by_cause(self) -> dict[str, float]:
        waits = self._waits
        return {VALUES: self._staging.waited_seconds, ROWS: waits[ROWS], FLUSHES: waits[FLUSHES]}

    def judge(self) -> None:
        """After a step or a flush: warns, once, if waits have taken most of a stretch of time."""
        waits = self._waits
        total = self._staging.waited_seconds + waits[ROWS] + waits[FLUSHES]
        if total == self._judged or self.has_warned:
            return
        stall, self._judged, now = total - self._judged, total, time.monotonic()
        causes = self._waits_by_cause()
        waited, elapsed = total - sum(self._stretch_waits.values()), now - self._stretch_began
        if 2 * waited < elapsed:
            self._stretch_began, self._stretch_waits, self._longest = now, causes, 0.0
            return
        self._longest = max(self._longest, stall)
        if waited - self._longest >= WARNING_SECONDS:
            self.has_warned = True
            cause = max(_ADVICE, key=lambda c: causes[c] - self._stretch_waits[c])
            warn_safely(
                f"training has waited for {self._url} for {waited:.1f} of the last "
                f"{elapsed:.1f} s: {_ADVICE[cause]}"
            )
