"""However a loss arrives, its first NaN is stored under the name that a due step gives it."""

import pytest
import torch
from torch import nn

import tevent
import tevent.pytorch
from tests.cli.running import lines_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.loss_fn = nn.Linear(1, 1), nn.L1Loss(reduction="none")

    def forward(self, x):
        return self.loss_fn(self.fc(x), torch.ones(2, 1))


def batch(is_bad):
    return torch.tensor([[1.0], [torch.nan if is_bad else 2.0]])


def nonfinite_rows(out_dir):
    rows = tevent.create_trial(out_dir).events().to_pylist()
    return [
        (row["step"], row["name"], row["kind"], row["mean"]) for row in rows if row["nan_count"]
    ]


@pytest.mark.parametrize("interval", [5, 500])
def test_inner_registered_and_functional_losses_of_the_second_micro_batch(out_dir, interval):
    net, criterion = Net(), nn.MSELoss()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    schedule = tevent.SaveConfig(save_interval=interval)
    with tevent.pytorch.Hook(out_dir, save_config=schedule) as hook:
        hook.register_module(net)
        hook.register_loss(criterion)
        hook.register_optimizer(optimizer)
        for step in range(8):
            for part in range(2):
                errors = net(batch((step, part) == (5, 1)))
                hook.record_tensor_value("mean_loss", errors.mean())
                hook.record_tensor_value("accuracy", errors.mean())
                criterion(errors, torch.zeros(2, 1)).backward()
            optimizer.step()
    names = "loss_fn_output_0", "mean_loss_output_0", "MSELoss_output_0"
    assert nonfinite_rows(out_dir) == [(5, name, "loss", None) for name in names]


def test_a_models_result_that_was_added_to_the_losses(out_dir):
    net = nn.Identity()
    with tevent.pytorch.Hook(out_dir) as hook:
        hook.register_module(net)
        hook.get_collection("losses").add_tensor_name("Identity_output_1")
        for step in range(6):
            net((batch(step > 1), batch(step > 2)))
    assert nonfinite_rows(out_dir) == [(3, "Identity_output_1", "loss", None)]


@pytest.mark.parametrize("command", ["check", "explain"])
def test_the_commands_find_it(out_dir, command):
    net = Net()
    with tevent.pytorch.Hook(out_dir) as hook:
        hook.register_module(net)
        for step in range(30):
            net(batch(step >= 17))
    said = " ".join(lines_of(command, out_dir, code=1))
    assert "step 17" in said and "loss_fn_output_0" in said


@pytest.mark.slow
@pytest.mark.parametrize("command", ["check", "explain"])
@pytest.mark.parametrize("spoilt", [False, True])
def test_without_a_loss_the_parameters_show_a_nan_after_the_last_save(out_dir, command, spoilt):
    net = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    schedule = tevent.SaveConfig(save_interval=10)
    with tevent.pytorch.Hook(out_dir, save_config=schedule, save_all=True) as hook:
        hook.register_module(net)
        for step in range(28):
            optimizer.zero_grad()
            net(batch(spoilt and step == 24)).square().mean().backward()
            optimizer.step()
    trial = tevent.create_trial(out_dir)
    assert trial.steps() == [0, 10, 20, 27][: 3 + spoilt]
    said = " ".join(lines_of(command, out_dir, code=int(spoilt)))
    assert ("final/Linear_weight" in said) is spoilt and "initialised" not in said
