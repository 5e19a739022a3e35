"""The MindSpore hook."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, amp, nn, train

from tevent import adapter
from tevent.config import CollectionKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.mindspore._backward_pass import paired
from tevent.mindspore._batches import Batches
from tevent.mindspore._cells import Cells
from tevent.mindspore._gradients import Gradients
from tevent.mindspore._hidden import HiddenTensors
from tevent.mindspore._losses import Losses
from tevent.mindspore._names import LOSSES, OPTIMIZERS, checked_cell, class_name, unwrapping
from tevent.mindspore._networks import Networks
from tevent.mindspore._optimizers import Optimizers
from tevent.mindspore._sink import MindSporeSink
from tevent.mindspore._updates import Updates

__all__ = ["Hook"]


def _cell_of(model: Any) -> Any:
    return model.predict_network if isinstance(model, train.Model) else model


class Hook(adapter.Hook):
    """Records MindSpore networks. It takes the arguments of `tevent.Hook`.

    Each call of a registered network begins a step, unless `begin_step` is used. Several networks
    that feed one backward pass share a step.

    Example:
        >>> import mindspore
        >>> network = mindspore.nn.Dense(2, 1)
        >>> with Hook("runs/mindspore", include_collections=["weights"]) as hook:
        ...     hook.register_cell(network)
        ...     _ = network(mindspore.ops.ones((1, 2)))
    """

    sink_class = MindSporeSink
    _unfinished_batch_num: int | None = None
    """The epoch's size in a `Model.train` that has made all TRAIN steps, and has not completed."""

    def add_listeners(self, session: adapter.Session) -> None:
        networks = self._networks = session.listen(Networks(session))
        calls = session.listen(adapter.ModelCalls(session))
        optimizers = self._optimizers = Optimizers(session, networks, calls)
        self._batches = session.listen(Batches(session, networks))
        cells = self._cells = session.listen(Cells(session, networks, calls, optimizers))
        self._gradients = session.listen(Gradients(session, networks, calls, cells, optimizers))
        session.listen(optimizers)
        session.listen(HiddenTensors(session, networks, cells, self._gradients))

    @classmethod
    def check_models(cls, models: list[Any], optimizers: list[Any]) -> None:
        """Raises for `models` that cannot be recorded, and `optimizers` that train none of them."""
        cells = list(map(_cell_of, models))
        if any(isinstance(cell, OPTIMIZERS) for cell in cells):
            raise SMDebugTypeError("watch takes the network first, and then any optimizer")
        if all(isinstance(cell, LOSSES) for cell in cells):
            raise SMDebugTypeError(f"watch takes the network, and finds the loss {cells[0]} itself")
        own = {id(parameter) for cell in cells for parameter in cell.get_parameters()}
        for optimizer in optimizers:
            if not isinstance(optimizer, OPTIMIZERS):
                raise SMDebugTypeError(f"expected one of MindSpore's optimizers, not {optimizer!r}")
            if own.isdisjoint(map(id, optimizer.parameters)):
                raise SMDebugValueError(
                    f"this {type(optimizer).__name__} trains no parameter of the watched network"
                )

    def watch_models(self, models: list[Any], optimizers: list[Any]) -> None:
        session, networks = self.session, self._networks
        if session.clock.is_stopped:
            return
        if not self._optimizers.updates:
            self._optimizers.updates = session.listen(Updates(session, networks))
            self._cells.states = session.listen(adapter.ModelStates(session))
            session.listen(Losses(session, networks, self._cells, self._gradients.scaling))
        for cell in map(_cell_of, models):
            (self.register_loss if isinstance(cell, LOSSES) else self.register_cell)(cell)
        for optimizer in optimizers:
            self._optimizers.register(optimizer)

    def register_cell(self, cell: Any) -> None:
        """Records a network's parameters and gradients, and its cells' inputs and outputs.

        Args:
            cell: The network, with or without MindSpore's wrappers around it. One of MindSpore's
                own losses goes to `register_loss`.
        """
        if isinstance(checked_cell(cell), nn.LossBase):
            self.register_loss(cell)
        elif self.session.require_open():
            *wrappers, network = unwrapping(cell)
            self._networks.add(network)
            for wrapper in wrappers:
                if isinstance(loss := getattr(wrapper, "_loss_fn", None), nn.Cell):
                    self.register_loss(loss)

    def register_loss(self, cell: Any) -> None:
        """Records a cell's outputs in the collection `losses`. Its calls count no steps.

        Args:
            cell: Any cell.
        """
        name = class_name(checked_cell(cell))
        if self.session.require_open() and cell not in self._networks.losses:
            self._networks.losses.add(cell)
            losses = self.get_collection(CollectionKeys.LOSSES)
            if not losses.matches(f"{name}_output_0"):
                losses.include(rf"^{name}_output_\d+$")
            self._networks.survey()

    def register_loss_scaler(self, scaler: Any) -> None:
        """Divides a loss scale out of the gradients, and records it as `scalar/loss_scale`.

        The hook finds MindSpore's own scalers by itself. This is for a manager whose scale the
        script applies, and for a scaler that the script defines.

        Args:
            scaler: A `LossScaler` or a `LossScaleManager`.
        """
        if not isinstance(scaler, amp.LossScaler | amp.LossScaleManager):
            raise SMDebugTypeError(f"expected a LossScaler or a LossScaleManager, not {scaler!r}")
        if self.session.require_open():
            self._gradients.scaling.registered = scaler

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
        if found := self.session.find(adapter.FoundLosses):
            found.named(tensor_name, tensor_value)

    def record_gradients(self, weights: Any, gradients: Any) -> None:
        """Records gradients that the hook cannot see, such as a graph's, as they are given.

        Args:
            weights: A registered network's parameter, or a sequence of them.
            gradients: One for each of `weights`.
        """
        named = self._gradients.named(paired(weights, gradients))
        if not (named or self.session.clock.is_stopped):
            raise SMDebugValueError("none of these weights belongs to a registered cell")
        if plan := self.session.plan_for_saving():
            self._gradients.record_as_given(plan, named)
