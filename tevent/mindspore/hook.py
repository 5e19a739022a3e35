"""The MindSpore hook."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, amp, nn

from tevent import adapter
from tevent.config import CollectionKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.mindspore._backward_pass import paired
from tevent.mindspore._cells import Cells
from tevent.mindspore._gradients import Gradients
from tevent.mindspore._hidden import HiddenTensors
from tevent.mindspore._names import checked_cell
from tevent.mindspore._sink import MindSporeSink

__all__ = ["Hook"]


class Hook(adapter.Hook):
    """Records MindSpore networks. It takes the arguments of `tevent.Hook`.

    Each call of a registered network begins a step, unless `begin_step` is used.

    Example:
        >>> import mindspore
        >>> network = mindspore.nn.Dense(2, 1)
        >>> with Hook("runs/mindspore", include_collections=["weights"]) as hook:
        ...     hook.register_cell(network)
        ...     _ = network(mindspore.ops.ones((1, 2)))
    """

    sink_class = MindSporeSink

    def add_listeners(self, session: adapter.Session) -> None:
        self._cells = session.listen(Cells(session))
        self._gradients = session.listen(Gradients(session, self._cells))
        session.listen(HiddenTensors(session, self._cells, self._gradients))

    def register_cell(self, cell: Any) -> None:
        """Records a network's parameters and gradients, and its cells' inputs and outputs.

        Args:
            cell: The network. One of MindSpore's own losses goes to `register_loss`.
        """
        if isinstance(checked_cell(cell), nn.LossBase):
            self.register_loss(cell)
        elif self.session.require_open():
            self._cells.add(cell)

    def register_loss(self, cell: Any) -> None:
        """Records a cell's outputs in the collection `losses`. Its calls count no steps.

        Args:
            cell: Any cell.
        """
        name = type(checked_cell(cell)).__name__
        if self.session.require_open() and not any(loss is cell for loss in self._cells.losses):
            self._cells.losses.append(cell)
            losses = self.get_collection(CollectionKeys.LOSSES)
            if not losses.matches(f"{name}_output_0"):
                losses.include(rf"^{name}_output_\d+$")
            self._cells.survey()

    def register_loss_scaler(self, scaler: Any) -> None:
        """Divides a loss scale out of the gradients, and records it as `scalar/loss_scale`.

        Args:
            scaler: A `LossScaler` or a `LossScaleManager`.
        """
        if not isinstance(scaler, amp.LossScaler | amp.LossScaleManager):
            raise SMDebugTypeError(f"expected a LossScaler or a LossScaleManager, not {scaler!r}")
        self._gradients.scaler = scaler

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Offers a functional loss, or any other result, as `<tensor_name>_output_<k>`.

        Args:
            tensor_name: One that ends in `loss` belongs to the collection `losses`.
            tensor_value: A tensor, or a tuple, list or dict of them.

        Example:
            >>> with Hook("runs/functional") as hook:
            ...     hook.record_tensor_value("nll_loss", Tensor(0.7))
        """
        if not adapter.leaves_of_type(tensor_value, Tensor):
            raise SMDebugTypeError(
                f"{tensor_name!r} must be a mindspore.Tensor, not a {type(tensor_value).__name__}; "
                "save_scalar() and save_tensor() take other values"
            )
        self.session.record_result(tensor_name, tensor_value)

    def record_gradients(self, weights: Any, gradients: Any) -> None:
        """Records the gradients that a compiled graph returned, as they are given.

        Args:
            weights: A registered network's parameter, or a sequence of them.
            gradients: One for each of `weights`.
        """
        named = self._gradients.named(paired(weights, gradients))
        if not (named or self.session.clock.is_stopped):
            raise SMDebugValueError("none of these weights belongs to a registered cell")
        if plan := self.session.plan_for_saving():
            self._gradients.record(plan, named, scale=1)
