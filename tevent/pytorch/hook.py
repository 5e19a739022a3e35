"""The PyTorch hook."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

import tevent.hook
from tevent._core.recorder import Request
from tevent._recording import arguments
from tevent._recording.plan import Plan
from tevent.config.collection import CollectionKeys
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch.gradients import GradientWatch
from tevent.pytorch.parameters import DueParameters
from tevent.pytorch.roots import Root, class_name, unwrapped
from tevent.pytorch.snapshots import Snapshots
from tevent.pytorch.taps import Taps
from tevent.pytorch.tensors import capsule_of
from tevent.pytorch.threads import gomp_parallel

__all__ = ["Hook"]

_current_backward_pass = torch._C._current_graph_task_id


def _checked_module(module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise SMDebugTypeError(
            f"expected a torch.nn.Module, not {module!r}; "
            "record_tensor_value() records a functional loss"
        )
    return module


class Hook(tevent.hook.Hook):
    """Each call of a registered model begins a step, unless `begin_step` is used."""

    _TENSOR_TYPES = torch.Tensor

    def _attach_nothing(self) -> None:
        self._roots: list[Root] = []
        self._losses: list[nn.Module] = []
        self._root_taps: list[Taps] = []
        self._layer_taps: dict[tuple[str, int], Taps] = {}
        self._gradients = GradientWatch(self._record_gradients)
        self._lazy: list[tuple[Request, torch.Tensor]] = []
        self._survey = object()  # replaced whenever the parameters are
        self._snapshots = Snapshots(self._nonfinite) if self._nonfinite else None

    def register_module(self, module: nn.Module) -> None:
        """Records the model's parameters and gradients, and its layers' inputs and outputs."""
        inner = unwrapped(_checked_module(module))
        if isinstance(inner, nn.modules.loss._Loss):
            self.register_loss(inner)
            return
        if any(root.module is inner for root in self._roots):
            raise AssertionError(f"this {class_name(inner)} is already registered with the hook")
        if self._closed:
            self._warn_closed()
            return
        root = Root(inner, self._roots)
        self._roots.append(root)
        # DataParallel calls its module once for each device, and a compiled wrapper traces it.
        called = inner if isinstance(module, nn.parallel.DistributedDataParallel) else module
        if self._snapshots:  # first, so that the tap which begins the step is called before it
            self._snapshots.watch(root, called)
        taps = Taps(called, self._root_called, self._root_returned, first=True)
        self._root_taps.append(taps)
        if not taps.attached:
            self._warn_once(
                "scripted", f"{root.label!r} is TorchScript: call begin_step() to count its steps"
            )
        self._models_changed()
        if self._plan:
            self._record_parameters(DueParameters(self._plan, [root]))

    register_hook = register_module

    def register_loss(self, loss_module: nn.Module) -> None:
        """Any module will do. Its outputs belong to `losses`, and its calls count no steps."""
        name = class_name(_checked_module(loss_module))
        if any(loss is loss_module for loss in self._losses):
            return
        self._losses.append(loss_module)
        if self._snapshots:
            self._snapshots.watch_loss(name, loss_module)
        losses = self.get_collection(CollectionKeys.LOSSES)
        if not losses.matches(f"{name}_output_0"):
            losses.add_module_tensors(loss_module)
        self._models_changed()

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Offers a functional loss, or any other result, as `<tensor_name>_output_<k>`."""
        prefix = f"{arguments.tensor_name(tensor_name)}_output"
        if not isinstance(tensor_value, torch.Tensor | tuple | list | dict):
            raise SMDebugTypeError(
                f"{tensor_name!r} must be a torch.Tensor, not a {type(tensor_value).__name__}; "
                "save_scalar() and save_tensor() take other values"
            )
        if plan := self._plan_for_saving():
            self._record_layer(plan, prefix, "output", tensor_value)

    # Taps

    def _models_changed(self) -> None:
        self._survey = object()
        if not self._closed:
            self._replan()

    def _named_layers(self) -> list[tuple[str, nn.Module]]:
        layers = [entry for root in self._roots for entry in root.layers.items()]
        return layers + [(class_name(loss), loss) for loss in self._losses]

    def _layer_names(self, layer: Any) -> list[str]:
        layer = unwrapped(_checked_module(layer))
        return [name for name, module in self._named_layers() if module is layer]

    def _replanned(self) -> None:
        layers = {(name, id(module)): module for name, module in self._named_layers()}
        for key in self._layer_taps.keys() - layers.keys():
            self._layer_taps.pop(key).remove()
        # Always tapped: by the time that a step finds an edit, their calls have begun.
        stepping = {id(taps.module) for taps in self._root_taps}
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

    def _detach(self) -> None:
        for taps in (*self._root_taps, *self._layer_taps.values()):
            taps.remove()
        self._gradients.unwatch_all()
        if self._snapshots:
            self._snapshots.remove()
        self._attach_nothing()

    # A forward call made during a backward pass is a checkpoint's recomputation, and is ignored.

    def _root_called(self, args: Any, kwargs: Any) -> None:
        if _current_backward_pass() == -1:
            self._forward_began()

    def _root_returned(self, args: Any, output: Any) -> None:
        """The call may have initialised lazy parameters, or unfrozen others."""
        if plan := self._plan:
            lazy, self._lazy = self._lazy, []
            self._record_values(lazy)
            self._gradients.watch(self._due(plan).differentiated)

    def _layer_called(self, prefix: str, args: Any, kwargs: Any) -> None:
        if (plan := self._plan) and _current_backward_pass() == -1:
            self._record_layer(plan, prefix, "input", (args, kwargs) if kwargs else args)

    def _layer_returned(self, prefix: str, args: Any, output: Any) -> None:
        if (plan := self._plan) and _current_backward_pass() == -1:
            self._record_layer(plan, prefix, "output", output)

    # Parameters and gradients

    def _source(self, value: Any) -> object:
        return capsule_of(value) if isinstance(value, torch.Tensor) else super()._source(value)

    def _due(self, plan: Plan) -> DueParameters:
        return plan.derived(self._survey, lambda: DueParameters(plan, self._roots))

    def _step_began(self, plan: Plan) -> None:
        if changed := [root for root in self._roots if root.has_changed()]:
            for root in changed:
                root.survey()
            self._gradients.unwatch_all()
            self._models_changed()
        if self._recorder:
            self._recorder.use_threads(gomp_parallel(), torch.get_num_threads())
        self._lazy = []
        self._gradients.forget_unfinished()
        self._record_parameters(self._due(plan))

    def _record_parameters(self, due: DueParameters) -> None:
        if self._recorder and due.can_be_read_directly():
            self._recorder.record_each(
                due.requests,
                due.parameters,
                lambda index, error: self._skip(due.requests[index].name, error),
            )
        else:
            self._record_values(zip(due.requests, due.parameters, strict=True))
        self._gradients.watch(due.differentiated)

    def _record_values(self, values: Iterable[tuple[Request, torch.Tensor]]) -> None:
        for request, parameter in values:
            if is_lazy(parameter):
                self._lazy.append((request, parameter))
            else:
                self._record(request, parameter)

    def _record_gradients(self, parameters: list[torch.Tensor]) -> None:
        if plan := self._plan:
            requests = self._due(plan).gradients
            for parameter in parameters:
                for request in requests.get(id(parameter), ()):
                    if (gradient := parameter.grad) is not None:
                        self._record(request, gradient)
                    else:
                        cause = "another hook cleared it before the backward pass ended"
                        self._skip(request.name, SMDebugTypeError(cause))
