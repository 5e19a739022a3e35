"""Shows `tevent.watch` what loss cells, training cells and differentiated functions return.

Loss functions are not wrapped, since the compiler would take a wrapper into its graphs.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from mindspore import Tensor, nn

from tevent.adapter import FoundLosses, Session, leaves_of_type
from tevent.mindspore._backward_pass import BackwardPass
from tevent.mindspore._cells import Cells
from tevent.mindspore._names import LOSSES, OPTIMIZERS, class_name, key_of, unwrapping
from tevent.mindspore._networks import Networks
from tevent.mindspore._scaling import Scaling
from tevent.mindspore._sink import array_of
from tevent.mindspore._sums import divided
from tevent.mindspore._taps import Tapped, is_differentiating, is_graph_mode

_STEP_CELLS = (
    nn.TrainOneStepCell,
    nn.WithEvalCell,
    nn.WithLossCell,
)  # their first output is the loss
_MOST_NODES = 1024
_TRAINED_OPERANDS = {
    **dict.fromkeys(("Add", "AddExt"), 2),
    **dict.fromkeys(("Mul", "Muls", "Div", "Divs", "Cast", "MeanExt", "SumExt"), 1),
}


def _is_mindspores(cell: Any) -> bool:
    return bool(cell.construct.__module__.startswith("mindspore."))


def _identity(tensor: Any) -> tuple[int, int] | None:
    """A node's `_unique_id` is its address, which a later micro-batch's node may have."""
    node = tensor._grad_node
    return None if node is None else (node._sequence_nr(), tensor._output_index)


def _is_sum_of(tensor: Any, known: Container[object]) -> bool:
    """Whether autograd's graph shows it to be a weighted sum of the tensors of those identities."""
    waiting = [(tensor._grad_node, tensor._output_index)]
    for _ in range(_MOST_NODES):
        if not waiting or waiting[-1][0] is None:
            break
        node, output = waiting.pop()
        if (node._sequence_nr(), output) not in known:
            sources = [source for source in node.next_functions if source[0] is not None]
            if len(sources) == 2 and sources[0][0].name() == "scale_value":  # a scaler's graph
                del sources[0]
            elif len(sources) != _TRAINED_OPERANDS.get(node.name()):
                return False
            waiting += sources
    return not waiting


class Losses(Tapped):
    def __init__(
        self, session: Session, networks: Networks, cells: Cells, scaling: Scaling
    ) -> None:
        super().__init__(session, networks)
        self._cells, self._scaling = cells, scaling
        self._found = session.listen(FoundLosses(session, _identity))
        self._computing: Any = None
        """The outermost loss cell that is running."""
        self._input_count = 0
        self._outputs: list[Any] = []
        """Those of the function that is about to be differentiated."""
        self._unrecorded: dict[int, Any] = {}
        """By id, the identity of each that holds more than recorded losses."""
        self._heads: list[tuple[Any, Any]] | None = None
        """Copies of the last pass's, until it is known whether they carry a loss scale."""
        self._is_scaled = False

    def cell_called(self, cell: Any, args: Any, kwargs: Any) -> None:
        if isinstance(cell, LOSSES):
            self._computing = cell if self._computing is None else self._computing
        elif isinstance(cell, OPTIMIZERS):
            self.counting()
        elif self._is_network(cell):
            self._input_count = len(args) + len(kwargs)

    def _is_network(self, cell: Any) -> bool:
        layer = self._networks.layer_of(cell)
        return bool(layer and layer.root and not layer.path)

    def cell_returned(self, cell: Any, output: Any) -> None:
        found = self._found
        layer = self._networks.layer_of(cell)
        if is_recorded := layer and self.session.planner.gives_loss(f"{layer.name}_output"):
            found.mark(output)
        if cell is self._computing:
            if not is_recorded:
                with_gradients = is_differentiating() or cell.requires_grad
                found.computed(self._name_of(cell), output, with_gradients)
        elif cell is self._cells.running and isinstance(cell, _STEP_CELLS):
            if is_graph_mode() and not found.seen():
                # A subclass may add to what its loss cell gives.
                plain = (w for w in unwrapping(cell) if _is_mindspores(w))
                losses = (getattr(wrapper, "_loss_fn", None) for wrapper in plain)
                loss = next((each for each in losses if each is not None), None)
                found.record(self._name_of(loss), leaves_of_type(output, Tensor)[:1])
        elif not found.has_layer and self._is_network(cell):
            call = key_of(cell), self._input_count
            found.returned(call, leaves_of_type(output, Tensor), self.session.clock.awaits_pass)

    def _name_of(self, loss: Any) -> str:
        if not isinstance(loss, nn.Cell):
            return "loss"
        self.session.planner.layers.setdefault(name := class_name(loss), (None, name))
        return name

    def cell_left(self, cell: Any) -> None:
        if cell is self._computing:
            self._computing = None

    def forward_ended(self, output: Any) -> None:
        self.counting()
        self._outputs = leaves_of_type(output, Tensor)

    def backward_begins(self) -> None:
        others = (each for each in self._outputs if not _is_sum_of(each, self._found.marks))
        self._unrecorded = {id(each): _identity(each) for each in others}

    def backward_ended(self, backward: BackwardPass) -> None:
        outputs, self._outputs = self._outputs, []
        weights = leaves_of_type(backward.weights, Tensor)
        if is_differentiating() or not any(map(self._networks.name_of, weights)):
            return
        has_sens = backward.operation.sens_param  # which holds the loss scale, if there is one
        if getattr(backward.operation, "has_aux", False):
            outputs = outputs[:1]
        elif has_sens and self._cells.training_cell is None:
            outputs = [output for output in outputs if output.size == 1]
        others = (each for each in outputs if id(each) in self._unrecorded)
        self._heads = [(self._unrecorded[id(each)], array_of(each).copy()) for each in others]
        self._is_scaled = not has_sens

    def counting(self) -> None:
        heads, self._heads = self._heads, None
        if heads is not None:
            scale = self._scaling.scale if self._is_scaled else 1
            self._found.differentiated(heads, lambda head: Tensor(divided(head, scale)))
