"""A small training job, and what a hook should have made of it."""

import contextlib

import pytest
import torch
from torch import nn

import tevent
from tests.core.reference import assert_within_bound
from tests.devices.tensors import as_array
from tests.gpu.waiting import STAND_IN

needs_hardware = pytest.mark.skipif(STAND_IN, reason="CPU tensors have no streams or graphs")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(33, 300), nn.LayerNorm(300), nn.Linear(300, 5)

    def forward(self, x):
        return self.last(self.norm(self.first(x).relu()))


def local(tensor):
    return as_array(tensor.to_local() if hasattr(tensor, "to_local") else tensor)


class Job:
    """Two jobs with the same arguments compute the same bits."""

    def __init__(self, device, dtype=torch.float32, autocast=None, steps=5, wrap=None, **options):
        torch.manual_seed(0)
        self.model = Net().to(device, dtype)
        self.called = wrap(self.model) if wrap else self.model
        self.batches = torch.randn(steps, 64, 33).to(device, dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), eps=1e-4, **options)
        self.scaler = torch.amp.GradScaler(device.type, enabled=autocast is torch.float16)
        self.autocast = lambda: (
            torch.autocast(device.type, autocast) if autocast else contextlib.nullcontext()
        )
        self.losses = []

    def backward(self, batch):
        self.optimizer.zero_grad()
        with self.autocast():
            loss = nn.functional.mse_loss(self.called(batch), batch[:, :5].contiguous())
        self.scaler.scale(loss).backward()
        self.losses.append(loss.detach().clone())

    def update(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def run(self):
        for batch in self.batches:
            self.backward(batch)
            self.update()
        return self

    def truth(self):
        """Runs, and gives the parameters, gradients, updates and losses by their step and name."""
        found = {}
        for step, batch in enumerate(self.batches):
            before = {name: p.detach().clone() for name, p in self.model.named_parameters()}
            self.backward(batch)
            self.scaler.unscale_(self.optimizer)
            found[step, "mse_loss_output_0"] = local(self.losses[-1])
            for name, parameter in self.model.named_parameters():
                found[step, f"Net_{name}"] = local(before[name])
                found[step, f"gradient/Net_{name}"] = local(parameter.grad)
            self.update()
            for name, parameter in self.model.named_parameters():
                found[step, f"update/Net_{name}"] = local(parameter.detach() - before[name])
        return found

    def results(self):
        return [local(each).tobytes() for each in (*self.losses, *self.model.parameters())]


def rows_of(out_dir, **filters):
    return tevent.create_trial(out_dir).events(**filters).to_pylist()


def assert_recorded(out_dir, truth):
    rows = {(row["step"], row["name"]): row for row in rows_of(out_dir)}
    assert truth.keys() - rows.keys() == set()
    for key, values in truth.items():
        assert_within_bound(rows[key], values, key)
    return rows
