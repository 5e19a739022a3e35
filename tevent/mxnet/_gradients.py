"""Records the gradients that the Trainer applies, as before clipping, and counts its updates."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray

from tevent.adapter import GradientChange, Listener, OptimizerTurn, Plan, Request, Session
from tevent.mxnet._arrays import numpy_copy, sample_of_array
from tevent.mxnet._blocks import Blocks
from tevent.mxnet._engine import Reading
from tevent.mxnet._replicas import gradient_of, is_summed_across_machines, loss_scale_of, sample_of
from tevent.mxnet._sink import sink_of
from tevent.mxnet._training import EVENTS, PATCHES


class Gradients(Listener):
    """A gradient is recorded after each backward pass, before the script can clip it in place.

    If the script has then done something else to it, such as averaging, it is recorded again.
    One that may be part of a sum is held instead, and stays due until the step that applies it."""

    def __init__(self, session: Session, blocks: Blocks) -> None:
        self.session, self._blocks, self._models = session, blocks, blocks.models
        self._sink = sink_of(session)
        self._turns: dict[str, OptimizerTurn] = defaultdict(OptimizerTurn)
        self.passes_at_update: dict[int, int] = {}
        """`pass_count` at each Trainer's last update, by its id."""
        self._written: WeakKeyDictionary[Parameter, set[int]] = WeakKeyDictionary()
        """The replicas that make up each due gradient."""
        self._samples: WeakKeyDictionary[Parameter, Any] = WeakKeyDictionary()
        self._queued: tuple[list[ref[Parameter]], Reading] | None = None
        """Stands for the entries of those two while a pass's gradients are in one reading."""
        self._awaiting_sum: WeakSet[Parameter] = WeakSet()
        """Those whose gradients are summed across machines, and have not been clipped yet."""
        self._held: WeakKeyDictionary[Parameter, object] = WeakKeyDictionary()
        self._owed: WeakKeyDictionary[Parameter, Request] = WeakKeyDictionary()
        """From due steps that ended before the update."""
        self._weights: WeakKeyDictionary[Parameter, bytes] = WeakKeyDictionary()
        """Samples of some at the last pass, for as long as no Trainer has updated."""
        self.pass_count, self._updated_at, self._owed_at = 0, -1, -1
        self._began_under_autograd = False
        self.handlers = {event: session.guarded(getattr(self, event)) for event in EVENTS}

    @property
    def is_idle(self) -> bool:
        """Whether a step at which nothing is due needs no more than its passes counted."""
        return not (self._owed or self._held or self._weights)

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

    def _due(self) -> list[tuple[Parameter, Request]]:
        plan, owed, due = self.session.plan, dict(self._owed) if self._owed else {}, []
        for parameter, name in self._models.parameters.items() if plan or owed else ():
            request = plan and plan.request(f"gradient/{name}", "gradient")
            if (request := request or owed.get(parameter)) and parameter._grad is not None:
                due.append((parameter, request))
        if due and (trainers := self._blocks.trainers) and len(self.session.clock.optimizers) > 1:
            due = [each for each in due if not trainers.has_updated(each[0]._trainer)]
        return due[::-1]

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
        session, clock = self.session, self.session.clock
        holds_update = clock.optimizers and not clock.explicit
        return not (holds_update or session.next_step_is_due_too or session.is_failing)

    def _release(self, parameters: list[Parameter]) -> None:
        for parameter in parameters:
            if parameter in self._held and (request := self._request(parameter)):
                self.session.sink.record(request, self._held.pop(parameter))
            self._owed.pop(parameter, None)

    def backward_begins(self, watched: list[Any], heads: Any, head_gradients: Any) -> None:
        clock, blocks = self.session.clock, self._blocks
        if blocks.awaits_backward or (
            clock.passes and not (clock.optimizers and clock.awaits_call)
        ):
            blocks.awaits_backward = False
            self.pass_count += 1
            blocks.model_calls.backward_ended()  # early, since it may begin the gradients' step
            blocks.look_for_trainer()
            if blocks.losses:
                blocks.losses.backward_begins(heads, head_gradients)
            if clock.sees_updates and not self.passes_at_update:
                dense = [p for p in self._models.parameters if p._grad and p._stype == "default"]
                self._weights.update({p: _sample(p) for p in dense[:: -(len(dense) // 8 + 1)]})
        elif clock.optimizers:  # another model's pass, after the update
            return
        watched.extend(array for parameter, _ in self._due() for array in parameter._data)

    def backward_ended(self, written: set[int]) -> None:
        due = self._due() if written else []
        if self._queue(due, written):
            return
        self._unpack()
        for parameter, _ in due:
            arrays, trainer = parameter._data, parameter._trainer
            if indices := {index for index, array in enumerate(arrays) if id(array) in written}:
                for index in indices:
                    self._sink.wait_for(parameter._grad[index])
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

    # The usual case, in which nothing waits: each gradient is one array, all of one Trainer

    def _queue(self, due: list[tuple[Parameter, Request]], written: set[int]) -> bool:
        due = [each for each in due if len(each[0]._data) > 1 or id(each[0]._data[0]) in written]
        parameters = [parameter for parameter, _ in due]
        references = list(map(ref, parameters))
        if self._samples or (self._queued and self._queued[0] != references):
            return False
        if not (arrays := self._whole_gradients(parameters)):
            return False
        if reading := self._sink.queue([request for _, request in due], arrays, samples=True):
            self._queued = references, reading
            if id(parameters[0]._trainer) not in self.passes_at_update:  # no update may follow
                self._sink.catch_up(raises=True)
        return bool(reading)

    def _whole_gradients(self, parameters: list[Parameter]) -> list[NDArray]:
        """Their arrays, if each is to be recorded now and as it is. Otherwise none."""
        if not parameters or self._owed or self._held:
            return []
        trainer = parameters[0]._trainer
        if is_summed_across_machines(trainer) or loss_scale_of(parameters[0]) != 1:
            return []
        if any(p._trainer is not trainer or len(p._grad or ()) != 1 for p in parameters):
            return []
        if trainer and any(p.grad_req == "add" for p in parameters) and self._may_wait:
            return []
        return [parameter._grad[0] for parameter in parameters]

    def _queue_review(self, trainer: Trainer | None) -> None:
        """As `_review`, for the gradients of that Trainer, or of any."""
        if not self._queued:
            return
        references, first = self._queued
        parameters = [parameter for reference in references if (parameter := reference())]
        if arrays := self._whole_gradients(parameters):
            if trainer and parameters[0]._trainer is not trainer:
                return
            is_wanted = functools.partial(_is_more_than_clipped, self._counts(parameters[0]))
            if self._sink.queue(first.requests, arrays, True, first, is_wanted):
                self._queued = None
        self._unpack()

    def _unpack(self) -> None:
        queued, self._queued = self._queued, None
        if queued and self._sink.recorder:  # a fork has no engine that would finish the reading
            self._sink.catch_up()
            for reference, sample in zip(queued[0], queued[1].samples(), strict=True):
                if parameter := reference():
                    self._written[parameter], self._samples[parameter] = {0}, sample

    # Between the pass and the update

    def clipping(self) -> None:
        self._queue_review(None)
        self._review(list(self._samples))
        self._give_up(list(self._awaiting_sum))

    def reducing(self, trainer: Trainer) -> None:
        self._queue_review(trainer)
        if self._samples:
            self._review([each for each in self._samples if each._trainer is trainer])
        if self._blocks.trainers and self._first_name(trainer):
            self._blocks.trainers.update_begins(trainer)

    def _review(self, parameters: list[Parameter]) -> None:
        """Follows what the script has done to these gradients, unless that may be clipping."""
        if not parameters:
            return
        before = [self._samples.pop(parameter) for parameter in parameters]
        after = [sample_of(parameter, sorted(self._written[parameter])) for parameter in parameters]
        if all(old.tobytes() == new.tobytes() for old, new in zip(before, after, strict=True)):
            return
        is_coarse = any(np.dtype(parameter._grad[0].dtype).itemsize < 4 for parameter in parameters)
        if not _is_more_than_clipped(self._counts(parameters[0]), before, after, is_coarse):
            self._give_up([each for each in parameters if each in self._awaiting_sum])
            return
        for parameter in parameters:
            if parameter not in self._awaiting_sum:
                self._record(parameter, self._written[parameter])

    def _counts(self, parameter: Parameter) -> tuple[int, int]:
        """The numbers of passes over which the script may have taken the mean."""
        passes = self.pass_count - self.passes_at_update.get(id(parameter._trainer), 0)
        return passes, passes // len(parameter._data) or 1

    def reduced(self, trainer: Trainer) -> None:
        parameters = [each for each, _ in self._due() if each in self._awaiting_sum]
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
        if self._held or self._owed:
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
            self.passes_at_update[id(trainer)] = self.pass_count
            self._count_update(name, trainer)
            if scaler := getattr(trainer, "_amp_loss_scaler", None):
                has_skipped = scaler._next_loss_scale < scaler._loss_scale
                self.session.save_scalar("step_skipped", float(has_skipped))

    def counting(self) -> None:
        """A script may leave its Trainer unused, and update by itself."""
        if any(_sample(parameter) != sample for parameter, sample in self._weights.items()):
            self._release([*self._held, *self._owed])
            self._count_update("")

    def _count_update(self, name: str, trainer: Trainer | None = None) -> None:
        self._updated_at, trainers = self.session.clock.step, self._blocks.trainers
        if self._weights:
            self._weights.clear()
        self._blocks.contexts.clear()
        if trainers and trainer:
            trainers.update_ended(trainer)
        elif trainers and self.session.clock.optimizers:
            trainers.ended_by_hand()
        else:
            self.session.clock.update_ended(self._turns[name])

    def step_began(self, plan: Plan) -> None:
        self._began_under_autograd = autograd.is_recording()

    def step_ending(self, plan: Plan) -> None:
        clock = self.session.clock
        is_cut_short = self._blocks.calls.is_inside and autograd.is_recording()
        awaits_pass = self._began_under_autograd and not clock.passes
        lacks_pass = clock.awaits_pass and not clock.passes
        if not (awaits_pass or lacks_pass or self._held or self._awaiting_sum):
            return
        is_wanted = [p for p in self._models.parameters if self._request(p)]
        if is_wanted and is_cut_short and awaits_pass and not clock.sees_updates:
            self.session.report_gap(
                "several calls",
                f"step {clock.step} has no gradients, since the next call of a model "
                "ended it before any backward pass; call begin_step() once for each batch",
            )
        if self._may_wait and clock.step_mode != "EVAL":
            for parameter in is_wanted:
                is_open = lacks_pass or parameter in self._held or parameter in self._awaiting_sum
                if is_open and parameter._trainer and (request := self._request(parameter)):
                    self._owed[parameter], self._owed_at = request, clock.step
                    is_scaled = hasattr(parameter._trainer, "_amp_loss_scaler")
                    if not (is_scaled or _is_finite(self._held.get(parameter, 0))):
                        # The script may have left out the update because of it.
                        self.session.sink.record(request, self._held.pop(parameter))

    def any_step_ending(self) -> None:
        is_failing, self._queued = self.session.is_failing, None
        if self._held:
            self._release([p for p in self._held if is_failing or p not in self._owed])
        for held in self._written, self._samples, self._awaiting_sum:
            if held:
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


def _is_more_than_clipped(
    counts: tuple[int, int], before: list[Any], after: list[Any], is_coarse: bool
) -> bool:
    change = GradientChange(before, after, is_coarse)
    return not change.is_shrunk or (change.is_uniform and any(map(change.divisor, counts)))


def _is_finite(gradient: Any) -> bool:
    if isinstance(gradient, NDArray):
        gradient = numpy_copy(gradient if gradient.stype == "default" else gradient.data)
    return bool(np.isfinite(gradient).all())


def _sample(parameter: Parameter) -> bytes:
    return bytes(sample_of_array(parameter._data[0]).tobytes())
