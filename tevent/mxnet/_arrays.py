"""Lends an NDArray's memory to the core."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import mxnet
import numpy as np
from mxnet import autograd
from mxnet.base import _LIB, MXNetError, check_call
from mxnet.ndarray import NDArray, reshape, to_dlpack_for_read
from mxnet.ndarray.sparse import BaseSparseNDArray
from mxnet.runtime import Features

from tevent.adapter import GradientChange
from tevent.adapter.gpu import Sparse
from tevent.exceptions import SMDebugError
from tevent.mxnet._devices import choice_for, described


def _layout_test() -> Callable[[NDArray], bool]:
    """Gives the test of whether an array may be in one of MKLDNN's blocked layouts.

    The C API cannot tell. Asking for DLPack and catching the refusal leaks the array, and asking
    for its pointer reorders it in place, which changes how later operators round. So this does
    what NDArray::IsMKLDNNData does in MXNet's header, where the chunk is the first member.
    """
    if not mxnet.runtime.Features().is_enabled("MKLDNN"):
        return lambda array: False
    symbol = "_ZNK5mxnet7NDArray5Chunk8IsMKLDNNEv"
    if not (mxnet.__version__.startswith("1.9.") and hasattr(_LIB, symbol)):
        return lambda array: array.stype == "default" and array.size > 0
    chunk_is_blocked = ctypes.PYFUNCTYPE(ctypes.c_bool, ctypes.c_void_p)((symbol, _LIB))

    def is_blocked(array: NDArray) -> bool:
        chunk = ctypes.c_void_p.from_address(array.handle.value)
        return bool(chunk and chunk_is_blocked(chunk))

    return is_blocked


_may_be_blocked = _layout_test()
_HAS_CUDA = Features().is_enabled("CUDA")  # asking each array for its context is slow


def is_on_gpu(array: NDArray) -> bool:
    """Such an array is never waited for: the engine orders its reduction like any other use."""
    return bool(_HAS_CUDA and array.ctx.device_type == "gpu")


def wait_for(array: NDArray, readers: bool = False) -> None:
    """Waits for the array's writers. An operator that reads a weight for inference also queues a
    change of its layout, so a weight's readers must be waited for too.

    A wait raises the error of any operator that led to the array, and only once. That error is the
    script's to see, so it is marked as one that the session's guard lets through.
    """
    try:
        if readers:
            check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
        array.wait_to_read()
    except Exception as error:  # some operators raise IndexError or ValueError
        kind: Any = type(error)
        raise _for_the_script(kind)(*error.args) from None


@functools.cache
def _for_the_script(kind: type) -> Any:
    return type(kind.__name__, (kind, SMDebugError), {"__module__": kind.__module__})


def in_plain_layout(array: NDArray) -> NDArray:
    """Waits for the array's writers, and gives the array itself or a copy."""
    if is_on_gpu(array):
        return array
    wait_for(array)
    if _may_be_blocked(array) and array.ndim:
        return _outside_autograd(_plain_copy, array)
    return array


def _plain_copy(array: NDArray) -> NDArray:
    """copy() fails on a view of a blocked array, and asnumpy() is ten times slower."""
    array = array.as_nd_ndarray()
    try:
        copy = reshape(array, shape=array.shape)
        copy.wait_to_read()
    except MXNetError:
        # A grouped convolution's weight has one more axis in MKLDNN's layout. A view of it is
        # reordered before the operator reads it, which takes a second pass.
        copy = reshape(array.reshape((array.size,)), shape=array.shape)
    return copy


def source_of_array(array: NDArray) -> object:
    """No copy is made of a dense CPU array in the plain layout, unless it is 0-d: MKLDNN's
    operators refuse a 0-d view of a blocked array."""
    if isinstance(array, BaseSparseNDArray):
        on_gpu = (lambda: source_of_array(array.data)) if is_on_gpu(array) else None
        return Sparse(array.shape, lambda: _stored_blocks(array), on_gpu)
    if is_on_gpu(array):
        device = choice_for(array.ctx.device_type, array.ctx.device_id).device
        assert device is not None
        return described(device, array)
    if not array.ndim:
        return numpy_copy(array)
    return to_dlpack_for_read(in_plain_layout(array))


def _stored_blocks(array: BaseSparseNDArray) -> tuple[Any, Any]:
    """The places and values of the rows, or for `csr` of the elements, that the array stores."""
    places = numpy_copy(array.indices)
    if array.stype == "csr" and places.size:
        rows = np.repeat(np.arange(array.shape[0]), np.diff(numpy_copy(array.indptr)))
        places = rows * array.shape[1] + places
    return places, numpy_copy(array.data)


def sample_of_array(array: NDArray) -> np.ndarray[Any, Any]:
    """`GradientChange.sample` of a dense array, without a copy of the rest."""
    size, dtype = array.size, np.dtype(array.dtype)
    if not size:
        return np.zeros(0)
    if is_on_gpu(array) or dtype.names or not array.ndim:
        flat = _outside_autograd(reshape, array.as_nd_ndarray(), (size,))
        picked = _outside_autograd(flat.slice, (0,), (size,), (GradientChange.stride(size),))
        return numpy_copy(picked).astype(float)
    plain, address = in_plain_layout(array), ctypes.c_void_p()
    wait_for(plain)
    check_call(_LIB.MXNDArrayGetData(plain.handle, ctypes.byref(address)))
    memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address.value or 0)
    return GradientChange.sample(np.frombuffer(memory, dtype))


def numpy_copy(array: NDArray) -> np.ndarray[Any, Any]:
    wait_for(array)
    values: np.ndarray[Any, Any] = _outside_autograd(array.asnumpy)
    return values.view(ml_dtypes.bfloat16) if values.dtype.names == ("bfloat16",) else values


def _outside_autograd(operation: Callable[..., Any], *args: Any) -> Any:
    was_recording = autograd.set_recording(False)
    try:
        return operation(*args)
    finally:
        autograd.set_recording(was_recording)
