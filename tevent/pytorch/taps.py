"""The callables that the hook leaves on a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_is_compiling = torch.compiler.is_compiling


def inert(*args: object) -> None:
    """Stands for a tap in a copy of a model. Users' pickles refer to it, so it must stay here."""


def _inert() -> Callable[..., None]:
    return inert


class Tap:
    """Calls back from a module's hook, outside any graph that is being compiled."""

    def __init__(self, callback: Callable[..., None]) -> None:
        self._callback = callback

    def __call__(self, module: torch.nn.Module, *args: Any) -> None:
        if _is_compiling():
            _call_eagerly(self._callback, args)
        else:
            self._callback(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _inert, ()


# Unlike torch.compiler.disable, this does not import the compiler until it is called.
@torch._disable_dynamo  # type: ignore[attr-defined]
def _call_eagerly(callback: Callable[..., None], args: tuple[Any, ...]) -> None:
    callback(*args)
