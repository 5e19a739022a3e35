"""Records the gradients that the Trainer applies, as before clipping, and counts its updates."""

from __future__ import annotations

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter, Trainer

from tevent.adapter import GradientChange, Listener, OptimizerTurn, Plan, Request, Session
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._replicas import gradient_of, is_summed_across_machines, sample_of
from tevent.mxnet._training import PATCHES


class Gradients(Listener):
    """A gradient is recorded after each backward pass, before the script can clip it in place.

    If the script has then done something else to it, such as averaging, it is recorded again."""

    def __init__(self, session: Session, blocks: Blocks) -> None:
        self.session, self._blocks, self._models = session, blocks, blocks.models
        self._turns: dict[str, OptimizerTurn] = defaultdict(OptimizerTurn)
        self._passes: dict[int, int] = defaultdict(int)
        """`_pass_count` at each Trainer's last update, by its id."""
        self._written: WeakKeyDictionary[Parameter, set[int]] = WeakKeyDictionary()
        """The replicas that make up each due gradient."""
        self._samples: WeakKeyDictionary[Parameter, Any] = WeakKeyDictionary()
        self._awaiting_sum: WeakSet[Parameter] = WeakSet()
        """Those whose gradients are summed across machines, and have not been clipped yet."""
        self._pass_count = 0
        self._began_under_autograd = False

    def replanned(self) -> None:
        for patch in PATCHES if self._models.roots else ():
            patch.add(self)

    def detach(self) -> None:
        for patch in PATCHES:
            patch.discard(self)

    def _request(self, parameter: Parameter) -> Request | None:
        plan, name = self.session.plan, self._models.parameters.get(parameter)
        return plan.request(f"gradient/{name}", "gradient") if plan and name else None

    def _due(self) -> list[Parameter]:
        parameters = list(self._models.parameters) if self.session.plan else []
        return [p for p in reversed(parameters) if self._request(p) and p._grad is not None]

    def _record(self, parameter: Parameter, replicas: set[int]) -> None:
        if request := self._request(parameter):
            self.session.sink.record(request, gradient_of(parameter, sorted(replicas)))

    def backward_begins(self, watched: list[Any]) -> None:
        clock = self.session.clock
        if self._blocks.awaits_backward or clock.passes:
            self._blocks.awaits_backward = False
            self._pass_count += 1
            clock.backward_ended()  # early, since it may begin the step that takes the gradients
            if not clock.sees_updates and any(p._trainer for p in self._models.parameters):
                clock.optimizer_found()
        watched.extend(array for parameter in self._due() for array in parameter._data)

    def backward_ended(self, written: set[int]) -> None:
        for parameter in self._due() if written else ():
            arrays, trainer = parameter._data, parameter._trainer
            if indices := {index for index, array in enumerate(arrays) if id(array) in written}:
                replicas = self._written.setdefault(parameter, set())
                replicas.update(indices)
                if len(arrays) > 1 and trainer:  # each context's call may have been a step
                    called = self._blocks.contexts
                    replicas.update(i for i, array in enumerate(arrays) if array.ctx in called)
                if is_summed_across_machines(trainer):
                    self._awaiting_sum.add(parameter)
                else:
                    self._record(parameter, replicas)
                self._samples[parameter] = sample_of(parameter, sorted(replicas))

    # Between the pass and the update

    def clipping(self) -> None:
        self._review(list(self._samples))
        self._give_up(list(self._awaiting_sum))

    def reducing(self, trainer: Trainer) -> None:
        self._review([parameter for parameter in self._samples if parameter._trainer is trainer])

    def _review(self, parameters: list[Parameter]) -> None:
        """Follows what the script has done to these gradients, unless that may be clipping."""
        if not parameters:
            return
        before = [self._samples.pop(parameter) for parameter in parameters]
        after = [sample_of(parameter, sorted(self._written[parameter])) for parameter in parameters]
        if all(old.tobytes() == new.tobytes() for old, new in zip(before, after, strict=True)):
            return
        is_coarse = any(np.dtype(parameter._grad[0].dtype).itemsize < 4 for parameter in parameters)
        change = GradientChange(before, after, is_coarse)
        passes = self._pass_count - self._passes[id(parameters[0]._trainer)]
        counts = passes, passes // len(parameters[0]._data) or 1
        if change.is_shrunk and not (change.is_uniform and any(map(change.divisor, counts))):
            self._give_up([each for each in parameters if each in self._awaiting_sum])
            return
        for parameter in parameters:
            if parameter not in self._awaiting_sum:
                self._record(parameter, self._written[parameter])

    def reduced(self, trainer: Trainer) -> None:
        parameters = [each for each in self._due() if each in self._awaiting_sum]
        parameters = [each for each in parameters if each._trainer is trainer]
        if trainer._update_on_kvstore:
            self._give_up(parameters)
            return
        for parameter in parameters:
            self._awaiting_sum.discard(parameter)
            self._record(parameter, {0})

    def _give_up(self, parameters: list[Parameter]) -> None:
        if parameters:
            self._awaiting_sum.difference_update(parameters)
            self.session.report_gap(
                "summed elsewhere",
                "gradients are not recorded, since their sum across machines, as it would be "
                "without clipping, cannot be seen here. It can with update_on_kvstore=False, and "
                "with any clipping between the Trainer's allreduce_grads() and update()",
            )

    # The update

    def updating(self, trainer: Trainer) -> None:
        self.reducing(trainer)
        if self._awaiting_sum:
            self.reduced(trainer)
        if (scaler := getattr(trainer, "_amp_loss_scaler", None)) and self._first_name(trainer):
            self.session.save_scalar("loss_scale", scaler.loss_scale)

    def _first_name(self, trainer: Trainer) -> str | None:
        """Stands for the Trainer, and for one that replaces it. None if it trains other models."""
        names = map(self._models.parameters.get, trainer._params) if self._models.roots else ()
        return next(filter(None, names), None)

    def updated(self, trainer: Trainer) -> None:
        """AMP's overflow check, which may skip the update, has run too."""
        if name := self._first_name(trainer):
            self._passes[id(trainer)] = self._pass_count
            self._blocks.contexts.clear()
            self.session.clock.update_ended(self._turns[name])
            if scaler := getattr(trainer, "_amp_loss_scaler", None):
                has_skipped = scaler._next_loss_scale < scaler._loss_scale
                self.session.save_scalar("step_skipped", float(has_skipped))

    def step_began(self, plan: Plan) -> None:
        self._began_under_autograd = autograd.is_recording()

    def step_ending(self, plan: Plan) -> None:
        is_wanted = [p for p in self._models.parameters if self._request(p)]
        is_cut_short = self._blocks.calls.is_inside and autograd.is_recording()
        awaits_pass = self._began_under_autograd and not self.session.clock.passes
        if is_wanted and is_cut_short and awaits_pass:
            self.session.report_gap(
                "several calls",
                f"step {self.session.clock.step} has no gradients, since the next call of a model "
                "ended it before any backward pass; call begin_step() once for each batch",
            )
        for held in self._written, self._samples, self._awaiting_sum:
            held.clear()
