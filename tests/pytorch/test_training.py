"""Recording changes nothing, and what is recorded is what PyTorch had."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tevent
import tevent.pytorch
from tests.pytorch.models import Net, batch, mlp, same
from tests.runs import eventually, every_step
from tevent.exceptions import TeventWarning


@pytest.mark.slow
def test_a_hooked_run_ends_with_exactly_the_weights_of_an_unhooked_one(hook, seed):
    def train(hook):
        torch.manual_seed(seed)
        net = nn.Sequential(
            nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(inplace=True),
            nn.Dropout(), nn.Conv2d(2, 1, 1), Net(),
        )  # fmt: skip
        loss, optimizer = nn.CrossEntropyLoss(), torch.optim.AdamW(net.parameters())
        if hook:
            hook.register_module(net)
            hook.register_loss(loss)
        for _ in range(5):
            images, labels = batch()
            loss(net(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return net.state_dict()

    hooked, plain = train(hook), train(None)
    assert all(torch.equal(hooked[name], plain[name]) for name in plain)
    assert tevent.create_trial(hook.out_dir).tensor("gradient/Sequential_0.weight").steps()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_recorded_values_are_pytorchs_own(hook, set_to_none):
    net, loss_function = Net(), nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    hook.register_module(net)
    hook.register_loss(loss_function)
    expected = []
    for _ in range(3):
        images, labels = batch()
        seen = {f"Net_{name}": value.clone() for name, value in net.named_parameters()}
        output = net(images)
        loss = loss_function(output, labels)
        loss.backward()
        seen |= {f"gradient/Net_{name}": p.grad.clone() for name, p in net.named_parameters()}
        seen |= {"Net_input_0": images, "fc3_output_0": output, "CrossEntropyLoss_output_0": loss}
        expected.append(seen | {"CrossEntropyLoss_input_1": labels})
        nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
        optimizer.step()
        optimizer.zero_grad(set_to_none=set_to_none)
    trial = tevent.create_trial(hook.out_dir)
    for step, tensors in enumerate(expected):
        for name, tensor in tensors.items():
            assert same(trial.tensor(name).value(step), tensor), (name, step)
            norm = tensor.detach().double().norm().item()
            assert trial.tensor(name).reduction_value(step, "l2") == pytest.approx(norm, rel=1e-6)


def test_rows_are_in_order_of_execution_and_have_their_kind(hook):
    net, loss = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 1, False)), nn.MSELoss()
    hook.register_hook(net)
    hook.register_hook(loss)
    loss(net(torch.ones(2)), torch.ones(1)).backward()
    rows = tevent.create_trial(hook.out_dir).events(columns=["name", "kind"]).to_pydict()
    assert list(zip(*rows.values(), strict=True)) == [
        ("Sequential_0.weight", "parameter"),
        ("Sequential_1.weight", "parameter"),
        ("Sequential_input_0", "input"),
        ("0_input_0", "input"),
        ("0_output_0", "output"),
        ("1_input_0", "input"),
        ("1_output_0", "output"),
        ("Sequential_output_0", "output"),
        ("MSELoss_input_0", "input"),
        ("MSELoss_input_1", "input"),
        ("MSELoss_output_0", "loss"),
        ("gradient/Sequential_1.weight", "gradient"),
        ("gradient/Sequential_0.weight", "gradient"),
    ]


def test_each_backward_pass_replaces_the_gradient_of_its_step(out_dir):
    hook = every_step(
        out_dir, tevent.pytorch.Hook, include_collections="gradients", flush_seconds=60
    )
    net = nn.Linear(3000, 1)
    hook.register_module(net)
    for _ in range(2):
        hook.begin_step()
        net.zero_grad()
        for _ in range(4):
            net(torch.randn(3000)).sum().backward()
            hook.save_scalar("micro_batch", 1.0)
    hook.close()
    trial = tevent.create_trial(out_dir)
    assert trial.events(regex="weight")["step"].to_pylist() == [0, 1]
    assert trial.events()["seq"].to_pylist() == list(range(12))
    assert same(trial.tensor("gradient/Linear_weight").value(1), net.weight.grad)


def test_the_gradients_of_a_step_that_hangs_still_get_out(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, save_all=True, flush_seconds=0.05)
    trial, net = tevent.create_trial(out_dir), mlp()
    hook.register_module(net)
    net(torch.ones(3)).backward()
    eventually(lambda: len(trial.tensor_names(collection="gradients")) == 4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_tied_weights_in_a_checkpoint_give_one_gradient_and_no_extra_activations(hook, reentrant):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight

        def forward(self, x):
            return checkpoint(self.second, self.first(x), use_reentrant=reentrant).sum()

    net = Tied()
    hook.register_module(net)
    net(torch.randn(3)).backward()
    hook.close()
    trial = tevent.create_trial(hook.out_dir)
    assert trial.tensor_names(regex="^second") == ["second_input_0", "second_output_0"]
    assert trial.events(regex="^gradient.*weight").num_rows == 1
    assert same(trial.tensor("gradient/Tied_first.weight").value(0), net.first.weight.grad)


def test_frozen_unused_and_lazy_parameters(hook):
    class Partial(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(5, 3).requires_grad_(False)
            self.lazy, self.unused = nn.LazyLinear(1, bias=False), nn.Linear(1, 1, bias=False)

        def forward(self, x):
            return self.lazy(self.embedding(x)).sum()

    net = Partial()
    hook.register_module(net)
    net(torch.tensor([1])).backward()
    net.embedding.requires_grad_(True)
    net(torch.tensor([1])).backward()
    hook.close()
    trial = tevent.create_trial(hook.out_dir)
    assert {name: trial.tensor(name).steps() for name in trial.tensor_names(regex="weight")} == {
        "Partial_embedding.weight": [0, 1],
        "Partial_lazy.weight": [0, 1],
        "Partial_unused.weight": [0, 1],
        "gradient/Partial_embedding.weight": [1],
        "gradient/Partial_lazy.weight": [0, 1],
    }


def test_a_layer_that_is_replaced_during_training_is_followed(hook):
    net = mlp()
    hook.register_module(net)
    net(torch.ones(3)).backward()
    net[2] = nn.Linear(4, 7)
    net(torch.ones(3)).sum().backward()
    trial = tevent.create_trial(hook.out_dir)
    for name in ("Sequential_2.bias", "gradient/Sequential_2.bias", "2_output_0"):
        assert [trial.tensor(name).shape(step) for step in (0, 1)] == [(1,), (7,)]


def test_d19_copies_of_a_hooked_model_work_and_record_nothing(hook):
    net = mlp()
    hook.register_module(net)
    net(torch.ones(3)).backward()
    file = io.BytesIO()
    torch.save(net, file)
    file.seek(0)
    for clone in (copy.deepcopy(net), torch.load(file, weights_only=False)):
        clone(torch.ones(3)).backward()
        assert not any(
            layer._forward_hooks or layer._forward_pre_hooks for layer in clone.modules()
        )
    assert b"tevent" not in file.getvalue()
    rows = tevent.create_trial(hook.out_dir).events().num_rows
    net(torch.ones(3)).backward()
    assert hook.step == 1
    assert tevent.create_trial(hook.out_dir).events().num_rows == 2 * rows


def test_close_takes_the_hook_off_the_model(hook):
    net = mlp()
    hook.register_module(net)
    net(torch.ones(3)).backward()
    hook.close()
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net.modules())
    assert not any(parameter._post_accumulate_grad_hooks for parameter in net.parameters())


def test_a_bare_hook_leaves_the_inner_layers_alone(out_dir):
    net = mlp()
    tevent.pytorch.Hook(out_dir, include_collections=["weights", "gradients"]).register_module(net)
    net(torch.ones(3))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_scripted_layer_warns_and_keeps_its_weights(hook):
    net = nn.Sequential(torch.jit.script(nn.Linear(3, 1)))
    with pytest.warns(TeventWarning, match="'0' is TorchScript"):
        hook.register_module(net)
    net(torch.ones(3)).backward()
    assert tevent.create_trial(hook.out_dir).has_tensor("gradient/Sequential_0.weight")


def test_a_backward_pass_that_raises_costs_no_later_gradient(hook):
    net = mlp()
    hook.register_module(net)
    hook.begin_step()
    inputs = torch.ones(3, requires_grad=True)
    inputs.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        net(inputs).backward()
    net(torch.ones(3)).backward()
    tensor = tevent.create_trial(hook.out_dir).tensor("gradient/Sequential_2.bias")
    assert same(tensor.value(0), net[2].bias.grad)


@pytest.mark.slow
def test_a_gradient_that_is_replaced_again_and_again_holds_back_no_other_for_good(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, save_all=True, flush_seconds=0.2)
    trial, once, often = tevent.create_trial(out_dir), nn.Linear(1, 1), mlp()
    hook.register_module(once)
    hook.register_module(often)
    hook.begin_step()
    once(torch.ones(1)).backward()
    eventually(lambda: often(torch.ones(3)).backward() or trial.has_tensor("gradient/Linear_bias"))


def test_parameters_are_followed_when_their_memory_is_swapped_or_freed(hook):
    net = nn.Identity()
    net.weight = nn.Parameter(torch.ones(50_000))
    hook.register_module(net)
    hook.begin_step()
    complex_values = torch.tensor([1 + 2j])
    for data in (
        torch.arange(3.0).double(),
        complex_values.conj().imag,
        torch.ones(90_000)[40_000:],
    ):
        net.weight.data = data
        hook.begin_step()
        assert same(
            tevent.create_trial(hook.out_dir).tensor("Identity_weight").value(hook.step),
            net.weight.resolve_neg().clone(),
        )
    net.weight.untyped_storage().resize_(0)
    with pytest.warns(TeventWarning, match="'Identity_weight' is not recorded"):
        hook.begin_step()


def test_weights_are_copied_before_the_update_though_the_writer_lags(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, save_all=True, flush_seconds=600)
    net, expected = nn.Linear(5000, 1), []
    optimizer = torch.optim.SGD(net.parameters(), 1)
    hook.register_module(net)
    for _ in range(3):
        expected.append(net.weight.clone())
        net(torch.randn(5000)).backward()
        optimizer.step()
    assert not any((out_dir / "tensors").iterdir())
    weights = tevent.create_trial(out_dir).tensor("Linear_weight")
    assert all(same(weights.value(step), weight) for step, weight in enumerate(expected))


def test_a_model_can_be_taken_off_one_hook_and_given_to_the_next(out_dir):
    net = mlp()
    for resume in (False, True):
        hook = every_step(out_dir, tevent.pytorch.Hook, save_all=True, resume=resume)
        hook.register_module(net)
        net(torch.ones(3)).backward()
        hook.remove()
        net(torch.ones(3)).backward()
    assert tevent.create_trial(out_dir).tensor("gradient/Sequential_0.bias").steps() == [0, 1]
