"""Records parameters and buffers as a step begins."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from tevent.adapter import FINAL, Listener, NonfiniteCapture, Plan, Request, Session
from tevent.config import CollectionKeys
from tevent.pytorch._memory import require_memory
from tevent.pytorch._models import DueParameters, Models
from tevent.pytorch._names import Root, in_functional_call
from tevent.pytorch._shards import local_part
from tevent.pytorch._sink import Offer, TorchSink
from tevent.pytorch._tensors import is_capturing


def _holds_nan(parameter: torch.Tensor) -> bool:
    """Waits for the device. A parameter that cannot be read is passed over in silence."""
    try:
        require_memory(part := local_part(parameter))
        return bool(part.isnan().any())
    except Exception:
        return False


class Parameters(Listener):
    def __init__(self, session: Session, sink: TorchSink, models: Models) -> None:
        self._session, self._sink, self._models = session, sink, models
        self._lazy: list[Offer] = []
        """The due parameters that a forward pass has yet to make."""
        self._evaluated: set[int] = set()
        """The ids of the models whose last call in this step was an evaluation."""
        self._lacks_buffers = self._has_just_begun = False
        models.before_forget = lambda root: self._look_for_nan([root])
        models.on_forget.append(self.detach)

    def step_began(self, plan: Plan) -> None:
        self._lazy = []
        self._evaluated.clear()
        self._has_just_begun = not self._session.clock.explicit
        self._record(plan, self._models.due(plan), self._models.roots)

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        due = self._models.due(plan)
        self._record_unless_lazy(
            (request, parameter)
            for request, parameter in zip(due.requests, due.parameters, strict=True)
            if ("parameter" if parameter.requires_grad else "frozen") in earlier.thinned
        )

    def record_model(self, plan: Plan, root: Root) -> None:
        self._record(plan, DueParameters(plan, [root]), [root])

    def _record(self, plan: Plan, due: DueParameters, roots: list[Root]) -> None:
        requests, parameters = due.requests, due.parameters
        if "frozen" in plan.thinned and plan.selection.is_thinned:
            are_trained = [parameter.requires_grad for parameter in parameters]
            requests = list(itertools.compress(requests, are_trained))
            parameters = list(itertools.compress(parameters, are_trained))
        if not self._sink.record_directly(requests, parameters):
            self._record_unless_lazy(zip(requests, parameters, strict=True))
        if CollectionKeys.BUFFERS in plan.selection.opted_in and plan.wants("buffer"):
            self._record_buffers(plan, roots)

    def _record_buffers(self, plan: Plan, roots: list[Root]) -> None:
        self._lacks_buffers = in_functional_call()  # those in place now are not the model's own
        if not self._lacks_buffers:
            self._sink.record_all(
                (request, buffer)
                for root in roots
                for name, buffer in root.buffers().items()
                if (request := plan.request(f"buffer/{name}", "buffer"))
            )

    def _record_unless_lazy(self, offers: Iterable[Offer]) -> None:
        ready: list[Offer] = []
        for offer in offers:
            (self._lazy if is_lazy(offer[1]) else ready).append(offer)
        self._sink.record_all(ready)

    def model_called(self, model: Any) -> None:
        """The parameters are taken again if the model has changed since the step began, or if a
        validation began it, perhaps with averaged weights swapped in."""
        if not (plan := self._session.plan):
            return
        clock, is_first, self._has_just_begun = self._session.clock, self._has_just_begun, False
        if self._lacks_buffers:
            self._record_buffers(plan, self._models.roots)
        if is_first and torch.is_grad_enabled():
            return
        root = next(root for root in self._models.roots if root.module is model)
        is_stale = not is_first and self._models.resurvey([root])
        if not torch.is_grad_enabled():
            if not (model.training or clock.explicit or clock.awaits_pass):
                self._evaluated.add(id(model))
        elif id(model) in self._evaluated:
            self._evaluated.remove(id(model))
            is_stale = True
        if is_stale and not clock.has_updated:
            self.record_model(plan, root)

    def model_returned(self) -> None:
        if lazy := self._lazy:
            self._lazy = []
            self._record_unless_lazy(lazy)

    def finishing(self) -> None:
        self._look_for_nan(self._models.roots)

    def _look_for_nan(self, roots: list[Root]) -> None:
        """Where no loss or capture would show a NaN since the last saved step, a parameter must."""
        session = self._session
        if session.plan or session.has_seen_loss or session.find(NonfiniteCapture):
            return
        is_recording = self._sink.recorder and session.clock.in_step and not is_capturing()
        for root in roots if is_recording else ():
            for name, parameter in root.parameters.items():
                if parameter.requires_grad and _holds_nan(parameter):
                    layer, kind = session.planner.layers[name]
                    request = Request(FINAL + name, "parameter", layer=layer, layer_type=kind)
                    self._sink.record(request, parameter)
                    return

    def detach(self) -> None:
        self._lazy = []
