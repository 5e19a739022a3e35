import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn

import tevent.mxnet as tmx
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


def sgd(net, **options):
    return gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1}, **options)


@pytest.fixture(params=[False, True], ids=["imperative", "hybridized"])
def net(request):
    net = mlp()
    net.hybridize(request.param)
    return net


@pytest.mark.parametrize("explicit", [False, True])
def test_weights_are_the_forward_passs_and_gradients_the_backward_passs(out_dir, net, explicit):
    hook, trainer, expected = hooked(out_dir, net), sgd(net), []
    for step in range(3):
        if explicit:
            hook.begin_step()
        backward(net, rows(step))  # the first one ends the deferred initialisation
        expected.append({**values_of(net), **gradients_of(net)})
        gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 0.01)
        trainer.step(4)
        net.collect_params().zero_grad()
    trial = finished(hook)
    for step in range(3):
        assert_recorded(trial, step, expected[step])


def test_deferred_running_statistics_are_read_before_their_first_update(out_dir):
    net = residual()
    hook = hooked(out_dir, net)
    train(net, 2, side=8)
    trial = finished(hook)
    (name,) = trial.tensor_names(regex="running_mean")
    assert not trial.tensor(name).value(0).any()
    assert trial.tensor(name).value(1).any()


@pytest.mark.parametrize("flags", [None, *HYBRID_FLAGS])
@pytest.mark.parametrize("interval", [1, 2])
def test_a_hooked_run_ends_with_the_weights_of_an_unhooked_one(out_dir, flags, interval):
    def run(with_hook):
        net = residual()
        if with_hook:
            hooked(out_dir, net, interval=interval)
        if flags:
            net.hybridize(**HYBRID_FLAGS[flags])
        train(net, 3, side=8)
        evaluate(net, 2, side=8)
        train(net, 2, side=8)
        return {**values_of(net), "next random numbers": mx.nd.random.uniform(shape=4).asnumpy()}

    np.testing.assert_equal(run(True), run(False))


def test_no_backward_pass_means_no_gradient(out_dir, net):
    hook = hooked(out_dir, net)
    net(rows())
    backward(net, rows())
    net(rows())
    with autograd.record():
        y = net(rows())
    autograd.grad(y, [net[0].weight.data()])
    trial = finished(hook)
    assert trial.tensor("gradient/net_dense0_weight").steps() == [1]
    assert trial.tensor("net_dense0_weight").steps() == [0, 1, 2, 3]


def test_frozen_and_unused_parameters_have_no_gradient(out_dir):
    class Heads(nn.Block):
        def __init__(self):
            super().__init__()
            self.trunk = nn.Dense(3, prefix="trunk_", use_bias=False)
            self.heads = nn.Sequential()
            self.heads.add(*(nn.Dense(2, prefix=f"{p}_", use_bias=False) for p in "abc"))

        def forward(self, x):
            return self.heads[self.chosen](self.trunk(x))

    net = Heads()
    net.initialize()
    net.trunk.weight.grad_req = "null"
    hook = hooked(out_dir, net, include_collections=["weights", "gradients"])
    for net.chosen in 0, 1, 0:
        backward(net, rows())
    # Only the Trainer clears these.
    assert net.heads[0].weight.data()._fresh_grad and net.heads[1].weight.data()._fresh_grad
    trial = finished(hook)
    assert {name: trial.tensor(name).steps() for name in trial.tensor_names()} == {
        "trunk_weight": [0, 1, 2],
        "a_weight": [0, 1, 2],
        "b_weight": [1, 2],
        "gradient/a_weight": [0, 2],
        "gradient/b_weight": [1],
    }


def test_the_trainer_still_detects_a_stale_gradient(out_dir, net):
    hooked(out_dir, net)
    trainer = sgd(net)
    backward(net, rows())
    trainer.step(4)
    net(rows())
    with pytest.raises(UserWarning, match="has not been updated by backward"):
        trainer.step(4)


def test_a_backward_pass_that_fails_raises_its_own_error(out_dir, net):
    hook = hooked(out_dir, net)
    with pytest.raises(mx.MXNetError, match="not in a computational graph"):
        net(rows()).backward()
    assert finished(hook).tensor_names(regex="^gradient") == []


def test_micro_batches_give_one_accumulated_gradient(out_dir, net):
    net.collect_params().setattr("grad_req", "add")
    hook = hooked(out_dir, net)
    hook.begin_step()
    for seed in range(3):
        with autograd.record():
            y = net(rows(seed))
        autograd.backward([y])
    trial = finished(hook)
    assert_recorded(trial, 0, gradients_of(net))
    assert trial.events(regex="^gradient").num_rows == 4


def test_several_contexts_give_the_first_value_and_the_summed_gradient(out_dir):
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = mlp(ctx=contexts)
    hook, trainer = hooked(out_dir, net), sgd(net, update_on_kvstore=False)
    hook.begin_step()
    for seed, ctx in enumerate(contexts):
        backward(net, rows(seed, ctx))
    trainer.allreduce_grads()
    weight, trial = net[0].weight, finished(hook)
    expected = {
        weight.name: weight.list_data()[0],
        f"gradient/{weight.name}": weight.list_grad()[0],
    }
    assert_recorded(trial, 0, {name: array.asnumpy() for name, array in expected.items()})
    assert trial.tensor_names(regex="^net_output") == ["net_output_0", "net_output_1"]


def test_several_calls_before_one_backward_pass_warn_once(out_dir, net):
    hooked(out_dir, net)
    with pytest.warns(TeventWarning, match=r"step 0 has no gradients.*begin_step") as caught:
        for _ in range(2):
            with autograd.record():
                y = net(rows(0)) + net(rows(1))
            y.backward()
    assert len(caught) == 1


def test_the_loss_scale_of_amp_is_removed(out_dir, net):
    hook, trainer = hooked(out_dir, net), sgd(net)
    # What amp.init_trainer() does; amp.init() would change every operator of this process.
    trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), trainer._scale
    backward(net, rows())
    unscaled = gradients_of(net)
    with autograd.record(), amp.scale_loss((net(rows()) ** 2).sum(), trainer) as scaled:
        autograd.backward(scaled)
    assert_recorded(finished(hook), 1, unscaled)


def test_a_sparse_gradient(out_dir):
    net = nn.Embedding(6, 3, sparse_grad=True)
    net.initialize()
    hook = hooked(out_dir, net)
    backward(net, mx.nd.array([1, 4]))
    assert net.weight.grad().stype == "row_sparse"
    assert_recorded(finished(hook), 0, gradients_of(net))


def test_a_sparse_parameter_is_recorded_whole(out_dir):
    net = gluon.contrib.nn.SparseEmbedding(6, 3)
    net.initialize()
    hook, trainer, expected = hooked(out_dir, net), sgd(net), []
    expected.append(net.weight._data[0].asnumpy())
    for step in range(3):
        backward(net, mx.nd.array([step]))
        trainer.step(1)
        expected.append(net.weight._reduce().asnumpy())
    trial = finished(hook)
    for step in range(3):
        assert_recorded(trial, step, {net.weight.name: expected[step]})


def test_a_cast_model(out_dir):
    net = mlp()
    hook = hooked(out_dir, net)
    backward(net, rows())
    net.cast("float64")
    backward(net, rows().astype("float64"))
    trial = finished(hook)
    assert_recorded(trial, 1, {**values_of(net), **gradients_of(net)})
    assert trial.tensor("net_dense0_weight").value(1).dtype == "float64"


def test_d3_a_step_keeps_the_mode_it_began_in(out_dir, net):
    schedule = tmx.SaveConfig(
        {
            tmx.modes.TRAIN: tmx.SaveConfigMode(save_interval=1),
            tmx.modes.EVAL: tmx.SaveConfigMode(start_step=1, save_interval=1),
        }
    )
    hook = hooked(out_dir, net, save_config=schedule, include_collections=["weights", "gradients"])
    hook.set_mode(tmx.modes.TRAIN)
    with autograd.record():
        y = net(rows())
    hook.set_mode(tmx.modes.EVAL)
    y.backward()
    net(rows())
    net(rows())
    hook.set_mode(tmx.modes.TRAIN)
    backward(net, rows())
    trial = finished(hook)
    weight, gradient = (trial.tensor(f"{p}net_dense0_weight") for p in ("", "gradient/"))
    assert (weight.steps(), gradient.steps()) == ([0, 2, 3], [0, 3])
    assert (weight.steps(tmx.modes.TRAIN), weight.steps(tmx.modes.EVAL)) == ([0, 1], [1])
