"""smdebug's collections, and the kind of tensor that each name stands for."""

from __future__ import annotations

import json
import operator
import re

from tevent._smdebug_import.layout import Layout
from tevent.config._collection import Collection
from tevent.config._naming import is_loss
from tevent.exceptions import SMDebugError

_KIND_BY_NAME = {r"^scalar/": "scalar", r"^gradients?/": "gradient", r"_input_\d+$": "input"}
_KIND_BY_COLLECTION = {
    "gradients": "gradient",
    "losses": "loss",
    "inputs": "input",
    "outputs": "output",
    "optimizer_variables": "optimizer_state",
}


class Collections:
    """The collections of one worker. `problems` says which are missing or cannot be read."""

    def __init__(self, layout: Layout, worker: str) -> None:
        self.by_name: dict[str, Collection] = {}
        self.workers = 1
        """How many workers the job had."""
        self.problems: list[str] = []
        if not (path := layout.collections.get(worker)):
            lacking = "collections" if layout.steps[worker] else "files"
            self.problems.append(f"{worker} left no {lacking}")
            return
        content = layout.folder.read(path)
        try:
            document = json.loads(content)
            self.workers = operator.index(document["_meta"]["num_workers"])
            described = list(document["collections"].items())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self.problems.append(f"{path} is damaged, so its collections are lost: {error!r}")
            return
        for name, description in described:
            try:
                self.by_name[name] = Collection.from_dict(description)
            except SMDebugError as error:
                self.problems.append(f"{path}: the collection {name!r} is left out: {error}")

    def classify(self, name: str) -> tuple[str, bool]:
        """A tensor's kind, which smdebug does not store, and whether the tensor is a loss."""
        holders = {key for key, collection in self.by_name.items() if collection.matches(name)}
        kind = _kind(name, holders)
        return kind, "losses" in holders or is_loss(name, kind)


def _kind(name: str, collections: set[str]) -> str:
    for pattern, kind in _KIND_BY_NAME.items():
        if re.search(pattern, name):
            return kind
    for collection, kind in _KIND_BY_COLLECTION.items():
        if collection in collections:
            return kind
    if re.search(r"_output_\d+$", name):  # first, since `weights` also matches layers so named
        return "output"
    return "parameter" if collections & {"weights", "biases"} else "custom"
