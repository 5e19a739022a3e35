"""For `tevent.watch`: records what optimizers do to the weights, and at what learning rate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from mindspore import nn

from tevent.adapter import FoundOptimizers, OptimizerTurn, Request, Session
from tevent.mindspore._networks import Networks
from tevent.mindspore._sink import array_of


def rates_of(optimizer: Any, updates_ago: int = 0) -> list[float]:
    """As `get_lr`, but once for each group, and without a graph of the schedule's own."""
    if not isinstance(optimizer, nn.Optimizer):
        return [float(group["lr"]) for group in getattr(optimizer, "param_groups", ())]
    rates = optimizer.learning_rate if optimizer.is_group_lr else [optimizer.learning_rate]
    rates = {id(rate): rate for rate in rates}.values()
    if optimizer.dynamic_lr:
        rates = [rate.construct(optimizer.global_step - updates_ago) for rate in rates]
    return [float(array_of(rate).item()) for rate in rates]


class Updates(FoundOptimizers):
    def __init__(self, session: Session, networks: Networks) -> None:
        super().__init__(session)
        self._networks = networks
        self._before: dict[OptimizerTurn, list[tuple[Request, str, Any]]] = {}
        """The due updates, with copies of their weights from before the round's first."""

    def register(self, names: list[str], class_name: str = "") -> OptimizerTurn:
        return self.add(names, class_name, self._networks.places_of(names))

    def copy(self, turn: OptimizerTurn, names: Iterable[str]) -> None:
        if turn not in self._before and (due := self.due(names)):
            weights = self._networks.parameters
            self._before[turn] = [(r, n, array_of(weights[n]).copy()) for n, r in due.items()]

    def subtract(self, turn: OptimizerTurn) -> None:
        for request, name, before in self._before.get(turn, ()):
            with np.errstate(all="ignore"):
                change = np.asarray(array_of(self._networks.parameters[name]) - before)
            self._session.sink.record(request, change)

    def forget_copies(self) -> None:
        self._before = {}

    round_began = detach = forget_copies
