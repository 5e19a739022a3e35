"""`tevent.diagnose` on ten million rows: of many layers, of few, and of a loss alone."""

from __future__ import annotations

import numpy as np

import tevent
from benchmarks.harness import Settings, scratch, seconds
from benchmarks.process_memory import peak_megabytes
from benchmarks.results import Report, verify
from tevent._core.recorder import Request

LAYERS = (1000, 25, 0)
_PREFIXES = {"parameter": "", "gradient": "gradient/", "update": "update/"}


def record(out_dir: str, layers: int, steps: int) -> None:
    """Each layer has a weight, its gradient and update, and an output. At two thirds of the run
    the loss spikes, in a step that no power of two divides."""
    rng, requests = np.random.default_rng(0), []
    for kind, prefix in _PREFIXES.items():
        names = ((f"{prefix}Net_fc{n}.weight", f"fc{n}") for n in range(layers))
        requests += [Request(name, kind, layer=own, layer_type="Linear") for name, own in names]
    for n in range(layers):
        requests.append(Request(f"fc{n}_output_0", "output", layer=f"fc{n}", layer_type="Linear"))
    values = np.zeros((4, layers, 4, 4))
    values[0] = rng.standard_normal(values[0].shape) / 2
    rows = list(values.reshape(-1, 4, 4))
    losses = (1 + rng.random(steps) / 10) * (1 + 1 / (1 + 50 * np.arange(steps) / steps))
    losses[spike_of(steps) :][:5] = 50
    with tevent.Hook(out_dir, on_error="raise") as hook:
        for loss in losses.tolist():
            hook.begin_step()
            if layers:
                values[0] += values[2]
                values[1:] = rng.standard_normal(values[1:].shape)
                values[2] *= 1e-4
                hook.session.sink.record_many(requests, rows)
            hook.save_scalar("loss", loss)
            hook.save_scalar("learning_rate", 1e-3)


def spike_of(steps: int) -> int:
    return 2 * steps // 3 | 1


def diagnose(out_dir: str, steps: int) -> dict[str, float]:
    found: list[tevent.analysis.Finding] = []
    time = seconds(lambda: found.extend(tevent.diagnose(out_dir)))
    places = [(finding.kind, finding.step) for finding in found]
    verify(places == [("loss_spike", spike_of(steps))], f"the spike alone is found, in {places}")
    memory, reader = peak_megabytes(), tevent.create_trial(out_dir)._run.reader
    columns = ["name", "step", "numel", "nan_count", "zero_count", "mean", "std", "min", "max"]
    return {
        "time": time,
        "memory": memory,
        "scan": seconds(lambda: [*map(len, reader.scan(columns))]),
    }


def run(settings: Settings) -> Report:
    report, rows = Report(), settings.size(10_000_000, 10_000)
    for layers in LAYERS[settings.smoke :]:
        steps = rows // (4 * layers + 2)
        with scratch(settings.local_out) as folder:
            record(f"{folder}/run", layers, steps)
            cost = settings.run_in(None, diagnose, out_dir=f"{folder}/run", steps=steps)
        title = f"{layers:,} layers for {steps:,} steps"
        report.figure(title, "s", {"diagnose": [cost["time"]], "reading 9 columns": [cost["scan"]]})
        report.target(f"{title}: seconds", cost["time"], at_most=10)
        report.target(f"{title}: MB of the whole process", cost["memory"], at_most=500)
    return report
