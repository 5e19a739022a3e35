"""Tells which gradient is whose, in what `grad`, `value_and_grad` or a `GradOperation` computed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mindspore import Tensor

from tevent.exceptions import SMDebugValueError


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def paired(owners: Any, gradients: Any) -> list[tuple[Any, Any]]:
    """Each argument is one tensor or a sequence of them."""
    owners, gradients = _items(owners), _items(gradients)
    expected, found = ([getattr(t, "shape", None) for t in side] for side in (owners, gradients))
    if expected != found:
        raise SMDebugValueError(
            f"gradients of shapes {found!s:.200} do not fit tensors of shapes {expected!s:.200}"
        )
    return list(zip(owners, gradients, strict=True))


@dataclass
class BackwardPass:
    operation: Any
    weights: Any
    positions: Any
    arguments: list[Any]
    """Positional, then keyword, then the output's gradient if the operation takes one."""
    result: Any

    @property
    def _has_inputs(self) -> bool:
        by_position = getattr(self.operation, "get_by_position", False)
        return self.operation.get_all or by_position or not self.operation.get_by_list

    def of_weights(self) -> list[tuple[Any, Any]]:
        if not self.operation.get_by_list:
            return []
        if self.weights is None:
            raise SMDebugValueError("its GradOperation was given no list of weights")
        return paired(self.weights, self.result[1] if self._has_inputs else self.result)

    def of_inputs(self) -> list[tuple[int, Any, Any]]:
        """The position, the argument and its gradient. Only tensors have one."""
        if not self._has_inputs:
            return []
        count = len(self.arguments) - self.operation.sens_param
        asked = range(count) if self.operation.get_all else _items(self.positions)
        positions = [p for p in asked if p < count and isinstance(self.arguments[p], Tensor)]
        gradients = self.result[0] if self.operation.get_by_list else self.result
        pairs = paired([self.arguments[p] for p in positions], gradients)
        return [(position, *pair) for position, pair in zip(positions, pairs, strict=True)]
