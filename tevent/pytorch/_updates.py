"""Records what optimizers do: learning rates, updates, their state and the loss scale."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tevent.adapter import Listener, Plan, Request, Session
from tevent.config import CollectionKeys
from tevent.pytorch._gradients import Gradients
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, OptimizerWatch
from tevent.pytorch._shards import local_part
from tevent.pytorch._sink import Offer, TorchSink, copies, in_batches
from tevent.pytorch._tensors import is_capturing


@functools.cache
def _scalar_request(name: str) -> Request:
    return Request(f"scalar/{name}", "scalar", keep=True)


class Updates(Listener):
    def __init__(
        self,
        session: Session,
        sink: TorchSink,
        models: Models,
        optimizers: Optimizers,
        gradients: Gradients,
    ) -> None:
        self._session, self._sink, self._models = session, sink, models
        self._optimizers, self._gradients = optimizers, gradients
        self._before: dict[int, list[Offer]] = {}
        """Copies of each optimizer's parameters before its update, by its number."""

    def add(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        events = self._update_began, self._update_ended, self._scaler_stepped
        self._optimizers.add(optimizer, scaler, self._session.clock, events)

    def round_began(self) -> None:
        self._before.clear()
        for watch in self._optimizers:
            watch.found_inf = []

    def detach(self) -> None:
        self._before.clear()
        while self._optimizers:
            self._optimizers.pop().remove()

    def _wants(self, collection: str) -> bool:
        return collection in self._session.planner.selection.opted_in

    def _update_began(self, watch: OptimizerWatch) -> None:
        self._gradients.record_held()
        for index, group in enumerate(watch.optimizer.param_groups):
            if (rate := group.get("lr")) is not None:
                self._record_number(watch.learning_rate_name(index), rate)
        if (plan := self._session.plan) and self._wants(CollectionKeys.UPDATES):
            offers = self._sink.localised(
                (request, parameter)
                for name, parameter in self._named_parameters(plan, watch).items()
                if (parameter.requires_grad or parameter.grad is not None)
                and (request := plan.request(f"update/{name}", "update"))
            )
            self._before[watch.turn.number] = self._sink.computed(offers, copies)

    def _update_ended(self, watch: OptimizerWatch) -> None:
        if not (plan := self._session.plan):
            return
        sink = self._sink
        self._gradients.record_held()  # a closure's backward passes ran inside the update
        self._gradients.warn_if_missing(plan, watch)
        if before := self._before.get(watch.turn.number):
            parameters = self._named_parameters(plan, watch)
            after = {r: local_part(parameters[r.name.removeprefix("update/")]) for r, _ in before}
            for batch in in_batches(o for o in before if sink.has_memory(o[0], after[o[0]])):
                now = [after[request] for request, _ in batch]
                sink.record_all(sink.computed(batch, functools.partial(torch._foreach_sub, now)))
        if self._wants(CollectionKeys.OPTIMIZER_STATE):
            state = watch.optimizer.state
            sink.record_all(
                (request, value)
                for name, parameter in self._named_parameters(plan, watch).items()
                for key, value in state.get(parameter, {}).items()
                if isinstance(value, torch.Tensor)
                and (request := plan.request(f"optimizer_state/{name}/{key}", "optimizer_state"))
            )
            if watch.scale is not None and not state:  # the first updates are often skipped
                plan.excuse(CollectionKeys.OPTIMIZER_STATE)

    def _scaler_stepped(self, watch: OptimizerWatch) -> None:
        if (scale := watch.scale) is None or not self._sink.recorder:
            self._record_number("loss_scale", 1.0)
            self._record_number("step_skipped", 0.0)
        elif not is_capturing():
            flags = (flag for each in self._optimizers for flag in each.found_inf)
            found = sum(
                (local_part(flag).to(scale.device) for flag in flags), torch.zeros_like(scale)
            )
            self._record_number("loss_scale", scale)
            self._record_number("step_skipped", (found != 0).float())

    def _record_number(self, name: str, value: Any) -> None:
        if self._sink.recorder:
            number = value.reshape(1) if isinstance(value, torch.Tensor) else value
            self._sink.record(_scalar_request(name), number)

    def _named_parameters(self, plan: Plan, watch: OptimizerWatch) -> dict[str, torch.Tensor]:
        """The optimizer's parameters that belong to a registered model."""
        names = self._models.due(plan).names
        return {names[id(p)]: p for p in watch.parameters() if id(p) in names and not is_lazy(p)}
