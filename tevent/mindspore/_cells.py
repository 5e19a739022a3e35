"""Reports the calls of the registered networks to the clock, and records their cells' tensors."""

from __future__ import annotations

import weakref
from itertools import chain
from typing import Any

from mindspore import Tensor, nn

from tevent.adapter import ModelCalls, ModelStates, Plan, Session, leaves_of_type, warn_safely
from tevent.mindspore._names import (
    CASTS,
    LOSSES,
    OPTIMIZERS,
    Root,
    holds_training,
    key_of,
    unwrapping,
)
from tevent.mindspore._networks import Layer, Networks
from tevent.mindspore._optimizers import Optimizers
from tevent.mindspore._taps import Tapped, is_differentiating, is_graph_mode


class Cells(Tapped):
    def __init__(
        self, session: Session, networks: Networks, calls: ModelCalls, optimizers: Optimizers
    ) -> None:
        super().__init__(session, networks)
        self._calls, self._optimizers = calls, optimizers
        self.states: ModelStates | None = None
        self._held: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._idle: dict[Root, set[int]] = {}
        """The keys of the inner cells that a thinned step has no use for."""
        self._inputs: dict[int, tuple[str, weakref.ref[Any]]] = {}
        """This step's inputs of the networks and losses, after which their gradients are named."""
        self._marked: weakref.WeakSet[Any] = weakref.WeakSet()
        """The cells whose `requires_grad` a training cell has set for good."""
        self.running: Any = None
        """The outermost network that is running, or its wrapper, or a cell called in its place."""
        self.training_cell: Any = None
        """The `TrainOneStepCell` that is running."""
        self.awaits_backward = False
        """Whether a network has been called to be differentiated since the last backward pass."""
        self.has_seen_inside = False
        """Whether this step has run a network's inner cells outside a compiled graph."""

    def replanned(self) -> None:
        super().replanned()
        gives_loss, self._idle = self.session.planner.gives_loss, {}
        for root in self._networks.roots if self.session.budget else ():
            inner = ((root.name_of(path), cell) for path, cell in root.cells() if path)
            self._idle[root] = {
                key_of(cell)
                for name, cell in inner
                if not (
                    gives_loss(f"{name}_output") or isinstance(cell, LOSSES) or root.trains_itself
                )
            }

    def step_began(self, plan: Plan) -> None:
        self._inputs.clear()
        self.has_seen_inside = False

    def input_name(self, tensor: Any) -> str | None:
        name, held = self._inputs.get(id(tensor), (None, None))
        return name if held and held() is tensor else None

    @property
    def has_inputs(self) -> bool:
        return bool(self._inputs)

    def _layer_of(self, cell: Any) -> Layer | None:
        """In graph mode a cast is all that is seen of the network within it."""
        stands_in = isinstance(cell, CASTS) and is_graph_mode()
        return self._networks.layer_of(cell._backbone if stands_in else cell)

    def cell_called(self, cell: Any, args: Any, kwargs: Any) -> None:
        session, inputs = self.session, (args, kwargs)
        if isinstance(cell, nn.TrainOneStepCell):
            self.training_cell = cell
            if isinstance(cell.network, nn.Cell):
                self._marked.add(cell.network)
        if self.running is None:
            self._report_call(cell, inputs)
        if (plan := session.plan) and (layer := self._layer_of(cell)):
            prefix = f"{layer.name}_input"
            if layer.path or (layer.root and not cell._cells):
                self.has_seen_inside |= not is_graph_mode()
            if not layer.path:
                first = session.layer_counts.get(prefix, 0)
                for index, tensor in enumerate(leaves_of_type(inputs, Tensor), first):
                    self._inputs[id(tensor)] = f"{prefix}_{index}", weakref.ref(tensor)
            session.record_layer(plan, prefix, "input", inputs)

    def _report_call(self, cell: Any, inputs: Any) -> None:
        """A wrapper's call counts as one call of its network, however often it makes that."""
        held = self._held_by(cell) if self.states and is_graph_mode() else []
        for network in chain(unwrapping(cell), held):
            if (layer := self._networks.layer_of(network)) and layer.root:
                break
        else:
            return
        if not (layer.path or self.session.clock.has_stepped):  # it may have been half built
            layer.root.trains_itself |= holds_training(network)
        with_gradients = (
            is_differentiating()
            or (cell.requires_grad and cell not in self._marked)
            or isinstance(cell, nn.ForwardValueAndGrad)
            or self.training_cell is not None
            or (layer.root.trains_itself and not layer.path)
            or any(isinstance(each, OPTIMIZERS) for each in held)
        )
        self.running = cell
        self.awaits_backward |= with_gradients
        if len(self._networks.roots) > 1:  # one may be a teacher
            self._optimizers.search()
        tensors = leaves_of_type(inputs, Tensor) if self.session.clock.mode_is_open else ()
        if with_gradients:
            self._optimizers.register_found()
        self._calls.called(layer.root.label, layer.path, with_gradients, network.training, tensors)
        plan = self.session.plan
        if plan and self.states and plan.wants("parameter"):
            self.states.called(*self._networks.flags_of(layer.root), with_gradients)
        if not (layer.path or (plan and plan.wants("output"))):
            self._networks.passed_over = self._idle.get(layer.root, ())
        if self.training_cell is not None:
            self._optimizers.expect_updates(sees_calls=False)
        elif is_differentiating():  # further calls, each a step, may precede the backward pass
            self._optimizers.search()
            self._optimizers.expect_updates_if_found()

    def _held_by(self, cell: Any) -> list[Any]:
        """The networks and optimizers within a cell of the script's own, which a graph hides."""
        if cell not in self._held:
            cells = (each for _, each in cell.cells_and_names())
            kept = (c for c in cells if c in self.session.models or isinstance(c, OPTIMIZERS))
            self._held[cell] = [weakref.ref(each) for each in kept]
        return [each for reference in self._held[cell] if (each := reference()) is not None]

    def cell_returned(self, cell: Any, output: Any) -> None:
        if layer := self._layer_of(cell):
            self.session.record_outputs(f"{layer.name}_output", output)
        if cell is self.running and self.session.clock.mode_is_open:
            self._calls.returned(leaves_of_type(output, Tensor))
        if cell is self.running and self.states and is_graph_mode():
            self._optimizers.counting()  # before the script can change the learning rate

    def cell_left(self, cell: Any) -> None:
        if cell is self.training_cell:
            self.training_cell = None
        if cell is self.running:
            self.running, self._networks.passed_over = None, ()

    def detach(self) -> None:
        super().detach()
        clock, roots = self.session.clock, self._networks.roots
        never_trained = "TRAIN" in clock.modes_named and clock.counters["TRAIN"] < 0
        warned = self.session.sink.warned
        is_spared = "closed" in warned or (self.states and "unseen training" in warned)
        if roots and (never_trained or not clock.has_stepped) and not is_spared:
            warn_safely(
                f"no call of {roots[0].label} was seen{' in TRAIN mode' * never_trained}; if it "
                "ran inside a compiled graph, call begin_step() before each step"
            )
