"""Keeps a hook's plans in step with its collections, which a script may edit at any time."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable
from typing import Any

from tevent._session.plan import Plan
from tevent.config._collection import (
    BUILT_IN_COLLECTIONS,
    OPT_IN_PATTERNS,
    Collection,
    CollectionKeys,
)
from tevent.config._reductions import ReductionConfig
from tevent.config._schedule import SaveConfig
from tevent.config._selection import Selection, resolved
from tevent.config._spelling import did_you_mean
from tevent.exceptions import InvalidCollectionConfiguration, TeventWarning

_NEEDS = {
    CollectionKeys.OPTIMIZER_STATE: "; it needs register_optimizer(), and an optimizer with state",
    CollectionKeys.UPDATES: "; it needs register_optimizer(), and an update in the step",
}


def _selects_nothing(collection: Collection) -> bool:
    return not (collection.include_regex or collection.tensor_names or collection.layers)


class Planner:
    """`layer_names` gives the names under which a framework's layer is recorded."""

    def __init__(self, layer_names: Callable[[Any], list[str]]) -> None:
        self._layer_names = layer_names
        self.selection = Selection({}, ())
        self.histograms = False
        """Whether the hook exports to TensorBoard. It applies from the next `update`."""
        self._plans: dict[int, Plan] = {}
        self._matched: set[str] = set()
        self._doubted: set[str] = set()
        self._unproven = 0
        self._enrolled: set[tuple[str, tuple[str, ...]]] = set()

    def update(
        self,
        collections: dict[str, Collection],
        included: list[str],
        save_all: bool,
        save_config: SaveConfig,
        reduction_config: ReductionConfig | None,
    ) -> None:
        # Nothing here may edit a configuration object, or every other hook would plan anew too.
        snapshot = {
            name: resolved(own, self._layer_patterns(own), save_config, reduction_config)
            for name, own in collections.items()
        }
        implied = collections.keys() - OPT_IN_PATTERNS.keys() if save_all else set()
        self.selection = Selection(snapshot, {*included, *implied}, self.histograms)
        self.forget_plans()
        named = set(included) | (collections.keys() - BUILT_IN_COLLECTIONS)
        named -= {CollectionKeys.LOSSES, CollectionKeys.ALL}
        selecting = (name for name in named if not _selects_nothing(collections[name]))
        self._unproven = self.selection.bits_of(selecting) & self.selection.active

    def enrol(self, tensor_name: str, collections: tuple[str, ...]) -> bool:
        """Has the stored collections list the name. True if they did not yet."""
        new = (tensor_name, collections) not in self._enrolled
        self._enrolled.add((tensor_name, collections))
        return new

    def documents(self) -> list[dict[str, Any]]:
        documents = {name: c.to_json_dict() for name, c in self.selection.collections.items()}
        listed = {name: set(document["tensor_names"]) for name, document in documents.items()}
        for tensor_name, collections in list(self._enrolled):
            for name in listed.keys() & collections:
                listed[name].add(tensor_name)
        active = {c.name for c in self.selection.named_by(self.selection.active)}
        return [
            {**document, "tensor_names": sorted(listed[name]), "active": name in active}
            for name, document in documents.items()
        ]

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
        filled = {*BUILT_IN_COLLECTIONS, *(name for _, names in self._enrolled for name in names)}
        empty = [n for n, own in collections.items() if n not in filled and _selects_nothing(own)]
        for name in empty:
            valid = [other for other in {**collections, **OPT_IN_PATTERNS} if other not in empty]
            error = InvalidCollectionConfiguration(name, did_you_mean(name, valid))
            if strict:
                self._doubted.add(name)
                raise error
            self._doubt(name, str(error))

    def plan(self, mode_name: str, mode_step: int) -> Plan:
        due = self.selection.due(mode_name, mode_step)
        if due not in self._plans:
            self._plans[due] = Plan(self.selection, due, self._matched)
        return self._plans[due]

    def has_matched(self, collection: str) -> bool:
        return collection in self._matched

    def forget_plans(self) -> None:
        """What an adapter has derived from them may hold a model's parameters."""
        self._plans = {}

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
                        f"{selectors} so far{_NEEDS.get(collection.name, '')}",
                    )

    def _doubt(self, name: str, message: str) -> None:
        if name not in self._doubted:
            self._doubted.add(name)
            warnings.warn(message, TeventWarning, stacklevel=2)
