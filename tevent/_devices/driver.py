"""The few calls of the CUDA driver that the fused kernel needs."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any, NoReturn

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings.utils import get_cuda_native_handle

from tevent._devices.device import Bytes
from tevent.exceptions import SMDebugRuntimeError

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
# A thread that waits for such an event sleeps instead of spinning.
_EVENT_FLAGS = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING) | int(
    cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC
)


def call(function: Any, *arguments: Any) -> Any:
    """Calls the driver or NVRTC, and returns what follows the status in its reply."""
    status, *values = function(*arguments)
    if status and status is not cu.CUresult.CUDA_ERROR_NOT_READY:  # success is 0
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

    Attributes:
        stream: A stream of its own, which the legacy default stream does not wait for.
    """

    def __init__(self, index: int) -> None:
        call(cu.cuInit, 0)
        self.index, device = index, call(cu.cuDeviceGet, index)
        self.name: str = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0].decode()
        major, minor, is_unified = (
            call(cu.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING,
            )
        )
        if not is_unified:
            raise SMDebugRuntimeError(f"a kernel on the {self.name} cannot reach the host's memory")
        self.architecture: int = 10 * major + minor
        self.context = int(get_cuda_native_handle(call(cu.cuDevicePrimaryCtxRetain, device)))
        stream = self.call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.stream = int(get_cuda_native_handle(stream))
        self.idle_events: list[Any] = []
        self._idle_pinned: dict[int, list[int]] = {}

    def call(self, function: Any, *arguments: Any) -> Any:
        """Calls the driver in this GPU's context, and in the relaxed capture mode. In any other
        mode, a wait or an allocation would void a graph that some thread is capturing."""
        mode = call(cu.cuThreadExchangeStreamCaptureMode, _RELAXED)
        try:
            call(cu.cuCtxPushCurrent, self.context)
            try:
                return call(function, *arguments)
            finally:
                cu.cuCtxPopCurrent()
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)

    def address_of(self, name: str) -> int:
        """Of one of the driver's functions, as CUDA 12.0 defined it."""
        address, find = ctypes.c_void_p(), ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
        status = find(name.encode(), ctypes.byref(address), 12000, ctypes.c_uint64(0), None)
        if status or not address.value:
            raise SMDebugRuntimeError(f"the driver has no {name}")
        return address.value

    def fail(self, name: str, status: int) -> NoReturn:
        raise SMDebugRuntimeError(f"{name} failed with {cu.CUresult(status).name}")

    def require_working(self) -> None:
        """Raises if a kernel, of any stream, has met a fault that ends the context."""
        self.call(cu.cuStreamQuery, self.stream)

    def load(self, image: bytes, name: bytes) -> int:
        function = self.call(cu.cuModuleGetFunction, self.call(cu.cuModuleLoadData, image), name)
        return int(get_cuda_native_handle(function))

    def allocate(self, size: int) -> int:
        return int(self.call(cu.cuMemAlloc, size))

    def pin(self, size: int) -> Bytes:
        """Pinned memory. It is reused after its last view is gone, and never freed, since freeing
        would wait for the device."""
        idle = self._idle_pinned.setdefault(size, [])
        try:
            address = idle.pop()
        except IndexError:
            address = int(self.call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_PORTABLE))
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, idle.append, address).atexit = False
        return np.frombuffer(memoryview(memory), np.uint8)

    def zero(self, address: int, size: int, stream: int) -> None:
        self.call(cu.cuMemsetD8Async, address, 0, size, stream)

    def upload(self, address: int, source: Bytes, stream: int) -> None:
        self.call(cu.cuMemcpyHtoDAsync, address, source.ctypes.data, source.size, stream)

    def download(self, target: Bytes, address: int, stream: int) -> Event:
        self.call(cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.size, stream)
        return Event(self, stream)


class Event:
    """Marks all that has been queued on a stream so far."""

    _handle = None

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu = gpu
        try:
            self._handle = gpu.idle_events.pop()
        except IndexError:
            self._handle = gpu.call(cu.cuEventCreate, _EVENT_FLAGS)
        gpu.call(cu.cuEventRecord, self._handle, stream)

    def wait(self) -> None:
        self._gpu.call(cu.cuEventSynchronize, self._handle)

    def __del__(self) -> None:
        if self._handle is not None:
            self._gpu.idle_events.append(self._handle)
