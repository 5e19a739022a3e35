"""The registered blocks, and the names of their layers and parameters."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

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
    parent's. A later block of a taken name is named by its place, as `resnetv10.features`.

    It keeps no block and no parameter alive. `layers` is `Planner.layers`, which it fills."""

    def __init__(self, layers: dict[str, tuple[str | None, str]]) -> None:
        self._layers = layers
        self.roots: WeakKeyDictionary[Block, None] = WeakKeyDictionary()
        self.losses: WeakKeyDictionary[Block, None] = WeakKeyDictionary()
        self.names: WeakKeyDictionary[Block, str] = WeakKeyDictionary()
        self.survey()

    def survey(self) -> None:
        tops = [*self.roots, *self.losses]
        present = {block for top in tops for block in (top, *descendants(top))}
        earlier = {block: name for block, name in self.names.items() if block in present}
        taken, parameter_names = set(earlier.values()), set[str]()
        self.names = WeakKeyDictionary()
        self.parameters: WeakKeyDictionary[Parameter, str] = WeakKeyDictionary()
        self.places: WeakKeyDictionary[Block, tuple[str, str]] = WeakKeyDictionary()
        """For each block of a model, the model's name and the block's path in it."""

        def visit(block: Block, place: str, top: Block, path: str) -> None:
            if block in self.names:
                return
            is_free = block.name and block.name not in taken
            name = block.name if is_free else unused_label(place, taken, ".")
            name = self.names[block] = earlier.get(block, name)
            taken.add(name)
            is_model = top in self.roots and block not in self.losses
            self._layers[name] = layer = path if is_model else None, type(block).__name__
            if is_model:
                self.places[block] = (name, "") if block in self.roots else (self.names[top], path)
            for own, parameter in block.params.items() if top in self.roots else ():
                if parameter not in self.parameters:
                    if own in parameter_names:
                        own = unused_label(f"{self.names[top]}.{own}", parameter_names, ".")
                    self.parameters[parameter], self._layers[own] = own, layer
                    parameter_names.add(own)
            for key, child in block._children.items():
                visit(child, f"{name}.{key}", top, f"{path}.{key}" if path else key)

        for top in tops:
            visit(top, top.name or type(top).__name__.lower(), top, "")
        self._members = self._current_members()

    def _current_members(self) -> list[Any]:
        members = [len(self.names), len(self.parameters)]
        for reference in self.names.keyrefs():
            if (block := reference()) is not None:
                members += map(id, (*block._children.values(), *block._params._params.values()))
        return members

    def have_changed(self) -> bool:
        """Whether a parameter or layer was added, removed or replaced. Cheaper than a survey."""
        return self._current_members() != self._members
