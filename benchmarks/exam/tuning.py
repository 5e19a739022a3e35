"""The eight models that the diagnosis may be tuned on."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn, optim
from torch.nn import functional as F

from benchmarks.exam import tasks
from benchmarks.exam.subject import Subject


def alder() -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(20, 48), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(48, 48), nn.ReLU()),
        *(nn.Linear(48, 32), nn.ReLU()),
        nn.Linear(32, 6),
    )


class Birch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wu, self.ek, self.po = nn.Linear(10, 32), nn.Linear(32, 48), nn.Linear(48, 32)
        self.ja, self.ri, self.ba = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.ja(self.wu(x))
        x = x + self.po(F.gelu(self.ek(x)))
        return self.ba(torch.tanh(self.ri(x)))


class Cedar(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tu = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.ga = nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
        self.ox = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.ox(self.ga(self.tu(x)))


class Dogwood(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ze, self.mi = nn.Conv1d(1, 12, 7, stride=2), nn.Conv1d(12, 16, 5, stride=2)
        self.ka, self.du = nn.Linear(16, 24), nn.Linear(24, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.du(F.relu(self.ka(F.relu(self.mi(F.relu(self.ze(x)))).mean(-1))))


class Elm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.vo, self.ne = nn.Embedding(24, 32), nn.LSTM(32, 32, batch_first=True)
        self.yi, self.ha = nn.Dropout(0.1), nn.Linear(32, 24)

    def forward(self, x: Tensor) -> Tensor:
        return self.ha(self.yi(self.ne(self.vo(x))[0]))


class Fir(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lo, self.su = nn.Linear(4, 16), nn.Tanh()
        self.ce, self.fa = nn.GRU(16, 32, batch_first=True), nn.LayerNorm(32)
        self.qi = nn.Linear(32, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.qi(self.fa(self.ce(self.su(self.lo(x)))[0][:, -1]))


class Ginkgo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ro, self.xe = nn.Embedding(60, 16), nn.Linear(16, 6)
        self.bi = nn.Sequential(
            *(nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True) for _ in range(2))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.xe(self.bi(self.ro(x)).mean(1))


class Knot(nn.Module):
    """A pre-norm block, whose causal mask is -inf at the input of a softmax module."""

    def __init__(self) -> None:
        super().__init__()
        self.a, self.g, self.f = nn.LayerNorm(32), nn.LayerNorm(32), nn.Softmax(-1)
        self.b, self.c, self.d, self.e = (nn.Linear(32, 32) for _ in range(4))
        self.h = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
        self.register_buffer("i", torch.full((10, 10), -torch.inf).triu(1))

    def forward(self, x: Tensor) -> Tensor:
        h = self.a(x)
        q, k, v = (f(h).unflatten(-1, (2, 16)).transpose(1, 2) for f in (self.b, self.c, self.d))
        x = x + self.e((self.f(q @ k.mT / 4 + self.i) @ v).transpose(1, 2).flatten(2))
        return x + self.h(self.g(x))


class Hazel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mu, self.te = nn.Embedding(24, 32), nn.Parameter(0.5 * torch.randn(10, 32))
        self.ki, self.so, self.da = Knot(), nn.LayerNorm(32), nn.Linear(32, 24, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.da(self.so(self.ki(self.mu(x) + self.te)))


MOMENTUM = partial(optim.SGD, momentum=0.9)
SUBJECTS = (
    Subject(
        *("alder", alder, tasks.clusters, MOMENTUM, 0.05),
        layers=("0", "3", "5", "7"),
        cuts=("3", "5", "7"),
        rectified=("0", "3", "5"),
        steps=400,
    ),
    Subject(
        *("birch", Birch, tasks.surface, optim.Adam, 3e-3),
        layers=("wu", "ek", "po", "ri", "ba"),
        cuts=("ri", "ba"),
        squashed=("ri",),
        normed=("wu",),
        steps=400,
    ),
    Subject(
        *("cedar", Cedar, tasks.digits, MOMENTUM, 0.01),
        layers=("tu.0", "ga.0", "ox.2"),
        cuts=("ga", "ox"),
        rectified=("tu.1", "ga.1"),
        normed=("tu.0", "ga.0"),
    ),
    Subject(
        *("dogwood", Dogwood, tasks.tones, optim.RMSprop, 1e-3),
        layers=("ze", "mi", "ka", "du"),
        cuts=("mi", "ka", "du"),
        rectified=("ze", "mi", "ka"),
    ),
    Subject(
        *("elm", Elm, tasks.text, optim.Adam, 5e-3),
        layers=("vo", "ne", "ha"),
        cuts=("ne", "ha"),
        squashed=("ne",),
        embedding="vo",
        batch=16,
    ),
    Subject(
        *("fir", Fir, tasks.gestures, optim.SGD, 0.15),
        layers=("lo", "ce", "qi"),
        cuts=("ce", "qi"),
        squashed=("lo", "ce"),
        steps=400,
    ),
    Subject(
        *("ginkgo", Ginkgo, tasks.topics, optim.AdamW, 2e-3),
        layers=("ro", "bi.0.self_attn", "bi.0.linear1", "bi.1.self_attn", "bi.1.linear2", "xe"),
        cuts=("bi.1", "xe"),
        rectified=("bi.0.linear1", "bi.1.linear1"),
        normed=("bi.0.linear2", "bi.1.linear2"),
        attention=(("bi.0.self_attn.in_proj_weight",), ("bi.1.self_attn.in_proj_weight",)),
        embedding="ro",
        batch=16,
        steps=240,
    ),
    Subject(
        *("hazel", Hazel, tasks.text, partial(optim.AdamW, betas=(0.9, 0.95)), 3e-3),
        layers=("mu", "ki.b", "ki.d", "ki.e", "ki.h.0", "ki.h.2", "da"),
        cuts=("ki", "so", "da"),
        normed=("ki.h.2",),
        attention=(("ki.b.weight", "ki.c.weight"),),
        embedding="mu",
        batch=16,
    ),
)
