"""Every reader takes a step that a budget thinned as unknown."""

import numpy as np
import pytest

import tevent
from tests.analysis.runs import FINE, NAN, thin, write, write_workers
from tests.cli.running import error_of, invoke, json_of, lines_of
from tests.rules.verdicts import Collecting, steps_of
from tests.runs import every_step
from tevent._core.recorder import Request
from tevent.analysis import compare_runs, first_nonfinite
from tevent.exceptions import ShardsMissing, StepUnavailable, TensorUnavailableForStep
from tevent.rules import Rule, SimilarAcrossRuns, invoke_rule

TRAIN, EVAL = tevent.modes.TRAIN, tevent.modes.EVAL
STRIDES = {"output": 16, "update": 16, "parameter": 8, "buffer": 8, "gradient": 4}


def step(*spoilt, gradient=1.0):
    """One step of three layers. The names that begin with one of `spoilt` hold NaN."""
    rows = [
        *((f"Net_{layer}.weight", "parameter", FINE) for layer in "abc"),
        *((f"buffer/Net_{layer}.mean", "buffer", FINE) for layer in "abc"),
        *((f"{layer}_output_0", "output", FINE) for layer in "abc"),
        ("Loss_output_0", "loss", 1.0),
        *((f"gradient/Net_{layer}.weight", "gradient", [gradient] * 2) for layer in "cba"),
        *((f"update/Net_{layer}.weight", "update", [0.01] * 2) for layer in "abc"),
    ]
    return [(name, kind, NAN if name.startswith(spoilt) else value) for name, kind, value in rows]


HEALTHY = [step()] * 70


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    steps = thin(HEALTHY, **STRIDES, optimizer_state=16, frozen=64)
    return write(tmp_path_factory.mktemp("runs") / "thinned", steps, digest=True)


def test_states_are_rows_and_no_tensors(trial):
    names = sorted(name for name, *_ in step())
    assert trial.tensor_names() == trial.tensor_names(step=0) == names
    assert not trial.has_tensor("stride/output")
    assert sorted(tensor["name"] for tensor in json_of("ls", trial.path)["tensors"]) == names
    assert "stride/" not in invoke("tail", trial.path, "-n", 99, "-r", ".").stdout
    stored = trial.events(regex="^stride/output", columns=["step", "max"]).to_pylist()
    assert stored == [{"step": 8, "max": 16}]
    assert trial.events(steps=8)["kind"].to_pylist().count("state") == 7


def test_a_state_holds_in_its_own_mode_and_attempt_even_from_before_the_range(out_dir):
    def record(hook, *steps):
        for mode, stride in steps:
            hook.set_mode(mode)
            hook.begin_step()
            hook.save_scalar("loss", 1)
            if stride:
                hook.session.sink.record(Request("stride/output", "state"), np.float64(stride))

    with every_step(out_dir) as hook:
        record(hook, (TRAIN, 0), (TRAIN, 4), (EVAL, 0), (EVAL, 2), (TRAIN, 0), (TRAIN, 8))
    with every_step(out_dir, resume=True) as hook:
        record(hook, (TRAIN, 0))
    trial = tevent.create_trial(out_dir)
    held = [trial.states(at).get("stride/output") for at in trial.steps()]
    assert held == [None, 4, None, 2, 4, 8, None]
    assert trial.states(1, EVAL) == {"stride/output": 2}
    late = tevent.create_trial(out_dir, range_steps=(4, 5))
    assert late.states(4) == {"stride/output": 4}
    assert late.events()["name"].to_pylist() == ["scalar/loss"]
    with pytest.raises(StepUnavailable):
        trial.states(7)


def test_a_lookup_says_that_the_budget_left_a_tensor_out(trial):
    with pytest.raises(TensorUnavailableForStep, match=r"budget left it out; .*: 16 and 32$"):
        trial.tensor("a_output_0").reduction_value(20, "max")
    assert "which the budget thinned" in error_of("show", trial.path, "a_output_0", "--step", 20)


def test_the_frozen_stride_explains_only_frozen_parameters(out_dir):
    first = [("cold", "parameter", 1), ("gone", "parameter", 1), ("trainable/cold", "state", 0)]
    trial = write(out_dir, [[*first, ("stride/frozen", "state", 64)], [("loss", "loss", 1)]])
    for name, ending in (("cold", "nearest saved: 0"), ("gone", "of mode GLOBAL")):
        with pytest.raises(TensorUnavailableForStep, match=f"{ending}$"):
            trial.tensor(name).value(1)
    assert "strides  up to 64 for frozen parameters" in lines_of("ls", out_dir)


def test_ls_gives_the_strides_of_the_kinds_that_the_run_holds(trial):
    line = (
        "strides  up to 4 for gradients; 8 for parameters and buffers; 16 for outputs and updates"
    )
    assert line in lines_of("ls", trial.path)


def test_a_thinned_run_is_judged_and_says_how_much_was_seen(trial):
    headline, limit, *_ = lines_of("explain", trial.path)
    assert "healthy (finished, 70 saved steps of 70, 12 in full" in headline
    assert "strides were up to 4 for gradients" in limit


def test_a_custom_rule_skips_thinned_steps(trial):
    class Large(Rule):
        def set_required_tensors(self, step):
            self.req_tensors.add("a_output_0", [step])

        def invoke_at_step(self, step):
            return self.base_trial.tensor("a_output_0").reduction_value(step, "max") > 9

    invoke_rule(rule := Large(trial), end_step=70)
    assert rule.report["Datapoints"] == 12
    assert "the budget left it out" in rule.report["Details"]["skipped"]["why"]


def test_a_slow_rise_over_a_long_stride_is_no_spike(tmp_path):
    def spikes(name, norm):
        steps = [step(gradient=norm(at))[9:11] for at in range(600)]
        strides = {"gradient": lambda at: 32 if at >= 20 else 1}
        return steps_of("GradientSpike", write(tmp_path / name, thin(steps, **strides)))

    assert spikes("rise", lambda at: min(1.03**at, 30)) == []
    assert spikes("spike", lambda at: 50 if at == 512 else 1) == [512]


def test_gradients_that_were_judged_only_early_do_not_speak_for_the_run(out_dir):
    write(out_dir, thin([step()[9:11]] * 130, gradient=lambda at: 64 if at >= 20 else 1))
    said = invoke("check", out_dir, "--rule", "GradientSpike", code=2).stdout
    assert "later half has too few gradients; the budget thinned them" in said


def test_a_change_over_a_stride_is_no_update(out_dir):
    with every_step(out_dir) as hook:
        weights = [[("w", "parameter", 1.1**at), ("still", "parameter", 1)] for at in range(33)]
        for rows in thin(weights, parameter=16):
            hook.begin_step()
            for name, kind, value in rows:
                hook.session.sink.record(Request(name, kind, keep=True), np.float64(value))
    trial = tevent.create_trial(out_dir)
    assert steps_of("WeightUpdateRatio:large_threshold=1,small_threshold=0", trial) == []
    assert steps_of("WeightUpdateRatio", trial)[-2:] == [16, 32]  # the one that stands still
    asked = "WeightUpdateRatio:large_threshold=1,small_threshold=0,num_steps=8"
    assert steps_of(asked, trial) == [16, 32]


def sharded(rank, stride):
    shard = ([4], [2 * rank])
    steps = [[("loss", "loss", 1), ("w", "parameter", [rank, rank], shard)]] * 33
    return thin(steps, parameter=stride) if stride else [rows[:1] for rows in steps]


def test_shards_of_ranks_with_different_strides_count_where_they_coincide(out_dir, monkeypatch):
    trial = write_workers(out_dir, monkeypatch, sharded(0, 4), sharded(1, 16))
    tensor, whole = trial.tensor("w"), [*range(8), 16, 32]
    assert tensor.steps() == tensor.series()[0].tolist() == list(tensor.shapes()) == whole
    assert tensor.series(worker="worker_0")[0].tolist() == [*range(8), *range(8, 33, 4)]
    with pytest.raises(ShardsMissing, match=r"budget left it out; .*: 16 and 32$"):
        tensor.reduction_value(20, "max")
    with pytest.raises(TensorUnavailableForStep, match="budget left it out"):
        tensor.reduction_value(20, "max", worker="worker_1")
    assert steps_of("AllZero:tensor_regex=w", trial) == []  # as the first shard alone is
    assert json_of("explain", out_dir)["verdict"] == "healthy"


def test_shards_that_no_stride_explains_are_still_missing(out_dir, monkeypatch):
    trial = write_workers(out_dir, monkeypatch, sharded(0, 4), sharded(1, None))
    with pytest.raises(ShardsMissing, match="every rank needs a hook"):
        trial.tensor("w").series()
    assert "lacks the shards" in invoke("explain", out_dir, code=2).stdout


def test_runs_with_different_strides_are_equal_where_both_recorded(trial, out_dir):
    full = write(out_dir, HEALTHY, digest=True)
    found = compare_runs(trial, full)
    assert (found.divergence, found.only_in_a, found.names_only_in_b) == (None, 0, [])
    assert found.thinned == found.only_in_b == 70 * 16 - found.by_digest
    said = invoke("diff", trial.path, out_dir).stdout
    assert f"the other run's budget left out {found.thinned}" in said
    assert "The strides of A were up to 4 for gradients" in said

    driver = Collecting(SimilarAcrossRuns(None, [trial]), full)
    driver.catch_up()
    assert (driver.found, driver.rule._doubt()) == ([], None)


def test_a_first_difference_says_what_lay_unrecorded(trial, out_dir):
    other = write(out_dir, HEALTHY[:21] + [step(gradient=2)] * 20, digest=True)
    found = compare_runs(other, trial).divergence
    assert (found.step, found.name) == (24, "gradient/Net_c.weight")
    assert found.notes == (
        "The budget left out this step's outputs and updates, and tensors of every earlier step "
        "from step 17 on, so it may have begun there.",
    )


def traced(out_dir, bad, after, rescues=True):
    """The finding for a run whose step 21 is `bad`, and whose later steps are full."""
    rescued = ("parameter", "gradient", "update") if rescues else ()

    def stride(kind):
        return lambda at: STRIDES[kind] if 8 <= at < 22 - (kind in rescued) else 1

    bad = sorted(bad, key=lambda row: row[1] != "loss")
    steps = [*HEALTHY[:21], bad, *[after] * 3]
    return first_nonfinite(write(out_dir, thin(steps, **{k: stride(k) for k in STRIDES})))


@pytest.mark.parametrize("rescues", [True, False])
def test_layers_that_received_nan_weights_later_are_not_blamed(out_dir, rescues):
    found = traced(out_dir, step("b_", "c_", "Loss", "gradient", "update"), step(""), rescues)
    assert (found.step, found.name, found.origin) == (21, "Loss_output_0", "unknown")
    assert ("The recorded parameters were finite" in str(found)) == rescues
    hidden = "buffers and outputs," if rescues else "parameters, buffers, outputs, gradients and"
    assert f"The budget left out this step's {hidden}" in str(found)
    assert "no output there is to blame" in str(found)
    assert "watch(budget=None)" in str(found)
    assert "save_all" not in str(found)


def test_a_nan_that_comes_again_with_finite_weights_is_traced_to_its_layer(out_dir):
    bad = "b_", "c_", "Loss"
    found = traced(out_dir, step(*bad), step(*bad, "buffer/Net_b", "buffer/Net_c"))
    assert "parameters were finite, and it came again, first in b_output_0" in str(found)
    assert "left non-finite is buffer/Net_b.mean" in str(found)


def test_of_spoilt_weights_the_first_of_the_backward_pass_is_named(out_dir):
    found = traced(out_dir, step("Net_a", "Net_b", "Loss", "gradient", "update"), step(""))
    assert (found.step, found.name, found.origin) == (21, "Net_b.weight", "unknown")
    assert "after Net_c.weight, which was finite" in str(found)


def test_no_layer_is_blamed_if_all_weights_are_spoilt(out_dir):
    found = traced(out_dir, step(""), step(""))
    assert (found.step, found.name, found.module) == (21, "Loss_output_0", None)
    assert "All 3 trained parameters were non-finite as the step began" in str(found)
