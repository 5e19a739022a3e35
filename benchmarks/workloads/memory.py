"""The whole process's peak memory over a million steps, and when the store cannot keep up."""

from __future__ import annotations

import os
import threading
import time

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import tevent
from benchmarks.harness import Settings, scratch
from benchmarks.process_memory import peak_megabytes, reset_peak
from benchmarks.results import Report, verify

CAP = 128 << 20
EVERY_STEP = tevent.SaveConfig(save_interval=1)


class SlowDisk(LocalFileSystem):
    """100 MB/s, shared by all threads."""

    protocol = "slow"
    _turn = threading.Lock()

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return LocalFileSystem._strip_protocol(path.removeprefix("slow://"))

    def mv(self, source: str, target: str, **options: object) -> None:
        with self._turn:
            time.sleep(os.path.getsize(source) / 100e6)
        super().mv(source, target, **options)


def long_run(steps: int, out: str | None) -> list[float]:
    """The peak within each quarter of the steps, the last with `close()`."""
    values, peaks = np.ones(256, np.float32), []
    with scratch(out) as folder:
        statistics_only = tevent.ReductionConfig()
        hook = tevent.Hook(
            folder, save_config=EVERY_STEP, reduction_config=statistics_only, max_buffer_bytes=CAP
        )
        for quarter in range(4):
            reset_peak()
            for step in range(steps // 4):
                hook.begin_step()
                values[0] = step
                hook.save_scalar("loss", 1 / (step + 1))
                for name in ("a", "b", "c", "d", "e", "f", "g"):
                    hook.save_tensor(name, values)
            if quarter == 3:
                hook.close()
            peaks.append(peak_megabytes())
        verify(len(tevent.create_trial(folder).tensor("g").steps()) == steps, "no step was lost")
    return peaks


def slow_store(steps: int, out: str | None) -> float:
    fsspec.register_implementation("slow", SlowDisk)
    values = np.ones(1 << 20, np.float32)
    with scratch(out) as folder:
        with tevent.Hook(f"slow://{folder}", save_config=EVERY_STEP, max_buffer_bytes=CAP) as hook:
            for step in range(steps):
                hook.begin_step()
                values[0] = step
                hook.save_tensor("x", values)
        peak = peak_megabytes()
        tensor = tevent.create_trial(folder).tensor("x")
        verify(all(tensor.value(step)[0] == step for step in range(steps)), "no value was lost")
    return peak


def run(settings: Settings) -> Report:
    out, steps = settings.local_out, settings.size(1_000_000, 40)
    quarters = settings.run_in(None, long_run, steps=steps, out=out)
    slow = settings.run_in(None, slow_store, steps=settings.size(250, 2), out=out)

    report = Report()
    peaks = {f"quarter {n} of {steps:,} steps": [peak] for n, peak in enumerate(quarters, 1)}
    title = f"Peak memory of the process, with a cap of {CAP / 1e6:.0f} MB"
    report.figure(title, "MB", {**peaks, "1 GB into a store of 100 MB/s": [slow]})
    report.target("last quarter's peak / second's", quarters[3] / quarters[1], at_most=1.1)
    report.target("MB over the cap, long run", max(quarters) - CAP / 1e6, at_most=150)
    report.target("MB over the cap, slow store", slow - CAP / 1e6, at_most=150)
    return report
