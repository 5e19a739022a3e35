"""The bytes that a row takes in events/, when `tevent.watch` records training with its defaults."""

from __future__ import annotations

import pyarrow.parquet as pq
import torch

import tevent
from benchmarks.harness import Settings, folder_bytes, scratch
from benchmarks.models import Training
from benchmarks.results import Report, verify

MOST_BYTES = 40
# The steps to train for: first with every step recorded, then under the default budget.
STEPS = {
    "small": (1000, 10_000),
    "small-bf16": (1000, 10_000),
    "cnn": (200, 600),
    "cnn-bf16": (200, 600),
    "transformer": (120, 400),
    "transformer-bf16": (120, 400),
    "deep": (30, 120),
}
SHORT_STEPS = 3, 30, 300


def training_of(model: str) -> Training:
    """A row's size hardly depends on the batch's, so batches are small. "deep" has 2,000 names."""
    training = Training("narrow" if model == "deep" else model, smoke=True)
    if model == "deep":
        for _ in range(40):
            block = torch.nn.TransformerEncoderLayer(8, 4, 24, 0.0, batch_first=True)
            training.model.insert(1, block)
        training.optimizer = torch.optim.AdamW(training.model.parameters())
    return training


def measure(model: str, steps: int, out: str | None, **options: None) -> tuple[float, int]:
    """Returns the bytes for each row, and the number of rows."""
    training = training_of(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(training.optimizer, steps)
    with scratch(out) as folder:
        with tevent.watch(training.model, out_dir=folder, **options):
            for _ in range(steps):
                training.step()
                schedule.step()
        rows = pq.read_table(f"{folder}/events", columns=["step", "kind"]).to_pydict()
        verify(len(set(rows["step"])) >= steps, "every step has a row")
        verify("gradient" in rows["kind"], "gradients were recorded")
        return folder_bytes(f"{folder}/events") / len(rows["step"]), len(rows["step"])


def run(settings: Settings) -> Report:
    report, out = Report(), settings.local_out
    steps = {"small": (3, 3)} if settings.smoke else STEPS

    def add(title: str, found: dict[str, tuple[float, int]]) -> float:
        figure = report.figure(title, "bytes a row", {name: at[:1] for name, at in found.items()})
        figure.beside["rows"] = {name: [rows] for name, (_, rows) in found.items()}
        return max(size for size, _ in found.values())

    whole = {model: measure(model, n, out, budget=None) for model, (n, _) in steps.items()}
    report.target("bytes a row, every step", add("Every step", whole), at_most=MOST_BYTES)
    thinned = {model: measure(model, n, out) for model, (_, n) in steps.items()}
    report.target("bytes a row, default budget", add("Default budget", thinned), at_most=MOST_BYTES)
    short = SHORT_STEPS[: settings.size(len(SHORT_STEPS), 1)]
    add("Short runs of small", {f"{n} steps": measure("small", n, out, budget=None) for n in short})
    return report
