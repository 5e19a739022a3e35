"""One line gives the record of the careful calls, and a budget only leaves rows out of it."""

import copy
import inspect
import pickle
import types

import pytest
import torch
from torch import nn
from torch.cuda import make_graphed_callables
from torch.nn import functional as F
from torch.optim.optimizer import _global_optimizer_pre_hooks

import tevent
from tests.watch.loops import (
    LOOPS,
    SPARSE,
    STEPS,
    FocalLoss,
    Net,
    batch,
    by_hand,
    loss_in_a_dict,
    loss_module,
    ragged_epochs,
    rows,
    run,
    sgd,
    states,
    train,
)
from tevent._session.budget import FULL_STEPS, Budget
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("long_strides")]


def steps_of(out_dir, name):
    return [row[0] for row in rows(out_dir) if row[4] == name]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_record_is_that_of_the_careful_calls(loop, tmp_path):
    bare = run(loop, "bare")
    run(loop, "careful", tmp_path / "careful")
    assert run(loop, "watch", tmp_path / "full", budget=None) == bare
    assert run(loop, "watch", tmp_path / "thin", budget=SPARSE) == bare
    careful, full, thin = (rows(tmp_path / name) for name in ("careful", "full", "thin"))

    # Only a model's own inputs are taken, whose layer is "" or the label of a second model.
    wanted = [row for row in careful if row[5] != "input" or row[6] in ("", "Net2")]
    # `watch` adds a digest to those, and what a loss was given. test_states.py has both.
    plain = [(*row[:9], None, row[10]) if row[5] == "input" else row for row in full]
    given = [row for row in plain if row[5:7] == ("input", None)]
    assert sorted(plain, key=str) == sorted(wanted + given, key=str)
    always = [row for row in full if row[5] in ("loss", "scalar") or row[2] < FULL_STEPS]
    assert set(always) <= set(thin) <= set(full)
    assert len(thin) < len(full) * 0.8


@pytest.mark.parametrize("loop", [loss_module, by_hand, loss_in_a_dict, ragged_epochs])
def test_most_thinned_steps_of_a_simple_loop_go_past_the_listeners(out_dir, monkeypatch, loop):
    heard, hear = [], Budget.between_steps
    monkeypatch.setattr(Budget, "between_steps", lambda self: heard.append(hear(self)))
    run(loop, "watch", out_dir, budget=SPARSE)
    assert len({row[0] for row in rows(out_dir)}) - len(heard) >= 15


def test_the_strides_say_which_steps_have_rows(out_dir):
    run(loss_module, "watch", out_dir, budget=SPARSE)
    for kind, name in ("output", "fc1_output_0"), ("gradient", "gradient/Net_gain"):
        strides, found = states(out_dir, f"stride/{kind}"), rows(out_dir)
        steps = {row[0]: row[2] for row in found if row[1] == "TRAIN"}
        due = [s for s, n in steps.items() if n % strides[max(k for k in strides if k <= s)] == 0]
        assert due == [row[0] for row in found if row[4] == name and row[1] == "TRAIN"]
        assert FULL_STEPS <= len(due) < STEPS


def one_step(model, optimizer, scale=1.0):
    x, y = batch()
    optimizer.zero_grad()
    (F.cross_entropy(model(x * scale), y)).backward()
    optimizer.step()


def test_a_nan_at_a_thinned_step_gets_what_is_left_of_it_and_the_next_steps(out_dir):
    model = Net()
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE):
        for step in range(40):
            if step == 21:
                norm = model.fc1.weight.norm().item()
            one_step(model, optimizer, float("nan") if step == 21 else 1)
    trial = tevent.create_trial(out_dir)
    assert trial.tensor("Net_fc1.weight").reduction_value(21, "l2") == pytest.approx(norm)
    assert steps_of(out_dir, "gradient/Net_gain")[-9:] == list(range(21, 30))
    assert steps_of(out_dir, "update/Net_gain")[-9:] == list(range(21, 30))
    assert [s for s in steps_of(out_dir, "fc1_output_0") if s >= 21] == list(range(22, 30))
    assert states(out_dir, "stride/parameter")[21] == states(out_dir, "stride/output")[22] == 1


def test_a_jump_in_the_loss_gets_a_stretch_of_full_steps(out_dir):
    model = nn.Linear(4, 1)
    with tevent.watch(model, out_dir=out_dir, budget=SPARSE):
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        for step in range(60):
            F.mse_loss(
                model(torch.ones(4)), torch.full([1], 50.0 if step == 30 else 5.0)
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert steps_of(out_dir, "Linear_output_0") == [*range(8), *range(31, 39)]


def test_frozen_parameters_are_seldom_recorded_and_states_say_which(out_dir):
    model = Net()
    model.fc1.requires_grad_(False), model.norm.eval()
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE):
        for step in range(6):
            model.fc1.requires_grad_(step >= 4)
            one_step(model, optimizer)
    assert steps_of(out_dir, "Net_fc1.weight") == [0, 4, 5]
    assert states(out_dir, "trainable/Net_fc1.weight") == {0: 0, 4: 1}
    assert (states(out_dir, "training/norm"), states(out_dir, "training/drop")) == ({0: 0}, {0: 1})


def test_a_schedule_of_the_scripts_own_is_not_thinned(out_dir):
    model, schedule = Net(), tevent.SaveConfig(save_steps=[21, 33], save_interval=1000)
    asked = tevent.Collection("mine", ["fc2_input"], save_config=schedule)
    with tevent.watch(model, out_dir=out_dir, budget=SPARSE, include_collections=[asked]):
        train(model, sgd(model), lambda x, y: F.cross_entropy(model(x), y), validates=False)
    assert steps_of(out_dir, "fc2_input_0") == [0, 21, 33]


def test_a_scripts_own_hooks_keep_their_places(out_dir):
    model = Net()
    model.fc2.register_forward_hook(lambda _, __, output: output * 0 + 1)
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE):
        model.fc2.register_forward_hook(lambda _, __, output: output * 2)
        for _ in range(20):
            one_step(model, optimizer)
        assert len(model.fc2._forward_hooks) == 2
        with torch.no_grad():
            assert (model.eval()(batch()[0]) == 2 * model.gain).all()
    means = [row[7] for row in rows(out_dir) if row[4] == "fc2_output_0"]
    assert means == [1] * len(means) and steps_of(out_dir, "fc2_output_0")[-1] == 20


def installed(model):
    hooks = [(*m._forward_hooks, *m._forward_pre_hooks_with_kwargs) for m in model.modules()]
    return (
        hooks,
        [list(p._post_accumulate_grad_hooks or ()) for p in model.parameters()],
        [vars(m._forward_hooks).copy() for m in model.modules()],
        (F.mse_loss.__code__, F.mse_loss.__defaults__, dict(vars(F.mse_loss))),
        ("_compiled_call_impl" in vars(model), "__call__" in vars(FocalLoss)),
        (torch.autograd._engine_run_backward),
        list(_global_optimizer_pre_hooks),
    )


@pytest.mark.parametrize("steps", [1, 20])
def test_all_that_was_installed_is_gone_after_closing(out_dir, steps):
    before = installed(model := Net())
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir, budget=SPARSE):
        for _ in range(steps):
            one_step(model, optimizer)
        assert installed(model) != before
        assert b"tevent" not in pickle.dumps(model)
        assert installed(copy.deepcopy(model))[0] == before[0]
    assert installed(model) == before


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion = nn.MSELoss()

    def forward(self, x, y):
        return F.cross_entropy(x, y, label_smoothing=0.1) + self.criterion(x, x * 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_code_can_still_script_trace_and_export_losses(out_dir):
    x, y = batch()
    expected, signature = Scored()(x, y), inspect.signature(F.cross_entropy)
    with tevent.watch(model := Net(), out_dir=out_dir):
        one_step(model, sgd(model))
        assert inspect.signature(F.cross_entropy) == signature
        assert pickle.loads(pickle.dumps(F.cross_entropy)) is F.cross_entropy
        for converted in (
            torch.jit.script(Scored()),
            torch.jit.trace(Scored(), (x, y)),
            torch.fx.symbolic_trace(Scored()),
            torch.export.export(Scored(), (x, y)).module(),
        ):
            assert converted(x, y) == expected
        with torch.device("cpu"):  # a mode, under which each function calls itself
            one_step(model, sgd(model))
    losses = [row[4] for row in rows(out_dir) if (row[1], row[5]) == ("TRAIN", "loss")]
    assert losses == ["cross_entropy_loss_output_0"] * 2


def test_the_losses_of_a_model_that_is_not_watched_are_left_out(out_dir):
    model, other = Net(), Net()
    with tevent.watch(model, optimizer := sgd(model), out_dir=out_dir):
        one_step(model, optimizer)
        criterion = nn.CrossEntropyLoss()
        for _ in range(3):
            one_step(other, sgd(other))
            with torch.no_grad():
                criterion(other(batch()[0]), batch()[1])
    assert [row[:2] for row in rows(out_dir) if row[5] == "loss"] == [(0, "TRAIN")]


def test_a_loss_that_the_script_registers_too_is_recorded_once(out_dir):
    model, criterion = Net(), nn.CrossEntropyLoss()
    with tevent.watch(model, out_dir=out_dir, budget=SPARSE) as hook:
        hook.register_loss(criterion)
        train(model, sgd(model), lambda x, y: criterion(model(x), y), validates=False)
    losses = [(row[0], row[4]) for row in rows(out_dir) if row[5] == "loss"]
    assert losses == [(step, "CrossEntropyLoss_output_0") for step in range(STEPS)]


def test_it_says_once_that_a_loss_by_hand_is_not_seen_in_validation(out_dir):
    model = Net()
    with pytest.warns(TeventWarning, match="record_tensor_value") as caught:  # noqa: SIM117
        with tevent.watch(model, out_dir=out_dir):
            train(model, sgd(model), lambda x, y: model(x).square().mean())
    assert len(caught) == 1


@pytest.mark.parametrize("budget", [None, SPARSE])
def test_a_fused_transformer_layer_stays_fused_in_validation(out_dir, budget):
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))
    x, optimizer = torch.randn(4, 9, 16), torch.optim.SGD(model.parameters(), lr=0)
    with torch.no_grad():
        expected = model.eval()(x)
    with pytest.warns(TeventWarning, match="include_regex"):  # noqa: SIM117
        with tevent.watch(model, out_dir=out_dir, budget=budget):
            for _ in range(2):
                F.mse_loss(model.train()(x), x).backward()
                optimizer.step()
                with torch.no_grad():
                    assert torch.equal(model.eval()(x), expected)
    assert steps_of(out_dir, "0.linear1_output_0") == [0, 2]


def test_updates_by_hand_count_as_steps(out_dir):
    model = Net()
    with tevent.watch(model, out_dir=out_dir, budget=SPARSE) as hook:
        for _ in range(20):
            F.cross_entropy(model(batch()[0]), batch()[1]).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.01 * parameter.grad
            model.zero_grad()
        assert (hook.step, hook.train_step) == (19, 19)
    assert steps_of(out_dir, "cross_entropy_loss_output_0") == list(range(20))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (lambda: [Net], SMDebugTypeError, "not the class Net"),
        (lambda: [nn.MSELoss()], SMDebugTypeError, "finds the loss"),
        (lambda: [Net(), object()], SMDebugTypeError, "Optimizer"),
        (lambda: [Net(), sgd(Net())], SMDebugValueError, "trains no parameter"),
    ],
)
def test_what_cannot_be_watched_is_refused_before_a_run_exists(out_dir, arguments, error, cause):
    with pytest.raises(error, match=cause):
        tevent.watch(*arguments(), out_dir=out_dir)
    assert not out_dir.exists()


def test_graphing_that_was_imported_by_name_finds_no_hooks(out_dir):
    class Reached(Exception):
        pass

    class Model(Net):
        def buffers(self):  # it asks for them right after its check for hooks
            raise Reached

    model, code = Model(), make_graphed_callables.__code__
    with tevent.watch(model, out_dir=out_dir):
        F.cross_entropy(model(batch()[0]), batch()[1]).backward()
        with pytest.raises(Reached):
            make_graphed_callables(model, (batch()[0],))
        assert model._forward_hooks
    assert make_graphed_callables.__code__ is code


def test_a_tensor_that_the_launcher_refuses_is_offered_once(out_dir):
    offers, model = [], nn.Identity()
    launcher = types.SimpleNamespace(record=lambda request, _: offers.append(request.name))
    with tevent.watch(model, out_dir=out_dir, budget=None) as hook:
        model(torch.ones(2))
        hook.session.sink.scheduler = types.SimpleNamespace(launcher=launcher)
        hook.record_tensor_value("negated", torch._neg_view(torch.ones(2)))  # it cannot be lent
        hook.session.sink.scheduler = None
    assert offers == ["negated_output_0"]
    assert steps_of(out_dir, "negated_output_0") == [0]
