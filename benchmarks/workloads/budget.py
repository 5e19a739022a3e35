"""What `tevent.watch` adds to a whole run, from the call to the end of `close()`.

The slow store is a folder that takes and gives 1 MB/s in all, and answers after 20 ms."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterator
from typing import Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

from benchmarks import paired
from benchmarks.contenders import bare
from benchmarks.harness import Settings, scratch
from benchmarks.models import Training
from benchmarks.recorders import watched
from benchmarks.results import Report, estimate
from benchmarks.workloads import gluon
from benchmarks.workloads.training import preload, side

SECONDS, MOST_PERCENT = 2100, 3
MODELS = ["small", "mlp", "cnn", "transformer", "llama", *gluon.MODELS]
SIDES = {"default": {}, "behind a slow store": {"url": "slow://"}}
CONTROL = "bare again (the control)"
ALSO_SLOW = "small", "llama"  # they make the most rows: of losses, and of tensors


class SlowStore(LocalFileSystem):
    protocol, _line = "slow", threading.Lock()

    @classmethod
    def carry(cls, size: int) -> None:
        with cls._line:
            end = time.monotonic() + size / 1e6
            while (left := end - time.monotonic()) > 0:  # that clock stands still between turns
                time.sleep(left)

    @classmethod
    def _strip_protocol(cls, path: Any) -> str:
        return super()._strip_protocol(str(path).removeprefix("slow://"))

    def _open(self, path: str, mode: str = "rb", **_: Any) -> Any:
        time.sleep(0.02)
        return _SlowFile(self._strip_protocol(path), mode, fs=self)


class _SlowFile(LocalFileOpener):
    def write(self, data: Any) -> int:
        SlowStore.carry(memoryview(data).nbytes)
        return super().write(data)

    def read(self, *size: int) -> bytes:
        SlowStore.carry(len(data := super().read(*size)))
        return data


def recorded(training: Training, out: str, **arguments: Any) -> Iterator[paired.Job]:
    with watched(training.model, training.step, out, **arguments) as job:
        yield job


def measure(model: str, names: list[str], out: str, smoke: bool, **comparison: Any) -> Any:
    preload(model, "tevent._watch", "tevent.pytorch", "tevent.rules._run_check")
    fsspec.register_implementation("slow", SlowStore)
    sides = {n: side(functools.partial(recorded, **SIDES[n]), model, out, smoke) for n in names}
    sides[CONTROL] = side(bare, model, out, smoke)
    return paired.compare(side(bare, model, out, smoke), sides, **comparison)


def run(settings: Settings) -> Report:
    report, models = Report(), settings.models or MODELS[: settings.size(len(MODELS), 1)]
    plan = {model: list(SIDES) if model in ALSO_SLOW else ["default"] for model in models}
    share = (settings.seconds or SECONDS) / sum(2 + len(names) for names in plan.values())
    with scratch(settings.local_out) as out:
        for model, names in plan.items():
            arguments = {"model": model, "out": out, "margin": settings.margin}
            arguments["seconds"] = 0 if settings.smoke else share * (2 + len(names))
            arguments["whole_run"] = settings.run_seconds
            if model in gluon.MODELS:
                costs = settings.run_in("mxnet", gluon.measure_watch, **arguments)
            else:
                costs = settings.run_in(
                    None, measure, names=names, smoke=settings.smoke, **arguments
                )
            if not costs:
                continue
            figure = report.costs(model, costs)
            training = figure.beside["until the last step, %"] = {
                name: np.subtract(cost["wall"], cost["finishing"]).tolist()
                for name, cost in costs.items()
            }
            for name, percents in training.items():
                if name == CONTROL:
                    continue
                value, margin = estimate(percents)
                title = f"{model}, {name}: % added until the last step"
                report.target(title, value, at_most=MOST_PERCENT, margin=margin)
    return report
