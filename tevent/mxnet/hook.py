"""The MXNet Gluon hook."""

from __future__ import annotations

from mxnet.gluon import Block
from mxnet.gluon.loss import Loss

from tevent import adapter
from tevent.config import CollectionKeys
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._names import checked_block
from tevent.mxnet._parameters import Parameters
from tevent.mxnet._sink import MXNetSink

__all__ = ["Hook"]


class Hook(adapter.Hook):
    """Records Gluon models. It takes the arguments of `tevent.Hook`.

    Each call of a registered model begins a step, unless `begin_step` is used.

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
        self._blocks = session.listen(Blocks(session))
        self._parameters = session.listen(Parameters(session, self._blocks))

    def register_block(self, block: Block) -> None:
        """Records a model's parameters and gradients, and its layers' inputs and outputs.

        Args:
            block: The model, hybridized or not. One of Gluon's own losses goes to `register_loss`.
        """
        if isinstance(block, Loss):
            self.register_loss(block)
        elif self._admits(block):
            known = self._blocks.models.parameters
            self._blocks.models.roots.append(block)
            self.session.models.append(block)
            self._blocks.changed()
            if plan := self.session.plan:
                self._parameters.watch(plan, already_recorded=known)

    register_hook = register_block

    def register_loss(self, block: Block) -> None:
        """Records a block's outputs in the collection `losses`. Its calls count no steps.

        Args:
            block: Any block.
        """
        if self._admits(block):
            models = self._blocks.models
            models.losses.append(block)
            models.survey()
            losses = self.get_collection(CollectionKeys.LOSSES)
            if not losses.matches(f"{models.names[block]}_output_0"):
                losses.add_block_tensors(block)
            self._blocks.changed()

    def _admits(self, block: Block) -> bool:
        models = self._blocks.models
        if checked_block(block) in (*models.roots, *models.losses):
            self.session.warn_once(("repeat", id(block)), f"{block.name!r} is already registered")
            return False
        return self.session.require_open()
