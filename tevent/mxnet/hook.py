"""The MXNet Gluon hook."""

from __future__ import annotations

import re
from typing import Any

from mxnet.gluon import Block, Trainer
from mxnet.gluon.loss import Loss
from mxnet.ndarray import NDArray

from tevent import adapter
from tevent.config import CollectionKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._gradients import Gradients
from tevent.mxnet._losses import Losses
from tevent.mxnet._names import checked_block, descendants
from tevent.mxnet._parameters import Parameters
from tevent.mxnet._routine import Routines
from tevent.mxnet._sink import MXNetSink, sink_of
from tevent.mxnet._trainers import Trainers

__all__ = ["Hook"]


class Hook(adapter.Hook):
    """Records Gluon models. It takes the arguments of `tevent.Hook`.

    Each call of a registered model begins a step, unless `begin_step` is used. Several models that
    feed one backward pass share a step.

    Example:
        >>> import mxnet
        >>> model = mxnet.gluon.nn.Dense(1)
        >>> model.initialize()
        >>> with Hook("runs/gluon", include_collections=["weights"]) as hook:
        ...     hook.register_block(model)
        ...     _ = model(mxnet.nd.ones((1, 2)))
    """

    sink_class = MXNetSink
    loss_regex = r"loss(?:\d+|.)_(?!input).*output"  # Gluon numbers its blocks, as in l2loss0

    def add_listeners(self, session: adapter.Session) -> None:
        self._blocks = session.listen(Blocks(session, session.listen(adapter.ModelCalls(session))))
        self._parameters = session.listen(Parameters(session, self._blocks.models))
        gradients = session.listen(Gradients(session, self._blocks))
        session.listen(Routines(session, self._blocks, gradients))
        session.listen(sink_of(session)).time_with(session)

    @classmethod
    def check_models(cls, models: list[Any], optimizers: list[Any]) -> None:
        """Raises for `models` that cannot be recorded, and `optimizers` that train none of them."""
        if all(isinstance(model, Loss) for model in models):
            raise SMDebugTypeError(f"watch takes the model, and finds the loss {models[0]} itself")
        blocks = (block for model in models for block in (model, *descendants(model)))
        own = {parameter for block in blocks for parameter in block.params.values()}
        for trainer in optimizers:
            if not isinstance(trainer, Trainer):
                raise SMDebugTypeError(f"expected a gluon.Trainer, not {trainer!r}")
            if own.isdisjoint(trainer._params):
                raise SMDebugValueError("this Trainer trains no parameter of the watched model")

    def watch_models(self, models: list[Any], optimizers: list[Any]) -> None:
        session, blocks = self.session, self._blocks
        if session.clock.is_stopped:
            return
        if not blocks.trainers:
            blocks.trainers = session.listen(Trainers(session, blocks.models))
            blocks.losses = session.listen(Losses(session, blocks.models))
            blocks.states = session.listen(adapter.ModelStates(session))
            if session.budget:
                sink_of(session).make_lazy()
        for model in models:
            if model not in blocks.models.roots:
                self.register_block(model)
        for trainer in optimizers:
            blocks.trainers.register(trainer)

    def register_block(self, block: Block) -> None:
        """Records a model's parameters and gradients, and its layers' inputs and outputs.

        Args:
            block: The model, hybridized or not. One of Gluon's own losses goes to `register_loss`.
        """
        if isinstance(block, Loss):
            self.register_loss(block)
        elif self._admits(block):
            known = self._blocks.models.parameters
            self._blocks.models.roots[block] = None
            self.session.models.append(block)
            self._blocks.changed()
            if plan := self.session.plan:
                self._parameters.record(plan, already_recorded=known)

    def register_hook(self, block: Block) -> None:
        """`register_block`, by smdebug's other name for it.

        Args:
            block: As for `register_block`.
        """
        self.register_block(block)

    def register_loss(self, block: Block) -> None:
        """Records a block's outputs in the collection `losses`. Its calls count no steps.

        Args:
            block: Any block.
        """
        if self._admits(block):
            models = self._blocks.models
            models.losses[block] = None
            models.survey()
            losses = self.get_collection(CollectionKeys.LOSSES)
            if not losses.matches(f"{models.names[block]}_output_0"):
                losses.include(rf"^{re.escape(models.names[block])}_output_\d+$")
            self._blocks.changed()

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Offers a loss that no block computes, or any other result, as `<tensor_name>_output_<k>`.

        Args:
            tensor_name: Under `tevent.watch`, one that ends in `loss` is among the `losses`.
            tensor_value: An array, or a tuple, list or dict of them.
        """
        if not adapter.leaves_of_type(tensor_value, NDArray):
            raise SMDebugTypeError(
                f"{tensor_name!r} must be an NDArray, not a {type(tensor_value).__name__}; "
                "save_scalar() and save_tensor() take other values"
            )
        self.session.record_result(tensor_name, tensor_value)
        if self._blocks.losses:
            self._blocks.losses.named(tensor_name, tensor_value)

    def _admits(self, block: Block) -> bool:
        models = self._blocks.models
        checked_block(block)
        if not self.session.require_open():
            return False
        if is_repeat := block in models.roots or block in models.losses:
            self.session.warn_once(("repeat", id(block)), f"{block.name!r} is already registered")
        return not is_repeat
