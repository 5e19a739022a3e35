from collections.abc import Callable
from typing import Any

import torch

from tevent.adapter import Request, Session

observers: list[Any]

def is_number(value: object) -> bool: ...
def report(losses: list[tuple[str, torch.Tensor, Any, Any]]) -> None: ...
def compute(prefix: str, module: Any, function: Any, args: Any, kwargs: Any) -> Any: ...
def run_backward(run: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any: ...

class Shortcuts:
    def __init__(
        self,
        session: Session,
        validation: Any,
        watch: Any,
        rates: list[Request],
        record_rates: Callable[[Any], None],
    ) -> None: ...
    def called(self) -> bool: ...
    def updates(self, optimizer: Any) -> bool: ...
