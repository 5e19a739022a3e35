"""The PyTorch hook."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tevent import adapter
from tevent.config import CollectionKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.pytorch._after_close import AfterClose
from tevent.pytorch._calls import Calls
from tevent.pytorch._compiling import guard_module_hooks, never_compiled
from tevent.pytorch._gradients import Gradients
from tevent.pytorch._layers import Layers
from tevent.pytorch._losses import Losses
from tevent.pytorch._models import Models
from tevent.pytorch._names import Root, checked_module, class_name, unwrapped
from tevent.pytorch._optimizer_search import OptimizerSearch
from tevent.pytorch._optimizers import Optimizers, checked_optimizer, checked_scaler, parameters_of
from tevent.pytorch._output_gradients import OutputGradients
from tevent.pytorch._parameters import Parameters
from tevent.pytorch._passes import Passes
from tevent.pytorch._routine import Routines
from tevent.pytorch._shards import Shards, refuse_flattened
from tevent.pytorch._sink import TorchSink
from tevent.pytorch._snapshots import Snapshots
from tevent.pytorch._states import States
from tevent.pytorch._trainer_search import TrainerSearch
from tevent.pytorch._uncleared import Uncleared
from tevent.pytorch._updates import Updates

__all__ = ["Hook"]


class Hook(adapter.Hook):
    """Records PyTorch models. It takes the arguments of `tevent.Hook`.

    Each call of a registered model begins a step, unless `register_optimizer` or `begin_step` is
    used. Models that feed one backward pass share a step.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> with Hook("runs/pytorch", include_collections=["gradients"]) as hook:
        ...     hook.register_module(model)
        ...     model(torch.ones(2)).backward()
        >>> import tevent
        >>> tevent.create_trial("runs/pytorch").tensor_names()
        ['gradient/Linear_bias', 'gradient/Linear_weight']
    """

    sink_class = TorchSink

    def add_listeners(self, session: adapter.Session) -> None:
        sink, listen = session.sink, session.listen
        assert isinstance(sink, TorchSink)
        models = self._models = listen(Models(session))
        listen(Shards(session, lambda: models.resurvey(models.roots)))
        calls = self._calls = listen(Calls(session, models))
        optimizers = self._optimizers = listen(Optimizers(session, models))
        self._parameters = listen(Parameters(session, sink, models))
        gradients = listen(Gradients(session, sink, models, optimizers))
        self._passes = listen(Passes(session, models, calls, optimizers, gradients))
        self._updates = listen(Updates(session, sink, models, optimizers))
        output_gradients = listen(OutputGradients(session, sink, optimizers))
        listen(Layers(session, models, calls, output_gradients))
        capture = session.find(adapter.NonfiniteCapture)
        self._snapshots = capture and listen(Snapshots(session, capture))
        if self._snapshots:
            models.on_forget.append(self._snapshots.forget_calls)
        self._after_close = listen(AfterClose(session))

    @classmethod
    def check_models(cls, models: list[Any], optimizers: list[Any]) -> None:
        """Raises for `models` that cannot be recorded, and `optimizers` that train none of them."""
        for model in models:
            refuse_flattened(model)
        if all(isinstance(model, nn.modules.loss._Loss) for model in models):
            raise SMDebugTypeError(f"watch takes the model, and finds the loss {models[0]} itself")
        own = {id(parameter) for model in models for parameter in model.parameters()}
        for optimizer in map(checked_optimizer, optimizers):
            if own.isdisjoint(map(id, parameters_of(optimizer))):
                raise SMDebugValueError(
                    f"this {type(optimizer).__name__} trains no parameter of the watched model"
                )

    def watch_models(self, models: list[Any], optimizers: list[Any]) -> None:
        session, listen = self.session, self.session.listen
        if session.clock.is_stopped:
            return
        if not session.find(Losses):
            session.clock.most_passes = 256  # few scripts accumulate more gradients
            calls, optimizers_found = self._calls, self._optimizers
            losses = listen(Losses(session, self._models, calls, optimizers_found))
            listen(States(session, self._models, optimizers_found))
            uncleared = listen(Uncleared(session, self._models, optimizers_found))
            losses.before_backward = uncleared.backward_begins
            self._passes.after_due_pass = uncleared.backward_ended
            listen(OptimizerSearch(self._models, optimizers_found, session.clock))
            listen(TrainerSearch(self, self._models, optimizers_found, self._unregister))
            listen(Routines(session, calls, optimizers_found, self._updates, losses))
        for model in models:
            if not self._is_registered(unwrapped(model)):
                self.register_module(model)
                if type(model) in (nn.ModuleDict, nn.ModuleList):
                    self._models.containers.append(model)
        for optimizer in optimizers:
            self.register_optimizer(optimizer)

    def close(self) -> None:
        if self._after_close.has_trained():
            self.session.require_open()
        super().close()

    def register_module(self, module: nn.Module) -> None:
        """Records a model's parameters and gradients, and its layers' inputs and outputs.

        Args:
            module: The model, bare or wrapped by DDP or `torch.compile`. One of PyTorch's own
                losses goes to `register_loss`.

        Example:
            >>> with Hook("runs/module") as hook:
            ...     hook.register_module(torch.nn.Linear(2, 1))
        """
        inner = unwrapped(checked_module(module))
        if isinstance(inner, nn.modules.loss._Loss):
            self.register_loss(inner)
            return
        if self._is_registered(inner):
            raise AssertionError(f"this {class_name(inner)} is already registered with the hook")
        if not self.session.require_open():
            return
        refuse_flattened(inner)
        root, called = self._models.add(module)
        if self._snapshots:  # first, so that the tap which begins the step is called before it
            self._snapshots.watch(root, called)
        self._calls.tap(root, called)
        self._models.changed()
        if plan := self.session.plan:
            self._parameters.record_model(plan, root)
        self._passes.watch()

    def register_hook(self, module: nn.Module) -> None:
        """Calls `register_module`; smdebug has both names.

        Args:
            module: As for `register_module`.
        """
        self.register_module(module)

    def replace_module(self, module: nn.Module) -> None:
        """Registers a model in place of the last one of its class, whose names it takes.

        Args:
            module: A model that has been built anew, as for each fold. It may be the first of its
                class, or registered already.

        Example:
            >>> with Hook("runs/folds") as hook:
            ...     for fold in range(2):
            ...         hook.replace_module(model := torch.nn.Linear(2, 1))
        """
        inner = unwrapped(checked_module(module))
        if not self._is_registered(inner):
            if earlier := self._calls.last_of_class(class_name(inner)):
                self._unregister(earlier)
            self.register_module(module)

    def _unregister(self, root: Root) -> None:
        self._calls.untap(root)
        self._models.remove(root)

    def _is_registered(self, module: nn.Module) -> bool:
        return module in self.session.models

    def register_optimizer(self, optimizer: torch.optim.Optimizer, scaler: Any = None) -> None:
        """From now on a training step ends when every registered optimizer has updated.

        Args:
            optimizer: The one whose `step` the script calls.
            scaler: The `GradScaler` that steps it. The hook finds that by itself.

        Example:
            >>> model = torch.nn.Linear(2, 1)
            >>> with Hook("runs/optimizer") as hook:
            ...     hook.register_module(model)
            ...     hook.register_optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
        """
        optimizer, scaler = checked_optimizer(optimizer), checked_scaler(scaler)
        if self.session.require_open():
            guard_module_hooks(self._models)  # an optimizer has imported the compiler
            self._optimizers.register(optimizer, scaler)

    def register_loss(self, loss_module: nn.Module) -> None:
        """Records a module's outputs in the collection `losses`. Its calls count no steps.

        Args:
            loss_module: Any module.

        Example:
            >>> with Hook("runs/loss") as hook:
            ...     hook.register_loss(torch.nn.MSELoss())
        """
        name = class_name(checked_module(loss_module))
        if not self.session.require_open() or id(loss_module) in self._models.losses:
            return
        self._models.losses[id(loss_module)] = loss_module
        if self._snapshots:
            self._snapshots.watch_loss(name, loss_module)
        losses = self.get_collection(CollectionKeys.LOSSES)
        if not losses.matches(f"{name}_output_0"):
            losses.add_module_tensors(loss_module)
        self._models.changed()

    def register_model_with_loss(self, model: nn.Module) -> None:
        """For a model that computes its own loss and returns it first, as Hugging Face's do.

        The loss is recorded as `loss_output_0`, whenever the first result is a single number.

        Args:
            model: It is registered too, unless it already is.
        """
        if not self._is_registered(unwrapped(checked_module(model))):
            self.register_module(model)
        if self.session.require_open():
            self._calls.tap_own_loss(model)

    @never_compiled
    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Offers a functional loss, or any other result, as `<tensor_name>_output_<k>`.

        Args:
            tensor_name: One that ends in `loss` belongs to the collection `losses`.
            tensor_value: A tensor, or a tuple, list or dict of them.

        Example:
            >>> with Hook("runs/functional") as hook:
            ...     hook.record_tensor_value("nll_loss", torch.tensor(0.7))
        """
        if not isinstance(tensor_value, torch.Tensor | tuple | list | dict):
            raise SMDebugTypeError(
                f"{tensor_name!r} must be a torch.Tensor, not a {type(tensor_value).__name__}; "
                "save_scalar() and save_tensor() take other values"
            )
        self.session.record_result(tensor_name, tensor_value)

    # A script may call these from a compiled function.
    begin_step = never_compiled(adapter.Hook.begin_step)
    set_mode = never_compiled(adapter.Hook.set_mode)
    save_scalar = never_compiled(adapter.Hook.save_scalar)
    save_tensor = never_compiled(adapter.Hook.save_tensor)
    save_tensors = never_compiled(adapter.Hook.save_tensors)
