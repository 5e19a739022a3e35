"""Names and layers follow a model that changes, and the hook never harms or holds it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune

import tevent
import tevent.pytorch
from tests.pytorch.models import mlp, same
from tests.pytorch.test_optimizers import GRADIENT, WEIGHT, finished, update
from tests.runs import every_step
from tevent.exceptions import TeventWarning


def layers(trial, step):
    rows = trial.events().to_pylist()
    return {row["name"]: (row["layer"], row["layer_type"]) for row in rows if row["step"] == step}


def test_each_row_knows_its_layer(out_dir):
    opted_in = ["updates", "buffers", "optimizer_state", "activation_gradients"]
    hook = every_step(out_dir, tevent.pytorch.Hook, save_all=True, include_collections=opted_in)
    inner = nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 2)), nn.BatchNorm1d(2))
    net, criterion = nn.Sequential(inner, nn.ReLU()), nn.L1Loss()
    optimizer = torch.optim.Adam(net.parameters())
    hook.register_module(net)
    hook.register_loss(criterion)
    criterion(net(torch.randn(4, 3)), torch.ones(4, 2)).backward()
    optimizer.step()
    hook.save_tensor("1_output_9", [1])
    found = layers(finished(hook), 0)
    norm = "Sequential_0.1.weight"
    for name in (
        *(norm, f"gradient/{norm}", f"update/{norm}", f"optimizer_state/{norm}/exp_avg"),
        *("buffer/Sequential_0.1.running_mean", "0.1_input_0", "activation_gradient/0.1_output_0"),
    ):
        assert found[name] == ("0.1", "BatchNorm1d"), name
    assert found["Sequential_0.0.parametrizations.weight.original0"] == ("0.0", "Linear")
    assert (found["1_output_0"], found["Sequential_input_0"]) == (("1", "ReLU"), ("", "Sequential"))
    assert (found["L1Loss_output_0"], found["1_output_9"]) == ((None, "L1Loss"), (None, None))


def test_pruning_renames_a_parameter(hook):
    hook.register_module(net := nn.Linear(4, 1, bias=False))
    net(torch.ones(4)).backward()
    prune.l1_unstructured(net, "weight", 0.5)
    net(torch.ones(4)).backward()
    trial = finished(hook)
    assert trial.tensor("gradient/Linear_weight").steps() == [0]
    assert trial.tensor("gradient/Linear_weight_orig").steps() == [1]


def test_a_head_that_is_replaced_within_a_step(hook):
    hook.register_module(net := mlp())
    hook.register_optimizer(optimizer := torch.optim.SGD(net.parameters()))
    update(net, optimizer)
    with torch.no_grad():
        net(torch.ones(3))
    net[2] = nn.Sequential(nn.Linear(4, 7))
    update(net, optimizer)
    trial = finished(hook)
    assert trial.tensor("gradient/Sequential_2.0.weight").shape(1) == (7, 4)
    assert same(trial.tensor("Sequential_2.0.weight").value(1), net[2][0].weight)


def test_a_head_that_is_replaced_while_a_plain_tensor_stands_in_for_a_weight(hook):
    hook.register_module(net := mlp())
    weight = net[0].weight
    for step in range(3):
        net[0]._parameters["weight"] = nn.functional.dropout(weight)
        if step == 1:
            net[2] = nn.Linear(4, 7)
        (output := net(torch.ones(3))).sum().backward()
    trial = finished(hook)
    assert same(trial.tensor("Sequential_2.weight").value(1), net[2].weight)
    assert same(trial.tensor("2_output_0").value(2), output)
    assert same(trial.tensor(WEIGHT).value(2), weight)
    assert same(trial.tensor(GRADIENT).value(2), weight.grad)


def test_a_plain_tensor_that_is_trained_in_a_weights_place(hook):
    hook.register_module(net := mlp())
    net(torch.ones(3)).sum().backward()
    net[0]._parameters["weight"] = weight = torch.full((4, 3), 7.0, requires_grad=True)
    net(torch.ones(3)).sum().backward()
    trial = finished(hook)
    assert same(trial.tensor(WEIGHT).value(1), weight)
    assert same(trial.tensor(GRADIENT).value(1), weight.grad)


def test_a_functional_call_lends_the_model_nothing(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections=["weights", "buffers"])
    net, teacher = (nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)) for _ in range(2))
    teacher[1].running_mean += 9
    hook.register_module(net)
    hook.register_optimizer(torch.optim.SGD(net.parameters()))
    borrowed = dict([*teacher.named_parameters(), *teacher.named_buffers()])
    torch.func.functional_call(net, borrowed, torch.randn(4, 3))
    net(torch.randn(4, 3))
    trial = finished(hook)
    assert same(trial.tensor(WEIGHT).value(0), net[0].weight)
    assert not trial.tensor("buffer/Sequential_1.running_mean").value(0).any()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
@pytest.mark.parametrize("change", ["fuse", "prepare"])
def test_fusing_and_quantising_in_place(hook, change):
    hook.register_module(net := nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)))
    net(torch.ones(2, 3)).sum().backward()
    if change == "fuse":
        quantization.fuse_modules_qat(net, [["0", "1"]], inplace=True)
    else:
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        quantization.prepare_qat(net, inplace=True)
    copy.deepcopy(net)(torch.ones(2, 3))
    (output := net(torch.ones(2, 3))).sum().backward()
    trial = finished(hook)
    assert trial.steps() == [0, 1] and same(trial.tensor("2_output_0").value(1), output)
    assert trial.events(regex="^0_output").num_rows == 2
    assert layers(trial, 1)["0_output_0"] == ("0", "LinearReLU" if change == "fuse" else "Linear")
    assert not any(layer._forward_pre_hooks for layer in net.modules())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*torch.jit.trace")
def test_tracing_records_nothing_and_succeeds(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections="activation_gradients")
    hook.register_module(net := mlp())
    inputs = torch.ones(3)
    torch.fx.symbolic_trace(nn.Sequential(*net))
    traced = torch.jit.trace(net, inputs, check_trace=False)
    assert hook.step == -1
    (output := net(inputs)).backward()
    assert torch.equal(traced(inputs), output)


def test_a_fault_of_the_hooks_own_is_a_gap_and_no_exception(hook, monkeypatch):
    hook.register_module(net := mlp())
    optimizer = torch.optim.SGD(net.parameters())
    monkeypatch.setattr("tevent.pytorch._gradients._Seen", None)
    with pytest.warns(TeventWarning, match="the hook met TypeError"):
        update(net, optimizer)
    monkeypatch.undo()
    update(net, optimizer)
    trial = finished(hook)
    assert trial.tensor(GRADIENT).steps() == [1] and "TypeError" in trial.gaps[0]


@pytest.mark.parametrize("captures", [True, False])
def test_an_open_hook_keeps_no_model_alive(out_dir, captures):
    hook = every_step(out_dir, tevent.pytorch.Hook, save_all=True, capture_on_nonfinite=captures)
    for _ in range(2):
        net = mlp()
        optimizer = torch.optim.Adam(net.parameters())
        hook.register_module(net)
        hook.register_optimizer(optimizer)
        update(net, optimizer)
        parts = [weakref.ref(each) for each in (net, net[0], net[0].weight, optimizer)]
        del net, optimizer
        gc.collect()
        assert [part() for part in parts] == [None] * 4
    assert finished(hook).tensor("gradient/Sequential2_0.weight").steps() == [1]
