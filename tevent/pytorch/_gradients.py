"""Reports backward passes to the clock, and records the parameters' gradients after them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from tevent.adapter import Listener, Plan, Session
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._backward_watch import BackwardWatch
from tevent.pytorch._models import UNSEEN_CALLS, DueParameters, Models
from tevent.pytorch._optimizers import UNKNOWN_SCALE, Optimizers, OptimizerWatch
from tevent.pytorch._sink import (
    TEMPORARY_BYTES,
    Compute,
    Offer,
    TorchSink,
    copies,
    in_batches,
    size_in_bytes,
    unscaled,
)

# Taking a parameter's hook off and on again costs about as much as this many calls of it.
_PATIENCE = 4


class Gradients(Listener):
    def __init__(
        self, session: Session, sink: TorchSink, models: Models, optimizers: Optimizers
    ) -> None:
        self._session, self._clock, self._sink = session, session.clock, sink
        self._models, self._optimizers = models, optimizers
        self._backward = BackwardWatch(self._backward_ended)
        self._watched_for = False, 0
        """`Clock.calls_seen` and `Models.resurveys` when the parameters' hooks were placed."""
        self._idle_passes = 0
        """The backward passes since the last one whose gradients were due."""
        self._passed_over: dict[int, torch.Tensor] = {}
        """The parameters of passes that only accumulate, which the last pass may not reach."""
        self._held: dict[str, Offer] = {}
        """Copies of gradients that a later pass will probably replace."""

    # Which parameters have hooks

    def watch(self) -> None:
        """Hooks the parameters whose gradients are due, or all while passes may count the steps."""
        if self._watched_for != (now := (self._clock.calls_seen, self._models.resurveys)):
            self._watched_for = now
            self._backward.unwatch_all()
        if not (self._clock.calls_seen or self._clock.explicit):
            for root in self._models.roots:
                self._backward.watch(root.parameters.values())
        elif plan := self._session.plan:
            self._backward.watch(self._models.due(plan).differentiated)

    def step_began(self, plan: Plan) -> None:
        self._backward.forget_unfinished()
        self.watch()

    def model_called(self, model: Any) -> None:
        self._follow_the_clock()

    def _follow_the_clock(self) -> None:
        if self._clock.calls_seen != self._watched_for[0]:
            self.watch()

    def model_returned(self) -> None:
        self.watch()  # the call may have made lazy parameters, or unfrozen others

    def detach(self) -> None:
        self._backward.unwatch_all()
        self._passed_over, self._held = {}, {}

    # Backward passes

    def _count_pass(self) -> None:
        clock = self._clock
        if clock.awaits_call and not clock.explicit:
            self._session.warn_once(
                "unseen calls",
                f"a backward pass came without a call of {self._models.roots[0].label!r}, so it "
                "begins a step: tensors may be missing, and what is saved before it "
                f"may be filed a step early, unless begin_step() is used. {UNSEEN_CALLS}",
            )
        clock.backward_ended()
        self._follow_the_clock()

    def _backward_ended(self, parameters: list[torch.Tensor]) -> None:
        clock = self._clock
        if clock.is_between_steps and clock.is_between_steps():
            return
        self._count_pass()
        plan = self._session.plan
        if not (plan and (due := self._models.due(plan)).gradients):
            self._idle_passes += 1
            if self._idle_passes >= _PATIENCE and (clock.calls_seen or clock.explicit):
                # The first and the last parameter keep their hooks, to go on counting passes.
                self._backward.unwatch(parameters[1:-1])
            return
        self._idle_passes = 0
        if self._more_passes_follow():
            self._passed_over.update((id(parameter), parameter) for parameter in parameters)
            return
        if self._passed_over or self._models.replicated:
            parameters += self._written_elsewhere(parameters)
        # In a GAN, the generator's loss also reaches the discriminator, which has been updated.
        applied = self._optimizers.updated_parameters()
        parameters = [p for p in parameters if id(p) in due.gradients and id(p) not in applied]
        if len(scales := self._optimizers.scales()) == 1:
            self._record(due, parameters, scales[0])
            return
        for watch in self._optimizers:
            own = set(map(id, watch.parameters()))
            self._record(due, [p for p in parameters if id(p) in own], watch.scale)
            parameters = [p for p in parameters if id(p) not in own]
        for parameter in parameters:
            self._sink.skip(due.gradients[id(parameter)][0].name, SMDebugTypeError(UNKNOWN_SCALE))

    def _written_elsewhere(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """The parameters that this pass has not reached, but an earlier one or another rank has."""
        others, self._passed_over = self._passed_over, {}
        for model in self._models.replicated:
            if model.find_unused_parameters or model.static_graph:
                own = {id(parameter): parameter for parameter in model.parameters()}
                if not own.keys().isdisjoint(map(id, parameters)):
                    others |= own
        for parameter in parameters if others else ():
            others.pop(id(parameter), None)
        return [p for p in others.values() if p.requires_grad and p.grad is not None]

    def _more_passes_follow(self) -> bool:
        if self._clock.is_accumulating:
            return self._clock.is_accumulating()
        in_no_sync = any(not model.require_backward_grad_sync for model in self._models.replicated)
        return in_no_sync and self._clock.expects_more_passes

    def round_began(self) -> None:
        self._passed_over.clear()

    # Recording

    def _record(
        self, due: DueParameters, parameters: list[torch.Tensor], scale: torch.Tensor | None
    ) -> None:
        sink = self._sink
        offers = sink.localised(self._offers(due, parameters))
        for request, _ in offers if self._held else ():
            self._held.pop(request.name, None)
        compute = copies if scale is None else functools.partial(unscaled, scale)
        if self._clock.expects_more_passes:
            offers = self._hold(offers, compute)
        if scale is None:
            sink.record_all(offers)
        else:
            for batch in in_batches(offers):
                sink.record_all(sink.computed(batch, compute))

    def _offers(self, due: DueParameters, parameters: list[torch.Tensor]) -> Iterator[Offer]:
        for parameter in parameters:
            for request in due.gradients[id(parameter)]:
                if (gradient := parameter.grad) is not None:
                    yield request, gradient
                else:
                    cause = "another hook cleared it before the backward pass ended"
                    self._sink.skip(request.name, SMDebugTypeError(cause))

    def _hold(self, offers: list[Offer], compute: Compute) -> list[Offer]:
        """Copies the gradients whose values are kept, and returns the others to be recorded now.

        If this pass turns out to be the last, only a copy survives clipping. Statistics alone
        cost no more than that copy.
        """
        room = TEMPORARY_BYTES - sum(size_in_bytes(tensor) for _, tensor in self._held.values())
        held, rest = [], []
        for request, tensor in offers:
            if request.keep and size_in_bytes(tensor) <= room:
                room -= size_in_bytes(tensor)
                held.append((request, tensor))
            else:
                rest.append((request, tensor))
        if held:
            self._held.update((o[0].name, o) for o in self._sink.computed(held, compute))
        return rest

    def record_held(self) -> None:
        if held := self._held:
            self._held = {}
            self._sink.record_all(held.values())

    def step_ending(self, plan: Plan) -> None:
        self.record_held()

    def flushing(self) -> None:
        self.record_held()

    def warn_if_missing(self, plan: Plan, watch: OptimizerWatch) -> None:
        """After an update: says so if it applied gradients that were due and not recorded."""
        if self._passed_over:
            cause = "its last backward pass was announced as one that only accumulates"
        elif self._clock.passes:
            return
        else:
            cause = "no backward() was seen to write them; save_tensor() records what is assigned"
        due = self._models.due(plan).gradients
        if any(id(p) in due and p.grad is not None for p in watch.parameters()):
            message = f"step {self._clock.step} lacks gradients: {cause}"
            self._session.warn_once("no gradients", message)
