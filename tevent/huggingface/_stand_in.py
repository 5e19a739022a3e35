"""Watches the calls of a method that takes no hooks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any


class StandIn:
    """Takes the place of one object's method, and hands `around` that method and its arguments."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._shadowed = weakref.ref(owner), name, vars(owner).get(name)
        self.around: Callable[..., Any] | None = around
        setattr(owner, name, self)

    @property
    def __wrapped__(self) -> Any:
        return self._shadowed or getattr(type(self._owner()), self._name).__get__(self._owner())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around:
            return self.around(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def remove(self) -> None:
        self.around, owner = None, self._owner()  # another may have wrapped it since
        if owner is not None and vars(owner).get(self._name) is self:
            delattr(owner, self._name)
            if self._shadowed:
                setattr(owner, self._name, self._shadowed)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner runs as if it had never been watched."""
        if self._shadowed:
            return functools.partial, (self._shadowed,)
        return functools.partial, (getattr(type(self._owner()), self._name), self._owner())
