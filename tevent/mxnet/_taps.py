"""Intercepts one method of one object, or a function that a shortcut stands before."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tevent.adapter import Patch

_Function = Callable[..., Any]


class QuickPatch(Patch):
    """`before(function, the usual wrapper)` gives what takes the function's place."""

    def __init__(self, owner: object, name: str, around: _Function, before: _Function) -> None:
        super().__init__(owner, name, around)
        self._before = before

    def wrapped(self, function: _Function) -> _Function:
        quick: _Function = self._before(function, super().wrapped(function))
        return quick


class Tap:
    """Until it is removed, `owner.<name>(*args)` gives `around(method, *args)`.

    Unlike Gluon's forward hooks, a tap sees a call that raises, and draws no warning from
    `hybridize()`. Taps may be stacked, and removed in any order.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self.name, self.attributes = owner, name, vars(owner)
        self._around: Callable[..., Any] | None = around
        self.method = getattr(owner, name)
        self.kept: object = None
        """Anything that is to live as long as the tap."""
        self._hidden = vars(owner).get(name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.method(*args, **kwargs)
        method = functools.partial(self.method, **kwargs) if kwargs else self.method
        return self._around(method, *args)

    def lift(self) -> bool:
        """Takes it off until `restore`, unless another lies on it. Returns whether it has."""
        if is_on_top := self.attributes.get(self.name) is self:
            self.attributes[self.name] = self.method
        return is_on_top

    def restore(self) -> None:
        self.attributes[self.name] = self
        if self._around is None:
            self.remove()

    def remove(self) -> None:
        self._around = None
        attributes = self.attributes
        while isinstance(top := attributes.get(self.name), Tap) and top._around is None:
            if top._hidden is None:
                del attributes[self.name]
            else:
                attributes[self.name] = top._hidden

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets its own plain method, which does not refer to tevent."""
        if self._hidden is not None:
            return functools.partial, (self._hidden,)
        return functools.partial, (getattr(type(self._owner), self.name), self._owner)
