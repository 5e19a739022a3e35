"""Records the gradients that the Trainer applies, as before clipping, and counts its updates."""

from __future__ import annotations

from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from tevent.adapter import GradientChange, Listener, OptimizerTurn, Plan, Request, Session
from tevent.mxnet._arrays import numpy_copy, sample_of_array
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._replicas import gradient_of, is_summed_across_machines, sample_of
from tevent.mxnet._training import PATCHES


class Gradients(Listener):
    """A gradient is recorded after each backward pass, before the script can clip it in place.

    If the script has then done something else to it, such as averaging, it is recorded again.
    One that may be part of a sum is held instead, and stays due until the step that applies it."""

    def __init__(self, session: Session, blocks: Blocks) -> None:
        self.session, self._blocks, self._models = session, blocks, blocks.models
        self._turns: dict[str, OptimizerTurn] = defaultdict(OptimizerTurn)
        self._passes_at_update: dict[int, int] = {}
        """`_pass_count` at each Trainer's last update, by its id."""
        self._written: WeakKeyDictionary[Parameter, set[int]] = WeakKeyDictionary()
        """The replicas that make up each due gradient."""
        self._samples: WeakKeyDictionary[Parameter, Any] = WeakKeyDictionary()
        self._awaiting_sum: WeakSet[Parameter] = WeakSet()
        """Those whose gradients are summed across machines, and have not been clipped yet."""
        self._held: WeakKeyDictionary[Parameter, object] = WeakKeyDictionary()
        self._owed: WeakKeyDictionary[Parameter, Request] = WeakKeyDictionary()
        """From due steps that ended before the update."""
        self._weights: WeakKeyDictionary[Parameter, bytes] = WeakKeyDictionary()
        """Samples of some at the last pass, for as long as no Trainer has updated."""
        self._pass_count, self._updated_at, self._owed_at = 0, -1, -1
        self._began_under_autograd = False

    def replanned(self) -> None:
        for patch in PATCHES if self._models.roots else ():
            patch.add(self)

    def detach(self) -> None:
        for patch in PATCHES:
            patch.discard(self)

    def _request(self, parameter: Parameter) -> Request | None:
        plan, name = self.session.plan, self._models.parameters.get(parameter)
        request = plan.request(f"gradient/{name}", "gradient") if plan and name else None
        return request or self._owed.get(parameter)

    def _due(self) -> list[Parameter]:
        parameters = list(self._models.parameters) if self.session.plan or self._owed else []
        return [p for p in reversed(parameters) if self._request(p) and p._grad is not None]

    def _record(self, parameter: Parameter, replicas: set[int]) -> None:
        if not (request := self._request(parameter)):
            return
        gradient = gradient_of(parameter, sorted(replicas))
        may_be_part = parameter.grad_req == "add" or len(parameter._data) > 1
        if parameter in self._owed or (may_be_part and parameter._trainer and self._may_wait):
            with autograd.pause():  # the script may clip it in place
                copy = gradient.copy() if isinstance(gradient, NDArray) else gradient
            self._held[parameter] = copy
        else:
            self.session.sink.record(request, gradient)

    @property
    def _may_wait(self) -> bool:
        return not (self.session.next_step_is_due_too or self.session.is_failing)

    def _release(self, parameters: list[Parameter]) -> None:
        for parameter in parameters:
            if parameter in self._held and (request := self._request(parameter)):
                self.session.sink.record(request, self._held.pop(parameter))
            self._owed.pop(parameter, None)

    def backward_begins(self, watched: list[Any]) -> None:
        clock = self.session.clock
        if self._blocks.awaits_backward or clock.passes:
            self._blocks.awaits_backward = False
            self._pass_count += 1
            clock.backward_ended()  # early, since it may begin the step that takes the gradients
            self._blocks.look_for_trainer()
            if clock.sees_updates and not self._passes_at_update:
                dense = [p for p in self._models.parameters if p._grad and p._stype == "default"]
                self._weights.update({p: _sample(p) for p in dense[:: -(len(dense) // 8 + 1)]})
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
        passes = self._pass_count - self._passes_at_update.get(id(parameters[0]._trainer), 0)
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
        self._release([p for p in (*self._held, *self._owed) if p._trainer is trainer])
        if (scaler := getattr(trainer, "_amp_loss_scaler", None)) and self._first_name(trainer):
            self.session.save_scalar("loss_scale", scaler.loss_scale)

    def _first_name(self, trainer: Trainer) -> str | None:
        """Stands for the Trainer, and for one that replaces it. None if it trains other models."""
        names = map(self._models.parameters.get, trainer._params) if self._models.roots else ()
        return next(filter(None, names), None)

    def updated(self, trainer: Trainer) -> None:
        """AMP's overflow check, which may skip the update, has run too."""
        if name := self._first_name(trainer):
            self._passes_at_update[id(trainer)] = self._pass_count
            self._count_update(name)
            if scaler := getattr(trainer, "_amp_loss_scaler", None):
                has_skipped = scaler._next_loss_scale < scaler._loss_scale
                self.session.save_scalar("step_skipped", float(has_skipped))

    def counting(self) -> None:
        """A script may leave its Trainer unused, and update by itself."""
        if any(_sample(parameter) != sample for parameter, sample in self._weights.items()):
            self._release([*self._held, *self._owed])
            self._count_update("")

    def _count_update(self, name: str) -> None:
        self._updated_at = self.session.clock.step
        self._weights.clear()
        self._blocks.contexts.clear()
        self.session.clock.update_ended(self._turns[name])

    def step_began(self, plan: Plan) -> None:
        self._began_under_autograd = autograd.is_recording()

    def step_ending(self, plan: Plan) -> None:
        clock = self.session.clock
        is_wanted = [p for p in self._models.parameters if self._request(p)]
        is_cut_short = self._blocks.calls.is_inside and autograd.is_recording()
        awaits_pass = self._began_under_autograd and not clock.passes
        if is_wanted and is_cut_short and awaits_pass and not clock.sees_updates:
            self.session.report_gap(
                "several calls",
                f"step {clock.step} has no gradients, since the next call of a model "
                "ended it before any backward pass; call begin_step() once for each batch",
            )
        if self._may_wait and clock.step_mode != "EVAL":
            lacks_pass = clock.awaits_pass and not clock.passes
            for parameter in is_wanted:
                is_open = lacks_pass or parameter in self._held or parameter in self._awaiting_sum
                if is_open and parameter._trainer and (request := self._request(parameter)):
                    self._owed[parameter], self._owed_at = request, clock.step
                    is_scaled = hasattr(parameter._trainer, "_amp_loss_scaler")
                    if not (is_scaled or _is_finite(self._held.get(parameter, 0))):
                        # The script may have left out the update because of it.
                        self.session.sink.record(request, self._held.pop(parameter))

    def any_step_ending(self) -> None:
        is_failing = self.session.is_failing
        self._release([p for p in self._held if is_failing or p not in self._owed])
        for held in self._written, self._samples, self._awaiting_sum:
            held.clear()

    def attempt_ending(self, failed: bool) -> None:
        is_lost = self._held and self._owed_at > self._updated_at
        self._held.clear()
        self._owed.clear()
        if is_lost and not failed:
            self.session.report_gap(
                "no update",
                f"the gradients that were due at step {self._owed_at} are not recorded, since no "
                "update applied them",
            )

    def went_back(self) -> None:
        self._updated_at = self._owed_at = -1
        self._weights.clear()


def _is_finite(gradient: Any) -> bool:
    if isinstance(gradient, NDArray):
        gradient = numpy_copy(gradient if gradient.stype == "default" else gradient.data)
    return bool(np.isfinite(gradient).all())


def _sample(parameter: Parameter) -> bytes:
    return bytes(sample_of_array(parameter._data[0]).tobytes())
