"""A registered network, and the names of its parameters and cells, whatever wraps them."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from mindspore import mint, nn, ops
from mindspore.experimental import optim
from mindspore.train.amp import _OutputTo16, _OutputTo32

from tevent.adapter import unused_label
from tevent.exceptions import SMDebugTypeError

OPTIMIZERS = nn.Optimizer, optim.Optimizer
_OF_MINT = (kind for name, kind in vars(mint.nn).items() if name.endswith("Loss"))
LOSSES = nn.LossBase, *_OF_MINT  # which have no base of their own
CASTS = _OutputTo16, _OutputTo32
_HOLDING_NETWORK = (
    *(nn.TrainOneStepCell, nn.ForwardValueAndGrad),
    *(nn.GradAccumulationCell, nn.MicroBatchInterleaved, nn.PipelineCell),
)
_REWRITTEN = re.compile(r"\w+Opt\w*_\d+")  # the modules that mixed precision at O1 generates


def checked_cell(cell: object) -> Any:
    if not isinstance(cell, nn.Cell):
        raise SMDebugTypeError(
            f"expected a mindspore.nn.Cell, not {cell!r}; "
            "record_tensor_value() records a functional loss"
        )
    return cell


def key_of(cell: Any) -> int:
    """Identifies a cell. Mixed precision at O1 makes a new object, with the same attributes."""
    return id(cell._cells)


def class_name(cell: Any) -> str:
    own = (kind for kind in type(cell).__mro__ if not _REWRITTEN.fullmatch(kind.__module__))
    return str(next(own).__name__)


def wrapped_by(cell: Any) -> Any:
    """What one of MindSpore's wrappers for training holds, or None for any other cell."""
    if isinstance(cell, _HOLDING_NETWORK):
        inner = cell.network
    elif isinstance(cell, nn.WithEvalCell):
        inner = cell._network
    elif isinstance(cell, nn.WithLossCell) or type(cell).__module__ == _OutputTo32.__module__:
        inner = cell._backbone  # that module has the casts, and a WithLossCell of its own
    else:
        return None
    return inner if isinstance(inner, nn.Cell) else None


def unwrapping(cell: Any) -> Iterator[Any]:
    """The cell, what it wraps, and so on to the network."""
    while cell is not None:
        yield cell
        cell = wrapped_by(cell)


def _walk(cell: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    while isinstance(cell, CASTS):
        cell = cell._backbone
    if id(cell) not in seen and not isinstance(cell, OPTIMIZERS):
        seen.add(id(cell))
        yield path, cell
        for name, child in cell._cells.items():
            if child is not None and name != "_recompute_cell":
                yield from _walk(child, f"{path}.{name}" if path else name, seen)


def own_parameters(cell: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in cell._params.items():
        if parameter is not None:
            yield name, parameter if parameter.inited_param is None else parameter.inited_param


def holds_training(cell: Any) -> bool:
    return any(
        isinstance(member, OPTIMIZERS)
        or (isinstance(member, ops.GradOperation) and member.get_by_list)
        for member in (*vars(cell).values(), *cell._cells.values())
    )


class Root:
    """Names follow attribute paths. MindSpore's own change when a cell is wrapped in another.

    A second network of one class is `Net2`. Where an earlier one has a cell of the same name, this
    one's cells are prefixed: `Net2.fc1`."""

    label: str

    def __init__(self, cell: Any, earlier: Sequence[Root]) -> None:
        self.cell, self._children = weakref.ref(cell), weakref.ref(cell._cells)
        self.label = unused_label(class_name(cell), {root.label for root in earlier})
        self.trains_itself = holds_training(cell)
        """Whether a call of it computes its own gradients."""
        self._prefix = ""
        taken = {root.name_of(path) for root in earlier for path, _ in root.cells()}
        if any(self.name_of(path) in taken for path, _ in self.cells()):
            self._prefix = f"{self.label}."

    def find_successor(self) -> Any:
        """The object that O1 has made of the network, if the script has kept only that."""
        if self.cell() is None and (children := self._children()) is not None:
            self._children = lambda: None  # type: ignore[assignment]
            for each in gc.get_objects():
                if issubclass(type(each), nn.Cell) and vars(each).get("_cells") is children:
                    self.cell = weakref.ref(each)
                    return each
        return None

    def cells(self) -> Iterator[tuple[str, Any]]:
        """Each with its path, and none once the script has let go of the network."""
        if (cell := self.cell()) is not None:
            yield from _walk(cell, "", set())

    def name_of(self, path: str) -> str:
        return self._prefix + path if path else self.label
