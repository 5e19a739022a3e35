from collections.abc import Callable
from typing import Any

from tevent.adapter import Request, Session

observers: list[Any]

def is_number(value: object) -> bool: ...
def compute(prefix: str, identify: Any, function: Any, args: Any, kwargs: Any) -> Any: ...

class BackwardRunner:
    def __init__(self, run: Callable[..., Any]) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class Shortcuts:
    def __init__(
        self,
        session: Session,
        model: Any,
        validation: Any,
        watch: Any,
        rates: list[Request],
        record_rates: Callable[[Any], None],
    ) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def updates(self, optimizer: Any) -> bool: ...
