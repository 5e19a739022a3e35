"""Tells observers what the process's optimizers, loss scalers and clipping functions do.

Optimizers take hooks. The others do not, so their functions are wrapped while there is an observer.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.nn.utils import clip_grad
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tevent.pytorch._compiling import never_a_frame, never_compiled

Observer = Callable[..., None]
"""Takes an event's name, and then its arguments."""

_observers: list[Observer] = []
_undo: list[Callable[[], None]] = []


def observe(observer: Observer) -> None:
    global _observers
    if not _observers:
        _undo.append(register_optimizer_step_pre_hook(_update_begins).remove)
        _undo.append(register_optimizer_step_post_hook(_update_ended).remove)
        for name, wrapper in ("scale", _scale), ("unscale_", _unscale), ("step", _step):
            _undo.append(_wrap(GradScaler, name, wrapper))
        # Scripts import the clipping functions by name, but each of those looks this one up.
        if hasattr(clip_grad, grouping := "_group_tensors_by_device_and_dtype"):
            _undo.append(_wrap(clip_grad, grouping, _group))
    if observer not in _observers:
        _observers = [*_observers, observer]


def stop_observing(observer: Observer) -> None:
    global _observers
    _observers = [other for other in _observers if other != observer]
    while _undo and not _observers:
        _undo.pop()()


def _wrap(owner: Any, name: str, make_wrapper: Callable[[Any], Any]) -> Callable[[], None]:
    """Replaces a function of a class or a module, and returns what undoes that."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(make_wrapper(original))
    setattr(owner, name, wrapper)

    def undo() -> None:
        if getattr(owner, name) is wrapper:  # else someone has wrapped it in turn
            setattr(owner, name, original)

    return undo


@never_compiled
def _tell(event: str, *arguments: object) -> None:
    for observer in _observers:
        observer(event, *arguments)


@never_compiled
def _update_begins(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    has_closure = any(map(callable, (*args[1:], *kwargs.values())))
    _tell("update_begins", optimizer, has_closure)


@never_compiled
def _update_ended(optimizer: Any, *_: object) -> None:
    _tell("update_ended", optimizer)


def _scale(original: Any) -> Any:
    @never_a_frame
    def scale(scaler: GradScaler, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if not torch.compiler.is_compiling() and scaler.is_enabled():
            _tell("scaled", scaler, scaled)
        return scaled

    return scale


def _unscale(original: Any) -> Any:
    @never_compiled
    def unscale_(scaler: GradScaler, optimizer: Any) -> None:
        _tell("unscaling", optimizer, scaler)
        original(scaler, optimizer)
        _tell("unscaled", optimizer, scaler)

    return unscale_


def _step(original: Any) -> Any:
    @never_compiled
    def step(scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        _tell("scaler_steps", optimizer, scaler)
        result = original(scaler, optimizer, *args, **kwargs)
        _tell("scaler_stepped", optimizer, scaler)
        return result

    return step


def _group(original: Any) -> Any:
    @never_a_frame
    def group(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and "clip" in sys._getframe(1).f_code.co_name:
            _tell("clipping")
        return original(*args, **kwargs)

    return group
