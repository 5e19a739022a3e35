"""What a workload reports."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


class WrongResult(Exception):
    """What was stored or computed is not right, so its time means nothing."""


def verify(condition: object, claim: str) -> None:
    if not condition:
        raise WrongResult(f"it is not so that {claim}")


# Student's t for 95%, from one degree of freedom on.
_T = 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262


def estimate(values: Sequence[float]) -> tuple[float, float]:
    """The mean without the highest and the lowest fifth, and half the width of its 95% interval
    (Yuen's). One value has an infinite interval."""
    ordered, cut = sorted(values), len(values) // 5
    kept = ordered[cut : len(ordered) - cut]
    freedom = len(kept) - 1
    if not freedom:
        return kept[0], math.inf
    t = _T[freedom - 1] if freedom <= len(_T) else 1.96 + 2.37 / freedom + 3.1 / freedom**2
    clipped = [kept[0]] * cut + kept + [kept[-1]] * cut
    squares = statistics.variance(clipped) * (len(clipped) - 1)
    return statistics.fmean(kept), t * math.sqrt(squares / freedom / len(kept))


@dataclass
class Figure:
    """Contenders side by side, in one unit."""

    title: str
    unit: str
    samples: dict[str, list[float]]
    beside: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """Further columns, each with samples for some of the contenders."""

    def __getitem__(self, contender: str) -> float:
        return estimate(self.samples[contender])[0]

    def margin(self, contender: str) -> float:
        return estimate(self.samples[contender])[1]

    def __contains__(self, contender: str) -> bool:
        return contender in self.samples


@dataclass
class Target:
    title: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    margin: float | None = None
    """Half the width of the value's 95% interval, where that is known."""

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
        listed = {name: list(map(float, values)) for name, values in samples.items()}
        figure = Figure(title, unit, {name: values for name, values in listed.items() if values})
        self.figures.append(figure)
        return figure

    def costs(self, title: str, costs: dict[str, dict[str, list[float]]]) -> Figure:
        """The figure of what `paired.compare` returned. The first contender gives the bare step."""
        step = 1000 * estimate(next(iter(costs.values()))["bare"])[0]
        wall = {name: cost["wall"] for name, cost in costs.items()}
        figure = self.figure(f"{title}: added to a step of {step:.3g} ms", "%", wall)
        for column, key in (("of that, finishing", "finishing"), ("CPU time, %", "cpu")):
            figure.beside[column] = {name: cost[key] for name, cost in costs.items()}
        if any(any(cost["reported"]) for cost in costs.values()):
            figure.beside["by its own account, %"] = {n: c["reported"] for n, c in costs.items()}
        return figure

    def target(self, title: str, value: float, **bound: float) -> None:
        self.targets.append(Target(title, value, **bound))
