from collections.abc import Callable
from typing import Any

from tevent._session.plan import Plan
from tevent._session.session import Session

def record_layer(session: Session, plan: Plan, prefix: str, kind: str, nested: Any) -> None: ...

class LayerCallback:
    has_more_to_do: bool
    def __init__(
        self,
        session: Session,
        prefix: str,
        kind: str,
        has_gradients: Callable[[], bool],
        backward_pass: Callable[[], int],
        otherwise: Callable[[Any, Any], None],
    ) -> None: ...
    def __call__(self, args: Any, rest: Any) -> None: ...
