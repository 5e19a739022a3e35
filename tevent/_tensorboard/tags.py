"""What a tensor becomes in TensorBoard, which follows from its collections."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from tevent.config._collection import BUILT_IN_COLLECTIONS, Collection, CollectionKeys
from tevent.config._membership import Membership
from tevent.trials._run import Run

_SCALAR_COLLECTIONS = {
    CollectionKeys.LOSSES,
    CollectionKeys.METRICS,
    CollectionKeys.SM_METRICS,
    "feature_importance",
    "average_shap",
}
_CATCH_ALL = (CollectionKeys.DEFAULT, CollectionKeys.ALL)


class Role(NamedTuple):
    """How a tensor is shown. `histogram_tag` is None if it gets no histogram."""

    is_scalar: bool
    is_loss: bool
    histogram_tag: str | None


class Roles:
    """What a run's collections say of each name. The conversions of all its writers share one."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.of = roles_in([])
        self.describes_batch = functools.cache(run.source.describes_batch)
        self._documents: list[dict[str, Any]] = []

    def update(self) -> None:
        if (documents := self.run.reader.collections()) != self._documents:
            self._documents, self.of = documents, roles_in(documents)
            self.describes_batch.cache_clear()


def roles_in(documents: list[dict[str, Any]]) -> Callable[[str], Role]:
    """A function from a tensor's name to its role, given every writer's stored collections."""
    collections = [
        # An inactive collection holds only the tensors that were saved into it by name.
        Collection.from_dict(d if d.get("active", True) else {**d, "include_regex": None})
        for d in documents
    ]
    draws = {collection.name: collection.save_histogram for collection in collections}
    return functools.cache(functools.partial(_role, Membership(collections), draws))


def _role(membership: Membership, draws: dict[str, bool], name: str) -> Role:
    wishes = {holder: draws[holder] for holder in membership.holders(name)}
    is_scalar = not _SCALAR_COLLECTIONS.isdisjoint(wishes)
    # The script's own collections name the tag first, and the catch-alls only what is left.
    holders = sorted(wishes.keys() - {*_CATCH_ALL}, key=lambda c: (c in BUILT_IN_COLLECTIONS, c))
    holders = holders or [c for c in _CATCH_ALL if c in wishes][:1] or [CollectionKeys.DEFAULT]
    willing = [c for c in holders if c not in _SCALAR_COLLECTIONS and wishes.get(c, True)]
    tag = f"{willing[0]}/{name}" if willing else None
    return Role(is_scalar, CollectionKeys.LOSSES in wishes, tag)
