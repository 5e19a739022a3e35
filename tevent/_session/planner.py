"""Keeps a hook's plans in step with its collections, which a script may edit at any time."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from tevent._session.plan import Layer, Plan
from tevent.config._collection import (
    BUILT_IN_COLLECTIONS,
    CUSTOMARY_NAMES,
    OF_SCALARS,
    OPT_IN_PATTERNS,
    STOCK_PATTERNS,
    Collection,
    CollectionKeys,
    collection_names,
)
from tevent.config._selection import Selection, resolved
from tevent.config._snapshot import Snapshot
from tevent.config._spelling import did_you_mean
from tevent.exceptions import InvalidCollectionConfiguration, TeventWarning

_LAYER_TENSOR_NAME = re.compile(r"_(in|out)put_\d+$")
_OF_TRAINING = ("gradients", "activation_gradients", "updates", "optimizer_state")
_NEEDS = {
    CollectionKeys.OPTIMIZER_STATE: "; it needs an optimizer with state",
    CollectionKeys.UPDATES: "; it needs an update by an optimizer",
}


def _selects_nothing(collection: Collection) -> bool:
    return not (collection.include_regex or collection.tensor_names or collection.layers)


def _listings(documents: list[dict[str, Any]]) -> dict[str, tuple[list[str], set[str]]]:
    return {d["name"]: (d["tensor_names"], set(d["tensor_names"])) for d in documents}


class Settings(Protocol):
    """The attributes of a hook that say what to record."""

    collection_manager: Any
    include_collections: Any
    save_all: Any
    save_config: Any
    reduction_config: Any
    dry_run: bool
    config: dict[str, Any]
    tensorboard_dir: str | None
    loss_regex: ClassVar[str]


class Planner:
    """`layer_names` gives the names under which a framework's layer is recorded."""

    def __init__(self, settings: Settings, layer_names: Callable[[Any], list[str]]) -> None:
        self.settings, self._layer_names = settings, layer_names
        self.selection = Selection({}, ())
        self.gives_loss: Callable[[str], bool] = lambda prefix: False
        """Whether a layer's outputs, `<prefix>_<k>`, may be losses."""
        self.has_new_names = False
        """Whether `enrol` has added a name since the last call of `documents`."""
        self.layers: dict[str, Layer] = {}
        """What adapters know of the name of each layer, parameter and buffer, such as `fc1` and
        `Net_fc1.weight`. They fill it before `Session.replan`."""
        self.scalar_names: set[str] = set()
        """What `save_scalar` has stored, which no plan has seen."""
        self.snapshot = Snapshot()
        self._has_own_patterns = False
        self._plans: dict[tuple[int, frozenset[str]], Plan] = {}
        self._matched: set[str] = set()
        self._doubted: set[str] = set()
        self._unproven = 0
        self._enrolled: dict[tuple[str, tuple[str, ...]], None] = {}
        self._documents: list[dict[str, Any]] = []
        self._listed: dict[str, tuple[list[str], set[str]]] | None = None
        """Each document's `tensor_names`, also as a set. None if the documents are out of date."""

    def is_stale(self) -> bool:
        """Whether the script has edited the settings since the last `update`."""
        return self.snapshot.has_changed()

    def update(self) -> None:
        settings = self.settings
        collections = settings.collection_manager.collections
        included = collection_names([settings.include_collections, CollectionKeys.LOSSES])
        for name in (*included, CollectionKeys.DEFAULT, CollectionKeys.ALL):
            settings.collection_manager.get(name)
        if settings.save_all or CollectionKeys.ALL in included:
            collections[CollectionKeys.ALL].include(".*")
        snapshot = Snapshot(settings)
        save_config, reduction_config = settings.save_config, settings.reduction_config
        copies = {
            name: resolved(own, self._layer_patterns(own), save_config, reduction_config)
            for name, own in collections.items()
        }
        implied = collections.keys() - OPT_IN_PATTERNS.keys() if settings.save_all else set()
        draws_histograms = settings.tensorboard_dir is not None and not settings.dry_run
        self.selection = Selection(copies, {*included, *implied}, draws_histograms)
        self.gives_loss = functools.cache(self.selection.gives_loss)
        self._has_own_patterns = self._selects_single_tensors()
        self.snapshot, self._listed = snapshot, None
        self.forget_plans()
        named = set(included) | (collections.keys() - BUILT_IN_COLLECTIONS)
        named -= {CollectionKeys.LOSSES, CollectionKeys.ALL, *OF_SCALARS}
        awaited = (CUSTOMARY_NAMES - BUILT_IN_COLLECTIONS.keys()).intersection(included)
        selecting = (n for n in named if n in awaited or not _selects_nothing(collections[n]))
        self._unproven = self.selection.bits_of(selecting) & self.selection.active

    def _selects_single_tensors(self) -> bool:
        """The stock patterns treat all of a layer's inputs alike, and all of its outputs."""
        stock = {**BUILT_IN_COLLECTIONS, CollectionKeys.LOSSES: [self.settings.loss_regex]}
        patterns = set(STOCK_PATTERNS.values()).union(*stock.values())
        own = self.settings.collection_manager.collections
        return any(
            not patterns.issuperset(own[collection.name].include_regex)
            or any(map(_LAYER_TENSOR_NAME.search, collection.tensor_names))
            for collection in self.selection.named_by(self.selection.active)
        )

    def may_want_layer(self, name: str) -> bool:
        """Whether any step may want an input or output of the layer. May err towards yes."""
        probes = f"{name}_input_0", f"{name}_output_0"
        return self._has_own_patterns or any(map(self.selection.holding, probes))

    def enrol(self, tensor_name: str, collections: tuple[str, ...]) -> None:
        """Has the stored collections list a tensor that was saved into them by name."""
        if (tensor_name, collections) not in self._enrolled:
            self._enrolled[tensor_name, collections] = None
            self.has_new_names = True
            for name in collections:
                self.settings.collection_manager.get(name)
            self._list(tensor_name, collections)

    def _list(self, tensor_name: str, collections: tuple[str, ...]) -> None:
        for names, members in filter(None, map((self._listed or {}).get, collections)):
            if tensor_name not in members:
                members.add(tensor_name)
                names.append(tensor_name)

    def documents(self) -> list[dict[str, Any]]:
        """The collections as the run stores them. It is the same list until the settings change,
        and `enrol` appends to its `tensor_names`, so that a new name costs little."""
        self.has_new_names = False
        if self._listed is None:
            selection = self.selection
            active = {collection.name for collection in selection.named_by(selection.active)}
            fresh = [
                {**collection.to_json_dict(), "active": name in active}
                for name, collection in selection.collections.items()
            ]
            self._listed = _listings(fresh)
            for tensor_name, collections in list(self._enrolled):
                self._list(tensor_name, collections)
            if fresh == self._documents:
                self._listed = _listings(self._documents)
            else:
                self._documents = fresh
        return self._documents

    def _layer_patterns(self, collection: Collection) -> list[str]:
        return [
            rf"^{re.escape(name)}_{side}_\d+$"
            for layer, inputs, outputs in collection.layers
            for name in self._layer_names(layer)
            for side, wanted in (("input", inputs), ("output", outputs))
            if wanted
        ]

    def check(self, strict: bool) -> None:
        """Raises for a collection that selects nothing, or unless `strict` warns once."""
        collections = self.settings.collection_manager.collections
        filled = {*CUSTOMARY_NAMES, *(name for _, names in self._enrolled for name in names)}
        empty = [n for n, own in collections.items() if n not in filled and _selects_nothing(own)]
        for name in empty:
            valid = [other for other in {**collections, **STOCK_PATTERNS} if other not in empty]
            error = InvalidCollectionConfiguration(name, did_you_mean(name, valid))
            if strict:
                self._doubted.add(name)
                raise error
            self._doubt(name, str(error))

    def plan_of(self, due: int, thinned: frozenset[str] = frozenset()) -> Plan:
        if (plan := self._plans.get((due, thinned))) is None:
            plan = Plan(self.selection, due, self._matched, self.layers, thinned)
            self._plans[due, thinned] = plan
        return plan

    def excuse(self, *collections: str) -> None:
        """Spares collections the warning that they have matched nothing."""
        self._matched.update(collections)

    def has_matched(self, collection: str) -> bool:
        return collection in self._matched

    def forget_plans(self) -> None:
        """Lets go of the models' parameters, which `Plan.derived` may hold."""
        plans, self._plans = self._plans, {}
        for plan in list(plans.values()):
            plan.forget()

    def review(self, plan: Plan, has_trained: bool) -> None:
        """After a step: warns, once, of each collection that was due and has held no tensor."""
        bits = self._unproven & plan.due
        if bits and not has_trained:
            bits &= ~self.selection.bits_of(self.selection.collections.keys() & _OF_TRAINING)
        if bits:
            self._unproven &= ~bits
            scalars = set().union(*map(self.selection.membership.holders, list(self.scalar_names)))
            for collection in self.selection.named_by(bits):
                name = collection.name
                if name not in self._matched and name not in scalars:
                    self._doubt(name, f"collection {name!r} was due, but {self._lack(collection)}")

    def _lack(self, collection: Collection) -> str:
        name = collection.name
        if _selects_nothing(self.settings.collection_manager.collections.get(name, collection)):
            return "it has no patterns, and save_tensor() has put nothing into it so far"
        advice = _NEEDS.get(name, "")
        if name in OPT_IN_PATTERNS and not hasattr(self.settings, "register_optimizer"):
            advice = "; only the PyTorch hook fills it by itself"
        selectors = [*collection.include_regex, *sorted(collection.tensor_names)]
        more = f" or {len(selectors) - 10:,} more" if len(selectors) > 10 else ""
        return f"no tensor has matched {selectors[:10]}{more} so far{advice}"

    def _doubt(self, name: str, message: str) -> None:
        if name not in self._doubted:
            self._doubted.add(name)
            warnings.warn(message, TeventWarning, stacklevel=2)
