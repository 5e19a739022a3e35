from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

class Stopwatch:
    catch_up: Callable[[], None] | None
    @property
    def seconds(self) -> float: ...
    def add(self, seconds: float) -> None: ...
    def timed(self, function: Callable[_P, _T]) -> Callable[_P, _T]: ...
