"""Receives the outputs of a cached operator's nodes, through MXNet's op hook."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_void_p

from mxnet.base import _LIB, NDArrayHandle, check_call
from mxnet.ndarray import CachedOp, NDArray
from mxnet.ndarray.sparse import _ndarray_cls

Listener = Callable[[bytes, NDArray], None]


class _Audience(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self.error: BaseException | None = None


_audience = _Audience()


def _node_queued(name: bytes, operator: int, handle: int, unused: int) -> None:
    """Runs on the thread that called the operator, between the queueing of one node and the next.
    The output is not computed yet, and nothing overwrites it until this returns."""
    if not _audience.listeners or _audience.error:
        _LIB.MXNDArrayFree(NDArrayHandle(handle))
        return
    try:
        array = _ndarray_cls(NDArrayHandle(handle), writable=False)  # which frees the handle
        for listener in _audience.listeners:
            listener(name, array)
    except BaseException as error:  # it cannot pass through C
        _audience.error = error


# Never freed: a recorded backward pass may call it after its operator has been dropped.
_OP_HOOK = ctypes.CFUNCTYPE(None, c_char_p, c_void_p, c_void_p, c_void_p)(_node_queued)


def monitor(operator: CachedOp) -> None:
    """This cannot be undone."""
    check_call(_LIB.MXCachedOpRegisterOpHook(operator.handle, _OP_HOOK, ctypes.c_int(False)))


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """What the listener raises is raised on leaving."""
    _audience.listeners.append(listener)
    try:
        yield
    finally:
        _audience.listeners.pop()
        error, _audience.error = _audience.error, None
        if error is not None:
            raise error
