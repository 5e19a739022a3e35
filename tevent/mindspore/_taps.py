"""Intercepts cells' calls, backward passes, clipping and loss scaling, while a hook listens.

MindSpore's own hooks would be compiled into every graph that holds their cell or parameter, and
adding or removing one makes all graphs compile again. So would a wrapper of `clip_by_norm` or of
a scaler's method. The compiler never looks at the functions that are wrapped here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import amp, context, nn, ops
from mindspore.graph.api import _JitExecutor, _pynative_executor, _PyNativeExecutor
from mindspore.ops.function import clip_func

from tevent.adapter import Listener, Patch, Session
from tevent.mindspore._backward_pass import BackwardPass
from tevent.mindspore._networks import Networks
from tevent.mindspore._sink import waited

_Method = Callable[..., Any]
_SCALING = {amp._grad_scale_map.__wrapped__, amp._grad_unscale_map.__wrapped__}

# The cells that a backward pass calls, and the passes that it starts, are recomputations.
_in_backward = False


def is_graph_mode() -> bool:
    return bool(context._get_mode() == context.GRAPH_MODE)


def is_differentiating() -> bool:
    """Whether a forward pass is under way that a backward pass will follow."""
    return bool(_pynative_executor.grad_flag())


class Tapped(Listener):
    """Hears each event below that it has a method for, once the hook has cells."""

    def __init__(self, session: Session, networks: Networks) -> None:
        self.session, self._networks, waited[0] = session, networks, 0
        events = (event for events in _PATCHES.values() for event in events)
        self.handlers = {e: session.guarded(getattr(self, e)) for e in events if hasattr(self, e)}

    def replanned(self) -> None:
        for patch, events in _PATCHES.items() if self._networks.layers else ():
            if not self.handlers.keys().isdisjoint(events):
                patch.add(self)

    def detach(self) -> None:
        for patch in _PATCHES:
            patch.discard(self)


def _tell(listeners: Sequence[Tapped], event: str, *arguments: Any) -> None:
    for listener in listeners:
        if handler := listener.handlers.get(event):
            handler(*arguments)
            if waited[0]:
                listener.session.stopwatch.add(-waited[0])
                waited[0] = 0


def _call_cell(listeners: Any, call: _Method, cell: Any, /, *args: Any, **kwargs: Any) -> Any:
    key = id(cell._cells)
    for listener in () if _in_backward else listeners:
        if key not in listener._networks.passed_over:
            break
    else:
        return call(cell, *args, **kwargs)
    try:
        _tell(listeners, "cell_called", cell, args, kwargs)
        output = call(cell, *args, **kwargs)
        _tell(listeners, "cell_returned", cell, output)
        return output
    finally:
        _tell(listeners, "cell_left", cell)


def _end_forward(listeners: Any, end: _Method, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _in_backward:
        _tell(listeners, "forward_ended", args[1])
    return end(executor, *args, **kwargs)


def _run_backward(listeners: Any, run: _Method, executor: Any, /, *args: Any) -> Any:
    global _in_backward
    if not _in_backward:
        _tell(listeners, "backward_begins")
    nested, _in_backward = _in_backward, True
    try:
        result = run(executor, *args)
    finally:
        _in_backward = nested
    if not nested:
        _, operation, weights, positions, _, *arguments = args
        backward = BackwardPass(operation, weights, positions, arguments, result)
        _tell(listeners, "backward_ended", backward)
    return result


def _run_jit(listeners: Any, run: _Method, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = run(executor, *args, **kwargs)
    if executor.fn in _SCALING:
        _tell(listeners, "scale_used", args[0])
    elif executor.fn is amp._all_finite.__wrapped__:
        _tell(listeners, "finiteness_checked", result)
    else:
        _tell(listeners, "graph_ran")
    return result


def _map(listeners: Any, apply: _Method, hyper_map: Any, /, *args: Any) -> Any:
    if hyper_map is clip_func.hyper_map:  # as clip_by_value and clip_by_norm do
        _tell(listeners, "clipping", args[-1])
    return apply(hyper_map, *args)


def _maximum(listeners: Any, apply: _Method, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if operator is clip_func.max_op:  # as clip_by_value does for a single tensor
        _tell(listeners, "clipping", args[0])
    return apply(operator, *args, **kwargs)


_PATCHES = {
    Patch(nn.Cell, "__call__", _call_cell): ("cell_called", "cell_returned", "cell_left"),
    Patch(_PyNativeExecutor, "end_graph", _end_forward): ("forward_ended",),
    Patch(_PyNativeExecutor, "grad", _run_backward): ("backward_begins", "backward_ended"),
    Patch(_JitExecutor, "__call__", _run_jit): ("scale_used", "finiteness_checked", "graph_ran"),
    Patch(ops.HyperMap, "__call__", _map): ("clipping",),
    Patch(ops.Maximum, "__call__", _maximum): ("clipping",),
}
