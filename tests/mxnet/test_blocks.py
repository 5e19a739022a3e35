import copy
import pickle

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import tevent.mxnet as tmx
from tests.mxnet.models import (
    assert_recorded,
    backward,
    finished,
    gradients_of,
    hooked,
    mlp,
    residual,
    rows,
    values_of,
)
from tevent.exceptions import SMDebugTypeError, TeventWarning


def test_layer_tensors_equal_those_that_gluons_own_hooks_see(out_dir):
    net, seen = mlp(), {}

    def note(block, inputs, output):
        if isinstance(output, mx.nd.NDArray):
            seen[f"{block.name}_input_0"] = inputs[0].asnumpy()
            seen[f"{block.name}_output_0"] = output.asnumpy()

    net.apply(lambda block: block.register_forward_hook(note))
    hook = hooked(out_dir, net, include_regex="put_")
    net(rows())
    trial = finished(hook)
    assert trial.tensor_names() == sorted(seen)
    assert_recorded(trial, 0, seen)


def test_inputs_are_taken_before_the_call(out_dir):
    net = nn.Lambda(lambda x: mx.nd.relu(x, out=x), prefix="clamp_")
    hook = hooked(out_dir, net)
    net(mx.nd.array([2, -3]))
    assert_recorded(finished(hook), 0, {"clamp_input_0": [2, -3], "clamp_output_0": [2, 0]})


def test_nested_results_are_numbered(out_dir):
    net = gluon.rnn.LSTM(3, prefix="lstm_")
    net.initialize()
    hook = hooked(out_dir, net, include_regex="output")
    output, (hidden, cell) = net(rows().reshape((2, 2, 6)), net.begin_state(2))
    expected = {f"lstm_output_{k}": a.asnumpy() for k, a in enumerate([output, hidden, cell])}
    assert_recorded(finished(hook), 0, expected)


@pytest.mark.parametrize("prefix", ["l2loss10_", "l2loss123_", "objective_", ""])
def test_d9_a_loss_of_any_name_is_in_losses_and_counts_no_steps(out_dir, prefix):
    net, loss = mlp(), gluon.loss.L2Loss(prefix=prefix)
    hook = hooked(out_dir, loss, net, save_all=False)
    value = loss(net(rows()), mx.nd.zeros((4, 3)))
    trial, name = finished(hook), f"{prefix or 'l2loss_'}output_0"
    assert hook.step == 0
    assert trial.tensor_names() == trial.tensor_names(collection="losses") == [name]
    assert trial.events()["kind"].to_pylist() == ["loss"]
    assert_recorded(trial, 0, {name: value.asnumpy()})


def test_any_block_can_be_a_loss(out_dir):
    net, loss = mlp(), nn.Lambda("square", prefix="energy_")
    hook = hooked(out_dir, net, save_all=False)
    hook.register_loss(loss)
    loss(net(rows()))
    assert finished(hook).tensor_names(collection="losses") == ["energy_output_0"]


@pytest.mark.parametrize("build", [mlp, gluon.loss.L2Loss])
def test_a_repeat_only_warns(out_dir, build):
    block = build()
    hook = hooked(out_dir, block)
    with pytest.warns(TeventWarning, match="already registered"):
        hook.register_hook(block)


def test_only_blocks_can_be_registered(out_dir):
    with pytest.raises(SMDebugTypeError, match="Gluon Block"):
        hooked(out_dir, mx.sym.var("data"))


@pytest.mark.parametrize("hybridized", [False, True])
def test_add_block_tensors_before_and_during_the_run(out_dir, hybridized):
    net = mlp()
    net.hybridize(hybridized)
    hook = hooked(out_dir, include_collections=["picked"])
    picked = hook.get_collection("picked")
    picked.add_block_tensors(net[1], inputs=True)
    hook.register_block(net)
    net(rows())
    picked.add_block_tensors(net[0].act)
    net(rows())
    trial = finished(hook)
    assert {name: trial.tensor(name).steps() for name in trial.tensor_names()} == {
        "net_dense0_tanh_output_0": [1],
        "net_dense1_input_0": [0, 1],
        "net_dense1_output_0": [0, 1],
    }


def test_a_block_that_shares_its_parents_name_is_named_by_its_place(out_dir):
    net = residual()
    hook = hooked(out_dir, net, include_regex=r"^net(\.body)?_output")
    scores = net(mx.nd.ones((1, 1, 8, 8)))
    trial = finished(hook)
    assert trial.tensor_names() == ["net.body_output_0", "net.body_output_1", "net_output_0"]
    assert_recorded(trial, 0, {"net_output_0": scores.asnumpy()})


def test_two_models_with_the_same_names_are_kept_apart(out_dir):
    first, second = mlp(), mlp()
    hook = hooked(out_dir, first)
    hook.begin_step()
    backward(first, rows())
    hook.register_block(second)
    backward(second, rows())
    trial = finished(hook)
    assert trial.events().num_rows == len(trial.tensor_names()) == 32
    assert_recorded(trial, 0, {**values_of(first), **gradients_of(first)})
    assert_recorded(trial, 0, {f"net.2.{name}": v for name, v in values_of(second).items()})


def test_a_model_called_by_another_begins_no_step(out_dir):
    net = mlp()
    hook = hooked(out_dir, net, net[0])
    net(rows())
    assert hook.step == 0
    net(rows())
    assert hook.step == 1


def test_a_call_that_raises_does_not_stop_the_steps(out_dir):
    net = mlp()
    hook = hooked(out_dir, net)
    net(rows())
    with pytest.raises(mx.MXNetError):
        net(mx.nd.ones((4, 2)))
    net.forward(x=rows())
    assert hook.step == 2


def test_a_layer_added_later_is_recorded(out_dir):
    net = mlp()
    hook = hooked(out_dir, net)
    net(rows())
    net.add(nn.Dense(2, prefix="late_"))
    net[2].initialize()
    backward(net, rows())
    assert finished(hook).tensor_names(regex="late") == [
        "gradient/late_bias",
        "gradient/late_weight",
        "late_bias",
        "late_input_0",
        "late_output_0",
        "late_weight",
    ]


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_model_in_numpy_mode(out_dir, hybridized):
    mx.npx.set_np()
    try:
        net = mlp()
        net.hybridize(hybridized)
        hook = hooked(out_dir, net)
        with autograd.record():
            y = net(mx.np.ones((4, 6)))
        y.backward()
        expected = {**gradients_of(net), "net_dense1_output_0": y.asnumpy()}
    finally:
        mx.npx.reset_np()
    assert_recorded(finished(hook), 0, expected)


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_step_that_is_not_due_touches_nothing(out_dir, monkeypatch, hybridized):
    net = mlp()
    net.hybridize(hybridized)
    hook = hooked(out_dir, net, interval=3)
    backward(net, rows())
    monkeypatch.delattr(nn.Block, "collect_params")
    with monkeypatch.context() as patch:
        patch.delattr(mx.nd.NDArray, "wait_to_read")
        patch.delattr(mx.nd.NDArray, "_fresh_grad")
        patch.setattr(mx.base._LIB, "MXCachedOpRegisterOpHook", None)
        for _ in range(2):
            backward(net, rows())
    backward(net, rows())
    assert finished(hook).steps() == [0, 3]


@pytest.mark.parametrize("order", [1, -1])
def test_close_takes_each_hook_off(tmp_path, order):
    net, objects = mlp(), []
    net.apply(objects.append)
    objects += net.collect_params().values()
    before = [set(vars(each)) for each in objects]
    plain_backward = mx.base._LIB.MXAutogradBackwardEx
    closed_first, closed_last = [hooked(tmp_path / name, net) for name in "ab"][::order]
    backward(net, rows())
    assert len(finished(closed_first).tensor_names()) == 16
    backward(net, rows())
    assert len(finished(closed_last).tensor_names(step=1)) == 16
    assert [set(vars(each)) for each in objects] == before
    assert mx.base._LIB.MXAutogradBackwardEx is plain_backward
    with pytest.warns(TeventWarning, match="closed"):
        closed_last.register_block(net)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_is_inert_and_uses_its_own_weights(tmp_path, clone):
    net = mlp()
    hooks = [hooked(tmp_path / name, net) for name in "ab"]
    net(rows())
    other = clone(net)
    for parameter in other.collect_params().values():
        parameter.data()[:] = 0
    assert not other(rows()).asnumpy().any()
    assert net(rows()).asnumpy().any()
    assert b"tevent" not in pickle.dumps(net)
    for hook in hooks:
        trial = finished(hook)
        assert (trial.steps(), trial.events(regex="put_").num_rows) == ([0, 1], 16)


def test_get_hook_gives_the_last_hook_or_none(out_dir, tmp_path):
    assert tmx.get_hook(tmp_path / "absent.json") is None
    assert hooked(out_dir) is tmx.get_hook()


@pytest.mark.parametrize("number", [0, 9, 10, 12345])
def test_losses_have_any_numeric_suffix(out_dir, number):
    with tmx.Hook(out_dir) as hook:
        losses = hook.get_collection("losses")
        assert losses.matches(f"l2loss{number}_output_0")
        assert not losses.matches(f"l2loss{number}_input_0")
