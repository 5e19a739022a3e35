"""Records the gradients of layers' outputs.

The hooks go on the tensors, since a module's backward hook forbids changing its output in place.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tevent.adapter import Listener, Plan, Request, Session, leaves_of_type
from tevent.config import CollectionKeys
from tevent.pytorch._compiling import FromGraph, never_compiled
from tevent.pytorch._optimizers import Optimizers
from tevent.pytorch._sink import TorchSink, unscaled
from tevent.pytorch._taps import in_backward_pass

GRADIENT_OF = "activation_gradient/"


class OutputGradients(Listener):
    def __init__(self, session: Session, sink: TorchSink, optimizers: Optimizers) -> None:
        self._session, self._sink, self._optimizers = session, sink, optimizers
        self._record = session.guarded(self._record_unscaled)
        self.are_wanted = False
        self._handles: dict[str, list[RemovableHandle]] = {}
        """By the name of the gradient."""

    def replanned(self) -> None:
        opted_in = self._session.planner.selection.opted_in
        self.are_wanted = CollectionKeys.ACTIVATION_GRADIENTS in opted_in

    def watch(self, plan: Plan, prefix: str, output: Any) -> None:
        """Call it before the outputs themselves are recorded, which moves their numbering on."""
        tensors = leaves_of_type(output, torch.Tensor)
        first = self._session.layer_counts.get(prefix, 0)
        obstacle = None
        if type(output) is FromGraph and torch.is_grad_enabled():
            obstacle = "a compiled graph keeps them to itself; run the layer without torch.compile"
        elif in_backward_pass():
            # Under a reentrant checkpoint, only the recomputed outputs get gradients.
            if first != len(tensors):
                obstacle = "their layer is called repeatedly, and checkpointed with use_reentrant"
            first = 0
        for index, tensor in enumerate(tensors, first):
            if request := plan.request(f"{GRADIENT_OF}{prefix}_{index}", "activation_gradient"):
                if not obstacle:
                    if tensor.requires_grad:
                        self._watch_tensor(request, tensor)
                elif request.name not in self._handles:
                    message = f"{request.name!r} and its like are not recorded: {obstacle}"
                    self._session.report_gap(obstacle, message)

    def _watch_tensor(self, request: Request, output: torch.Tensor) -> None:
        base, shape, reported = output._base, output.shape, False

        @never_compiled
        def of_output(gradient: torch.Tensor | None) -> None:
            nonlocal reported
            reported = True
            if gradient is not None:
                self._record(request, gradient)

        @never_compiled
        def of_base(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not reported:
                self._record(request, gradient.reshape(shape))

        hooks = [(output, of_output)]
        # Changing a view in place drops its hooks, and a Linear's output is often a reshaped view.
        reshaped = base is not None and base.numel() == output.numel() and base.requires_grad
        if base is not None and reshaped and base.is_contiguous() and output.is_contiguous():
            hooks.append((base, of_base))
        handles = self._handles.setdefault(request.name, [])
        for tensor, hook in hooks:
            handles.append(tensor.register_hook(unserializable_hook(hook)))  # type: ignore[no-untyped-call]

    def _record_unscaled(self, request: Request, gradient: torch.Tensor) -> None:
        sink, scale = self._sink, self._optimizers.scale_of_pass()
        if self._optimizers.hide_gradients():
            return
        if scale is None:
            sink.record(request, gradient)
        elif offers := sink.localised([(request, gradient)]):
            sink.record_all(sink.computed(offers, functools.partial(unscaled, scale)))

    def step_ending(self, plan: Plan) -> None:
        self.detach()

    def detach(self) -> None:
        while self._handles:
            for handle in self._handles.popitem()[1]:
                handle.remove()
