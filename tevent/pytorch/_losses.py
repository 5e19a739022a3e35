"""Finds the loss for `tevent.watch`, which is not told of it."""

from __future__ import annotations

from typing import Any

import torch

from tevent.adapter import Listener, Session, leaves_of_type
from tevent.pytorch._calls import Calls
from tevent.pytorch._compiling import FromGraph
from tevent.pytorch._loss_calls import Found, is_number, observe, stop_observing
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers
from tevent.pytorch._taps import in_backward_pass, named_loss

_OWN, _OF_BACKWARD = "loss_output", "backward_loss_output"
# More of one name, without a call of the model between them, are some other model's.
_MOST_OF_A_NAME = 64


def _is_multiple(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    """Whether it is that tensor, perhaps divided by the number of micro-batches."""
    node = tensor.grad_fn
    while node is not None and node is not of.grad_fn:
        sources = [source for source, _ in node.next_functions if source is not None]
        is_scaling = len(sources) == 1 and node.name().startswith(("Div", "Mul"))
        node = sources[0] if is_scaling else None
    return node is not None


class Losses(Listener):
    """Records what loss modules and functions give, or the loss that a model returns in their
    place. Failing those, it records the tensor that `backward` is called on."""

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
        self._tapped: set[int] = set()
        """The ids of the modules whose results are recorded as losses anyway."""
        self._inner: list[Found] = []
        """Those that the running model has computed."""
        self._returned: list[torch.Tensor] = []
        """The numbers in the last model's result, until they are known to be no loss."""
        self._own_place: int | None = None
        """Which of those `backward` was called on."""
        self._is_foreign = self._is_by_hand = False
        self._last_prefix = ""
        calls.on_return, optimizers.on_scaling = self._model_returned, self._differentiated

    def detach(self) -> None:
        stop_observing(self)
        self._inner, self._returned = [], []

    def replanned(self) -> None:
        observe(self, set(map(type, self._session.models)))
        gives_loss, layers = self._session.planner.gives_loss, self._models.named_layers()
        self._tapped = {id(layer) for name, layer in layers if gives_loss(f"{name}_output")}

    def model_called(self, model: Any) -> None:
        self._inner, self._is_foreign = [], False

    def _record(self, prefix: str, loss: torch.Tensor) -> None:
        session, self.only_loss, self._last_prefix = self._session, None, prefix
        if loss.requires_grad:
            self._prefixes.add(prefix)
        if (plan := session.step_plan) and session.layer_counts.get(prefix, 0) < _MOST_OF_A_NAME:
            session.record_layer(plan, prefix, "output", loss)
            if self._budget and self._budget.oddities.has_nonfinite_loss:
                self._budget.react()

    def _is_recording(self) -> bool:
        clock = self._clock
        is_between_steps = clock.is_between_steps and clock.is_between_steps()
        is_left_out = is_between_steps or self._session.loss_is_given
        return clock.in_step and not (is_left_out or in_backward_pass())

    def _loss_computed(self, found: Found) -> None:
        prefix, loss, module, arguments, function = found
        if id(module) in self._tapped or self._clock.is_stopped:
            return
        if self._calls.running is not None:
            self._inner.append(found)
        elif loss.requires_grad:
            if self._follows_call():
                self._record(prefix, loss)
                if function and len(self._prefixes) == 1 and not self._tapped:
                    self.only_loss = Found(prefix, torch.empty(()), function=function)
        elif not self._is_foreign and self._is_recording():
            if self._clock.step_mode == "TRAIN":
                self._calls.layer_runs_in_training_step()
            if module is not None and not torch.is_grad_enabled():
                self._calls.validation.loss_called(prefix, arguments)
            if self._clock.step_mode != "TRAIN":  # else it is a metric, on which nothing is trained
                self._record(prefix, loss)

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
        if not (own := list(output) if type(output) is FromGraph else named_loss(output)):
            numbers = list(filter(is_number, leaves_of_type(output, torch.Tensor)))
            if inner and len(numbers) == 1:
                own = numbers
            elif self._own_place is not None:
                own = numbers[self._own_place :][:1]
            else:
                self._returned = numbers
        if self._returned:
            self._prefixes.add(_OWN)
        if own and is_number(own[0]):
            self._record(_OWN, own[0])
            return
        for found in inner:
            self._prefixes.add(_OWN)
            self._record(found.prefix, found.loss)

    def _backward_begins(self, tensors: Any) -> None:
        self._differentiated(tensors, is_scaled=True)
        if self._last_prefix == _OF_BACKWARD:  # another pass would have a loss of its own
            self._session.has_new_loss, self._last_prefix = False, ""
        if routine := self._session.routine:
            routine.passed()

    def differentiating(self, loss: Any) -> None:
        self._differentiated(loss)

    def _differentiated(self, tensors: Any, is_scaled: bool = False) -> None:
        """For what is given to `backward`, or before that to a loss scaler."""
        returned, self._returned = self._returned, []
        if self._budget and self._budget.oddities.has_nonfinite_loss:
            self._budget.react()
        if self._session.has_new_loss or not self._follows_call():
            return
        for loss in filter(is_number, leaves_of_type(tensors, torch.Tensor)):
            places = (place for place, own in enumerate(returned) if _is_multiple(loss, own))
            if (place := next(places, None)) is not None:
                self._own_place = place
                self._record(_OWN, returned[place])
                continue
            if is_scaled and (scale := self._optimizers.scale_of_pass()) is not None:
                loss = loss.detach() / scale.to(loss.device).reshape(())
            self._is_by_hand = True
            self._record(_OF_BACKWARD, loss)

    def any_step_ending(self) -> None:
        is_validation = self._clock.step_mode == "EVAL" and self._session.step_plan
        if self._is_by_hand and is_validation and not self._session.has_new_loss:
            self._session.report_gap(
                "validation loss",
                "no validation loss is recorded, since the training loss is known only from "
                "backward(); hook.record_tensor_value('loss', loss) records both",
            )
