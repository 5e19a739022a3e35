"""Trains a hybridized LeNet while recording it, then reads the run back.

python examples/mxnet_lenet.py [OUT_DIR]
"""

import sys
import tempfile

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import tevent.mxnet as tmx

BATCH_SIZE = 32


def lenet():
    net = nn.HybridSequential(prefix="lenet_")
    with net.name_scope():
        net.add(nn.Conv2D(6, 5, activation="relu"), nn.MaxPool2D(2))
        net.add(nn.Conv2D(16, 3, activation="relu"), nn.MaxPool2D(2))
        net.add(nn.Dense(120, activation="relu"), nn.Dense(84, activation="relu"), nn.Dense(10))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    return net


def batches(count):
    """Noisy copies of ten random pictures, so that nothing has to be downloaded."""
    rng = np.random.default_rng(0)
    pictures = rng.standard_normal((10, 1, 28, 28))
    for _ in range(count):
        labels = rng.integers(0, 10, BATCH_SIZE)
        images = pictures[labels] + 0.5 * rng.standard_normal((BATCH_SIZE, 1, 28, 28))
        yield mx.nd.array(images), mx.nd.array(labels)


def train(out_dir):
    mx.random.seed(0)
    net, loss = lenet(), gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.003})
    with tmx.Hook(
        out_dir,
        save_config=tmx.SaveConfig(save_interval=10),
        reduction_config=tmx.ReductionConfig(abs_reductions=["mean"]),
        include_collections=["weights", "gradients"],
        include_regex="relu_output",
    ) as hook:
        hook.register_block(net)
        hook.register_block(loss)
        for images, labels in batches(41):
            with autograd.record():
                losses = loss(net(images), labels)
            losses.backward()
            trainer.step(BATCH_SIZE)


def report(out_dir):
    trial = tmx.create_trial(out_dir)
    print(f"{'mean magnitude at step':36}", *(f"{step:8}" for step in trial.steps()))
    for name in trial.tensor_names():
        _, magnitudes = trial.tensor(name).series("abs_mean")
        print(f"{name:36}", *(f"{magnitude:8.4f}" for magnitude in magnitudes))
    print(f"The run is in {out_dir}")


if __name__ == "__main__":
    out_dir = sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="tevent-lenet-")
    train(out_dir)
    report(out_dir)
