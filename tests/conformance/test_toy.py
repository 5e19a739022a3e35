"""The toy framework and its adapter, as docs/adapters.md gives them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from tests.conformance.suite import GRADIENTS, LEARNING_RATE, SHAPES, Conformance, Job, by_formula
from tests.conftest import ROOT
from tevent import modes

FRAMEWORK, ADAPTER = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "docs/adapters.md").read_text(), re.DOTALL | re.MULTILINE
)
exec(FRAMEWORK + ADAPTER, names := {})
toy = SimpleNamespace(**names)


class Dense(toy.Layer):
    def forward(self, x):
        return x @ self.parameters["weight"].T + self.parameters["bias"]


class Tanh(toy.Layer):
    def forward(self, x):
        return np.tanh(x)


class Net(toy.Layer):
    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


class MSELoss(toy.Layer):
    def forward(self, prediction, target):
        return np.asarray(((prediction - target) ** 2).mean())


class ToyJob(Job):
    hook_class = toy.Hook

    def __init__(self, weights):
        fc1, fc2 = (
            Dense({key: weights[f"{name}.{key}"] for key in ("weight", "bias")})
            for name in ("fc1", "fc2")
        )
        self.net, self.loss, self.hook = Net(fc1=fc1, act=Tanh(), fc2=fc2), MSELoss(), None

    def attach(self, hook):
        self.hook = hook
        hook.register_model(self.net)
        hook.register_loss(self.loss)

    def run(self, mode, batches):
        for x, y in batches:
            if self.hook:
                self.hook.set_mode(mode)
            self.loss(self.net(x), y)
            if mode is modes.TRAIN:
                values = self.observe(x, y)
                gradients = {path: values[n] for path, n in zip(SHAPES, GRADIENTS, strict=True)}
                self.net.notify("gradients", gradients)
                for path, gradient in gradients.items():
                    layer, key = path.split(".")
                    parameters = self.net.layers[layer].parameters
                    parameters[key] = parameters[key] - LEARNING_RATE * gradient

    def observe(self, x, y):
        return by_formula(self.weights(), x, y)

    def weights(self):
        layers = self.net.layers.items()
        return {f"{n}.{k}": v.copy() for n, layer in layers for k, v in layer.parameters.items()}

    def traces(self):
        return [len(layer.observers) for layer in (self.net, self.loss, *self.net.layers.values())]


class TestToy(Conformance):
    @pytest.fixture
    def make_job(self):
        return ToyJob


def test_the_adapter_is_short():
    assert len(ADAPTER.splitlines()) < 80
