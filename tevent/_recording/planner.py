"""Keeps a hook's plans in step with its collections, which a script may edit at any time."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from tevent._recording.plan import Plan
from tevent.config.collection import BUILT_IN_COLLECTIONS, Collection, CollectionKeys
from tevent.config.reductions import ReductionConfig
from tevent.config.schedule import SaveConfig
from tevent.config.selection import Selection, resolved
from tevent.config.spelling import did_you_mean
from tevent.exceptions import InvalidCollectionConfiguration, TeventWarning


def _selects_nothing(collection: Collection) -> bool:
    return not (collection.include_regex or collection.tensor_names or collection.layers)


class Planner:
    """`layer_names` gives the names under which a framework's layer is recorded."""

    def __init__(self, layer_names: Callable[[Any], list[str]]) -> None:
        self._layer_names = layer_names
        self.selection = Selection({}, ())
        self._plans: dict[int, Plan] = {}
        self._matched: set[str] = set()
        self._doubted: set[str] = set()
        self._unproven = 0

    def update(
        self,
        collections: dict[str, Collection],
        active: Iterable[str],
        save_config: SaveConfig,
        reduction_config: ReductionConfig | None,
    ) -> None:
        snapshot = {}
        for name, collection in collections.items():
            copy = snapshot[name] = resolved(collection, save_config, reduction_config)
            copy.name = name
            copy.include(self._layer_patterns(collection))
        self.selection = Selection(snapshot, set(active))
        self._plans = {}
        own = {name for name, collection in collections.items() if not _selects_nothing(collection)}
        own -= set(BUILT_IN_COLLECTIONS) - {CollectionKeys.DEFAULT}
        self._unproven = self.selection.bits_of(own) & self.selection.active

    def _layer_patterns(self, collection: Collection) -> list[str]:
        return [
            rf"^{re.escape(name)}_{side}_\d+$"
            for layer, inputs, outputs in collection.layers
            for name in self._layer_names(layer)
            for side, wanted in (("input", inputs), ("output", outputs))
            if wanted
        ]

    def check(self, collections: dict[str, Collection], strict: bool) -> None:
        """Raises for a collection that selects nothing, or unless `strict` warns once."""
        empty = [
            name
            for name, collection in collections.items()
            if name not in BUILT_IN_COLLECTIONS and _selects_nothing(collection)
        ]
        for name in empty:
            valid = [other for other in collections if other not in empty]
            error = InvalidCollectionConfiguration(name, did_you_mean(name, valid))
            if strict:
                raise error
            self._doubt(name, str(error))

    def plan(self, mode_name: str, mode_step: int) -> Plan:
        due = self.selection.due(mode_name, mode_step)
        if due not in self._plans:
            self._plans[due] = Plan(self.selection, due, self._matched)
        return self._plans[due]

    def review(self, plan: Plan) -> None:
        """After a step: warns, once, of each collection that was due and has held no tensor."""
        if bits := self._unproven & plan.due:
            self._unproven &= ~bits
            for collection in self.selection.named_by(bits):
                if collection.name not in self._matched:
                    selectors = [*collection.include_regex, *sorted(collection.tensor_names)]
                    self._doubt(
                        collection.name,
                        f"collection {collection.name!r} was due, but no tensor has matched "
                        f"{selectors} so far",
                    )

    def _doubt(self, name: str, message: str) -> None:
        if name not in self._doubted:
            self._doubted.add(name)
            warnings.warn(message, TeventWarning, stacklevel=2)
