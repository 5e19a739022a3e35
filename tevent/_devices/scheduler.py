"""Stands in for a hook's recorder from its first tensor on a device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from tevent._core.recorder import Recorder, Request, Row
from tevent._core.view import Lender, itemsize_of
from tevent._devices.collector import Collector
from tevent._devices.device import MOST_ELEMENTS_COPIED_FREELY, Bytes, Device, DeviceTensor, Reducer
from tevent._devices.fused import FusedDevice
from tevent._devices.jobs import Copy, Mark, Reduction, now_microseconds
from tevent._devices.launches import Launcher, serves
from tevent._devices.pinned import PinnedBuffers
from tevent._environment import number_from_environment

PIECE_BYTES = 16 << 20
JOB_BYTES = 1024
"""What a waiting job counts for against the cap on rows."""
FEWEST_JOBS = 256
CLOSE_SECONDS, HANG_SECONDS = 120.0, 10.0

OnNonfinite = Callable[[Request, int, int, int], object]
"""Gets the request, the step, and the counts of NaN and +Inf, in the order of capture."""


class Writer(Protocol):
    """What the scheduler needs of the run's writer."""

    flush_seconds: float
    before_flush: Callable[[float], object] | None

    @property
    def ended(self) -> tuple[int, dict[str, int]]: ...
    def end_step(self, step: int, mode_steps: dict[str, int]) -> None: ...
    def count_lost(self, rows: int, cause: BaseException) -> None: ...
    def count_device_time(self, seconds: float) -> None: ...


class Scheduler:
    """A recorder that also takes device tensors, and keeps all rows in the order of their capture.

    A tensor on the host is still read at once, but its row waits behind those of devices.

    Attributes:
        launcher: Takes a framework's tensors themselves, where the fused kernel reads them.
    """

    def __init__(
        self,
        recorder: Recorder,
        writer: Writer,
        step: int,
        on_nonfinite: OnNonfinite | None,
        lender: Lender | None,
        add_seconds: Callable[[float], object],
    ) -> None:
        self._recorder, self._writer = recorder, writer
        self._step, self._on_nonfinite = step, on_nonfinite
        self._most_jobs = max(recorder.full_bytes // JOB_BYTES, FEWEST_JOBS)
        self._pinned: PinnedBuffers | None = PinnedBuffers(recorder.staging)
        self._collector = Collector(
            recorder,
            self._add,
            writer.count_lost,
            writer.count_device_time,
            writer.flush_seconds / 2,
        )
        self.launcher = Launcher(self._collector, lender, self._most_jobs, add_seconds)
        recorder.on_nonfinite = self._seen if on_nonfinite else None
        self._host = recorder.diverted(self._put)
        self.use_threads = self._host.use_threads
        self.record_each = self._host.record_each
        self.copy_each = self._host.copy_each
        self.record_differences = self._host.record_differences
        self.record_strings = self._host.record_strings
        writer.before_flush = self._collector.drain

    def record(self, request: Request, source: object, microseconds: int | None = None) -> None:
        if type(source) is not DeviceTensor:
            self._host.record(request, source, microseconds)
            return
        self._collector.require_working()
        at = now_microseconds() if microseconds is None else microseconds
        if not request.due and source.numel > MOST_ELEMENTS_COPIED_FREELY:
            # Too large to copy at every step, so only its statistics are taken.
            request = request.changed(keep=False, reductions=(), digest=False, histogram=False)
        if reducing_device(request, source):
            self.reduce([request], [source], at)
        elif source.numel:
            self._record_values(request, source, at)
        else:
            nothing = np.empty(0, np.uint8)
            self._host.record_pieces(request, source.dtype, source.shape, lambda _: nothing, at)

    def reduce(
        self, requests: Sequence[Request], tensors: Sequence[DeviceTensor], at: int | None = None
    ) -> None:
        """Records tensors that have the same `reducing_device`, in one launch."""
        self._collector.require_working()
        device, at = tensors[0].device, now_microseconds() if at is None else at
        if isinstance(device, FusedDevice):
            device.launch(self.launcher, requests, tensors, at)
        else:
            assert isinstance(device, Reducer)
            self._put(Reduction(device, requests, tensors, at))

    def _put(self, job: Row | Reduction | Copy) -> None:
        collector = self._collector
        collector.put(job)
        if len(collector.jobs) > self._most_jobs:
            collector.wait_for(lambda: len(collector.jobs) <= self._most_jobs // 2)

    def _record_values(self, request: Request, tensor: DeviceTensor, at: int) -> None:
        size = tensor.numel * itemsize_of(tensor.dtype)
        if (buffer := self._buffer(size, tensor.device)) is not None:
            self._put(Copy(self._recorder, request, tensor, buffer, at))
        else:
            self._record_in_pieces(request, tensor, at)

    def _buffer(self, size: int, device: Device) -> Bytes | None:
        """A pinned buffer, waiting for room if need be. None if there can be none of that size."""
        pinned = self._pinned
        if pinned is None or size > pinned.largest:
            return None
        buffer = pinned.take(size, device)

        def found() -> bool:
            nonlocal buffer
            buffer = pinned.take(size, device)
            return buffer is not None

        if buffer is None:
            self._collector.wait_for(found)
        return pinned.take(size, device) if buffer is None else buffer

    def _record_in_pieces(self, request: Request, tensor: DeviceTensor, at: int) -> None:
        """Copies a tensor that is too large for the pinned buffers, and waits for each piece."""
        self._collector.drain()
        itemsize, read = itemsize_of(tensor.dtype), tensor.device.reader(tensor)
        size = min(PIECE_BYTES, self._pinned.largest if self._pinned else PIECE_BYTES)
        taken = self._buffer(size, tensor.device)
        buffer = np.empty(size, np.uint8) if taken is None else taken

        def read_piece(first: int) -> Bytes:
            piece = buffer[: (tensor.numel - first) * itemsize]
            read(first, piece)()
            return piece

        self._host.record_pieces(request, tensor.dtype, tensor.shape, read_piece, at)

    def _add(self, row: Row) -> None:
        self._recorder.add(row)
        if self._on_nonfinite and any(counts := row.nonfinite_counts):
            self._seen(row.request, None, *counts)

    def _seen(self, request: Request, _: object, nans: int, posinfs: int, neginfs: int) -> None:
        if self._on_nonfinite:
            self._on_nonfinite(request, self._step, nans, posinfs)

    def move_to(self, step: int, mode: str, mode_step: int, train_step: int = -1) -> None:
        def move() -> None:
            self._step = step
            self._recorder.move_to(step, mode, mode_step, train_step)

        self._host.move_to(step, mode, mode_step)
        self._collector.put(Mark(move))

    def hold(self, is_holding: bool) -> None:
        self._collector.put(Mark(functools.partial(self._recorder.hold, is_holding)))

    def release(self, **which: bool) -> None:
        self._collector.put(Mark(functools.partial(self._recorder.release, **which)))

    @property
    def revisions(self) -> int:
        return self._recorder.revisions

    def settle(self) -> None:
        self._collector.put(Mark(self._recorder.settle))

    def end_step(self, step: int, mode_steps: dict[str, int]) -> None:
        end = functools.partial(self._writer.end_step, step, mode_steps)
        self._collector.put(Mark(end, ends_step=True))
        self._collector.fetch(is_urgent=self._on_nonfinite is not None)

    def await_step(self, step: int) -> None:
        """Holds training back until that step has ended, unless the device seems to hang."""
        writer = self._writer
        if writer.ended[0] < step:
            self._collector.wait_for(lambda: writer.ended[0] >= step, patience=HANG_SECONDS)

    def finish(self, failed: bool) -> None:
        """Waits for all rows, or counts them as lost if the device seems to hang.

        A job that has `failed` waits less: a hang is likelier then, and it may soon be killed.
        """
        patience = HANG_SECONDS if failed else CLOSE_SECONDS
        self._collector.finish(number_from_environment("TEVENT_CLOSE_SECONDS", patience))

    def close(self) -> None:
        self._writer.before_flush = self._pinned = None
        self._collector.stop()


def reducing_device(request: Request, tensor: DeviceTensor) -> Device | None:
    """The device that can give the row with no copy of its own to the host, if that is so."""
    device, dtype = tensor.device, tensor.dtype
    if not tensor.numel:
        return None
    if isinstance(device, FusedDevice):
        return device if serves(request, dtype, tensor.shape) else None
    is_reduced = isinstance(device, Reducer) and device.reduces(dtype) and not request.needs_values
    return device if is_reduced else None
