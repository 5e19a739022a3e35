"""`tevent.watch` as the only line in a Gluon script."""

import sys
import threading
import time

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import tevent
from tests.cli.running import invoke, start
from tests.mxnet import models
from tests.mxnet.models import gradients_of, mlp, rows, values_of
from tests.watched import (
    FULL,
    TINY,
    assert_holds_careful_record,
    assert_norms,
    column,
    finished,
    states,
)
from tevent.exceptions import TeventWarning
from tevent.mxnet._taps import Tap

pytestmark = pytest.mark.usefixtures("long_strides")
LOSS, WEIGHT = "l2loss0_output_0", "net_dense0_weight"
TOTAL = "backward_loss_output_0"
BUDGETS = pytest.mark.parametrize("budget", [None, TINY])


def trainer_of(net, **options):
    return gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1, **options})


def l2():
    return gluon.loss.L2Loss(prefix="l2loss0_")


def held_back(array, wait=lambda: time.sleep(0.02)):
    """The same values, which the engine gets only after `wait`."""

    class Gate(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            wait()
            self.assign(out_data[0], req[0], in_data[0])

    @mx.operator.register("watch_gate")
    class GateProperties(mx.operator.CustomOpProp):
        def create_operator(self, *_):
            return Gate()

    return mx.nd.Custom(array, op_type="watch_gate")


def backward(net, loss, seed=0):
    with autograd.record():
        value = loss(net(rows(seed)), mx.nd.zeros((4, 3)))
    value.backward()
    return value


@pytest.mark.parametrize("flags", [None, {}])
def test_it_gives_the_careful_record_and_changes_nothing(tmp_path, flags):
    def train(attach):
        with mx.name.NameManager():
            net, loss = models.residual(), gluon.loss.SoftmaxCrossEntropyLoss()
        if flags is not None:
            net.hybridize(**flags)
        hook = attach(net, loss)
        models.train(net, 10, loss, side=8)
        models.evaluate(net, 2, loss, side=8)
        return hook and finished(hook), list(values_of(net).values())

    reduced = {"reduction_config": tevent.ReductionConfig()}
    careful, _ = train(lambda *blocks: models.hooked(tmp_path / "careful", *blocks, **reduced))
    full, values = train(lambda net, _: tevent.watch(net, out_dir=tmp_path / "full", budget=None))
    thin, more = train(lambda net, _: tevent.watch(net, out_dir=tmp_path / "thin", budget=TINY))
    np.testing.assert_equal([values, more], [train(lambda *_: None)[1]] * 2)
    for trial in full, thin:
        assert not trial.gaps and len(trial.tensor_names(collection="buffers")) == 2
    assert_holds_careful_record(full, careful)
    [loss] = thin.tensor_names(collection="losses")
    assert column(thin, loss, "l2") == column(careful, loss, "l2")
    assert column(thin, loss, "train_step") == [*range(11), 10]
    for name in "net_conv0_relu_output_0", "net_conv0_weight", "net_batchnorm0_running_var":
        assert column(thin, name, "step") == [*FULL, 10, 11]
        assert column(thin, name, "l2")[:8] == column(careful, name, "l2")[:8]


@BUDGETS
def test_a_step_is_an_update_of_several_micro_batches(out_dir, budget):
    net, loss = mlp(), l2()
    net.collect_params().setattr("grad_req", "add")
    hook = tevent.watch(net, out_dir=out_dir, budget=budget)
    trainer = trainer_of(net, lr_scheduler=mx.lr_scheduler.FactorScheduler(1, 0.5))
    gradients, updates, losses = [], [], []
    for _ in range(12):
        losses += [backward(net, loss, seed).asnumpy() for seed in range(3)]
        gradients.append(gradients_of(net)[f"gradient/{WEIGHT}"])
        gluon.utils.clip_global_norm([p.grad() for p in net.collect_params().values()], 0.01)
        before = values_of(net)[WEIGHT]
        trainer.step(1)
        updates.append(values_of(net)[WEIGHT] - before)
        net.collect_params().zero_grad()
    trial, count = finished(hook), 8 if budget else 12
    assert_norms(trial, f"gradient/{WEIGHT}", gradients[:count])
    assert_norms(trial, f"update/{WEIGHT}", updates[:count])
    assert_norms(trial, LOSS, losses)
    assert column(trial, LOSS, "step") == sorted([*range(12)] * 3)
    rates = column(trial, "scalar/learning_rate", "mean")
    assert rates == [0.1 * 0.5**step for step in range(12)]
    assert np.linalg.norm(updates[1]) / np.linalg.norm(updates[0]) == pytest.approx(0.5, rel=0.02)


@BUDGETS
def test_a_gan_has_one_step_for_both_updates(out_dir, budget):
    generator, critic, loss = nn.Dense(6, prefix="g_"), mlp(), l2()
    generator.initialize()
    hook = tevent.watch([generator, critic], out_dir=out_dir, budget=budget)
    trainers, applied = [trainer_of(generator), trainer_of(critic)], []
    for _ in range(3):
        fake = generator(rows())
        with autograd.record():
            value = loss(critic(fake), mx.nd.zeros((4, 3)))
        value.backward()
        applied.append(gradients_of(critic)[f"gradient/{WEIGHT}"])
        trainers[1].step(4)
        with autograd.record():
            value = loss(critic(generator(rows())), mx.nd.ones((4, 3)))
        value.backward()
        trainers[0].step(4)
    for _ in range(2):
        critic(rows())
    trial = finished(hook)
    assert trial.steps(tevent.modes.TRAIN) == [0, 1, 2] and len(trial.steps()) == 5
    assert_norms(trial, f"gradient/{WEIGHT}", applied)
    for name in "update/g_weight", "gradient/g_weight", "scalar/learning_rate2":
        assert column(trial, name, "train_step") == [0, 1, 2]
    assert states(trial)["training/g"] == 1


def test_validation_beside_a_teacher_has_its_own_full_steps(out_dir):
    student, teacher, loss = mlp(), mlp("teacher_"), l2()
    hook = tevent.watch([student, teacher], out_dir=out_dir, budget=TINY)
    trainer = trainer_of(student)
    for _ in range(11):
        target = teacher(rows())
        with autograd.record():
            value = loss(student(rows()), target)
        value.backward()
        trainer.step(4)
    for _ in range(2):
        loss(student(rows()), target)
    trial = finished(hook)
    assert column(trial, LOSS, "mode") == ["TRAIN"] * 11 + ["EVAL"] * 2
    assert column(trial, "net_dense1_output_0", "step") == [*FULL, 11, 12]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_first_validation_step_of_two_models_is_full_or_its_lack_is_named(
    out_dir, is_frozen, recwarn
):
    body, head, loss = nn.Dense(6, prefix="body_"), mlp(), l2()
    body.initialize()
    hook = tevent.watch([body, head], out_dir=out_dir, budget=TINY)
    trainer, labels = trainer_of(head), mx.nd.zeros((4, 3))
    for _ in range(11):
        with autograd.pause() if is_frozen else autograd.record():
            features = body(rows())
        with autograd.record():
            value = loss(head(features), labels)
        value.backward()
        trainer.step(4)
    for _ in range(2):
        loss(head(body(rows())), labels)
    trial = finished(hook)
    assert column(trial, LOSS, "mode") == ["TRAIN"] * 11 + ["EVAL"] * 2
    for name in "body_output_0", WEIGHT:
        assert column(trial, name, "step") == [*FULL, *([12] if is_frozen else [11, 12])]
    assert ["step 11 lacks" in gap for gap in trial.gaps] == [True] * is_frozen


class WithLoss(nn.HybridBlock):
    def __init__(self, loss=None):
        super().__init__(prefix="whole_")
        self.body, self.loss = mlp(), loss

    def hybrid_forward(self, F, x, y=None):
        scores = self.body(x)
        if y is None:
            return scores
        return scores, 2 * (self.loss(scores, y) if self.loss else F.square(scores - y).sum(1))


@pytest.mark.parametrize("inner", [None, l2])
def test_the_models_own_loss_is_found_in_validation_too(out_dir, inner):
    net, labels, losses = WithLoss(inner and inner()), mx.nd.zeros((4, 3)), []
    net.hybridize(bool(inner))
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    for _ in range(11):
        with autograd.record():
            losses.append(net(rows(), labels)[1])
        losses[-1].backward()
        trainer.step(40)
    losses.append(net(rows(1), labels)[1])
    if not inner:
        net(rows(1))
    trial = finished(hook)
    assert trial.tensor_names(collection="losses") == ["loss_output_0"]
    assert_norms(trial, "loss_output_0", [each.asnumpy() for each in losses])


@BUDGETS
@pytest.mark.parametrize("source", ["block", "model", "hybridized block"])
def test_a_term_added_by_hand_gives_a_total_at_the_steps_that_have_it(out_dir, budget, source):
    net, loss, totals = WithLoss(), l2(), []
    loss.hybridize(source == "hybridized block")
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=budget), trainer_of(net)
    for step in range(14):
        x, y = rows(), mx.nd.zeros((4, 3))
        with autograd.record():
            value = net(x, y)[1] if source == "model" else loss(net(x), y)
            if step in (1, 11, 13):
                penalty = net.body[0].weight.data().square().sum()
                totals.append(value := value + penalty + mx.nd.full(1, np.nan if step == 13 else 1))
            elif step % 2:
                value = (value.mean() + value.sum() * 0.1) / 2
        value.backward()
        trainer.step(40)
    trial = finished(hook)
    assert len(column(trial, "loss_output_0" if source == "model" else LOSS, "step")) == 14
    assert column(trial, TOTAL, "step") == [1, 11, 13] and not trial.gaps
    np.testing.assert_equal(
        [trial.tensor(TOTAL).value(step) for step in (1, 11, 13)], [t.asnumpy() for t in totals]
    )
    invoke("check", out_dir, code=1)


@pytest.mark.parametrize("is_hybridized", [False, True])
@pytest.mark.parametrize("extra", [None, "unnamed", "named"])
def test_a_loss_block_within_the_model_gets_a_total_only_for_more(out_dir, is_hybridized, extra):
    class Whole(WithLoss):
        def hybrid_forward(self, F, x, y):
            return self.loss(self.body(x), y)

    net = Whole(l2())
    net.hybridize(is_hybridized)
    hook, trainer = tevent.watch(net, out_dir=out_dir), trainer_of(net)
    for _ in range(2):
        with autograd.record():
            value = net(rows(), mx.nd.zeros((4, 3)))
            value = value.exp() if extra else value
        if extra == "named":
            hook.record_tensor_value("total_loss", value.mean())
        value.backward()
        trainer.step(40)
    more = {None: [], "unnamed": [TOTAL], "named": ["total_loss_output_0"]}[extra]
    assert set(finished(hook).tensor_names(collection="losses")) == {LOSS, *more}


def test_a_loss_by_hand_is_what_backward_starts_from_without_its_scale(out_dir):
    from mxnet.contrib.amp import amp, loss_scaler

    net, losses = mlp(), []
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    trainer._amp_loss_scaler, trainer._amp_original_scale = loss_scaler.LossScaler(), 1.0
    for _ in range(11):
        with autograd.record():
            losses.append(net(rows()).square().mean())
            with amp.scale_loss(losses[-1], trainer) as scaled:
                autograd.backward(scaled)
        trainer.step(1)
    net(rows())
    with pytest.warns(TeventWarning, match="no validation loss.*record_tensor_value"):
        net(rows())
    hook.record_tensor_value("loss", mx.nd.ones(1))
    trial = finished(hook)
    assert_norms(trial, "backward_loss_output_0", [each.asnumpy() for each in losses])
    assert column(trial, "scalar/loss_scale", "mean") == [65536] * 11
    assert column(trial, "loss_output_0", "kind") == ["loss"]


def test_losses_built_for_each_batch_share_a_name_and_others_are_left_out(out_dir):
    net, other = mlp(), mlp("other_")
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    losses = []
    for _ in range(11):
        value = backward(net, gluon.loss.L2Loss())
        losses.append(value.asnumpy())
        value[:] = 0
        gluon.loss.L1Loss()(rows(), rows(1))  # a metric
        trainer.step(4)
        backward(other, gluon.loss.HuberLoss())
    trial = finished(hook)
    [name] = trial.tensor_names(collection="losses")
    np.testing.assert_equal([trial.tensor(name).value(step) for step in trial.steps()], losses)


def test_losses_built_for_each_epoch_keep_their_names(out_dir):
    net = mlp()
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    for _ in range(3):
        losses = [gluon.loss.L2Loss(weight) for weight in (1, 100)]
        for _ in range(5):
            with autograd.record():
                scores = net(rows())
                value = mx.nd.add_n(*[loss(scores, mx.nd.zeros((4, 3))) for loss in losses])
            value.backward()
            trainer.step(400)
    trial = finished(hook)
    small, large = sorted(column(trial, n, "l2") for n in trial.tensor_names(collection="losses"))
    np.testing.assert_allclose(np.divide(large, small), [100] * 15, rtol=1e-5)


@pytest.mark.parametrize("is_named", [False, True])
def test_a_pass_from_an_outputs_gradient_has_no_loss_and_says_so(out_dir, is_named, recwarn):
    net = mlp()
    hook, trainer = tevent.watch(net, out_dir=out_dir), trainer_of(net)
    with autograd.record():
        scores = net(rows())
    scores.backward(scores - 1)
    trainer.step(4)
    if is_named:
        hook.record_tensor_value("loss", scores.sum())
    assert ["loss is not known" in gap for gap in finished(hook).gaps] == [True] * (not is_named)


def test_a_validation_before_the_models_loss_is_known_is_named(out_dir):
    net, labels = WithLoss(), mx.nd.zeros((4, 3))
    hook = tevent.watch(net, out_dir=out_dir)
    net(rows(), labels)
    with autograd.record():
        value = net(rows(), labels)[1]
    with pytest.warns(TeventWarning, match="validation before the first backward pass"):
        value.backward()
    assert column(finished(hook), "loss_output_0", "step") == [1]


@pytest.mark.slow
def test_tevent_run_finds_the_model_and_passes_on_the_exit_status(tmp_path):
    (tmp_path / "train.py").write_text("""
from mxnet import autograd, gluon, nd
net, loss = gluon.nn.HybridSequential(), gluon.loss.L2Loss()
net.add(gluon.nn.Dense(3), gluon.nn.Dense(1))
net.initialize()
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "sgd")
for _ in range(3):
    with autograd.record():
        value = loss(net(nd.ones((1, 2))), nd.ones(1))
    value.backward()
    trainer.step(1)
    print(value.asscalar())
raise SystemExit(3)
""")
    process = start("run", "--out-dir", "run", "train.py", cwd=tmp_path, text=True)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 3, errors
    trial = tevent.create_trial(tmp_path / "run")
    assert_norms(trial, LOSS, output.split())
    for name in "dense0_output_0", "gradient/dense0_weight", "update/dense1_bias":
        assert column(trial, name, "train_step") == [0, 1, 2]
    assert not trial.gaps


def test_calls_that_no_pass_follows_keep_no_graph_alive(out_dir):
    net, loss = mlp(), l2()
    with tevent.watch(net, trainer_of(net), out_dir=out_dir, budget=None), autograd.record():
        value = loss(scores := net(rows()), mx.nd.zeros((4, 3)))
        assert sys.getrefcount(value) == sys.getrefcount(scores) == 2


def test_states_and_frozen_parameters(out_dir):
    net, loss = nn.HybridSequential(prefix=""), l2()
    net.add(nn.BatchNorm(use_global_stats=True, prefix="norm_"), mlp())
    net[0].initialize()
    net[0].gamma.grad_req = "null"
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=0.99), trainer_of(net)
    for _ in range(3):
        backward(net, loss)
        trainer.step(4)
    net(rows())
    trial = finished(hook)
    found = states(trial)
    assert [found[f"trainable/norm_{name}"] for name in ("gamma", "beta")] == [0, 1]
    assert [found["training/norm"], found["training/net_dense0"]] == [0, 1]
    assert states(trial, "EVAL")["training/net_dense0"] == 0
    assert "trainable/norm_running_mean" not in found
    assert column(trial, "norm_gamma", "step") == [0, 3]
    assert column(trial, "norm_running_mean", "kind") == ["buffer"] * 4


@pytest.mark.parametrize("has_trainer", [False, True])
def test_updates_by_hand_are_steps_and_their_lack_is_named(out_dir, has_trainer):
    net, loss = mlp(), l2()
    hook, _ = tevent.watch(net, out_dir=out_dir, budget=TINY), has_trainer and trainer_of(net)
    for _ in range(11):
        backward(net, loss)
        for parameter in net.collect_params().values():
            parameter.data()[:] -= 0.01 * parameter.grad()
    with pytest.warns(TeventWarning, match="no learning rate.*nor any update"):
        trial = finished(hook)
    assert column(trial, LOSS, "train_step") == list(range(11))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_update_spans_blocks_and_layouts_and_may_be_nothing(out_dir, dtype):
    net, loss, updates = nn.Conv2D(64, 3, prefix="conv_"), l2(), []
    net.initialize()
    net.cast(dtype)
    hook, x = (
        tevent.watch(net, out_dir=out_dir),
        mx.nd.random.normal(shape=(2, 16, 5, 5), dtype=dtype),
    )
    trainer = trainer_of(net)
    for step in range(3):
        net(x)  # inference gives the weight a blocked layout
        before = net.weight.data().asnumpy()
        with autograd.record():
            value = loss(net(x), mx.nd.zeros((2, 64, 3, 3), dtype=dtype))
        if step < 2:
            value.backward()
        trainer.step(2, ignore_stale_grad=True)
        updates.append(net.weight.data().asnumpy() - before)
    assert updates[1].any() and not updates[2].any()
    trial = finished(hook)
    for field in "min", "max", "std":
        expected = [getattr(update.astype(float), field)() for update in updates]
        np.testing.assert_allclose(column(trial, "update/conv_weight", field), expected, rtol=1e-5)


def test_updates_are_right_where_the_store_makes_them_on_several_contexts(out_dir):
    contexts, loss = [mx.cpu(0), mx.cpu(1)], l2()
    net = mlp(ctx=contexts)
    trainer = gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=True)
    hook, weight = tevent.watch(net, trainer, out_dir=out_dir), net[0].weight
    gradients, updates = [], []
    for _ in range(2):
        with autograd.record():
            values = [loss(net(rows(c.device_id, c)), mx.nd.zeros((4, 3), c)) for c in contexts]
        for value in values:
            value.backward()
        gradients.append(sum(each.asnumpy() for each in weight.list_grad()))
        before = weight.list_data()[0].asnumpy()
        trainer.step(8)
        updates.append(weight.list_data()[0].asnumpy() - before)
    trial = finished(hook)
    assert_norms(trial, f"gradient/{WEIGHT}", gradients)
    assert_norms(trial, f"update/{WEIGHT}", updates)


@pytest.mark.parametrize("asks", [False, True])
def test_static_alloc_gets_no_second_set_of_buffers_unless_asked(out_dir, asks, recwarn):
    net = mlp()
    net.hybridize(static_alloc=True)
    hook = tevent.watch(net, out_dir=out_dir, include_regex="_output" if asks else None)
    backward(net, l2())
    trial = finished(hook)
    assert trial.has_tensor("net_output_0") and trial.has_tensor("net_dense0_output_0") == asks
    assert ["static_alloc" in gap for gap in trial.gaps] == ([] if asks else [True])


def test_a_thinned_step_taps_no_inner_block_and_waits_for_nothing(out_dir):
    class Spy(nn.Block):
        def forward(self, x):
            tapped.append(isinstance(self.forward, Tap))
            return x

    tapped, opened, gate = [], [], threading.Event()
    net, loss = nn.Sequential(), l2()
    net.add(mlp(), Spy())
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    for step in range(11):
        x = held_back(rows(), lambda: opened.append(gate.wait(20))) if step == 10 else rows()
        with autograd.record():
            value = loss(net(x), mx.nd.zeros((4, 3)))
        value.backward()
        trainer.step(4)
    gate.set()
    loss(net[0](rows()), mx.nd.zeros((4, 3)))  # a part's call is still seen
    trial = finished(hook)
    assert tapped == [True] * 8 + [False] * 3 and opened == [True]
    assert column(trial, LOSS, "mode") == ["TRAIN"] * 11 + ["EVAL"]


def test_a_nan_that_the_script_has_read_fills_in_its_step(out_dir):
    net, loss = mlp(), l2()
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    for step in range(13):
        with autograd.record():
            value = loss(net(rows() * (np.nan if step == 11 else 1)), mx.nd.zeros((4, 3)))
        mx.nd.waitall()
        value.backward()
        trainer.step(4)
    trial = finished(hook)
    for name in WEIGHT, f"gradient/{WEIGHT}", f"update/{WEIGHT}":
        assert column(trial, name, "step") == [*FULL, 11, 12]
    assert column(trial, WEIGHT, "nan_count")[-2:] == [0, 30]


def test_a_long_routine_keeps_every_loss_in_its_step_and_notices_a_jump(out_dir):
    net, loss, losses = mlp(), l2(), []
    hook = tevent.watch(net, out_dir=out_dir, budget=TINY, flush_seconds=0.01)
    trainer = trainer_of(net, learning_rate=1e-4)
    for step in range(90):
        size, label = 3 if step == 50 else 4, 100 if step == 70 else 0
        with autograd.record():
            value = loss(net(rows()[:size]), mx.nd.full((size, 3), label))
        value.backward()
        losses.append(value.copy())
        value[:] = 0
        trainer.set_learning_rate(1e-4 / (step + 1))
        trainer.step(4)
        if step == 40:
            hook.save_scalar("accuracy", 0.5)
    trial = finished(hook)
    stored = [trial.tensor(LOSS).value(step) for step in range(90)]
    np.testing.assert_equal(stored, [each.asnumpy() for each in losses])
    assert column(trial, "scalar/learning_rate", "mean") == [1e-4 / k for k in range(1, 91)]
    assert column(trial, "scalar/learning_rate", "train_step") == list(range(90))
    assert column(trial, "scalar/accuracy", "step") == [40]
    assert column(trial, WEIGHT, "step") == [*FULL, *range(71, 79)]


@pytest.mark.parametrize("loss", [l2(), lambda scores, labels: scores - labels])
def test_a_loss_stays_in_its_step_when_the_engine_lags(out_dir, loss):
    net = mlp()
    hook, trainer = (
        tevent.watch(net, out_dir=out_dir, budget=TINY),
        trainer_of(net, learning_rate=0),
    )
    for step in range(14):
        x = held_back(rows()) if step > 8 else rows()
        with autograd.record():
            value = loss(net(x), mx.nd.zeros((4, 3)))
        value.backward()
        trainer.step(4)
    trial = finished(hook)
    [name] = trial.tensor_names(collection="losses")
    assert column(trial, name, "step") == list(range(14))


def test_nothing_is_left_after_closing(out_dir):
    net = mlp()

    def installed():
        owners = gluon.loss.Loss, gluon.Trainer, net, net[0]
        functions = mx.nd.add_n, mx.nd.softmax_cross_entropy, mx.base._LIB.MXAutogradBackwardEx
        return [dict(vars(owner)) for owner in owners], functions

    net(rows())
    before = installed()
    hook, trainer = tevent.watch(net, out_dir=out_dir, budget=TINY), trainer_of(net)
    for _ in range(10):
        with autograd.record():
            value = mx.nd.softmax_cross_entropy(net(rows()), mx.nd.zeros(4))
        value.backward()
        trainer.step(4)
    trial = finished(hook)
    assert installed() == before
    assert trial.tensor_names(collection="losses") == ["softmax_cross_entropy_loss_output_0"]


def test_what_cannot_be_watched_is_refused_before_a_run_exists(tmp_path):
    for arguments, cause in [
        ((l2(),), "takes the model"),
        ((mlp(), mx.optimizer.SGD()), "expected a gluon.Trainer"),
        ((mlp(), trainer_of(mlp())), "trains no parameter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            tevent.watch(*arguments, out_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
