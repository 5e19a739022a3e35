"""What a case is, and the lists that the cases enter themselves in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.exam.criteria import worse
from benchmarks.exam.script import Curves, Script
from benchmarks.exam.subject import Subject


@dataclass
class Answer:
    """What a fault's first finding should say, and how the fault is known to have done harm."""

    kinds: str  # separated by spaces
    onset: int = 0
    modules: Sequence[str] = ()  # none where the fault has no place
    worker: str | None = None
    harmed: Callable[[Curves, Curves], bool] = worse
    window: Callable[[Curves], tuple[int, int]] | None = None  # of a gradual fault
    if_diverged: str = ""  # further kinds, right only if the loss did diverge
    detail: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    apply: Callable[[Script], Any]
    faulty: bool
    fits: Callable[[Subject], object] = lambda subject: True
    setting: Callable[[Script], None] | None = None  # what a fault shares with its twin
    ranks: int = 1


CASES: dict[str, Case] = {}


def case(faulty: bool, **options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enter(apply: Callable[..., Any]) -> Callable[..., Any]:
        CASES[apply.__name__] = Case(apply.__name__, apply, faulty, **options)
        return apply

    return enter
