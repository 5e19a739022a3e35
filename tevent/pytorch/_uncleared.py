"""For `tevent.watch`: whether an optimizer's gradients are cleared between its updates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from tevent.adapter import Listener, Session
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, OptimizerWatch, Scale, UpdateListener
from tevent.pytorch._tensors import is_ordinary


@dataclass
class _Witness:
    """One parameter of an optimizer, and what its gradient has been since the last update."""

    parameter: torch.Tensor
    """Not a weak reference, with which `swap_tensors` would refuse it."""
    is_uncleared: Any
    """None if a pass went unseen. On a GPU it may be a tensor, which nothing waits for."""
    found: torch.Tensor | None = None
    """The gradient that the latest backward pass began with."""
    was_reached: bool = False


class Uncleared(Listener, UpdateListener):
    """Reads the values before each pass, since zeroing through `.data` leaves no other trace."""

    def __init__(self, session: Session, models: Models, optimizers: Optimizers) -> None:
        self._session, self._models, self._optimizers = session, models, optimizers
        self._witnesses: dict[OptimizerWatch, _Witness] = {}
        self._has_looked = False
        optimizers.listeners.append(self)
        models.on_forget.append(self.detach)

    def backward_begins(self) -> None:
        self._has_looked = self._optimizers.plan is not None
        for watch, witness in self._witnesses.items():
            if not self._has_looked:
                witness.is_uncleared = watch.is_updating or None  # a closure's update follows
            elif witness.is_uncleared is not False:
                _look(witness)

    def backward_ended(self, parameters: list[torch.Tensor]) -> None:
        """For a pass whose gradients are due."""
        has_looked, self._has_looked = self._has_looked, False
        for watch in self._optimizers.watches:
            if witness := self._witnesses.get(watch):
                witness.was_reached |= id(witness.parameter) in map(id, parameters)
                if not (has_looked or witness.is_uncleared is False):
                    witness.is_uncleared = None
            elif watch.turn.number:
                own = set(map(id, watch.parameters()))
                # The last ones lie nearest to the inputs, so they serve every head.
                if last := [p for p in parameters if id(p) in own and is_ordinary(p.grad)][-4:]:
                    parameter = min(last, key=torch.Tensor.numel)
                    so_far = None if watch.turn.has_ever_updated else False
                    self._witnesses[watch] = _Witness(parameter, so_far, was_reached=True)

    def update_began(self, watch: OptimizerWatch, scale: Scale) -> None:
        if not self._optimizers.plan and (witness := self._witnesses.get(watch)):
            witness.is_uncleared = True
        elif scale is None and watch.turn.number and not watch.has_closure:
            self._judge(watch)  # the update itself may replace or clear the gradient

    def update_ended(self, watch: OptimizerWatch) -> None:
        self._judge(watch)
        if witness := self._witnesses.get(watch):
            witness.is_uncleared = True

    def _judge(self, watch: OptimizerWatch) -> None:
        if not ((witness := self._witnesses.get(watch)) and (plan := self._optimizers.plan)):
            return
        parameter, flag = witness.parameter, witness.is_uncleared
        name = self._models.due(plan).names.get(id(parameter))
        is_same = witness.found is not None and witness.found is parameter.grad
        if name is None or not parameter.requires_grad:
            self._witnesses.pop(watch, None)
        elif witness.was_reached and flag is not None and (flag is False or is_same):
            self._session.record_state(f"uncleared/{name}", flag, name)
        witness.found, witness.was_reached = None, False

    def routine_ended(self) -> None:
        for witness in self._witnesses.values():
            witness.is_uncleared = self._session.clock.has_updated or None

    def replanned(self) -> None:
        watches, known = self._optimizers.watches, self._models.parameter_ids()
        self._witnesses = {
            watch: witness
            for watch, witness in self._witnesses.items()
            if watch in watches and id(witness.parameter) in known
        }

    def detach(self) -> None:
        self._witnesses = {}


def _look(witness: _Witness) -> None:
    gradient = witness.parameter.grad
    if gradient is None:
        witness.is_uncleared = False
    elif not is_ordinary(gradient):
        witness.is_uncleared = None
    else:
        witness.found, holds_any = gradient, gradient.detach().any()
        if gradient.is_cpu:
            witness.is_uncleared = bool(holds_any) and witness.is_uncleared
        elif witness.is_uncleared is not None:
            witness.is_uncleared = holds_any.double() * witness.is_uncleared
