"""The thread that waits for devices, and hands on rows in the order of their capture."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TypeGuard

from tevent._core.recorder import Recorder, Row
from tevent._devices.device import Reducer
from tevent._devices.jobs import Job, Mark, Reduction, rows_of
from tevent._devices.launches import Launches
from tevent.exceptions import DataLossError, SMDebugRuntimeError

POLL_SECONDS = 0.0005
LINGER_SECONDS = 0.01
"""How long the thread leaves the GIL to a step that has just begun, whose device may be waiting for
work. Shorter steps share a wake-up."""

_abandoned: list[Job] = []
"""Jobs that were given up. They are never freed, since a device may yet write to them."""


def _is_unfetched(job: Job) -> TypeGuard[Reduction | Launches]:
    return job.is_open if type(job) is Launches else type(job) is Reduction and job.fetch is None


class Collector:
    """Finishes jobs in order, on a thread of its own.

    `add` gets each row, except that the fused kernel's go straight to the `recorder`. `lose` gets
    the number and cause of those that never came, and `spend` the seconds that devices took. Work
    that is `overdue_seconds` old is fetched without waiting for its step to end.

    Callers wait by polling and hold none of the thread's locks, so a signal handler may drain.
    """

    def __init__(
        self,
        recorder: Recorder,
        add: Callable[[Row], object],
        lose: Callable[[int, BaseException], object],
        spend: Callable[[float], object],
        overdue_seconds: float,
    ) -> None:
        self._recorder, self._add, self._lose, self._spend = recorder, add, lose, spend
        self._overdue_seconds = overdue_seconds
        self.jobs: deque[Job] = deque()
        """A job stays here until it is done, so the thread is idle while this is empty."""
        self._done = 0
        self._given_up: Exception | None = None
        self._delivering = threading.Lock()
        self._wakes: queue.SimpleQueue[bool | None] = queue.SimpleQueue()
        """Whether each is urgent. None ends the thread."""
        self._is_called = False
        self._thread = threading.Thread(target=self._work, name="tevent-devices", daemon=True)
        self._thread.start()

    def require_working(self) -> None:
        """Raises if the collector has given up. Call it before queueing work on a device."""
        if self._given_up:
            raise SMDebugRuntimeError(f"rows no longer come back from devices: {self._given_up}")

    def put(self, job: Job) -> None:
        """Queues a job. A host row or a mark that has nothing to wait for is handled at once."""
        if self._given_up:
            self._salvage(job, self._given_up)
        elif self.jobs or not isinstance(job, Mark | Row):
            self.jobs.append(job)
        elif isinstance(job, Row):
            self._add(job)
        else:
            job.call()

    def fetch(self, is_urgent: bool = True) -> None:
        """Starts one copy of the waiting results from each device, and wakes the thread."""
        if self.jobs:
            self._fetch(beside_training=False)
            if is_urgent or not self._is_called:
                self._is_called = True
                self._wakes.put(is_urgent)

    def _fetch(self, beside_training: bool) -> None:
        by_device: dict[Reducer, list[Reduction]] = {}
        for job in self.jobs.copy():
            if type(job) is Launches:
                job.is_open = False
            elif type(job) is Reduction and job.fetch is None:
                by_device.setdefault(job.device, []).append(job)
        for device, reductions in by_device.items():
            if device.may_fetch(beside_training):
                Reduction.fetch_together(reductions)

    def wait_for(
        self, condition: Callable[[], object], seconds: float = math.inf, patience: float = math.inf
    ) -> bool:
        """Waits until the condition holds or no job is left, and returns True.

        Returns False after `seconds` in all, or after `patience` seconds in which no job was done.
        """
        began = progressed = time.monotonic()
        done = self._done
        self.fetch()
        while self.jobs and not condition():
            time.sleep(POLL_SECONDS)
            with contextlib.suppress(IndexError):
                if _is_unfetched(self.jobs[0]):  # another thread has queued it since
                    self.fetch()
            now = time.monotonic()
            if done != self._done:
                done, progressed = self._done, now
            if now - began > seconds or now - progressed > patience:
                return False
        return True

    def drain(self, seconds: float = math.inf, patience: float = math.inf) -> bool:
        """Waits for the jobs so far, whatever other threads add meanwhile."""
        if not self.jobs:
            return True
        reached: list[bool] = []
        self.put(Mark(lambda: reached.append(True)))
        return self.wait_for(lambda: reached, seconds, patience)

    def finish(self, patience: float) -> None:
        """Drains the jobs, or gives up for good after `patience` seconds without progress.

        After giving up, rows that are on the host are still recorded, but no further step ends.
        """
        if self.drain(patience=patience):
            return
        can_record = self._delivering.acquire(timeout=1.0)  # if not, it is the store that hangs
        cause = self._given_up = TimeoutError(f"no result came from the device in {patience:g} s")
        if can_record:
            self._delivering.release()
        self._abandon(cause, can_record)

    def _abandon(self, cause: Exception, can_record: bool) -> None:
        jobs, self.jobs = self.jobs.copy(), deque()
        _abandoned.extend(jobs)
        if can_record:
            for job in jobs:
                self._salvage(job, cause)
        elif rows := sum(map(rows_of, jobs)):
            self._lose(rows, cause)

    def _salvage(self, job: Job, cause: Exception) -> None:
        if isinstance(job, Row):
            self._add(job)
        elif isinstance(job, Mark):
            if not job.ends_step:
                job.call()
        elif job.rows:
            self._lose(job.rows, cause)

    def stop(self) -> None:
        self._wakes.put(None)
        if not (self._given_up or self.jobs):
            self._thread.join()

    def _work(self) -> None:
        interval = min(max(self._overdue_seconds / 2, 0.005), 1.0)
        while True:
            with contextlib.suppress(queue.Empty):
                if (wake := self._wakes.get(timeout=interval)) is False:
                    wake = self._wakes.get(timeout=LINGER_SECONDS)
                if wake is None:
                    return
            self._is_called = False
            try:
                while self._advance():
                    self._done += 1
            except Exception as error:  # such as a want of memory; no one may be left waiting
                self._given_up = error
                self._abandon(error, can_record=False)

    def _advance(self) -> bool:
        """Finishes the oldest job, if its results have been fetched. Returns whether it did."""
        jobs = self.jobs
        if self._given_up or not jobs:
            return False
        job = jobs[0]
        if _is_unfetched(job):
            if time.monotonic() - job.queued > self._overdue_seconds:
                self._fetch(beside_training=True)
            if _is_unfetched(job):
                return False

        rows: list[Row] = []
        failure = None
        try:
            if isinstance(job, Launches):
                job.wait()
            elif not isinstance(job, Mark):
                rows = [job] if isinstance(job, Row) else job.finished_rows()
        except DataLossError:
            pass  # the writer has stopped, and has said so
        except Exception as error:
            failure = error.with_traceback(None)  # its frames would hold on to the buffers
        with self._delivering:
            if self._given_up:
                return False
            if failure and rows_of(job):
                self._lose(rows_of(job), failure)
            if isinstance(job, Mark):
                job.call()
            elif isinstance(job, Launches | Reduction):
                self._spend(job.seconds)
            if isinstance(job, Launches) and not failure:
                job.record(self._recorder)
            for row in rows:
                self._add(row)
            del job  # frees its buffer before anyone can see that it is done
            jobs.popleft()
        return True
