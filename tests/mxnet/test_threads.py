"""Custom operators run on threads of MXNet's. A script may have foreign threads of its own."""

import _thread
import threading

import pytest

import tevent
from tests.mxnet.models import assert_recorded, backward, finished, gradients_of, hooked, mlp, rows

# A process of its own, since a fault here is a deadlock.
CUSTOM_OPERATOR = """
    import sys, threading
    import mxnet as mx
    from mxnet.gluon import nn
    from tests.mxnet import models
    from tests.mxnet.test_engine import reducing

    is_queued = threading.Event()

    class Operator(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            is_queued.wait()
            is_queued.clear()
            hook.save_scalar("inside", 1.0)
            hook.save_tensor("seen", in_data[0])
            self.assign(out_data[0], req[0], net.inner(in_data[0]))

    @mx.operator.register("saves")
    class Properties(mx.operator.CustomOpProp):
        def create_operator(self, *args):
            return Operator()

    class Net(nn.Block):
        def __init__(self):
            super().__init__(prefix="net_")
            self.custom = nn.Lambda(lambda x: mx.nd.Custom(x, op_type="saves"), prefix="custom_")
            self.inner = nn.HybridSequential(prefix="inner_")
            self.inner.add(nn.Activation("relu", prefix="inner_relu_"))
            self.inner.hybridize()

        def forward(self, x):
            y = self.custom(x)
            is_queued.set()
            return y

    net = Net()
    hook = reducing(sys.argv[1], net)
    for seed in range(2):
        net(models.rows(seed))
    hook.close()
"""


@pytest.mark.slow
def test_a_custom_operator_may_save_and_call_layers(out_dir, run_python):
    result = run_python(CUSTOM_OPERATOR, out_dir, timeout=60)
    assert "'inner' are not seen inside a custom operator" in result.stderr
    trial = tevent.create_trial(out_dir)
    assert not trial.tensor_names(regex="inner")
    for name in "scalar/inside", "seen", "custom_output_0", "net_output_0":
        assert trial.tensor(name).steps() == [0, 1]


def test_a_foreign_thread_of_the_scripts_has_its_gradients_recorded(out_dir):
    net, has_ended = mlp(), threading.Event()
    hook = hooked(out_dir, net)

    def train():
        try:
            backward(net, rows())
        finally:
            has_ended.set()

    _thread.start_new_thread(train, ())
    has_ended.wait()
    assert_recorded(finished(hook), 0, gradients_of(net))
