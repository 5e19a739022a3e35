"""Tells observers what the process's optimizers, loss scalers and clipping functions do.

Optimizers take hooks. The others do not, so their functions are wrapped while there is an observer.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn.utils import clip_grad
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from tevent.adapter import Patch
from tevent.pytorch._code_swap import CodeSwap
from tevent.pytorch._compiling import never_a_frame, never_compiled
from tevent.pytorch._taps import without_taps

Observer = Callable[..., None]
"""Takes an event's name, and then its arguments."""

_Observers = tuple[Observer, ...]
_NOTHING = slice  # it takes a hook's three arguments, and runs no Python
_OPTIMIZER_GLOBALS = register_optimizer_step_pre_hook.__globals__


@never_compiled
def _tell(observers: _Observers, event: str, *arguments: object) -> None:
    for observer in observers:
        observer(event, *arguments)


@never_a_frame
def _scale(observers: _Observers, scale: Any, scaler: GradScaler, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    if not torch.compiler.is_compiling() and scaler.is_enabled():
        _tell(observers, "scaled", scaler, scaled, outputs)
    return scaled


@never_compiled
def _unscale(observers: _Observers, unscale: Any, scaler: GradScaler, optimizer: Any) -> None:
    _tell(observers, "unscaling", optimizer, scaler)
    unscale(scaler, optimizer)
    _tell(observers, "unscaled", optimizer, scaler)


@never_compiled
def _step(
    observers: _Observers, step: Any, scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    _tell(observers, "scaler_steps", optimizer, scaler)
    result = step(scaler, optimizer, *args, **kwargs)
    _tell(observers, "scaler_stepped", optimizer, scaler)
    return result


@never_a_frame
def _group(observers: _Observers, group: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and "clip" in sys._getframe(2).f_code.co_name:
        _tell(observers, "clipping")
    return group(*args, **kwargs)


@never_compiled
def _wrapper_step(observers: _Observers, step: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    _tell(observers, "wrapper_begins", wrapper)
    try:
        return step(wrapper, *args, **kwargs)
    finally:
        _tell(observers, "wrapper_ended", wrapper)


def _script(_: _Observers, script: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    with without_taps(model):
        return script(model, *args, **kwargs)


class _Graphing(CodeSwap):
    def call(self, callables: Any, *args: Any, **kwargs: Any) -> Any:
        each = callables if isinstance(callables, tuple) else [callables]
        with without_taps(*(model for model in each if isinstance(model, torch.nn.Module))):
            return self.own(callables, *args, **kwargs)


@functools.cache
def _wrapper_patch(kind: type) -> Patch:
    return Patch(kind, "step", _wrapper_step)


_PATCHES: tuple[Patch | CodeSwap, ...] = (
    Patch(GradScaler, "scale", _scale),
    Patch(GradScaler, "unscale_", _unscale),
    Patch(GradScaler, "step", _step),
    # Scripts import the clipping functions by name, but each of those looks this one up.
    Patch(clip_grad, "_group_tensors_by_device_and_dtype", _group),
    Patch(torch.jit._recursive, "create_script_module", _script),
    _Graphing(inspect.unwrap(torch.cuda.graphs.make_graphed_callables)),
)


class Interception:
    """Tells one observer, from `start` until `stop`."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._handles: list[RemovableHandle] = []
        self._patches: list[Patch | CodeSwap] = []
        self.shortcut: Callable[[Any], bool] | None = None
        """Sees each update without a closure. If it returns True, the observer is not told."""
        self._was_taken = False

    def start(self) -> None:
        if not self._handles:
            self._handles = [
                register_optimizer_step_pre_hook(self.update_begins),
                register_optimizer_step_post_hook(self._update_ended),
            ]
            for patch in _PATCHES:
                self._add(patch)

    def divert(self, hook: Callable[..., None] | None) -> None:
        """Has optimizers call this before an update, and nothing after it. None undoes that."""
        hooks = (hook, _NOTHING) if hook else (self.update_begins, self._update_ended)
        for handle, each in zip(self._handles, hooks, strict=False):
            handle.hooks_dict_ref()[handle.id] = each  # type: ignore[index]

    def catch_up(self, frames: Iterable[FrameType]) -> None:
        """Tells of an update among these callers, which may have begun before `start`."""
        for frame in frames:
            if frame.f_code.co_name == "wrapper" and frame.f_globals is _OPTIMIZER_GLOBALS:
                variables = frame.f_locals
                self.update_begins(variables["self"], variables["args"], variables["kwargs"])

    def include(self, kind: type) -> None:
        """For a class of optimizers that runs no hooks, as most that wrap another do not."""
        self._add(_wrapper_patch(kind))

    def _add(self, patch: Patch | CodeSwap) -> None:
        patch.add(self._observer)
        self._patches.append(patch)

    def stop(self) -> None:
        while self._patches:
            self._patches.pop().discard(self._observer)
        while self._handles:
            self._handles.pop().remove()

    @never_compiled
    def update_begins(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.shortcut and len(args) == 1 and not kwargs and self.shortcut(optimizer):
            self._was_taken = True
            return
        has_closure, self._was_taken = any(map(callable, (*args[1:], *kwargs.values()))), False
        self._observer("update_begins", optimizer, has_closure)

    @never_compiled
    def _update_ended(self, optimizer: Any, *_: object) -> None:
        if not self._was_taken:
            self._observer("update_ended", optimizer)
