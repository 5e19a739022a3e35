"""A registered network, and the names of its parameters and cells."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any


class Root:
    """Names follow attribute paths. MindSpore's own change when a cell is wrapped in another.

    A second network of one class is `Net2`. Where an earlier one has a cell of the same name, this
    one's cells are prefixed: `Net2.fc1`."""

    label: str

    def __init__(self, cell: Any, earlier: Sequence[Root]) -> None:
        self.cell = cell
        taken = {root.label for root in earlier}
        name = type(cell).__name__
        numbered = (f"{name}{number}" for number in itertools.count(2))
        self.label = next(n for n in itertools.chain([name], numbered) if n not in taken)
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
