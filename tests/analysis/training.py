"""A small real training run, into which tests plant faults."""

import torch
from torch import nn

import tevent
import tevent.pytorch


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(8, 8), nn.Tanh()
        self.own_code = lambda x: x

    def forward(self, x):
        return self.own_code(x + self.act(self.fc(x)))


class Applied(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = lambda x: x

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.middle, self.block = nn.Linear(4, 8), Applied(), Block()
        self.after, self.head = Applied(), nn.Linear(8, 3)
        self.between = lambda x: x

    def forward(self, x):
        x = self.between(self.after(self.middle(self.fc1(x))))
        return self.head(self.block(self.block(x)))


class Job:
    """`faults` maps a step, or None for every step, to a function that changes the job for it."""

    def __init__(self, out_dir, interval=1, digest=False, scaler=None, **arguments):
        torch.manual_seed(0)
        self.out_dir, self.scaler = out_dir, scaler
        self.model, self.loss = Net(), nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.hook = tevent.pytorch.Hook(
            out_dir,
            save_config=tevent.SaveConfig(save_interval=interval),
            reduction_config=tevent.ReductionConfig(digest=digest),
            **(arguments or {"save_all": True}),
        )
        self.hook.register_module(self.model)
        self.hook.register_loss(self.loss)

    def train(self, faults=None, steps=8):
        faults, model = faults or {}, self.model
        for self.step in range(steps):
            self.inputs, self.labels = torch.randn(6, 4), torch.randint(2, (6,))
            model.middle.function = model.after.function = lambda x: x
            model.between = model.block.own_code = lambda x: x
            self.after_update = lambda: None
            for key in (None, self.step):
                faults.get(key, lambda job: None)(self)
            self.optimizer.zero_grad()
            loss = self.loss(model(self.inputs), self.labels)
            if self.scaler:
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                loss.backward()
                self.optimizer.step()
            self.after_update()
        self.hook.close()
        return tevent.create_trial(self.out_dir)


def in_middle(function):
    return lambda job: setattr(job.model.middle, "function", function)


def with_gradient(change):
    """The identity, whose backward pass changes the gradient."""

    def function(x):
        x = x.clone()
        x.register_hook(change)
        return x

    return function
