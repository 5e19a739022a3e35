"""`tevent check` on a million rows, and what the same rules cost inside training."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence

import numpy as np

import tevent
from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.results import Report, verify
from tevent.exceptions import TeventWarning
from tevent.rules import Firing
from tevent.rules._run_check import DEFAULT_RULES, RunCheck, explain

LAYERS = 100
ROWS_PER_STEP = 2 * LAYERS + 1
INSIDE = ("ExplodingTensor", "LossSpike", "GradientSpike", "VanishingGradient")


def record(out_dir: str, steps: int, rules: Sequence[str] = ()) -> None:
    """Statistics of 100 weights and their gradients, and the loss. The last step holds a NaN."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2 * LAYERS, 64), np.float32)
    names = [f"{prefix}layer{n}.weight" for prefix in ("", "gradient/") for n in range(LAYERS)]
    tensors = dict(zip(names, values, strict=True))
    hook = tevent.Hook(
        out_dir,
        save_config=tevent.SaveConfig(save_interval=1),
        reduction_config=tevent.ReductionConfig(),
        include_collections=["weights", "gradients"],
        rules=[{"name": name, "action": lambda firing: None} for name in rules],
    )
    with warnings.catch_warnings(), hook:
        warnings.simplefilter("ignore", TeventWarning)  # a smoke run is too short for a baseline
        for step in range(steps):
            values += rng.standard_normal(values.shape, np.float32) / 1000
            values[-1, 0] = math.nan if step == steps - 1 else 0
            hook.begin_step()
            hook.save_tensors(tensors)
            hook.save_scalar("loss", (step + 1) ** -0.3 * rng.normal(1, 0.05))


def check(out_dir: str, steps: int, rules: Sequence[str]) -> None:
    found: list[Firing] = []
    RunCheck(tevent.create_trial(out_dir), rules, announce=found.append).poll()
    fired = [(firing.rule, firing.step) for firing in found]
    verify(fired == [("ExplodingTensor", steps - 1)], "the one NaN was found, and nothing else")


def diagnose(out_dir: str) -> None:
    verify("nonfinite" in explain(tevent.create_trial(out_dir)).kinds, "the NaN was found")


def read(out_dir: str, steps: int) -> None:
    verify(
        len(tevent.create_trial(out_dir).events()) == steps * ROWS_PER_STEP, "all rows were read"
    )


def run(settings: Settings) -> Report:
    report, steps = Report(), settings.size(5000, 3)
    with scratch(settings.local_out) as folder:
        record(out_dir := f"{folder}/run", steps)
        work = {
            "the diagnosis": functools.partial(diagnose, out_dir),
            "the default rules": functools.partial(check, out_dir, steps, DEFAULT_RULES),
            "ExplodingTensor": functools.partial(check, out_dir, steps, ["ExplodingTensor"]),
            "trial.events()": functools.partial(read, out_dir, steps),
        }
        times = in_turn({name: functools.partial(seconds, w) for name, w in work.items()}, 3)
    stored = report.figure(f"Open and check {steps * ROWS_PER_STEP:,} rows", "s", times)
    ratio = stored["the default rules"] / stored["trial.events()"]
    report.target("the default rules, over reading the rows", ratio, at_most=3)

    def per_step(rules: Sequence[str]) -> float:
        steps = settings.size(1000, 3)
        with scratch(settings.local_out) as folder:
            return 1000 * seconds(lambda: record(f"{folder}/run", steps, rules)) / steps

    choices = {"no rule": (), "ExplodingTensor": INSIDE[:1], "four rules": INSIDE}
    times = in_turn({name: functools.partial(per_step, r) for name, r in choices.items()}, 3)
    report.figure(f"Record a step of {ROWS_PER_STEP} rows, with rules in the hook", "ms", times)
    return report
