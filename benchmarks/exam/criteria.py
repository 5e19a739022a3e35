"""Whether a run is healthy, or harmed against its twin, by the script's own curves."""

from __future__ import annotations

import math
from collections.abc import Iterable
from statistics import fmean, median, pstdev

from benchmarks.exam.script import Curves


def clearly_above(loss: float, reference: float, chance: float) -> bool:
    """Not finite, or higher by a tenth, and by a twentieth of what the reference gained."""
    return not loss - reference <= max(0.1 * reference, 0.05 * (chance - reference))


def worse(run: Curves, twin: Curves) -> bool:
    return clearly_above(run.final, twin.final, twin.chance)


def spiked(run: Curves, twin: Curves, onset: int) -> bool:
    """Within 10 steps, the loss passes the twin's by half, and by 6 of its standard deviations."""
    usual = twin.train[max(0, onset - 10) : onset + 10]
    limit = max(1.5 * median(usual), median(usual) + 6 * pstdev(usual))
    return any(not loss <= limit for loss in run.train[onset : onset + 10])


def diverged(run: Curves) -> bool:
    """The training loss ends at over twice that of chance, or is not finite."""
    return not fmean(run.train[-20:]) <= 2 * run.chance


def overfitted(run: Curves) -> bool:
    losses = list(run.validation.values())
    return bool(losses) and clearly_above(losses[-1], min(losses), run.chance)


def healthy(run: Curves) -> bool:
    """It beats chance by a fifth, does not overfit, and never falls back to where it began."""
    if not all(map(math.isfinite, run.train)):
        return False
    means = [fmean(run.train[i : i + 10]) for i in range(0, len(run.train) - 9, 10)]
    relapsed = max(means[1:]) > 1.5 * max(means[0], run.chance)
    return run.final < 0.8 * run.chance and not overfitted(run) and not relapsed


def first(conditions: Iterable[bool], default: int) -> int:
    return next((step for step, holds in enumerate(conditions) if holds), default)
