"""Intercepts a function of a framework that has no hook of its own for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Patch:
    """Wraps one function for as long as it has listeners, once for all hooks.

    Args:
        owner: The class, module or object that holds the function.
        name: The function's name there.
        around: Called in its place, with the listeners, the function and the arguments. A subclass
            may override `wrapped` instead.

    Example:
        >>> import types
        >>> engine = types.SimpleNamespace(run=lambda: 1)
        >>> patch = Patch(engine, "run", lambda listeners, run: run() + len(listeners))
        >>> patch.add("a listener")
        >>> engine.run()
        2
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any] | None = None) -> None:
        self._owner, self._name, self._around = owner, name, around
        self._wrapper: Any = None
        self._listeners: tuple[object, ...] = ()

    def wrapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What takes the function's place.

        Args:
            function: The one that is there now.
        """
        around = self._around
        assert around

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(self._listeners, function, *args, **kwargs)

        return wrapper

    def add(self, listener: object) -> None:
        """Wraps the function, unless it is wrapped already.

        Args:
            listener: Anything. A repeat does nothing.
        """
        if listener not in self._listeners:
            self._listeners += (listener,)
        if self._wrapper is None:
            function = getattr(self._owner, self._name)
            wrapper = functools.update_wrapper(self.wrapped(function), function)
            self._wrapper, self._was_inherited = wrapper, self._name not in vars(self._owner)
            setattr(self._owner, self._name, wrapper)

    def discard(self, listener: object) -> None:
        """Restores the function after the last listener, unless others have wrapped it since.

        Args:
            listener: What `add` was given.
        """
        self._listeners = tuple(each for each in self._listeners if each is not listener)
        if not self._listeners and getattr(self._owner, self._name) is self._wrapper:
            if self._was_inherited:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._wrapper.__wrapped__)
            self._wrapper = None
