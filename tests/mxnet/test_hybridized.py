import gc

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import tevent.mxnet
from tests.mxnet.models import (
    HYBRID_FLAGS,
    assert_recorded,
    backward,
    evaluate,
    finished,
    gradients_of,
    hooked,
    mlp,
    residual,
    rows,
    train,
    values_of,
)
from tevent.exceptions import TeventWarning


def assert_same_tensors(trial, reference):
    assert trial.tensor_names() == reference.tensor_names()
    for name in reference.tensor_names():
        values, expected = trial.tensor(name).values(), reference.tensor(name).values()
        assert values.keys() == expected.keys(), name
        for step, value in values.items():
            np.testing.assert_allclose(value, expected[step], rtol=1e-4, atol=1e-4, err_msg=name)


def residual_run(out_dir, hybridize, when):
    net, loss = residual(), gluon.loss.SoftmaxCrossEntropyLoss(prefix="loss0_")
    if when in ("before", "before a call"):
        hybridize(net, loss)
    if when == "before a call":
        evaluate(net, 1, loss, side=8)
    hook = hooked(out_dir, net, loss)
    if when == "after":
        hybridize(net, loss)
    evaluate(net, 1, loss, side=8)
    mx.random.seed(1)
    train(net, 2, loss, side=8)
    evaluate(net, 1, loss, side=8)
    return finished(hook)


@pytest.fixture(scope="module")
def unhybridized(tmp_path_factory):
    return residual_run(tmp_path_factory.mktemp("unhybridized"), None, "never")


@pytest.mark.filterwarnings("error::UserWarning")  # MXNet warns of forward hooks and op hooks
@pytest.mark.parametrize("when", ["before", "before a call", "after"])
@pytest.mark.parametrize("flags", HYBRID_FLAGS)
def test_names_and_values_are_those_of_the_unhybridized_net(out_dir, unhybridized, flags, when):
    def hybridize(*blocks):
        for block in blocks:
            block.hybridize(**HYBRID_FLAGS[flags])

    assert_same_tensors(residual_run(out_dir, hybridize, when), unhybridized)


@pytest.mark.parametrize("flags", HYBRID_FLAGS)
def test_a_partly_hybridized_net(out_dir, unhybridized, flags):
    def hybridize(net, loss):
        net.body.hybridize(**HYBRID_FLAGS[flags])
        net.stem.hybridize(**HYBRID_FLAGS[flags])

    assert_same_tensors(residual_run(out_dir, hybridize, "after"), unhybridized)


class Recurrent(nn.HybridBlock):
    """Its layers take a parameter, and take and give several tensors."""

    def __init__(self):
        super().__init__(prefix="net_")
        with self.name_scope():
            self.offset = self.params.get("offset", shape=(4, 6))
            self.add = nn.HybridLambda(lambda F, x, y: x + y, prefix="add_")
            self.split = nn.HybridLambda(lambda F, x: F.split(x, 2, axis=0), prefix="split_")
            self.cell = gluon.rnn.LSTMCell(6, input_size=6)

    def hybrid_forward(self, F, x, state, offset):
        self.cell.reset()
        halves, states = self.split(self.add(x, offset)), [state, state]
        for index in range(2):
            output, states = self.cell(halves[index], states)
        return output, states[1]


@pytest.mark.parametrize("called_before", [False, True])
def test_layers_with_several_inputs_and_outputs(tmp_path, called_before):
    def run(hybridized):
        mx.random.seed(3)
        net, inputs = Recurrent(), (rows(), rows(1)[:2])
        net.initialize(mx.init.Normal(1))
        net.hybridize(hybridized)
        if called_before:
            net(*inputs)
        hook = hooked(tmp_path / str(hybridized), net)
        net(*inputs)
        return finished(hook)

    assert_same_tensors(run(True), run(False))


def test_hybridizing_and_undoing_it_during_a_run(out_dir):
    net = mlp()
    hook, outputs = hooked(out_dir, net), []
    for step, active in enumerate([False, True, False, True]):
        net.hybridize(active)
        outputs.append(net(rows(step)[: step + 1]).asnumpy())
    trial = finished(hook)
    for step, output in enumerate(outputs):
        assert_recorded(trial, step, {"net_dense1_output_0": output})


def test_the_blocks_own_graph_and_operator_are_untouched(out_dir):
    net = mlp()
    net.hybridize()
    net(rows())
    operator, graph = net._cached_op, net._cached_graph[1].tojson()
    hooked(out_dir, net)
    net(rows())
    assert net._cached_op is operator
    assert net._cached_graph[1].tojson() == graph


def test_a_backward_pass_after_close(out_dir):
    net = residual()
    net.hybridize()
    hook = hooked(out_dir, net)
    with autograd.record():
        scores = net(mx.nd.ones((2, 1, 8, 8)))
    hook.close()
    gc.collect()
    scores.backward()
    assert net.stem.weight.grad().asnumpy().any()


def test_two_hooks_on_one_block(tmp_path):
    net = mlp()
    net.hybridize()
    first, second = (hooked(tmp_path / name, net) for name in "ab")
    for _ in range(2):
        backward(net, rows())
    trial = finished(first)
    assert len(trial.tensor_names(step=1)) == 16
    assert_same_tensors(finished(second), trial)


def test_a_symbol_is_not_data_and_begins_no_step(out_dir):
    net = mlp()
    hook = hooked(out_dir, net, include_regex="net_input")
    net(rows())
    net(mx.sym.var("data"))
    trial = finished(hook)
    assert (hook.step, trial.events().num_rows) == (0, 1)


def test_a_model_inside_an_unregistered_hybridized_block_warns(out_dir):
    outer = nn.HybridSequential(prefix="outer_")
    outer.add(mlp())
    hooked(out_dir, outer[0])
    outer.hybridize()
    with pytest.warns(TeventWarning, match="'net' are not seen.*'outer'; register that block"):
        outer(rows())


def assert_warns_once_and_saves_the_rest(out_dir, net, cause):
    hook = hooked(out_dir, net)
    with pytest.warns(TeventWarning, match=rf"'net': .*{cause}.*hybridize\(False\)") as caught:
        outputs = [net(rows()).asnumpy() for _ in range(2)]
    (warning,) = (w for w in caught if w.category is TeventWarning)
    assert_recorded(finished(hook), 1, {**values_of(net), "net_output_0": outputs[1]})
    return str(warning.message)


def test_an_optimized_graph_warns_once(out_dir):
    net = nn.HybridSequential(prefix="net_")
    net.add(nn.Dense(5, activation="relu", prefix="fused_"))
    net.initialize()
    net.optimize_for(rows(), backend="MKLDNN")
    assert "fused_input_0" in assert_warns_once_and_saves_the_rest(out_dir, net, "optimize_for")


def test_the_scripts_own_op_hook_goes_on_working(out_dir):
    net, names = mlp(), []
    net.hybridize()
    net.register_op_hook(lambda name, operator, handle: names.append(name))
    with pytest.warns(UserWarning, match="experimental"):
        assert_warns_once_and_saves_the_rest(out_dir, net, "op hook of its own")
    assert names.count(b"net_dense0_fwd_output") == 2


def test_a_layer_whose_result_is_unused_warns_once(out_dir):
    class Wasteful(nn.HybridBlock):
        def __init__(self):
            super().__init__(prefix="net_")
            self.used, self.unused = nn.Dense(2), nn.Activation("relu", prefix="unused_")

        def hybrid_forward(self, F, x):
            self.unused(x)
            return self.used(x)

    net = Wasteful()
    net.initialize()
    net.hybridize()
    message = assert_warns_once_and_saves_the_rest(out_dir, net, "dropped")
    assert message.startswith("unused_output_0 cannot")


@pytest.mark.filterwarnings("ignore:Cannot decide type")
def test_an_exported_model_gives_parameters_gradients_and_its_own_tensors(out_dir, tmp_path):
    net = mlp()
    net.hybridize()
    hooked(tmp_path / "exporting", net)
    net(rows())
    net.export(str(tmp_path / "net"))
    files = str(tmp_path / "net-symbol.json"), ["data"], str(tmp_path / "net-0000.params")
    imported = gluon.SymbolBlock.imports(*files)
    hook = hooked(out_dir, imported)
    backward(imported, rows())
    trial = finished(hook)
    assert_recorded(trial, 0, {**values_of(net), **gradients_of(imported)})
    assert trial.tensor_names(regex="put_") == [f"{imported.name}_{s}put_0" for s in ("in", "out")]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["dynamic", "static_shape"])
def test_resnet18(tmp_path, flags):
    def run(name, hybridized):
        mx.random.seed(5)
        net = gluon.model_zoo.vision.resnet18_v1(classes=10, prefix="net_")
        net.initialize(mx.init.Xavier())
        net.hybridize(hybridized, **HYBRID_FLAGS[flags])
        schedule = {"interval": 2, "include_regex": "put_"}
        hook = name and hooked(tmp_path / name, net, **schedule)
        evaluate(net, 1, side=32)
        train(net, 3, side=32)
        return values_of(net), hook and finished(hook)

    (weights, trial), (unhooked_weights, _) = run("hybridized", True), run(None, True)
    np.testing.assert_equal(weights, unhooked_weights)
    _, reference = run("imperative", False)
    assert trial.tensor_names() == reference.tensor_names()
    for name in trial.tensor_names():
        value, expected = (each.tensor(name).value(0) for each in (trial, reference))
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("returns_it", [True, False])
def test_a_loss_inside_the_graph_is_examined_at_every_step(out_dir, returns_it, monkeypatch):
    class WithLoss(gluon.HybridBlock):
        def __init__(self):
            super().__init__(prefix="net_")
            self.loss = gluon.loss.L1Loss(prefix="l1loss0_")

        def hybrid_forward(self, F, x):
            losses = self.loss(x, F.zeros_like(x))
            return x * 2, losses if returns_it else F.sum(losses)

    if returns_it:
        monkeypatch.setattr("tevent.mxnet._hybridized.Twin.run", None)
    net = WithLoss()
    net.hybridize()
    with tevent.mxnet.Hook(out_dir, on_error="raise") as hook:
        hook.register_block(net)
        for step in range(7):
            net(mx.nd.array([[-3], [np.nan if step >= 4 else 1]]))
    loss = tevent.create_trial(out_dir).tensor("l1loss0_output_0")
    assert loss.steps() == [0, 4]
    np.testing.assert_equal([loss.value(0), loss.value(4)], [[3, 1], [3, np.nan]])
