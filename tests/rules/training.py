"""A small classifier, trained for real, into which a test plants one fault."""

from collections import OrderedDict

import torch
from torch import nn

import tevent
import tevent.pytorch
from tevent import modes

FEATURES, WIDTH, CLASSES = 16, 32, 4


class Block(nn.Sequential):
    def __init__(self, inputs, activation):
        kind = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}[activation]
        super().__init__(OrderedDict([("fc", nn.Linear(inputs, WIDTH)), (activation, kind())]))
        nn.init.kaiming_normal_(self.fc.weight, nonlinearity=activation)
        nn.init.zeros_(self.fc.bias)


class Net(nn.Sequential):
    def __init__(self, activations):
        blocks = [Block(WIDTH if n else FEATURES, kind) for n, kind in enumerate(activations)]
        named = [(f"b{n}", block) for n, block in enumerate(blocks)]
        super().__init__(OrderedDict([*named, ("head", nn.Linear(WIDTH, CLASSES))]))


class Job:
    """`fault(job)` is called before each training step, and may change the model or the batch."""

    def __init__(
        self,
        out_dir,
        fault=None,
        activations=("relu", "relu", "tanh"),
        lr=0.05,
        batch=64,
        separation=0.6,
        seed=0,
        configure=None,
        **hook_arguments,
    ):
        torch.manual_seed(seed)
        self.out_dir, self.fault, self.batch = out_dir, fault, batch
        self.centres = torch.randn(CLASSES, FEATURES) * separation
        self.centres -= self.centres.mean(0)
        self.model, self.loss = Net(activations), nn.CrossEntropyLoss()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr)
        arguments = {"save_config": tevent.SaveConfig(save_interval=1), "save_all": True}
        self.hook = tevent.pytorch.Hook(out_dir, **{**arguments, **hook_arguments})
        if configure:
            configure(self.hook)
        self.hook.register_module(self.model)
        self.hook.register_loss(self.loss)
        self.step = -1

    def draw(self):
        labels = torch.randint(CLASSES, (self.batch,))
        return self.centres[labels] + torch.randn(self.batch, FEATURES), labels

    def forward(self):
        scores = self.model(self.inputs)
        self.hook.save_tensor("labels", self.labels, "labels")
        self.hook.save_tensor("predictions", scores, "predictions")
        return self.loss(scores, self.labels)

    def update(self):
        self.forward().backward()
        self.optimizer.step()

    def train(self, steps):
        self.hook.set_mode(modes.TRAIN)
        for _ in range(steps):
            self.step += 1
            self.inputs, self.labels = self.draw()
            if self.fault:
                with torch.no_grad():
                    self.fault(self)
            self.optimizer.zero_grad()
            self.update()
        return self

    def evaluate(self, steps):
        self.hook.set_mode(modes.EVAL)
        with torch.no_grad():
            for _ in range(steps):
                self.inputs, self.labels = self.draw()
                self.forward()
        return self

    def epochs(self, count, steps=10, evaluations=2):
        for _ in range(count):
            self.train(steps).evaluate(evaluations)
        return self

    def trial(self):
        self.hook.close()
        return tevent.create_trial(self.out_dir)


def at_step(step, change):
    return lambda job: change(job) if job.step == step else None
