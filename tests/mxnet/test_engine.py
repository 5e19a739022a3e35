"""Statistics that the engine takes in its own time are those of the values that a wait gives."""

import ctypes
import threading
import time
from collections import deque
from unittest.mock import Mock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.base import _LIB
from mxnet.gluon import nn
from mxnet.gluon.utils import clip_global_norm

import tevent.mxnet as tmx
from tests.mxnet.models import HYBRID_FLAGS, batches, finished, hooked, mlp, residual, rows, train
from tests.mxnet.test_arrays import is_blocked
from tests.mxnet.test_training import WEIGHT, gradients, sgd
from tevent.adapter import Request
from tevent.exceptions import StopTraining, TeventWarning
from tevent.mxnet import _engine, _sink
from tevent.rules import ExplodingTensor

EXACT = [
    *("name", "step", "mode", "train_step", "dtype", "shape"),
    *("nan_count", "posinf_count", "neginf_count", "zero_count", "min", "max", "abs_min"),
]


def reducing(out_dir, *blocks, histogram=False, **arguments):
    config = tmx.ReductionConfig(["mean"], histogram=histogram)
    return hooked(out_dir, *blocks, reduction_config=config, **arguments)


def fall_behind():
    """Gives the engine some milliseconds of work, so that what follows is queued before it runs."""
    ones = mx.nd.ones((300, 300))
    for _ in range(5):
        mx.nd.dot(ones, ones)


@pytest.fixture
def assert_same_rows(tmp_path, monkeypatch):
    """Runs `script(hook)` twice: with every array queued that can be, and with a wait for each."""

    def check(script, **arguments):
        queue, queued, tables = _engine.queue, [], []

        def counted(*args):
            queued.append(queue(*args))
            return queued[-1]

        for name, stand_in in ("queued", counted), ("waited", lambda *args: None):
            monkeypatch.setattr(_sink, "queue", stand_in)
            mx.random.seed(3)
            hook = reducing(tmp_path / name, **arguments)
            with mx.name.NameManager():
                script(hook)
            tables.append(finished(hook).events().sort_by("seq"))
        assert any(queued)
        found, expected = tables
        exact = EXACT + [name for name in found.column_names if "histogram" in name]
        assert found.select(exact).to_pylist() == expected.select(exact).to_pylist()
        for column in "abs_mean", "std", "l2":
            np.testing.assert_allclose(found[column], expected[column], rtol=2e-6)
        return found

    return check


@pytest.mark.slow
@pytest.mark.parametrize("flags", [None, *HYBRID_FLAGS])
def test_training_and_inference(assert_same_rows, flags):
    def script(hook):
        net, loss = residual(), gluon.loss.SoftmaxCrossEntropyLoss(prefix="loss0_")
        net.hybridize(bool(flags), **HYBRID_FLAGS.get(flags, {}))
        hook.register_block(net)
        hook.register_block(loss)
        net.stem.register_forward_pre_hook(lambda *_: None if flags else fall_behind())
        train(net, 3, loss, side=12)
        for images, _ in batches(2, side=12):
            fall_behind()
            net(images)

    assert_same_rows(script)


class Overwrites(nn.Block):
    def __init__(self, hook):
        super().__init__(prefix="net_")
        self.hook, self.first, self.second = hook, nn.Dense(6), nn.Dense(6)

    def forward(self, x):
        fall_behind()
        y = self.first(x)
        x[:], self.first.weight.data()[:] = np.nan, 2
        y *= 3
        self.hook.save_tensor("inside", y)
        z = self.second(y)
        y[:] = np.inf
        self.hook.save_scalar("after", 1.0)
        return self.second(z)


@pytest.mark.parametrize("names_steps", [False, True])
def test_later_writes_are_not_seen_and_other_rows_keep_their_places(assert_same_rows, names_steps):
    def script(hook):
        net = Overwrites(hook)
        net.initialize()
        hook.register_block(net)
        for seed in range(3):
            if names_steps:
                hook.begin_step()
            hook.save_tensor("labels", rows(seed))
            with mx.engine.bulk(100):
                net(rows(seed))

    table = assert_same_rows(script)
    assert not any(table["nan_count"].to_pylist() + table["posinf_count"].to_pylist())


EDITS = {
    "none": lambda arrays: None,
    "norm": lambda arrays: clip_global_norm(arrays, 0.01),
    "value": lambda arrays: [mx.nd.clip(a, -0.01, 0.01, out=a) for a in arrays],
    "mean": lambda arrays: [a.__itruediv__(2) for a in arrays],
    "one": lambda arrays: arrays[0].__iadd__(100),
    "mean and norm": lambda arrays: [EDITS[name](arrays) for name in ("mean", "norm")],
}


@pytest.mark.parametrize(
    ("edit", "passes", "interval"),
    [*((edit, 2, 1) for edit in EDITS), ("one", 1, 1), ("mean", 2, 3)],
)
def test_what_the_script_does_to_gradients(assert_same_rows, edit, passes, interval):
    def script(hook):
        net = mlp()
        net.collect_params().setattr("grad_req", "add" if passes > 1 else "write")
        hook.register_block(net)
        trainer = sgd(net)
        for _ in range(3):
            hook.save_tensor("ahead", rows())
            for seed in range(passes):
                with autograd.record():
                    total = net(rows(seed)).square().sum()
                fall_behind()
                total.backward()
            EDITS[edit](gradients(net))
            trainer.step(4)
            net.collect_params().zero_grad()

    assert WEIGHT in assert_same_rows(script, interval=interval)["name"].to_pylist()


def test_a_second_look_may_run_before_the_engine_has_dropped_the_first():
    """The engine lets later operators start before it calls an operator's deleter."""
    addresses = {name: ctypes.cast(_LIB[name], ctypes.c_void_p).value for name in _engine.SYMBOLS}
    signature, deleters = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 11), []

    @signature
    def push(work, job, deleter, *rest):
        deleters.append((ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter), job))
        return signature(addresses["MXEnginePushSyncND"])(work, job, None, *rest)

    array, requests, recorder = rows(), [Request("x", "gradient")], Mock()
    _engine.bind(
        {**addresses, "MXEnginePushSyncND": ctypes.cast(push, ctypes.c_void_p).value}.values()
    )
    try:
        first = _engine.queue(requests, [array], lambda size: 1)
        array += 1
        second = _engine.queue(requests, [array], lambda size: 1, first, lambda *_: True)
        mx.nd.waitall()
    finally:
        _engine.bind(addresses.values())
    for deleter, job in deleters:
        deleter(job)
    assert not _engine.deliver(deque([first, second]), recorder, None, True, float)
    assert recorder.record_scans.call_count == 2


@pytest.mark.parametrize("channels", [6, 16, 20])
def test_blocked_layouts_and_their_parts(assert_same_rows, channels):
    def script(hook):
        convolution, identity = nn.Conv2D(channels, 3), nn.Lambda(lambda *x: x)
        convolution.initialize()
        hook.register_block(identity)
        y = convolution(mx.nd.random.uniform(1, 2, shape=(2, 16, 9, 9)))
        was_blocked = is_blocked(y)
        identity(y, y[1], y[:1], y.reshape((2, -1)), convolution.weight.data())
        assert is_blocked(y) == was_blocked and (was_blocked or channels % 16)

    assert_same_rows(script, histogram=True)


def test_every_dtype_and_arrays_that_cannot_be_queued(assert_same_rows):
    def script(hook):
        identity = nn.Lambda(lambda *x: x)
        hook.register_block(identity)
        dtypes = ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"]
        identity(*(mx.np.array([[1, 0, 3], [100, 1, 0]], dtype=dtype) for dtype in dtypes))
        odd = mx.nd.array([]), rows().tostype("csr"), mx.nd.amp_cast(rows(), dtype="bfloat16")
        identity(rows(), *odd, rows(1, mx.cpu(1)), mx.nd.array([np.nan, np.inf, -np.inf, 1]))

    assert_same_rows(script)


def test_the_queue_is_bounded(out_dir, monkeypatch):
    monkeypatch.setattr(_sink, "MOST_READINGS", 3)
    net, lengths = mlp(), []
    hook = reducing(out_dir, net)
    net[1].register_forward_hook(lambda *_: lengths.append(len(hook.session.sink.readings)))
    net(rows())
    assert lengths[0] <= 3 and len(finished(hook).tensor_names()) == 12


def failing(F, x):
    return F.take(x, x + 100, mode="raise")


@pytest.mark.parametrize("hybridized", [False, True])
def test_an_operators_error_is_raised_by_the_call(out_dir, hybridized):
    net = nn.HybridSequential(prefix="net_")
    net.add(nn.HybridLambda(failing, prefix="take_"), nn.Flatten())
    net.hybridize(hybridized)
    hook = reducing(out_dir, net)
    with pytest.raises((mx.MXNetError, IndexError), match="out of bound"):
        net(rows())
    assert finished(hook).tensor_names() == ["net_input_0", "take_input_0"]


def train_until_a_pass_fails(net, trainer):
    for fails in False, True:
        with autograd.record():
            y = net(rows())
        y.backward(failing(mx.nd, mx.nd.ones(12)).reshape(4, 3) if fails else None)
        trainer.step(4)


@pytest.mark.parametrize("script_waits", [False, True])
def test_an_error_in_a_backward_pass_reaches_the_script_once(out_dir, script_waits):
    net = mlp()
    hook, trainer = reducing(out_dir, net), sgd(net)
    train_until_a_pass_fails(net, trainer)
    with pytest.raises((mx.MXNetError, IndexError), match="out of bound"):
        gradients(net)[0].asnumpy() if script_waits else net(rows())
    if script_waits:
        with pytest.warns(TeventWarning, match="at step 1, since an operator failed"):
            hook.flush()
    assert finished(hook).tensor(WEIGHT).steps() == [0]
    mx.nd.waitall()


def test_saving_leaves_another_arrays_error_to_the_script(out_dir):
    net = mlp()
    hook, trainer = reducing(out_dir, net), sgd(net)
    train_until_a_pass_fails(net, trainer)
    with pytest.warns(TeventWarning, match="at step 1, since an operator failed"):
        hook.save_scalar("rate", 0.5)
    hook.save_tensor("labels", rows())
    with pytest.raises(mx.MXNetError, match="out of bound"):
        gradients(net)[0].asnumpy()
    assert {"scalar/rate", "labels"} <= set(finished(hook).tensor_names())
    mx.nd.waitall()


FAILURES = {
    mx.MXNetError: lambda: failing(mx.nd, mx.nd.ones(1)),
    IndexError: lambda: mx.np.ones(3)[mx.np.array([7], dtype="int32")],
    ValueError: lambda: mx.np.random.normal(0, -mx.np.ones(1)),
}


@pytest.mark.parametrize("kind", FAILURES)
@pytest.mark.parametrize("way", ["save_scalar", "save_tensor", "queued", "waited"])
def test_a_wait_never_swallows_an_operators_error(out_dir, kind, way):
    net = nn.Lambda(lambda x: FAILURES[kind]())
    hook = (reducing if way == "queued" else hooked)(out_dir, net)
    hook.begin_step()
    with mx.np_shape(), pytest.raises(kind, match=r"out of bound|scale < 0"):
        getattr(hook, way)("x", FAILURES[kind]()) if "save" in way else net(rows())
    hook.save_scalar("after", 1.0)
    hook.close()


def test_a_gradient_stops_the_job_at_the_next_call(out_dir):
    net = mlp()
    rule = ExplodingTensor(collection_names="gradients", action_str="stoptraining")
    hook, trainer = reducing(out_dir, net, rules=[rule]), sgd(net)
    for factor in 1, np.nan:
        with autograd.record():
            y = net(rows()) * factor
        fall_behind()
        y.backward()
        trainer.step(4)
    with pytest.raises(StopTraining):
        net(rows())
    hook.close()


@pytest.mark.slow
def test_rows_are_stored_while_the_script_hangs(out_dir):
    net = mlp()
    hook, trainer = reducing(out_dir, net, flush_seconds=0.05), sgd(net)
    for _ in range(2):
        with autograd.record():
            y = net(rows())
        y.backward()
        trainer.step(4)
    trial, deadline = tmx.create_trial(out_dir), time.monotonic() + 30
    while WEIGHT not in trial.tensor_names(step=1):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    collectors = [each for each in threading.enumerate() if each.name == "tevent-mxnet"]
    hook.close()
    collectors[-1].join(30)
    assert not collectors[-1].is_alive()
