"""first_nonfinite on runs written row by row, without a framework."""

import json

import numpy as np
import pytest

import tevent
from tests.analysis.runs import FINE, INF, NAN, write, write_workers
from tests.runs import every_step
from tevent._core.recorder import Request
from tevent.analysis import first_nonfinite
from tevent.analysis._names import module_of
from tevent.analysis._nonfinite import examine

MASKED = [1.0, -np.inf]


def step(a=FINE, b=FINE, loss=1.0, gradient=FINE, weight=FINE):
    return [
        ("Net_a.weight", "parameter", weight),
        ("a_output_0", "output", a),
        ("b_output_0", "output", b),
        ("loss_output_0", "loss", loss),
        ("gradient/Net_a.weight", "gradient", gradient),
    ]


def place(trial):
    found = first_nonfinite(trial)
    return found and (found.step, found.name, found.worker)


def test_order_is_that_of_capture_and_not_of_names(out_dir):
    with every_step(out_dir) as hook:
        for value in (FINE, NAN):
            hook.begin_step()
            hook.save_tensor("words", ["nan"])
            hook.save_tensors({"z": np.array(value), "a": np.array(value)})
    assert place(tevent.create_trial(out_dir)) == (1, "z", "worker_0")


def test_the_worker_whose_forward_pass_failed_is_blamed_for_everyones_gradients(
    out_dir, monkeypatch
):
    # Rank 0 runs first here, so its rows are also the earlier by the clock.
    spread, source = [step(), step(gradient=NAN)], [step(), step(b=NAN, loss=np.nan, gradient=NAN)]
    trial = write_workers(out_dir, monkeypatch, spread, spread, source)
    assert place(trial) == (1, "b_output_0", "worker_2")


def test_workers_are_compared_by_progress_whatever_else_they_log(out_dir, monkeypatch):
    chatter = [(f"scalar/{n}", "scalar", 1.0) for n in range(5)]
    trial = write_workers(out_dir, monkeypatch, [step(b=NAN)], [chatter + step(a=NAN, b=NAN)])
    assert place(trial) == (0, "a_output_0", "worker_1")


def test_averaged_gradients_do_not_name_a_worker(out_dir, monkeypatch):
    found = first_nonfinite(write_workers(out_dir, monkeypatch, *2 * [[step(gradient=NAN)]]))
    assert (found.worker, found.origin) == ("worker_0", "backward")
    assert "do not show on which one" in str(found)


def test_a_worker_that_does_not_write_may_be_the_cause(out_dir, monkeypatch):
    steps = [step(gradient=NAN)]
    found = first_nonfinite(
        write_workers(out_dir, monkeypatch, steps, world_size=4, include_workers="one")
    )
    assert found.origin == "unknown"
    assert "only 1 of 4 workers" in str(found)


def test_a_shard_is_found_on_its_worker_beside_an_empty_one(out_dir, monkeypatch):
    def shard(values, offset):
        return [[("w", "parameter", values, ((2,), (offset,))), *step(a=NAN)]]

    trial = write_workers(out_dir, monkeypatch, shard([], 2), shard(NAN, 0))
    assert place(trial) == (0, "w", "worker_1")


def test_a_loss_logged_after_the_backward_pass_comes_before_it(out_dir):
    trial = write(out_dir, [[("gradient/w", "gradient", NAN), ("scalar/loss", "scalar", np.nan)]])
    assert place(trial)[1] == "scalar/loss"


def test_captures_and_abandoned_attempts_are_ignored(out_dir):
    write(out_dir, [step(), step(a=NAN)])
    trial = write(out_dir, {1: [("capture/x", "capture", NAN), *step()]}, resume=True)
    assert place(trial) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "blamed"),
    [
        ([MASKED, MASKED, MASKED, MASKED], None),
        ([[0, 0], [0, 0], [0, -np.inf], [0, 0]], None),
        ([FINE, FINE, [0, -np.inf], FINE], 2),
        ([MASKED, FINE, FINE, FINE], 0),
        ([MASKED, MASKED, FINE, FINE], None),
        ([FINE, MASKED, FINE, MASKED], None),
        ([FINE, FINE, MASKED, MASKED], 2),
        ([[-np.inf]] * 4, 0),
        ([MASKED, MASKED, [-np.inf, np.inf], MASKED], 2),
    ],
)
def test_minus_infinity_saved_by_hand(out_dir, values, blamed):
    found = first_nonfinite(write(out_dir, [[("x", "custom", value)] for value in values]))
    assert (found and found.step) == blamed


def test_a_log_of_one_and_zero_is_blamed_if_it_harms_and_else_is_a_mask(tmp_path):
    logs = [0, -np.inf]
    assert place(write(tmp_path / "a", [step(), step(a=logs, loss=np.inf)]))[1] == "a_output_0"
    assert place(write(tmp_path / "b", [step(), step(a=logs), step()])) is None


@pytest.mark.parametrize(
    ("name", "kind", "values", "blamed"),
    [
        ("grades", "custom", [FINE, INF, FINE], 1),
        ("scalar/grad_penalty_loss", "scalar", [1, np.inf, 1], 1),
        ("val_loss", "custom", [MASKED] * 3, 0),
        ("scalar/totalGradNorm", "scalar", [1, np.inf, 1], None),
        ("grads.w", "custom", [FINE, INF, FINE], None),
    ],
)
def test_only_a_gradient_overflows_and_a_loss_is_no_mask(out_dir, name, kind, values, blamed):
    found = first_nonfinite(write(out_dir, [[(name, kind, value)] for value in values]))
    assert (found and found.step) == blamed


def test_an_unregistered_scalers_overflow_may_span_many_micro_batches(out_dir):
    with every_step(out_dir) as hook:
        for gradient in [INF] * 32 + [FINE]:
            hook.begin_step()
            hook.save_tensors({"hidden": np.ones(2, np.float16), "grad": np.array(gradient)})
    assert first_nonfinite(tevent.create_trial(out_dir)) is None


def test_a_capture_without_its_offender_is_told_of(out_dir):
    with every_step(out_dir) as hook:
        hook.begin_step(5)
        cause = json.dumps({"tensor": "Net_output_0", "step": 3})  # as learnt late from a GPU
        hook.session.sink.record(Request("capture/cause", "capture", keep=True), cause)
    with pytest.warns(tevent.exceptions.TeventWarning, match="Net_output_0 held .* at step 3"):
        assert first_nonfinite(tevent.create_trial(out_dir)) is None


def test_a_weight_may_be_masked_from_the_start_but_not_become_so(tmp_path):
    assert place(write(tmp_path / "a", [step(weight=MASKED)] * 3)) is None
    assert place(write(tmp_path / "b", [step(), step(weight=[0, -np.inf]), step()]))[0] == 1


def scaled(skipped, gradient=FINE, scale=1024):
    rows = [("scalar/loss_scale", "scalar", scale), ("scalar/step_skipped", "scalar", skipped)]
    norm = ("scalar/grad_norm", "scalar", np.linalg.norm(gradient))
    return [*step(gradient=gradient), *([] if skipped is None else [norm, *rows])]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "blamed"),
    [
        ([scaled(0), scaled(1, NAN)], None),
        ([scaled(0), scaled(None, INF)], None),
        ([scaled(None, INF), scaled(1, INF), scaled(0)], None),
        ([scaled(1, INF, 2.0**-n) for n in range(-30, 0)] + [scaled(0)], None),
        ([scaled(0)] + [scaled(1, NAN, 2.0**-n) for n in range(-3, 3)] + [scaled(0)], 1),
        ([scaled(0)] + [scaled(1, INF)] * 31, None),
        ([scaled(0)] + [scaled(1, INF)] * 32, 1),
        ([scaled(0), scaled(0, INF), scaled(0)], 1),
        ([scaled(1, INF), step(a=NAN)], 1),
        ([step(), step(gradient=INF), step()], None),
        ([step(), step(gradient=NAN), step()], 1),
        ([step(), step(gradient=INF)], 1),
        ([step(gradient=INF), step()[:-1], step(a=NAN)], 2),
        ([step()] + [step(gradient=INF)] * 17 + [step()], 1),
    ],
    ids=[
        *("skipped at the end", "crash before the update", "accumulated", "a long backoff"),
        *("the scale collapses", "may yet recover", "stuck"),
        *("not skipped", "a fault just after", "unrecorded scaler"),
        *("no sign of a scaler", "no recovery seen", "sparse gradients", "too long for a backoff"),
    ],
)
def test_which_gradients_are_a_scalers_overflow(out_dir, steps, blamed):
    found = examine(write(out_dir, steps))
    assert (found.first and found.first.step) == blamed
    assert found.overflow_steps or blamed is not None


@pytest.mark.parametrize(
    ("name", "kind", "module"),
    [
        ("gradient/conv0_weight", "gradient", "conv0"),
        ("net0_lstm0_l0_i2h_weight", "parameter", "net0_lstm0"),
        ("gradient/Net_block.0.weight", "gradient", "block.0"),
        ("Net_0.weight_ih_l0", "parameter", "0"),
        ("Net_bias", "parameter", "Net"),
        ("optimizer_state/Net_0.weight/exp_avg", "optimizer_state", "0"),
        ("activation_gradient/block.0_output_1", "activation_gradient", "block.0"),
        ("Net_unrecorded.weight", "parameter", None),
        ("net0_lstm0_output_1", "output", "net0_lstm0"),
    ],
)
def test_the_module_is_found_under_either_frameworks_names(name, kind, module):
    assert module_of(name, kind, ["conv0", "net0", "net0_lstm0", "Net", "0", "block.0"]) == module


def test_a_name_can_be_ignored(out_dir):
    best = [("scalar/best", "scalar", np.inf)]
    trial = write(out_dir, [best, best + step(b=NAN)])
    assert first_nonfinite(trial).name == "scalar/best"
    assert first_nonfinite(trial, ignore="best").name == "b_output_0"
    assert first_nonfinite(trial, ignore=".") is None


def test_a_path_is_refused_with_advice(out_dir):
    with pytest.raises(TypeError, match="create_trial"):
        first_nonfinite(str(out_dir))
