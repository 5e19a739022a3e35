"""Reading by `train_step`, and what a run says of its settings and its gaps."""

from pathlib import Path

import numpy as np
import pytest

import tevent
from tests.runs import every_step
from tevent.analysis import first_divergence, first_nonfinite
from tevent.exceptions import RuleEvaluationConditionMet, SMDebugValueError, TeventWarning
from tevent.rules import ExplodingTensor, invoke_rule
from tevent.rules._run_check import explain
from tevent.rules.action import headline
from tevent.trials import _run

TRAIN, EVAL = tevent.modes.TRAIN, tevent.modes.EVAL


def epochs(out_dir, nan_at=None, **arguments):
    """Two epochs of 3 TRAIN and 2 EVAL steps. The loss is the global step."""
    with every_step(out_dir, **arguments) as hook:
        for mode in ([TRAIN] * 3 + [EVAL] * 2) * 2:
            hook.set_mode(mode)
            hook.begin_step()
            hook.save_scalar("loss", np.nan if hook.step == nan_at else hook.step)
    return tevent.create_trial(out_dir)


def test_steps_map_both_ways(out_dir):
    trial = epochs(out_dir)
    assert trial.train_steps() == [0, 1, 2, 3, 3, 3, 4, 5, 6, 6]
    assert trial.train_steps([9, 99, 0]) == [6, None, 0]
    assert trial.train_steps(mode=EVAL) == [3, 3, 6, 6]
    assert trial.global_steps(3) == [3, 4, 5]
    assert trial.global_steps(range(3, 10**12), TRAIN) == [5, 6, 7]


@pytest.mark.parametrize("window", [1, 1000])
def test_a_validation_is_one_point_on_the_axis_of_training(out_dir, monkeypatch, window):
    monkeypatch.setattr(_run, "WINDOW_ROWS", window)
    trial = epochs(out_dir)
    expected = {
        TRAIN: [[0, 1, 2, 3, 4, 5], [0, 1, 2, 5, 6, 7]],
        EVAL: [[3, 6], [3.5, 8.5]],
        tevent.modes.GLOBAL: [[0, 1, 2, 3, 3, 4, 5, 6], [0, 1, 2, 3.5, 5, 6, 7, 8.5]],
    }
    for mode, curve in expected.items():
        for name in ("mean", "median"):
            series = trial.tensor("scalar/loss").series(name, mode, axis="train_step")
            assert np.array(series).tolist() == curve
        found = trial.statistics(mode=mode, axis="train_step")
        assert [found.steps.tolist(), found.values[:, 0].tolist()] == curve
    assert trial.statistics(steps=3, axis="train_step").values.tolist() == [[3.5], [5]]
    with pytest.raises(SMDebugValueError, match="train_step"):
        trial.statistics(axis="epoch")


@pytest.mark.parametrize("window", [1, 1000])
@pytest.mark.parametrize("sizes", [(4, 4), (1, 3), (3, 1), (2, 3, 2), (3, 3, 3)], ids=str)
def test_each_data_set_is_a_point_of_its_own(out_dir, monkeypatch, window, sizes):
    monkeypatch.setattr(_run, "WINDOW_ROWS", window)
    with every_step(out_dir) as hook:
        for _ in range(2):
            hook.set_mode(TRAIN)
            hook.begin_step()
            hook.set_mode(EVAL)
            for number, size in enumerate(sizes):
                for batch in range(size):
                    hook.begin_step()
                    hook.save_tensor("error", 10.0 * number + batch - (size - 1) / 2)
                hook.save_scalar("loss", 10 * number)
    trial = tevent.create_trial(out_dir)
    curve = [[1] * len(sizes) + [2] * len(sizes), [0, 10, 20][: len(sizes)] * 2]
    # Three evenly spaced results may be notes of progress, so they cut up no other tensor.
    for name in ["scalar/loss"] if sizes == (3, 3, 3) else ["scalar/loss", "error"]:
        for reduction in ("mean", "median"):
            series = trial.tensor(name).series(reduction, EVAL, axis="train_step")
            assert np.array(series).tolist() == curve
        found = trial.statistics(mode=EVAL, axis="train_step")
        assert [found.steps.tolist(), found.values[:, found.names.index(name)].tolist()] == curve


def test_notes_of_progress_leave_a_validation_whole(out_dir):
    with every_step(out_dir) as hook:
        hook.set_mode(EVAL)
        for batch in range(9):
            hook.begin_step()
            hook.save_scalar("loss", batch)
            if batch % 3 == 0:
                hook.save_scalar("progress", batch)
    loss = tevent.create_trial(out_dir).tensor("scalar/loss")
    assert loss.series(axis="train_step")[1].tolist() == [4]


def test_a_run_of_format_1_says_that_it_has_no_train_steps_and_no_layers():
    trial = tevent.create_trial(Path(__file__).parents[1] / "fixtures" / "format-1")
    name = next(name for name in trial.tensor_names() if name.startswith("scalar/"))
    tensor = trial.tensor(name)
    assert set(trial.train_steps()) == {None}
    assert (tensor.layer, tensor.layer_type, trial.config, trial.gaps) == (None, None, {}, [])
    with pytest.warns(TeventWarning, match="global steps stand in"):
        np.testing.assert_array_equal(tensor.series(axis="train_step"), tensor.series())
    with pytest.warns(TeventWarning, match="global steps stand in"):
        assert trial.global_steps(trial.steps()[:2]) == trial.steps()[:2]
    with pytest.warns(TeventWarning, match="has a layer_type"):
        assert trial.tensor_names(layer_type="ReLU") == []


def test_messages_lead_with_the_train_step(tmp_path):
    good, bad = epochs(tmp_path / "good"), epochs(tmp_path / "bad", nan_at=6)
    with pytest.raises(RuleEvaluationConditionMet) as met:
        invoke_rule(ExplodingTensor(bad), raise_eval_cond=True)
    (firing,) = tevent.create_trial(bad.path).firings()
    findings = met.value, firing, first_nonfinite(bad), first_divergence(good, bad)
    for found in findings:
        assert (found.step, found.train_step) == (6, 4)
        words = headline(found) if found is firing else str(found)
        assert "at train step 4 (global step 6)" in words


def test_config_and_gaps_are_read_and_no_gap_passes_for_healthy(out_dir):
    with every_step(out_dir, config={"rate": 0.1}) as hook:
        for _ in range(12):
            hook.begin_step()
            hook.save_scalar("loss", 1)
        for number in range(7):
            with pytest.warns(TeventWarning):
                hook.save_tensor(f"odd{number}", object())
    trial = tevent.create_trial(out_dir)
    assert trial.config == {"rate": 0.1}
    assert len(trial.gaps) == 7 and "'odd0' is not recorded" in trial.gaps[0]
    found = explain(trial)
    assert found.verdict == "healthy" and "healthy" not in found.headline()
    assert "7 gaps in the record" in found.headline()
    assert found.limits()[0].endswith(trial.gaps[0]) and "2 more" in found.limits()[5]
