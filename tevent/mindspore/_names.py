"""A registered network, and the names of its parameters and cells."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindspore import nn

from tevent.adapter import unused_label
from tevent.exceptions import SMDebugTypeError


def checked_cell(cell: object) -> Any:
    if not isinstance(cell, nn.Cell):
        raise SMDebugTypeError(
            f"expected a mindspore.nn.Cell, not {cell!r}; "
            "record_tensor_value() records a functional loss"
        )
    return cell


class Root:
    """Names follow attribute paths. MindSpore's own change when a cell is wrapped in another.

    A second network of one class is `Net2`. Where an earlier one has a cell of the same name, this
    one's cells are prefixed: `Net2.fc1`."""

    label: str

    def __init__(self, cell: Any, earlier: Sequence[Root]) -> None:
        self.cell = cell
        self.label = unused_label(type(cell).__name__, {root.label for root in earlier})
        self._prefix = ""
        if any(root.layers().keys() & self.layers().keys() for root in earlier):
            self._prefix = f"{self.label}."

    def layers(self) -> dict[str, Any]:
        return {
            self._prefix + path if path else self.label: cell
            for path, cell in self.cell.cells_and_names()
        }

    def parameters(self) -> dict[str, Any]:
        return {f"{self.label}_{path}": value for path, value in self.cell.parameters_and_names()}
