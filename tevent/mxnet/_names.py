"""The registered blocks, and the names of their layers and parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from mxnet.gluon import Block, Parameter

from tevent.adapter import unused_label
from tevent.exceptions import SMDebugTypeError


def descendants(block: Block) -> Iterator[Block]:
    """Parents come before their children, and a shared block comes once for each use."""
    for child in block._children.values():
        yield child
        yield from descendants(child)


def checked_block(block: object) -> Block:
    if not isinstance(block, Block):
        raise SMDebugTypeError(f"expected a Gluon Block, not {block!r}")
    return block


class Models:
    """Gluon's names are used, but they need not differ: a block with an empty prefix has its
    parent's. A later block of a taken name is named by its place, as `resnetv10.features`."""

    def __init__(self) -> None:
        self.roots: list[Block] = []
        self.losses: list[Block] = []
        self._earlier_names: dict[Block, str] = {}
        self.survey()

    def survey(self) -> None:
        self.names: dict[Block, str] = {}
        self.parameters: dict[Parameter, str] = {}
        self._taken = set(self._earlier_names.values())
        self._parameter_names: set[str] = set()
        for root in self.roots:
            self._name_blocks(root, root.name or type(root).__name__.lower())
            self._name_parameters(root)
        for loss in self.losses:
            self._name_blocks(loss, loss.name or type(loss).__name__.lower())
        self._earlier_names = self.names
        self._registries = [
            registry for block in self.names for registry in (block._children, block.params._params)
        ]
        self._members = self._current_members()

    def _name_blocks(self, block: Block, place: str) -> None:
        if block in self.names:
            return
        name = self._earlier_names.get(block)
        if name is None:
            is_free = block.name and block.name not in self._taken
            name = block.name if is_free else unused_label(place, self._taken, ".")
        self.names[block] = name
        self._taken.add(name)
        for key, child in block._children.items():
            self._name_blocks(child, f"{name}.{key}")

    def _name_parameters(self, root: Block) -> None:
        for block in (root, *descendants(root)):
            for name, parameter in block.params.items():
                if parameter not in self.parameters:
                    if name in self._parameter_names:
                        path = f"{self.names[root]}.{name}"
                        name = unused_label(path, self._parameter_names, ".")
                    self.parameters[parameter] = name
                    self._parameter_names.add(name)

    def _current_members(self) -> list[Any]:
        return [member for registry in self._registries for member in registry.values()]

    def have_changed(self) -> bool:
        """Whether a parameter or layer was added, removed or replaced. Cheaper than a survey."""
        return self._current_members() != self._members
