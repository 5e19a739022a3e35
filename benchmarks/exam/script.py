"""An ordinary training script, with a switch at each point where a case may depart from it."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tevent
from benchmarks.exam.subject import Subject
from benchmarks.exam.tasks import Batch


@dataclass(frozen=True)
class Recording:
    folder: Path
    budgeted: bool


def watching(models: Any, recording: Recording | None, **options: Any) -> Any:
    if recording is None:
        return contextlib.nullcontext()
    if not recording.budgeted:
        options["budget"] = None
    return tevent.watch(models, out_dir=recording.folder, **options)


@dataclass
class Curves:
    """What the script measured itself. Harm and health are judged on these alone."""

    chance: float
    train: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)
    probe: list[float] = field(default_factory=list)  # what a case chose to follow
    final: float = math.nan  # the true validation loss, taken after the recording
    drift: float = 0.0  # between replicas, as a share of the weights' norm


class Script:
    def __init__(self, subject: Subject, seed: int) -> None:
        torch.manual_seed(seed)
        self.subject, self.seed, self.random = subject, seed, random.Random(seed)
        self.model, self.task, self.head = subject.build(), subject.task, subject.layers[-1]
        self.steps, self.batch, self.rate = subject.steps, subject.batch, subject.rate
        self.validate_every = self.random.choice([25, 30, 40])
        self.validates = True
        self.true_loss = F.mse_loss if subject.regression else F.cross_entropy
        module = nn.MSELoss() if subject.regression else nn.CrossEntropyLoss()
        self.criterion: Callable[..., Tensor] = self.random.choice([module, self.true_loss])
        self.penalty: Callable[[Tensor], Tensor] | None = None
        self.forward: Callable[[Tensor], Tensor] = self.model
        self.to_scores: Callable[[Tensor], Tensor] = lambda output: output
        self.feed: Callable[[Batch], Batch] = lambda batch: batch
        self.groups: Callable[[], list[dict[str, Any]]] = lambda: [{"params": self.parameters()}]
        self.make_optimizers = lambda: [subject.optimizer(self.groups(), lr=self.rate)]
        self.schedule: Callable[[int], float] = lambda step: 1.0
        self.before_step: Callable[[], object] = lambda: None
        self.after_step: Callable[[], object] = lambda: None
        self.probe: Callable[[], float] | None = None
        self.around_validation: Callable[[], Any] = contextlib.nullcontext
        self.train_mode: Callable[[], object] = self.model.train
        self.eval_mode: Callable[[], object] = self.model.eval
        self.clears_until = self.updates_until = math.inf
        self.set_to_none, self.micro_batches = True, 1
        self.clip: float | None = None
        self.autocast: torch.dtype | None = None
        self.dtype = torch.float32
        self.scaler = torch.amp.GradScaler("cpu", enabled=False)
        self.rank = self.step = 0

    def parameters(self) -> list[nn.Parameter]:
        return list(self.model.parameters())

    def layer(self, path: str) -> Any:
        return self.model.get_submodule(path)

    def log_uniform(self, low: float, high: float) -> float:
        return low * (high / low) ** self.random.random()

    def midway(self, low: float = 0.12, high: float = 0.45) -> int:
        return round(self.steps * self.random.uniform(low, high))

    def start_or_midway(self) -> int:
        return self.random.choice([0, self.midway()])

    def batches(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(self.seed + self.rank)
        while True:
            for rows in torch.randperm(len(self.task.x), generator=generator).split(self.batch):
                if len(rows) > 1 or self.batch == 1:  # BatchNorm refuses a last batch of one
                    yield self.feed((self.task.x[rows], self.task.y[rows]))

    def predict(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            output = self.forward(x.to(self.dtype) if x.is_floating_point() else x)
        return output.float().flatten(0, -2)

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        output = self.predict(x)
        loss = self.criterion(output, y if y.is_floating_point() else y.flatten())
        return loss + self.penalty(output) if self.penalty and output.requires_grad else loss

    @torch.no_grad()
    def validate(self) -> float:
        self.eval_mode()
        with self.around_validation():
            halves = zip(self.task.val_x.chunk(2), self.task.val_y.chunk(2), strict=True)
            loss = sum(self.loss(x, y).item() for x, y in halves) / 2
        self.train_mode()
        return loss

    @torch.no_grad()
    def true_validation_loss(self) -> float:
        self.model.eval()
        scores, y = self.to_scores(self.predict(self.task.val_x)), self.task.val_y
        return self.true_loss(scores, y if y.is_floating_point() else y.flatten()).item()

    def update(self, optimizers: list[torch.optim.Optimizer], batches: Iterator[Batch]) -> float:
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                factor = group.get("schedule", self.schedule)(self.step)
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
            if self.step < self.clears_until:
                optimizer.zero_grad(self.set_to_none)
        total = 0.0
        for _ in range(self.micro_batches):
            loss = self.loss(*next(batches))
            if self.micro_batches > 1:
                loss = loss / self.micro_batches
            self.scaler.scale(loss).backward()
            total += loss.item()
        if self.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        if self.step < self.updates_until:
            for optimizer in optimizers:
                self.scaler.step(optimizer)
            self.scaler.update()
        return total

    def run(self, recording: Recording | None = None, **options: Any) -> Curves:
        torch.manual_seed(self.seed + self.rank)
        curves, batches = Curves(self.task.chance), self.batches()
        optimizers = self.make_optimizers()
        with watching(self.model, recording, **options):
            self.train_mode()
            for step in range(self.steps):
                self.step = step
                self.before_step()
                curves.train.append(self.update(optimizers, batches))
                self.after_step()
                if self.probe:
                    curves.probe.append(self.probe())
                done = step + 1
                if self.validates and (done % self.validate_every == 0 or done == self.steps):
                    curves.validation[done] = self.validate()
        curves.final = self.true_validation_loss()
        return curves
