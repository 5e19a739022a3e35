"""The HTML report of 1,000 tensors by 10,000 steps, one of which spikes once."""

from __future__ import annotations

from pathlib import Path

import numpy as np

import tevent
from benchmarks import browser
from benchmarks.harness import Settings, scratch, seconds
from benchmarks.process_memory import peak_megabytes, reset_peak
from benchmarks.results import Report, verify
from tevent._core.recorder import Request
from tevent.report import write_report

SPIKE, SPIKY = 1e6, "layer3_output_0"
_READ = ["name", "step", "numel", "nan_count", "zero_count", "mean", "std", "min", "max"]


def record(out_dir: str, tensors: int, steps: int) -> None:
    """The spike comes at a third of the run, and a NaN at its last step."""
    layers, rng = range(tensors // 2), np.random.default_rng(0)
    requests = [Request(f"layer{n}_output_0", "output") for n in layers]
    requests += [Request(f"gradient/Net_layer{n}.weight", "gradient") for n in reversed(layers)]
    sizes = np.exp(np.cumsum(rng.normal(0, 0.1, (tensors, 1)), 0))
    values = np.empty((tensors, 8))
    rows = list(values)
    with tevent.Hook(out_dir, on_error="raise") as hook:
        for step in range(steps):
            hook.begin_step()
            values[:] = rng.standard_normal(values.shape) * sizes
            if step == steps // 3:
                values[3, 0] = SPIKE
            if step == steps - 1:
                values[-1, 0] = np.nan
            for request, row in zip(requests, rows, strict=True):
                hook.session.sink.record(request, row)
            hook.save_scalar("loss", (1 + rng.random()) / (1 + step) ** 0.5)


def write(out_dir: str, page: str) -> dict[str, float]:
    before = reset_peak()
    time = seconds(lambda: write_report(tevent.create_trial(out_dir), page))
    memory = peak_megabytes() - before
    scanning = seconds(lambda: sum(map(len, tevent.create_trial(out_dir)._run.reader.scan(_READ))))
    return {"time": time, "memory": memory, "scanning": scanning}


def run(settings: Settings) -> Report:
    report = Report()
    with scratch(settings.local_out) as folder:
        record(f"{folder}/run", settings.size(1000, 10), settings.size(10_000, 10))
        page = Path(folder, "report.html")
        cost = settings.run_in(None, write, out_dir=f"{folder}/run", page=str(page))
        times = {"writing it": [cost["time"]], "only reading the columns": [cost["scanning"]]}
        report.figure("The report", "s", times)
        report.figure("Memory for that", "MB", {"tevent": [cost["memory"]]})
        report.target("MB of HTML", page.stat().st_size / 1e6, at_most=15)
        if browser.is_installed() and not settings.smoke:
            with browser.chromium() as driver:
                opening = [browser.open_page(driver, page) for _ in range(3)]
                highest = f"return Math.max(...tensors.get('{SPIKY}')[0].maxHigh)"
                verify(driver.execute_script(highest) == SPIKE, "the page holds the spike")
            report.figure("Opening it, until every chart is drawn", "s", {"Chromium": opening})
    return report
