"""The hooks that are left on a module."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_is_compiling = torch.compiler.is_compiling
_Callback = Callable[[Any, Any], None]


class _Tap:
    """Calls back from a module's hook, outside any graph that is being compiled."""

    def __init__(self, callback: _Callback) -> None:
        self._callback = callback

    def __call__(self, module: nn.Module, args: Any, kwargs_or_output: Any) -> None:
        if _is_compiling():
            _call_eagerly(self._callback, args, kwargs_or_output)
        else:
            self._callback(args, kwargs_or_output)


# Unlike torch.compiler.disable, this does not import the compiler until it is called.
@torch._disable_dynamo  # type: ignore[attr-defined]
def _call_eagerly(callback: _Callback, args: Any, kwargs_or_output: Any) -> None:
    callback(args, kwargs_or_output)


def _others(hooks: dict[int, Any]) -> list[tuple[int, Any]]:
    return [(key, hook) for key, hook in hooks.items() if not isinstance(hook, _Tap)]


def _reduce_without_taps(hooks: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_others(hooks))


class Taps:
    """`called` gets a call's positional and keyword arguments, and `returned` the positional ones
    and the result. Copies and pickles of the module are made without them."""

    def __init__(
        self, module: nn.Module, called: _Callback, returned: _Callback, first: bool = False
    ) -> None:
        self.module = module  # held, so that its id cannot be reused
        self.attached = not isinstance(module, torch.jit.ScriptModule)
        if self.attached:
            self._handles = (
                module.register_forward_pre_hook(_Tap(called), with_kwargs=True, prepend=first),
                module.register_forward_hook(_Tap(returned), prepend=first),
            )
            for hooks in self._registries():
                vars(hooks)["__reduce_ex__"] = functools.partial(_reduce_without_taps, hooks)

    def _registries(self) -> tuple[dict[int, Any], ...]:
        return self.module._forward_pre_hooks, self.module._forward_hooks

    def remove(self) -> None:
        if self.attached:
            for handle, hooks in zip(self._handles, self._registries(), strict=True):
                handle.remove()
                if len(_others(hooks)) == len(hooks):
                    vars(hooks).pop("__reduce_ex__", None)
