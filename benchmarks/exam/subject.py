"""A model with its task and its recipe, and the places where a fault can be planted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from benchmarks.exam.tasks import Task


@dataclass(frozen=True)
class Subject:
    name: str
    build: Callable[[], nn.Module]
    make_task: Callable[[], Task]
    optimizer: Callable[..., torch.optim.Optimizer]
    rate: float
    layers: tuple[str, ...]  # with weights, from the input to the head
    cuts: tuple[str, ...]  # modules whose input carries the whole signal
    rectified: tuple[str, ...] = ()  # layers before a ReLU
    squashed: tuple[str, ...] = ()  # layers before, or with, a tanh or a sigmoid
    normed: tuple[str, ...] = ()  # layers whose output is next normalised
    attention: tuple[tuple[str, ...], ...] = ()  # the queries' and keys' weights, by block
    embedding: str | None = None
    batch: int = 32
    steps: int = 320

    @cached_property
    def task(self) -> Task:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.make_task()

    @property
    def regression(self) -> bool:
        return self.task.y.is_floating_point()

    def has(self, *types: type[nn.Module]) -> bool:
        return any(isinstance(module, types) for module in self.build().modules())
