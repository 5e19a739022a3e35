import collections
import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from torch import nn

import tevent
import tevent.pytorch
from tests.conftest import ROOT
from tests.runs import every_step
from tevent._core.recorder import Request
from tevent.exceptions import SMDebugValueError, StopTraining, TeventWarning
from tevent.pytorch import _snapshots, replay

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    shift: object


class Fragile(nn.Module):
    """NaN wherever an element is below the floor, which depends on every generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("floor", torch.tensor(-1000.0))
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        self.calls += 1
        noise = random.gauss(0, 0.01) + np.random.normal(0, 0.01) + self.calls / 100
        return (x + noise - self.floor).sqrt()


def network():
    layers = nn.ReLU(inplace=True), nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.5)
    return nn.Sequential(*layers, Fragile(), nn.Linear(16, 3))


def train(hook, model, steps=6, bad=4):
    """Returns the batch, the labels and the fragile layer's output at the bad step."""
    loss_function, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 1e-4)
    hook.register_module(model)
    hook.register_loss(loss_function)
    outputs, batches = watch(model), []
    for step in range(steps):
        model[4].floor.fill_(-0.5 if step == bad else -1000)
        batches.append((torch.randn(8, 6), torch.randint(3, (8,))))
        optimizer.zero_grad()
        loss_function(model(batches[-1][0].clone()), batches[-1][1]).backward()
        optimizer.step()
    hook.close()
    return *batches[bad], outputs[bad]


def watch(model):
    outputs = []
    model[4].register_forward_hook(lambda _, args, output: outputs.append(output.detach().clone()))
    return outputs


def capturing(out_dir, **arguments):
    arguments.setdefault("reduction_config", tevent.ReductionConfig())
    return every_step(out_dir, tevent.pytorch.Hook, capture_on_nonfinite=True, **arguments)


def cause(trial):
    (document,) = trial.tensor("capture/cause").values().values()
    return json.loads(document.item())


def assert_same(actual, expected):
    assert expected.isnan().any() and not expected.isnan().all()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_replay_repeats_the_pass_bit_for_bit_in_a_new_model(out_dir):
    batch, labels, expected = train(capturing(out_dir, save_all=True), network())
    trial = tevent.create_trial(out_dir)
    assert cause(trial) == {"tensor": "4_output_0", "step": 4}
    assert set(trial.events(regex="^capture/")["step"].to_pylist()) == {4}
    assert_same(torch.from_numpy(trial.tensor("capture/offender").value(4)), expected)
    assert np.array_equal(trial.tensor("capture/Sequential/input/0").value(4), batch)
    assert np.array_equal(trial.tensor("capture/CrossEntropyLoss/input/1").value(4), labels)

    model = network().eval()
    outputs, state = watch(model), (torch.get_rng_state(), random.getstate())
    for _ in range(2):
        assert replay(trial, model).isnan().any()
        assert_same(outputs[-1], expected)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]


def test_it_captures_at_a_step_that_saves_nothing(out_dir):
    hook = tevent.pytorch.Hook(out_dir, capture_on_nonfinite=True)
    *_, expected = train(hook, network())
    trial, model = tevent.create_trial(out_dir), network()
    assert cause(trial) == {"tensor": "Sequential_output_0", "step": 4}
    outputs = watch(model)
    replay(trial, model)
    assert_same(outputs[0], expected)


def test_training_is_the_same_with_it(tmp_path):
    results = []
    for enabled in (False, True):
        with tevent.seeded(1):
            hook = tevent.pytorch.Hook(tmp_path / str(enabled), capture_on_nonfinite=enabled)
            results.append(train(hook, network())[2])
    assert_same(*results)


def test_a_healthy_run_has_no_capture_and_replay_says_so(out_dir):
    train(capturing(out_dir, save_all=True), model := network(), steps=3, bad=-1)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in (model, model[0]))
    with pytest.raises(SMDebugValueError, match="holds no capture"):
        replay(tevent.create_trial(out_dir), network())


def test_a_bad_parameter_is_captured_with_the_batch_that_follows(out_dir):
    model = nn.Linear(2, 2)
    with capturing(out_dir, save_all=True) as hook:
        hook.register_module(model)
        model(torch.ones(1, 2))
        model.weight.data[0, 0] = torch.inf
        model(torch.tensor([[-1.0, 0.0]]))
    trial = tevent.create_trial(out_dir)
    assert cause(trial) == {"tensor": "Linear_weight", "step": 1}
    assert replay(trial, nn.Linear(2, 2))[0, 0] == -torch.inf


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 2, 1)

    def forward(self, pair, *, options, more):
        self.given = pair, options, more
        return self.convolution(pair.left) * options.scale + pair.right[0]


def call_structured(out_dir, shift):
    left = torch.randn(2, 2, 3, 3).to(memory_format=torch.channels_last)
    pair = Pair(left, [torch.tensor(torch.nan, dtype=torch.bfloat16), None])
    more = {3: ("a", np.arange(3)), "empty": torch.empty(0, 2), "mask": torch.ones(2).bool()}
    with capturing(out_dir) as hook, torch.autocast("cpu"), torch.no_grad():
        hook.register_module(model := Structured())
        model(pair, options=Options(2.0, shift), more=more)
    return tevent.create_trial(out_dir), left


def test_the_batch_keeps_its_structure_and_the_call_its_autocast(out_dir):
    trial, left = call_structured(out_dir, shift=float("inf"))
    output = replay(trial, model := Structured())
    pair, options, more = model.given
    assert output.dtype == torch.bfloat16 and not output.requires_grad
    assert type(pair) is Pair and options == Options(2.0, float("inf"))
    assert torch.equal(pair.left, left) and pair.left.stride() == left.stride()
    assert pair.right[0].dtype == torch.bfloat16 and pair.right[1] is None
    assert more[3][0] == "a" and more[3][1].tolist() == [0, 1, 2]
    assert more["empty"].shape == (0, 2) and more["mask"].dtype == torch.bool


def test_what_cannot_be_replayed_is_named_and_the_model_is_left_alone(out_dir):
    trial, _ = call_structured(out_dir, shift=object())
    model = Structured()
    before = model.convolution.weight.clone()
    with pytest.raises(SMDebugValueError, match="held a object"):
        replay(trial, model)
    assert torch.equal(model.convolution.weight, before)
    with pytest.raises(SMDebugValueError, match="another model"):
        replay(trial, nn.Linear(2, 2))
    model.convolution = nn.Conv2d(2, 3, 1)
    with pytest.raises(SMDebugValueError, match=r"convolution.weight.*\[3, 2, 1, 1\]"):
        replay(trial, model)
    with pytest.raises(SMDebugValueError, match="'worker_1' made no capture"):
        replay(trial, model, worker="worker_1")


def test_two_models_of_one_class_are_told_apart_by_name(out_dir):
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    second.bias.data.fill_(torch.nan)
    with capturing(out_dir) as hook:
        hook.register_module(first)
        hook.register_module(second)
        hook.begin_step()
        hidden = first(torch.ones(1, 2))
        second(hidden)
    trial = tevent.create_trial(out_dir)
    with pytest.raises(SMDebugValueError, match="Linear2.*name="):
        replay(trial, nn.Linear(2, 2))
    assert torch.equal(replay(trial, nn.Linear(2, 2), name="Linear"), hidden)
    assert replay(trial, nn.Linear(2, 1), name="Linear2").isnan().all()


@pytest.mark.parametrize("fused", [False, True])
def test_a_fault_seen_after_the_update_is_replayed_with_a_warning(out_dir, fused):
    model = nn.Linear(2, 1)
    with capturing(out_dir) as hook:
        hook.register_module(model)
        model(torch.ones(1, 2)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1, fused=fused).step()
        hook.save_scalar("loss", float("nan"))
    with pytest.warns(TeventWarning, match="parameters had changed"):
        replay(tevent.create_trial(out_dir), nn.Linear(2, 1))


def test_masks_and_a_scalers_overflows_do_not_use_the_capture_up(out_dir):
    model = nn.Linear(2, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 3e38)
    with capturing(out_dir, save_all=True) as hook:
        hook.register_module(model)
        hook.register_optimizer(optimizer, scaler)
        scaler.scale(model(torch.full((1, 2), 100.0)).sum()).backward()
        hook.save_tensor("mask", torch.tensor([0, -torch.inf]))
        scaler.step(optimizer)
        scaler.update()
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("gradient/Linear_weight").series("posinf_count")[1].tolist() == [2]
    assert not trial.has_tensor("capture/cause")


def test_a_fault_that_a_device_reports_late_gets_its_own_steps_parameters(out_dir, monkeypatch):
    monkeypatch.setattr(_snapshots, "reports_late", lambda device: True)
    model, outputs = nn.Linear(2, 1), []
    with capturing(out_dir) as hook:
        hook.register_module(model)
        for step in range(3):
            outputs.append(model(torch.randn(1, 2)))
            model.weight.data += 1
            if step == 0:  # as on a device, whose steps end once their rows are in
                monkeypatch.setattr(hook.session.attempt.writer, "end_step", lambda *_: None)
        hook.session.sink.on_late_nonfinite(Request("late", "output"), 1, nans=1, posinfs=0)
        monkeypatch.undo()
    trial = tevent.create_trial(out_dir)
    assert cause(trial) == {"tensor": "late", "step": 1}
    assert torch.equal(replay(trial, nn.Linear(2, 1)), outputs[1])


@pytest.mark.parametrize(("masked_steps", "captured"), [((2,), True), ((0, 2), False)])
def test_a_models_negative_infinity_counts_unless_it_was_there_at_first(
    out_dir, masked_steps, captured
):
    rules = ["ExplodingTensor:action_str=stoptraining"]  # which must not stop it for a mask
    with tevent.pytorch.Hook(out_dir, capture_on_nonfinite=True, rules=rules) as hook:
        hook.register_module(model := nn.Identity())
        for step in range(4):
            model(torch.tensor([1.0, -torch.inf if step in masked_steps else 0.0]))
            hook.save_scalar("step", step)
    rows = tevent.create_trial(out_dir).events(regex="^capture/cause$")
    assert rows["step"].to_pylist() == [2] * captured


def test_any_hook_keeps_the_first_offender_and_only_that(out_dir):
    values = np.arange(5000.0)
    arguments = {"reduction_config": tevent.ReductionConfig(), "capture_on_nonfinite": True}
    with every_step(out_dir, **arguments) as hook:
        for step in range(4):
            hook.begin_step()
            hook.save_tensor("x", values)
            values[step] = np.nan
    offender = tevent.create_trial(out_dir).tensor("capture/offender")
    assert offender.steps() == [1]
    assert np.array_equal(offender.value(1), [np.nan, *range(1, 5000)], equal_nan=True)


@pytest.mark.slow
def test_the_example_stops_names_the_layer_and_replays(run_python, out_dir):
    output = run_python((ROOT / "examples/stop_on_nan.py").read_text(), out_dir).stdout
    assert "training was stopped after step 150" in output
    assert "first in middle_output_0" in output
    assert "the same elements: True" in output


def test_a_norm_that_overflows_under_a_scaler_does_not_use_the_capture_up(out_dir):
    model = nn.Linear(2, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 3e38)
    with capturing(out_dir) as hook:
        hook.register_module(model)
        hook.register_optimizer(optimizer, scaler)
        scaler.scale(model(torch.full((1, 2), 100.0)).sum()).backward()
        hook.save_scalar("norm", nn.utils.clip_grad_norm_(model.parameters(), 1))
        hook.save_scalar("loss", float("nan"))
    assert cause(tevent.create_trial(out_dir))["tensor"] == "scalar/loss"


@pytest.mark.slow
def test_a_compiled_model_is_replayed_compiled(out_dir):
    def own_dropout(graph, examples):
        return lambda *inputs: (torch.rand(1), graph(*inputs))[1]

    class Root(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x).sqrt()

    model = torch.compile(Root(), backend=own_dropout)
    with capturing(out_dir) as hook:
        hook.register_module(model)
        expected = model(-torch.ones(64))
    trial = tevent.create_trial(out_dir)
    assert torch.equal(replay(trial, model).isnan(), expected.isnan())
    with pytest.warns(TeventWarning, match="pass it compiled"):
        replay(trial, Root())


@pytest.mark.parametrize("saved", [False, True])
def test_a_capture_fires_exploding_tensor_once_even_at_an_unsaved_step(out_dir, saved):
    hook = tevent.pytorch.Hook(
        out_dir,
        save_all=True,
        save_config=tevent.SaveConfig(save_interval=4 if saved else 100),
        capture_on_nonfinite=True,
        rules=["ExplodingTensor:action=stoptraining"],
    )
    with pytest.raises(StopTraining, match="after step 4"), hook:
        train(hook, network())
    names = [firing.tensor for firing in tevent.create_trial(out_dir).firings()]
    assert names[0] == ("4_output_0" if saved else "Sequential_output_0")
    assert len(set(names)) == len(names) and (len(names) > 2) == saved


@pytest.mark.parametrize("name", ["Sequential_0.bias", "my_loss"])
def test_neginf_in_a_parameter_or_a_loss_is_no_mask(out_dir, name):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    arguments = {"capture_on_nonfinite": True, "include_collections": ["biases"]}
    with every_step(out_dir, tevent.pytorch.Hook, **arguments) as hook:
        hook.register_module(model)
        for value in 1.0, -np.inf:
            model[0].bias.data[0] = 1.0 if name == "my_loss" else value
            model(torch.ones(2))
            hook.save_tensor("my_loss", value if name == "my_loss" else 1.0)
    cause = tevent.create_trial(out_dir).tensor("capture/cause").value(1).item()
    assert json.loads(cause)["tensor"] == name
