"""Tells observers of the losses that the process computes, and of what it calls `backward` on."""

from __future__ import annotations

import functools
import types
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tevent.adapter import Patch
from tevent.pytorch._compiling import GraphCallback, is_exporting, never_a_frame, way_out
from tevent.pytorch._shortcuts import compute, observers, report, run_backward

_is_compiling = torch.compiler.is_compiling

Found = tuple[str, torch.Tensor, Any, Any]
"""A loss's prefix, its value, its module or None, and the arguments that it was computed from."""


class _Prefixes(dict[str, str]):
    def __missing__(self, name: str) -> str:
        self[name] = f"{name}_output" if name.endswith(("loss", "Loss")) else f"{name}_loss_output"
        return self[name]


_prefixes = _Prefixes()


class _ModulePatch(Patch):
    def wrapped(self, call: Any) -> Any:
        @never_a_frame
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            name = type(args[0]).__name__
            if not _is_compiling():
                return compute(_prefixes[name], args[0], call, args, kwargs)
            result = call(*args, **kwargs)
            is_number = type(result) is torch.Tensor and result.ndim == 0
            is_wanted = is_number and torch.compiler.is_dynamo_compiling() and not is_exporting()
            if is_wanted and name in _in_graph and way_out() == "operator":
                _in_graph[name].emit([result])
            return result

        return wrapper


class _BackwardPatch(Patch):
    def wrapped(self, run: Any) -> Any:
        return functools.partial(run_backward, run)


@never_a_frame
def _stand_in(*args: Any, _tevent: Any, **kwargs: Any) -> Any:
    is_compiling, compute, prefix, own = _tevent  # it runs with the globals of another module
    return own(*args, **kwargs) if is_compiling() else compute(prefix, None, own, args, kwargs)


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
        parts = _is_compiling, compute, _prefixes[own.__name__], own
        function.__defaults__, function.__kwdefaults__ = None, {"_tevent": parts}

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
    report([(_prefixes[name], tensors[0].clone(), None, tensors)])


_patches: dict[object, Patch | _CodePatch] = {}
_in_graph: dict[str, GraphCallback] = {}


def observe(observer: object, models: Container[type]) -> None:
    """Call it again to take in new classes. Those of `models` are no losses, by any name."""
    wanted: dict[object, Patch | _CodePatch] = {}
    if not observers:
        wanted = {function: _CodePatch(function) for function in _loss_functions()}
        wanted["backward"] = _BackwardPatch(torch.autograd, "_engine_run_backward")
    if observer not in observers:
        observers.append(observer)
    for kind, is_first in _loss_classes():
        if (name := kind.__name__) not in _in_graph:
            _in_graph[name] = GraphCallback(functools.partial(_from_graph, name))
        if is_first and kind not in _patches and kind not in models:
            wanted[kind] = _ModulePatch(kind, "__call__")
    for patch in wanted.values():
        patch.add(observers)
    _patches.update(wanted)


def stop_observing(observer: object) -> None:
    observers[:] = [other for other in observers if other is not observer]
    while _patches and not observers:
        _patches.popitem()[1].discard(observers)
