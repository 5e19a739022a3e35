from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from tevent.adapter import Request

SYMBOLS: tuple[str, ...]

class Reading:
    @property
    def requests(self) -> list[Request]: ...
    def mean(self, waits: bool) -> float | None: ...
    def copy_again(self, arrays: list[Any]) -> bool: ...
    def take_handles(self) -> list[int]: ...
    def samples(self) -> list[Any]: ...

def deliver(
    readings: deque[Reading],
    recorder: object,
    on_error: Callable[[str, Exception], object],
    waits: bool,
    add_seconds: Callable[[float], object],
) -> list[Reading]: ...
def bind(addresses: Iterable[int]) -> None: ...
def queue(
    requests: list[Request],
    arrays: list[Any],
    stride_of: Callable[[int], int] | None = None,
    earlier: Reading | None = None,
    is_wanted: Callable[[list[Any], list[Any], bool], bool] | None = None,
    copies: bool = False,
) -> Reading | None: ...
