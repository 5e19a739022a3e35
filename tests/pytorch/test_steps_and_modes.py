"""Steps and modes are the script's own, whether or not it names them."""

import copy

import pytest
import torch
from torch import nn

import tevent
import tevent.pytorch
from tests.pytorch.models import mlp
from tests.pytorch.test_optimizers import finished, series
from tests.runs import every_step
from tevent.exceptions import TeventWarning


def places(trial, name):
    rows = trial.events(regex=f"^{name}$").sort_by("seq").to_pylist()
    return [(row["step"], row["mode"][0], row["train_step"]) for row in rows]


def validate(net, criterion, call=None, batches=2):
    net.eval()
    with torch.no_grad():
        for _ in range(batches):
            criterion((call or net)(torch.ones(3)), torch.ones(1))
    net.train()


def train(net, criterion, optimizer, call=None):
    optimizer.zero_grad()
    criterion((call or net)(torch.ones(3)), torch.ones(1)).backward()
    optimizer.step()


@pytest.fixture(params=[True, False], ids=["optimizer", "model alone"])
def job(request, hook):
    net, criterion = mlp(), nn.MSELoss()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    hook.register_module(net)
    hook.register_loss(criterion)
    if request.param:
        hook.register_optimizer(optimizer)
    return net, criterion, optimizer


@pytest.mark.filterwarnings("ignore:no call of 'Sequential'")
@pytest.mark.parametrize("trains_parts", [True, False])
@pytest.mark.parametrize("validates_parts", [True, False])
def test_validation_is_eval_whatever_is_called(hook, job, trains_parts, validates_parts):
    net, criterion, _ = job
    for _ in range(2):
        train(*job, net.forward if trains_parts else net)
        validate(net, criterion, net.forward if validates_parts else net)
    assert places(finished(hook), "MSELoss_output_.") == [
        *((0, "T", 0), (1, "E", 1), (2, "E", 1), (3, "T", 1), (4, "E", 2), (5, "E", 2))
    ]


def test_a_validation_before_training_has_its_labels(hook, job):
    net, criterion, _ = job
    hook.save_tensor("labels", [1])
    validate(net, criterion, batches=1)
    hook.save_tensor("labels", [2])
    hook.save_scalar("accuracy", 0.5)
    train(*job)
    trial = finished(hook)
    assert places(trial, "labels") == [(0, "E", 0), (1, "T", 0)]
    assert series(trial, "scalar/accuracy") == {0: 0.5}


def test_what_is_saved_after_the_update_stays_with_it(hook, job):
    for step in range(2):
        train(*job)
        hook.save_tensor("after", [step])
    assert series(finished(hook), "after") == {0: 0, 1: 1}


def test_labels_that_only_validation_saves_go_with_its_calls(hook, job):
    net = job[0]
    train(*job)
    net.eval()
    for value in (1, 2):
        hook.save_tensor("labels", [value])
        with torch.no_grad():
            net(torch.ones(3))
    assert series(finished(hook), "labels") == {1: 1, 2: 2}


def test_labels_are_due_with_the_call_that_they_precede(out_dir):
    hook = tevent.pytorch.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=2))
    hook.register_module(net := mlp())
    for step in range(5):
        hook.save_tensor("labels", [step])
        if step < 4:  # the job ends before the last call
            net(torch.ones(3))
    assert series(finished(hook), "labels") == {0: 0, 2: 2, 4: 4}


def test_schedules_count_global_steps_while_no_mode_is_set(hook, job):
    hook.save_config = tevent.SaveConfig(save_interval=2)
    for _ in range(2):
        train(*job)
        validate(*job[:2])
    assert [step for step, *_ in places(finished(hook), "2_output_0")] == [0, 2, 4]


def test_a_teacher_is_part_of_the_training_step(hook, job):
    net, criterion, optimizer = job
    hook.register_module(teacher := nn.Linear(3, 1).eval())
    for _ in range(3):
        with torch.no_grad():
            target = teacher(torch.ones(3))
        criterion(net(torch.ones(3)), target).backward()
        optimizer.step()
    trial = finished(hook)
    expected = [(step, "T", step) for step in range(3)]
    assert places(trial, "Linear_output_0") == places(trial, "MSELoss_output_0") == expected


def test_a_named_step_gets_the_mode_of_its_first_call(hook, job):
    net = job[0]
    for _ in range(2):
        hook.begin_step()
        net.train()
        train(*job)
        net.eval()
        hook.begin_step()
        with torch.no_grad():
            net(torch.ones(3))
    expected = [(0, "T", 0), (1, "E", 1), (2, "T", 1), (3, "E", 2)]
    trial = finished(hook)
    assert places(trial, "Sequential_0.weight") == places(trial, "2_output_0") == expected


def test_a_validation_within_a_named_training_step_is_left_out(hook, job):
    for step in range(2):
        hook.begin_step(step)
        train(*job)
        with (
            pytest.warns(TeventWarning, match="evaluation within") if not step else torch.no_grad()
        ):
            validate(*job[:2])
    assert places(finished(hook), "MSELoss_output_.") == [(0, "T", 0), (1, "T", 1)]


def test_models_that_feed_one_backward_pass_share_a_step(hook):
    encoder, decoder = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3))
    hook.register_module(encoder)
    hook.register_module(decoder)
    optimizer = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()])
    for _ in range(8):
        decoder(decoder(encoder(torch.ones(3)))).sum().backward()
        optimizer.step()
    trial = finished(hook)
    assert trial.steps() == trial.tensor("gradient/Linear_weight").steps() == list(range(8))


def test_a_gans_updates_count_once_without_register_optimizer(hook):
    generator, critic = nn.Linear(3, 3), mlp()
    hook.register_module(generator)
    hook.register_module(critic)
    optimizers = [torch.optim.SGD(net.parameters()) for net in (critic, generator)]
    for _ in range(3):
        fake = generator(torch.ones(3))
        for inputs, optimizer in zip((fake.detach(), fake), optimizers, strict=True):
            optimizer.zero_grad()
            critic(inputs).backward()
            optimizer.step()
    trial = finished(hook)
    assert [done for *_, done in places(trial, "Linear_output_0")] == [0, 1, 2]
    assert trial.tensor("gradient/Sequential_0.weight").steps()[-2:] == [2, 4]


@pytest.mark.parametrize("registers", [True, False])
@pytest.mark.parametrize("student_trains", [True, False])
def test_validating_an_average_of_the_weights_is_eval(hook, job, registers, student_trains):
    net, criterion, _ = job
    average = copy.deepcopy(net).eval()
    if registers:
        hook.register_module(average)
    for _ in range(2):
        train(*job)
        with torch.no_grad():
            net.train(student_trains)
            for _ in range(2):
                criterion(average(torch.ones(3)), torch.ones(1))
        net.train()
    assert [mode for _, mode, _ in places(finished(hook), "MSELoss_output_0")] == [*"TEETEE"]


def test_that_holds_once_the_parameters_have_lost_their_hooks(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook)
    hook.register_module(net := mlp())
    hook.register_loss(criterion := nn.MSELoss())
    optimizer = torch.optim.SGD(net.parameters())
    for _ in range(8):
        train(net, criterion, optimizer)
    validate(mlp(), criterion)
    assert not any(parameter._post_accumulate_grad_hooks for parameter in net.parameters())
    assert places(finished(hook), "MSELoss_output_.")[7:] == [(7, "T", 7), (8, "E", 8), (9, "E", 8)]


def test_a_loss_that_is_logged_again_after_the_update_is_no_validation(hook, job):
    net, criterion, optimizer = job
    for _ in range(2):
        criterion(output := net(torch.ones(3)), torch.ones(1)).backward()
        optimizer.step()
        with torch.no_grad():
            criterion(output, torch.zeros(1))
    assert places(finished(hook), "MSELoss_output_1") == [(0, "T", 0), (1, "T", 1)]


def test_a_new_head_with_an_optimizer_of_its_own(hook, job):
    net, criterion, optimizer = job
    for step in range(6):
        if step == 3:
            net[2] = nn.Linear(4, 1)
            optimizer = torch.optim.SGD(net[2].parameters())
        train(net, criterion, optimizer)
    assert places(finished(hook), "MSELoss_output_0") == [(i, "T", i) for i in range(6)]


def test_labels_after_a_first_validation(hook, job):
    validate(*job[:2], batches=1)
    for step in (1, 2):
        hook.save_tensor("labels", [step])
        train(*job)
    assert series(finished(hook), "labels") == {1: 1, 2: 2}
