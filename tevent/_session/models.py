"""A list of a framework's objects that keeps none of them alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any


class WeakList:
    """The members that are still alive, in the order of their arrival."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()

    def append(self, member: Any) -> None:
        self._members[id(member)] = member

    def remove(self, member: Any) -> None:
        self._members.pop(id(member), None)

    def clear(self) -> None:
        self._members.clear()

    def __contains__(self, member: object) -> bool:
        return id(member) in self._members

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._members.values()))

    def __len__(self) -> int:
        return len(self._members)
