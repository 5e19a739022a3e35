"""first_nonfinite on real training runs."""

import math

import pytest
import torch

import tevent
from tests.analysis.training import Job, in_middle, with_gradient
from tevent.analysis import first_nonfinite
from tevent.analysis._captures import Capture
from tevent.analysis._nonfinite import examine
from tevent.rules._run_check import explain

pytestmark = pytest.mark.slow

COLUMN = torch.arange(8) == 3
NAN_IN_MIDDLE = in_middle(lambda x: x.masked_fill(COLUMN, math.nan))


def place(found):
    return found.step, found.name, found.origin


def test_a_healthy_run_has_none(out_dir):
    assert first_nonfinite(Job(out_dir).train()) is None


def test_a_layer_is_named_with_its_inputs_and_its_growth(out_dir):
    def grow(job):
        job.model.middle.function = lambda x: x + torch.tensor(1e6) ** job.step * COLUMN
        job.model.after.function = torch.tanh

    found = first_nonfinite(Job(out_dir).train({None: grow}, steps=9))
    assert place(found) == (7, "middle_output_0", "forward")
    assert (found.worker, found.module, found.inputs_finite) == ("worker_0", "middle", True)
    assert [step for step, _ in found.history] == list(range(7))
    assert [size for _, size in found.history[2:]] == pytest.approx([1e12, 1e18, 1e24, 1e30, 1e36])
    assert "grew from" in str(found)
    assert found.nan_count + found.posinf_count == 48


def test_a_nan_in_the_batch_is_laid_to_the_data(out_dir):
    found = first_nonfinite(Job(out_dir).train({4: lambda job: job.inputs[2].fill_(math.nan)}))
    assert place(found) == (4, "Net_input_0", "data")
    assert (found.inputs_finite, found.nan_count) == (False, 4)


def test_code_between_modules_is_not_taken_for_data(out_dir):
    found = first_nonfinite(
        Job(out_dir).train({4: lambda j: setattr(j.model, "between", torch.log)})
    )
    assert place(found) == (4, "block_input_0", "unknown")
    assert "after after_output_0" in str(found)


def test_the_input_of_an_inner_block_is_not_taken_for_data(out_dir):
    found = first_nonfinite(Job(out_dir, include_regex="^block").train({4: NAN_IN_MIDDLE}))
    assert place(found) == (4, "block_input_0", "unknown")


@pytest.mark.parametrize("call", [0, 1])
def test_a_nested_module_is_blamed_for_its_own_code_at_the_right_call(out_dir, call):
    def plant(job):
        factors = iter([math.nan, 1] if call == 0 else [1, math.nan])
        job.model.block.own_code = lambda x: x * next(factors)

    found = first_nonfinite(Job(out_dir).train({3: plant}))
    assert place(found) == (3, f"block_output_{call}", "forward")
    assert (found.module, found.inputs_finite) == ("block", True)


def test_a_nan_born_in_the_backward_pass(out_dir):
    found = first_nonfinite(Job(out_dir).train({5: in_middle(lambda x: (x * 0).sqrt())}))
    assert (found.step, found.kind, found.origin) == (5, "gradient", "backward")
    assert (found.module, found.inputs_finite) == ("fc1", True)


def test_gradients_of_activations_narrow_it_to_the_layer(out_dir):
    job = Job(out_dir, save_all=True, include_collections="activation_gradients")
    found = first_nonfinite(job.train({5: in_middle(lambda x: (x * 0).sqrt())}))
    assert place(found) == (5, "activation_gradient/fc1_output_0", "backward")
    assert "The gradient computed before it, activation_gradient/" in str(found)


def test_an_update_shows_the_optimizers_fault_within_its_step(out_dir):
    job = Job(out_dir, include_collections=["gradients", "updates"])
    job.hook.register_optimizer(job.optimizer)
    found = first_nonfinite(
        job.train({5: lambda _: job.optimizer.param_groups[0].update(lr=3e38, weight_decay=1e9)})
    )
    assert (found.step, found.kind, found.origin) == (5, "update", "optimizer")


def test_a_nan_born_in_the_optimizer(out_dir):
    def plant(job):
        job.after_update = lambda: job.model.block.fc.weight.data[0].fill_(math.nan)

    found = first_nonfinite(Job(out_dir).train({5: plant}))
    assert place(found) == (6, "Net_block.fc.weight", "optimizer")
    assert found.module == "block.fc"


def test_a_sparse_schedule_says_what_it_could_not_see(out_dir):
    trial = Job(out_dir, interval=3).train({4: NAN_IN_MIDDLE})
    assert place(first_nonfinite(trial)) == (4, "CrossEntropyLoss_output_0", "unknown")
    found = first_nonfinite(trial, ignore="Loss")
    assert (found.step, found.kind, found.origin) == (6, "parameter", "unknown")
    assert "last recorded at step 3" in str(found)


def test_a_loss_alone_says_what_to_record(out_dir):
    found = first_nonfinite(Job(out_dir, include_collections="losses").train({4: NAN_IN_MIDDLE}))
    assert place(found) == (4, "CrossEntropyLoss_output_0", "unknown")
    assert found.inputs_finite is None
    assert "save_all=True" in str(found)


def masked_softmax(when):
    def plant(job):
        mask = COLUMN & when(job.step)
        job.model.middle.function = lambda x: x.masked_fill(mask, -math.inf)
        job.model.after.function = lambda x: x.softmax(1)

    return plant


MASKS = {"always": lambda step: True, "some batches": lambda step: step in (2, 5)}


@pytest.mark.parametrize("when", MASKS.values(), ids=MASKS)
def test_masked_logits_are_not_blamed(out_dir, when):
    found = examine(Job(out_dir).train({None: masked_softmax(when)}))
    assert (found.first, found.masks) == (None, ("after_input_0", "middle_output_0"))


@pytest.mark.parametrize(("when", "step"), [("always", 0), ("always", 5), ("some batches", 5)])
def test_a_mask_does_not_take_the_blame_for_a_later_layer(out_dir, when, step):
    def plant(job):
        job.model.block.own_code = lambda x: x * math.nan

    found = first_nonfinite(Job(out_dir).train({None: masked_softmax(MASKS[when]), step: plant}))
    assert place(found) == (step, "block_output_0", "forward")


def test_a_row_that_is_masked_throughout_blames_the_softmax_and_names_the_mask(out_dir):
    everything = in_middle(lambda x: x.masked_fill(torch.arange(6)[:, None] == 1, -math.inf))
    found = first_nonfinite(
        Job(out_dir).train({None: masked_softmax(lambda _: True), 4: everything})
    )
    assert place(found) == (4, "after_output_0", "forward")
    assert "the mask in after_input_0" in str(found)


LOG_OF_ZERO = in_middle(lambda x: (x.abs() * ~COLUMN).log())


@pytest.mark.parametrize("step", [0, 4])
def test_a_log_of_zero_is_blamed(out_dir, step):
    found = first_nonfinite(Job(out_dir).train({step: LOG_OF_ZERO}))
    assert place(found) == (step, "middle_output_0", "forward")
    assert found.neginf_count == 6


@pytest.mark.parametrize("saved", [{"save_all": True}, {"include_regex": "_output|^Net_"}])
def test_a_log_of_zero_that_harms_only_the_backward_pass_is_blamed(out_dir, saved):
    hidden = {None: lambda job: setattr(job.model.after, "function", torch.relu), 4: LOG_OF_ZERO}
    assert place(first_nonfinite(Job(out_dir, **saved).train(hidden)))[:2] == (4, "middle_output_0")


OVERFLOW = in_middle(with_gradient(lambda gradient: gradient.abs() * COLUMN * 1e38 * 1e38))


def scaled_job(out_dir, registered, scale=2.0**16):
    job = Job(out_dir, scaler=torch.amp.GradScaler("cpu", scale))
    if registered:
        job.hook.register_optimizer(job.optimizer, scaler=job.scaler)
    return job


@pytest.mark.parametrize("registered", [False, True])
class TestLossScaler:
    def test_isolated_overflows_are_not_blamed(self, out_dir, registered):
        found = examine(
            scaled_job(out_dir, registered).train(dict.fromkeys([0, 1, 2, 5], OVERFLOW))
        )
        assert (found.first, found.overflow_steps) == (None, (0, 1, 2, 5))

    def test_they_do_not_hide_a_later_fault(self, out_dir, registered):
        trial = scaled_job(out_dir, registered).train({2: OVERFLOW, 6: NAN_IN_MIDDLE})
        assert place(first_nonfinite(trial)) == (6, "middle_output_0", "forward")

    def test_overflow_that_never_ends_is_blamed_where_it_began(self, out_dir, registered):
        job = scaled_job(out_dir, registered, scale=8.0)
        found = first_nonfinite(job.train(dict.fromkeys([1, 4, 5, 6, 7], OVERFLOW)))
        assert (found.step, found.origin) == (4, "backward")
        assert ("a scale below 1" if registered else "in a row") in str(found)


def test_an_overflow_that_reaches_the_weights_is_blamed(out_dir):
    found = first_nonfinite(Job(out_dir).train({3: OVERFLOW}))
    assert (found.step, found.origin) == (3, "backward")


def test_the_step_that_a_crash_cut_short_is_examined(out_dir):
    def crash(x):
        job.hook.flush()
        raise KeyError

    job = Job(out_dir)
    with pytest.raises(KeyError):
        job.train({3: lambda job: (NAN_IN_MIDDLE(job), setattr(job.model, "between", crash))})
    trial = tevent.create_trial(out_dir)
    assert 3 not in trial.steps()
    assert place(first_nonfinite(trial)) == (3, "middle_output_0", "forward")


def test_a_capture_is_found_and_is_not_itself_blamed(out_dir):
    trial = Job(out_dir, save_all=True, capture_on_nonfinite=True).train({3: NAN_IN_MIDDLE})
    found = explain(trial)
    assert place(found.examination.first) == (3, "middle_output_0", "forward")
    assert found.examination.captures == (Capture(3, "worker_0", "middle_output_0", True),)


@pytest.mark.parametrize("interval", [5, 500])
def test_a_capture_answers_for_a_step_that_was_not_saved(out_dir, interval):
    trial = Job(out_dir, interval, capture_on_nonfinite=True).train({3: NAN_IN_MIDDLE})
    found = first_nonfinite(trial)
    assert (found.step, found.name, found.nan_count) == (3, "Net_output_0", 18)
    assert first_nonfinite(trial, ignore="_output") is None


def test_a_scaler_that_never_recovers_is_told_of_though_no_gradient_was_saved(out_dir):
    job = Job(out_dir, 500, scaler=torch.amp.GradScaler("cpu", 4.0))
    job.hook.register_optimizer(job.optimizer, scaler=job.scaler)
    trial = job.train(dict.fromkeys(range(4, 8), OVERFLOW))
    with pytest.warns(tevent.exceptions.TeventWarning, match="last 4 updates.* at step 4"):
        assert first_nonfinite(trial) is None
    assert explain(trial).verdict == "fired"


@pytest.mark.parametrize("interval", [1, 500])
def test_a_few_skipped_updates_at_the_end_are_told_of_and_not_blamed(out_dir, interval):
    job = Job(out_dir, interval, scaler=torch.amp.GradScaler("cpu"), save_all=True)
    job.hook.register_optimizer(job.optimizer, scaler=job.scaler)
    trial = job.train(dict.fromkeys(range(3, 8), OVERFLOW))
    with pytest.warns(tevent.exceptions.TeventWarning, match="last 5 updates, from step 3"):
        assert first_nonfinite(trial) is None
    found = explain(trial)
    assert not (found.firings or found.examination.unrecorded)
    assert "last 5 updates" in found.limits()[-1]


def test_steps_after_the_last_record_are_not_vouched_for(out_dir):
    job = Job(out_dir, 500)
    job.hook.register_optimizer(job.optimizer)  # whose learning rate is a row at every step
    (remark,) = explain(job.train({})).remarks()
    assert "No loss or tensor is recorded at the job's last step, 7" in remark


TWO_RANKS = """
    import sys
    import torch, torch.distributed as dist
    import tevent.pytorch
    from tests.analysis.training import Net
    from tests.runs import every_step, on_two_ranks

    def main(rank):
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
        for workers in ("all", "one"):
            model, loss = torch.nn.parallel.DistributedDataParallel(Net()), torch.nn.MSELoss()
            hook = every_step(workers, tevent.pytorch.Hook, save_all=True, include_workers=workers)
            with hook:
                hook.register_module(model)
                hook.register_loss(loss)
                for step in range(3):
                    model.module.after.function = torch.log if rank and step == 2 else torch.tanh
                    loss(model(torch.randn(6, 4)), torch.ones(6, 3)).backward()
        dist.destroy_process_group()

    on_two_ranks(main)
"""


def test_ddp_spreads_a_nan_and_its_rank_is_still_named(run_python, tmp_path):
    env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run_python(TWO_RANKS, tmp_path / "rendezvous", env=env)
    found = first_nonfinite(tevent.create_trial(tmp_path / "all"))
    assert (*place(found), found.worker) == (2, "after_output_0", "forward", "worker_1")
    found = first_nonfinite(tevent.create_trial(tmp_path / "one"))
    assert (found.step, found.kind, found.origin) == (2, "gradient", "unknown")
    assert 'include_workers="all"' in str(found)
