"""A GPU on which the fused kernel reads tensors that Python has located."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tevent._core.recorder import Request
from tevent._core.view import View, itemsize_of
from tevent._devices.device import Bytes, DeviceTensor, Reader, Wait
from tevent._devices.launches import Kernel, Launcher, dense_view

LEGACY_STREAM = 1


class Memory(NamedTuple):
    """Where a tensor's elements lie densely, and the stream that orders their use."""

    address: int
    stream: int
    owner: object


Locate = Callable[[DeviceTensor, bool], Memory]
"""Gives a tensor's memory. If its second argument is True, the elements must be in C order."""


def view_at(memory: Memory, tensor: DeviceTensor) -> View:
    return dense_view(memory.address, tensor.dtype, tensor.shape)


class FusedDevice:
    """A `Device` that runs the fused kernel.

    Args:
        kernel: The kernel on the tensors' GPU.
        locate: Gives the memory of each tensor.
        stream_ordered: Whether freed memory is reused only by later work on the same stream. A
            tensor then need not be kept alive until the kernel has run.
    """

    def __init__(self, kernel: Kernel, locate: Locate, stream_ordered: bool) -> None:
        self.kernel, self.locate, self._stream_ordered = kernel, locate, stream_ordered

    def launch(
        self,
        launcher: Launcher,
        requests: Sequence[Request],
        tensors: Sequence[DeviceTensor],
        microseconds: int,
    ) -> None:
        """Has the `launcher` record `tensors`, each on its own stream, by `requests` that the
        kernel serves. The rows get the time `microseconds`."""
        launcher.kernels[self.kernel.gpu.index] = self.kernel
        located = [
            (request, tensor, self.locate(tensor, request.keep or request.digest))
            for request, tensor in zip(requests, tensors, strict=True)
        ]
        for stream, entries in itertools.groupby(located, lambda entry: entry[2].stream):
            some, described, memories = zip(*entries, strict=True)
            views = list(map(view_at, memories, described))
            owners = None if self._stream_ordered else memories
            launcher.launch(self.kernel, list(some), views, stream, None, 0, owners, microseconds)

    def pin(self, size: int) -> Bytes:
        """Allocates `size` bytes of pinned host memory."""
        return self.kernel.gpu.pin(size)

    def reader(self, tensor: DeviceTensor) -> Reader:
        """Returns a function that queues copies of the elements of `tensor` to the host."""
        memory, itemsize = self.locate(tensor, True), itemsize_of(tensor.dtype)

        def read(first: int, target: Bytes) -> Wait:
            address = memory.address + first * itemsize
            copied = self.kernel.gpu.download(target, address, memory.stream)
            owner = None if self._stream_ordered else memory.owner

            def wait() -> object:
                copied.wait()
                return owner  # the closure keeps it alive until the copy is done

            return wait

        return read
