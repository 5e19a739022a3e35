"""Reports the gradients that a backward pass wrote, once that pass is over."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from tevent.pytorch._compiling import never_compiled

_engine = torch.autograd.Variable._execution_engine
_insides_of = operator.attrgetter("_cdata")


def after_backward_pass(callback: Callable[[], None], turns: int) -> None:
    """Calls back at the end of the running pass, after the callbacks that take fewer `turns`."""
    for _ in range(turns - 1):
        callback = functools.partial(_engine.queue_callback, callback)
    _engine.queue_callback(callback)


class BackwardWatch:
    """`report` gets the parameters in the order in which their gradients were computed."""

    def __init__(self, report: Callable[[list[torch.Tensor]], None]) -> None:
        self._report = report
        self._handles: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._insides: dict[int, int] = {}
        self._written: dict[int, torch.Tensor] = {}
        self._passes: set[int] = set()

    def watch(self, parameters: Collection[torch.Tensor]) -> None:
        """Passes over those that cannot have a gradient yet, so call it again when they might."""
        watched = map(self._insides.get, map(id, parameters))
        are_new = map(operator.ne, watched, map(_insides_of, parameters))
        for parameter in itertools.compress(parameters, are_new):  # seldom any, at every step
            self.unwatch([parameter])
            if is_lazy(parameter):
                continue
            if parameter.requires_grad and parameter.is_leaf:
                handle = parameter.register_post_accumulate_grad_hook(self._accumulated)  # type: ignore[no-untyped-call]
                # `swap_tensors` gives a parameter new insides, which only this tells of its hooks.
                parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
                self._handles[id(parameter)] = parameter, handle
                self._insides[id(parameter)] = parameter._cdata

    def unwatch(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if watched := self._handles.pop(id(parameter), None):
                watched[1].remove()
                self._insides.pop(id(parameter), None)

    def unwatch_all(self) -> None:
        self._insides.clear()
        while self._handles:
            self._handles.popitem()[1][1].remove()
        self.forget_unfinished()

    def forget_unfinished(self) -> None:
        """A backward pass that raised never runs its callbacks."""
        self._written.clear()
        self._passes.clear()

    @never_compiled
    def _accumulated(self, parameter: torch.Tensor) -> None:
        self._written[id(parameter)] = parameter
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass not in self._passes:
            self._passes.add(backward_pass)
            self._await_end()

    def _await_end(self) -> None:
        after_backward_pass(self._ended, turns=2)  # DDP's first writes the averaged gradients

    @never_compiled
    def _ended(self) -> None:
        if (outer_node := torch._C._current_autograd_node()) is not None:
            # This was a reentrant checkpoint's pass, run by a node of the pass that counts.
            @never_compiled
            def resume(*_: object) -> None:
                handle.remove()
                self._await_end()

            handle = outer_node.register_hook(resume)
        elif written := list(self._written.values()):
            self.forget_unfinished()
            self._report(written)
