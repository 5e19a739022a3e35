"""Launches the fused kernel, and brings its results back."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tevent._core.view import itemsize_of
from tevent._devices import kernel
from tevent._devices.compiler import image_for, require_driver
from tevent._devices.device import (
    PART_FIELDS,
    Bytes,
    DeviceTensor,
    Parts,
    Reader,
    Transfer,
    Wait,
)
from tevent._devices.driver import PER_THREAD_STREAM, Event, Gpu, cuda_version
from tevent._devices.kernel import PART_BYTES, Operand

SHEET_PARTS = 4096
FIRST_SHEETS = 4  # taken early: allocating may wait for the device, or find it full


class Memory(NamedTuple):
    """Where a tensor's elements lie densely, and the stream that orders their use."""

    address: int
    stream: int
    owner: object


Locate = Callable[[Sequence[DeviceTensor], bool], list[Memory]]
"""Gives each tensor's memory. If its second argument is True, the elements must be in C order."""


class _Sheet:
    """A device buffer in which results collect, and its twin on the host. Both are reused once no
    work refers to the sheet."""

    def __init__(self, pool: list[tuple[int, Bytes]], buffers: tuple[int, Bytes]) -> None:
        self._pool, self._buffers = pool, buffers
        self.address, self.host = buffers
        self.parts = self.host.view(np.float64).reshape(-1, 1, PART_FIELDS)
        self.used = 0

    def __del__(self) -> None:
        self._pool.append(self._buffers)


class _Span(NamedTuple):
    sheet: _Sheet
    start: int
    end: int
    done: Event
    owners: list[object]


class Launcher:
    """Launches the kernel on one `gpu`. It takes no locks, so a signal handler may call it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        require_driver(cuda_version())
        image = image_for(gpu.architecture)
        with gpu.current():
            self._function = gpu.load(image, kernel.NAME)
            self.own_stream = gpu.new_stream()
            self._pool = [self._new_buffers() for _ in range(FIRST_SHEETS)]
        self._open: list[_Sheet] = []
        self._workspaces: dict[object, int] = {}

    def _new_buffers(self) -> tuple[int, Bytes]:
        size = SHEET_PARTS * PART_BYTES
        return self.gpu.allocate(size), self.gpu.pin(size)

    def _reserve(self, count: int) -> tuple[_Sheet, int]:
        try:
            sheet = self._open.pop()  # no other caller can reach it meanwhile
        except IndexError:
            sheet = self._new_sheet()
        if sheet.used + count > SHEET_PARTS:
            sheet = self._new_sheet()
        start = sheet.used
        sheet.used += count
        self._open.append(sheet)
        return sheet, start

    def _new_sheet(self) -> _Sheet:
        try:
            buffers = self._pool.pop()
        except IndexError:
            buffers = self._new_buffers()
        return _Sheet(self._pool, buffers)

    def launch(self, operands: Sequence[Operand], stream: int, owners: list[object]) -> list[_Span]:
        """Queues the kernel for `operands` on `stream`. The work that it returns keeps `owners`
        alive."""
        gpu, spans = self.gpu, []
        identity = (stream, threading.get_ident()) if stream == PER_THREAD_STREAM else stream
        with gpu.current():
            if (workspace := self._workspaces.get(identity)) is None:
                workspace = gpu.allocate(kernel.WORKSPACE_BYTES)
                gpu.zero(workspace, kernel.COUNTER_BYTES, stream)
                self._workspaces[identity] = workspace
            for first in range(0, len(operands), SHEET_PARTS):
                some = operands[first : first + SHEET_PARTS]
                sheet, start = self._reserve(len(some))
                results = sheet.address + start * PART_BYTES
                for blocks, parameter in kernel.launches(some, results, workspace):
                    gpu.launch(self._function, blocks, kernel.THREADS, parameter, stream)
                done = Event(gpu, stream)
                spans.append(_Span(sheet, start, start + len(some), done, owners))
        return spans

    def fetch(self, works: Sequence[list[_Span]]) -> Transfer:
        """Queues a copy of the results of `works`, and returns the wait for it.

        It uses a stream of its own, since the producer's may be gone by now, or capturing a graph.
        """
        gpu, spans = self.gpu, list(itertools.chain.from_iterable(works))
        extents: dict[_Sheet, tuple[int, int]] = {}
        for span in spans:
            start, end = extents.get(span.sheet, (span.start, span.end))
            extents[span.sheet] = min(start, span.start), max(end, span.end)
        # Small steps share a sheet, since thousands may be waiting for a slow store.
        if any(2 * sheet.used > SHEET_PARTS for sheet in extents):
            self._open.clear()  # so that the next step fits one sheet, and one copy
        with gpu.current():
            for span in spans:
                span.done.hold_up(self.own_stream)
            for sheet, (start, end) in extents.items():
                target = sheet.host[start * PART_BYTES : end * PART_BYTES]
                gpu.download(target, sheet.address + start * PART_BYTES, self.own_stream)
            copied = Event(gpu, self.own_stream)

        def transfer() -> list[list[Parts]]:
            copied.wait()
            return [
                [parts for span in work for parts in span.sheet.parts[span.start : span.end]]
                for work in works
            ]

        return transfer


class FusedDevice:
    """A `Device` that runs the fused kernel.

    Args:
        launcher: The launcher of the tensors' GPU.
        locate: Gives the memory of each tensor.
        stream_ordered: Whether freed memory is reused only by later work on the same stream. A
            tensor then need not be kept alive until the kernel has run.
    """

    def __init__(self, launcher: Launcher, locate: Locate, stream_ordered: bool) -> None:
        self._launcher, self._locate, self._stream_ordered = launcher, locate, stream_ordered

    def reduces(self, dtype: str) -> bool:
        """Whether the kernel reads this `dtype`."""
        return dtype in kernel.DTYPES

    def may_fetch(self, beside_training: bool) -> bool:
        """True, whether `beside_training` or not: fetches have a stream of their own."""
        return True

    def reduce(self, tensors: Sequence[DeviceTensor]) -> list[_Span]:
        """Queues the kernel for `tensors`, each on its own stream. Returns a work for `fetch`."""
        located = list(zip(tensors, self._locate(tensors, False), strict=True))
        spans = []
        for stream, pairs in itertools.groupby(located, lambda pair: pair[1].stream):
            run = list(pairs)
            operands = [Operand(memory.address, t.numel, t.dtype) for t, memory in run]
            owners = [] if self._stream_ordered else [memory.owner for _, memory in run]
            spans += self._launcher.launch(operands, stream, owners)
        return spans

    def fetch(self, works: Sequence[list[_Span]]) -> Transfer:
        """Queues one copy of the results of all `works`, and returns the wait for it."""
        return self._launcher.fetch(works)

    def pin(self, size: int) -> Bytes:
        """Allocates `size` bytes of pinned host memory."""
        with self._launcher.gpu.current():
            return self._launcher.gpu.pin(size)

    def reader(self, tensor: DeviceTensor) -> Reader:
        """Returns a function that queues copies of the elements of `tensor` to the host."""
        (memory,) = self._locate([tensor], True)
        gpu, itemsize = self._launcher.gpu, itemsize_of(tensor.dtype)

        def read(first: int, target: Bytes) -> Wait:
            with gpu.current():
                gpu.download(target, memory.address + first * itemsize, memory.stream)
                copied = Event(gpu, memory.stream)
            owner = None if self._stream_ordered else memory.owner

            def wait() -> object:
                copied.wait()
                return owner  # the closure keeps it alive until the copy is done

            return wait

        return read
