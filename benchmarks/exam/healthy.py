"""Healthy runs, plain and odd. Any finding on one is a false alarm."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import prune

from benchmarks.exam.cases import case
from benchmarks.exam.script import Script
from benchmarks.exam.subject import Subject
from benchmarks.exam.surgery import deepen, own_rate, wrap_head
from benchmarks.exam.tasks import Batch

healthy = partial(case, False)


def classifies(subject: Subject) -> bool:
    return not subject.regression


def takes_floats(subject: Subject) -> bool:
    return subject.embedding is None


def has_batch_norm(subject: Subject) -> bool:
    return subject.has(nn.BatchNorm1d, nn.BatchNorm2d)


def autocasts(subject: Subject) -> bool:
    """Whether float16 works on any CPU. oneDNN's LSTM needs special instructions for it."""
    return not subject.has(nn.LSTM)


def cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2


@cache
def checkpoint(subject: Subject) -> dict[str, Tensor]:
    s = Script(subject, 1)
    s.steps *= 3
    s.schedule = lambda step: cosine(step / s.steps)
    s.run()
    return s.model.state_dict()


def pretrained(s: Script) -> None:
    """Loads trained weights, and gives them a related task."""
    s.model.load_state_dict(checkpoint(s.subject))

    def related(y: Tensor) -> Tensor:
        return (
            0.6 * y + 0.4 * y.abs() if s.subject.regression else torch.where(y < 3, (y + 1) % 3, y)
        )

    s.task = replace(s.task, y=related(s.task.y), val_y=related(s.task.val_y))


@healthy()
def plain(s: Script) -> None:
    s.set_to_none = s.random.random() < 0.5


@healthy()
def warm_up(s: Script) -> None:
    warm = s.midway(0.05, 0.3)
    s.schedule = lambda t: t / warm if t < warm else cosine((t - warm) / (s.steps - warm))


@healthy()
def restarts(s: Script) -> None:
    period = s.midway(0.2, 0.35)
    s.schedule = lambda step: 1.5 * cosine(step % period / period)


@healthy()
def step_decay(s: Script) -> None:
    drops = s.midway(0.5, 0.65), s.midway(0.75, 0.9)
    s.schedule = lambda step: 0.1 ** sum(step >= drop for drop in drops)


@healthy()
def frozen_layers(s: Script) -> None:
    """Frozen for good or for a while, and in the optimizer or not."""
    layer = s.layer(s.subject.layers[0]).requires_grad_(False)
    if s.random.random() < 0.5:
        thaw = s.midway()
        s.before_step = lambda: s.step == thaw and layer.requires_grad_(True)
    elif s.random.random() < 0.5:
        s.groups = lambda: [{"params": [p for p in s.parameters() if p.requires_grad]}]


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.o = base
        self.u = nn.Linear(base.in_features, 4, bias=False)
        self.w = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.w.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.o(x) + self.w(self.u(x))


@healthy()
def lora(s: Script) -> None:
    pretrained(s)
    s.model.requires_grad_(False)
    # PyTorch's encoder layer reads its parts' weights itself.
    paths = [s.head] if s.subject.has(nn.TransformerEncoderLayer) else s.subject.layers
    for path in paths:
        if isinstance(s.layer(path), nn.Linear):
            s.model.set_submodule(path, Adapted(s.layer(path)))
    trained = [p for p in s.parameters() if p.requires_grad]
    s.make_optimizers = lambda: [torch.optim.AdamW(trained, lr=5e-3)]


@healthy()
def fine_tuning(s: Script) -> None:
    pretrained(s)
    s.layer(s.head).reset_parameters()
    factor = s.log_uniform(0.03, 0.3)
    s.schedule = lambda step: factor
    own_rate(s, list(s.layer(s.head).parameters()), lambda step: 1.0)


@healthy(fits=has_batch_norm)
def frozen_batch_norm(s: Script) -> None:
    pretrained(s)
    norms = [m for m in s.model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]
    for module in norms:
        module.requires_grad_(False)
    s.train_mode = lambda: [s.model.train(), *(module.eval() for module in norms)]
    s.rate /= 2


@healthy()
def plateau(s: Script) -> None:
    """Trained to convergence and beyond, or resumed there."""
    if s.random.random() < 0.5:
        s.model.load_state_dict(checkpoint(s.subject))
        s.rate /= 10
    else:
        s.steps *= 3
        s.schedule = lambda step: max(0.03, cosine(min(1, 1.8 * step / s.steps)))


@healthy(fits=lambda subject: subject.embedding)
def sparse_embedding(s: Script) -> None:
    """Most of the rows are never looked up."""
    width = s.layer(s.subject.embedding).embedding_dim
    s.model.set_submodule(s.subject.embedding, table := nn.Embedding(2000, width, sparse=True))
    dense = [p for p in s.parameters() if p is not table.weight]
    s.make_optimizers = lambda: [
        s.subject.optimizer(dense, lr=s.rate),
        torch.optim.SparseAdam(table.parameters(), lr=s.rate),
    ]


@healthy(fits=lambda subject: subject.task.y.ndim == 2 and classifies(subject))
def tied_weights(s: Script) -> None:
    s.layer(s.head).weight = s.layer(s.subject.embedding).weight
    nn.init.normal_(s.layer(s.head).weight, std=0.2)


@healthy()
def masks(s: Script) -> None:
    """Padding that the loss ignores, or else weights under a pruning mask."""

    def padded(batch: Batch) -> Batch:
        x, y = batch
        padding = torch.arange(x.shape[1]) >= torch.randint(2, x.shape[1] + 1, (len(x), 1))
        return x.masked_fill(padding, 0), y.masked_fill(padding, -100)

    if s.task.y.ndim == 2 and classifies(s.subject):
        s.feed = padded
        return
    for path in s.subject.layers[:-1]:
        if isinstance(s.layer(path), nn.Linear | nn.Conv1d | nn.Conv2d):
            prune.l1_unstructured(s.layer(path), "weight", s.random.uniform(0.4, 0.8))


@healthy(fits=autocasts)
def skipped_updates(s: Script) -> None:
    s.autocast = torch.float16
    scale, interval = 2.0 ** s.random.randint(16, 23), s.random.randint(15, 40)
    s.scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=interval)


@healthy(fits=autocasts)
def bfloat16_autocast(s: Script) -> None:
    s.autocast = torch.bfloat16


@healthy()
def heavy_dropout(s: Script) -> None:
    wrap_head(s, nn.Dropout(s.random.uniform(0.5, 0.75)))


@healthy()
def unused_head(s: Script) -> None:
    """A second head, which is called for nothing or not called at all."""
    head = s.layer(s.head)
    head.zu = nn.Linear(head.in_features, 3)
    if s.random.random() < 0.6:
        head.register_forward_pre_hook(lambda _, inputs: [head.zu(*inputs), inputs][1])


@healthy()
def accumulation(s: Script) -> None:
    s.micro_batches = s.random.choice([2, 3])
    s.batch //= 2


@healthy()
def clipping(s: Script) -> None:
    s.clip = s.log_uniform(0.2, 1)


@healthy(fits=lambda subject: not has_batch_norm(subject))
def tiny_batches(s: Script) -> None:
    s.batch, s.steps, s.rate = s.random.randint(1, 4), 2 * s.steps, s.rate / 3
    s.schedule = lambda step: min(1, 2 - 2 * step / s.steps)


@healthy(fits=classifies)
def label_smoothing(s: Script) -> None:
    s.criterion = nn.CrossEntropyLoss(label_smoothing=s.random.uniform(0.1, 0.25))


@healthy(fits=lambda subject: subject.task.y.ndim == 1)
def imbalance(s: Script) -> None:
    def rows(y: Tensor) -> Tensor:
        return (y == 0) | (torch.rand(len(y)) < 0.1)

    x, y, val_x, val_y = s.task.x, s.task.y, s.task.val_x, s.task.val_y
    kept, val_kept = rows(y), rows(val_y)
    s.task = replace(s.task, x=x[kept], y=y[kept], val_x=val_x[val_kept], val_y=val_y[val_kept])


@healthy()
def other_loss(s: Script) -> None:
    """A robust loss, or a log-softmax in the model, with a penalty on the weights."""
    if s.subject.regression:
        s.criterion = s.random.choice([F.l1_loss, nn.HuberLoss()])
    else:
        s.model.set_submodule(s.head, nn.Sequential(s.layer(s.head), nn.LogSoftmax(-1)))
        s.criterion = F.nll_loss
    s.penalty = lambda _: 1e-4 * sum(p.square().sum() for p in s.layer(s.head).parameters())


@healthy()
def averaged_weights(s: Script) -> None:
    """A moving average of the weights takes their place for each validation."""
    parameters = [p.data for p in s.parameters()]
    average = [p.clone() for p in parameters]

    @contextlib.contextmanager
    def swapped() -> Iterator[None]:
        kept = [p.clone() for p in parameters]
        torch._foreach_copy_(parameters, average)
        yield
        torch._foreach_copy_(parameters, kept)

    s.after_step = lambda: torch._foreach_lerp_(average, parameters, 0.1)
    s.around_validation = swapped


@healthy(fits=takes_floats)
def curriculum(s: Script) -> None:
    """The inputs get noisier in three stages."""
    noise = s.random.uniform(0.1, 0.2)
    s.feed = lambda b: (b[0] + noise * (3 * s.step // s.steps) * torch.randn_like(b[0]), b[1])


@healthy()
def zero_head(s: Script) -> None:
    for parameter in s.layer(s.head).parameters():
        nn.init.zeros_(parameter)


@healthy()
def deep(s: Script) -> None:
    deepen(s, nn.Tanh, 1.1, 8)
    s.rate /= 2


@healthy(fits=lambda subject: takes_floats(subject) and subject.task.x.ndim > 2)
def unit_interval(s: Script) -> None:
    """Inputs from 0 to 1, as pictures often are."""
    s.task = replace(s.task, x=(2 * s.task.x).sigmoid(), val_x=(2 * s.task.val_x).sigmoid())


@healthy(ranks=3)
def replicas(s: Script) -> None:
    s.steps = 120
    s.forward = nn.parallel.DistributedDataParallel(s.model)
