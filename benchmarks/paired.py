"""What contenders add to a bare training step, on a machine whose speed changes as it runs.

Each side of a comparison trains in a process of its own, and all but one are kept stopped. The turn
passes every few milliseconds, even in the middle of a step, so all sides meet the same machine. A
side's threads run only in its own turns, so its background work can slow no other side.

A hook with a budget acts on its own timing, which such turns would spoil. So in a *whole run* the
turn passes only between steps, `time.monotonic` stands still meanwhile, and all is charged, from
attaching the hook to closing it.

It needs no framework. The processes are forks, so call it where no thread pool has started yet, as
in `Settings.run_in`, and after the imports that the sides share.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np

from benchmarks.results import estimate

TURN_SECONDS = 0.02
WHOLE_TURN_SECONDS = 0.1  # stopping and waking a side's idle threads is no cost of a real run
FLUSH_SECONDS = 2.0
"""How long a hook waits between two flushes, and the longest that a side trains in one round."""
WARM_UP_STEPS = 2

_monotonic = time.monotonic
_FORK = multiprocessing.get_context("fork")
_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _PR_SET_PDEATHSIG = -1, -3, 1


@dataclass
class Job:
    step: Callable[[], object]
    """One training step. It returns when the step's work is done."""
    finish: Callable[[], object] = int
    """Does all the work that the steps have put off. They are charged for it."""
    once: float = 0.0
    """The seconds of `finish` that a run of any length pays only once. They are not charged."""
    each_flush: float = 0.0
    """Those that it pays every `FLUSH_SECONDS`. A shorter round is charged its share."""
    begin: Callable[[], object] = int
    """What precedes the first measured step. It is charged."""
    reported: float = 0.0
    """The percent that the contender says it has added. Its side may set this as it ends."""


Side = Callable[[], contextlib.AbstractContextManager[Job]]
"""Builds a fresh model and yields its job. Afterwards it verifies what was stored."""


def _fix_malloc() -> None:
    """glibc moves these thresholds as a program runs, and with them a step's page faults."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that every glibc accepts


def _clocks() -> tuple[float, float]:
    """The time, which is the same in all processes, and the CPU time of this one's threads."""
    return _monotonic(), time.process_time()


def _allow(thread: int, cores: list[int]) -> None:
    with contextlib.suppress(ProcessLookupError):  # it has ended
        os.sched_setaffinity(thread, cores)


class _OwnClock:
    def __init__(self) -> None:
        self.paused, self.turn_began = 0.0, _monotonic()

    def __call__(self) -> float:
        return _monotonic() - self.paused

    def pass_turn_if_over(self) -> None:
        if (now := _monotonic()) - self.turn_began >= WHOLE_TURN_SECONDS:
            signal.raise_signal(signal.SIGSTOP)
            self.turn_began = _monotonic()
            self.paused += self.turn_began - now


def _train(side: Side, is_over: ctypes.c_bool, is_whole: bool, results: Connection) -> None:
    os.setpgid(0, 0)  # the processes that it starts are stopped with it
    if prctl := getattr(_LIBC, "prctl", None):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # or it would stay stopped if the parent is killed
    with side() as job:
        for _ in range(WARM_UP_STEPS):
            job.step()
        signal.raise_signal(signal.SIGSTOP)
        marks, clock = [_clocks()], _OwnClock()
        if is_whole:
            time.monotonic = clock
        job.begin()
        while not is_over.value or len(marks) < 2:
            job.step()
            marks.append(_clocks())
            if is_whole and not is_over.value:
                clock.pass_turn_if_over()
        began = _clocks()
        job.finish()
        finishing = np.subtract(_clocks(), began)
    results.send((np.array(marks), finishing - job.once, job.each_flush, job.reported))


class _Runner:
    """One side's process, which is stopped except in its turns."""

    def __init__(self, name: str, side: Side, is_over: ctypes.c_bool, is_whole: bool) -> None:
        self.name, self._is_whole = name, is_whole
        self.turns: list[tuple[float, float]] = []
        self._results, sender = _FORK.Pipe(duplex=False)
        self.process = _FORK.Process(target=_train, args=(side, is_over, is_whole, sender))
        self.process.start()
        sender.close()

    def await_stop(self) -> None:
        change = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if change.si_code != os.CLD_STOPPED:
            raise RuntimeError(f"the process of {self.name!r} failed")

    def take_turn(self) -> None:
        # Cores differ in speed, and a thread stays on its own. So all sides start theirs alike.
        first, *others = cores = sorted(os.sched_getaffinity(0))
        threads = list(map(int, os.listdir(f"/proc/{self.process.pid}/task")))
        for thread in threads:
            _allow(thread, others if others and thread != self.process.pid else [first])
        began = time.monotonic()
        os.killpg(self.process.pid, signal.SIGCONT)
        for thread in threads:
            _allow(thread, cores)
        if not self._is_whole:
            time.sleep(TURN_SECONDS)
            os.killpg(self.process.pid, signal.SIGSTOP)
        self.await_stop()
        self.turns.append((began, time.monotonic()))

    def finish(self) -> np.ndarray:
        """Runs it to its end. Returns a step's wall, CPU and finishing seconds, and `reported`."""
        began = time.monotonic()
        os.killpg(self.process.pid, signal.SIGCONT)
        try:
            marks, finishing, each_flush, reported = self._results.recv()
        except EOFError:
            raise RuntimeError(f"the process of {self.name!r} failed") from None
        self.process.join()

        # Its own clock stands still between its turns.
        turns = np.array([*self.turns, (began, time.monotonic())])
        lengths = turns[:, 1] - turns[:, 0]
        ends = lengths.cumsum()
        own = np.interp(marks[:, 0], turns.flat, np.column_stack([ends - lengths, ends]).flat)
        # Only the time that it shared with the others counts, and so a part of its last step.
        steps = np.interp(ends[-2], own, np.arange(len(own)))
        cpu = np.interp(ends[-2], own, marks[:, 1]) - marks[0, 1]
        step = np.array([ends[-2] - own[0], cpu]) / steps
        all_steps = WARM_UP_STEPS + len(marks) - 1
        flushes = all_steps * step[0] / FLUSH_SECONDS
        put_off = (np.maximum(finishing - each_flush, 0) + each_flush * flushes) / all_steps
        return np.array([*(step + put_off), put_off[0], reported])


@contextlib.contextmanager
def _running(name: str, side: Side, is_over: ctypes.c_bool, is_whole: bool) -> Iterator[_Runner]:
    runner = _Runner(name, side, is_over, is_whole)
    try:
        runner.await_stop()
        yield runner
    finally:
        runner.process.kill()
        runner.process.join()


def _round(sides: dict[str, Side], seconds: float, is_whole: bool) -> dict[str, np.ndarray]:
    is_over = _FORK.RawValue(ctypes.c_bool)
    order = np.random.default_rng()  # a fixed order could beat with the machine's own rhythms
    with contextlib.ExitStack() as stack:
        runners = [
            stack.enter_context(_running(*item, is_over, is_whole)) for item in sides.items()
        ]
        while sum(end - start for start, end in runners[0].turns) < seconds:
            # Nobody has two turns in a row, which would find the caches warm.
            last = max(runners, key=lambda runner: runner.turns[-1:])
            others = [runner for runner in order.permutation(runners) if runner is not last]
            others.insert(order.integers(1, len(runners)), last)
            for runner in others:
                runner.take_turn()
        is_over.value = True
        return {runner.name: runner.finish() for runner in runners}


def compare(
    bare: Side,
    contenders: dict[str, Side],
    seconds: float,
    margin: float = 0.0,
    whole_run: float = 0.0,
) -> dict[str, dict[str, list[float]]]:
    """Measures in rounds, each with fresh processes, built in the reverse of the last order.

    It stops before `seconds` are spent, or when each contender's wall time is known to within
    `margin` points. With no seconds it runs one short round, which measures nothing. With
    `whole_run`, each round is a whole run of so many seconds for each side.

    Returns for each contender, with one value for each round: `wall` and `cpu`, the percent that it
    adds to the bare step; `finishing`, the points of `wall` that are `Job.finish`; `bare`, the
    seconds of the bare step; and `reported`, as in `Job`.
    """
    _fix_malloc()
    gc.freeze()  # or a collection would copy each page that a fork shares with this process
    sides, began = {"": bare, **contenders}, time.monotonic()
    keys = "wall", "cpu", "finishing", "bare", "reported"
    costs: dict[str, dict[str, list[float]]] = {n: {key: [] for key in keys} for n in contenders}
    rounds, length = 0, min(max(seconds / len(sides) / 10, 0.5), FLUSH_SECONDS)
    while True:
        times = _round(
            sides, (whole_run or length) if seconds else 2 * TURN_SECONDS, bool(whole_run)
        )
        sides, rounds = dict(reversed(sides.items())), rounds + 1
        bare_wall, bare_cpu, bare_finishing, _ = times.pop("")
        for name, (wall, cpu, finishing, reported) in times.items():
            put_off = (finishing - bare_finishing) / bare_wall
            shares = wall / bare_wall - 1, cpu / bare_cpu - 1, put_off
            for key, value in zip(
                keys, (*(100 * s for s in shares), bare_wall, reported), strict=True
            ):
                costs[name][key].append(float(value))
        # A few rounds may agree by chance.
        is_known = rounds >= 6 and all(
            estimate(cost["wall"])[1] <= margin for cost in costs.values()
        )
        if is_known or (time.monotonic() - began) * (rounds + 1) / rounds > seconds:
            return costs
