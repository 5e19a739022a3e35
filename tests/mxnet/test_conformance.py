import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import tevent.mxnet
from tests.conformance.suite import (
    GRADIENTS,
    LEARNING_RATE,
    PARAMETERS,
    SHAPES,
    Conformance,
    Job,
    forward_values,
)
from tevent import modes


class MeanSquaredError(gluon.loss.Loss):
    """Gluon's own losses give one number for each sample."""

    def __init__(self):
        super().__init__(None, 0, prefix="mseloss0_")

    def hybrid_forward(self, F, prediction, label):
        return F.mean(F.square(prediction - label))


class MXNetJob(Job):
    hook_class = tevent.mxnet.Hook

    def __init__(self, weights):
        self.hook, self.loss = None, MeanSquaredError()
        self.net = nn.HybridSequential(prefix="Net_")
        with self.net.name_scope():
            self.net.register_child(nn.Dense(5, in_units=3, prefix="fc1_"), "fc1")
            self.net.register_child(nn.Activation("tanh", prefix="act_"), "act")
            self.net.register_child(nn.Dense(2, in_units=5, prefix="fc2_"), "fc2")
        self.net.initialize()
        self.parameters = dict(zip(SHAPES, self.net.collect_params().values(), strict=True))
        for path, parameter in self.parameters.items():
            parameter.set_data(mx.nd.array(weights[path]))
        self.trainer = gluon.Trainer(
            self.net.collect_params(), "sgd", {"learning_rate": LEARNING_RATE}
        )

    def stored_name(self, name):
        name = name.replace("MSELoss", "mseloss0").replace(".", "_")
        return f"Net_{name}" if name.startswith(("fc", "act")) else name

    def attach(self, hook):
        self.hook = hook
        hook.register_block(self.net)
        hook.register_block(self.loss)

    def run(self, mode, batches):
        if self.hook:
            self.hook.set_mode(mode)
        for x, y in batches:
            with autograd.record() if mode is modes.TRAIN else autograd.pause():
                loss = self.loss(self.net(mx.nd.array(x)), mx.nd.array(y))
            if mode is modes.TRAIN:
                loss.backward()
                self.trainer.step(1)
                self.net.collect_params().zero_grad()

    def observe(self, x, y):
        x, y = mx.nd.array(x), mx.nd.array(y)
        with autograd.record():
            hidden = self.net[0](x)
            activated = self.net[1](hidden)
            prediction = self.net[2](activated)
            loss = self.loss(prediction, y)
        loss.backward()
        parameters = self.parameters.values()
        values = {
            **{name: p.data() for name, p in zip(PARAMETERS, parameters, strict=True)},
            **{name: p.grad() for name, p in zip(GRADIENTS, parameters, strict=True)},
            **forward_values(x, y, hidden, activated, prediction, loss),
        }
        return {name: value.asnumpy() for name, value in values.items()}

    def weights(self):
        return {path: parameter.data().asnumpy() for path, parameter in self.parameters.items()}

    def traces(self):
        blocks = [self.net, *self.net, self.loss]
        return (
            [sorted(vars(owner)) for owner in (*blocks, *self.parameters.values())],
            [(len(block._forward_hooks), len(block._forward_pre_hooks)) for block in blocks],
            mx.base._LIB.MXAutogradBackwardEx,
            (mx.nd.add_n, dict(vars(gluon.Trainer))),
        )


class HybridizedJob(MXNetJob):
    def __init__(self, weights):
        super().__init__(weights)
        self.net.hybridize()


class TestMXNet(Conformance):
    @pytest.fixture(params=[MXNetJob, HybridizedJob])
    def make_job(self, request):
        return request.param
