"""Reports backward passes to the clock, and the updates that a script makes by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tevent.adapter import Listener, OptimizerTurn, Plan, Session
from tevent.pytorch._backward_watch import BackwardWatch
from tevent.pytorch._calls import UNSEEN_CALLS, Calls
from tevent.pytorch._gradients import Gradients
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, OptimizerWatch, Scale, UpdateListener
from tevent.pytorch._taps import in_backward_pass
from tevent.pytorch._tensors import is_plain

# Taking a parameter's hook off and on again costs about as much as this many calls of it.
_PATIENCE = 4


def fingerprint(parameter: torch.Tensor) -> tuple[int, str]:
    """Changes with an update. Fused optimizers, and updates through `.data`, keep the version."""
    first = torch.arange(min(8, parameter.numel()), device="cpu")  # flatten() may copy it all
    sample = parameter.detach().take(first).tolist() if is_plain(parameter) else None
    return parameter._version, repr(sample)


class Passes(Listener, UpdateListener):
    """All parameters have hooks at first. Later only those have whose gradients are due, and the
    first and the last of a pass, as long as the clock needs to hear of passes."""

    def __init__(
        self,
        session: Session,
        models: Models,
        calls: Calls,
        optimizers: Optimizers,
        gradients: Gradients,
    ) -> None:
        self._session, self._clock = session, session.clock
        self._models, self._optimizers, self._gradients = models, optimizers, gradients
        self._calls = calls
        self._backward = BackwardWatch(session.guarded(self._backward_ended))
        self._watched_for: object = None
        """`Models.version` when all parameters got their hooks."""
        self._idle_passes = 0
        """The backward passes since the last one whose gradients were due."""
        self._has_seen_pass = self._was_due = self._has_updated_within_pass = False
        self._witness: tuple[torch.Tensor, object] | None = None
        """While no optimizer is known: a parameter of the last pass, with its fingerprint then."""
        self._by_hand = OptimizerTurn()
        self.after_due_pass: Callable[[list[torch.Tensor]], object] = bool
        optimizers.listeners.append(self)
        models.on_forget.append(self.detach)

    def _watch_all(self) -> None:
        if self._watched_for is not self._models.version:
            self._backward.unwatch_all()
        self._watched_for, self._idle_passes = self._models.version, 0
        for root in self._models.roots:
            self._backward.watch(root.parameters.values())

    def watch(self) -> None:
        if self._watched_for is not self._models.version or not self._has_seen_pass:
            self._watch_all()
        elif plan := self._session.plan:
            self._backward.watch(self._models.due(plan).differentiated)

    def step_began(self, plan: Plan) -> None:
        self._backward.forget_unfinished()
        self.watch()

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        self.watch()

    def routine_began(self) -> None:
        self.detach()

    def model_called(self, model: Any) -> None:
        if self._watched_for is not self._models.version:
            self._watch_all()

    def model_returned(self) -> None:
        self.watch()  # the call may have made lazy parameters, or unfrozen others

    def detach(self) -> None:
        self._backward.unwatch_all()
        self._watched_for = self._witness = None

    @property
    def _clock_needs_passes(self) -> bool:
        return self._was_due or not self._optimizers.watches or self._calls.are_several

    def _backward_ended(self, parameters: list[torch.Tensor]) -> None:
        clock = self._clock
        if clock.is_stopped or (clock.is_between_steps and clock.is_between_steps()):
            return
        if not self._has_updated_within_pass:
            self._count_pass()
        self._has_updated_within_pass = False
        self._calls.validation.trained(parameters)
        if not self._optimizers.watches:
            self._witness = parameters[0], fingerprint(parameters[0])
        if self._gradients.backward_ended(parameters):
            self._idle_passes, self._was_due = 0, True
            self.after_due_pass(parameters)
            return
        self._idle_passes += 1
        if self._idle_passes >= _PATIENCE and (clock.calls_seen or clock.explicit):
            self._backward.unwatch(parameters[1:-1] if self._clock_needs_passes else parameters)

    def _count_pass(self) -> None:
        clock, self._has_seen_pass = self._clock, True
        if clock.awaits_call and not clock.explicit and self._models.roots:
            self._session.warn_once(
                "unseen calls",
                f"a backward pass came without a call of {self._models.roots[0].label!r}, so it "
                "begins a step: tensors may be missing, and what is saved before it "
                f"may be filed a step early, unless begin_step() is used. {UNSEEN_CALLS}",
            )
        clock.backward_ended()
        if clock.calls_missed:
            self._calls.tap_parts()
            self._watch_all()

    def update_began(self, watch: OptimizerWatch, scale: Scale) -> None:
        self._witness = None
        if in_backward_pass():
            if not self._has_updated_within_pass:
                self._has_updated_within_pass = True
                self._count_pass()
        elif not self._clock.passes:
            self._calls.validation.trained(watch.parameters())
            if self._clock_needs_passes:
                self._watch_all()  # those that had hooks may have been frozen

    def round_began(self) -> None:
        self._has_updated_within_pass &= in_backward_pass()

    def counting(self) -> None:
        if self._witness:
            parameter, before = self._witness
            if parameter.grad is None or fingerprint(parameter) != before:
                self._witness = None
                self._clock.update_ended(self._by_hand)
