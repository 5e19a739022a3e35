"""The hooks that are left on a module."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn

from tevent.adapter import Session, leaves_of_type
from tevent.pytorch._compiling import (
    IS_2_6,
    FromGraph,
    GraphCallback,
    as_callee,
    count_trace,
    cuda_graphs,
    is_exporting,
    never_a_frame,
    never_compiled,
    way_out,
)

_is_compiling = torch.compiler.is_compiling
_is_tracing = torch._C._is_tracing
_current_graph_task = torch._C._current_graph_task_id
_Callback = Callable[[Any, Any], None]
_Registry = dict[int, Any]

InGraph = Literal["nothing", "call", "tensors", "spare tensors", "loss", "break"]
"""What a tap becomes in a compiled graph: nothing, a call without arguments, a call with a flat
tuple of the tensors or of `named_loss`, or a graph break, after which it gets all as it is."""
_LEFT_OUT = {"none": (), "split": ("spare tensors",), "given up": ("spare tensors", "call", "loss")}
"""What is not worth its effect on CUDA graphs. Tensors are spare if only `watch` selects them."""


def named_loss(output: Any) -> list[torch.Tensor]:
    """The tensor that a model's result holds under the name `loss`, if there is one."""
    if isinstance(output, torch.Tensor):
        return []
    loss = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    return [loss] if isinstance(loss, torch.Tensor) else []


def in_backward_pass() -> bool:
    """A forward call made then is a checkpoint's recomputation, which adds no steps and no rows."""
    return _current_graph_task() != -1


class _Tap:
    def __init__(self, session: Session, callback: _Callback, before: bool) -> None:
        self._callback, self._before = as_callee(session.stopwatch.timed(callback)), before
        self._report_fault = session.report_fault
        self.key = -1
        """Its number among the module's hooks."""
        self.in_graph: InGraph = "break"
        self.fired = False
        self._from_graph = GraphCallback(self._graph_ran)
        self._preceding: set[int] = set()
        """While it is off the module: the numbers of the hooks that ran before it."""

    @never_a_frame
    def __call__(self, module: nn.Module, args: Any, kwargs_or_output: Any = None) -> None:
        if not _is_compiling():
            if self.key not in (
                module._forward_pre_hooks if self._before else module._forward_hooks
            ):
                remove_strays(module)
            elif not _is_tracing():
                try:  # as `_call_eagerly`, without the cost of a call
                    self._callback(args, kwargs_or_output)
                except Exception as error:
                    self._report_fault(error)
                self.fired = True
        elif is_exporting():
            return
        elif not torch.compiler.is_dynamo_compiling():  # another thread is compiling
            self._call_eagerly(args, kwargs_or_output)
        else:
            count_trace()
            if self.in_graph == "nothing" or (way := way_out()) == "none":
                return
            if self.in_graph in _LEFT_OUT[cuda_graphs()]:
                return
            tensors = named_loss(kwargs_or_output) if self.in_graph == "loss" else []
            if self.in_graph in ("tensors", "spare tensors"):
                nested = (args, kwargs_or_output) if self._before else kwargs_or_output
                tensors = leaves_of_type(nested, torch.Tensor, None if IS_2_6 else ())
            if self.in_graph != "break" and way == "operator" and _all_ordinary(tensors):
                self._from_graph.emit(tensors)
            else:
                self._call_eagerly(args, kwargs_or_output)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a stray is ever copied."""
        return functools.partial, (_do_nothing,)

    def take_off(self, hooks: _Registry) -> None:
        self._preceding = set(itertools.takewhile(self.key.__ne__, hooks))
        hooks.pop(self.key, None)

    def put_back(self, hooks: Any) -> None:
        """In its old place, since a script's hook may change what the later ones get."""
        later = list(itertools.takewhile(lambda key: key not in self._preceding, reversed(hooks)))
        hooks[self.key] = self
        for key in reversed(later):
            hooks.move_to_end(key)

    def _graph_ran(self, tensors: FromGraph) -> None:
        self._call_eagerly(*((tensors, {}) if self._before else ((), tensors)))

    @never_compiled
    def _call_eagerly(self, args: Any, kwargs_or_output: Any) -> None:
        try:
            self._callback(args, kwargs_or_output)
        except Exception as error:
            self._report_fault(error)
        self.fired = True


def _do_nothing(*_: object) -> None:
    pass


def remove_strays(module: nn.Module) -> None:
    """Fusing and quantising move a layer's hooks to its replacement, under new numbers."""
    for hooks in module._forward_pre_hooks, module._forward_hooks:
        for key, hook in list(hooks.items()):
            if isinstance(hook, _Tap) and hook.key != key:
                del hooks[key]


@contextlib.contextmanager
def without_taps(*models: nn.Module) -> Iterator[None]:
    """`torch.jit.script` would try to compile them, and `make_graphed_callables` refuses hooks."""
    modules = {id(module): module for model in models for module in model.modules()}.values()
    registries = (h for m in modules for h in (m._forward_pre_hooks, m._forward_hooks))
    taps = [(tap, h) for h in registries for tap in h.values() if isinstance(tap, _Tap)]
    for tap, hooks in taps:
        tap.take_off(hooks)
    try:
        yield
    finally:
        for tap, hooks in reversed(taps):
            tap.put_back(hooks)


def _all_ordinary(tensors: list[torch.Tensor]) -> bool:
    """A subclass, such as DTensor, refuses an operator that it does not know."""
    return all(type(tensor) in (torch.Tensor, nn.Parameter) for tensor in tensors)


def _others(registry: _Registry, hooks: _Registry) -> list[tuple[int, Any]]:
    return [entry for entry in registry.items() if not isinstance(hooks.get(entry[0]), _Tap)]


def _reduce_without_taps(registry: _Registry, hooks: _Registry, protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_others(registry, hooks))


def _registries(module: nn.Module) -> tuple[tuple[_Registry, _Registry], ...]:
    """Each with the hooks that its keys stand for. A key left in a pickle would apply to
    whichever hook gets that number in the process that loads it."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    return (before, before), (module._forward_pre_hooks_with_kwargs, before), (after, after)


class Taps:
    """`called` gets a call's positional and keyword arguments, and `returned` the positional ones
    and the result. Copies and pickles of the module are made without them."""

    def __init__(
        self,
        session: Session,
        module: nn.Module,
        called: _Callback,
        returned: _Callback,
        first: bool = False,
    ) -> None:
        self.module = weakref.ref(module)
        self.attached = not isinstance(module, torch.jit.ScriptModule)
        self.is_paused = False
        self._before, self._after = _Tap(session, called, True), _Tap(session, returned, False)
        if self.attached:
            self._handles = (
                module.register_forward_pre_hook(self._before, with_kwargs=True, prepend=first),
                module.register_forward_hook(self._after, prepend=first),
            )
            self._before.key, self._after.key = (handle.id for handle in self._handles)
            for registry, hooks in _registries(module):
                reduce = functools.partial(_reduce_without_taps, registry, hooks)
                vars(registry)["__reduce_ex__"] = reduce

    @property
    def fired(self) -> bool:
        return self._before.fired or self._after.fired

    def compile_as(self, called: InGraph, returned: InGraph) -> None:
        """A graph that holds the taps is compiled anew if this changes."""
        self._before.in_graph, self._after.in_graph = called, returned

    def pause(self) -> None:
        """Takes them off for some steps, since a module with any hook is slower to call."""
        if self.attached and not self.is_paused and (module := self.module()) is not None:
            self.is_paused = True
            self._before.take_off(module._forward_pre_hooks)
            self._after.take_off(module._forward_hooks)
            module._forward_pre_hooks_with_kwargs.pop(self._before.key, None)

    def resume(self) -> None:
        if self.is_paused and (module := self.module()) is not None:
            self.is_paused = False
            self._before.put_back(module._forward_pre_hooks)
            self._after.put_back(module._forward_hooks)
            module._forward_pre_hooks_with_kwargs[self._before.key] = True

    def catch_up(self, args: Any, kwargs: Any) -> None:
        """For a call that had listed its hooks before `resume`."""
        self._before._call_eagerly(args, kwargs)

    def remove(self) -> None:
        if self.attached and (module := self.module()) is not None:
            for handle in self._handles:
                handle.remove()
            for registry, hooks in _registries(module):
                if len(_others(registry, hooks)) == len(registry):
                    vars(registry).pop("__reduce_ex__", None)
