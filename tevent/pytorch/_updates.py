"""Records what optimizers do: learning rates, updates, their state and the loss scale."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tevent.adapter import Listener, Plan, Request, Session
from tevent.config import CollectionKeys
from tevent.pytorch._devices import free_bytes
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, OptimizerWatch, Scale, UpdateListener, scale_of
from tevent.pytorch._shards import local_part
from tevent.pytorch._sink import Difference, Offer, TorchSink, copies, size_in_bytes
from tevent.pytorch._tensors import is_capturing


@functools.cache
def scalar_request(name: str) -> Request:
    return Request(f"scalar/{name}", "scalar", keep=True)


class Updates(Listener, UpdateListener):
    def __init__(
        self, session: Session, sink: TorchSink, models: Models, optimizers: Optimizers
    ) -> None:
        self._session, self._sink = session, sink
        self._models, self._optimizers = models, optimizers
        self._before: dict[OptimizerWatch, list[Difference]] = {}
        """Each optimizer's parameters, with copies from before its first update of the round."""
        self._spare: weakref.WeakKeyDictionary[OptimizerWatch, list[torch.Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        """The last copies on the host, where fresh memory would cost several times the copying."""
        self._fitted: weakref.WeakKeyDictionary[OptimizerWatch, int] = weakref.WeakKeyDictionary()
        """How many parameters' copies a GPU has been found to have room for."""
        optimizers.listeners.append(self)
        models.on_forget.append(self._forget_parameters)

    def round_began(self) -> None:
        self._before = {}

    def replanned(self) -> None:
        self._spare.clear()

    def step_began(self, plan: Plan) -> None:
        for watch in self._optimizers.watches:
            if watch.is_updating and watch.has_closure:  # whose call has begun this step
                self._copy_parameters(watch)

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        self.step_began(plan)

    def detach(self) -> None:
        self._before = {}
        self._spare.clear()

    def _forget_parameters(self) -> None:
        """The other models may be in the midst of an update."""
        living, before = self._models.parameter_ids(), self._before
        for watch, differences in before.copy().items():
            before[watch] = [each for each in differences if id(each[1]) in living]
        self._spare.clear()

    def _wants(self, collection: str) -> bool:
        return collection in self._session.planner.selection.opted_in

    def record_rates(self, watch: OptimizerWatch) -> None:
        for index, group in enumerate(watch.groups if watch.turn.number else ()):
            if (rate := group.get("lr")) is not None:
                self._record_number(watch.learning_rate_name(index), rate)

    def update_began(self, watch: OptimizerWatch, scale: Scale) -> None:
        self.record_rates(watch)
        if not ((watch.is_in_wrapper or watch.turn.updates) and watch in self._before):
            self._copy_parameters(watch)

    def wrapper_began(self, watch: OptimizerWatch) -> None:
        if not (watch.turn.updates and watch in self._before):
            self._copy_parameters(watch)

    def _copy_parameters(self, watch: OptimizerWatch) -> None:
        """Not as the step begins, since a script may yet change them without a trace."""
        plan = self._optimizers.plan
        if plan and self._wants(CollectionKeys.UPDATES) and plan.wants("update"):
            update_of = self._models.due(plan).update_of
            parameters = {
                request.name: (request, parameter)
                for parameter in watch.parameters()
                if (parameter.requires_grad or parameter.grad is not None)
                and not is_lazy(parameter)
                and (request := update_of(id(parameter)))
            }
            sink, spare = self._sink, self._spare.pop(watch, [])
            offers = sink.localised(parameters.values())
            if not self._has_room(watch, offers):
                self._before[watch] = []
                return
            if is_on_host := sink.copy_into(spare, [tensor for _, tensor in offers]):
                before = [(request, copy) for (request, _), copy in zip(offers, spare, strict=True)]
            elif on_device := sink.copy_on_device(offers):
                before = on_device
            else:
                spare.clear()
                before = sink.computed(offers, copies)
                is_on_host = all(copy.is_cpu for _, copy in before)
            self._before[watch] = [(r, parameters[r.name][1], copy) for r, copy in before]
            if is_on_host and (self._session.budget or self._session.next_step_is_due_too):
                self._spare[watch] = [copy for _, copy in before]

    def _has_room(self, watch: OptimizerWatch, offers: list[Offer]) -> bool:
        """Whether a GPU would have room for the optimizer's own needs beside the copies. If it has,
        it is not asked again, since asking takes longer than copying."""
        if not (offers and offers[0][1].is_cuda) or self._fitted.get(watch) == len(offers):
            return True
        device, size = offers[0][1].device, sum(size_in_bytes(tensor) for _, tensor in offers)
        # The copies, twice as much for temporaries, and Adam's state if that is yet to be made.
        needed = size * (3 if getattr(watch.optimizer(), "state", None) else 5)
        if is_capturing() or needed <= free_bytes(device):
            self._fitted[watch] = 0 if is_capturing() else len(offers)
            return True
        self._session.report_gap(
            "no room",
            f"the updates of parameters on {device} are not recorded while it has under "
            f"{needed / 2**30:.2g} GiB of memory free, since the optimizer may need the room that "
            "their copies would take",
        )
        return False

    def update_ended(self, watch: OptimizerWatch) -> None:
        if not (plan := self._optimizers.plan):
            return
        sink = self._sink
        if before := self._before.get(watch):
            sink.record_differences(before)
        if self._wants(CollectionKeys.OPTIMIZER_STATE):
            state = getattr(watch.optimizer(), "state", {})
            sink.record_all(
                (request, value)
                for name, parameter in self._named_parameters(plan, watch).items()
                for key, value in state.get(parameter, {}).items()
                if isinstance(value, torch.Tensor)
                and (request := plan.request(f"optimizer_state/{name}/{key}", "optimizer_state"))
            )
            if (
                scale_of(watch.scaler) is not None and not state
            ):  # the first updates are often skipped
                plan.excuse(CollectionKeys.OPTIMIZER_STATE)

    def scaler_stepped(self, watch: OptimizerWatch) -> None:
        if (scale := scale_of(watch.scaler)) is None or not self._sink.recorder:
            self._record_number("loss_scale", 1.0)
            self._record_number("step_skipped", 0.0)
        elif not is_capturing():
            flags = (flag for each in self._optimizers.watches for flag in each.found_inf)
            found = sum(
                (local_part(flag).to(scale.device) for flag in flags), torch.zeros_like(scale)
            )
            self._record_number("loss_scale", scale)
            self._record_number("step_skipped", (found != 0).float())

    def _record_number(self, name: str, value: Any) -> None:
        if type(value) is float and not self._sink.attempt.shards_only:
            self._sink.record_number(scalar_request(name), value, None)
        elif self._sink.recorder:
            number = value.reshape(1) if isinstance(value, torch.Tensor) else value
            self._sink.record(scalar_request(name), number)

    def _named_parameters(self, plan: Plan, watch: OptimizerWatch) -> dict[str, torch.Tensor]:
        """The optimizer's parameters that belong to a registered model."""
        names = self._models.due(plan).names
        return {names[id(p)]: p for p in watch.parameters() if id(p) in names and not is_lazy(p)}
