"""The four models that are kept out of tuning. Do not read this while working on a detector."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

from benchmarks.exam import tasks
from benchmarks.exam.subject import Subject
from benchmarks.exam.tasks import SIZE, Task, standardized


def teacher() -> Task:
    x = torch.randn(SIZE, 12)
    scores = torch.tanh(x @ torch.randn(12, 16) / 2) @ torch.randn(16, 5)
    return Task.split(x, F.softmax(2 * scores, -1).multinomial(1)[:, 0])


def stamps() -> Task:
    """One of seven stamps, somewhere in a noisy picture."""
    label = torch.randint(7, (SIZE,))
    x = F.pad(torch.randn(7, 2, 4, 4), (0, 2, 0, 2))[label]
    x = torch.stack([image.roll(torch.randint(3, (2,)).tolist(), (1, 2)) for image in x])
    return Task.split(standardized(x + 0.8 * torch.randn_like(x)), label)


def reactor() -> Task:
    """The last state of a system that three inputs drive."""
    x, state = torch.randn(SIZE, 7, 3), torch.zeros(SIZE)
    for a, b, c in x.permute(1, 2, 0):
        state = 0.7 * state + a.tanh() + 0.6 * b.abs() - 0.3 * c
    return Task.split(x, standardized(state + 0.3 * torch.randn(SIZE))[:, None])


class Ivy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.n4 = nn.Sequential(nn.Linear(12, 40, bias=False), nn.BatchNorm1d(40), nn.ReLU())
        self.c9, self.t2, self.r7 = nn.Linear(40, 40), nn.ELU(), nn.Dropout(0.15)
        self.k1, self.w5, self.e3 = nn.Linear(40, 24), nn.Tanh(), nn.Linear(24, 5)

    def forward(self, x: Tensor) -> Tensor:
        return self.e3(self.w5(self.k1(self.r7(self.t2(self.c9(self.n4(x)))))))


class Juniper(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.p8, self.f2 = nn.Conv2d(2, 12, 3), nn.GroupNorm(3, 12)
        self.y6 = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1), nn.SiLU(), nn.Conv2d(12, 12, 1))
        self.j3, self.m0, self.u7 = nn.Conv2d(12, 24, 2), nn.ReLU(), nn.Linear(24, 7)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.f2(self.p8(x)))
        return self.u7(self.m0(self.j3(x + self.y6(x))).amax((2, 3)))


class Kapok(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.h5 = nn.RNN(3, 24, num_layers=2, batch_first=True)
        self.s1 = nn.Sequential(nn.Linear(24, 24), nn.ReLU(), nn.Dropout(0.1), nn.Linear(24, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.s1(self.h5(x)[1][-1])


class Burl(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.z1, self.o4, self.v8 = nn.Linear(24, 72), nn.Linear(24, 24), nn.LayerNorm(24)
        self.g2, self.l6, self.d3 = nn.Linear(24, 40), nn.Linear(40, 24), nn.LayerNorm(24)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.z1(x).unflatten(-1, (3, 3, 8)).permute(2, 0, 3, 1, 4)
        x = self.v8(x + self.o4(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.d3(x + self.l6(F.relu(self.g2(x))))


class Larch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.x7, self.i2 = nn.Linear(16, 24), nn.Parameter(0.3 * torch.randn(4, 24))
        self.b5, self.q9 = nn.Dropout(0.1), nn.ModuleList([Burl(), Burl()])
        self.a6 = nn.Linear(24, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.b5(self.x7(x.view(-1, 4, 16)) + self.i2)
        for block in self.q9:
            x = block(x)
        return self.a6(x.mean(1))


SUBJECTS = (
    Subject(
        *("ivy", Ivy, teacher, optim.RMSprop, 1e-3),
        layers=("n4.0", "c9", "k1", "e3"),
        cuts=("c9", "k1", "e3"),
        rectified=("n4.1",),
        squashed=("k1",),
        normed=("n4.0",),
        batch=48,
        steps=360,
    ),
    Subject(
        *("juniper", Juniper, stamps, partial(optim.AdamW, weight_decay=0.05), 2e-3),
        layers=("p8", "y6.0", "y6.2", "j3", "u7"),
        cuts=("j3", "u7"),
        rectified=("f2", "j3"),
        normed=("p8",),
        batch=24,
        steps=220,
    ),
    Subject(
        *("kapok", Kapok, reactor, partial(optim.SGD, momentum=0.9, nesterov=True), 0.015),
        layers=("h5", "s1.0", "s1.3"),
        cuts=("s1", "s1.3"),
        rectified=("s1.0",),
        squashed=("h5",),
    ),
    Subject(
        *("larch", Larch, tasks.digits, optim.Adam, 3e-3),
        layers=("x7", "q9.0.z1", "q9.0.o4", "q9.0.g2", "q9.1.z1", "q9.1.l6", "a6"),
        cuts=("q9.0", "q9.1", "a6"),
        rectified=("q9.0.g2", "q9.1.g2"),
        normed=("q9.0.o4", "q9.1.l6"),
        attention=(("q9.0.z1.weight",), ("q9.1.z1.weight",)),
        batch=24,
    ),
)
