"""Intercepts a function by giving it other code."""

from __future__ import annotations

import inspect
import types
from typing import Any

from tevent.pytorch._compiling import never_a_frame


class CodeSwap:
    """Leaves the function the same object. A wrapper would be missed by a script that has imported
    the name, and by the tables of TorchScript, of the compiler and of tensor subclasses."""

    stand_in = "def {name}(*args, _tevent, **kwargs): return _tevent.call(*args, **kwargs)"

    def __init__(self, function: Any) -> None:
        self._function, self._listeners = function, set[int]()
        own = self.own = types.FunctionType(function.__code__, function.__globals__)
        own.__defaults__, own.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        own.__annotations__, own.__qualname__ = function.__annotations__, function.__qualname__

    def add(self, listener: object) -> None:
        self._listeners.add(id(listener))
        function, made = self._function, dict[str, Any]()
        name, arguments = function.__name__, ", ".join(inspect.getargs(self.own.__code__).args)
        exec(
            compile(self.stand_in.format(name=name, arguments=arguments), "<tevent>", "exec"), made
        )
        function.__code__, function.__wrapped__ = never_a_frame(made[name]).__code__, self.own
        function.__kwdefaults__ = {"_tevent": self}

    def discard(self, listener: object) -> None:
        self._listeners.discard(id(listener))
        if not self._listeners:
            function = self._function
            function.__code__, function.__kwdefaults__ = self.own.__code__, self.own.__kwdefaults__
            del function.__wrapped__
