"""Tells observers of the losses that the process computes, and of what it calls `backward` on."""

from __future__ import annotations

import inspect
import sys
import threading
import types
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn import functional

from tevent.adapter import Patch
from tevent.pytorch._code_swap import CodeSwap
from tevent.pytorch._compiling import never_a_frame, never_compiled
from tevent.pytorch._shortcuts import BackwardRunner, Shortcuts
from tevent.pytorch._taps import in_backward_pass

_is_compiling = torch.compiler.is_compiling
# It has the function's own signature, since packing the arguments would cost microseconds.
_STAND_IN = """
def {name}({arguments}, *, _tevent):
    if (shortcuts := _tevent.shortcuts) is not None and shortcuts.awaits_loss:
        return shortcuts.computed(_tevent.own({arguments}))
    return _tevent.call({arguments})
"""


class Found(NamedTuple):
    prefix: str
    loss: torch.Tensor
    module: nn.Module | None = None
    arguments: Any = ()
    function: _FunctionPatch | None = None
    """The one that computed it, if that is all that was intercepted."""


class _Scope(threading.local):
    inner: list[Found] | None = None
    """While a loss is being computed: those that it has computed in turn."""


_scope = _Scope()
_observers: list[Any] = []
_patches: dict[object, Any] = {}
_shortened: list[Any] = []


def is_number(value: object) -> bool:
    """A loss for each example is seldom the one that is trained on, and may be large."""
    return isinstance(value, torch.Tensor) and not value.ndim and value.is_floating_point()


@never_compiled
def _report(found: Found, name: str, inner: list[Found]) -> None:
    """Of losses that call each other, the outermost one that gives a number counts."""
    losses = inner
    is_tensor = isinstance(found.loss, torch.Tensor)
    if is_number(found.loss) or (is_tensor and not found.function and found.loss.shape == (1,)):
        prefix = f"{name}_output" if name.endswith(("loss", "Loss")) else f"{name}_loss_output"
        losses = [found._replace(prefix=prefix, function=None if inner else found.function)]
    if _scope.inner is not None:
        _scope.inner += (each._replace(function=None) for each in losses)
    # PyTorch 2.6 denies that it is compiling while it tries a function on fake tensors.
    elif not (
        torch._C._is_tracing() or (type(found.loss) is not torch.Tensor and is_fake(found.loss))
    ):
        for each in losses:
            for observer in _observers:
                observer.loss_computed(each)


def _computed(call: Any, args: Any, kwargs: Any) -> tuple[Any, list[Found]]:
    outer = _scope.inner
    inner = _scope.inner = []
    try:
        return call(*args, **kwargs), inner
    finally:
        _scope.inner = outer


class _FunctionPatch(CodeSwap):
    stand_in = _STAND_IN
    shortcuts: Shortcuts | None = None

    @never_a_frame
    def call(self, *args: Any) -> Any:
        if _is_compiling():
            return self.own(*args)
        result, inner = _computed(self.own, args, {})
        # PyTorch's own loss modules are not intercepted, since each only calls a function.
        caller = sys._getframe(2)
        module = caller.f_locals["self"] if caller.f_globals is vars(nn.modules.loss) else None
        name = self.own.__name__ if module is None else type(module).__name__
        _report(Found("", result, module, args, self), name, inner)
        return result


class _ModulePatch(Patch):
    def wrapped(self, call: Any) -> Any:
        @never_a_frame
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return call(*args, **kwargs)
            shorten(None, None)
            result, inner = _computed(call, args, kwargs)
            _report(Found("", result, args[0], args), type(args[0]).__name__, inner)
            return result

        return wrapper


@never_compiled
def _backward_begins(tensors: Any) -> None:
    for observer in () if in_backward_pass() or _is_compiling() else _observers:
        observer.backward_begins(tensors)


class _BackwardPatch(Patch):
    def wrapped(self, run: Any) -> Any:
        self.runner = BackwardRunner(run, _backward_begins)
        return self.runner


def _loss_functions() -> Iterator[Any]:
    for name, function in vars(functional).items():
        if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div":
            function = inspect.unwrap(function)  # another library may have wrapped it
            if isinstance(function, types.FunctionType) and not function.__closure__:
                parameters = inspect.signature(function).parameters.values()
                if all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters):
                    yield function


def _loss_classes(kind: Any = nn.Module, is_loss: bool = False) -> Iterator[type]:
    """Those that are named as a loss or derive from one of PyTorch's, without their subclasses."""
    for child in kind.__subclasses__():
        is_named = child.__name__.endswith(("Loss", "Criterion"))
        if child.__module__.startswith("torch.nn.") or not (is_loss or is_named):
            yield from _loss_classes(child, is_loss or is_named)
        else:
            yield child


def observe(observer: object, models: Container[type]) -> None:
    """Call it again to take in new classes. Those of `models` are no losses, by any name."""
    wanted: dict[object, Any] = {}
    if not _observers:
        wanted = {function: _FunctionPatch(function) for function in _loss_functions()}
        wanted["backward"] = _BackwardPatch(torch.autograd, "_engine_run_backward")
    if observer not in _observers:
        shorten(None, None)
        _observers.append(observer)
    for kind in _loss_classes():
        if kind not in _patches and kind not in models:
            wanted[kind] = _ModulePatch(kind, "__call__")
    for patch in wanted.values():
        patch.add(_observers)
    _patches.update(wanted)


def stop_observing(observer: object) -> None:
    _observers[:] = [other for other in _observers if other is not observer]
    while _patches and not _observers:
        _patches.popitem()[1].discard(_observers)


def has_one_observer() -> bool:
    return len(_observers) == 1


def shorten(function: _FunctionPatch | None, shortcuts: Shortcuts | None) -> None:
    """Offers this function's results, and backward passes, to `shortcuts` first. None ends that."""
    while _shortened:
        _shortened.pop().shortcuts = None
    for each in (function, _patches["backward"].runner) if function else ():
        each.shortcuts = shortcuts
        _shortened.append(each)
