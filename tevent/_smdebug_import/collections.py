"""smdebug's collections, and the kind of tensor that each name stands for."""

from __future__ import annotations

import json
import operator
import re

from tevent.config._collection import Collection
from tevent.config._naming import is_loss
from tevent.exceptions import SMDebugError

_KIND_BY_NAME = {
    "scalar": re.compile(r"^scalar/"),
    "gradient": re.compile(r"^gradients?/"),
    "input": re.compile(r"_input_\d+$"),
}
_KIND_BY_COLLECTION = {
    "gradients": "gradient",
    "losses": "loss",
    "inputs": "input",
    "outputs": "output",
    "optimizer_variables": "optimizer_state",
}
_LAYER_OUTPUT = re.compile(r"_output_\d+$")


class Collections:
    """The collections of one worker. `problems` names those that cannot be read."""

    def __init__(self, path: str, content: bytes | None) -> None:
        self.by_name: dict[str, Collection] = {}
        self.workers = 1
        """How many workers the job had."""
        self.problems: list[str] = []
        if content is None:
            return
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

    def kind_of(self, name: str) -> str:
        """smdebug stores no kind, so it is inferred from the name and the collections."""
        for kind, pattern in _KIND_BY_NAME.items():
            if pattern.search(name):
                return kind
        for collection, kind in _KIND_BY_COLLECTION.items():
            if self._holds(collection, name):
                return kind
        if _LAYER_OUTPUT.search(name):  # first, since `weights` also matches layers so named
            return "output"
        return (
            "parameter" if self._holds("weights", name) or self._holds("biases", name) else "custom"
        )

    def holds_loss(self, name: str) -> bool:
        return self._holds("losses", name) or is_loss(name, self.kind_of(name))

    def _holds(self, collection: str, name: str) -> bool:
        return collection in self.by_name and self.by_name[collection].matches(name)
