"""Finds the loss for `tevent.watch`, which is not told of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import TracingContext

from tevent.adapter import NO_VALIDATION_LOSS, Listener, Request, Session, leaves_of_type
from tevent.pytorch._calls import Calls
from tevent.pytorch._compiling import FromGraph
from tevent.pytorch._loss_calls import Found, is_number, observe, stop_observing
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers
from tevent.pytorch._taps import in_backward_pass, named_loss
from tevent.pytorch._terms import is_multiple, is_recorded, mark

_OWN, _OF_BACKWARD = "loss_output", "backward_loss_output"
_MOST_OF_A_NAME = 64  # for one call of a model
_MOST_METRICS = 3  # of one name, for one backward pass; more look like a validation's
_BY_NAME = "hook.record_tensor_value('loss', loss) records it"


class Losses(Listener):
    """Records what loss modules and functions give, or the loss that a model returns in their
    place. If the tensor that `backward` is called on holds more than those, it records that too."""

    def __init__(
        self, session: Session, models: Models, calls: Calls, optimizers: Optimizers
    ) -> None:
        self._session, self._clock, self._budget = session, session.clock, session.budget
        self._models, self._calls, self._optimizers = models, calls, optimizers
        self.only_loss: Found | None = None
        """Describes the loss, if one function has given all, and a model has returned no number."""
        self._prefixes: set[str] = set()
        self.loss_computed = session.guarded(self._loss_computed)
        self.backward_begins = session.guarded(self._backward_begins)
        self._tapped: dict[int, str] = {}
        """By id, the prefixes of the modules whose results are recorded as losses anyway."""
        self._inner: list[Found] = []
        """Those that the running model has computed."""
        self._returned: list[torch.Tensor] = []
        """The numbers in the last model's result, until they are known to be no loss."""
        self._own_place: int | None = None
        """Which of those `backward` was called on."""
        self._is_foreign = self._is_by_hand = self._lacks_validation = False
        self._left_out: Counter[str] = Counter()
        """The losses that were taken for metrics, in one step and between two backward passes."""
        self._moment = -1, -1
        self.before_backward: Callable[[], object] = bool
        calls.on_return, optimizers.on_scaling = self._model_returned, self._differentiated

    def detach(self) -> None:
        stop_observing(self)
        self._inner, self._returned = [], []

    def replanned(self) -> None:
        observe(self, set(map(type, self._session.models)))
        gives_loss, layers = self._session.planner.gives_loss, self._models.named_layers()
        prefixes = ((id(layer), f"{name}_output") for name, layer in layers)
        self._tapped = {key: prefix for key, prefix in prefixes if gives_loss(prefix)}

    def model_called(self, model: Any) -> None:
        self._inner, self._is_foreign = [], False

    def _record(self, prefix: str, loss: torch.Tensor, source: Found | None = None) -> None:
        session, self.only_loss = self._session, None
        if loss.requires_grad:
            self._prefixes.add(prefix)
        if session.layer_counts.get(prefix, 0) >= _MOST_OF_A_NAME:
            message = f"only the first {_MOST_OF_A_NAME} of a call's {prefix!r} are recorded"
            session.report_gap("many losses", message)
        elif plan := session.step_plan:
            had_loss = session.has_new_loss
            if source:
                self._record_arguments(prefix, source)
            session.record_layer(plan, prefix, "output", loss)
            if mark(loss):  # the graph will tell whether it is all that is trained on
                session.has_new_loss = had_loss
            if self._budget and self._budget.oddities.has_nonfinite_loss:
                self._budget.react()

    def _record_arguments(self, prefix: str, found: Found) -> None:
        """Only for PyTorch's own losses. Another may be given NaN on purpose, as a mask."""
        plan, module = self._session.plan, found.module
        if not (plan and plan.wants("output")) or self._clock.is_aside:
            return
        if module is None or type(module).__module__.startswith("torch.nn."):
            first, stem = 2 * self._session.layer_counts.get(prefix, 0), prefix[: -len("output")]
            for place, tensor in enumerate(leaves_of_type(found.arguments[:2], torch.Tensor)[:2]):
                name = f"{stem}input_{first + place}"
                if not (id(module) in self._tapped and plan.request(name, "input")):
                    self._session.sink.record(Request(name, "input"), tensor)

    def _leave_out(self, prefix: str) -> None:
        root = self._calls.validation.validated_in_training(prefix in self._prefixes)
        if root and not any(watch.is_updating for watch in self._optimizers.watches):
            name, is_habit = f"validates_in_training/{root.label}", self._calls.validation.is_habit
            self._session.record_state(name, not is_habit, root.label)
        if (moment := (self._clock.step, self._clock.passes)) != self._moment:
            self._left_out, self._moment = Counter(), moment
        self._left_out[prefix] += 1
        # A metric is taken of the call that is trained on, and seldom by the same function.
        was_called = self._calls.validation.losses_without_call is None
        may_validate = was_called and self._clock.named_mode is None
        has_own_call = may_validate and (self._is_idle() or not self._clock.awaits_pass)
        is_like_training = has_own_call and prefix in self._prefixes
        if is_like_training or self._left_out[prefix] > _MOST_METRICS:
            self._session.report_gap(
                NO_VALIDATION_LOSS,
                f"{prefix!r} is not recorded where it is neither trained on nor a validation's. "
                "For that, call a watched model under both eval() and torch.no_grad()",
            )

    def _is_idle(self) -> bool:
        """Whether a model that trains in training mode is out of it, as if to be validated."""
        return self._clock.named_mode is None and self._calls.validation.has_left_training()

    def _is_recording(self) -> bool:
        clock = self._clock
        is_between_steps = clock.is_between_steps and clock.is_between_steps()
        is_left_out = is_between_steps or self._session.loss_is_given
        return clock.in_step and not (is_left_out or in_backward_pass())

    def _loss_computed(self, found: Found) -> None:
        prefix, loss, module, arguments, function = found
        if self._clock.is_stopped or TracingContext.try_get():
            return
        if id(module) in self._tapped:
            if self._is_recording():
                self._record_arguments(self._tapped[id(module)], found)
        elif self._calls.running is not None:
            self._inner.append(found)
        elif loss.requires_grad:
            self._calls.validation.idle_call = None
            if not self._follows_call():
                return
            if self._is_idle():
                self._leave_out(prefix)
                return
            self._record(prefix, loss, found)
            if function and len(self._prefixes) == 1 and not self._tapped:
                self.only_loss = Found(prefix, torch.empty(()), function=function)
        elif not self._is_foreign and self._is_recording():
            if self._clock.step_mode == "TRAIN":
                self._calls.layer_runs_in_training_step()
            if module is not None and not torch.is_grad_enabled():
                self._calls.validation.loss_called(prefix, arguments)
            if self._clock.step_mode == "TRAIN":
                self._leave_out(prefix)
            else:
                self._record(prefix, loss, found)

    def _follows_call(self) -> bool:
        """Whether a loss with gradients is of a watched model, as far as the order tells."""
        clock = self._clock
        if clock.calls_missed and not in_backward_pass():
            clock.work_began()
        if not self._is_recording():
            return False
        self._is_foreign = not clock.awaits_pass and (
            clock.has_updated or clock.step_mode == "EVAL"
        )
        return not self._is_foreign

    def _model_returned(self, output: Any) -> None:
        inner = self._inner
        if type(output) is torch.Tensor and output.ndim and not inner:
            return
        self._inner, self._returned = [], []
        if not self._is_recording():
            return
        only = inner[0] if len(inner) == 1 else None
        if own := list(output) if type(output) is FromGraph else named_loss(output):
            inner = []
        else:
            numbers = list(filter(is_number, leaves_of_type(output, torch.Tensor)))
            if self._own_place is None:
                self._returned = numbers
            else:
                own = numbers[self._own_place :][:1]
        if inner or self._returned:
            self._prefixes.add(_OWN)
        losses: list[tuple[str, torch.Tensor, Found | None]] = [(*f[:2], f) for f in inner]
        losses += [(_OWN, loss, None if inner else only) for loss in own if loss.numel() == 1]
        is_validation = self._clock.step_mode != "TRAIN"
        for prefix, loss, source in losses:
            if is_validation or (torch.is_grad_enabled() and not self._is_idle()):
                self._record(prefix, loss, source)
            else:
                self._leave_out(prefix)

    def _backward_begins(self, tensors: Any) -> None:
        self._differentiated(tensors, is_scaled=True)
        self._calls.validation.idle_call = None
        self.before_backward()
        if routine := self._session.routine:
            routine.passed()
            self._calls.validation.losses_without_call = set()

    def differentiating(self, loss: Any) -> None:
        self._differentiated(loss)

    def _differentiated(self, tensors: Any, is_scaled: bool = False) -> None:
        """For what is given to `backward`, or before that to a loss scaler."""
        returned, self._returned = self._returned, []
        if self._budget and self._budget.oddities.has_nonfinite_loss:
            self._budget.react()
        if self._session.has_new_loss or not self._follows_call() or not self._session.step_plan:
            return
        for root in leaves_of_type(tensors, torch.Tensor):
            if root.numel() != 1:
                message = "the loss is not known, since backward() is called on more than a number"
                self._session.report_gap("no loss", f"{message}; {_BY_NAME}")
            elif not is_recorded(root):
                self._record_root(root, returned, is_scaled)

    def _record_root(
        self, root: torch.Tensor, returned: list[torch.Tensor], is_scaled: bool
    ) -> None:
        for place, own in enumerate(returned):
            if is_multiple(root, own):
                self._own_place = place
                self._record(_OWN, own)
                if self._lacks_validation:
                    message = "the validation before the first backward pass has no loss"
                    self._session.report_gap(NO_VALIDATION_LOSS, f"{message}; {_BY_NAME}")
                return
        if is_scaled and (scale := self._optimizers.scale_of_pass()) is not None:
            root = root / scale.to(root.device).reshape(())
        self._is_by_hand = True
        self._record(_OF_BACKWARD, root)

    def any_step_ending(self) -> None:
        session = self._session
        if self._clock.step_mode == "EVAL" and session.step_plan and not session.has_new_loss:
            self._lacks_validation = True
            if self._is_by_hand:
                session.report_gap(
                    NO_VALIDATION_LOSS,
                    "no validation loss is recorded, since the training loss is known only from "
                    "backward(); hook.record_tensor_value('loss', loss) records both",
                )
