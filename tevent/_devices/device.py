"""What the scheduler asks of a device."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tevent.exceptions import SMDebugRuntimeError

MOST_ELEMENTS_COPIED_FREELY = 1 << 16
"""A tensor of up to this size is cheap enough to copy to the host at every step."""

Bytes = NDArray[np.uint8]
Parts = NDArray[np.float64]
"""One tensor's results: each row is a te_part of c/summary.h."""
Wait = Callable[[], object]
Reader = Callable[[int, Bytes], Wait]
"""Queues a copy that fills the buffer with a tensor's elements, in C order from an index on."""
Transfer = Callable[[], list[list[Parts]]]
"""Waits for a fetch. Gives the results of each work, which are valid while that work lives."""


class GraphCapture(SMDebugRuntimeError):
    """The tensor's stream is recording a graph, so its values do not exist yet."""

    def __init__(self) -> None:
        super().__init__(
            "tensors are not recorded during CUDA graph capture, nor when the graph is replayed; "
            "call begin_step() and save_tensor() between replays"
        )


class Device(Protocol):
    """An accelerator, as a framework or the CUDA driver offers it.

    Work is queued behind whatever produces the tensor, and ahead of whatever may change or reuse
    its memory. No method waits for the device. The functions that they return do, and any thread
    may call those.
    """

    def pin(self, size: int) -> Bytes:
        """Allocates `size` bytes of host memory that any device can write to asynchronously."""

    def reader(self, tensor: DeviceTensor) -> Reader:
        """Returns a function that queues copies of the elements of `tensor` to the host."""


class Reducer(abc.ABC):
    """A `Device` whose statistics stay on it until they are fetched."""

    @abc.abstractmethod
    def reduces(self, dtype: str) -> bool:
        """Whether it can reduce this `dtype`. If not, the values travel to the host."""

    @abc.abstractmethod
    def reduce(self, tensors: Sequence[DeviceTensor]) -> Any:
        """Queues the reduction of `tensors`, none of them empty. Returns a work for `fetch`."""

    @abc.abstractmethod
    def may_fetch(self, beside_training: bool) -> bool:
        """Whether this thread may call `fetch` now.

        `beside_training` is True on the collector's thread, which runs while training goes on.
        """

    @abc.abstractmethod
    def fetch(self, works: Sequence[Any]) -> Transfer:
        """Queues one copy of the results of all `works`. A work may be fetched more than once."""

    def seconds_of(self, work: Any) -> float:
        """The device's time for a `work` whose results have come, or 0 if that is not known."""
        return 0.0


class DeviceTensor(NamedTuple):
    """A tensor that lies on a device."""

    device: Device
    dtype: str
    shape: tuple[int, ...]
    numel: int
    handle: Any
    """Whatever the device needs to reach the elements."""
