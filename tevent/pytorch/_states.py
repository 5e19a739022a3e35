"""For `tevent.watch`: what trains each parameter, and which layers are in training mode."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

from tevent.adapter import Listener, Plan, Session
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, OptimizerWatch, UpdateListener


def _is_modal(layer: nn.Module) -> bool:
    """Whether `eval()` changes what it computes."""
    if isinstance(layer, _DropoutNd):
        return layer.p > 0
    if isinstance(layer, _NormBase):
        return layer.track_running_stats
    if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
        return layer.dropout > 0 and getattr(layer, "num_layers", 2) > 1  # it lies between layers
    return isinstance(layer, nn.RReLU)


class States(Listener, UpdateListener):
    def __init__(self, session: Session, models: Models, optimizers: Optimizers) -> None:
        self._session, self._models, self._optimizers = session, models, optimizers
        self._flags: dict[tuple[str, str], list[bool]] = {}
        """As they last were, by the model's label and the mode."""
        self._held: dict[int, set[int]] = {}
        """As `Optimizers.held` was when it was last stored."""
        self._at_update: dict[int, set[int]] = {}
        optimizers.listeners.append(self)

    def replanned(self) -> None:
        self._flags, self._held = {}, {}

    attempt_began = replanned

    def model_called(self, model: Any) -> None:
        session = self._session
        if not (session.plan and session.plan.wants("parameter")):
            return
        root = next(root for root in self._models.roots if root.module is model)
        layers, parameters = root.layers, root.parameters
        flags = [m.training for m in layers.values()] + [
            p.requires_grad for p in parameters.values()
        ]
        if self._flags.get(key := (root.label, session.clock.step_mode)) != flags:
            self._flags[key] = flags
            for name, layer in layers.items():
                session.record_state(f"training/{name}", layer.training, name)
                if (is_modal := _is_modal(layer)) or layer is model:
                    session.record_state(f"modal/{name}", is_modal, name)
            for name, parameter in parameters.items():
                session.record_state(f"trainable/{name}", parameter.requires_grad, name)

    def update_ended(self, watch: OptimizerWatch) -> None:
        """An optimizer that has been built anew is found only by its update."""
        if watch.turn.number and (plan := self._session.plan) and plan.wants("parameter"):
            self._at_update = self._optimizers.held()

    def step_ending(self, plan: Plan) -> None:
        session, roots = self._session, self._models.roots
        held, self._at_update = self._at_update, {}
        if not (plan.wants("parameter") and session.clock.step_mode == "TRAIN"):
            return
        held = held or self._optimizers.held()
        # A change since the last call is the next step's, and its optimizer may be yet to come.
        if not held or held == self._held or any(root.has_changed() for root in roots):
            return
        self._held, watched = held, self._models.parameter_ids()
        numbers = {key: number for number in sorted(held, reverse=True) for key in held[number]}
        for root in roots:
            for name, parameter in root.parameters.items():
                session.record_state(f"optimizer/{name}", numbers.get(id(parameter), 0), name)
        for number, own in held.items():
            session.record_state(f"orphans/{number}", len(own - watched))
