"""What capture_on_nonfinite and rules add to a recorded training step, while nothing fires."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks import paired
from benchmarks.contenders import statistics
from benchmarks.harness import Settings, scratch
from benchmarks.models import Training
from benchmarks.results import Report, verify
from benchmarks.workloads.training import preload, side
from tevent.hook._rule_runner import RuleRunner
from tevent.pytorch._snapshots import Snapshots

SECONDS = 110
# The targets are random, so some gradients do fall under the default threshold.
RULES = ["ExplodingTensor", "VanishingGradient:threshold=1e-12", "GradientSpike"]


def watched(
    owner: type, method: str, training: Training, out: str, **options: Any
) -> Iterator[paired.Job]:
    """`statistics` with these options, whose proof of work is a call of that method."""
    original, calls = getattr(owner, method), []
    with mock.patch.object(owner, method, lambda *a, **k: calls.append(1) or original(*a, **k)):
        yield from statistics(training, out, **options)
    verify(len(calls) >= training.steps, f"{owner.__name__} ran at every step")


def measure(model: str, deadline: float, margin: float, out: str, smoke: bool) -> dict[str, Any]:
    preload(model, "tevent.trials", "tevent.rules")
    records = {
        "recording again (the control)": statistics,
        "capture_on_nonfinite": functools.partial(
            watched, Snapshots, "_called", capture_on_nonfinite=True
        ),
        "three rules": functools.partial(watched, RuleRunner, "check", rules=RULES),
    }
    sides = {name: side(record, model, out, smoke) for name, record in records.items()}
    allowed = 0 if smoke else max(deadline - time.monotonic(), 1)
    return paired.compare(side(statistics, model, out, smoke), sides, allowed, margin)


def run(settings: Settings) -> Report:
    report, models = Report(), settings.models or ["mlp" if settings.smoke else "transformer"]
    for model in models:
        deadline = time.monotonic() + (settings.seconds or SECONDS) / len(models)
        with scratch(settings.local_out) as out:
            arguments = {"margin": settings.margin, "out": out, "smoke": settings.smoke}
            costs = settings.run_in(None, measure, model=model, deadline=deadline, **arguments)
        figure, name = report.costs(f"{model}, recorded", costs), "capture_on_nonfinite"
        if model == "transformer":
            report.target(f"% added by {name}", figure[name], at_most=1, margin=figure.margin(name))
    return report
