"""Gradients and updates are those that training applied, with nothing registered but the model."""

import copy
import os

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils import clip_grad_norm_

import tevent
import tevent.pytorch
from tests.pytorch.models import mlp, same
from tests.pytorch.test_generated_loops import HalfWay
from tests.pytorch.test_optimizers import GRADIENT, WEIGHT, finished, series, update
from tests.runs import every_step
from tevent.exceptions import TeventWarning


def registered(hook):
    hook.register_module(net := mlp())
    return net, torch.optim.SGD(net.parameters(), lr=0.1)


EDITS = {
    "assigned": lambda p: setattr(p, "grad", p.grad / 4),
    "copied in": lambda p: p.grad.copy_(torch.randn_like(p)),
    "copied in through data": lambda p: p.grad.data.copy_(torch.randn_like(p)),
    "masked": lambda p: p.grad[0].zero_(),
    "unscaled": lambda p: p.grad.div_(1024),
    "zeroed": lambda p: p.grad.zero_(),
}
CLIPS = {
    "scaled down": lambda p: p.grad.mul_(1e-3 / p.grad.norm()),
    "clamped": lambda p: p.grad.clamp_(-1e-3, 1e-3),
    "clamped into a new tensor": lambda p: setattr(p, "grad", p.grad.clamp(-1e-3, 1e-3)),
    "scaled into a new tensor": lambda p: setattr(p, "grad", p.grad * 0.123),
    "unit by unit": lambda p: p.grad.mul_((1e-3 / p.grad.norm(dim=1, keepdim=True)).clamp(max=1)),
    "by PyTorch": lambda p: clip_grad_norm_(p, 1e-3),
}


@pytest.mark.parametrize("change", [*EDITS, *CLIPS])
def test_an_edit_after_the_backward_pass_counts_unless_it_is_clipping(hook, change):
    net, optimizer = registered(hook)
    weight, expected = net[0].weight, []
    for _ in range(3):
        optimizer.zero_grad()
        net(torch.randn(5, 3)).sum().backward()
        computed = weight.grad.clone()
        {**EDITS, **CLIPS}[change](weight)
        expected.append(weight.grad.clone() if change in EDITS else computed)
        optimizer.step()
    trial = finished(hook)
    assert trial.events(regex=f"^{GRADIENT}").num_rows == 3
    assert all(same(trial.tensor(GRADIENT).value(step), expected[step]) for step in range(3))


@pytest.mark.parametrize("scale", [1.0, 256.0])
def test_gradients_that_no_backward_pass_wrote_are_taken_before_clipping(hook, scale):
    net, optimizer = registered(hook)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=scale > 1)
    (scaled,) = torch.autograd.grad(scaler.scale(net(torch.ones(3))), net[0].weight)
    net[0].weight.grad = scaled.clone()
    scaler.unscale_(optimizer)
    clip_grad_norm_(net.parameters(), 1e-4)
    scaler.step(optimizer)
    assert same(finished(hook).tensor(GRADIENT).value(0), scaled / scale)


def test_a_nan_that_the_script_wipes_out_stays_in_the_record(hook):
    net, optimizer = registered(hook)
    (net(torch.ones(3)) * torch.nan).backward()
    net[0].weight.grad.nan_to_num_()
    optimizer.step()
    assert finished(hook).tensor(GRADIENT).series("nan_count")[1].tolist() == [12]


@pytest.mark.parametrize("updates", [True, False])
def test_a_nan_that_the_scripts_hook_makes_is_stored(hook, updates):
    hook.register_module(net := nn.Linear(2000, 1))
    factors = torch.linspace(0.1, 0.9, 2000).index_fill(0, torch.tensor(1), torch.nan)
    net.weight.register_hook(lambda gradient: gradient * factors)
    net(torch.randn(2000)).backward()
    if updates:
        torch.optim.SGD(net.parameters()).step()
    assert finished(hook).tensor("gradient/Linear_weight").series("nan_count")[1].tolist() == [1]


def test_a_left_over_gradient_is_absent(hook):
    net, optimizer = registered(hook)
    update(net, optimizer)
    optimizer.zero_grad(set_to_none=False)
    net[0].requires_grad_(False)
    net(torch.ones(3)).backward()
    optimizer.step()
    assert finished(hook).tensor(GRADIENT).steps() == [0]


def test_another_models_scaler_changes_nothing(hook):
    (net, _), other, scaler = registered(hook), mlp(), torch.amp.GradScaler("cpu")
    output = net(torch.ones(3))
    scaler.scale(other(torch.ones(3))).backward()
    output.backward()
    assert same(finished(hook).tensor(GRADIENT).value(0), net[0].weight.grad)


def test_a_found_scalers_skipped_update_counts_as_an_iteration(hook):
    net, optimizer = registered(hook)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (torch.inf, 1, 1):
        optimizer.zero_grad()
        scaler.scale(net(torch.ones(3)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert hook.train_step == 2
    assert series(finished(hook), "scalar/step_skipped") == {0: 1, 1: 0, 2: 0}


@pytest.mark.parametrize("registers", [True, False])
def test_updates_within_the_backward_pass(hook, registers):
    hook.register_module(net := mlp())
    optimizers, applied = {p: torch.optim.SGD([p], 0.1) for p in net.parameters()}, {}

    def descend(parameter):
        applied[parameter] = parameter.grad.clone()
        optimizers[parameter].step()
        optimizers[parameter].zero_grad(set_to_none=False)

    for parameter, optimizer in optimizers.items():
        parameter.register_post_accumulate_grad_hook(descend)
        if registers:
            hook.register_optimizer(optimizer)
    for _ in range(3):
        net(torch.randn(3)).backward()
    assert (hook.step, hook.train_step) == (2, 2)
    assert same(finished(hook).tensor(GRADIENT).value(2), applied[net[0].weight])


class Decaying(HalfWay):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data *= 0.9
        super().step()


@pytest.mark.parametrize("registers", ["outer", "inner", "neither"])
def test_an_update_is_all_that_a_wrapping_optimizer_does(out_dir, registers):
    schedule = tevent.SaveConfig(save_interval=1)
    hook = tevent.pytorch.Hook(out_dir, save_config=schedule, include_collections="updates")
    net, inner = registered(hook)
    outer, updates = (Decaying if registers == "outer" else HalfWay)(inner), []
    if registers != "neither":
        hook.register_optimizer(outer if registers == "outer" else inner)
    for _ in range(3):
        before = net[0].weight.clone()
        net(torch.randn(3)).backward()
        outer.step()
        updates.append(net[0].weight - before)
    trial = finished(hook)
    assert all(same(trial.tensor(f"update/{WEIGHT}").value(i), updates[i]) for i in range(3))
    assert trial.events().to_pydict()["name"].count(f"update/{WEIGHT}") == 3


def test_a_wrapper_is_left_as_it_is_and_its_scaling_is_part_of_the_update(hook):
    class Trusting(HalfWay):
        def step(self):
            net[0].weight.grad.data.normal_()
            super().step()

    net, inner = registered(hook)
    hook.register_optimizer(outer := Trusting(inner))
    net(torch.ones(3)).backward()
    computed = net[0].weight.grad.clone()
    outer.step()
    assert set(vars(outer)) == {"optimizer", "param_groups"}
    assert same(finished(hook).tensor(GRADIENT).value(0), computed)


@pytest.mark.parametrize("hooked", ["clamped", "clamped in place", "masked", "looked at"])
def test_what_the_scripts_hook_does_counts_unless_it_is_clipping(hook, hooked):
    net, optimizer = registered(hook)
    hook.register_optimizer(optimizer)
    weight, raw, expected = net[0].weight, [], []
    weight.register_hook(lambda gradient: raw.append(gradient.clone()))
    weight.register_hook(
        {
            "clamped": lambda gradient: gradient.clamp(-1e-3, 1e-3),
            "clamped in place": lambda gradient: gradient.clamp_(-1e-3, 1e-3),
            "masked": lambda gradient: gradient * torch.tensor([0, 1, 1]),
            "looked at": lambda gradient: None,
        }[hooked]
    )
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(2):
            net(torch.rand(3) + 1).backward()
        expected.append(weight.grad.clone() if hooked == "masked" else raw[-2] + raw[-1])
        optimizer.step()
    trial = finished(hook)
    assert all(same(trial.tensor(GRADIENT).value(step), expected[step]) for step in range(3))
    assert len(weight._backward_hooks) == 2


def test_a_mean_over_the_micro_batches_by_hand(hook):
    net, optimizer = registered(hook)
    for _ in range(3):
        net(torch.randn(3)).backward()
    net[0].weight.grad /= 3
    optimizer.step()
    assert same(finished(hook).tensor(GRADIENT).value(2), net[0].weight.grad)


def test_a_closure_that_clips(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections=["gradients", "updates"])
    (net, optimizer), expected = registered(hook), []

    def closure():
        optimizer.zero_grad()
        net(torch.randn(3)).backward()
        expected.append((net[0].weight.grad.clone(), net[0].weight.clone()))
        clip_grad_norm_(net.parameters(), 1e-3)

    for _ in range(3):
        optimizer.step(closure)
    trial = finished(hook)
    assert all(same(trial.tensor(GRADIENT).value(i), expected[i][0]) for i in range(3))
    assert same(trial.tensor(f"update/{WEIGHT}").value(1), expected[2][1] - expected[1][1])


def test_named_steps_that_only_accumulate_hand_their_turn_to_the_update(out_dir):
    schedule = tevent.SaveConfig(save_interval=6)
    hook = tevent.pytorch.Hook(
        out_dir, save_config=schedule, include_collections=["gradients", "updates"]
    )
    net, optimizer = registered(hook)
    hook.register_optimizer(optimizer)
    applied = {}
    for step in range(12):
        hook.begin_step()
        net(torch.randn(3)).backward()
        if step % 3 == 2:
            applied[step] = net[0].weight.grad.clone()
            net[0].weight.grad.clamp_(-1e-3, 1e-3)
            optimizer.step()
            optimizer.zero_grad()
    trial = finished(hook)
    assert trial.tensor(GRADIENT).steps() == trial.tensor(f"update/{WEIGHT}").steps() == [2, 8]
    assert all(same(trial.tensor(GRADIENT).value(step), applied[step]) for step in (2, 8))


@pytest.mark.parametrize("is_siamese", [True, False])
def test_so_do_calls_once_the_optimizer_is_known(out_dir, is_siamese):
    schedule = tevent.SaveConfig(save_interval=4, start_step=4)
    hook = tevent.pytorch.Hook(out_dir, save_config=schedule, include_collections="gradients")
    (net, optimizer), applied = registered(hook), {}
    for last in range(1, 12, 2):
        first = net(torch.randn(3))
        if not is_siamese:
            first.backward()
        (net(torch.randn(3)) + (first if is_siamese else 0)).backward()
        applied[last] = net[0].weight.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
    stored = finished(hook).tensor(GRADIENT).values()
    assert list(stored) == [5, 9] and all(same(stored[step], applied[step]) for step in stored)


def test_labels_outlast_the_gradients_that_are_dropped(out_dir):
    schedule = tevent.SaveConfig(save_interval=4)
    hook = tevent.pytorch.Hook(out_dir, save_config=schedule, include_collections="gradients")
    net, optimizer = registered(hook)
    for step in range(12):
        hook.save_tensor("labels", [step])
        net(torch.ones(3)).backward()
        if step in (1, 10):
            optimizer.step()
    assert series(finished(hook), "labels") == {0: 0, 4: 4, 8: 8}


def test_a_nan_for_which_the_script_leaves_out_the_update_is_stored(hook):
    net, optimizer = registered(hook)
    for factor in (1, torch.nan, 1):
        hook.begin_step()
        optimizer.zero_grad()
        (net(torch.ones(3)) * factor).backward()
        if factor == 1:
            optimizer.step()
    assert finished(hook).tensor(GRADIENT).series("nan_count")[1].tolist() == [0, 12, 0]


def test_gradients_that_no_update_ever_applies_are_reported_as_lacking(hook):
    net, optimizer = registered(hook)
    hook.register_optimizer(optimizer)
    hook.begin_step()
    net(torch.ones(3)).backward()
    with pytest.warns(TeventWarning, match=r"\['gradients'\] stayed empty"):
        hook.close()


def test_updates_without_any_optimizer_are_reported_as_lacking(out_dir):
    hook = tevent.pytorch.Hook(out_dir, include_collections=["updates", "weights"])
    net, _ = registered(hook)
    net(torch.ones(3)).backward()
    with pytest.warns(TeventWarning, match="no optimizer has updated"):
        hook.close()


@pytest.mark.parametrize("through_data", [True, False])
def test_updates_by_hand_count_iterations(hook, through_data):
    net, _ = registered(hook)
    for step in range(6):
        net(torch.randn(3)).backward()
        for parameter in net.parameters() if step % 2 else ():
            with torch.no_grad():
                (parameter.data if through_data else parameter).sub_(parameter.grad)
                parameter.grad.zero_()
    assert hook.state_dict()["train_step"] == 3
    assert finished(hook).events(regex="^2_output")["train_step"].to_pylist() == [0, 0, 1, 1, 2, 2]


def test_under_deepspeed_no_gradient_is_stored_and_the_run_says_so(hook):
    class DeepSpeedOptimizerWrapper:
        def __init__(self, optimizer):
            self.optimizer, self.param_groups = optimizer, optimizer.param_groups

        def step(self):
            pass

    net, optimizer = registered(hook)
    hook.register_optimizer(DeepSpeedOptimizerWrapper(optimizer))
    with pytest.warns(TeventWarning, match="since DeepSpeed"):
        for _ in range(2):
            update(net, optimizer)
    trial = finished(hook)
    assert trial.steps() == [0, 1] and not trial.tensor_names(collection="gradients")
    assert "DeepSpeed" in trial.gaps[0]


def test_gradients_outlive_a_swap_of_the_parameters_insides(hook):
    net, _ = registered(hook)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for _ in range(3):
            net.zero_grad()
            net.load_state_dict(copy.deepcopy(net.state_dict()))
            net(torch.ones(3)).backward()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert finished(hook).tensor(GRADIENT).steps() == [0, 1, 2]


@pytest.mark.slow
def test_closing_the_last_hook_restores_pytorch(run_python):
    run_python(
        """
import torch, tevent.pytorch
from tests.pytorch.models import mlp
from torch.nn.utils import clip_grad
from torch.optim import optimizer

def state():
    hooks = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks
    return dict(vars(torch.amp.GradScaler)), dict(vars(clip_grad)), [*map(len, hooks)]

before, net = state(), mlp()
hooks = [tevent.pytorch.Hook(f"memory://{name}") for name in "ab"]
for hook in hooks:
    hook.register_module(net)
hooks[0].close()
assert state() != before
hooks[1].close()
assert state() == before
"""
    )


def average_by_hand(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    net = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with every_step(f"{folder}/run", tevent.pytorch.Hook, include_collections="gradients") as hook:
        hook.register_module(net)
        for own in (3.0 - 2 * rank, 1.0 + 6 * rank):
            optimizer.zero_grad()
            net(torch.tensor([own])).backward()
            distributed.all_reduce(net.weight.grad.data)
            net.weight.grad.data /= 2
            clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_gradients_that_ranks_average_by_hand(tmp_path):
    torch.multiprocessing.spawn(average_by_hand, (tmp_path,), nprocs=2)
    assert series(tevent.create_trial(tmp_path / "run"), "gradient/Linear_weight") == {0: 2, 1: 4}
