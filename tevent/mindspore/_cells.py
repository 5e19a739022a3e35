"""Reports the calls of the registered networks to the clock, and records their cells' tensors."""

from __future__ import annotations

from typing import Any

import mindspore
from mindspore import Tensor, nn

from tevent.adapter import Listener, Plan, Session, leaves_of_type, warn_safely
from tevent.mindspore import _taps
from tevent.mindspore._names import Root, checked_cell


class Cells(Listener):
    def __init__(self, session: Session) -> None:
        self._session = session
        self.roots: list[Root] = []
        self.losses: list[Any] = []
        self.layers: dict[int, tuple[str, Any]] = {}
        """Each cell with its name, by its id."""
        self.parameters: dict[int, tuple[str, Any]] = {}
        """Each parameter with its name, by its id."""
        self.inputs: dict[int, tuple[str, Any]] = {}
        """This step's inputs of the networks and losses, after which their gradients are named."""
        self.running: list[Any] = []
        self.training_cell: Any = None
        """The `TrainOneStepCell` that is running."""
        self.awaits_backward = False
        """Whether a network has been called to be differentiated since the last backward pass."""
        self.has_seen_inside = False

    def add(self, cell: Any) -> None:
        if not self.is_root(cell):
            self.roots.append(root := Root(cell, self.roots))
            self._session.models.append(cell)
            self.survey()
            if plan := self._session.plan:
                self._record_parameters(plan, root)

    def is_root(self, cell: Any) -> bool:
        return any(root.cell is cell for root in self.roots)

    def is_inner(self, cell: Any) -> bool:
        return not (self.is_root(cell) or any(loss is cell for loss in self.losses))

    def survey(self) -> None:
        layers = [entry for root in self.roots for entry in root.layers().items()]
        parameters = [entry for root in self.roots for entry in root.parameters().items()]
        # What two networks share keeps the name that the first gave it.
        self.parameters = {id(value): (name, value) for name, value in reversed(parameters)}
        earlier = self.layers.keys()
        self.layers = {id(cell): (name, cell) for name, cell in reversed(layers)}
        self.layers.update({id(loss): (type(loss).__name__, loss) for loss in self.losses})
        if self.layers.keys() != earlier:
            _taps.cell_listeners.add(self)
            self._session.replan()

    def layer_names(self, layer: Any) -> list[str]:
        entry = self.layers.get(id(checked_cell(layer)))
        return [entry[0]] if entry else []

    def step_began(self, plan: Plan) -> None:
        self.survey()
        for root in self.roots:
            self._record_parameters(plan, root)

    def _record_parameters(self, plan: Plan, root: Root) -> None:
        for name, parameter in root.parameters().items():
            if request := plan.request(name, "parameter"):
                self._session.sink.record(request, parameter)

    def step_ending(self, plan: Plan) -> None:
        self.inputs.clear()

    def cell_called(self, cell: Any, args: Any, kwargs: Any) -> None:
        session = self._session
        if isinstance(cell, nn.TrainOneStepCell):
            self.training_cell = cell
        if (entry := self.layers.get(id(cell))) is None:
            return
        if self.is_root(cell):
            if not self.running:
                session.clock.model_called()
            self.running.append(cell)
            self.awaits_backward |= cell.requires_grad or _taps.is_differentiating()
        if plan := session.plan:
            prefix, inputs = f"{entry[0]}_input", (args, kwargs)
            if self.is_inner(cell):
                self.has_seen_inside = True
            else:
                self.has_seen_inside |= self.is_root(cell) and _is_eager_leaf(cell)
                first = session.layer_counts.get(prefix, 0)
                for index, tensor in enumerate(leaves_of_type(inputs, Tensor), first):
                    self.inputs[id(tensor)] = f"{prefix}_{index}", tensor
            session.record_layer(plan, prefix, "input", inputs)

    def cell_returned(self, cell: Any, output: Any) -> None:
        if entry := self.layers.get(id(cell)):
            self._session.record_outputs(f"{entry[0]}_output", output)

    def cell_left(self, cell: Any) -> None:
        if cell is self.training_cell:
            self.training_cell = None
        if self.running and self.running[-1] is cell:
            self.running.pop()

    def detach(self) -> None:
        _taps.cell_listeners.discard(self)
        clock = self._session.clock
        never_trained = "TRAIN" in clock.modes_named and clock.counters["TRAIN"] < 0
        is_copy = "closed" in self._session.sink.warned
        if self.roots and (never_trained or not clock.has_stepped) and not is_copy:
            warn_safely(
                f"no call of {self.roots[0].label} was seen{' in TRAIN mode' * never_trained}, so "
                "its steps are missing; if it runs inside a compiled graph, call begin_step() "
                "before each step"
            )
        for held in self.roots, self.losses, self.layers, self.parameters, self.inputs:
            held.clear()


def _is_eager_leaf(cell: Any) -> bool:
    """Whether the cell's call shows all that there is to see of it."""
    return not cell.cells() and mindspore.get_context("mode") == mindspore.PYNATIVE_MODE
