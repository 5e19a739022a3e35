"""Reports the gradients that a backward pass wrote, once that pass is over."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from tevent.pytorch._compiling import never_compiled

_engine = torch.autograd.Variable._execution_engine


class BackwardWatch:
    """`report` gets the parameters in the order in which their gradients were computed."""

    def __init__(self, report: Callable[[list[torch.Tensor]], None]) -> None:
        self._report = report
        self._handles: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._written: dict[int, torch.Tensor] = {}
        self._passes: set[int] = set()

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Passes over those that cannot have a gradient yet, so call it again when they might."""
        for parameter in parameters:
            if id(parameter) in self._handles or is_lazy(parameter):
                continue
            if parameter.requires_grad and parameter.is_leaf:
                handle = parameter.register_post_accumulate_grad_hook(self._accumulated)  # type: ignore[no-untyped-call]
                self._handles[id(parameter)] = parameter, handle

    def unwatch(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if watched := self._handles.pop(id(parameter), None):
                watched[1].remove()

    def unwatch_all(self) -> None:
        for _, handle in self._handles.values():
            handle.remove()
        self._handles.clear()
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
        # Queued from a callback, it runs after DDP's, which writes the averaged gradients.
        _engine.queue_callback(functools.partial(_engine.queue_callback, self._ended))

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
