"""The MindSpore hook."""

from __future__ import annotations

from typing import Any

import mindspore
import ml_dtypes
import numpy as np
from mindspore import Tensor, amp, nn

import tevent.hook
from tevent._session.nested import leaves_of_type
from tevent._session.plan import Plan
from tevent._session.sources import asnumpy
from tevent._warnings import warn_safely
from tevent.config import _validators
from tevent.config._collection import CollectionKeys
from tevent.config._modes import ModeKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.mindspore import _taps
from tevent.mindspore._gradients import BackwardPass, paired
from tevent.mindspore._roots import Root

__all__ = ["Hook"]


def _checked_cell(cell: object) -> Any:
    if not isinstance(cell, nn.Cell):
        raise SMDebugTypeError(
            f"expected a mindspore.nn.Cell, not {cell!r}; "
            "record_tensor_value() records a functional loss"
        )
    return cell


def _array_of(tensor: Any) -> Any:
    """Shares a CPU tensor's memory. MindSpore has a bfloat16 dtype of its own."""
    array = asnumpy(tensor)
    return array.view(ml_dtypes.bfloat16) if tensor.dtype == mindspore.bfloat16 else array


class Hook(tevent.hook.Hook):
    """Each call of a registered network begins a step, unless `begin_step` is used."""

    _TENSOR_TYPES = Tensor

    def _attach_nothing(self) -> None:
        self._roots: list[Root] = []
        self._losses: list[Any] = []
        self._scaler: Any = None
        self._layers: dict[int, tuple[str, Any]] = {}
        """By the id of the cell."""
        self._parameters: dict[int, tuple[str, Any]] = {}
        self._inputs: dict[int, tuple[str, Any]] = {}
        """Those of the networks and losses in this step, which name their gradients."""
        self._running: list[Any] = []
        self._training_cell: Any = None
        """The `TrainOneStepCell` that is running."""
        self._called_since_backward = False
        """Calls count only if they are to be differentiated."""
        self._was_set_to_train = False
        self._has_seen_inside = self._has_seen_gradients = False

    def register_cell(self, cell: Any) -> None:
        """Records the network's parameters and gradients, and its cells' inputs and outputs."""
        if isinstance(_checked_cell(cell), nn.LossBase):
            self.register_loss(cell)
        elif self._closed:
            self._warn_closed()
        elif not self._is_root(cell):
            root = Root(cell, self._roots)
            self._roots.append(root)
            self._survey()
            if self._plan:
                self._record_parameters(self._plan, root)

    def register_loss(self, cell: Any) -> None:
        """Any cell will do. Its outputs belong to `losses`, and its calls count no steps."""
        name = type(_checked_cell(cell)).__name__
        if self._closed:
            self._warn_closed()
        elif not any(loss is cell for loss in self._losses):
            self._losses.append(cell)
            losses = self.get_collection(CollectionKeys.LOSSES)
            if not losses.matches(f"{name}_output_0"):
                losses.include(rf"^{name}_output_\d+$")
            self._survey()

    def register_loss_scaler(self, scaler: Any) -> None:
        """Divides its scale out of the gradients, and records it as `scalar/loss_scale`."""
        if not isinstance(scaler, amp.LossScaler | amp.LossScaleManager):
            raise SMDebugTypeError(f"expected a LossScaler or a LossScaleManager, not {scaler!r}")
        self._scaler = scaler

    def record_tensor_value(self, tensor_name: str, tensor_value: Any) -> None:
        """Offers a functional loss, or any other result, as `<tensor_name>_output_<k>`."""
        prefix = f"{_validators.tensor_name(tensor_name)}_output"
        if not leaves_of_type(tensor_value, Tensor):
            raise SMDebugTypeError(
                f"{tensor_name!r} must be a mindspore.Tensor, not a {type(tensor_value).__name__}; "
                "save_scalar() and save_tensor() take other values"
            )
        if plan := self._plan_for_saving():
            self._record_layer(plan, prefix, "output", tensor_value)

    def record_gradients(self, weights: Any, gradients: Any) -> None:
        """For gradients that a compiled graph returned. They are stored as they are given."""
        pairs = paired(weights, gradients)
        if not (self._closed or any(id(weight) in self._parameters for weight, _ in pairs)):
            raise SMDebugValueError("none of these weights belongs to a registered cell")
        if plan := self._plan_for_saving():
            self._record_gradients(plan, self._of_parameters(pairs), scale=1)

    def set_mode(self, mode: ModeKeys) -> None:
        super().set_mode(mode)
        self._was_set_to_train |= self.mode is ModeKeys.TRAIN

    # Networks

    def _is_root(self, cell: Any) -> bool:
        return any(root.cell is cell for root in self._roots)

    def _survey(self) -> None:
        layers = [entry for root in self._roots for entry in root.layers().items()]
        layers += [(type(loss).__name__, loss) for loss in self._losses]
        parameters = [entry for root in self._roots for entry in root.parameters().items()]
        # What two networks share keeps the name that the first gave it.
        self._parameters = {id(value): (name, value) for name, value in reversed(parameters)}
        earlier = self._layers.keys()
        self._layers = {id(cell): (name, cell) for name, cell in reversed(layers)}
        self._layers.update({id(loss): (type(loss).__name__, loss) for loss in self._losses})
        if self._layers.keys() != earlier:
            _taps.listen(self)
            self._replan()

    def _layer_names(self, layer: Any) -> list[str]:
        entry = self._layers.get(id(_checked_cell(layer)))
        return [entry[0]] if entry else []

    def _detach(self) -> None:
        _taps.stop_listening(self)
        never_trained = self._was_set_to_train and self._counters["TRAIN"] < 0
        if (
            self._roots
            and (never_trained or not self._has_stepped)
            and "closed" not in self._warned
        ):
            warn_safely(
                f"no call of {self._roots[0].label} was seen{' in TRAIN mode' * never_trained}, so "
                "its steps are missing; if it runs inside a compiled graph, call begin_step() "
                "before each step"
            )
        self._attach_nothing()

    def _source(self, value: Any) -> object:
        return super()._source(_array_of(value) if isinstance(value, Tensor) else value)

    # Steps

    def _step_began(self, plan: Plan) -> None:
        self._survey()
        for root in self._roots:
            self._record_parameters(plan, root)

    def _record_parameters(self, plan: Plan, root: Root) -> None:
        for name, parameter in root.parameters().items():
            if request := plan.request(name, "parameter"):
                self._record(request, parameter)

    def _step_ending(self, plan: Plan) -> None:
        self._inputs.clear()
        if not (self._has_seen_inside or "compiled" in self._warned or self._call_has_failed()):
            self._report_hidden(plan)

    def _call_has_failed(self) -> bool:
        counts, labels = self._layer_counts, (root.label for root in self._roots)
        return any(f"{n}_input" in counts and f"{n}_output" not in counts for n in labels)

    def _report_hidden(self, plan: Plan) -> None:
        """Asks for every name, so that the collections do not also warn of matching nothing."""
        missing = []
        inner = (name for name, cell in self._layers.values() if self._is_inner(cell))
        sides = "input", "output"
        if [n for n in inner for side in sides if plan.request(f"{n}_{side}_0", side)]:
            missing.append("the inputs and outputs of inner cells")
        names = (name for name, _ in self._parameters.values())
        if not (self._has_seen_gradients or self._step_mode_name in ("EVAL", "PREDICT")) and [
            name for name in names if plan.request(f"gradient/{name}", "gradient")
        ]:
            missing.append("gradients")
        losses = self.get_collection(CollectionKeys.LOSSES)
        if not any(losses.matches(f"{prefix}_0") for prefix in self._layer_counts) and [
            loss
            for loss in self._losses
            if plan.request(f"{type(loss).__name__}_output_0", "output")
        ]:
            missing.append("losses")
        if missing:
            self._warn_once(
                "compiled",
                f"{' and '.join(missing)} are not recorded, since graph mode and jit hide them; "
                "PyNative mode shows them, and record_gradients() and record_tensor_value() take "
                "what a graph returns",
            )

    def _is_inner(self, cell: Any) -> bool:
        return not (self._is_root(cell) or any(loss is cell for loss in self._losses))

    # Taps

    def _cell_called(self, cell: Any, args: Any, kwargs: Any) -> None:
        if isinstance(cell, nn.TrainOneStepCell):
            self._training_cell = cell
        if (entry := self._layers.get(id(cell))) is None:
            return
        if self._is_root(cell):
            if not self._running:
                self._forward_began()
            self._running.append(cell)
            self._called_since_backward |= cell.requires_grad or _taps.is_differentiating()
        if plan := self._plan:
            prefix, inputs = f"{entry[0]}_input", (args, kwargs)
            if self._is_inner(cell):
                self._has_seen_inside = True
            else:
                self._has_seen_inside |= self._is_root(cell) and _is_eager_leaf(cell)
                first = self._layer_counts.get(prefix, 0)
                for index, tensor in enumerate(leaves_of_type(inputs, Tensor), first):
                    self._inputs[id(tensor)] = f"{prefix}_{index}", tensor
            self._record_layer(plan, prefix, "input", inputs)

    def _cell_returned(self, cell: Any, output: Any) -> None:
        if entry := self._layers.get(id(cell)):
            self._record_outputs(f"{entry[0]}_output", output)

    def _cell_left(self, cell: Any) -> None:
        if cell is self._training_cell:
            self._training_cell = None
        if self._running and self._running[-1] is cell:
            self._running.pop()

    # Gradients

    def _backward_ended(self, backward: BackwardPass) -> None:
        weights = leaves_of_type(backward.weights, Tensor)
        is_ours = any(id(weight) in self._parameters for weight in weights)
        if is_ours and not (self._running or self._called_since_backward):
            self._forward_began()  # it was compiled, and the weights are still those that it used
            self._has_seen_inside = False
        if is_ours and not (self._running or _taps.is_differentiating()):
            self._called_since_backward = False
        plan = self._plan
        if not plan or not (is_ours or self._inputs):
            return
        try:
            gradients = self._of_parameters(backward.of_weights())
            inputs = backward.of_inputs()
        except SMDebugValueError as error:
            self._skip("gradient/*", error)
            return
        for position, argument, gradient in inputs:
            name, _ = self._inputs.get(id(argument), (f"input_{position}", None))
            gradients.append((name, gradient))
        self._record_gradients(plan, gradients, self._loss_scale(backward))

    def _of_parameters(self, pairs: list[tuple[Any, Any]]) -> list[tuple[str, Any]]:
        known = self._parameters
        return [(known[id(weight)][0], value) for weight, value in pairs if id(weight) in known]

    def _loss_scale(self, backward: BackwardPass) -> float:
        """A training cell comes first, since it changes its scale without telling its manager."""
        cell = self._training_cell if backward.operation.sens_param else None
        if isinstance(cell, nn.TrainOneStepWithLossScaleCell):
            scale = float(cell.scale_sense)
        elif cell is not None and cell.sens != 1:
            scale = float(cell.sens)
        elif isinstance(self._scaler, amp.LossScaleManager):
            scale = float(self._scaler.get_loss_scale())
        elif self._scaler is not None:
            scale = float(self._scaler.scale_value)
        else:
            return 1
        self.save_scalar("loss_scale", scale)
        return scale

    def _record_gradients(self, plan: Plan, gradients: list[tuple[str, Any]], scale: float) -> None:
        self._has_seen_gradients = True
        for name, gradient in gradients:
            if request := plan.request(f"gradient/{name}", "gradient"):
                if scale != 1:  # float16 would lose what the scale is there to keep
                    array = _array_of(gradient)
                    gradient = np.asarray(array.astype(np.result_type(array, np.float32)) / scale)
                self._record(request, gradient)


def _is_eager_leaf(cell: Any) -> bool:
    """Whether the cell's call shows all that there is to see of it."""
    return not cell.cells() and mindspore.get_context("mode") == mindspore.PYNATIVE_MODE
