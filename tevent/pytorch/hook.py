"""The PyTorch hook."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import tevent.hook
from tevent.config import _validators
from tevent.config._collection import CollectionKeys
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._compiling import guard_module_hooks, never_compiled
from tevent.pytorch._layers import Layers
from tevent.pytorch._optimizers import checked_optimizer, checked_scaler
from tevent.pytorch._parameters import DueParameters
from tevent.pytorch._roots import Root, checked_module, class_name, unwrapped
from tevent.pytorch._shards import refuse_flattened
from tevent.pytorch._snapshots import Snapshots

__all__ = ["Hook"]


class Hook(Layers):
    """Each call of a registered model begins a step, unless `register_optimizer` or `begin_step`
    is used."""

    def _attach_nothing(self) -> None:
        super()._attach_nothing()
        self._snapshots = Snapshots(self._nonfinite) if self._nonfinite else None

    def register_module(self, module: nn.Module) -> None:
        """Records the model's parameters and gradients, and its layers' inputs and outputs."""
        inner = unwrapped(checked_module(module))
        if isinstance(inner, nn.modules.loss._Loss):
            self.register_loss(inner)
            return
        if any(root.module is inner for root in self._roots):
            raise AssertionError(f"this {class_name(inner)} is already registered with the hook")
        if self._closed:
            self._warn_closed()
            return
        refuse_flattened(inner)
        root = Root(inner, self._roots)
        self._roots.append(root)
        # DataParallel calls its module once for each device, and a compiled wrapper traces it.
        called = module
        if isinstance(module, nn.parallel.DistributedDataParallel):
            called = module.module  # which scripts call directly to evaluate
            self._replicated.add(module)
        if self._snapshots:  # first, so that the tap which begins the step is called before it
            self._snapshots.watch(root, called)
        self._tap_model(root, called)
        self._models_changed()
        if self._plan:
            self._record_models(self._plan, DueParameters(self._plan, [root]), [root])
        self._watch_gradients()

    register_hook = register_module

    def register_optimizer(self, optimizer: torch.optim.Optimizer, scaler: Any = None) -> None:
        """From now on a training step ends when every registered optimizer has updated. Give the
        `GradScaler` that steps it, if any, and gradients are recorded unscaled."""
        optimizer, scaler = checked_optimizer(optimizer), checked_scaler(scaler)
        if self._closed:
            self._warn_closed()
            return
        if self._passes and not (self._optimizers or self._explicit_steps):
            self._end_step()  # it was counted by its forward call, and its update went unseen
        guard_module_hooks(self)  # an optimizer has imported the compiler
        events = self._update_began, self._update_ended, self._scaler_stepped
        self._optimizers.add(optimizer, scaler, events)
        if self._nonfinite and scaler is not None and scaler.is_enabled():
            self._nonfinite.scales_loss = True

    def register_loss(self, loss_module: nn.Module) -> None:
        """Any module will do. Its outputs belong to `losses`, and its calls count no steps."""
        name = class_name(checked_module(loss_module))
        if any(loss is loss_module for loss in self._losses):
            return
        self._losses.append(loss_module)
        if self._snapshots:
            self._snapshots.watch_loss(name, loss_module)
        losses = self.get_collection(CollectionKeys.LOSSES)
        if not losses.matches(f"{name}_output_0"):
            losses.add_module_tensors(loss_module)
        self._models_changed()

    @never_compiled
    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Offers a functional loss, or any other result, as `<tensor_name>_output_<k>`."""
        prefix = f"{_validators.tensor_name(tensor_name)}_output"
        if not isinstance(tensor_value, torch.Tensor | tuple | list | dict):
            raise SMDebugTypeError(
                f"{tensor_name!r} must be a torch.Tensor, not a {type(tensor_value).__name__}; "
                "save_scalar() and save_tensor() take other values"
            )
        if plan := self._plan_for_saving():
            self._record_layer(plan, prefix, "output", tensor_value)

    def _detach(self) -> None:
        if self._snapshots:
            self._snapshots.remove()
        super()._detach()
        self._attach_nothing()

    # A script may call these from a compiled function.
    begin_step = never_compiled(tevent.hook.Hook.begin_step)
    set_mode = never_compiled(tevent.hook.Hook.set_mode)
    save_scalar = never_compiled(tevent.hook.Hook.save_scalar)
    save_tensor = never_compiled(tevent.hook.Hook.save_tensor)
    save_tensors = never_compiled(tevent.hook.Hook.save_tensors)
