"""Holds the findings of `tevent.diagnose` against the labels."""

from __future__ import annotations

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tevent
from benchmarks.exam import labels
from benchmarks.exam.labels import Label

TOLERANCE = 10  # train steps


@dataclass(frozen=True)
class Said:
    kind: str
    module: str | None
    train_step: int | None
    worker: str | None
    message: str


@dataclass(frozen=True)
class Grade:
    folder: Path
    label: Label
    findings: list[Said]

    @property
    def mistakes(self) -> list[str]:
        """What is wrong with the diagnosis; nothing if it is right."""
        label = self.label
        if not label.faulty:
            return ["false alarm"] if self.findings else []
        if not self.findings:
            return ["not noticed"]
        said, (start, end) = self.findings[0], label.window
        right = {
            "kind": said.kind in label.kinds,
            "module": not label.modules or any(near(said.module, m) for m in label.modules),
            "worker": label.worker in (None, said.worker),
            "step": said.train_step in range(start - TOLERANCE, end + TOLERANCE + 1),
        }
        return [f"wrong {what}" for what, holds in right.items() if not holds]


def near(said: str | None, true: str) -> bool:
    """The module itself, a part of it, or its parent. The whole model is no place."""
    return bool(said) and (f"{said}.".startswith(f"{true}.") or said == true.rpartition(".")[0])


def diagnose(folder: Path) -> list[Said]:
    found = tevent.diagnose(str(folder))
    return [Said(f.kind, f.module, f.train_step, f.worker, f.message) for f in found]


def grade(out: Path, jobs: int = 1, cases: Sequence[str] = ()) -> list[Grade]:
    """Gives a dropped run no findings."""
    runs = {f: label for f, label in labels.read(out).items() if not cases or label.case in cases}
    kept = [folder for folder, label in runs.items() if label.counts]
    if jobs == 1:
        found = list(map(diagnose, kept))
    else:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            found = list(pool.map(diagnose, kept, chunksize=4))
    findings = dict(zip(kept, found, strict=True))
    return [Grade(folder, label, findings.get(folder, [])) for folder, label in runs.items()]
