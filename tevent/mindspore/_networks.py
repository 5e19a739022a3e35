"""Knows the cells and parameters of the registered networks, and records the parameters."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from tevent.adapter import Listener, Plan, Session, collect_parameters, parameter_request
from tevent.mindspore._names import Root, checked_cell, class_name, key_of, own_parameters


class Layer(NamedTuple):
    name: str
    root: Root | None
    """None for a loss."""
    path: str
    children: weakref.ref[Any]
    """The object whose id is the cell's key. Once it is dead, another may have that id."""


class Networks(Listener):
    """It keeps no cell and no parameter alive."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.roots: list[Root] = []
        self.losses: weakref.WeakSet[Any] = weakref.WeakSet()
        self.layers: dict[int, Layer] = {}
        self.parameters: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._members: list[int] = []
        self.passed_over: Container[int] = ()
        """The keys of the cells whose calls are of no interest until their network returns."""

    def add(self, cell: Any) -> None:
        if not any(root.cell() is cell for root in self.roots):
            self.roots.append(Root(cell, self.roots))
            self._session.models.append(cell)
            known = set(self.parameters)
            self.survey()
            if plan := self._session.plan:
                self._record(plan, [name for name in self.parameters if name not in known])

    def layer_of(self, cell: Any) -> Layer | None:
        layer = self.layers.get(key_of(cell))
        return layer if layer and layer.children() is not None else None

    def name_of(self, parameter: Any) -> str | None:
        name = self._names.get(id(parameter))
        return name if name and self.parameters.get(name) is parameter else None

    def models_of(self, parameters: Any) -> Iterator[str]:
        """The label of each network that has one of them."""
        ids = set(map(id, parameters))
        for root in self.roots:
            if any(id(p) in ids for _, cell in root.cells() for _, p in own_parameters(cell)):
                yield root.label

    def places_of(self, names: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The network and the path of each cell that has one of these parameters."""
        own = set(names)
        for root in self.roots:
            for path, cell in root.cells():
                if any(self.name_of(parameter) in own for _, parameter in own_parameters(cell)):
                    yield root.label, path

    def flags_of(self, root: Root) -> tuple[dict[str, bool], dict[str, bool]]:
        """Which of its cells are in training mode, and which of its parameters are trained."""
        cells = dict(root.cells())
        own = (parameter for cell in cells.values() for _, parameter in own_parameters(cell))
        trained = {name: p.requires_grad for p in own if (name := self.name_of(p))}
        return {root.name_of(path): cell.training for path, cell in cells.items()}, trained

    def survey(self) -> None:
        """What two networks share keeps the name that the first gave it."""
        described = self._session.planner.layers
        self.layers, self._names = {}, {}
        self.parameters.clear()
        for root in self.roots:
            for path, cell in root.cells():
                layer = Layer(root.name_of(path), root, path, weakref.ref(cell._cells))
                if not path or key_of(cell) not in self.layers:
                    self.layers[key_of(cell)] = layer
                    described[layer.name] = path, class_name(cell)
                for attribute, parameter in own_parameters(cell):
                    if id(parameter) not in self._names:
                        name = f"{root.label}_{path}{'.' * bool(path)}{attribute}"
                        self._names[id(parameter)], self.parameters[name] = name, parameter
                        described[name] = path, class_name(cell)
        for loss in self.losses:
            name = class_name(loss)
            self.layers[key_of(loss)] = Layer(name, None, "", weakref.ref(loss._cells))
            described[name] = None, name
        self._members = self._current_members()
        collect_parameters(self._session, self.parameters)
        self._session.replan()

    def _current_members(self) -> list[int]:
        children = (layer.children() or {} for layer in self.layers.values())
        return [id(child) for registry in children for child in registry.values()]

    def _have_changed(self) -> bool:
        if len(self.parameters) != len(self._names):
            return True
        cells = (cell for root in self.roots for _, cell in root.cells())
        return any(
            self.layer_of(cell) is None
            or any(self.name_of(parameter) is None for _, parameter in own_parameters(cell))
            for cell in cells
        )

    def between_steps(self) -> None:
        for root in self.roots:
            if (successor := root.find_successor()) is not None:
                self._session.models.append(successor)
        if self._current_members() != self._members:
            self.survey()

    def step_began(self, plan: Plan) -> None:
        if self._have_changed():  # this costs more, and also finds a replaced parameter
            self.survey()
        self._record(plan, list(self.parameters))

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        named = self.parameters.items()
        self._record(
            plan, [n for n, p in named if not parameter_request(earlier, n, p.requires_grad)]
        )

    def _record(self, plan: Plan, names: list[str]) -> None:
        for name in names:
            parameter = self.parameters[name]
            if request := parameter_request(plan, name, parameter.requires_grad):
                self._session.sink.record(request, parameter)

    def layer_names(self, layer: Any) -> list[str]:
        found = self.layer_of(checked_cell(layer))
        return [found.name] if found else []
