"""CUDA arrays of any other library, such as CuPy or JAX."""

from __future__ import annotations

import functools
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tevent._core.view import itemsize_of, locate
from tevent._devices import paths
from tevent._devices.device import DeviceTensor, GraphCapture
from tevent._devices.fused import LEGACY_STREAM, FusedDevice, Memory
from tevent.exceptions import SMDebugTypeError

_CUDA, _CUDA_MANAGED = 2, 13


def cuda_index(value: Any) -> int | None:
    """The index of the CUDA device that holds the array, or None."""
    try:
        kind, index = value.__dlpack_device__()
    except Exception:  # it is no DLPack array, or spans several devices
        return None
    return int(index) if kind in (_CUDA, _CUDA_MANAGED) else None


@functools.cache
def choice_for(index: int) -> paths.Choice:
    return paths.choose(index, lambda k: FusedDevice(k, lambda t, _: t.handle, False), None)


def _current_stream(value: Any) -> int | None:
    """The stream that orders the array's use. CuPy and Numba name it; others give None."""
    if type(value).__module__.startswith("jax"):  # its interface waits, and names no stream
        return None
    stream: int | None = getattr(value, "__cuda_array_interface__", {}).get("stream")
    return stream


def _exported(value: Any, stream: int) -> object:
    try:
        return value.__dlpack__(stream=stream, max_version=(1, 1))
    except TypeError:
        return value.__dlpack__(stream=stream)


def device_tensor(value: Any, index: int) -> DeviceTensor | None:
    """Wraps a CUDA array of the GPU `index`. None if the fused kernel is not available."""
    if not isinstance(device := choice_for(index).device, FusedDevice):
        return None
    # CuPy names the stream of its current device, and copies to that device.
    scope = getattr(value, "device", None)
    with scope if isinstance(scope, AbstractContextManager) else nullcontext():
        return _described(device, value)


def _described(device: FusedDevice, value: Any) -> DeviceTensor:
    stream, can_copy = _current_stream(value), hasattr(value, "copy")
    if device.kernel.is_capturing(stream or LEGACY_STREAM):
        raise GraphCapture
    if stream is None and can_copy:
        # Nothing would order the read before the library's next write, or JAX's donation of the
        # buffer. No one else can reach a copy.
        value, stream = value.copy(), device.kernel.gpu.stream
    stream = stream or LEGACY_STREAM  # which is what DLPack assumes of a producer
    for copies in range(1 + can_copy):
        capsule = _exported(value.copy() if copies else value, stream)
        address, dtype, shape, in_order = locate(capsule, on_cuda=True)
        if in_order and not address % itemsize_of(dtype):
            memory = Memory(address, stream, capsule)
            return DeviceTensor(device, dtype, shape, math.prod(shape), memory)
    raise SMDebugTypeError("its elements are not aligned and in C order; save a contiguous copy")
