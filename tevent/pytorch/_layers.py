"""Records what goes into and comes out of layers, and the gradients of their outputs."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from tevent._core.recorder import Request
from tevent._session.nested import leaves_of_type
from tevent._session.plan import Plan
from tevent.config._collection import CollectionKeys
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._compiling import (
    FromGraph,
    guard_module_hooks,
    never_compiled,
    stop_guarding_module_hooks,
)
from tevent.pytorch._names import Root, checked_module, class_name, unwrapped
from tevent.pytorch._optimizers import UNKNOWN_SCALE
from tevent.pytorch._sink import unscaled
from tevent.pytorch._stepping import MODES_WITHOUT_UPDATES, UNSEEN_CALLS, current_backward_pass
from tevent.pytorch._taps import InGraph, Taps
from tevent.pytorch._uncalled_layers import silent_layers
from tevent.pytorch._updates import State

_GRADIENT_OF = "activation_gradient/"


class Layers(State):
    def _attach_nothing(self) -> None:
        super()._attach_nothing()
        self._losses: list[nn.Module] = []
        self._root_taps: dict[Root, Taps] = {}
        self._layer_taps: dict[tuple[str, int], Taps] = {}
        self._other_taps: list[Taps] = []
        """An integration's, which are removed with the hook's own."""
        self._called: set[Root] = set()
        """The models that this micro-batch has called."""
        self._wants_output_gradients = False
        self._output_hooks: dict[str, list[RemovableHandle]] = {}
        """By the name of the gradient."""
        self._heard: set[tuple[Root, int]] = set()
        """The models that have been checked for silent layers, each with the due collections."""

    def _detach(self) -> None:
        for taps in (*self._root_taps.values(), *self._layer_taps.values(), *self._other_taps):
            taps.remove()
        self._remove_output_hooks()
        stop_guarding_module_hooks(self)
        super()._detach()

    def _end_step(self) -> None:
        super()._end_step()
        self._called.clear()

    def _step_ending(self, plan: Plan) -> None:
        super()._step_ending(plan)
        self._remove_output_hooks()
        for root in self._roots:
            if (root, plan.due) not in self._heard:
                self._report_silence(root, plan)

    # Taps

    def _tap_model(self, root: Root, called: nn.Module) -> None:
        root_called = functools.partial(self._root_called, root)
        taps = Taps(called, root_called, self._root_returned, first=True)
        taps.compile_as("call", "nothing")
        self._root_taps[root] = taps
        if not taps.attached:
            self._warn_once(
                "unseen calls",
                f"{root.label!r} is TorchScript, so its calls are not seen, and a backward pass "
                "begins each step unless begin_step() is used",
            )

    def _named_layers(self) -> list[tuple[str, nn.Module]]:
        layers = [entry for root in self._roots for entry in root.layers.items()]
        return layers + [(class_name(loss), loss) for loss in self._losses]

    def _layer_names(self, layer: Any) -> list[str]:
        layer = unwrapped(checked_module(layer))
        return [name for name, module in self._named_layers() if module is layer]

    def _may_want_layer(self, name: str) -> bool:
        gradient = f"{_GRADIENT_OF}{name}_output_0"
        return super()._may_want_layer(name) or bool(self._planner.selection.holding(gradient))

    def _replanned(self) -> None:
        selection = self._planner.selection
        self._wants_output_gradients = CollectionKeys.ACTIVATION_GRADIENTS in selection.opted_in
        self._heard.clear()
        layers = {(name, id(module)): module for name, module in self._named_layers()}
        for key in self._layer_taps.keys() - layers.keys():
            self._layer_taps.pop(key).remove()
        # Always tapped: by the time that a step finds an edit, their calls have begun.
        stepping = {id(taps.module) for taps in self._root_taps.values()}
        for key, module in layers.items():
            name = key[0]
            if key not in self._layer_taps and (
                id(module) in stepping or self._may_want_layer(name)
            ):
                called = functools.partial(self._layer_called, f"{name}_input")
                returned = functools.partial(self._layer_returned, f"{name}_output")
                self._layer_taps[key] = Taps(module, called, returned)
                if not self._layer_taps[key].attached and self._may_want_layer(name):
                    self._warn_once(
                        "scripted layer",
                        f"{name!r} is TorchScript, so its inputs and outputs are not recorded",
                    )
        self._fit_taps_to_graphs()

    def _fit_taps_to_graphs(self) -> None:
        """A tensor that a graph hands over cannot be fused away, so only selected ones are."""
        if self._roots:
            guard_module_hooks(self)

        def in_graph(*prefixes: str) -> InGraph:
            return (
                "tensors" if any(map(self._planner.selection.holding_any, prefixes)) else "nothing"
            )

        for (name, _), taps in self._layer_taps.items():
            outputs = f"{name}_output", f"{_GRADIENT_OF}{name}_output"
            sides = outputs[: 1 + self._wants_output_gradients]
            taps.compile_as(in_graph(f"{name}_input"), in_graph(*sides))

    # A forward call made during a backward pass is a checkpoint's recomputation, and adds no rows.

    def _root_called(self, root: Root, args: Any, kwargs: Any) -> None:
        if current_backward_pass() != -1:
            return
        self._model_called()
        if plan := self._plan:
            self._due_model_called(plan, root)
        if self._optimizers and self._mode_name not in MODES_WITHOUT_UPDATES:
            if root in self._called:  # each micro-batch repeats the names
                self._called.clear()
                self._layer_counts.clear()
            self._called.add(root)

    def _root_returned(self, args: Any, output: Any) -> None:
        self._model_returned()

    def _layer_called(self, prefix: str, args: Any, kwargs: Any) -> None:
        if self._calls_missed and current_backward_pass() == -1:
            self._work_began()
        if (plan := self._plan) and current_backward_pass() == -1:
            self._record_layer(plan, prefix, "input", (args, kwargs) if kwargs else args)

    def _layer_returned(self, prefix: str, args: Any, output: Any) -> None:
        if self._calls_missed and current_backward_pass() == -1:
            self._work_began()
        if (plan := self._plan) and self._wants_output_gradients:
            self._hook_outputs(plan, prefix, output)
        if (plan or self._gives_loss(prefix)) and current_backward_pass() == -1:
            self._record_outputs(prefix, output)

    def _report_silence(self, root: Root, plan: Plan) -> None:
        keys = ((name, id(module)) for name, module in root.layers.items())
        taps = {key[0]: self._layer_taps[key] for key in keys if key in self._layer_taps}
        ran = self._root_taps[root].fired or self._calls_missed
        if not (ran or any(each.fired for each in taps.values())):
            return
        self._heard.add((root, plan.due))
        if silent := silent_layers(root, taps, plan, self._planner.selection):
            listed = ", ".join(map(repr, silent[:5])) + (" and more" if silent[5:] else "")
            self._warn_once(
                "unseen calls" if self._calls_missed else ("silent", root),
                f"no call of {listed} has been seen by step {self.step}, so their inputs and "
                f"outputs are missing. {UNSEEN_CALLS}",
            )

    # Gradients of outputs. A module's backward hook would forbid changing its output in place.

    def _hook_outputs(self, plan: Plan, prefix: str, output: Any) -> None:
        tensors = leaves_of_type(output, torch.Tensor)
        first = self._layer_counts.get(prefix, 0)
        obstacle = None
        if type(output) is FromGraph and torch.is_grad_enabled():
            obstacle = "a compiled graph keeps them to itself; run the layer without torch.compile"
        elif current_backward_pass() != -1:
            # Under a reentrant checkpoint, only the recomputed outputs get gradients.
            if first != len(tensors):
                obstacle = "their layer is called repeatedly, and checkpointed with use_reentrant"
            first = 0
        for index, tensor in enumerate(tensors, first):
            if request := plan.request(f"{_GRADIENT_OF}{prefix}_{index}", "activation_gradient"):
                if not obstacle:
                    if tensor.requires_grad:
                        self._hook_output(request, tensor)
                elif request.name not in self._output_hooks:
                    message = f"{request.name!r} and its like are not recorded: {obstacle}"
                    self._warn_once(obstacle, message)

    def _hook_output(self, request: Request, output: torch.Tensor) -> None:
        base, shape, reported = output._base, output.shape, False

        @never_compiled
        def of_output(gradient: torch.Tensor | None) -> None:
            nonlocal reported
            reported = True
            self._record_output_gradient(request, gradient)

        @never_compiled
        def of_base(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not reported:
                self._record_output_gradient(request, gradient.reshape(shape))

        hooks = [(output, of_output)]
        # Changing a view in place drops its hooks, and a Linear's output is often a reshaped view.
        reshaped = base is not None and base.numel() == output.numel() and base.requires_grad
        if base is not None and reshaped and base.is_contiguous() and output.is_contiguous():
            hooks.append((base, of_base))
        handles = self._output_hooks.setdefault(request.name, [])
        for tensor, hook in hooks:
            handles.append(tensor.register_hook(unserializable_hook(hook)))  # type: ignore[no-untyped-call]

    def _record_output_gradient(self, request: Request, gradient: torch.Tensor | None) -> None:
        if gradient is None:
            return
        scale, *other_scales = self._optimizers.scales()
        if other_scales:
            self._skip(request.name, SMDebugTypeError(UNKNOWN_SCALE))
        elif scale is None:
            self._record(request, gradient)
        elif offers := self._localised([(request, gradient)]):
            self._record_all(self._computed(offers, functools.partial(unscaled, scale)))

    def _remove_output_hooks(self) -> None:
        while self._output_hooks:
            for handle in self._output_hooks.popitem()[1]:
                handle.remove()
