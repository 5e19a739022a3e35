"""Registration, and the names that tensors get."""

import dataclasses
import json

import pytest
import torch
from torch import nn

import tevent
import tevent.pytorch
from tests.pytorch.models import mlp
from tests.runs import every_step
from tevent.core.collection import Collection
from tevent.exceptions import SMDebugRuntimeError, SMDebugTypeError


def names(hook, **query):
    return tevent.create_trial(hook.out_dir).tensor_names(**query)


def test_k_counts_through_containers_and_repeated_calls(hook):
    @dataclasses.dataclass
    class Result:
        state: dict
        nothing: None = None

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.relu = nn.LSTM(2, 2), nn.ReLU()

        def forward(self, x, *, scale, flag):
            output, (hidden, _) = self.lstm(x)
            return Result({"a": self.relu(output) * scale, "b": [self.relu(hidden), "text"]})

    net = Recurrent()
    hook.register_module(net)
    for _ in range(2):
        net(torch.ones(1, 2), scale=torch.ones(1), flag=True)
    assert names(hook, regex="put_") == [
        *("Recurrent_input_0", "Recurrent_input_1", "Recurrent_output_0", "Recurrent_output_1"),
        *("lstm_input_0", "lstm_output_0", "lstm_output_1", "lstm_output_2"),
        *("relu_input_0", "relu_input_1", "relu_output_0", "relu_output_1"),
    ]


def test_d21_two_roots_of_one_class_keep_apart(hook):
    first, second = (nn.Sequential(nn.Linear(1, width, bias=False)) for width in (2, 3))
    hook.register_module(first)
    hook.register_module(second)
    hook.begin_step()
    first(torch.ones(1)), second(torch.ones(1))
    trial = tevent.create_trial(hook.out_dir)
    assert {n: trial.tensor(n).shape(0)[0] for n in trial.tensor_names(regex="output|weight")} == {
        "Sequential_0.weight": 2,
        "Sequential_output_0": 2,
        "0_output_0": 2,
        "Sequential2_0.weight": 3,
        "Sequential2_output_0": 3,
        "Sequential2.0_output_0": 3,
    }


def test_d21_the_input_of_an_in_place_layer_is_taken_before_the_call(hook):
    net = nn.Sequential(nn.ReLU(inplace=True))
    hook.register_module(net)
    net(torch.tensor([2.0, -3.0]))
    trial = tevent.create_trial(hook.out_dir)
    assert trial.tensor("0_input_0").value(0).tolist() == [2, -3]
    assert trial.tensor("0_output_0").value(0).tolist() == [2, 0]


def test_d5_any_module_may_be_the_loss_and_bfloat16_works(out_dir):
    class Criterion(nn.Module):
        def forward(self, output):
            return output.sum().bfloat16()

    hook, net, criterion = every_step(out_dir, tevent.pytorch.Hook), mlp(), Criterion()
    hook.register_module(net)
    hook.register_loss(criterion)
    hook.register_loss(criterion)
    loss = criterion(net(torch.ones(3)))
    assert names(hook) == names(hook, collection="losses") == ["Criterion_output_0"]
    value = tevent.create_trial(out_dir).tensor("Criterion_output_0").value(0)
    assert (value.dtype.name, float(value)) == ("bfloat16", loss.item())


def test_a_functional_loss_and_one_inside_the_model_are_losses(out_dir):
    class Scored(nn.Module):
        def __init__(self):
            super().__init__()
            self.loss_fn = nn.L1Loss()

        def forward(self, x):
            return self.loss_fn(x, -x)

    hook, net = every_step(out_dir, tevent.pytorch.Hook), Scored()
    hook.register_module(net)
    loss = net(torch.ones(3))
    hook.record_tensor_value("nll_loss", loss)
    hook.record_tensor_value("total", loss)
    assert names(hook) == ["loss_fn_output_0", "nll_loss_output_0"]


def test_a_loss_alone_counts_no_steps_and_records_nothing(hook):
    loss = nn.MSELoss()
    hook.register_loss(loss)
    loss(torch.ones(1), torch.ones(1))
    assert (hook.step, names(hook)) == (-1, [])


def test_d14_d19_a_collection_may_select_modules_even_late(out_dir):
    hook, net = every_step(out_dir, tevent.pytorch.Hook, include_collections="own"), mlp()
    hook.add_collection(Collection("own"))
    hook.get_collection("own").add_module_tensors(net[1], inputs=True)
    hook.register_module(net)
    net(torch.ones(3))
    assert names(hook, collection="own") == names(hook) == ["1_input_0", "1_output_0"]
    hook.get_collection("own").include("^2_out")
    net(torch.ones(3))
    assert names(hook, step=1) == ["1_input_0", "1_output_0", "2_output_0"]
    assert tevent.pytorch.Collection is Collection


def test_d19_wrong_use_raises_the_real_error(hook, out_dir):
    net = mlp()
    hook.register_module(net)
    with pytest.raises(AssertionError, match="already registered"):
        hook.register_module(net)
    with pytest.raises(SMDebugTypeError, match="record_tensor_value"):
        hook.register_loss(nn.functional.mse_loss)
    with pytest.raises(RuntimeError, match="needs out_dir"):
        tevent.pytorch.Hook()
    hook.close()
    with pytest.raises(SMDebugRuntimeError, match="finished run"):
        tevent.pytorch.Hook(out_dir)


def test_get_hook(tmp_path, out_dir, monkeypatch):
    from tevent.pytorch.singleton_utils import del_hook, get_hook, set_hook

    config = tmp_path / "hook.json"
    assert get_hook(config, create_if_not_exists=True) is None
    with pytest.raises(FileNotFoundError):
        tevent.pytorch.Hook.create_from_json_file(config)
    config.write_text(json.dumps({"LocalPath": str(out_dir)}))
    assert get_hook(config) is None
    hook = get_hook(config, create_if_not_exists=True)
    assert type(hook) is tevent.pytorch.Hook and get_hook() is hook
    del_hook()
    assert get_hook() is None
    set_hook(hook)
    assert get_hook() is hook
    monkeypatch.setenv("USE_SMDEBUG", "False")
    assert get_hook() is None


@pytest.mark.slow
def test_a_script_written_for_smdebug_runs_unedited(run_python, out_dir):
    script = """
        import tevent.compat; tevent.compat.install()

        import sys, torch
        import smdebug.pytorch as smd
        from smdebug.pytorch.hook import Hook
        from smdebug.pytorch.collection import Collection, CollectionManager
        from smdebug.trials import create_trial

        net = torch.nn.Linear(2, 1)
        hook = Hook(sys.argv[1], save_config=smd.SaveConfig(save_steps=[1]), save_all=True)
        hook.register_hook(net)
        hook.set_mode(smd.modes.TRAIN)
        for _ in range(3):
            net(torch.ones(2))
        print(create_trial(sys.argv[1]).tensor("Linear_bias").steps(smd.modes.TRAIN))
    """
    assert run_python(script, out_dir).stdout == "[0, 1]\n"


def test_a_functional_loss_keeps_its_name_across_steps_that_are_not_due(out_dir):
    hook = tevent.pytorch.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=3))
    for _ in range(7):
        hook.begin_step()
        hook.record_tensor_value("nll_loss", torch.ones(()))
    assert names(hook) == ["nll_loss_output_0"]


def test_a_layer_that_is_wrapped_later_gives_up_its_name(hook):
    net = nn.Sequential(nn.Identity())
    hook.register_module(net)
    net(torch.ones(1))
    net[0] = nn.Sequential(net[0], nn.Threshold(5, 7))
    net(torch.ones(1))
    outputs = tevent.create_trial(hook.out_dir).events("^0.*output", steps=1).to_pylist()
    assert {row["name"]: row["max"] for row in outputs} == {
        "0.0_output_0": 1,
        "0.1_output_0": 7,
        "0_output_0": 7,
    }


def test_an_edit_after_registering_applies_to_the_first_input(out_dir):
    hook, net = every_step(out_dir, tevent.pytorch.Hook), mlp()
    hook.register_module(net)
    hook.get_collection("default").include("^Sequential_input")
    hook.include_collections.append("default")
    net(torch.ones(3))
    assert names(hook) == ["Sequential_input_0"]
