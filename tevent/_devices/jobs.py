"""The jobs that wait in the collector's queue: reductions, copies, host rows and marks."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tevent._core.recorder import Recorder, Request, Row, row_of_parts
from tevent._devices.device import Bytes, DeviceTensor, Reducer, Transfer, Wait
from tevent._devices.launches import Launches


def now_microseconds() -> int:
    return time.time_ns() // 1000


def _may_be_stored(request: Request) -> bool:
    """Whether the tensor could become a row, so that failing to read it drops one."""
    return request.due or request.loss


class Mark(NamedTuple):
    """A call that must come after the rows before it, and before those after it."""

    call: Callable[[], object]
    ends_step: bool = False


class Reduction:
    """Tensors of one device whose statistics are computed there. It keeps none of them alive."""

    def __init__(
        self, device: Reducer, requests: Sequence[Request], tensors: Sequence[DeviceTensor], at: int
    ) -> None:
        self.device, self.queued, self.seconds = device, time.monotonic(), 0.0
        self.rows = sum(map(_may_be_stored, requests))
        self._work = self.device.reduce(tensors)
        self._labels = [(r, t.dtype, t.shape) for r, t in zip(requests, tensors, strict=True)]
        self._microseconds = at
        self.fetch: tuple[Transfer | Exception, int] | None = None
        """The copy that brings its results, or why that failed to start, and their place in it."""

    def finished_rows(self) -> list[Row]:
        assert self.fetch is not None
        transfer, place = self.fetch
        if isinstance(transfer, Exception):
            raise transfer
        results, self.seconds = transfer()[place], self.device.seconds_of(self._work)
        return [
            row_of_parts(request, dtype, shape, parts, self._microseconds)
            for (request, dtype, shape), parts in zip(self._labels, results, strict=True)
        ]

    @staticmethod
    def fetch_together(reductions: Sequence[Reduction]) -> None:
        transfer: Transfer | Exception
        try:
            transfer = functools.cache(reductions[0].device.fetch([r._work for r in reductions]))
        except Exception as error:
            transfer = error
        for place, reduction in enumerate(reductions):
            reduction.fetch = transfer, place


class Copy:
    """A tensor on its way to the host, where the CPU kernel reads it."""

    def __init__(
        self, recorder: Recorder, request: Request, tensor: DeviceTensor, buffer: Bytes, at: int
    ) -> None:
        self._recorder, self._buffer, self._microseconds = recorder, buffer, at
        self.rows = int(_may_be_stored(request))
        self._label = request, tensor.dtype, tensor.shape
        self._wait: Wait = tensor.device.reader(tensor)(0, buffer)

    def finished_rows(self) -> list[Row]:
        self._wait()
        rows: list[Row] = []
        recorder, buffer = self._recorder.diverted(rows.append), self._buffer
        recorder.record_pieces(*self._label, lambda first: buffer, self._microseconds)
        return rows


Job = Mark | Row | Reduction | Copy | Launches


def rows_of(job: Job) -> int:
    return 0 if isinstance(job, Mark) else 1 if isinstance(job, Row) else job.rows
