"""The opt-in collections, and the layers that were selected and never heard from."""

import gc
import pickle
import runpy
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tevent
import tevent.pytorch
from tests.conftest import ROOT
from tests.pytorch.models import mlp, same
from tests.runs import every_step
from tests.test_docs import examples
from tevent import Collection, modes
from tevent.exceptions import InvalidCollectionConfiguration, TeventWarning

OPT_IN = {
    "buffers": "buffer",
    "optimizer_state": "optimizer_state",
    "updates": "update",
    "activation_gradients": "activation_gradient",
}


def hook_of(out_dir, *collections, **arguments):
    return every_step(out_dir, tevent.pytorch.Hook, include_collections=collections, **arguments)


def train(hook):
    """Returns the trial, and what its second step should hold."""
    net, criterion = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), nn.MSELoss()
    optimizer = torch.optim.Adam(net.parameters())
    hook.register_module(net)
    hook.register_loss(criterion)
    hook.register_optimizer(optimizer)
    for _ in range(2):
        weight, mean = net[0].weight.clone(), net[1].running_mean.clone()
        (output := net(torch.randn(4, 3))).retain_grad()
        criterion(output, torch.ones(4, 2)).backward()
        optimizer.step()
    hook.set_mode(modes.EVAL)
    net(torch.randn(4, 3))
    hook.close()
    state = optimizer.state[net[0].weight]
    return tevent.create_trial(hook.out_dir), {
        "buffer": ("buffer/Sequential_1.running_mean", mean),
        "update": ("update/Sequential_0.weight", net[0].weight - weight),
        "optimizer_state": ("optimizer_state/Sequential_0.weight/exp_avg_sq", state["exp_avg_sq"]),
        "activation_gradient": ("activation_gradient/1_output_0", output.grad),
    }


def kinds(trial, **query):
    return set(trial.events(**query)["kind"].to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize(("collection", "kind"), OPT_IN.items())
def test_each_is_recorded_when_named_and_joins_no_other_collection(out_dir, collection, kind):
    trial, expected = train(hook_of(out_dir, collection, "weights", "biases", "gradients"))
    name, tensor = expected[kind]
    assert same(trial.tensor(name).value(1), tensor)
    assert trial.tensor(name).steps() == ([0, 1, 2] if kind == "buffer" else [0, 1])
    assert kinds(trial) == {kind, "parameter", "gradient", "loss", "scalar"}
    held = {name: kinds(trial, collection=name) for name in trial.collections()}
    assert held == {
        collection: {kind},
        "weights": {"parameter"},
        "biases": {"parameter"},
        "gradients": {"gradient"},
        "losses": {"loss"},
        "default": set(),
        "all": set(),
    }


def test_save_all_and_loose_patterns_leave_them_out(out_dir):
    hook = hook_of(out_dir, save_all=True, include_regex="Sequential|output")
    for name in OPT_IN:
        hook.get_collection(name).reduction_config = tevent.ReductionConfig()
    assert kinds(train(hook)[0]).isdisjoint(OPT_IN.values())


def test_a_pattern_with_the_prefix_or_a_collection_object_opts_in(out_dir):
    updates = Collection("updates", reduction_config=tevent.ReductionConfig(norms="l2"))
    hook = hook_of(out_dir, updates, include_regex=r"^optimizer_state/.*0\.bias/exp_avg$")
    trial, expected = train(hook)
    assert trial.tensor_names(regex="^optim") == ["optimizer_state/Sequential_0.bias/exp_avg"]
    name, update = expected["update"]
    assert trial.tensor(name).reduction_values(1) == {
        ("l2", False): pytest.approx(update.norm().item())
    }


def test_they_are_suggested_for_a_misspelling_and_say_what_they_need(tmp_path):
    with pytest.raises(InvalidCollectionConfiguration, match="'updates'"):
        hook_of(tmp_path / "misspelt", "update").begin_step()
    hook, net = hook_of(tmp_path / "no optimizer", "updates"), mlp()
    hook.register_module(net)
    net(torch.ones(3))
    assert not net[0]._forward_hooks
    hook.save_scalar("loss", 1.0)
    with pytest.warns(TeventWarning, match="no optimizer has updated"):
        hook.close()


class Residual(nn.Module):
    def __init__(self, first, in_place, reentrant=None):
        super().__init__()
        self.first, self.relu = first, nn.ReLU(inplace=in_place)
        self.in_place, self.reentrant, self.kept = in_place, reentrant, {}

    def branch(self, x):
        first = self.first(x)
        relu = self.relu(first)
        if not self.in_place:
            self.kept = {"first": first, "relu": relu}
        return relu * 2

    def forward(self, x):
        if self.reentrant is None:
            y = self.branch(x)
        else:
            y = checkpoint(self.branch, x, use_reentrant=self.reentrant)
        if self.in_place:
            y += x
            return y.square().sum()
        return (y + x).square().sum()


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize(
    "layer", [nn.Linear, lambda *sizes: nn.Conv1d(*sizes, 1)], ids=["view", "conv"]
)
def test_activation_gradients_survive_in_place_layers_and_change_nothing(out_dir, layer, reentrant):
    first, inputs = layer(4, 4), torch.randn(2, 4, 4, requires_grad=True)
    plain = Residual(first, in_place=False)
    plain_loss = plain(inputs)
    *expected, of_weight = torch.autograd.grad(plain_loss, [*plain.kept.values(), first.weight])

    hook, net = hook_of(out_dir, "activation_gradients"), Residual(first, True, reentrant)
    hook.register_module(net)
    (loss := net(inputs)).backward()
    assert torch.equal(loss, plain_loss) and torch.equal(first.weight.grad, of_weight)
    trial = tevent.create_trial(out_dir)
    for name, gradient in zip(plain.kept, expected, strict=True):
        assert same(trial.tensor(f"activation_gradient/{name}_output_0").value(0), gradient), name
    assert trial.events().num_rows == 3


def test_a_shared_layer_in_reentrant_checkpoints_warns_instead_of_mixing_up_its_calls(out_dir):
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.tanh = nn.Tanh()

        def forward(self, x):
            for _ in range(2):
                x = checkpoint(self.tanh, x, use_reentrant=True)
            return x

    hook, net = hook_of(out_dir, "activation_gradients"), Twice()
    hook.register_module(net)
    with pytest.warns(TeventWarning, match="tanh_output_0.*use_reentrant"):
        net(torch.ones(1, requires_grad=True)).backward()
    assert tevent.create_trial(out_dir).tensor_names() == ["activation_gradient/Twice_output_0"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_hooks_on_outputs_end_with_their_step(out_dir):
    hook, net, leaf = hook_of(out_dir, "activation_gradients"), nn.Identity(), torch.ones(1)
    hook.register_module(net)
    for _ in range(3):
        net(leaf.requires_grad_()).backward()
    pickle.dumps(leaf)
    hook.close()
    assert tevent.create_trial(out_dir).events()["step"].to_pylist() == [0, 1, 2]
    assert not leaf._backward_hooks


def test_an_encoder_layer_in_evaluation_is_heard_but_for_the_layer_that_it_never_calls(out_dir):
    hook = hook_of(out_dir, include_regex="(linear1|out_proj)_output")
    net = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    hook.register_module(net)
    with pytest.warns(TeventWarning, match="no call of 'self_attn.out_proj' has") as caught:
        for _ in range(3):
            with torch.no_grad():
                net(torch.ones(1, 2, 4))
    assert len(caught) == 1
    assert tevent.create_trial(out_dir).tensor("linear1_output_0").series()[0].tolist() == [0, 1, 2]


def test_with_explicit_steps_a_direct_forward_call_loses_only_the_models_own_tensors(hook):
    net = mlp()
    hook.register_module(net)
    with pytest.warns(TeventWarning, match="no call of 'Sequential' has.*forward") as caught:
        for _ in range(3):
            hook.begin_step()
            net.forward(torch.ones(3)).backward()
    trial = tevent.create_trial(hook.out_dir)
    assert len(caught) == 1
    for name in ("Sequential_0.weight", "gradient/Sequential_0.weight", "1_output_0"):
        assert trial.tensor(name).series()[0].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_hooked_model_can_be_scripted_and_stays_hooked(hook):
    hook.register_module(net := mlp())
    inputs = torch.ones(1, net[0].in_features)
    assert torch.equal(torch.jit.script(net)(inputs), net(inputs))
    hook.close()
    assert tevent.create_trial(hook.out_dir).tensor("0_output_0").steps() == [0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("scripted", [True, False])
@pytest.mark.parametrize("with_optimizer", [True, False])
def test_backward_passes_count_the_steps_of_a_model_whose_calls_are_unseen(
    out_dir, scripted, with_optimizer
):
    hook = hook_of(out_dir, "weights", "gradients")
    net, criterion = torch.jit.script(mlp()) if scripted else nn.Linear(3, 1), nn.MSELoss()
    optimizer, expected = torch.optim.SGD(net.parameters(), 0.1), []
    with pytest.warns(TeventWarning, match=r"begin_step\(\)") as caught:
        hook.register_module(net)
        hook.register_loss(criterion)
        if with_optimizer:
            hook.register_optimizer(optimizer)
        for _ in range(3):
            (loss := criterion(net.forward(torch.randn(3)), torch.ones(1))).backward()
            weight = next(net.parameters())
            expected.append((weight.clone(), weight.grad.clone(), loss))
            optimizer.step()
    trial = tevent.create_trial(out_dir)
    name = f"{type(net).__name__}_{next(net.named_parameters())[0]}"
    assert sum(warning.category is TeventWarning for warning in caught) == 1
    for step, (weight, gradient, loss) in enumerate(expected):
        assert same(trial.tensor(name).value(step), weight)
        assert same(trial.tensor(f"gradient/{name}").value(step), gradient)
        assert not step or same(trial.tensor("MSELoss_output_0").value(step), loss)


def test_the_mixed_precision_example(out_dir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example", str(out_dir)])
    runpy.run_path(str(ROOT / "examples/pytorch_mixed_precision.py"))
    trial = tevent.create_trial(out_dir)
    steps, skipped = trial.tensor("scalar/step_skipped").series()
    assert steps.tolist() == list(range(8)) and skipped[0] and not skipped[-1]
    updates = trial.tensor("update/Sequential_2.weight").series("l2")[1]
    assert np.array_equal(updates == 0, skipped == 1)


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("docs/pytorch.md"), {})
    assert tevent.create_trial("runs/pytorch").status == "finished"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_updates_statistics_are_those_of_the_optimizers_step_alone(out_dir, dtype):
    """The copies of the last step are reused, until the parameter changes its layout."""
    net = nn.Conv2d(64, 64, 3, bias=False).to(dtype)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    expected = []
    with hook_of(out_dir, "updates", reduction_config=tevent.ReductionConfig(["min"])) as hook:
        hook.register_module(net)
        hook.register_optimizer(optimizer)
        for step in range(5):
            if step == 2:
                net.to(memory_format=torch.channels_last)
            net(torch.randn(1, 64, 3, 3, dtype=dtype)).sum().backward()
            net.weight.data.mul_(0.5)  # moves no version
            net.weight.grad[0, 0, 0, 0] = torch.inf if step == 4 else 0
            before = net.weight.detach().clone()
            optimizer.step()
            expected.append((net.weight.detach() - before).double())
    rows = tevent.create_trial(out_dir).events(columns=["min", "l2", "neginf_count"]).to_pylist()
    rows = [row for row in rows if row["l2"] != pytest.approx(0.1)]  # the learning rate
    assert [row["neginf_count"] for row in rows] == [0, 0, 0, 0, 1]
    for row, update in zip(rows, expected, strict=True):
        finite = update[update.isfinite()]
        assert row["min"] == finite.min()
        assert row["l2"] == pytest.approx(finite.norm().item(), rel=1e-6)


def test_an_update_outlives_another_model_that_dies_during_it(out_dir):
    net, others = nn.Linear(1, 1, bias=False), [nn.Linear(1, 1)]
    optimizer = torch.optim.SGD(net.parameters(), lr=0.5)

    def closure():
        optimizer.zero_grad()
        net(torch.ones(1)).sum().backward()
        others.clear()

    with hook_of(out_dir, "updates") as hook:
        hook.register_module(net)
        hook.register_module(others[0])
        hook.register_optimizer(optimizer)
        optimizer.step(closure)
    assert tevent.create_trial(out_dir).tensor("update/Linear_weight").value(0) == pytest.approx(
        -0.5
    )


@pytest.mark.parametrize("replaced", ["layer", "registry"])
def test_buffers_are_those_that_the_model_has_now(out_dir, replaced):
    net, other = nn.Sequential(nn.BatchNorm1d(1)), nn.BatchNorm1d(1)
    net._parameters["dropped"] = torch.ones(1)  # as weight dropout does
    other.running_mean.fill_(7)
    with hook_of(out_dir, "buffers") as hook:
        hook.register_module(net)
        net(torch.randn(4, 1))
        if replaced == "layer":
            net[0] = other
        else:
            net[0]._buffers = other._buffers
        net(torch.randn(4, 1))
    assert tevent.create_trial(out_dir).tensor("buffer/Sequential_0.running_mean").value(1) == 7


def test_a_frozen_parameter_does_not_fill_a_collection_of_updates(out_dir):
    net = nn.Linear(1, 1)
    net.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    hook = hook_of(out_dir, "updates", "frozen")
    hook.get_collection("frozen").include("^update/.*bias")
    hook.register_module(net)
    net(torch.ones(1)).sum().backward()
    with pytest.warns(TeventWarning, match="collection 'frozen' was due, but no tensor"):
        optimizer.step()
        hook.close()


def test_the_copies_for_a_replaced_optimizer_are_freed(out_dir):
    net = nn.Linear(7, 13, bias=False)
    with hook_of(out_dir, "updates") as hook:
        hook.register_module(net)
        for _ in range(5):
            hook.register_optimizer(optimizer := torch.optim.SGD(net.parameters(), lr=0.1))
            net(torch.ones(7)).sum().backward()
            optimizer.step()
        gc.collect()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        shapes = [tensor.shape for tensor in tensors if not tensor.is_nested]
        assert shapes.count((13, 7)) == 2  # the gradient and one copy
