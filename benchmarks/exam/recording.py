"""Chooses the runs of a part, and records those that a folder still lacks."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks.exam import labels
from benchmarks.exam.cases import CASES
from benchmarks.exam.games import GAMES
from benchmarks.exam.running import Run, quietly, record, subjects

SEEDS = {"tuning": (1, 2), "held-out": (2, 3)}  # how many, of odd healthy cases and of the rest


def plan(part: str, models: Sequence[str], cases: Sequence[str], seeds: Sequence[int]) -> list[Run]:
    """All of one seed come before the next. An empty filter takes the part's own choice."""
    known = subjects(part)
    for chosen, names in (models, list(known)), (cases, [*CASES, *GAMES]):
        if unknown := set(chosen) - set(names):
            raise ValueError(f"no {', '.join(sorted(unknown))}: choose from {', '.join(names)}")

    def cases_of(index: int, model: str, seed: int) -> Iterator[str]:
        for name in cases or [*CASES, *GAMES]:
            case = CASES.get(name)
            if not seeds and seed >= SEEDS[part][name == "plain" or bool(case and case.faulty)]:
                continue
            # Ranks are slow, so the models take turns.
            if case and case.ranks > 1 and not cases and (index + seed) % 4:
                continue
            if case is None or case.fits(known[model]):
                yield name

    return [
        Run(part, model, name, seed)
        for seed in seeds or range(max(SEEDS[part]))
        for index, model in enumerate(known)
        if not models or model in models
        for name in cases_of(index, model, seed)
    ]


def record_all(runs: Sequence[Run], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for done, run in enumerate(runs, 1):
        folder, start = out / run.name, time.perf_counter()
        if folder.with_suffix(".json").exists():
            continue
        shutil.rmtree(folder, ignore_errors=True)  # what an interrupted recording left
        with quietly():
            label = record(run, folder)
        if not label.counts:
            shutil.rmtree(folder)
        labels.write(label, folder)
        verdict = "kept" if label.counts else "dropped"
        took = time.perf_counter() - start
        print(f"{done}/{len(runs)} {run.name}: {verdict}, {took:.1f} s; {label.detail}", flush=True)
