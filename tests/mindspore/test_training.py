"""The record is what training did: its gradients, its steps and modes, and its names."""

import contextlib
import gc
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops
from mindspore.train import Model

import tevent
from tests.mindspore.models import Net, batch, copied, dataset
from tests.runs import every_step
from tevent.exceptions import TeventWarning
from tevent.mindspore import Hook, TeventCallback

WEIGHT = "gradient/Net_fc1.weight"


def finished(hook):
    hook.close()
    return tevent.create_trial(hook.out_dir)


def rows(trial, name, *columns):
    table = trial.events(regex=f"^{name}$", columns=list(columns))
    return [tuple(row[column] for column in columns) for row in table.to_pylist()]


def assert_gradient(trial, step, expected):
    np.testing.assert_allclose(trial.tensor(WEIGHT).value(step), expected, rtol=1e-5, atol=1e-6)


class Job:
    def __init__(self, hook, rng, scale=lambda loss: loss, optimizer=nn.SGD, **options):
        self.net, self.loss, self.rng = Net(), nn.MSELoss(), rng
        self.optimizer = optimizer(self.net.trainable_params(), 0.01, **options)
        self.forward = lambda x, y: scale(self.loss(self.net(x), y))
        hook.register_cell(self.net)
        hook.register_loss(self.loss)

    def gradients(self):
        return ms.grad(self.forward, None, self.optimizer.parameters)(*batch(self.rng))

    def summed(self, passes):
        return tuple(map(sum, zip(*(self.gradients() for _ in range(passes)), strict=True)))


def by_hand(gradients):
    norm = sum((gradient**2).sum() for gradient in gradients) ** 0.5
    return tuple(gradient * (0.01 / norm) for gradient in gradients)


CLIPS = {
    "none": lambda gradients: gradients,
    "global": lambda gradients: ops.clip_by_global_norm(gradients, 0.01),
    "norm": lambda gradients: ops.clip_by_norm(gradients, 0.01),
    "value": lambda gradients: ops.clip_by_value(gradients, -1e-5, 1e-5),
    "each": lambda gradients: tuple(ops.clip_by_value(g, -1e-5, 1e-5) for g in gradients),
    "clamp": lambda gradients: tuple(g.clamp(-0.2, 0.2) for g in gradients),
    "by hand": by_hand,
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize(("passes", "divisor"), [(1, 1), (3, 1), (3, 3)])
def test_gradients_are_summed_and_unclipped(hook, rng, clip, passes, divisor):
    job, expected = Job(hook, rng), []
    is_unknowable = clip == "by hand" and passes > 1
    told = pytest.warns(TeventWarning, match="step 0 has no gradients.*record_gradients")
    with told if is_unknowable else contextlib.nullcontext():
        for _ in range(2):
            hook.begin_step()
            gradients = tuple(total / divisor for total in job.summed(passes))
            expected.append(copied(gradients[0]))
            job.optimizer(CLIPS[clip](gradients))
    trial = finished(hook)
    assert rows(trial, WEIGHT, "train_step") == ([] if is_unknowable else [(0,), (1,)])
    for step in () if is_unknowable else (0, 1):
        assert_gradient(trial, step, expected[step])


def test_micro_batches_that_are_steps_count_one_iteration(out_dir, rng):
    schedule = tevent.SaveConfig(save_steps=[2, 3, 5, 6], start_step=2)
    job = Job(hook := Hook(out_dir, save_all=True, save_config=schedule), rng)
    for _ in range(2):
        job.optimizer(gradients := job.summed(3))
    job.net(batch(rng)[0])
    trial = finished(hook)
    expected = [(2, "TRAIN", 0), (3, "TRAIN", 1), (5, "TRAIN", 1), (6, "EVAL", 2)]
    assert rows(trial, "Net_output_0", "step", "mode", "train_step") == expected
    assert_gradient(trial, 5, copied(gradients[0]))


def sparse_hook(out_dir):
    return Hook(out_dir, save_all=True, save_config=tevent.SaveConfig(save_interval=4))


def test_an_accumulated_gradient_stays_due_until_its_update(out_dir, rng):
    job, expected = Job(hook := sparse_hook(out_dir), rng), {}
    for step in 2, 5, 8:
        job.optimizer(gradients := job.summed(3))
        expected[step] = copied(gradients[0])
    trial = finished(hook)
    assert rows(trial, WEIGHT, "step", "train_step") == [(2, 0), (5, 1), (8, 2)]
    for step, gradient in expected.items():
        assert_gradient(trial, step, gradient)


def test_a_gradient_stays_due_through_several_calls(out_dir, rng):
    job = Job(hook := sparse_hook(out_dir), rng)
    job.forward = lambda x, y: job.loss(job.net(x), job.net(x * 2))
    for _ in range(3):
        job.optimizer(gradients := job.gradients())
    trial = finished(hook)
    assert rows(trial, WEIGHT, "step", "train_step") == [(1, 0), (5, 2)]
    assert_gradient(trial, 5, copied(gradients[0]))


def test_a_sum_that_no_update_applies_is_reported(out_dir, rng):
    job = Job(hook := sparse_hook(out_dir), rng)
    job.summed(2)
    with pytest.warns(TeventWarning, match="no optimizer was seen to apply them"):
        assert not finished(hook).tensor_names(regex="^gradient")


def test_a_nan_for_which_the_script_leaves_out_the_update_is_stored(out_dir, rng):
    factors = iter([np.nan, 1.0])
    job = Job(hook := sparse_hook(out_dir), rng, lambda loss: loss * next(factors))
    job.gradients()
    job.optimizer(gradients := job.gradients())
    trial = finished(hook)
    assert np.isnan(trial.tensor(WEIGHT).value(0)).all()
    assert_gradient(trial, 1, copied(gradients[0]))


def test_updates_by_hand_count_beside_an_idle_optimizer(out_dir, rng):
    job = Job(hook := sparse_hook(out_dir), rng)
    for _ in range(5):
        for weight, gradient in zip(job.optimizer.parameters, job.gradients(), strict=True):
            ops.assign_sub(weight, 0.01 * gradient)
    assert rows(finished(hook), WEIGHT, "step", "train_step") == [(0, 0), (4, 4)]


@pytest.mark.parametrize("scale", [1.0, 8.0])
@pytest.mark.parametrize("size", [3, 8, 16, 24, 100, 1200])
def test_a_division_by_the_batch_size_is_no_clipping(hook, rng, size, scale):
    job = Job(hook, rng, lambda loss: loss * scale, loss_scale=scale)
    job.optimizer(gradients := tuple(gradient / size for gradient in job.gradients()))
    assert_gradient(finished(hook), 0, copied(gradients[0]) / scale)


def test_passes_that_are_clipped_one_by_one_give_no_gradient(hook, rng):
    job = Job(hook, rng)
    hook.begin_step()
    clipped = [ops.clip_by_global_norm(job.gradients(), 0.01) for _ in range(2)]
    with pytest.warns(TeventWarning, match="neither their sum nor their mean"):
        job.optimizer(tuple(map(sum, zip(*clipped, strict=True))))
    assert not finished(hook).tensor_names(regex="^gradient")


def test_a_pass_that_is_dropped_is_not_summed(hook, rng):
    job = Job(hook, rng)
    hook.begin_step()
    job.gradients()
    job.optimizer(gradients := job.gradients())
    assert_gradient(finished(hook), 0, copied(gradients[0]))


def test_a_gradient_that_the_script_adds_to_is_the_one_applied(hook, rng):
    job = Job(hook, rng, optimizer=ms.experimental.optim.SGD)
    job.optimizer(gradients := tuple(gradient + 1 for gradient in job.gradients()))
    assert_gradient(finished(hook), 0, copied(gradients[0]))


def test_a_sum_without_an_optimizer_is_left_out(hook, rng):
    hook.register_cell(net := Net())
    hook.begin_step()
    for _ in range(2):
        ms.grad(net, None, net.trainable_params())(batch(rng)[0])
    with pytest.warns(TeventWarning, match="no optimizer has been seen"):
        assert not finished(hook).tensor_names(regex="^gradient")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_scaler_is_found_and_its_skipped_update_counts(out_dir, rng, compiled):
    hook = every_step(out_dir, Hook, include_collections="gradients")
    scaler, net = ms.amp.DynamicLossScaler(1000, 2, 100), Net()
    optimizer = nn.SGD(net.trainable_params(), 0.01)
    hook.register_cell(net)

    def forward(x):
        return scaler.scale(net(x).sum())

    differentiate = ms.grad(ms.jit(forward) if compiled else forward, None, optimizer.parameters)
    for factor in np.inf, 1.0, 1.0:
        gradients = scaler.unscale(differentiate(batch(rng)[0] * factor))
        if is_finite := ms.amp.all_finite(gradients):
            optimizer(ops.clip_by_global_norm(gradients, 0.01))
        scaler.adjust(is_finite)
    trial = finished(hook)
    assert rows(trial, "scalar/loss_scale", "train_step", "max") == [(0, 1000), (1, 500), (2, 500)]
    assert rows(trial, "scalar/step_skipped", "max") == [(1,), (0,), (0,)]
    assert_gradient(trial, 2, copied(gradients[0]))


@pytest.mark.parametrize("scale", [1024.0, 1000.0])
@pytest.mark.parametrize("by_optimizer", [False, True])
def test_a_scale_that_the_script_applies_is_divided_out(hook, rng, scale, by_optimizer):
    factor = ms.FixedLossScaleManager(scale).get_loss_scale()
    job = Job(hook, rng, lambda loss: loss * factor, loss_scale=scale if by_optimizer else 1.0)
    scaled = job.gradients()
    job.optimizer(scaled if by_optimizer else tuple(gradient / scale for gradient in scaled))
    assert_gradient(finished(hook), 0, copied(scaled[0]) / scale)


@pytest.mark.slow
def test_a_compiled_step_may_clip_and_scale_under_the_hook(out_dir, rng):
    hook = every_step(out_dir, Hook, include_collections="weights")
    net, scaler = Net(), ms.amp.StaticLossScaler(64)
    optimizer = nn.SGD(net.trainable_params(), 0.01)
    hook.register_cell(net)

    def forward(x):
        return scaler.scale(net(x).sum())

    differentiate = ms.grad(forward, None, optimizer.parameters)

    @ms.jit
    def step(x):
        return optimizer(ops.clip_by_value(scaler.unscale(differentiate(x)), -1.0, 1.0))

    for _ in range(2):
        hook.begin_step()
        step(batch(rng)[0])
    assert rows(finished(hook), "Net_fc1.weight", "train_step") == [(0,), (1,)]


class Accumulating(nn.TrainOneStepCell):
    def __init__(self, network, optimizer):
        super().__init__(network, optimizer)
        self.accumulate = ms.boost.GradientAccumulation(2, optimizer)

    def construct(self, *inputs):
        loss = self.network(*inputs)
        return self.accumulate(loss, self.grad_no_sens(self.network, self.weights)(*inputs))


def accumulating_model(net):
    optimizer = nn.SGD(net.trainable_params(), 1.0)
    return Model(Accumulating(nn.WithLossCell(net, nn.MSELoss()), optimizer))


@pytest.fixture
def data(rng):
    return dataset([list(map(copied, batch(rng))) for _ in range(4)])


@pytest.mark.slow
def test_an_accumulating_cells_gradient_stays_due_until_its_update(out_dir, data):
    schedule = tevent.SaveConfig(save_interval=2)
    with Hook(out_dir, save_all=True, save_config=schedule) as hook:
        accumulating_model(Net()).train(1, data, TeventCallback(hook))
    trial = tevent.create_trial(out_dir)
    assert rows(trial, WEIGHT, "step", "train_step") == [(1, 0), (3, 1)]
    weight = trial.tensor("Net_fc1.weight")
    assert_gradient(trial, 1, weight.value(0) - weight.value(2))


@pytest.mark.slow
def test_a_resumed_job_counts_its_updates(out_dir, data):
    with every_step(out_dir, Hook, config={"epoch": "mine"}) as hook:
        accumulating_model(Net()).train(3, data, TeventCallback(hook), initial_epoch=2)
    found = rows(tevent.create_trial(out_dir), "loss_output_0", "step", "train_step")
    assert found == [(8, 4), (9, 4), (10, 5), (11, 5)]
    own = {"initial_epoch": 2, "dataset_sink_mode": False, "batch_num": 4, "batch_size": 4}
    assert hook.config == {"epoch": "mine", **own}


@pytest.mark.slow
def test_a_resumed_fit_goes_back_past_an_evaluation(out_dir, rng):
    class Crash(ms.Callback):
        def on_train_epoch_end(self, run_context):
            if run_context.original_args().cur_epoch_num == 2:
                raise InterruptedError

    def fit(*extra, **options):
        net, data = Net(), dataset([list(map(copied, batch(rng))) for _ in range(4)])
        model = Model(net, nn.MSELoss(), nn.SGD(net.trainable_params()), metrics={"mae"})
        with every_step(out_dir, Hook) as hook:
            model.fit(2, data, data, callbacks=[TeventCallback(hook), *extra], **options)

    with pytest.raises(InterruptedError):
        fit(Crash())
    fit(initial_epoch=1)
    found = rows(tevent.create_trial(out_dir), "MSELoss_output_0", "step", "train_step")
    assert found == list(enumerate([0, 1, 2, 3, 4, 4, 4, 4, 4, 5, 6, 7, 8, 8, 8, 8]))


@pytest.mark.slow
def test_a_retry_with_the_same_hook_goes_back(hook, data):
    class Crash(ms.Callback):
        def on_train_step_end(self, run_context):
            if run_context.original_args().cur_step_num == 7:
                raise InterruptedError

    model = accumulating_model(Net())
    with pytest.raises(InterruptedError):
        model.train(2, data, [TeventCallback(hook), Crash()])
    model.train(2, data, TeventCallback(hook), initial_epoch=1)
    assert finished(hook).steps() == list(range(8))


@pytest.mark.slow
def test_compiled_training_between_evaluations_is_reported(hook, rng):
    hook.register_cell(net := Net())
    optimizer, x = nn.SGD(net.trainable_params()), batch(rng)[0]

    @ms.jit
    def step(x):
        return optimizer(ms.grad(net, None, optimizer.parameters)(x))

    net(x)
    step(x)
    with pytest.warns(TeventWarning, match="training is not recorded.*begin_step"):
        net(x)


@pytest.mark.slow
def test_graph_mode_counts_updates_by_the_optimizer(graph_mode, out_dir, data):
    with every_step(out_dir, Hook) as hook:
        accumulating_model(Net()).train(1, data, TeventCallback(hook))
    found = rows(tevent.create_trial(out_dir), "loss_output_0", "train_step")
    assert found == [(0,), (0,), (1,), (1,)]


def test_a_cell_of_micro_batches_makes_one_step(hook, rng):
    hook.register_cell(net := Net())
    micro = nn.GradAccumulationCell(nn.WithLossCell(net, nn.MSELoss()), 2)
    step = nn.TrainOneStepCell(micro, nn.SGD(net.trainable_params(), 1.0))
    for _ in range(2):
        step(*batch(rng))
    trial = finished(hook)
    weight = trial.tensor("Net_fc1.weight")
    assert trial.steps() == [0, 1]
    assert_gradient(trial, 0, weight.value(0) - weight.value(1))


class Task(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Dense(3, 4), nn.Dense(4, 2)


PHASES = "TRAIN", "TRAIN", "EVAL", "EVAL", "TRAIN"
EXPECTED = list(zip(range(5), PHASES, [0, 1, 2, 2, 2], strict=True))


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("sets_train", [False, True])
@pytest.mark.parametrize("registered", ["task", "both", "frozen encoder"])
def test_models_share_a_step_and_validation_is_found(hook, rng, registered, sets_train, explicit):
    task, loss, (x, y) = Task(), nn.MSELoss(), batch(rng)
    for cell in [task] if registered == "task" else [task.encoder, task.decoder]:
        hook.register_cell(cell)
    hook.register_loss(loss)
    is_frozen = registered == "frozen encoder"
    trained = task.decoder if is_frozen else task
    optimizer = nn.SGD(trained.trainable_params())

    def forward(x):
        return loss(task.decoder(x if is_frozen else task.encoder(x)), y)

    for phase in PHASES:
        trained.set_train(sets_train and phase == "TRAIN")
        if explicit:
            hook.begin_step()
        given = task.encoder(x) if is_frozen else x
        if phase == "TRAIN":
            optimizer(ms.grad(forward, None, optimizer.parameters)(given))
        else:
            forward(given)
    trial = finished(hook)
    first = "encoder_input_0" if registered == "task" else "Dense_input_0"
    for name in first, "MSELoss_output_0":
        assert rows(trial, name, "step", "mode", "train_step") == EXPECTED


def test_a_generator_that_runs_without_gradients_is_part_of_the_training(hook, rng):
    generator, critic, x = nn.Dense(3, 3), nn.Dense(3, 1), batch(rng)[0]
    optimizers = [nn.SGD(net.trainable_params()) for net in (critic, generator)]
    hook.register_cell(generator)
    hook.register_cell(critic)
    for _ in range(3):
        optimizers[0](ms.grad(critic, None, optimizers[0].parameters)(generator(x)))
        optimizers[1](ms.grad(lambda x: critic(generator(x)), None, optimizers[1].parameters)(x))
    found = rows(finished(hook), "Dense_output_0", "mode", "train_step")
    assert [mode for mode, _ in found] == ["TRAIN"] * 6
    assert [train_step for _, train_step in found[2:]] == [1, 1, 2, 2]


def test_validation_through_a_training_cells_network(hook, rng):
    hook.register_cell(network := nn.WithLossCell(Net(), nn.MSELoss()))
    step = nn.TrainOneStepCell(network, nn.SGD(network.trainable_params()))
    for phase in PHASES:
        (step if phase == "TRAIN" else network)(*batch(rng))
    assert rows(finished(hook), "MSELoss_output_0", "step", "mode", "train_step") == EXPECTED


@pytest.mark.slow
def test_calls_give_the_mode_again_after_the_callback(hook, data, rng):
    net = Net()
    Model(net, nn.MSELoss(), nn.SGD(net.trainable_params())).train(1, data, TeventCallback(hook))
    net.set_train(False)(batch(rng)[0])
    assert rows(finished(hook), "Net_output_0", "mode", "train_step")[-1] == ("EVAL", 4)


class Normed(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Dense(3, 2), nn.BatchNorm1d(2)

    def construct(self, x):
        return self.norm(self.fc(x))


def described(out_dir, rng, wrap, registers_first=False):
    hook, net = every_step(out_dir, Hook, save_all=True), Normed()
    if registers_first:
        hook.register_cell(net)
    wrapped = wrap(net) or net
    hook.register_cell(net if registers_first else wrapped)
    ms.grad(lambda x: wrapped(x).sum(), None, net.trainable_params())(batch(rng)[0])
    return set(rows(finished(hook), ".*", "step", "name", "layer", "layer_type"))


WRAPPERS = {
    "recompute": lambda net: net.fc.recompute(),
    **{
        level: lambda net, level=level: ms.amp.auto_mixed_precision(net, level)
        for level in ("O1", "O2", "O3", "auto")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("registers_first", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_change_no_name_and_no_layer(tmp_path, rng, wrapper, registers_first):
    plain = described(tmp_path / "plain", rng, lambda net: net)
    assert plain >= {
        (0, "Normed_input_0", "", "Normed"),
        (0, "fc_output_0", "fc", "Dense"),
        (0, "gradient/Normed_norm.gamma", "norm", "BatchNorm1d"),
    }
    assert described(tmp_path / "wrapped", rng, WRAPPERS[wrapper], registers_first) == plain


@pytest.mark.slow
def test_a_network_that_is_replaced_by_its_rewritten_form(hook, rng):
    hook.register_cell(net := Net())
    net = ms.amp.auto_mixed_precision(net, "O1")
    gc.collect()
    ms.grad(net, None, net.trainable_params())(batch(rng)[0])
    assert finished(hook).tensor(WEIGHT).steps() == [0]


def test_weights_and_biases_hold_every_parameter(out_dir, rng):
    hook = every_step(out_dir, Hook, include_collections=["weights", "biases"])
    hook.register_cell(net := Normed())
    net(batch(rng)[0])
    trial = finished(hook)
    assert trial.tensor_names(collection="biases") == ["Normed_fc.bias", "Normed_norm.beta"]
    assert len(trial.tensor_names(collection="weights")) == 4


def test_a_new_layer_is_recorded_as_what_it_is(hook, rng):
    hook.register_cell(net := Net())
    net(batch(rng)[0])
    net.act, net.fc2 = nn.ReLU(), nn.Dense(5, 7)
    net(batch(rng)[0])
    trial = finished(hook)
    assert rows(trial, "act_output_0", "layer_type") == [("Tanh",), ("ReLU",)]
    assert trial.tensor("Net_fc2.bias").shape(1) == (7,)


@pytest.mark.slow
def test_a_forgotten_hook_keeps_nothing_alive(hook, rng):
    job = Job(hook, rng)
    job.optimizer(job.gradients())
    held = [weakref.ref(each) for each in (job.net, job.net.fc1, job.loss, job.optimizer)]
    del job
    gc.collect()
    assert [each() for each in held] == [None] * 4


def test_a_fault_of_the_hook_stays_out_of_training(hook, rng, monkeypatch):
    job = Job(hook, rng)
    monkeypatch.setattr("tevent.mindspore._gradients.applied", None)
    before = copied(job.net.fc1.weight)
    with pytest.warns(TeventWarning, match="the hook met TypeError"):
        job.optimizer(job.gradients())
    assert (copied(job.net.fc1.weight) != before).any()
