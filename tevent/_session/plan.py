"""Turns the due collections into the core's requests, once for each combination of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from tevent._core.recorder import Request
from tevent.config._collection import CollectionKeys
from tevent.config._naming import HAND_SAVED_KINDS, is_loss
from tevent.config._selection import Selection

_T = TypeVar("_T")


class Plan:
    """For the steps at which one set of collections is due."""

    def __init__(self, selection: Selection, due: int, matched: set[str]) -> None:
        self._selection, self._matched = selection, matched
        self.due = due
        self._derived: tuple[object, Any] = (None, None)
        self._requests: dict[tuple[str, str, tuple[str, ...]], Request | None] = {}

    def request(self, name: str, kind: str, collections: tuple[str, ...] = ()) -> Request | None:
        """None if the tensor is not due, unless it is a loss, which is examined at every step. It
        belongs to `collections` whether they are active or not, except that `default` only takes
        in what no other collection holds."""
        key = name, kind, collections
        try:
            return self._requests[key]
        except KeyError:
            request = self._requests[key] = self._decide(*key)
            return request

    def excuse(self, collection: str) -> None:
        """It is empty for a known reason, and so is not reported as matching nothing."""
        self._matched.add(collection)

    def derived(self, version: object, derive: Callable[[], _T]) -> _T:
        """What an adapter makes of this plan, made anew when `version` is another object."""
        if self._derived[0] is not version:
            self._derived = version, derive()
        result: _T = self._derived[1]
        return result

    def _decide(self, name: str, kind: str, collections: tuple[str, ...]) -> Request | None:
        selection = self._selection
        holding = selection.holding(name)
        if not (holding and collections == (CollectionKeys.DEFAULT,)):
            holding |= selection.bits_of(collections)
        holders = {collection.name for collection in selection.named_by(holding)}
        self._matched.update(holders)
        loss = CollectionKeys.LOSSES in holders or is_loss(name, kind)
        if loss and kind == "output":
            kind = "loss"
        due = holding & self.due
        # The pattern of `losses` may also take in a parameter, which is not worth a look each step.
        if not (due or (loss and kind in ("loss", *HAND_SAVED_KINDS))):
            return None
        wanted = vars(selection.wanted(due or holding))
        return Request(name, kind, **wanted, replaces=kind == "gradient", loss=loss, due=bool(due))
