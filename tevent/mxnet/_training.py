"""Intercepts backward passes, clipping and the Trainer's work, for as long as a hook listens."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from mxnet import ndarray
from mxnet.base import _LIB
from mxnet.gluon import Trainer, utils

from tevent.adapter import Patch
from tevent.mxnet._shortcuts import before_backward, before_step, before_update
from tevent.mxnet._sink import this_thread
from tevent.mxnet._taps import QuickPatch

_Function = Callable[..., Any]


def _tell(listeners: Sequence[Any], event: str, *arguments: Any) -> None:
    for listener in () if this_thread.runs_operators else listeners:
        listener.handlers[event](*arguments)


def _backward(listeners: Sequence[Any], backward: _Function, *args: Any) -> Any:
    """MXNet has no backward hook. This is the C function behind every way of starting a pass."""
    if args[3]:  # with variables it is autograd.grad(), which writes to no parameter
        return backward(*args)
    watched: list[Any] = []
    _tell(listeners, "backward_begins", watched, args[1], args[2])
    if not watched:
        return backward(*args)
    # A pass flags what it writes. The Trainer relies on the flags that earlier passes left.
    flagged = [array for array in watched if array._fresh_grad]
    try:
        for array in flagged:
            array._fresh_grad = False
        if (status := backward(*args)) != 0:
            return status
        written = {id(array) for array in watched if array._fresh_grad}
    finally:
        for array in flagged:
            array._fresh_grad = True
    _tell(listeners, "backward_ended", written)
    return status


def _add_n(listeners: Sequence[Any], add_n: _Function, *args: Any, **kwargs: Any) -> Any:
    """`clip_global_norm` calls this. A script may have imported that function itself by name."""
    if sys._getframe(2).f_code is utils.clip_global_norm.__code__:
        _tell(listeners, "clipping")
    return add_n(*args, **kwargs)


def _around(before: str, after: str = "") -> _Function:
    def around(
        listeners: Any, method: _Function, trainer: Trainer, *args: Any, **kwargs: Any
    ) -> Any:
        _tell(listeners, before, trainer)
        result = method(trainer, *args, **kwargs)
        if after:
            _tell(listeners, after, trainer)
        return result

    return around


EVENTS = (
    *("backward_begins", "backward_ended", "clipping"),
    *("reducing", "reduced", "updating", "updated"),
)
PATCHES = (
    QuickPatch(_LIB, "MXAutogradBackwardEx", _backward, before_backward),
    Patch(ndarray, "add_n", _add_n),
    QuickPatch(Trainer, "step", _around("reducing"), before_step),
    Patch(Trainer, "allreduce_grads", _around("reducing", "reduced")),
    QuickPatch(Trainer, "_update", _around("updating", "updated"), before_update),
)
