"""Which collections hold a tensor, at a cost that does not grow with their number or size."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tevent.config._collection import Collection, selecting
from tevent.config._patterns import Patterns


class Membership:
    """An index of collections as they are now. Those of one name count as one."""

    def __init__(self, collections: Iterable[Collection] = ()) -> None:
        self._by_pattern: dict[str, set[str]] = defaultdict(set)
        self._by_name: dict[str, set[str]] = defaultdict(set)
        self.names: set[str] = set()
        for collection in collections:
            self.names.add(collection.name)
            for pattern in collection.include_regex:
                self._by_pattern[pattern].add(collection.name)
            self.add(collection.name, collection.tensor_names)
        self._patterns = Patterns(self._by_pattern)

    def add(self, collection: str, tensor_names: Iterable[str]) -> None:
        for name in tensor_names:
            self._by_name[name].add(collection)

    def holders(self, tensor_name: str) -> set[str]:
        """The names of the collections whose `matches` is true."""
        found = map(self._by_pattern.__getitem__, selecting(self._patterns, tensor_name))
        return set(self._by_name.get(tensor_name, ())).union(*found)


class StoredMembership:
    """Keeps up with a run's stored collections, to which its hook may still be adding names."""

    def __init__(self) -> None:
        self._documents: Sequence[Mapping[str, Any]] = ()
        self._counts: list[int] = []
        self._membership = Membership()

    def of(self, documents: Sequence[Mapping[str, Any]]) -> Membership:
        counts = [len(document.get("tensor_names") or ()) for document in documents]
        if len(counts) != len(self._counts) or any(
            map(operator.is_not, documents, self._documents)
        ):
            self._membership = Membership(map(Collection.from_dict, documents))
        elif counts != self._counts:
            for document, known in zip(documents, self._counts, strict=True):
                self._membership.add(document["name"], document["tensor_names"][known:])
        self._documents, self._counts = documents, counts
        return self._membership
