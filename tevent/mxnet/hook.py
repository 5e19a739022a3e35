"""The MXNet Gluon hook."""

from __future__ import annotations

import re

from mxnet.gluon import Block
from mxnet.gluon.loss import Loss

from tevent import adapter
from tevent.config import CollectionKeys
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._gradients import Gradients
from tevent.mxnet._names import checked_block
from tevent.mxnet._parameters import Parameters
from tevent.mxnet._sink import MXNetSink, sink_of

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
        session.listen(Gradients(session, self._blocks))
        session.listen(sink_of(session))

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

    def _admits(self, block: Block) -> bool:
        models = self._blocks.models
        checked_block(block)
        if not self.session.require_open():
            return False
        if is_repeat := block in models.roots or block in models.losses:
            self.session.warn_once(("repeat", id(block)), f"{block.name!r} is already registered")
        return not is_repeat
