"""What capture_on_nonfinite and rules add to the training workload, while nothing fires."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Iterator
from unittest import mock

from benchmarks.harness import Settings, in_turn, seconds
from benchmarks.results import Report, verify
from benchmarks.workloads.training import Training
from tevent.hook._rule_runner import RuleRunner
from tevent.pytorch._snapshots import Snapshots

# The targets are random, so some gradients do fall under the default threshold.
RULES = ["ExplodingTensor", "VanishingGradient:threshold=1e-12", "GradientSpike"]


@contextlib.contextmanager
def timed(owner: type, *methods: str) -> Iterator[list[float]]:
    """The durations of the calls of methods that return nothing."""
    durations: list[float] = []

    def timing(method: object) -> object:
        return lambda *args, **kwargs: durations.append(
            seconds(functools.partial(method, *args, **kwargs))
        )

    with mock.patch.multiple(owner, **{name: timing(getattr(owner, name)) for name in methods}):
        yield durations


def run(settings: Settings) -> Report:
    training = Training(settings.size(30, 12), settings.size(128, 2), settings.local_out)
    inside: dict[str, list[float]] = {"capture_on_nonfinite": [], "three rules": []}

    def stretch(name: str, timer: contextlib.AbstractContextManager, **arguments: object) -> float:
        with timer as durations:
            time = training.recorded("tevent", **arguments)
        verify(len(durations) > training.steps, f"{name} ran at every step")
        inside[name].append(sum(durations) / (training.steps + 1))
        return time

    times = in_turn(
        {
            "recording": lambda: training.recorded("tevent"),
            "recording again (the noise)": lambda: training.recorded("tevent"),
            "capture_on_nonfinite": lambda: stretch(
                "capture_on_nonfinite",
                timed(Snapshots, "_called", "_returned"),
                capture_on_nonfinite=True,
            ),
            "three rules": lambda: stretch("three rules", timed(RuleRunner, "check"), rules=RULES),
        },
        settings.size(7, 1),
    )

    report, base = Report(), times.pop("recording")
    step = statistics.median(base)
    report.figure(
        f"Time added to a recorded step of {1000 * step:.0f} ms",
        "%",
        {
            n: [100 * (t / b - 1) for t, b in zip(own, base, strict=True)]
            for n, own in times.items()
        },
    )
    # That noise is as large as the bound, so the target is for the time spent in their own code.
    figure = report.figure(
        "Share of the step spent in each",
        "%",
        {name: [100 * time / step for time in own[1:]] for name, own in inside.items()},
    )
    report.target("% spent on capture_on_nonfinite", figure["capture_on_nonfinite"], at_most=1)
    return report
