"""Keeping the values of 160 tensors, 104 MB, that change at each of 8 steps."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.models import Weights
from benchmarks.recorders import build_hook, open_trial
from benchmarks.results import Report, verify

STEPS, TENSORS = 8, 160


class Saving:
    """Every step's values exist beforehand, so no writer gains time while they are made."""

    def __init__(self, elements: int, out: str | None) -> None:
        torch.manual_seed(0)
        self.out = out
        self.steps = [[torch.randn(elements) for _ in range(TENSORS)] for _ in range(STEPS)]
        self.step_bytes = 4 * TENSORS * elements

    def each_step(self, save: Callable[[str, list[torch.Tensor]], object]) -> float:
        with scratch(self.out) as folder:
            return seconds(
                lambda: [save(f"{folder}/{n}", step) for n, step in enumerate(self.steps)]
            )

    def _hooked(self, library: str, out_dir: str) -> tuple[Any, Callable[[int], None]]:
        model = Weights(self.steps[0])
        parameters = list(model.parameters())
        hook = build_hook(library, "pytorch", out_dir, True, include_collections=["weights"])
        hook.register_module(model)

        def step(number: int) -> None:
            for parameter, values in zip(parameters, self.steps[number], strict=True):
                parameter.data = values
            model()

        return hook, step

    def _check(self, library: str, out_dir: str) -> None:
        trial = open_trial(library, out_dir)
        verify(len(trial.tensor_names()) == TENSORS, "every tensor was stored")
        for number, tensors in enumerate(self.steps):
            for index in (0, 19 * number + 7, TENSORS - 1):
                stored = trial.tensor(f"Weights_weight{index}").value(number)
                verify(np.array_equal(stored, tensors[index]), "the values came back")

    def until_closed(self, library: str) -> float:
        with scratch(self.out) as folder:
            hook, step = self._hooked(library, f"{folder}/run")
            time = seconds(lambda: ([step(number) for number in range(STEPS)], hook.close()))
            self._check(library, f"{folder}/run")
        return time

    def stall(self, library: str) -> float:
        """The writer catches up between steps, as it would during a real one."""
        with scratch(self.out) as folder:
            hook, step = self._hooked(library, f"{folder}/run")
            stalls = []
            for number in range(STEPS):
                stalls.append(seconds(lambda number=number: step(number)))
                if library == "tevent":
                    hook.flush()
            hook.close()
            self._check(library, f"{folder}/run")
        return statistics.median(stalls)

    def copy(self) -> float:
        warm = [np.ones(len(tensor), np.float32) for tensor in self.steps[0]]
        steps = [[tensor.numpy() for tensor in step] for step in self.steps]
        return statistics.median(seconds(lambda s=s: list(map(np.copyto, warm, s))) for s in steps)


def plain_write(path: str, tensors: list[torch.Tensor]) -> None:
    with open(path, "wb", buffering=0) as file:
        for tensor in tensors:
            file.write(tensor.numpy().data)


def upload(url: str, tensors: list[torch.Tensor]) -> None:
    """By the filesystem's own concurrent upload, in as many pieces as tevent sends."""
    import fsspec

    fs, path = fsspec.core.url_to_fs(url)
    groups = [tensors[start : start + TENSORS // 4] for start in range(0, TENSORS, TENSORS // 4)]
    fs.pipe({f"{path}-{n}": b"".join(t.numpy().data for t in g) for n, g in enumerate(groups)})


def with_smdebug(elements: int, out: str | None) -> dict[str, list[float]]:
    saving = Saving(elements, out)
    contenders = {
        "until closed": lambda: saving.until_closed("smdebug"),
        "stall": lambda: saving.stall("smdebug"),
    }
    return in_turn(contenders, 3)


def throughput(report: Report, saving: Saving, times: dict[str, list[float]], limit: str) -> None:
    gigabytes = STEPS * saving.step_bytes / 1e9
    rates = {name: gigabytes / np.array(values) for name, values in times.items()}
    rate = report.figure(f"Saving {gigabytes:.2f} GB, until the files are closed", "GB/s", rates)
    report.target(f"share of {limit}", rate["tevent"] / rate[limit], at_least=0.8)


def run_remote(settings: Settings) -> Report:
    saving, report = Saving(settings.size(162_500, 2000), settings.out), Report()
    contenders = {
        "fsspec's upload": lambda: saving.each_step(upload),
        "tevent": lambda: saving.until_closed("tevent"),
    }
    throughput(report, saving, in_turn(contenders, settings.size(5, 1)), "fsspec's upload")
    return report


def run(settings: Settings) -> Report:
    if settings.out != settings.local_out:
        return run_remote(settings)
    from safetensors.torch import save_file

    elements, rounds = settings.size(162_500, 2000), settings.size(9, 1)
    saving = Saving(elements, settings.out)
    times = in_turn(
        {
            "write()": lambda: saving.each_step(plain_write),
            "tevent": lambda: saving.until_closed("tevent"),
            "safetensors": lambda: saving.each_step(
                lambda path, step: save_file({str(n): t for n, t in enumerate(step)}, path)
            ),
            "torch.save": lambda: saving.each_step(lambda path, step: torch.save(step, path)),
        },
        rounds,
    )
    stalls = in_turn({"copy": saving.copy, "tevent": lambda: saving.stall("tevent")}, rounds)
    if peer := settings.run_in("smdebug", with_smdebug, elements=elements, out=settings.out):
        times["smdebug"], stalls["smdebug"] = peer["until closed"], peer["stall"]

    report = Report()
    throughput(report, saving, times, "write()")
    stall = report.figure(
        f"Training's wait for one step of {saving.step_bytes / 1e6:.0f} MB",
        "ms",
        {name: 1000 * np.array(values) for name, values in stalls.items()},
    )
    report.target("wait / copy into warm memory", stall["tevent"] / stall["copy"], at_most=1.5)
    return report
