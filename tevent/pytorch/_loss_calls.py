"""Tells observers of the losses that the process computes, and of what it calls `backward` on."""

from __future__ import annotations

import sys
import types
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from tevent.adapter import Patch
from tevent.pytorch._compiling import never_a_frame, never_compiled
from tevent.pytorch._shortcuts import BackwardRunner, compute, observers

_is_traced = torch.compiler.is_dynamo_compiling

Found = tuple[str, torch.Tensor, Any, Any]
"""A loss's prefix, its value, its module or None, and the arguments that it was computed from."""


def _prefix(name: str) -> str:
    return f"{name}_output" if name.endswith(("loss", "Loss")) else f"{name}_loss_output"


@never_compiled
def _identify_module(prefix: str, args: Any) -> tuple[str, Any]:
    return _prefix(type(args[0]).__name__), args[0]


@never_compiled
def _identify_caller(prefix: str, args: Any) -> tuple[str, Any]:
    """PyTorch's own loss modules are not intercepted, since each only calls a function."""
    caller = sys._getframe(1)
    while caller.f_back and caller.f_code is not _stand_in.__code__:
        caller = caller.f_back
    caller = caller.f_back or caller
    if caller.f_globals is vars(nn.modules.loss):
        return _identify_module(prefix, [caller.f_locals["self"]])
    return prefix, None


class _ModulePatch(Patch):
    def wrapped(self, call: Any) -> Any:
        @never_a_frame
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _is_traced():
                return call(*args, **kwargs)
            return compute(type(args[0]).__name__, _identify_module, call, args, kwargs)

        return wrapper


class _BackwardPatch(Patch):
    def wrapped(self, run: Any) -> Any:
        return BackwardRunner(run)


@never_a_frame
def _stand_in(*args: Any, _tevent: Any, **kwargs: Any) -> Any:
    is_traced, compute, prefix, identify, own = _tevent  # its globals will be another module's
    return own(*args, **kwargs) if is_traced() else compute(prefix, identify, own, args, kwargs)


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
        parts = _is_traced, compute, _prefix(own.__name__), _identify_caller, own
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


def _loss_classes(kind: Any = nn.Module, is_loss: bool = False) -> Iterator[type]:
    """Those that are named as a loss or derive from one of PyTorch's, without their subclasses."""
    for child in kind.__subclasses__():
        is_named = child.__name__.endswith(("Loss", "Criterion"))
        if child.__module__.startswith("torch.nn.") or not (is_loss or is_named):
            yield from _loss_classes(child, is_loss or is_named)
        else:
            yield child


_patches: dict[object, Patch | _CodePatch] = {}


def observe(observer: object, models: Container[type]) -> None:
    """Call it again to take in new classes. Those of `models` are no losses, by any name."""
    wanted: dict[object, Patch | _CodePatch] = {}
    if not observers:
        wanted = {function: _CodePatch(function) for function in _loss_functions()}
        wanted["backward"] = _BackwardPatch(torch.autograd, "_engine_run_backward")
    if observer not in observers:
        observers.append(observer)
    for kind in _loss_classes():
        if kind not in _patches and kind not in models:
            wanted[kind] = _ModulePatch(kind, "__call__")
    for patch in wanted.values():
        patch.add(observers)
    _patches.update(wanted)


def stop_observing(observer: object) -> None:
    observers[:] = [other for other in observers if other is not observer]
    while _patches and not observers:
        _patches.popitem()[1].discard(observers)
