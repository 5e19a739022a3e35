"""CUDA arrays of any other library, such as CuPy or JAX."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np

from tevent._core.scan import summarize
from tevent._core.view import itemsize_of, locate
from tevent._devices import paths
from tevent._devices.device import Device, DeviceTensor, GraphCapture
from tevent.exceptions import SMDebugTypeError

if TYPE_CHECKING:
    from tevent._devices.fused import Launcher, Memory

_CUDA, _CUDA_MANAGED = 2, 13


def cuda_index(value: Any) -> int | None:
    """The index of the CUDA device that holds the array, or None."""
    try:
        kind, index = value.__dlpack_device__()
    except Exception:  # it is no DLPack array, or spans several devices
        return None
    return int(index) if kind in (_CUDA, _CUDA_MANAGED) else None


def _located(tensors: Sequence[DeviceTensor], in_order: bool) -> list[Memory]:
    return [tensor.handle for tensor in tensors]


def _checked_fused(index: int) -> Device:
    """The fused kernel on this GPU, after a check of its results against the CPU kernel's."""
    from tevent._devices.fused import FusedDevice, Memory

    launcher = paths.launcher_of(index)
    device, gpu, stream = FusedDevice(launcher, _located, False), launcher.gpu, launcher.own_stream
    samples, tensors = paths.samples(), []
    with gpu.current():
        for values in samples:
            memory = Memory(gpu.allocate(values.nbytes), stream, None)
            gpu.upload(memory.address, values.view(np.uint8), stream)
            tensors.append(
                DeviceTensor(device, values.dtype.name, values.shape, values.size, memory)
            )
    paths.require_agreement(paths.summaries(device, tensors), list(map(summarize, samples)))
    return device


@functools.cache
def choice_for(index: int) -> paths.Choice:
    return paths.choose(f"cuda:{index}", functools.partial(_checked_fused, index), None)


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
    if (device := choice_for(index).device) is None:
        return None
    # CuPy names the stream of its current device, and copies to that device.
    scope = getattr(value, "device", None)
    with scope if isinstance(scope, AbstractContextManager) else nullcontext():
        return _described(device, paths.launcher_of(index), value)


def _described(device: Device, launcher: Launcher, value: Any) -> DeviceTensor:
    from tevent._devices.driver import LEGACY_STREAM
    from tevent._devices.fused import Memory

    stream, can_copy = _current_stream(value), hasattr(value, "copy")
    if launcher.gpu.is_capturing(stream or LEGACY_STREAM):
        raise GraphCapture
    if stream is None and can_copy:
        # Nothing would order the read before the library's next write, or JAX's donation of the
        # buffer. No one else can reach a copy.
        value, stream = value.copy(), launcher.own_stream
    stream = stream or LEGACY_STREAM  # which is what DLPack assumes of a producer
    for copies in range(1 + can_copy):
        capsule = _exported(value.copy() if copies else value, stream)
        address, dtype, shape, in_order = locate(capsule, on_cuda=True)
        if in_order and not address % itemsize_of(dtype):
            memory = Memory(address, stream, capsule)
            return DeviceTensor(device, dtype, shape, math.prod(shape), memory)
    raise SMDebugTypeError("its elements are not aligned and in C order; save a contiguous copy")
