"""One kept tensor out of a run of 5 GB, which is in the page cache, beside a plain read."""

from __future__ import annotations

import itertools
import random

import numpy as np

import tevent
from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.results import Report, verify
from tevent.trials import Tensor


def compare(tensor: Tensor, values: np.ndarray, steps: int, folder: str) -> dict[str, list[float]]:
    """Each step is read once, in a random order."""
    for step in range(steps):
        values.tofile(f"{folder}/{step}")
    ours, theirs = itertools.tee(random.Random(0).sample(range(steps), steps))

    def read() -> float:
        step, found = next(ours), []
        time = seconds(lambda: found.append(tensor.value(step)))
        values[0] = step
        verify(np.array_equal(found[0], values), "the values came back")
        return 1000 * time

    def plain() -> float:
        return 1000 * seconds(lambda: np.fromfile(f"{folder}/{next(theirs)}", np.float32))

    return in_turn({"plain read": plain, "tevent": read}, steps - 1)


def run(settings: Settings) -> Report:
    steps = settings.size(42, 2)
    rng, report = np.random.default_rng(0), Report()
    tensors = {
        f"layer{n}": rng.random(settings.size(162_500, 2000), np.float32) for n in range(160)
    }
    tensors["embedding"] = rng.random(settings.size(4_000_000, 5000), np.float32)

    with scratch(settings.local_out) as folder:
        with tevent.Hook(f"{folder}/run", save_config=tevent.SaveConfig(save_interval=1)) as hook:
            for step in range(steps):
                hook.begin_step()
                for values in tensors.values():
                    values[0] = step
                hook.save_tensors(tensors)
        trial = tevent.create_trial(f"{folder}/run")

        for name in ("layer77", "embedding"):
            size = f"{tensors[name].nbytes / 1e6:.2g} MB"
            times = compare(trial.tensor(name), tensors[name], steps, folder)
            figure = report.figure(f"Read one tensor of {size}", "ms", times)
            report.target(f"ms for {size}", figure["tevent"], at_most=2 * figure["plain read"] + 1)
    return report
