"""What the diagnosis returns, and the clues that it is made from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tevent.analysis._diagnosis.history import History, Moment
from tevent.analysis._diagnosis.sample import Curve
from tevent.analysis._diagnosis.tensors import Tensor
from tevent.trials._descriptions import counted
from tevent.trials._rows import Column

_MOST_POINTS = 200


@dataclass(frozen=True)
class Finding:
    """One fault of a run, from `tevent.diagnose`. `str()` gives its message and its advice.

    Attributes:
        kind: A stable name, such as `not_in_optimizer`.
        message: One sentence that says what was seen, where and when.
        advice: What to try.
        step: The global step at which it began, or at which a thinned record first shows it.
        train_step: The training iterations that were complete by then. None in a run from before
            that was recorded.
        tensor: The recorded name that shows it best, or None.
        module: The path of the layer that is at fault, or None.
        worker: The worker on which it was found.
        evidence: A series to plot: its `label`, and up to 200 `steps`, `train_steps` and `values`.
            `figures` has the numbers that the message quotes. It is all plain JSON.
        effects: The findings that follow from this one.
    """

    kind: str
    message: str
    advice: str
    step: int
    train_step: int | None
    tensor: str | None
    module: str | None
    worker: str | None
    evidence: dict[str, Any] = field(repr=False, hash=False)
    effects: tuple[Finding, ...] = ()

    def __str__(self) -> str:
        return f"{self.message} {self.advice}"


def from_json(document: dict[str, Any]) -> Finding:
    """The reverse of `dataclasses.asdict`."""
    return Finding(**{**document, "effects": tuple(map(from_json, document["effects"]))})


@dataclass(eq=False)
class Clue:
    """What one detector saw. One that `is_sure` is a fault by itself. Any other is merely unusual,
    and counts only if harm follows from it."""

    kind: str
    at: Moment
    message: str
    evidence: dict[str, Any]
    tensor: str | None = None
    module: str | None = None
    is_sure: bool = True
    worker: str | None = None
    until: int = 0
    """The last step at which it was seen, if it lasted."""
    shown_as: str | None = None
    """The kind that it is taken for, if no other clue explains it."""


def named(tensor: Tensor, among: Iterable[Tensor] = ()) -> str:
    """`layer fc1 (Linear)`, with `and 2 others` if `among` has tensors of other layers."""
    who = f"layer {tensor.owner}" if tensor.owner else "the model"
    who += f" ({tensor.layer_type})" * bool(tensor.layer_type)
    more = len({other.owner for other in among} - {tensor.owner})
    return f"{who} and {counted(more, 'other')}" if more else who


def series(
    history: History,
    label: str,
    values: Column | Curve,
    steps: Column | None = None,
    **figures: Any,
) -> dict[str, Any]:
    """Evidence, from a curve or a grid's column. Each span of a long one gives its extremes."""
    if isinstance(values, Curve):
        steps, values = values.steps, values.values
    known = np.isfinite(values)
    steps, values = (history.steps if steps is None else steps)[known], values[known]
    if len(values) > _MOST_POINTS:
        spans = np.array_split(np.arange(len(values)), _MOST_POINTS // 2)
        kept = np.unique([(s[values[s].argmin()], s[values[s].argmax()]) for s in spans])
        steps, values = steps[kept], values[kept]
    return {
        "label": label,
        "steps": steps.tolist(),
        "train_steps": history.train_steps(steps),
        "values": values.astype(float).tolist(),
        "figures": {key: float(x) if np.isfinite(x) else None for key, x in figures.items()},
    }
