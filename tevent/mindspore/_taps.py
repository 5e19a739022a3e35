"""Intercepts the calls of all cells and all backward passes, for as long as a hook listens.

MindSpore's own hooks would be compiled into every graph that holds their cell or parameter, and
adding or removing one makes all graphs compile again. The compiler never looks at these two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mindspore import nn
from mindspore.graph.api import _pynative_executor, _PyNativeExecutor

from tevent.mindspore._backward_pass import BackwardPass

# The cells that a backward pass calls, and the passes that it starts, are recomputations.
_in_backward = False


def is_differentiating() -> bool:
    """Whether a forward pass is under way that a backward pass will follow."""
    return bool(_pynative_executor.grad_flag())


def _call_cell(call: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any) -> Any:
    listeners = () if _in_backward else tuple(cell_listeners.listeners)
    try:
        for listener in listeners:
            listener.cell_called(cell, args, kwargs)
        output = call(cell, *args, **kwargs)
        for listener in listeners:
            listener.cell_returned(cell, output)
        return output
    finally:
        for listener in listeners:
            listener.cell_left(cell)


def _run_backward(run: Callable[..., Any], executor: Any, /, *args: Any) -> Any:
    global _in_backward
    nested, _in_backward = _in_backward, True
    try:
        result = run(executor, *args)
    finally:
        _in_backward = nested
    if not nested:
        _, operation, weights, positions, _, *arguments = args
        backward = BackwardPass(operation, weights, positions, arguments, result)
        for listener in tuple(backward_listeners.listeners):
            listener.backward_ended(backward)
    return result


class _Patch:
    """Wraps one method of a class for as long as it has listeners."""

    def __init__(self, owner: type, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._wrapper: Any = None
        self.listeners: dict[Any, None] = {}

    def add(self, listener: object) -> None:
        self.listeners[listener] = None
        if self._wrapper is None:
            method, around = vars(self._owner)[self._name], self._around

            @functools.wraps(method)
            def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
                return around(method, instance, *args, **kwargs)

            self._wrapper = wrapper
            setattr(self._owner, self._name, wrapper)

    def discard(self, listener: object) -> None:
        """Where another library has wrapped the wrapper since, it stays, and only passes on."""
        self.listeners.pop(listener, None)
        if not self.listeners and vars(self._owner)[self._name] is self._wrapper:
            setattr(self._owner, self._name, self._wrapper.__wrapped__)
            self._wrapper = None


cell_listeners = _Patch(nn.Cell, "__call__", _call_cell)
backward_listeners = _Patch(_PyNativeExecutor, "grad", _run_backward)
