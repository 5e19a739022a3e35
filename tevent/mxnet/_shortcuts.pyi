from collections.abc import Callable
from typing import Any

from tevent.adapter import Request, Session

_Function = Callable[..., Any]

class Shortcuts:
    def __init__(
        self,
        session: Session,
        blocks: Any,
        gradients: Any,
        model: Any,
        tap: Any,
        losses: dict[int, Any],
        trainer: Any,
        rate: Request,
    ) -> None: ...

def is_sum_of(head: int, losses: list[Any]) -> bool: ...
def deactivate() -> None: ...
def call_block(block: Any, otherwise: _Function, forward: _Function, *args: Any) -> Any: ...
def before_loss(scope: Any, function: _Function, otherwise: _Function) -> _Function: ...
def before_backward(function: _Function, otherwise: _Function) -> _Function: ...
def before_step(function: _Function, otherwise: _Function) -> _Function: ...
def before_update(function: _Function, otherwise: _Function) -> _Function: ...
