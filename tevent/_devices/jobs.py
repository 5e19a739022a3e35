"""The jobs that wait in the collector's queue: reductions, copies, host rows and marks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tevent._core.recorder import Recorder, Request, Row, row_of_parts
from tevent._devices.device import Bytes, Device, DeviceTensor, Parts, Transfer, Wait


def now_microseconds() -> int:
    return time.time_ns() // 1000


def _may_be_stored(request: Request) -> bool:
    """Whether the tensor could become a row, so that failing to read it drops one."""
    return request.due or request.loss


class Mark(NamedTuple):
    """A call that must come after the rows before it, and before those after it."""

    call: Callable[[], object]
    ends_step: bool = False


class _Fetch:
    """One copy of several works' results. An error is kept until the results are asked for."""

    def __init__(self, device: Device, works: list[Any]) -> None:
        self._works = works  # the results lie in their buffers
        self._results: list[list[Parts]] | None = None
        self._transfer: Transfer | Exception
        try:
            self._transfer = device.fetch(works)
        except Exception as error:
            self._transfer = error

    def results(self) -> list[list[Parts]]:
        if isinstance(self._transfer, Exception):
            raise self._transfer
        if self._results is None:
            self._results = self._transfer()
        return self._results


class Reduction:
    """Tensors of one device whose statistics are computed there. It keeps none of them alive."""

    def __init__(
        self, requests: Sequence[Request], tensors: Sequence[DeviceTensor], at: int
    ) -> None:
        self.device, self.queued = tensors[0].device, time.monotonic()
        self.rows = sum(map(_may_be_stored, requests))
        self._work = self.device.reduce(tensors)
        self._labels = [(r, t.dtype, t.shape) for r, t in zip(requests, tensors, strict=True)]
        self._microseconds = at
        self.fetch: tuple[_Fetch, int] | None = None

    def finished_rows(self) -> list[Row]:
        assert self.fetch is not None
        fetch, place = self.fetch
        return [
            row_of_parts(request, dtype, shape, parts, self._microseconds)
            for (request, dtype, shape), parts in zip(
                self._labels, fetch.results()[place], strict=True
            )
        ]

    @staticmethod
    def fetch_together(reductions: Sequence[Reduction]) -> None:
        fetch = _Fetch(reductions[0].device, [reduction._work for reduction in reductions])
        for place, reduction in enumerate(reductions):
            reduction.fetch = fetch, place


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


Job = Mark | Row | Reduction | Copy


def rows_of(job: Job) -> int:
    return 0 if isinstance(job, Mark) else 1 if isinstance(job, Row) else job.rows
