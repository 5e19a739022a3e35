"""The record is what training did: its gradients, its steps and modes, and its names."""

import gc
import tracemalloc
import weakref

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn
from mxnet.gluon.utils import clip_global_norm

import tevent.mxnet as tmx
from tests.mxnet.models import backward, finished, hooked, mlp, residual, rows, train
from tevent.exceptions import TeventWarning

WEIGHT = "gradient/net_dense0_weight"


def sgd(block, kind=gluon.Trainer, **options):
    return kind(block.collect_params(), "sgd", {"learning_rate": 0.01}, **options)


def stored(trial, name, *columns):
    table = trial.events(regex=f"^{name}$", columns=list(columns))
    return [tuple(row[column] for column in columns) for row in table.to_pylist()]


def gradients(net):
    return [parameter.grad() for parameter in net.collect_params().values()]


def assert_gradient(trial, step, expected):
    np.testing.assert_allclose(trial.tensor(WEIGHT).value(step), expected, rtol=1e-5, atol=1e-6)


CLIPS = {
    "none": lambda arrays: None,
    "norm": lambda arrays: clip_global_norm(arrays, 0.01),
    "value": lambda arrays: [mx.nd.clip(a, -0.01, 0.01, out=a) for a in arrays],
}
EDITS = {"none": lambda a: a, "mean": lambda a: a / 3, "all-reduce": lambda a: (a + 100) / 2}


@pytest.mark.parametrize(
    ("edit", "clip"),
    [("none", "value"), *((edit, clip) for edit in EDITS for clip in ("none", "norm"))],
)
def test_gradients_are_summed_and_unclipped(out_dir, edit, clip):
    net = mlp()
    net.collect_params().setattr("grad_req", "add")
    hook, trainer = hooked(out_dir, net), sgd(net)
    for _ in range(2):
        for seed in range(3):
            backward(net, rows(seed))
        for array in gradients(net):
            array[:] = EDITS[edit](array)
        expected = net[0].weight.grad().asnumpy()
        CLIPS[clip](gradients(net))
        trainer.step(12)
        net.collect_params().zero_grad()
    trial = finished(hook)
    assert stored(trial, "net_output_0", "train_step") == [(0,)] * 3 + [(1,)] * 3
    assert_gradient(trial, 5, expected)


def test_contexts_whose_calls_are_steps_give_the_whole_sum(out_dir):
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = mlp(ctx=contexts)
    hook, trainer, expected = hooked(out_dir, net), sgd(net), []
    for _ in range(2):
        for seed, ctx in enumerate(contexts):
            backward(net, rows(seed, ctx))
            expected.append(sum(a.asnumpy() for a in net[0].weight.list_grad()[: seed + 1]))
        trainer.step(8)
    trial = finished(hook)
    for step, gradient in enumerate(expected):
        assert_gradient(trial, step, gradient)


@pytest.mark.parametrize("passes_follow_calls", [False, True])
def test_gradients_stay_due_until_every_context_has_had_its_pass(out_dir, passes_follow_calls):
    contexts = [mx.cpu(0), mx.cpu(1)]
    net = mlp(ctx=contexts)
    hook, trainer, expected = hooked(out_dir, net, interval=4), sgd(net), {}
    for iteration in range(3):
        waiting = []
        for seed, ctx in enumerate(contexts):
            with autograd.record():
                waiting.append(net(rows(seed, ctx)).square().sum())
            while waiting and (passes_follow_calls or seed):
                waiting.pop().backward()
        expected[iteration] = sum(array.asnumpy() for array in net[0].weight.list_grad())
        trainer.step(8)
    trial = finished(hook)
    assert stored(trial, WEIGHT, "step", "train_step") == [(1, 0), (5, 2)]
    assert_gradient(trial, 1, expected[0])
    assert_gradient(trial, 5, expected[2])


def update_by_hand(net):
    for parameter in net.collect_params().values():
        parameter.data()[:] -= 0.01 * parameter.grad()


@pytest.mark.parametrize("style", ["trainer", "named steps", "idle trainer"])
def test_an_accumulated_gradient_stays_due_until_its_update(out_dir, style):
    net = mlp()
    net.collect_params().setattr("grad_req", "add")
    hook, trainer, expected = hooked(out_dir, net, interval=4), sgd(net), []
    for _ in range(3):
        for seed in range(3):
            if style == "named steps":
                hook.begin_step()
            backward(net, rows(seed))
        for array in gradients(net):
            array /= 12
        expected.append(net[0].weight.grad().asnumpy())
        clip_global_norm(gradients(net), 0.01)
        update_by_hand(net) if style == "idle trainer" else trainer.step(1)
        net.collect_params().zero_grad()
    trial = finished(hook)
    assert stored(trial, WEIGHT, "step", "train_step") == [(2, 0), (5, 1), (8, 2)]
    for step, gradient in zip((2, 5, 8), expected, strict=True):
        assert_gradient(trial, step, gradient)


def test_a_sum_that_no_update_applies_is_reported(out_dir):
    net = mlp()
    net.collect_params().setattr("grad_req", "add")
    hook, _ = hooked(out_dir, net, interval=4), sgd(net)
    for seed in range(2):
        backward(net, rows(seed))
    with pytest.warns(TeventWarning, match="due at step 0.*no update"):
        assert not finished(hook).tensor_names(regex="^gradient")


def test_a_nan_for_which_the_script_leaves_out_the_update_is_stored(out_dir):
    net = mlp()
    net.collect_params().setattr("grad_req", "add")
    hook, trainer = hooked(out_dir, net, interval=4, include_collections="gradients"), sgd(net)
    for factor in np.nan, 1:
        net.collect_params().zero_grad()
        backward(net, rows() * factor)
    trainer.step(4)
    weight = finished(hook).tensor(WEIGHT)
    assert [np.isnan(weight.value(step)).any() for step in (0, 1)] == [True, False]


def test_updates_by_hand_count_beside_an_idle_trainer(out_dir):
    net = mlp()
    hook, _ = hooked(out_dir, net), sgd(net)
    for seed in range(3):
        backward(net, rows(seed))
        update_by_hand(net)
    assert stored(finished(hook), WEIGHT, "train_step") == [(0,), (1,), (2,)]


class WithAPeer(gluon.Trainer):
    """Sums across machines in the way that Horovod's subclass does."""

    def _allreduce_grads(self):
        for parameter in self._params:
            parameter.grad()[:] += 5


@pytest.mark.parametrize("clips", [False, True])
def test_the_sum_across_machines_is_stored(out_dir, clips):
    net = mlp()
    hook, trainer = hooked(out_dir, net), sgd(net, WithAPeer, kvstore=None)
    backward(net, rows())
    expected = net[0].weight.grad().asnumpy() + 5
    if clips:
        trainer.allreduce_grads()
        clip_global_norm(gradients(net), 0.01)
    (trainer.update if clips else trainer.step)(4)
    assert_gradient(finished(hook), 0, expected)


def test_a_sum_that_stays_in_the_store_is_left_out(out_dir):
    net = mlp()
    hook, trainer = hooked(out_dir, net), sgd(net, WithAPeer, kvstore=mx.kv.create("local"))
    backward(net, rows())
    with pytest.warns(TeventWarning, match="update_on_kvstore=False"):
        trainer.step(4)
    assert not finished(hook).tensor_names(regex="^gradient")


def test_a_sum_of_clipped_gradients_is_left_out(out_dir):
    net = mlp()
    hook, trainer = hooked(out_dir, net), sgd(net, WithAPeer, kvstore=None)
    backward(net, rows())
    with pytest.warns(TeventWarning, match="their sum across machines"):
        clip_global_norm(gradients(net), 0.01)
    trainer.step(4)
    assert not finished(hook).tensor_names(regex="^gradient")


def test_an_update_that_amp_skips_counts(out_dir):
    net = mlp()
    hook, trainer = hooked(out_dir, net), sgd(net)
    # What amp.init_trainer() does; amp.init() would change every operator of this process.
    scaler = trainer._amp_loss_scaler = LossScaler()
    trainer._amp_original_scale = trainer._scale

    def has_overflow(parameters):  # MXNet's own check has no kernel for the CPU
        found = not np.isfinite(net[0].weight.grad().asnumpy()).all()
        scaler._loss_scale = scaler._next_loss_scale
        scaler._next_loss_scale /= 1 + found
        return found

    scaler.has_overflow = has_overflow
    for factor in np.inf, 1:
        with autograd.record(), amp.scale_loss(net(rows()).sum() * factor, trainer) as scaled:
            autograd.backward(scaled)
        amp.unscale(trainer)
        expected = net[0].weight.grad().asnumpy()
        clip_global_norm(gradients(net), 0.01, check_isfinite=False)
        trainer.step(4)
    trial = finished(hook)
    assert stored(trial, "scalar/step_skipped", "train_step", "max") == [(0, 1), (1, 0)]
    assert trial.tensor("scalar/loss_scale").value(0) == 65536
    assert_gradient(trial, 1, expected)


@pytest.mark.parametrize("count", [1, 2])
def test_a_sparse_gradient_is_not_made_dense(out_dir, count):
    contexts = [mx.cpu(index) for index in range(count)]
    net = nn.Embedding(100_000, 16, sparse_grad=True, prefix="table_")
    net.initialize(mx.init.One(), ctx=contexts)
    hook = hooked(
        out_dir, net, include_collections="gradients", reduction_config=tmx.ReductionConfig()
    )
    hook.begin_step()
    tracemalloc.start()
    try:
        for ctx in contexts:
            backward(net, mx.nd.array([1, 4], ctx=ctx))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    found = stored(finished(hook), "gradient/table_weight", "numel", "min", "max")
    assert found == [(1_600_000, 0, 2 * count)]


class Task(nn.Block):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Dense(4, prefix="encoder_"), nn.Dense(6, prefix="decoder_")
        self.initialize()


PHASES = "TRAIN", "TRAIN", "EVAL", "EVAL", "TRAIN"


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("registered", ["task", "both", "frozen encoder"])
def test_models_share_a_step_and_validation_is_found(out_dir, registered, explicit):
    task, loss, x = Task(), gluon.loss.L2Loss(prefix="l2loss0_"), rows()
    models = [task] if registered == "task" else [task.encoder, task.decoder]
    hook, is_frozen = hooked(out_dir, loss, *models), registered == "frozen encoder"
    trainers = [sgd(block) for block in (task.decoder, task.encoder)[: 2 - is_frozen]]
    for phase in PHASES:
        if explicit:
            hook.begin_step()
        given = task.encoder(x) if is_frozen else x
        with autograd.record() if phase == "TRAIN" else autograd.pause():
            value = loss(task.decoder(given if is_frozen else task.encoder(given)), x)
        if phase == "TRAIN":
            value.backward()
            for trainer in trainers:
                trainer.step(4)
    trial = finished(hook)
    expected = list(zip(range(5), PHASES, [0, 1, 2, 2, 2], strict=True))
    for name in "encoder_input_0", "l2loss0_output_0":
        assert stored(trial, name, "step", "mode", "train_step") == expected
    assert trial.tensor("gradient/decoder_weight").steps() == [0, 1, 4]


def test_a_layer_that_is_called_beside_its_model_begins_no_step(out_dir):
    net = mlp()
    hook = hooked(out_dir, net)
    for _ in range(2):
        with autograd.record():
            total = net(rows()).sum() + net[0](rows()).sum()
        total.backward()
    net(rows())
    net[0](rows())
    assert stored(finished(hook), "net_dense0_output_1", "step") == [(0,), (1,), (2,)]


@pytest.mark.parametrize("hybridized", [False, True])
def test_rows_know_their_layer_and_every_parameter_has_a_collection(out_dir, hybridized):
    net, loss = residual(), gluon.loss.SoftmaxCrossEntropyLoss()
    net.hybridize(hybridized)
    hook = hooked(out_dir, net, loss)
    train(net, 1, loss, side=8)
    trial, norm = finished(hook), net.body[1]
    found = {name: rest for name, *rest in stored(trial, ".*", "name", "layer", "layer_type")}
    for name in norm.gamma.name, f"gradient/{norm.beta.name}", f"{norm.name}_output_1":
        assert found[name] == ["body.1", "BatchNorm"]
    assert found["net_input_0"] == ["", "Residual"]
    assert found[f"{loss.name}_output_0"] == [None, "SoftmaxCrossEntropyLoss"]
    weights, biases = (trial.tensor_names(collection=name) for name in ("weights", "biases"))
    assert sorted(weights + biases) == sorted(net.collect_params())
    assert norm.beta.name in biases


def test_a_new_head_takes_over_the_name_of_the_old(out_dir):
    net = mlp()
    hook, old = hooked(out_dir, net), net[1]
    backward(net, rows())
    net.register_child(nn.Dense(7, prefix=old.prefix), "1")
    net[1].initialize()
    backward(net, rows())
    trial = finished(hook)
    assert trial.tensor("net_dense1_output_0").shape(1) == (4, 7)
    assert trial.tensor("gradient/net_dense1_bias").shape(1) == (7,)


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_forgotten_hook_keeps_nothing_alive(out_dir, hybridized):
    net, loss = mlp(), gluon.loss.L2Loss(prefix="objective_")
    net.hybridize(hybridized)
    hooked(out_dir, net, loss)
    trainer = sgd(net)
    backward(net, rows())
    trainer.step(4)
    backward(net, rows())
    held = [weakref.ref(each) for each in (net, net[0].weight, loss, trainer)]
    del net, loss, trainer
    gc.collect()
    assert [each() for each in held] == [None] * 4


@pytest.mark.parametrize("broken", ["_gradients.gradient_of", "_blocks.twin_of"])
def test_a_fault_of_the_hook_stays_out_of_training(out_dir, monkeypatch, broken):
    net = mlp()
    net.hybridize()
    hooked(out_dir, net)
    monkeypatch.setattr(f"tevent.mxnet.{broken}", lambda *args: 1 / 0)
    with pytest.warns(TeventWarning, match="the hook met ZeroDivisionError"):
        backward(net, rows())
    assert net[0].weight.grad().asnumpy().any()
