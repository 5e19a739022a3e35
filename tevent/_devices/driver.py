"""The few calls of the CUDA driver that the fused kernel needs."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings.utils import get_cuda_native_handle

from tevent._devices.device import Bytes
from tevent.exceptions import SMDebugRuntimeError

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
# A thread that waits for such an event sleeps instead of spinning.
_EVENT_FLAGS = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING) | int(
    cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
)


def call(function: Any, *arguments: Any) -> Any:
    """Calls the driver or NVRTC, and returns what follows the status in its reply."""
    status, *values = function(*arguments)
    if status:  # success is 0
        raise SMDebugRuntimeError(f"{function.__name__} failed with {status.name}")
    return values[0] if len(values) == 1 else values


def device_count() -> int:
    call(cu.cuInit, 0)
    return int(call(cu.cuDeviceGetCount))


def cuda_version() -> int:
    """The newest major version whose machine code the driver loads."""
    return int(call(cu.cuDriverGetVersion)) // 1000


class Gpu:
    """One device's primary context, which the frameworks use too. It is never released.

    `is_capturing` and `Event.wait` may be called anywhere, and the rest within `current()`.
    """

    def __init__(self, index: int) -> None:
        call(cu.cuInit, 0)
        device = call(cu.cuDeviceGet, index)
        self.name: str = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        major, minor = (
            call(cu.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.architecture: int = 10 * major + minor
        self._context = call(cu.cuDevicePrimaryCtxRetain, device)
        self.idle_events: list[Any] = []
        self._idle_pinned: dict[int, list[int]] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU's context current, in the relaxed capture mode. In any other mode, a wait
        or an allocation would void a graph that some thread is capturing."""
        mode = call(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)
        try:
            call(cu.cuCtxPushCurrent, self._context)
            try:
                yield
            finally:
                cu.cuCtxPopCurrent()
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            status, capture = cu.cuStreamIsCapturing(stream)
        if status == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            return True
        # Any other error shows again at the launch.
        idle = cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE
        return bool(status == cu.CUresult.CUDA_SUCCESS and capture != idle)

    def load(self, image: bytes, name: bytes) -> Any:
        return call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, image), name)

    def new_stream(self) -> int:
        """Creates a stream that the legacy default stream does not wait for."""
        stream = call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        return int(get_cuda_native_handle(stream))

    def allocate(self, size: int) -> int:
        return int(call(cu.cuMemAlloc, size))

    def pin(self, size: int) -> Bytes:
        """Pinned memory. It is reused after its last view is gone, and never freed, since freeing
        would wait for the device."""
        idle = self._idle_pinned.setdefault(size, [])
        try:
            address = idle.pop()
        except IndexError:
            address = int(call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_PORTABLE))
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, idle.append, address).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)

    def zero(self, address: int, size: int, stream: int) -> None:
        call(cu.cuMemsetD8Async, address, 0, size, stream)

    def upload(self, address: int, source: Bytes, stream: int) -> None:
        call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.size, stream)

    def download(self, target: Bytes, address: int, stream: int) -> None:
        call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.size, stream)

    def launch(
        self, function: Any, blocks: int, threads: int, parameter: bytes, stream: int
    ) -> None:
        """The driver copies the parameter before it returns."""
        pointers = (ctypes.c_char_p * 1)(parameter)
        geometry = blocks, 1, 1, threads, 1, 1
        call(cu.cuLaunchKernel, function, *geometry, 0, stream, ctypes.addressof(pointers), 0)


class Event:
    """Marks all that has been queued on a stream so far."""

    _handle = None

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu = gpu
        try:
            self._handle = gpu.idle_events.pop()
        except IndexError:
            self._handle = call(cu.cuEventCreate, _EVENT_FLAGS)
        call(cu.cuEventRecord, self._handle, stream)

    def hold_up(self, stream: int) -> None:
        """Makes `stream` wait for this event."""
        call(cu.cuStreamWaitEvent, stream, self._handle, 0)

    def wait(self) -> None:
        with self._gpu.current():
            call(cu.cuEventSynchronize, self._handle)

    def __del__(self) -> None:
        if self._handle is not None:
            self._gpu.idle_events.append(self._handle)
