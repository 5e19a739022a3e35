"""What the models learn. No task needs a network, and each has noise that nothing can fit."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

Batch = tuple[Tensor, Tensor]
SIZE, VALIDATION = 12_000, 256


@dataclass(frozen=True)
class Task:
    x: Tensor
    y: Tensor
    val_x: Tensor
    val_y: Tensor

    @classmethod
    def split(cls, x: Tensor, y: Tensor) -> Task:
        return cls(x[VALIDATION:], y[VALIDATION:], x[:VALIDATION], y[:VALIDATION])

    @property
    def chance(self) -> float:
        """The validation loss of the best constant prediction."""
        if self.y.is_floating_point():
            return self.val_y.var().item()
        return torch.special.entr(self.val_y.flatten().bincount() / self.val_y.numel()).sum().item()


def standardized(x: Tensor) -> Tensor:
    return (x - x.mean()) / x.std()


def clusters() -> Task:
    """Six classes, each of eight clusters in 20 dimensions."""
    cluster = torch.randint(48, (SIZE,))
    x = torch.randn(48, 20)[cluster] + 0.9 * torch.randn(SIZE, 20)
    return Task.split(standardized(x), cluster % 6)


def surface() -> Task:
    x = torch.randn(SIZE, 10)
    y = (1.5 * x[:, 0]).sin() + x[:, 1] * x[:, 2] + x[:, 3].abs() + 0.5 * x[:, 4]
    return Task.split(x, standardized(y + 0.3 * torch.randn(SIZE))[:, None])


def digits() -> Task:
    """scikit-learn's digits, each several times with other noise."""
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    order = torch.cat([order[:VALIDATION], order[VALIDATION:].repeat(6)])
    x = images[order].float() + 4 * torch.randn(len(order), 64)
    return Task.split(standardized(x).view(-1, 1, 8, 8), labels[order])


def tones() -> Task:
    """The pitch of a noisy tone."""
    pitch = 0.3 + 1.5 * torch.rand(SIZE, 1)
    x = (pitch * torch.arange(32) + 6.3 * torch.rand(SIZE, 1)).sin() + 0.6 * torch.randn(SIZE, 32)
    return Task.split(standardized(x)[:, None], standardized(pitch))


def text() -> Task:
    """The next of 24 tokens, which depends on the last two."""
    last, before = 2.5 * torch.randn(2, 24, 24)
    tokens = torch.randint(24, (SIZE, 12))
    for t in range(2, 12):
        odds = F.softmax(last[tokens[:, t - 1]] + before[tokens[:, t - 2]], -1)
        tokens[:, t] = odds.multinomial(1)[:, 0]
    return Task.split(tokens[:, 1:-1], tokens[:, 2:])


def gestures() -> Task:
    """Eight classes, each of three paths through four sensors."""
    path = torch.randint(24, (SIZE,))
    x = torch.randn(24, 6, 4)[path] + torch.randn(SIZE, 6, 4)
    return Task.split(standardized(x), path % 8)


def topics() -> Task:
    """Which of six topics eight tokens were drawn from."""
    topic = torch.randint(6, (SIZE,))
    return Task.split(F.softmax(1.1 * torch.randn(6, 60), -1)[topic].multinomial(8, True), topic)
