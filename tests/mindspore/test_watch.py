"""`tevent.watch` as the only line in a MindSpore script."""

import copy

import mindspore as ms
import numpy as np
import pytest
from mindspore import amp, mint, nn, ops
from mindspore.graph.api import _PyNativeExecutor

import tevent
import tevent.mindspore
from tests.cli.running import invoke, start
from tests.mindspore.models import Net, batch, copied, dataset, weights_of
from tests.runs import every_step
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

pytestmark = pytest.mark.usefixtures("long_strides")
LOSS, WEIGHT = "MSELoss_output_0", "Net_fc1.weight"


class Normed(Net):
    def __init__(self):
        super().__init__()
        self.act = nn.BatchNorm1d(5)
        self.fc2.bias.requires_grad = False


class Weights(ms.train.Callback):
    def __init__(self, net):
        self.net, self.seen, self.losses = net, [copied(net.fc1.weight)], []

    def on_train_step_end(self, run_context):
        self.seen.append(copied(self.net.fc1.weight))
        self.losses.append(copied(run_context.original_args().net_outputs))


def test_it_gives_the_careful_record_and_changes_nothing(tmp_path, rng):
    first, (x, y) = Normed(), batch(rng)
    installed = nn.Cell.__call__, _PyNativeExecutor.end_graph

    def train(attach):
        net, loss = copy.deepcopy(first).set_train(), nn.MSELoss()
        hook = attach(net, loss)
        optimizer = nn.SGD(net.trainable_params(), 0.01)
        step = ms.value_and_grad(lambda: loss(net(x), y), None, optimizer.parameters)
        for _ in range(11):
            optimizer(step()[1])
        loss(net.set_train(False)(x), y)
        return hook and finished(hook), weights_of(net)

    def carefully(net, loss):
        hook = every_step(tmp_path / "careful", tevent.mindspore.Hook, save_all=True)
        hook.register_cell(net)
        hook.register_loss(loss)
        return hook

    careful, _ = train(carefully)
    full, values = train(lambda net, _: tevent.watch(net, out_dir=tmp_path / "full", budget=None))
    thin, more = train(lambda net, _: tevent.watch(net, out_dir=tmp_path / "thin", budget=TINY))
    np.testing.assert_equal([values, more], [train(lambda *_: None)[1]] * 2)
    assert installed == (nn.Cell.__call__, _PyNativeExecutor.end_graph)
    assert_holds_careful_record(full, careful)
    assert column(thin, LOSS, "l2") == column(careful, LOSS, "l2")
    assert column(thin, LOSS, "train_step") == list(range(12))
    for name in "fc1_output_0", "Normed_fc1.weight", "Normed_act.moving_mean":
        assert column(thin, name, "step") == [*FULL, 11]
    assert column(thin, "Normed_fc2.bias", "step") == [0, 11]
    assert len(thin.tensor_names(collection="buffers")) == 2
    assert [states(thin)[f"trainable/Normed_fc2.{name}"] for name in ("weight", "bias")] == [1, 0]
    assert [states(thin, mode)["training/act"] for mode in ("TRAIN", "EVAL")] == [1, 0]


def test_a_step_is_an_update_of_several_scaled_micro_batches(out_dir, rng):
    net, scaler, batches = Net(), amp.StaticLossScaler(1024), [batch(rng), batch(rng)]
    hook = tevent.watch(net, out_dir=out_dir, budget=TINY)
    rates = [0.01 / (step + 1) for step in range(11)]
    optimizer = nn.SGD(net.trainable_params(), rates)

    def forward(x, y):
        scores = net(x)
        return scaler.scale(ops.mse_loss(scores, y)), scores

    step = ms.value_and_grad(forward, None, optimizer.parameters, has_aux=True)
    losses, gradients, updates = [], [], []
    for _ in rates:
        results = [step(*each) for each in batches]
        losses += [copied(values[0]) / 1024 for values, _ in results]
        total = scaler.unscale(tuple(a + b for a, b in zip(*(g for _, g in results), strict=True)))
        gradients.append(copied(total[0]))
        before = copied(net.fc1.weight)
        optimizer(ops.clip_by_global_norm(total, 0.1))
        updates.append(copied(net.fc1.weight) - before)
    step(*batches[0])  # left over
    net(batches[0][0])
    with pytest.warns(TeventWarning, match="no validation loss"):
        net(batches[0][0])
    trial = finished(hook)
    assert_norms(trial, f"gradient/{WEIGHT}", gradients[:8])
    assert_norms(trial, f"update/{WEIGHT}", updates[:8])
    assert column(trial, "backward_loss_output_0", "step")[:-1] == sorted([*range(11)] * 2)
    np.testing.assert_allclose(column(trial, "backward_loss_output_0", "mean")[:-1], losses)
    np.testing.assert_allclose(column(trial, "scalar/learning_rate", "mean"), rates, rtol=1e-6)
    assert column(trial, "scalar/loss_scale", "mean") == [1024] * 12


def test_a_gan_has_one_step_for_both_updates(out_dir, rng):
    class MSELoss(mint.nn.MSELoss):
        def construct(self, scores, labels):
            return ops.mse_loss(scores, labels)  # the CPU lacks its own operator

    generator, critic, loss, (x, y) = nn.Dense(3, 3), Net(), MSELoss(), batch(rng)
    hook = tevent.watch([generator, critic], out_dir=out_dir, budget=None)
    optimizers = [nn.SGD(net.trainable_params(), 0.1) for net in (critic, generator)]
    for _ in range(3):
        for each in optimizers:
            each(ms.grad(lambda: loss(critic(generator(x)), y), None, each.parameters)())
    trial = finished(hook)
    assert column(trial, LOSS, "step") == column(trial, "MSELoss_output_1", "step") == [0, 1, 2]
    for name in "update/Dense_weight", f"gradient/{WEIGHT}", "scalar/learning_rate2":
        assert column(trial, name, "train_step") == [0, 1, 2]


class Whole(nn.Cell):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def construct(self, x, y):
        return ((self.net(x) - y) ** 2).mean()


def test_the_networks_own_loss_is_found_in_validation_too(out_dir, rng):
    whole, data = Whole(Net()), batch(rng)
    step = nn.TrainOneStepCell(whole, nn.SGD(whole.trainable_params(), 0.01))
    hook = tevent.watch(step, out_dir=out_dir, budget=TINY)
    losses = [copied(step(*data)) for _ in range(11)]
    losses.append(copied(whole(*data)))
    trial = finished(hook)
    assert trial.tensor_names(collection="losses") == ["loss_output_0"]
    assert_norms(trial, "loss_output_0", losses)
    assert column(trial, "loss_output_0", "mode") == ["TRAIN"] * 11 + ["EVAL"]


@pytest.mark.parametrize("source", ["cell", "network", "scaled cell"])
def test_a_term_added_by_hand_gives_a_total_at_the_steps_that_have_it(out_dir, rng, source):
    net, loss, (x, y), totals = Net(), nn.MSELoss(), batch(rng), []
    whole, scaler = Whole(net), amp.StaticLossScaler(1024)
    hook = tevent.watch(whole if source == "network" else net, out_dir=out_dir, budget=TINY)
    optimizer = nn.SGD(net.trainable_params(), 0.01)

    def forward(step):
        value = whole(x, y) if source == "network" else loss(net(x), y)
        if step in (1, 11, 13):
            value += ms.Tensor(np.nan if step == 13 else 1, ms.float32)
            totals.append(copied(value))
        elif step % 2:
            value = (value.mean() + value * 0.1) / 2
        return scaler.scale(value) if source == "scaled cell" else value

    for step in range(14):
        gradients = ms.grad(forward, None, optimizer.parameters)(step)
        optimizer(scaler.unscale(gradients) if source == "scaled cell" else gradients)
    trial = finished(hook)
    assert len(column(trial, "loss_output_0" if source == "network" else LOSS, "step")) == 14
    total = trial.tensor("backward_loss_output_0")
    assert total.steps() == [1, 11, 13] and not trial.gaps
    np.testing.assert_equal([total.value(step) for step in total.steps()], totals)
    invoke("check", out_dir, code=1)


@pytest.mark.parametrize("is_graph", [False, True])
def test_model_train_needs_no_callback(out_dir, rng, request, is_graph, recwarn):
    if is_graph:
        request.getfixturevalue("graph_mode")
    net, data = Net(), dataset([[copied(each) for each in batch(rng)]] * 11)
    model = ms.train.Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), 2**-6), {"mse"})
    hook, weights = tevent.watch(model, out_dir=out_dir, budget=TINY), Weights(net)
    halving = ms.train.LearningRateScheduler(lambda rate, step: rate / 2)
    model.train(1, data, callbacks=[weights, halving])
    model.eval(data)
    trial = finished(hook)
    assert column(trial, LOSS, "mode") == ["TRAIN"] * 11 + ["EVAL"] * 11
    np.testing.assert_allclose(column(trial, LOSS, "mean")[:11], weights.losses)
    rates = column(trial, "scalar/learning_rate", "mean")
    np.testing.assert_allclose(rates, [2**-k for k in range(6, 17)], rtol=1e-2)  # it rounds them
    assert_norms(trial, f"update/{WEIGHT}", np.diff(weights.seen, axis=0)[:8])
    assert trial.has_tensor(f"gradient/{WEIGHT}") != is_graph
    assert ["inner cells and gradients are not" in gap for gap in trial.gaps] == [True] * is_graph


def test_a_graph_is_followed_through_a_cell_of_the_scripts_own(out_dir, rng, graph_mode):
    net, data, rates = Net(), batch(rng), [0.5, 0.25, 0.125]
    optimizer = nn.SGD(net.trainable_params(), rates, loss_scale=128.0)
    step = nn.TrainOneStepCell(Whole(net), optimizer, sens=128.0)
    hook = tevent.watch(net, out_dir=out_dir)
    with pytest.warns(TeventWarning, match="graph mode"):
        losses = [copied(step(*data)) for _ in rates]
    trial = finished(hook)
    assert_norms(trial, "loss_output_0", losses)
    assert column(trial, "scalar/learning_rate", "mean") == rates
    assert column(trial, "scalar/loss_scale", "mean") == [128] * 3
    assert column(trial, f"update/{WEIGHT}", "train_step") == [0, 1, 2]


def test_a_cell_that_trains_itself_may_be_watched_while_it_is_built(out_dir, rng):
    class Learner(Whole):
        def __init__(self):
            super().__init__(Net())
            hooks.append(tevent.watch(self, out_dir=out_dir))  # which is when `tevent run` does
            self.optimizer = nn.SGD(self.net.trainable_params())

        def construct(self, x, y):
            self.optimizer(ms.grad(super().construct, None, self.optimizer.parameters)(x, y))

    hooks = []
    learner = Learner()
    for _ in range(3):
        learner(*batch(rng))
    trial = finished(hooks[0])
    assert trial.steps() == trial.steps(tevent.modes.TRAIN) == [0, 1, 2]
    for name in "backward_loss_output_0", "update/Learner_net.fc1.weight":
        assert column(trial, name, "step") == [0, 1, 2]


class WithPenalty(nn.WithLossCell):
    def construct(self, x, y):
        return self._loss_fn(self._backbone(x), y) + 100


def test_a_graphs_total_does_not_take_its_loss_cells_name(out_dir, rng, graph_mode):
    net = Net()
    step = nn.TrainOneStepCell(WithPenalty(net, nn.MSELoss()), nn.SGD(net.trainable_params()))
    hook = tevent.watch(step, out_dir=out_dir)
    with pytest.warns(TeventWarning, match="graph mode"):
        losses = [copied(step(*batch(rng))) for _ in range(2)]
    trial = finished(hook)
    assert trial.tensor_names(collection="losses") == ["loss_output_0"]
    assert_norms(trial, "loss_output_0", losses)


def test_a_pass_from_an_outputs_gradient_has_no_loss_and_says_so(out_dir, rng):
    net = Net()
    hook, optimizer = tevent.watch(net, out_dir=out_dir), nn.SGD(net.trainable_params())
    gradients_of = ops.GradOperation(get_by_list=True, sens_param=True)(net, optimizer.parameters)
    optimizer(gradients_of(*batch(rng)))
    with pytest.warns(TeventWarning, match="loss is not known.*record_tensor_value"):
        hook.close()


@pytest.mark.slow
def test_tevent_run_finds_the_network_and_passes_on_the_exit_status(tmp_path):
    (tmp_path / "train.py").write_text("""
from mindspore import nn, ops
net = nn.WithLossCell(nn.SequentialCell(nn.Dense(2, 3), nn.Dense(3, 1)), nn.MSELoss())
step = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.01))
for _ in range(3):
    print(float(step(ops.ones((1, 2)), ops.ones((1, 1)))))
raise SystemExit(3)
""")
    process = start("run", "--out-dir", "run", "train.py", cwd=tmp_path, text=True)
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 3, errors
    trial = tevent.create_trial(tmp_path / "run")
    assert_norms(trial, LOSS, output.split())
    for name in "0_output_0", "gradient/SequentialCell_0.weight", "update/SequentialCell_1.bias":
        assert column(trial, name, "train_step") == [0, 1, 2]
    assert not trial.gaps


@pytest.mark.parametrize("compiled", ["forward", "gradients", "step", "named step"])
def test_what_jit_hides_is_named_once(out_dir, rng, compiled, recwarn):
    net, loss, (x, y) = Net(), nn.MSELoss(), batch(rng)
    optimizer = nn.SGD(net.trainable_params(), 0.1)

    def forward(x, y):
        return loss(net(x), y)

    forward = ms.jit(forward) if compiled == "forward" else forward
    passes = ms.value_and_grad(forward, None, optimizer.parameters)

    def gradients_of(x, y):
        return passes(x, y)

    gradients_of = ms.jit(gradients_of) if compiled == "gradients" else gradients_of

    def step(x, y):
        value, gradients = gradients_of(x, y)
        optimizer(gradients)
        return value

    step = ms.jit(step) if "step" in compiled else step
    hook, seen, losses = tevent.watch(net, out_dir=out_dir), [copied(net.fc1.weight)], []
    for _ in range(3):
        if compiled == "named step":
            hook.begin_step()
        losses.append(copied(step(x, y)))
        seen.append(copied(net.fc1.weight))
    hook.close()
    [warning] = [str(each.message) for each in recwarn if each.category is TeventWarning]
    if compiled == "step":
        assert "call begin_step()" in warning
        return
    trial = tevent.create_trial(out_dir)
    assert_norms(trial, WEIGHT, seen[:3])
    assert_norms(trial, f"update/{WEIGHT}", np.diff(seen, axis=0))
    assert ("gradients and losses" in warning) == (compiled != "forward")
    if compiled == "forward":
        assert_norms(trial, "backward_loss_output_0", losses)


def test_a_nan_loss_fills_in_its_step(out_dir, rng):
    net, (x, y) = Net(), batch(rng)
    optimizer = nn.SGD(net.trainable_params(), 0.01)
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), optimizer)
    hook = tevent.watch(net, optimizer, out_dir=out_dir, budget=TINY)
    for number in range(13):
        step(x, y * (np.nan if number == 11 else 1))
    trial = finished(hook)
    for name in WEIGHT, f"gradient/{WEIGHT}", f"update/{WEIGHT}":
        assert column(trial, name, "step") == [*FULL, 11, 12]


def test_what_cannot_be_watched_is_refused_before_a_run_exists(tmp_path):
    optimizer = nn.SGD(Net().trainable_params())
    for arguments, cause in [
        ((nn.MSELoss(),), "finds the loss"),
        ((optimizer, Net()), "network first"),
        ((Net(), nn.SGD), "one of MindSpore's optimizers"),
        ((Net(), optimizer), "trains no parameter"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            tevent.watch(*arguments, out_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
