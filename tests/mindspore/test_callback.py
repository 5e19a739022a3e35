import pickle
import signal

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn
from mindspore.train import Model

import tevent
from tests.in_process import run_example, run_page
from tests.mindspore.models import Net, batch, copied, dataset, weights_of
from tests.runs import every_step
from tevent import modes
from tevent.exceptions import SMDebugTypeError, TeventWarning
from tevent.mindspore import Hook, TeventCallback


class Witness(ms.train.Callback):
    def __init__(self, net):
        self.net, self.weights, self.losses = net, [], []

    def on_train_step_begin(self, run_context):
        self.weights.append(weights_of(self.net))

    def on_train_step_end(self, run_context):
        self.losses.append(copied(run_context.original_args().net_outputs))


@pytest.fixture
def data(rng):
    return dataset([list(map(copied, batch(rng))) for _ in range(3)])


def model_of(net, learning_rate=0.1, **arguments):
    return Model(net, nn.MSELoss(), nn.SGD(net.trainable_params(), learning_rate), **arguments)


def assert_as_witnessed(trial, witness, loss="MSELoss_output_0"):
    assert trial.steps(modes.TRAIN) == list(range(len(witness.losses)))
    for step, (weights, value) in enumerate(zip(witness.weights, witness.losses, strict=True)):
        assert trial.tensor(loss).value(step, modes.TRAIN) == value
        found = trial.tensor("Net_fc1.weight").value(step, modes.TRAIN)
        assert (found == weights["fc1.weight"]).all()
    assert (witness.weights[0]["fc1.weight"] != witness.weights[-1]["fc1.weight"]).any()


def test_graph_mode_gives_loss_and_parameters_and_warns_once(graph_mode, hook, data):
    witness = Witness(net := Net())
    with pytest.warns(TeventWarning) as caught, hook:
        model_of(net).train(2, data, [TeventCallback(hook), witness])
    (warning,) = (str(w.message) for w in caught if w.category is TeventWarning)
    assert warning.startswith("the inputs and outputs of inner cells and gradients are not")
    assert_as_witnessed(tevent.create_trial(hook.out_dir), witness)


def test_graph_mode_is_quiet_when_nothing_is_missing(graph_mode, out_dir, data):
    witness = Witness(net := Net())
    with every_step(out_dir, Hook, include_collections="weights") as hook:
        model = model_of(net, metrics={"mae"})
        model.fit(1, data, data, callbacks=[TeventCallback(hook), witness])
    trial = tevent.create_trial(out_dir)
    assert_as_witnessed(trial, witness)
    assert trial.tensor("MSELoss_output_0").steps(modes.EVAL) == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("is_graph", [False, True])
@pytest.mark.parametrize("comes_first", [False, True])
@pytest.mark.parametrize("event", ["on_train_epoch_end", "on_train_step_end"])
def test_another_callbacks_evaluation_has_steps_of_its_own(
    request, out_dir, data, rng, event, comes_first, is_graph
):
    if is_graph:
        request.getfixturevalue("graph_mode")
    witness, means = Witness(net := Net()), []
    model = model_of(net, metrics={"loss"})
    held_out = dataset([list(map(copied, batch(rng))) for _ in range(2)])
    methods = {event: lambda self, context: means.append(model.eval(held_out)["loss"])}
    with every_step(out_dir, Hook, include_collections="weights") as hook:
        callbacks = [TeventCallback(hook), witness, type("Evaluate", (ms.Callback,), methods)()]
        model.train(2, data, callbacks[::-1] if comes_first else callbacks)
    trial = tevent.create_trial(out_dir)
    assert_as_witnessed(trial, witness)
    assert trial.tensor_names(collection="losses") == ["MSELoss_output_0"]
    losses = trial.tensor("MSELoss_output_0").series(mode=modes.EVAL)[1]
    np.testing.assert_allclose(losses.reshape(-1, 2).mean(1), means, rtol=1e-5)


def test_fit_alternates_modes_and_keeps_the_metrics(hook, data):
    witness = Witness(net := Net())
    model = model_of(net, metrics={"mae"})
    with hook:
        model.fit(2, data, data, callbacks=[TeventCallback(hook), witness])
        hook.set_mode(modes.PREDICT)
        model.predict(ms.ops.ones((1, 3)))
    trial = tevent.create_trial(hook.out_dir)
    epoch = [modes.TRAIN] * 3 + [modes.EVAL] * 3
    assert list(map(trial.mode, trial.steps())) == [*epoch, *epoch, modes.PREDICT]
    assert_as_witnessed(trial, witness)
    steps, errors = trial.tensor("scalar/eval/mae").series()
    assert (list(steps), errors[-1]) == ([5, 11], model.eval(data)["mae"])


@pytest.mark.parametrize("updates_itself", [False, True])
def test_wrappers_that_compute_the_loss_change_no_names(hook, data, updates_itself):
    witness = Witness(net := Net())
    parts = nn.WithLossCell(net, nn.L1Loss()), nn.SGD(net.trainable_params())
    if updates_itself:
        model = Model(nn.TrainOneStepCell(*parts))
    else:
        model = Model(parts[0], optimizer=parts[1])
    with hook:
        model.train(1, data, [TeventCallback(hook), witness])
    assert_as_witnessed(tevent.create_trial(hook.out_dir), witness, "loss_output_0")


def test_gradients_are_unscaled(hook, data):
    net, scale = Net(), ms.FixedLossScaleManager(256.0, drop_overflow_update=False)
    optimizer = nn.SGD(net.trainable_params(), 1.0, loss_scale=256.0)
    with hook:
        Model(net, nn.MSELoss(), optimizer, loss_scale_manager=scale).train(
            1, data, TeventCallback(hook)
        )
    trial = tevent.create_trial(hook.out_dir)
    bias, gradient = trial.tensor("Net_fc2.bias"), trial.tensor("gradient/Net_fc2.bias")
    np.testing.assert_allclose(gradient.value(0), bias.value(0) - bias.value(1), atol=1e-6)


def test_a_rule_ends_the_training_without_an_exception(out_dir, data):
    rule = {"name": "ExplodingTensor", "actions": "stoptraining"}
    with every_step(out_dir, Hook, save_all=True, rules=[rule]) as hook:
        model = model_of(Net(), learning_rate=1e30)
        model.train(100, data, TeventCallback(hook))
        assert hook.should_stop and hook.step < 10
    assert tevent.create_trial(out_dir).status == "finished"


def test_it_wants_a_mindspore_hook(out_dir):
    with pytest.raises(SMDebugTypeError, match="expected a tevent.mindspore.Hook"):
        TeventCallback(tevent.Hook(out_dir))


def test_the_example(out_dir):
    run_example("mindspore_regression.py", out_dir)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("gradient/Net_hidden.weight").steps() == [0, 10, 20, 30, 40, 50]
    losses = trial.tensor("MSELoss_output_0").series()[1]
    assert losses[-1] < losses[0]


def test_the_manual():
    run_page("mindspore.md")


class Signaller(ms.train.Callback):
    """Gets a signal at each epoch's start, and obeys it at the end of the epoch `last`."""

    def __init__(self, last):
        self.last = last

    def on_train_epoch_begin(self, run_context):
        signal.raise_signal(signal.SIGUSR1)

    def on_train_epoch_end(self, run_context):
        if run_context.original_args().cur_epoch_num == self.last:
            run_context.request_stop()


@pytest.mark.parametrize(
    ("initial_epoch", "steps", "seams"), [(2, 9, []), (1, 9, []), (0, 15, [6])]
)
def test_a_job_that_a_signal_stopped_goes_on(out_dir, data, handle, initial_epoch, steps, seams):
    handle(signal.SIGUSR1)
    model = model_of(Net())
    with every_step(out_dir, Hook) as hook:
        model.train(3, data, [TeventCallback(hook), Signaller(last=2)])
    assert tevent.create_trial(out_dir).status == "failed"

    with every_step(out_dir, Hook) as hook:
        callbacks = [TeventCallback(hook), Signaller(last=None)]
        model.train(3, data, callbacks, initial_epoch=initial_epoch)
    trial = tevent.create_trial(out_dir)
    assert (trial.status, trial.seams()) == ("finished", seams)
    assert trial.steps(modes.TRAIN) == list(range(steps))


def test_graph_mode_stores_the_first_nonfinite_loss_unasked(graph_mode, out_dir, rng):
    batches = [list(map(copied, batch(rng))) for _ in range(4)]
    batches[2][1][0, 0] = np.nan
    with Hook(out_dir) as hook:
        model_of(Net()).train(1, dataset(batches), [TeventCallback(hook)])
    assert tevent.create_trial(out_dir).tensor("MSELoss_output_0").steps() == [0, 2]


def test_the_callback_can_be_pickled(out_dir):
    with tevent.mindspore.Hook(out_dir) as hook:
        copied = pickle.loads(pickle.dumps(TeventCallback(hook)))
    assert copied.hook is not hook and copied.hook.out_dir == hook.out_dir
