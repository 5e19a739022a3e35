"""Intercepts one method of one object."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Tap:
    """Until it is removed, `owner.<name>(*args)` gives `around(method, *args)`.

    Unlike Gluon's forward hooks, a tap sees a call that raises, and draws no warning from
    `hybridize()`. Taps may be stacked, and removed in any order.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name, self._attributes = owner, name, vars(owner)
        self._around: Callable[..., Any] | None = around
        self._method = getattr(owner, name)
        self._hidden = vars(owner).get(name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self._method(*args, **kwargs)
        method = functools.partial(self._method, **kwargs) if kwargs else self._method
        return self._around(method, *args)

    def lift(self) -> bool:
        """Takes it off until `restore`, unless it is one of a stack. Returns whether it has."""
        if is_alone := self._hidden is None and self._attributes.get(self._name) is self:
            del self._attributes[self._name]
        return is_alone

    def restore(self) -> None:
        if self._around is not None:
            self._attributes.setdefault(self._name, self)

    def remove(self) -> None:
        self._around = None
        attributes = self._attributes
        while isinstance(top := attributes.get(self._name), Tap) and top._around is None:
            if top._hidden is None:
                del attributes[self._name]
            else:
                attributes[self._name] = top._hidden

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets its own plain method, which does not refer to tevent."""
        if self._hidden is not None:
            return functools.partial, (self._hidden,)
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)
