"""Measures one choice of the options, in rounds that are sized to fit the store and the time."""

from __future__ import annotations

import math
import statistics
import time
from dataclasses import dataclass

from tevent._store.read.values import numpy_dtype
from tevent.cli._bench.rank import RUN, Load, Rank
from tevent.cli._bench.scratch import Scratch
from tevent.cli._bench.workers import Workers

PROBE_BYTES = 64 << 10
FIRST_ROUND_BYTES, FIRST_ROUND_TENSORS = 64 << 20, 20_000
REQUESTS_IN_ROUND = 60  # about, one after another, to open, close, check and remove a run
MOST_GROWTH = 16
MOST_ROUNDS = 10  # of full size
STEP_BYTES, STEP_TENSORS = 100_000_000, 1000  # the most for one worker
PACED_STEPS = 4
_POOL_BYTES = 256 << 20  # for all workers, and more than a processor's cache
_SMALLEST_POOL_BYTES = 64 << 20


@dataclass(frozen=True)
class Case:
    workers: int
    tensor_bytes: int
    dtype: str
    compression: str

    @property
    def pool_bytes(self) -> int:
        return max(_POOL_BYTES // self.workers, _SMALLEST_POOL_BYTES, self.tensor_bytes)

    def load(self, share: int, steps: int = 1) -> Load:
        """About `share` bytes, in at least so many `steps`. Tensors that do not fit are cut."""
        element = numpy_dtype(self.dtype).itemsize
        size = max(min(self.tensor_bytes, share // steps) // element, 1) * element
        in_step = max(min(STEP_TENSORS, STEP_BYTES // size, share // steps // size), 1)
        return Load(size, max(share // size, steps), in_step)


@dataclass(frozen=True)
class Round:
    """The same tensors of all workers, saved once by tevent and once plainly."""

    tensor_bytes: int
    value_bytes: int
    stored_bytes: int
    """The size of the run's files."""
    device_bytes: int | None
    """What the kernel sent to the block device meanwhile, for any process."""
    seconds: float
    plain_seconds: float


class Measurement:
    """Each round is removed before the next, so the store never holds more than `room` bytes."""

    rounds: list[Round]
    """Those of full size. The smaller ones before them only find that size."""
    latency_seconds = math.inf
    """What opening a run takes. Closing one, which each round includes, takes about as long."""
    wait_seconds_per_byte: float
    buffer_bytes: int

    def __init__(self, case: Case, scratch: Scratch, workers: Workers, room: int) -> None:
        self.case, self._scratch, self._workers, self._room = case, scratch, workers, room
        self.written_bytes = self.compared_tensors = 0
        self._played: list[Round] = []
        self._last_seconds, self._fixed_seconds = 0.0, math.inf
        """What the last round took in all, and the least that any took outside its clocks."""

    def run(self, deadline: float, least_seconds: float) -> None:
        """Measures until about the deadline, or for `least_seconds` if the workers start late."""
        case, url = self.case, self._scratch.folder.address[0]
        self._workers.call(Rank.begin, url, case.dtype, case.compression, case.pool_bytes)
        deadline = max(deadline, time.monotonic() + least_seconds)

        last = self._play(self._first_load(deadline - time.monotonic()))
        while (growth := self._growth(last, deadline - time.monotonic())) >= 1.5:
            last = self._play(case.load(int(last.value_bytes / case.workers * growth)))
        self.rounds, share = [last], last.value_bytes // case.workers
        self._pace(case.load(share, PACED_STEPS), deadline)
        while len(self.rounds) < MOST_ROUNDS and time.monotonic() + self._last_seconds < deadline:
            self.rounds.append(self._play(case.load(share)))

    def _first_load(self, left: float) -> Load:
        """What plain writes, which need few requests, store in a sixth of the seconds `left`. It
        stays small enough for a slow codec and for tiny tensors, of which they tell nothing."""
        case, share, growth = self.case, PROBE_BYTES // self.case.workers, float(MOST_GROWTH)
        most = min(FIRST_ROUND_BYTES, FIRST_ROUND_TENSORS * case.tensor_bytes, self._room // 4)
        most //= case.workers
        seconds = 0.0
        while share < most and growth > 2:
            self._workers.call(Rank.prepare, load := case.load(share))
            taken = self._write_plainly(load)
            # The first is so small that it shows the latency of one request.
            seconds = seconds or max(left - REQUESTS_IN_ROUND * taken, left / 4) / 6
            growth = min(MOST_GROWTH, seconds / taken)
            share = int(share * max(growth, 1))
        self._scratch.empty()
        return case.load(min(share, most))

    def _growth(self, last: Round, left: float) -> float:
        """By how much the next round may be larger, to leave time for two or three of its size.
        On a distant store, one long round tells more than several that are mostly latency."""
        fixed = self._fixed_seconds
        aim = min(max(left / 3.5, 4 * fixed), left - fixed)
        fits = self._room / max(last.value_bytes, last.stored_bytes)  # rows take room too
        return min(MOST_GROWTH, fits, (aim - fixed) / (self._last_seconds - fixed))

    def _play(self, load: Load) -> Round:
        """The order alternates, since a store may be slower for what it has just taken."""
        began, workers, scratch = time.monotonic(), self._workers, self._scratch
        workers.call(Rank.prepare, load)
        if is_plain_first := len(self._played) % 2 == 0:
            plain_seconds = self._write_plainly(load)
            scratch.empty()

        self.latency_seconds = min(self.latency_seconds, workers.timed(Rank.open))
        before = scratch.disk and scratch.disk.bytes_written()
        seconds = workers.timed(Rank.save_all)
        after = scratch.disk and scratch.disk.bytes_written()
        sizes = scratch.sizes()
        files = {path.removeprefix(f"{RUN}/") for path in sizes}
        self.compared_tensors += sum(workers.call(Rank.check, files, seconds / 10))
        self.written_bytes += (stored := sum(sizes.values()))
        scratch.empty()

        if not is_plain_first:
            plain_seconds = self._write_plainly(load)
            scratch.empty()
        self._last_seconds = time.monotonic() - began
        self._fixed_seconds = min(self._fixed_seconds, self._last_seconds - seconds - plain_seconds)
        total, sent = self.case.workers * load.bytes, after - before if before and after else None
        self._played.append(Round(load.tensor_bytes, total, stored, sent, seconds, plain_seconds))
        return self._played[-1]

    def _write_plainly(self, load: Load) -> float:
        self.written_bytes += self.case.workers * load.bytes
        return self._workers.timed(Rank.write_plainly)

    def _pace(self, load: Load, deadline: float) -> None:
        """Finds training's wait when the store has caught up before each step."""
        workers, waits = self._workers, list[float]()
        workers.call(Rank.open)
        workers.call(Rank.prepare, load)
        while len(waits) < (PACED_STEPS if time.monotonic() < deadline else 2):
            waits.append(max(workers.call(Rank.save_step, len(waits))))
            self.buffer_bytes = sum(workers.call(Rank.flush))
        workers.call(Rank.close)
        self.written_bytes += sum(self._scratch.sizes().values())
        self._scratch.empty()
        step_bytes = self.case.workers * load.in_step * load.tensor_bytes
        # The first step pays once for touching the hook's buffers.
        self.wait_seconds_per_byte = statistics.median(waits[1:]) / step_bytes
