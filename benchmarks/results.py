"""What a workload reports."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field


class WrongResult(Exception):
    """What was stored or computed is not right, so its time means nothing."""


def verify(condition: object, claim: str) -> None:
    if not condition:
        raise WrongResult(f"it is not so that {claim}")


@dataclass
class Figure:
    """Contenders side by side, in one unit."""

    title: str
    unit: str
    samples: dict[str, list[float]]

    def __getitem__(self, contender: str) -> float:
        return statistics.median(self.samples[contender])

    def __contains__(self, contender: str) -> bool:
        return contender in self.samples


@dataclass
class Target:
    title: str
    value: float
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )


@dataclass
class Report:
    figures: list[Figure] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)

    def figure(self, title: str, unit: str, samples: dict[str, Iterable[float]]) -> Figure:
        """Leaves out the contenders that did not run."""
        listed = {name: list(values) for name, values in samples.items()}
        figure = Figure(title, unit, {name: values for name, values in listed.items() if values})
        self.figures.append(figure)
        return figure

    def target(self, title: str, value: float, **bound: float) -> None:
        self.targets.append(Target(title, value, **bound))
