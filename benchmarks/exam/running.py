"""Runs one case of one model, in this process or on several ranks, and labels it."""

from __future__ import annotations

import contextlib
import importlib
import io
import multiprocessing
import os
import pickle
import random
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.exam import criteria, faults, healthy  # noqa: F401 (they fill CASES)
from benchmarks.exam.cases import CASES, Answer, Case
from benchmarks.exam.games import GAMES
from benchmarks.exam.labels import Label
from benchmarks.exam.script import Curves, Recording, Script
from benchmarks.exam.subject import Subject
from benchmarks.exam.surgery import with_activations


def subjects(part: str) -> dict[str, Subject]:
    module = importlib.import_module(f"benchmarks.exam.{part.replace('-', '_')}")
    return {subject.name: subject for subject in module.SUBJECTS}


def number(*names: object) -> int:
    return zlib.crc32(repr(names).encode())


@dataclass(frozen=True)
class Run:
    part: str
    model: str
    case: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.model}-{self.case}-{self.seed}"

    @property
    def budgeted(self) -> bool:
        """Alternates by seed, and from one model to the next."""
        index = list(subjects(self.part)).index(self.model)
        return bool((self.seed + index + number(self.case)) % 2)

    def label(self, **fields: object) -> Label:
        return Label(self.part, self.model, self.case, self.seed, self.budgeted, **fields)


def prepare(run: Run, planted: bool) -> tuple[Script, Answer | None]:
    case, rank = CASES[run.case], dist.get_rank() if dist.is_initialized() else 0
    # A model's faults share their seed, and so their twins.
    seed = number(run.model, run.seed, case.faulty or case.name)
    s = Script(subjects(run.part)[run.model], seed)
    s.rank = rank
    if case.setting:
        case.setting(s)
    s.random = random.Random(number(run.name))
    s.validates = case.ranks > 1 or s.random.random() < 0.85
    return s, case.apply(s) if planted else None


def train(run: Run, recording: Recording | None, twin: Curves | None) -> Curves | Label:
    """Without a recording, trains the twin and returns its curves."""
    s, answer = prepare(run, planted=recording is not None)
    if dist.is_initialized():
        curves = s.run(recording, include_workers="all")
        own = torch.cat([parameter.detach().flatten() for parameter in s.parameters()])
        dist.all_gather(replicas := [own.clone() for _ in range(dist.get_world_size())], own)
        curves.drift = max(((other - own).norm() / own.norm()).item() for other in replicas)
    else:
        curves = s.run(recording)
    if recording is None:
        return curves
    figures = f"validation loss {curves.final:.3g}, chance {curves.chance:.3g}"
    if answer is None or twin is None:
        return run.label(faulty=False, counts=criteria.healthy(curves), detail=figures)
    counts = answer.harmed(curves, twin)
    start, end = answer.window(curves) if counts and answer.window else (answer.onset,) * 2
    return run.label(
        faulty=True,
        counts=counts,
        kinds=f"{answer.kinds} {answer.if_diverged * criteria.diverged(curves)}".split(),
        modules=with_activations(s, answer.modules) if answer.modules else [],
        worker=answer.worker,
        window=(start, end),
        detail=f"{answer.detail}; {figures}, twin {twin.final:.3g}".removeprefix("; "),
    )


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides what `watch` prints, which includes its findings, and PyTorch's warnings."""
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def as_rank(rank: int, folder: Path, run: Run, *arguments: object) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    size = CASES[run.case].ranks
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=size)
    with quietly():
        result = train(run, *arguments)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    dist.destroy_process_group()


def launch(run: Run, recording: Recording | None, twin: Curves | None = None) -> Curves | Label:
    if (ranks := CASES[run.case].ranks) == 1:
        return train(run, recording, twin)
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo", "tevent.pytorch"])
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder), run, recording, twin
        torch.multiprocessing.start_processes(as_rank, arguments, ranks, start_method="forkserver")
        return pickle.loads(Path(folder, "result").read_bytes())


@cache
def cached_twin(run: Run) -> Curves:
    return launch(run, None)


def twin_of(run: Run, case: Case) -> Curves:
    alike = next(c for c in CASES.values() if c.faulty and c.setting is case.setting)
    return cached_twin(Run(run.part, run.model, alike.name, run.seed))


def record(run: Run, folder: Path) -> Label:
    recording = Recording(folder, run.budgeted)
    if run.case in GAMES:
        return run.label(faulty=False, counts=GAMES[run.case](number(run.name), recording))
    case = CASES[run.case]
    return launch(run, recording, twin_of(run, case) if case.faulty else None)
