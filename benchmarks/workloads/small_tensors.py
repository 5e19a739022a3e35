"""Statistics of 200 parameters of 256 floats, where the cost is all per tensor."""

from __future__ import annotations

import torch

from benchmarks.harness import Settings, folder_bytes, in_turn, scratch, seconds
from benchmarks.models import Weights
from benchmarks.recorders import build_hook, open_trial, seven_torch_ops
from benchmarks.results import Report, verify

TENSORS, ELEMENTS = 200, 256


def record(library: str, out_dir: str, steps: int) -> float:
    """Seconds per tensor. The parameters drift, so that no row repeats another."""
    torch.manual_seed(0)
    values, drift = torch.randn(TENSORS, ELEMENTS), torch.randn(TENSORS, ELEMENTS) / 1000
    model = Weights(values)
    hook = build_hook(library, "pytorch", out_dir, include_collections=["weights"])
    hook.register_module(model)
    as_array, drift_array = values.numpy(), drift.numpy()

    def work() -> None:
        for _ in range(steps):
            as_array.__iadd__(drift_array)
            model()
        hook.close()

    time = seconds(work)
    trial = open_trial(library, out_dir)
    verify(len(trial.tensor_names()) == TENSORS, "every tensor was recorded")
    for index in (0, TENSORS - 1):
        tensor = trial.tensor(f"Weights_weight{index}")
        verify(tensor.steps() == list(range(steps)), "every step was recorded")
        verify(
            tensor.reduction_value(steps - 1, "max") == values[index].max().item(), "max is right"
        )
    return time / steps / TENSORS


def measure(library: str, steps: int, out: str | None) -> tuple[float, float]:
    with scratch(out) as folder:
        return record(library, f"{folder}/run", steps), folder_bytes(folder) / steps / TENSORS


def by_hand(steps: int) -> float:
    parameters = list(Weights(torch.randn(TENSORS, ELEMENTS)).parameters()) * steps
    return seconds(lambda: [seven_torch_ops(tensor) for tensor in parameters]) / len(parameters)


def run(settings: Settings) -> Report:
    sizes: dict[str, list[float]] = {"tevent": []}

    def with_tevent() -> float:
        time, size = measure("tevent", settings.size(1000, 3), settings.local_out)
        sizes["tevent"].append(size)
        return time

    contenders = {"tevent": with_tevent, "seven torch ops": lambda: by_hand(settings.size(50, 1))}
    times = in_turn(contenders, settings.size(9, 1))
    if peer := settings.run_in(
        "smdebug", measure, library="smdebug", steps=10, out=settings.local_out
    ):
        times["smdebug"], sizes["smdebug"] = [peer[0]], [peer[1]]

    report = Report()
    microseconds = {name: [1e6 * time for time in values] for name, values in times.items()}
    cost = report.figure("One small tensor, until the files are closed", "µs", microseconds)
    size = report.figure("One small tensor's statistics on disk", "bytes", sizes)
    report.target(
        "times faster than torch ops", cost["seven torch ops"] / cost["tevent"], at_least=15
    )
    report.target("bytes a row", size["tevent"], at_most=100)
    return report
