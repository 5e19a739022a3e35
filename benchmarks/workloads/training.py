"""A transformer's training step, with statistics of every parameter, gradient and module output."""

from __future__ import annotations

import importlib
import statistics
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.models import VOCABULARY, transformer
from benchmarks.recorders import build_hook, open_trial, seven_torch_ops
from benchmarks.results import Report, verify


class Training:
    """Each contender trains one model for a stretch of steps, after one step that is not timed."""

    def __init__(self, steps: int, length: int, out: str | None, width: int = 256) -> None:
        torch.manual_seed(0)
        self.steps, self.out = steps, out
        self.model = transformer(width)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.shape = 8, length

    def step(self) -> None:
        tokens, targets = torch.randint(VOCABULARY, (2, *self.shape))
        self.optimizer.zero_grad()
        logits = self.model(tokens)
        nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        self.optimizer.step()

    def stretch(
        self, each: Callable[[], object] = int, finish: Callable[[], object] = int
    ) -> float:
        def work() -> None:
            for _ in range(self.steps):
                self.step()
                each()
            finish()

        self.step()
        return seconds(work) / self.steps

    def by_hand(self) -> float:
        def reduce_output(module: nn.Module, args: object, output: object) -> None:
            seven_torch_ops(output[0] if isinstance(output, tuple) else output)

        def reduce_parameters() -> None:
            for parameter in self.model.parameters():
                seven_torch_ops(parameter)
                seven_torch_ops(parameter.grad)

        handles = [module.register_forward_hook(reduce_output) for module in self.model.modules()]
        time = self.stretch(reduce_parameters)
        for handle in handles:
            handle.remove()
        return time

    def recorded(self, library: str, due: bool = True, **arguments: object) -> float:
        schedule = importlib.import_module(library).SaveConfig(save_interval=1 if due else 10**6)
        with scratch(self.out) as folder:
            hook = build_hook(
                library,
                "pytorch",
                f"{folder}/run",
                save_config=schedule,
                include_collections=["weights", "biases", "gradients"],
                include_regex=[r"_output_\d+$"],
                **arguments,
            )
            hook.register_module(self.model)
            time = self.stretch(finish=hook.close if due else int)
            if not due:
                hook.close()
            self.check(open_trial(library, f"{folder}/run"), due)
        return time

    def check(self, trial: object, due: bool) -> None:
        verify(len(trial.tensor_names()) == 141, "141 tensors were recorded")
        verify(
            trial.steps() == list(range(self.steps + 1 if due else 1)), "all due steps are there"
        )
        if due:
            stored = trial.tensor("gradient/Sequential_5.weight").reduction_value(self.steps, "l2")
            actual = self.model[5].weight.grad.double().norm().item()
            verify(abs(stored / actual - 1) < 1e-4, "the last gradient's norm is right")


def with_smdebug(steps: int, length: int, out: str | None, rounds: int) -> dict[str, list[float]]:
    """smdebug cannot be taken off a model, so each of its stretches gets a new one."""
    contenders = {
        "plain": lambda: Training(steps, length, out).stretch(),
        "smdebug": lambda: Training(steps, length, out).recorded("smdebug"),
    }
    return in_turn(contenders, rounds)


def added_percent(times: dict[str, list[float]], name: str) -> list[float]:
    return [100 * (own / plain - 1) for own, plain in zip(times[name], times["plain"], strict=True)]


def run(settings: Settings) -> Report:
    sizes = {
        "steps": settings.size(6, 1),
        "length": settings.size(128, 2),
        "out": settings.local_out,
    }
    training = Training(**sizes)
    times = in_turn(
        {
            "plain": training.stretch,
            "tevent": lambda: training.recorded("tevent"),
            "plain again (the noise)": training.stretch,
            "torch ops by hand": training.by_hand,
        },
        settings.size(30, 1),
    )
    peer = settings.run_in("smdebug", with_smdebug, **sizes, rounds=3)

    report = Report()
    added = {name: added_percent(times, name) for name in times if name != "plain"}
    step = 1000 * statistics.median(times["plain"])
    figure = report.figure(
        f"Time added to a step of {step:.0f} ms",
        "%",
        {**added, "smdebug": added_percent(peer, "smdebug") if peer else []},
    )
    report.target("% added at every step", figure["tevent"], at_most=5)

    # That noise is larger than the bound for steps that are not due. Their cost does not depend on
    # the tensors' sizes, so it is measured on the same layers shrunk to almost nothing.
    shrunk = Training(settings.size(20, 1), 1, settings.local_out, width=8)
    contenders = {"plain": shrunk.stretch, "idle": lambda: shrunk.recorded("tevent", due=False)}
    times = in_turn(contenders, settings.size(60, 1))
    idle = [1000 * (own - plain) for own, plain in zip(times["idle"], times["plain"], strict=True)]
    figure = report.figure("Time added to a step that is not due", "ms", {"tevent": idle})
    report.target("% added to steps that are not due", 100 * figure["tevent"] / step, at_most=0.5)
    return report
