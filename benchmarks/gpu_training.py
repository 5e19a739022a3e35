"""What recording adds to GPT-2's training on a GPU. Each turn is a run with a hook of its own."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

import tevent
from benchmarks.gpu_kernel import finished
from benchmarks.gpu_model import Gpt
from benchmarks.harness import in_turn, scratch
from benchmarks.recorders import build_hook
from benchmarks.results import Figure, Report, verify
from tevent.pytorch._devices import choice_for

BARE = "no hook"


class Training:
    def __init__(self, device: torch.device, batch: int, *sizes: int) -> None:
        with device:
            self.device, self.model = device, Gpt(*sizes)
            self.tokens = torch.randint(self.model.vocabulary, (batch, self.model.context + 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.parameters = len(list(self.model.parameters()))

    def step(self, waits: bool) -> None:
        with torch.autocast(self.device.type, torch.bfloat16):
            loss = self.model(self.tokens)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if waits:
            loss.item()

    def seconds(self, steps: int, waits: bool) -> float:
        return finished(self.device, functools.partial(self.step, waits), steps)

    def hook(self, out_dir: str) -> Any:
        hook = build_hook(
            "tevent",
            "pytorch",
            out_dir,
            include_collections=["weights", "biases", "gradients", "default"],
            include_regex=r"^blocks\.\d+_output_0$",
            on_error="raise",
        )
        hook.register_module(self.model)
        return hook

    def watch(self, out_dir: str, **arguments: Any) -> Any:
        return tevent.watch(self.model, out_dir=out_dir, on_error="raise", **arguments)

    def watch_portably(self, out_dir: str) -> Any:
        with mock.patch.dict(os.environ, TEVENT_DEVICE_PATH="portable"):
            choice_for.cache_clear()
            choice_for(self.device)
        return self.watch(out_dir)


def _compare(
    report: Report,
    title: str,
    training: Training,
    hooks: dict[str, Callable[[str], Any]],
    waits: bool,
    warm_up: int,
    steps: int,
    rounds: int,
) -> Figure:
    beside: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def turn(name: str) -> float:
        with scratch() as folder, contextlib.redirect_stderr(io.StringIO()):
            with hooks[name](f"{folder}/run") as hook:
                for _ in range(warm_up):
                    training.step(waits)
                before = hook.session.stopwatch.seconds
                taken = training.seconds(steps, waits)
                in_hook = hook.session.stopwatch.seconds - before
            choice_for.cache_clear()
            rows = tevent.create_trial(f"{folder}/run").events(columns=["kind", "l2"])
        kinds, total = rows["kind"].to_pylist(), warm_up + steps
        saved = kinds.count("gradient") / training.parameters
        verify(rows["l2"].null_count == 0, "every row has statistics")
        verify(saved == total or hook.session.budget, "every gradient has its row")
        verify(kinds.count("loss") == total or name.startswith("Hook"), "every loss has its row")
        beside["the script's time in the hook, ms a step"][name].append(1e3 * in_hook / steps)
        beside["rows a step"][name].append(rows.num_rows / total)
        return taken

    turns = {name: functools.partial(turn, name) for name in hooks}
    times = in_turn({BARE: lambda: training.seconds(steps, waits), **turns}, rounds)
    bare = np.array(times.pop(BARE))
    waiting = "with" if waits else "without"
    figure = report.figure(
        f"{title}, {waiting} loss.item(): added to a step of {1e3 * np.median(bare):.3g} ms",
        "%",
        {name: 100 * (np.array(values) / bare - 1) for name, values in times.items()},
    )
    figure.beside = {c: {n: v[1:] for n, v in values.items()} for c, values in beside.items()}
    return figure


def _gpt(device: torch.device, smoke: bool) -> Training:
    return Training(device, 1, 2, 16, 2, 8, 50) if smoke else Training(device, 8)


def measure_steps(report: Report, device: torch.device, smoke: bool) -> None:
    """The cost of a step at which all is recorded."""
    training, chosen = _gpt(device, smoke), "Hook: parameters, gradients, blocks' outputs"
    hooks = {
        chosen: training.hook,
        "watch(budget=None)": functools.partial(training.watch, budget=None),
    }
    for waits in False, True:
        lengths = (1, 2, 1) if smoke else (3, 20, 5)
        figure = _compare(report, "GPT-2 small", training, hooks, waits, *lengths)
        title = f"% added to a step{', with loss.item()' if waits else ''}"
        report.target(title, figure[chosen], at_most=2, margin=figure.margin(chosen))


def measure_budget(report: Report, device: torch.device, smoke: bool) -> None:
    """The cost of `watch`, from a run's first step to its last."""
    large = _gpt(device, smoke)
    small = large if smoke else Training(device, 8, 2, 128, 2, 128, 1024)
    for title, training, hooks in (
        (
            "GPT-2 small",
            large,
            {"watch()": large.watch, "on the portable path": large.watch_portably},
        ),
        ("Two narrow blocks", small, {"watch()": small.watch}),
    ):
        training.seconds(3, True)
        steps, rounds = (2, 1) if smoke else (round(5 / training.seconds(10, True)), 3)
        figure = _compare(report, f"{title}, for 5 s", training, hooks, True, 0, steps, rounds)
        margin = figure.margin("watch()")
        report.target(f"% added by watch(): {title}", figure["watch()"], at_most=3, margin=margin)
