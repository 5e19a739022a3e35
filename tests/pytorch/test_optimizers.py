"""With a registered optimizer a step is one update, and gradients are those that it was given."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tevent
import tevent.pytorch
from tests.pytorch.models import mlp, same
from tests.runs import every_step
from tevent import modes
from tevent._session.clock import MOST_CALLS_IN_A_STEP
from tevent._session.rounds import MOST_UPDATES_IN_A_STEP
from tevent.exceptions import SMDebugTypeError, TeventWarning

WEIGHT, GRADIENT = "Sequential_0.weight", "gradient/Sequential_0.weight"


def watched(hook, kind=torch.optim.SGD, scaler=None, **options):
    net = mlp()
    optimizer = kind(net.parameters(), lr=0.1, **options)
    hook.register_module(net)
    hook.register_optimizer(optimizer, scaler)
    return net, optimizer


def update(net, optimizer):
    optimizer.zero_grad()
    net(torch.randn(5, 3)).square().mean().backward()
    optimizer.step()


def finished(hook):
    hook.close()
    return tevent.create_trial(hook.out_dir)


def series(trial, name):
    steps, values = trial.tensor(name).series()
    return dict(zip(steps.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulated_micro_batches_are_one_step_with_the_gradient_before_clipping(
    hook, set_to_none
):
    net, optimizer = watched(hook)
    expected = []
    for micro_batches in (4, 4, 2, 5):
        weight = net[0].weight.clone()
        for _ in range(micro_batches):
            output = net(torch.randn(3))
            output.backward()
        expected.append(
            {WEIGHT: weight, GRADIENT: net[0].weight.grad.clone(), "2_output_0": output}
        )
        nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
        optimizer.step()
        optimizer.zero_grad(set_to_none)
        hook.save_scalar("micro_batches", micro_batches)
    trial = finished(hook)
    assert series(trial, "scalar/micro_batches") == {0: 4, 1: 4, 2: 2, 3: 5}
    assert trial.events(regex="^2_output")["name"].to_pylist() == ["2_output_0"] * 15
    for step, tensors in enumerate(expected):
        for name, tensor in tensors.items():
            assert same(trial.tensor(name).value(step), tensor), (name, step)


def test_superseded_gradients_take_no_space_once_the_rhythm_is_known(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections="gradients")
    net = nn.Linear(50_000, 1, bias=False)
    optimizer = torch.optim.SGD(net.parameters())
    hook.register_module(net)
    hook.register_optimizer(optimizer)
    for _ in range(6):
        for _ in range(4):
            net(torch.randn(50_000)).backward()
        optimizer.step()
    net(torch.randn(50_000)).backward()  # and the job ends before its next update
    trial = finished(hook)
    assert same(trial.tensor("gradient/Linear_weight").value(6), net.weight.grad)
    stored = sum(file.stat().st_size for file in (out_dir / "tensors").iterdir())
    assert stored // 200_000 == 4 + 5 + 1


@pytest.mark.slow
@pytest.mark.parametrize("unscales", [True, False], ids=["unscale_", "step only"])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "plain"])
def test_a_scaler_changes_no_gradient_and_a_skipped_step_is_a_step(tmp_path, seed, unscales, fused):
    def train(name, scaler):
        torch.manual_seed(seed)
        included = ["weights", "gradients", "updates", "activation_gradients", "optimizer_state"]
        hook = every_step(tmp_path / name, tevent.pytorch.Hook, include_collections=included)
        net, optimizer = watched(hook, torch.optim.Adam, scaler, fused=fused)
        for step in range(4):
            optimizer.zero_grad()
            for _ in range(2):
                loss = net(torch.randn(5, 3)).square().mean()
                scaler.scale(loss * (1e38 if step in (0, 2) else 1)).backward()
            if step in (0, 2) and not scaler.is_enabled():
                optimizer.zero_grad()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return finished(hook)

    scaled = train("scaled", torch.amp.GradScaler("cpu", 65536))
    with pytest.warns(TeventWarning, match="an optimizer with state"):
        plain = train("plain", torch.amp.GradScaler("cpu", enabled=False))
    assert series(scaled, "scalar/loss_scale") == {0: 65536, 1: 32768, 2: 32768, 3: 16384}
    assert series(scaled, "scalar/step_skipped") == {0: 1, 1: 0, 2: 1, 3: 0}
    assert series(plain, "scalar/step_skipped") == dict.fromkeys(range(4), 0)
    assert not torch.from_numpy(scaled.tensor(GRADIENT).value(2)).isfinite().any()
    assert not scaled.tensor(f"update/{WEIGHT}").value(2).any()
    for name in (WEIGHT, GRADIENT, f"update/{WEIGHT}", "activation_gradient/1_output_0"):
        for step in (1, 3):
            assert scaled.tensor(name).value(step).any()
            assert (scaled.tensor(name).value(step) == plain.tensor(name).value(step)).all(), name


def test_float16_autocast_with_an_odd_scale_gives_what_unscale_does(hook):
    scaler = torch.amp.GradScaler("cpu", 1000.0)
    net, optimizer = watched(hook, scaler=scaler)
    with torch.autocast("cpu", torch.float16):
        output = net(torch.randn(5, 3))
    scaler.scale(output.float().mean()).backward()
    scaler.unscale_(optimizer)
    trial = finished(hook)
    assert same(trial.tensor(GRADIENT).value(0), net[0].weight.grad)
    assert trial.tensor("2_output_0").value(0).dtype == "float16"
    assert trial.tensor(WEIGHT).value(0).dtype == "float32"


def test_sparse_gradients_are_unscaled_too(hook):
    net, scaler = nn.Embedding(4, 2, sparse=True), torch.amp.GradScaler("cpu")
    hook.register_module(net)
    hook.register_optimizer(torch.optim.SparseAdam(net.parameters()), scaler)
    scaler.scale(net(torch.tensor([1, 1, 3])).sum()).backward()
    gradient = finished(hook).tensor("gradient/Embedding_weight").value(0)
    assert gradient[:, 0].tolist() == [0, 2, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("scalers", [0, 1, 2])
@pytest.mark.parametrize("critic_updates", [1, 3])
def test_a_gan_iteration_is_one_step_and_keeps_the_discriminators_own_gradient(
    hook, scalers, critic_updates
):
    generator, critic = nn.Sequential(nn.Linear(2, 3)), mlp()
    optimizers = [torch.optim.Adam(net.parameters()) for net in (generator, critic)]
    first = torch.amp.GradScaler("cpu", 8.0, enabled=scalers > 0)
    second = torch.amp.GradScaler("cpu", 256.0) if scalers == 2 else first
    hook.register_module(generator)
    hook.register_module(critic)
    hook.register_optimizer(optimizers[0], first if scalers else None)
    hook.register_optimizer(optimizers[1], second if scalers else None)

    def descend(net, loss, optimizer, scaler):
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return net[0].weight.grad.clone()

    expected = []
    for _ in range(3):
        fake = generator(torch.randn(2))
        own = [
            descend(critic, critic(fake.detach()) - critic(torch.randn(3)), optimizers[1], second)
            for _ in range(critic_updates)
        ]
        expected.append((descend(generator, -critic(fake), optimizers[0], first), own[0]))
    trial = finished(hook)
    assert trial.steps() == trial.tensor("scalar/learning_rate2").steps() == [0, 1, 2]
    for step, (of_generator, of_critic) in enumerate(expected):
        assert same(trial.tensor(GRADIENT).value(step), of_generator)
        assert same(trial.tensor("gradient/Sequential2_0.weight").value(step), of_critic)


def test_a_step_counts_as_skipped_if_any_of_its_optimizers_was(hook):
    scaler = torch.amp.GradScaler("cpu")
    models = [watched(hook, scaler=scaler) for _ in range(2)]
    for (net, optimizer), factor in zip(models, (torch.inf, 1), strict=True):
        scaler.scale(net(torch.ones(3)) * factor).backward()
        scaler.step(optimizer)
    assert series(finished(hook), "scalar/step_skipped") == {0: 1}


def test_each_evaluation_call_is_a_step_of_its_own(hook):
    net, optimizer = watched(hook)
    for _ in range(2):
        hook.set_mode(modes.TRAIN)
        update(net, optimizer)
        for mode in (modes.EVAL, modes.EVAL, modes.PREDICT):
            hook.set_mode(mode)
            with torch.no_grad():
                net(torch.ones(3))
    trial = finished(hook)
    assert [trial.mode(step).name for step in trial.steps()] == [
        *("TRAIN", "EVAL", "EVAL", "PREDICT")
    ] * 2
    assert trial.tensor(GRADIENT).steps() == trial.tensor("scalar/learning_rate").steps() == [0, 4]


def test_a_closure_that_runs_many_times_is_one_step(hook):
    net, optimizer = watched(hook, torch.optim.LBFGS, max_iter=4)
    inputs, expected = torch.randn(8, 3), []

    def closure():
        optimizer.zero_grad()
        (loss := (net(inputs) - 5).square().mean()).backward()
        return loss

    for _ in range(2):
        weight = net[0].weight.clone()
        optimizer.step(closure)
        expected.append((weight, net[0].weight.grad.clone()))
    trial = finished(hook)
    assert trial.steps() == [0, 1] and trial.events(regex="^2_output").num_rows > 2
    for step, (weight, gradient) in enumerate(expected):
        assert same(trial.tensor(WEIGHT).value(step), weight)
        assert same(trial.tensor(GRADIENT).value(step), gradient)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_learning_rates_are_those_of_the_update_and_kept_at_every_step(out_dir, scheduler_first):
    hook, net = tevent.pytorch.Hook(out_dir), mlp()
    groups = [
        {"params": net[0].parameters()},
        {"params": net[2].parameters(), "lr": torch.tensor(4.0)},
    ]
    optimizer = torch.optim.Adam(groups, 1.0)
    hook.register_module(net)
    if not scheduler_first:
        hook.register_optimizer(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    hook.register_optimizer(optimizer)
    for _ in range(3):
        update(net, optimizer)
        scheduler.step()
    trial = finished(hook)
    assert trial.events().num_rows == 6
    assert series(trial, "scalar/learning_rate") == {0: 1, 1: 0.5, 2: 0.25}
    assert series(trial, "scalar/learning_rate.1") == {0: 4, 1: 2, 2: 1}


def test_an_optimizer_that_calls_its_parents_step_makes_one_whole_update(out_dir):
    class Halving(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data /= 2

    torch.optim.SGD(mlp().parameters())  # so that the parent's step runs hooks too
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections="updates")
    net, optimizer = watched(hook, Halving)
    for _ in range(2):
        before = net[0].weight.clone()
        update(net, optimizer)
    trial = finished(hook)
    assert trial.events(regex="learning_rate")["step"].to_pylist() == [0, 1]
    assert same(trial.tensor(f"update/{WEIGHT}").value(1), net[0].weight - before)


@pytest.mark.slow
def test_a_new_optimizer_for_some_of_the_parameters_takes_over(hook):
    net, optimizer = watched(hook)
    update(net, optimizer)
    hook.register_optimizer(successor := torch.optim.Adam(net[2].parameters(), 0.5))
    for _ in range(2):
        update(net, successor)
    assert series(finished(hook), "scalar/learning_rate") == {0: 0.1, 1: 0.5, 2: 0.5}
    assert not optimizer._optimizer_step_pre_hooks


def test_optimizers_may_overlap_and_one_may_join_later(hook):
    net = mlp()
    first, both = (torch.optim.SGD(part.parameters()) for part in (net[0], net))
    hook.register_module(net)
    for optimizer in (first, both):
        hook.register_optimizer(optimizer)
    for _ in range(2):
        update(net, first), update(net, both)
    late, late_optimizer = watched(hook)
    update(net, first), update(net, both), update(late, late_optimizer)
    trial = finished(hook)
    rates = {name: trial.tensor(name).steps() for name in trial.tensor_names(regex="learning_rate")}
    assert list(rates.values()) == [[0, 1, 2], [0, 1, 2], [2]]


def test_an_optimizer_registered_between_iterations_starts_with_a_new_step(hook):
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    hook.register_module(net)
    update(net, optimizer)
    hook.register_optimizer(optimizer)
    update(net, optimizer)
    assert series(finished(hook), "scalar/learning_rate") == {1: 0.5}


@pytest.mark.parametrize("idle", ["unregistered", "uncalled", "frozen", "same model"])
def test_no_step_waits_for_an_idle_optimizer(hook, idle):
    net, other = mlp(), mlp()
    optimizer = torch.optim.SGD(net[2].parameters(), lr=0.1)
    hook.register_module(net)
    if idle == "uncalled":
        hook.register_module(other)
    net[0].requires_grad_(idle != "frozen")
    hook.register_optimizer(optimizer)
    spare = other if idle in ("unregistered", "uncalled") else net[0]
    hook.register_optimizer(torch.optim.Adam(spare.parameters()))
    for _ in range(4):
        update(net, optimizer)
    assert hook.train_step == 3
    assert finished(hook).steps() == [0, 1, 2, 3]


def test_steps_do_not_wait_for_good_for_a_generator_that_is_never_updated(hook):
    (generator, _unused), (critic, optimizer) = watched(hook), watched(hook)
    with pytest.warns(TeventWarning, match=r"waited for one by optimizer 1 \(SGD\)"):
        for _ in range(MOST_UPDATES_IN_A_STEP + 3):
            generator(torch.ones(3))
            update(critic, optimizer)
    assert (hook.step, hook.train_step) == (3, MOST_UPDATES_IN_A_STEP + 2)


def test_an_optimizer_that_replaces_the_registered_one_without_a_word_takes_over(hook):
    net, optimizer = watched(hook)
    update(net, optimizer)
    optimizer = torch.optim.Adam(net.parameters(), 0.5)
    for _ in range(2):
        update(net, optimizer)
    assert series(finished(hook), "scalar/learning_rate") == {0: 0.1, 1: 0.5, 2: 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("calls", [5, MOST_CALLS_IN_A_STEP])
def test_a_step_that_no_update_ends_is_reported(out_dir, calls):
    hook = tevent.pytorch.Hook(out_dir)
    net, optimizer = watched(hook)
    update(net, optimizer)
    with pytest.warns(TeventWarning, match=f"step 1 holds {calls} calls of a model") as warned:
        for _ in range(calls):
            net(torch.ones(3))
        assert len(warned) == (calls == MOST_CALLS_IN_A_STEP)
        hook.close()
    assert len(warned) == 1


def test_one_ordinary_call_does_not_hide_that_later_ones_are_missed(hook):
    net, optimizer = watched(hook)
    update(net, optimizer)
    with pytest.warns(TeventWarning, match="came without a call"):
        update(net.forward, optimizer)
    update(net.forward, optimizer)
    assert finished(hook).tensor("2_output_0").steps() == [0, 2]


def test_weights_that_were_swapped_in_for_a_validation_are_not_the_steps(hook):
    hook.set_mode(modes.TRAIN)
    net, optimizer = watched(hook)
    update(net, optimizer)
    trained = copy.deepcopy(net.state_dict())
    net.load_state_dict(mlp().state_dict())
    with torch.no_grad():
        net.eval()(torch.ones(3))
    net.train().load_state_dict(trained)
    update(net, optimizer)
    assert same(finished(hook).tensor(WEIGHT).value(1), trained["0.weight"])


def test_a_functional_call_does_not_hide_the_models_own_parameters(hook):
    net, _ = watched(hook)
    adapted = {name: parameter * 2 for name, parameter in net.named_parameters()}
    torch.func.functional_call(net, adapted, torch.ones(3)).backward()
    trial = finished(hook)
    assert same(trial.tensor(WEIGHT).value(0), net[0].weight)
    assert same(trial.tensor(GRADIENT).value(0), net[0].weight.grad)


def test_a_second_model_does_not_restart_the_first_ones_count(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections="activation_gradients")
    (encoder, _), (decoder, _) = watched(hook), watched(hook)
    encoder.forward = lambda x: checkpoint(encoder[1], encoder[0](x), use_reentrant=True)
    decoder(encoder(torch.ones(3))[:3]).backward()
    assert finished(hook).has_tensor("activation_gradient/1_output_0")


def test_parameters_lose_their_hooks_between_distant_due_steps(out_dir):
    schedule = tevent.SaveConfig(save_interval=8)
    hook = tevent.pytorch.Hook(out_dir, save_config=schedule, include_collections="gradients")
    net, optimizer = watched(hook)
    for _ in range(8):
        update(net, optimizer)
    assert sum(len(p._post_accumulate_grad_hooks) for p in net.parameters()) == 2
    update(net, optimizer)
    trial = finished(hook)
    for name, parameter in net.named_parameters():
        assert same(trial.tensor(f"gradient/Sequential_{name}").value(8), parameter.grad)


def test_a_parameter_that_is_frozen_after_its_backward_pass_has_its_update(out_dir):
    hook = every_step(out_dir, tevent.pytorch.Hook, include_collections="updates")
    net, optimizer = watched(hook)
    before = net[0].weight.clone()
    net(torch.ones(3)).backward()
    net.requires_grad_(False)
    optimizer.step()
    assert same(finished(hook).tensor(f"update/{WEIGHT}").value(0), net[0].weight - before)


@pytest.mark.slow
def test_a_closed_hook_keeps_no_parameter_alive(hook):
    net, optimizer = watched(hook)
    update(net, optimizer)
    hook.remove()
    weight = weakref.ref(net[0].weight)
    del net, optimizer
    gc.collect()
    assert weight() is None


def test_explicit_steps_win_over_updates(hook):
    net, optimizer = watched(hook)
    for _ in range(2):
        hook.begin_step()
        update(net, optimizer)
        update(net, optimizer)
    trial = finished(hook)
    assert trial.steps() == [0, 1]
    assert same(trial.tensor(GRADIENT).value(1), net[0].weight.grad)


def test_a_watched_scaler_and_optimizer_can_be_copied_and_are_left_as_they_were(hook):
    scaler = torch.amp.GradScaler("cpu")
    attributes = set(vars(scaler))
    net, optimizer = watched(hook, scaler=scaler)
    pickled = pickle.dumps((net, optimizer, scaler))
    assert b"tevent" not in pickled
    for twin, twins_optimizer, twins_scaler in (
        pickle.loads(pickled),
        copy.deepcopy((net, optimizer, scaler)),
    ):
        assert not twin._forward_pre_hooks_with_kwargs  # a later hook could get such a number
        twins_scaler.scale(twin(torch.ones(3))).backward()
        twins_scaler.step(twins_optimizer)
        assert not torch.equal(twin[2].bias, net[2].bias)
    assert hook.step == -1
    hook.close()
    assert set(vars(scaler)) == attributes
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


def test_learning_rates_do_not_hide_a_schedule_that_never_came_due(hook):
    hook.save_config = tevent.SaveConfig(start_step=100)
    update(*watched(hook))
    with pytest.warns(TeventWarning, match="up to step 0, none of the collections"):
        hook.close()


def test_wrong_arguments_are_named(hook):
    net = mlp()
    with pytest.raises(SMDebugTypeError, match="expected a torch.optim.Optimizer, not Sequential"):
        hook.register_optimizer(net)
    with pytest.raises(SMDebugTypeError, match="GradScaler or None, not 65536"):
        hook.register_optimizer(torch.optim.SGD(net.parameters()), 65536)
