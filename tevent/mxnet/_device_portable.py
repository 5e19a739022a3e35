"""The portable path in MXNet's own operations, which its engine orders by the arrays they use."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import mxnet
import numpy as np
from mxnet import autograd, nd
from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import NDArray
from mxnet.ndarray.ndarray import DLContext, DLDataType, DLManagedTensor
from numpy.typing import NDArray as HostArray

from tevent.adapter.gpu import SCALES, Bytes, DeviceTensor, PortableDevice, Reader, Wait, locate

_DLPACK_CODES = {"i": 0, "u": 1, "f": 2}


def flattened(tensor: DeviceTensor) -> NDArray:
    return tensor.handle.as_nd_ndarray().detach().reshape((tensor.numel,))


def _array_over(memory: Bytes, dtype: np.dtype[Any]) -> NDArray:
    """Unlike from_numpy's, it has no deleter that would call Python from the engine's threads."""
    managed, handle = DLManagedTensor(), NDArrayHandle()
    view = managed.dl_tensor
    view.data, view.ctx, view.ndim = memory.ctypes.data, DLContext(1, 0), 1
    view.shape = (ctypes.c_int64 * 1)(memory.size // dtype.itemsize)
    code = (1, 1) if dtype.kind == "b" else (_DLPACK_CODES[dtype.kind], 8 * dtype.itemsize)
    view.dtype = DLDataType(*code, 1)
    check_call(_LIB.MXNDArrayFromDLPackEx(ctypes.byref(managed), True, ctypes.byref(handle)))
    return NDArray(handle)


class MXNetPortable(PortableDevice):
    def __init__(self, context: mxnet.Context) -> None:
        self.context = context
        # Arrays, since operators read a scalar from its text, and not always to the last bit.
        first, later = SCALES["float64"]
        self._infinity, self._zero, self._first_scale = map(self._constant, (np.inf, 0, first))
        self._later_scales = [tuple(map(self._constant, pair)) for pair in later.items()]

    def _constant(self, value: float) -> NDArray:
        return nd.array([[value]], self.context, dtype="float64")

    def reduces(self, dtype: str) -> bool:
        return True

    def may_fetch(self, beside_training: bool) -> bool:
        return True

    def _flat(self, tensor: DeviceTensor) -> NDArray:
        return flattened(tensor)

    def _sums(self, pieces: list[NDArray]) -> NDArray:
        def total(values: NDArray) -> NDArray:
            return values.sum(axis=1, keepdims=True)

        def chosen(condition: NDArray, values: NDArray, otherwise: NDArray) -> NDArray:
            return nd.where(
                condition, *(nd.broadcast_like(v, condition) for v in (values, otherwise))
            )

        with autograd.pause():
            x = nd.stack(*(piece.astype("float64", copy=False) for piece in pieces))
            inf, zero = self._infinity, self._zero
            counts = [total(mask) for mask in (x != x, x == inf, x == -inf, x == zero)]
            finite = x.abs() < inf
            filled = chosen(finite, x, inf)
            low, nearest = (v.min(axis=1, keepdims=True) for v in (filled, filled.abs()))
            high = chosen(finite, x, -inf).max(axis=1, keepdims=True)

            scale, largest = self._first_scale, nd.broadcast_maximum(high, -low)
            for bound, factor in self._later_scales:
                scale = chosen(largest >= bound, factor, scale)
            scaled = chosen(finite, x, zero) * scale
            mean = total(scaled) / total(finite)
            # Clamped, so that equal values have no deviation.
            centre = nd.broadcast_minimum(nd.broadcast_maximum(mean, low * scale), high * scale)
            distances = chosen(finite, scaled - centre, zero)
            moments = centre, total(distances), total(distances.square()), total(scaled.abs())
            return nd.concat(*counts, low, high, nearest, scale, *moments, dim=1)

    def _mark(self) -> None:
        return None

    def _transfer(self, sums: list[NDArray], marks: list[Any]) -> Callable[[], HostArray[Any]]:
        with autograd.pause():
            wait: Callable[[], HostArray[Any]] = nd.concat(*sums, dim=0).copyto(mxnet.cpu()).asnumpy
        return wait

    def pin(self, size: int) -> Bytes:
        array = nd.empty((size,), mxnet.cpu_pinned(self.context.device_id), "uint8")
        memory = (ctypes.c_uint8 * size).from_address(locate(array.to_dlpack_for_write())[0])
        memory.owner = array  # type: ignore[attr-defined]
        return np.frombuffer(memoryview(memory), np.uint8)

    def reader(self, tensor: DeviceTensor) -> Reader:
        flat, dtype = flattened(tensor), np.dtype(tensor.dtype)

        def read(first: int, target: Bytes) -> Wait:
            host = _array_over(target, dtype)
            with autograd.pause():
                flat[first : first + host.size].copyto(host)
            wait: Wait = host.wait_to_read
            return wait

        return read
