"""Records the gradients of each backward pass, without their loss scale."""

from __future__ import annotations

from typing import Any

import numpy as np
from mindspore import Tensor, amp, nn

from tevent.adapter import Listener, Plan, Session, leaves_of_type
from tevent.exceptions import SMDebugValueError
from tevent.mindspore import _taps
from tevent.mindspore._backward_pass import BackwardPass
from tevent.mindspore._cells import Cells
from tevent.mindspore._sink import array_of


class Gradients(Listener):
    def __init__(self, session: Session, cells: Cells) -> None:
        self._session, self._cells = session, cells
        self.scaler: Any = None
        self.have_been_seen = False

    def replanned(self) -> None:
        if self._cells.layers:
            _taps.backward_listeners.add(self)

    def detach(self) -> None:
        _taps.backward_listeners.discard(self)

    def backward_ended(self, backward: BackwardPass) -> None:
        cells, weights = self._cells, leaves_of_type(backward.weights, Tensor)
        is_ours = any(id(weight) in cells.parameters for weight in weights)
        if is_ours and not (cells.running or cells.awaits_backward):
            # A compiled graph hid the call, and the weights are still those that it used.
            self._session.clock.model_called()
            cells.has_seen_inside = False
        if is_ours and not (cells.running or _taps.is_differentiating()):
            cells.awaits_backward = False
        plan = self._session.plan
        if not plan or not (is_ours or cells.inputs):
            return
        try:
            gradients = self.named(backward.of_weights())
            inputs = backward.of_inputs()
        except SMDebugValueError as error:
            self._session.sink.skip("gradient/*", error)
            return
        for position, argument, gradient in inputs:
            name, _ = cells.inputs.get(id(argument), (f"input_{position}", None))
            gradients.append((name, gradient))
        self.record(plan, gradients, self._loss_scale(backward))

    def named(self, pairs: list[tuple[Any, Any]]) -> list[tuple[str, Any]]:
        """Replaces each weight by its name, and leaves out those of no registered network."""
        known = self._cells.parameters
        return [(known[id(weight)][0], value) for weight, value in pairs if id(weight) in known]

    def _loss_scale(self, backward: BackwardPass) -> float:
        """A training cell comes first, since it changes its scale without telling its manager."""
        cell = self._cells.training_cell if backward.operation.sens_param else None
        if isinstance(cell, nn.TrainOneStepWithLossScaleCell):
            scale = float(cell.scale_sense)
        elif cell is not None and cell.sens != 1:
            scale = float(cell.sens)
        elif isinstance(self.scaler, amp.LossScaleManager):
            scale = float(self.scaler.get_loss_scale())
        elif self.scaler is not None:
            scale = float(self.scaler.scale_value)
        else:
            return 1
        self._session.save_scalar("loss_scale", scale)
        return scale

    def record(self, plan: Plan, gradients: list[tuple[str, Any]], scale: float) -> None:
        self.have_been_seen = True
        for name, gradient in gradients:
            if request := plan.request(f"gradient/{name}", "gradient"):
                if scale != 1:  # float16 would lose what the scale is there to keep
                    array = array_of(gradient)
                    gradient = np.asarray(array.astype(np.result_type(array, np.float32)) / scale)
                self._session.sink.record(request, gradient)
