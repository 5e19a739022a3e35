"""Rules on PyTorch runs, whose layers have classes and whose modes the hook has found."""

import copy

import pytest

import tevent
from tests.rules.verdicts import firings, recorded
from tests.runs import every_step
from tevent.analysis import first_divergence
from tevent.rules import DeadRelu
from tevent.rules._run_check import DEFAULT_RULES, RunCheck, explain

torch = pytest.importorskip("torch")
Hook, nn = pytest.importorskip("tevent.pytorch").Hook, torch.nn
pytestmark = pytest.mark.slow


def trained(out_dir, model, batches, micro_batches=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with every_step(out_dir, Hook, save_all=True) as hook:
        hook.register_module(model)
        hook.register_optimizer(optimizer)
        for count, batch in enumerate(batches, 1):
            model(batch).sum().backward()
            if count % micro_batches == 0:
                optimizer.step()
    return tevent.create_trial(out_dir)


def constant(value):
    layer = nn.Linear(4, 4)
    nn.init.zeros_(layer.weight)
    nn.init.constant_(layer.bias, value)
    return layer


def sequence(**layers):
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def blamed(spec, trial):
    return {firing.tensor for firing in firings(spec, trial)}


def test_layers_are_chosen_by_class_unless_a_pattern_is_given(out_dir):
    model = sequence(
        pre_relu=constant(0), a=constant(-1), act=nn.ReLU(), pre_tanh=constant(12),
        squash=nn.Tanh(), b=constant(12), tanh=nn.Sigmoid(),
    )  # fmt: skip
    trial = trained(out_dir, model, [torch.full((32, 4), 50.0)] * 2)
    assert blamed("DeadRelu", trial) == blamed(copy.deepcopy(DeadRelu()), trial) == {"act_output_0"}
    assert blamed("DeadRelu:tensor_regex=.*relu_output", trial) == {"pre_relu_output_0"}
    assert blamed("SaturatedActivation", trial) == {"squash_input_0"}
    (check := RunCheck(trial, DEFAULT_RULES)).poll()
    assert {"act_output_0", "squash_input_0"} <= {f.tensor for f in check.judgement().firings}

    assert trial.tensor_names(layer_type=["ReLU", "Tanh"], regex="^[as].*_output") == [
        "act_output_0",
        "squash_output_0",
    ]
    output = trial.tensor("a_output_0")
    assert (output.layer, output.layer_type) == ("a", "Linear")
    assert trial.tensor_names(layer=output.layer, collection="weights") == ["Sequential_a.weight"]
    assert trial.statistics(layer="act", regex="^act").names == ["act_input_0", "act_output_0"]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.act = nn.Parameter(torch.ones(1)), nn.ReLU()

    def forward(self, x):
        return self.act(self.act(x * self.scale) + 1)


@pytest.mark.parametrize(("signs", "is_dead"), [((1, -1), False), ((-1, -1), True)])
def test_micro_batches_are_pooled_and_the_calls_of_one_layer_are_not(out_dir, signs, is_dead):
    trial = trained(out_dir, Twice(), [torch.full((32, 4), float(s)) for s in signs], 2)
    assert bool(blamed("DeadRelu", trial)) == is_dead


def validated(out_dir, mode=None, interval=1, phases=([True] * 20 + [False] * 3) * 3):
    """`phases` says of each batch whether it trains. If so its loss is 1, and else 9."""
    model, criterion, x = constant(0), nn.MSELoss(), torch.ones(1, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with Hook(out_dir, save_config=tevent.SaveConfig(save_interval=interval)) as hook:
        if mode:
            hook.set_mode(mode)
        hook.register_module(model)
        hook.register_loss(criterion)
        hook.save_scalar("seed", 0)
        for trains in phases:
            with torch.set_grad_enabled(trains):
                loss = criterion(model.train(trains)(x), x if trains else 3 * x)
            if trains:
                loss.backward()
                optimizer.step()
    return tevent.create_trial(out_dir)


def test_modes_that_the_script_never_set(tmp_path):
    trial = validated(tmp_path / "found")
    assert trial.mode_modestep(0) == (tevent.modes.TRAIN, 0)
    assert trial.global_steps(20) == [20, 21, 22, 23]
    assert not blamed("LossSpike", trial) and explain(trial).verdict == "healthy"
    assert [firing.step for firing in firings("Overfit", trial)] == [45, 68]
    assert first_divergence(validated(tmp_path / "global", tevent.modes.GLOBAL), trial) is None


def test_a_first_validation_does_not_speak_for_the_training_after_it(out_dir):
    trial = validated(out_dir, interval=500, phases=[False] + [True] * 20)
    (check := RunCheck(trial, DEFAULT_RULES)).poll()
    found = check.judgement()
    assert found.verdict == "unchecked" and "went on to global step 20" in found.gaps()[0]
    assert explain(trial).verdict == "unchecked"


@pytest.mark.parametrize("name", ["scalar/loss", "scalar/train_loss"])
def test_an_epochs_training_loss_may_be_logged_after_its_validation(out_dir, name):
    steps = []
    for epoch in range(12):
        results = {name: 2.0**epoch, "scalar/val_loss": 3 * 2.0**epoch}
        steps += [{"mode": tevent.modes.TRAIN, "x": 1}, {"mode": tevent.modes.EVAL, **results}]
    trial = recorded(out_dir, steps)
    assert blamed("DivergingLoss", trial) == {name}
    assert [firing.step for firing in firings("Overfit", trial)] == list(range(3, 24, 2))
