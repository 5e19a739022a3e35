"""Small Gluon models, and a loop that trains them."""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import tevent.mxnet as tmx

HYBRID_FLAGS = {
    "dynamic": {},
    "static_alloc": {"static_alloc": True},
    "static_shape": {"static_alloc": True, "static_shape": True},
}


def lenet():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(6, 5, activation="relu"), nn.MaxPool2D(2, 2))
    net.add(nn.Conv2D(16, 3, activation="relu"), nn.MaxPool2D(2, 2), nn.Flatten())
    net.add(nn.Dense(120, activation="relu"), nn.Dense(84, activation="relu"), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    return net


def mlp(prefix="net_", **initialization):
    """Takes `rows()`. Its layers are `net_dense0`, `net_dense0_tanh` and `net_dense1`."""
    net = nn.HybridSequential(prefix=prefix)
    with net.name_scope():
        net.add(nn.Dense(5, activation="tanh"), nn.Dense(3))
    net.initialize(mx.init.Xavier(), **initialization)
    return net


class Residual(nn.HybridBlock):
    """Has blocked layouts, running statistics, random numbers and a layer that is called twice."""

    def __init__(self):
        super().__init__(prefix="net_")
        with self.name_scope():
            self.stem = nn.Conv2D(16, 3, padding=1, activation="relu")
            self.body = nn.HybridSequential(prefix="")
            self.body.add(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
            self.head = nn.HybridSequential(prefix="head_")
            with self.head.name_scope():
                self.head.add(nn.Conv2D(6, 3), nn.AvgPool2D(2), nn.Flatten())
                self.head.add(nn.Dropout(0.25), nn.Dense(10))

    def hybrid_forward(self, F, x):
        x = self.stem(x)
        return self.head(self.body(self.body(x) + x))


def residual():
    mx.random.seed(7)
    net = Residual()
    net.initialize(mx.init.Xavier())
    return net


def rows(seed=0, ctx=None):
    return mx.nd.array(np.random.default_rng(seed).standard_normal((4, 6)), ctx=ctx)


def batches(count, side=28):
    rng = np.random.default_rng(0)
    for _ in range(count):
        images = rng.standard_normal((4, 1, side, side))
        yield mx.nd.array(images), mx.nd.array(rng.integers(0, 10, 4))


def train(net, steps, loss=None, side=28):
    loss = loss or gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
    for images, labels in batches(steps, side):
        with autograd.record():
            losses = loss(net(images), labels)
        losses.backward()
        trainer.step(4)


def evaluate(net, steps, loss=None, side=28):
    for images, labels in batches(steps, side):
        scores = net(images)
        if loss:
            loss(scores, labels)


def backward(net, x):
    with autograd.record():
        total = (net(x) ** 2).sum()
    total.backward()


def hooked(out_dir, *blocks, interval=1, **arguments):
    if not arguments.keys() & {"include_collections", "include_regex"}:
        arguments.setdefault("save_all", True)
    arguments.setdefault("save_config", tmx.SaveConfig(save_interval=interval))
    hook = tmx.Hook(out_dir, **arguments)
    for block in blocks:
        hook.register_block(block)
    return hook


def finished(hook):
    hook.close()
    return tmx.create_trial(hook.out_dir)


def values_of(net):
    return {name: parameter.data().asnumpy() for name, parameter in net.collect_params().items()}


def gradients_of(net):
    return {
        f"gradient/{name}": parameter.grad().asnumpy()
        for name, parameter in net.collect_params().items()
        if parameter.grad_req != "null"
    }


def assert_recorded(trial, step, expected):
    assert expected
    for name, value in expected.items():
        np.testing.assert_array_equal(trial.tensor(name).value(step), value, err_msg=name)
