"""Tells observers of the losses that the process computes, and of what it calls `backward` on."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Container, Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn import functional

from tevent.adapter import Patch
from tevent.pytorch._compiling import GraphCallback, is_exporting, never_a_frame, way_out

_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing

Found = tuple[str, torch.Tensor, Any, Any]
"""A loss's prefix, its value, its module or None, and the arguments that it was computed from."""


class Observer(Protocol):
    @property
    def loss_computed(self) -> Callable[[Found], None]: ...
    @property
    def backward_begins(self) -> Callable[[Any], None]: ...


class _Scope(threading.local):
    inner: list[Found] | None = None
    """While a loss is being computed: those that it has computed in turn."""


_scope = _Scope()
_observers: list[Observer] = []


def is_number(value: object) -> bool:
    """A loss for each example is seldom the one that is trained on, and may be large."""
    return isinstance(value, torch.Tensor) and not value.ndim and value.is_floating_point()


@functools.cache
def _prefix(name: str) -> str:
    return f"{name}_output" if name.endswith(("loss", "Loss")) else f"{name}_loss_output"


def _report(losses: list[Found]) -> None:
    if (outer := _scope.inner) is not None:
        outer += losses
    elif not _is_tracing():
        for found in losses:
            for observer in _observers:
                observer.loss_computed(found)


def _compute(name: str, module: Any, function: Any, args: Any, kwargs: Any) -> Any:
    """Of losses that call each other, the outermost one that gives a number counts."""
    outer, _scope.inner = _scope.inner, []
    try:
        result = function(*args, **kwargs)
    finally:
        losses, _scope.inner = _scope.inner, outer
    _report([(_prefix(name), result, module, args)] if is_number(result) else losses)
    return result


@never_a_frame
def _call_function(function: Any, args: Any, kwargs: Any) -> Any:
    if _is_compiling():
        return function(*args, **kwargs)
    return _compute(function.__name__, None, function, args, kwargs)


@never_a_frame
def _call_module(_: object, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    kind = type(args[0])
    if not _is_compiling():
        return _compute(kind.__name__, args[0], call, args, kwargs)
    result = call(*args, **kwargs)
    is_wanted = type(result) is torch.Tensor and is_number(result) and not is_exporting()
    callback = _in_graph.get(kind.__name__) if torch.compiler.is_dynamo_compiling() else None
    if is_wanted and callback and way_out() == "operator":
        callback.emit([result])
    return result


@never_a_frame
def _run_backward(_: object, run: Any, tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("accumulate_grad") and not _is_compiling():
        for observer in _observers:
            observer.backward_begins(tensors)
    return run(tensors, *args, **kwargs)


@never_a_frame
def _stand_in(*args: Any, _tevent: Any, **kwargs: Any) -> Any:
    return _tevent[0](_tevent[1], args, kwargs)


class _CodePatch:
    """Gives a function other code, and leaves it the same object. A wrapper would be missed by a
    script that has imported the name, and by the tables of TorchScript, of the compiler and of
    tensor subclasses."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def add(self, _: object) -> None:
        function = self._function
        own = types.FunctionType(function.__code__, function.__globals__)
        own.__defaults__, own.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        own.__annotations__, own.__qualname__ = function.__annotations__, function.__qualname__
        function.__code__, function.__wrapped__ = _stand_in.__code__, own
        function.__defaults__, function.__kwdefaults__ = None, {"_tevent": (_call_function, own)}

    def discard(self, _: object) -> None:
        function, own = self._function, vars(self._function).pop("__wrapped__")
        function.__code__ = own.__code__
        function.__defaults__, function.__kwdefaults__ = own.__defaults__, own.__kwdefaults__


def _loss_functions() -> Iterator[Any]:
    for name, function in vars(functional).items():
        if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div":
            while hasattr(function, "__wrapped__"):  # by another library
                function = function.__wrapped__
            if isinstance(function, types.FunctionType) and not function.__closure__:
                yield function


def _loss_classes(kind: Any = nn.Module, is_loss: bool = False) -> Iterator[tuple[type, bool]]:
    """Each class that is named as a loss, or derives from one, and whether it is the first such."""
    for child in kind.__subclasses__():
        if is_loss or child.__name__.endswith(("Loss", "Criterion")):
            yield child, not is_loss
            yield from _loss_classes(child, True)
        else:
            yield from _loss_classes(child)


def _from_graph(name: str, tensors: Any) -> None:
    _report([(_prefix(name), tensors[0].clone(), None, tensors)])


_patches: dict[object, Patch | _CodePatch] = {}
_in_graph: dict[str, GraphCallback] = {}


def observe(observer: Observer, models: Container[type]) -> None:
    """Call it again to take in new classes. Those of `models` are no losses, by any name."""
    wanted: dict[object, Patch | _CodePatch] = {}
    if not _observers:
        wanted = {function: _CodePatch(function) for function in _loss_functions()}
        wanted["backward"] = Patch(torch.autograd, "_engine_run_backward", _run_backward)
    if observer not in _observers:
        _observers.append(observer)
    for kind, is_first in _loss_classes():
        if (name := kind.__name__) not in _in_graph:
            _in_graph[name] = GraphCallback(functools.partial(_from_graph, name))
        if is_first and kind not in _patches and kind not in models:
            wanted[kind] = Patch(kind, "__call__", _call_module)
    for patch in wanted.values():
        patch.add(_observers)
    _patches.update(wanted)


def stop_observing(observer: Observer) -> None:
    _observers[:] = [other for other in _observers if other is not observer]
    while _patches and not _observers:
        _patches.popitem()[1].discard(_observers)
