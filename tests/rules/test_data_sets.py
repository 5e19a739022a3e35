"""Rules that read evaluation losses judge each data set by itself."""

import pytest

from tests.rules.verdicts import firings, recorded
from tevent import modes
from tevent.exceptions import InsufficientInformationForRuleInvocation

LOSS = "MSELoss_output_0"


def training(value=1.0, name=LOSS):
    return [{"mode": modes.TRAIN, name: value}] * 2


def evaluation(values, each=None, **results):
    """`each` is a scalar at every batch, and `results` are saved after the last."""
    steps = [{"mode": modes.EVAL, LOSS: value} for value in values]
    for step in steps if each else ():
        step[f"scalar/{each}"] = 0.0
    steps[-1].update({f"scalar/{name}": value for name, value in results.items()})
    return steps


FITS, MISFITS = [1.0] * 30, [1.5] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "evaluations",
    [
        evaluation(FITS, seen_accuracy=1) + evaluation(MISFITS, unseen_accuracy=1),
        evaluation(MISFITS, accuracy=1) + evaluation(FITS, accuracy=1),
        evaluation(FITS, accuracy=1) + evaluation(MISFITS[:1], accuracy=1),
        evaluation(MISFITS[:1], val_loss=1) + evaluation(FITS, val_loss=1),
        evaluation(FITS, a=1) + evaluation(MISFITS, a=1) + evaluation(FITS[:2], a=1),
        evaluation(FITS, each="seen/output") + evaluation(MISFITS, each="unseen/output"),
    ],
    ids=["own names", "one name", "one batch", "one batch first", "three", "at each batch"],
)
def test_a_large_data_set_does_not_drown_a_small_one(out_dir, evaluations):
    found = firings("Overfit", recorded(out_dir, (training() + evaluations) * 3))
    assert [(f.tensor, f.value) for f in found] == [(LOSS, 0.5)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("logged", [range(12), range(0, 12, 3), range(2, 12, 3), [0, 8], [0]])
def test_notes_of_progress_do_not_cut_a_data_set_up(out_dir, logged):
    steps = evaluation([1.5] * 3 + [0.5] * 6 + [1.5] * 3, accuracy=1)
    for batch in logged:
        steps[batch]["scalar/progress"] = batch
    assert firings("Overfit", recorded(out_dir, (training() + steps) * 3)) == []


@pytest.mark.parametrize("mode", [modes.GLOBAL, modes.EVAL])
@pytest.mark.parametrize("names", [("val_loss", "test_loss"), ("eval_a_loss", "eval_b_loss")])
def test_losses_of_their_own_names_are_not_pooled(out_dir, mode, names):
    results = {"mode": mode, f"scalar/{names[0]}": 0.5, f"scalar/{names[1]}": 1.5}
    found = firings("Overfit", recorded(out_dir, [*training(name="scalar/loss"), results] * 2))
    assert [(f.tensor, f.value) for f in found] == [(f"scalar/{names[1]}", 0.5)]


def test_an_evaluation_of_the_training_set_stands_in_for_an_unsaved_training_loss(out_dir):
    results = [{"mode": modes.EVAL, f"scalar/{n}/loss": v} for n, v in [("train", 2), ("val", 3)]]
    found = firings("Overfit", recorded(out_dir, [{"mode": modes.TRAIN}, *results] * 3))
    assert [(f.step, f.value) for f in found] == [(5, 0.5), (8, 0.5)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule", ["Overtraining", "LossNotDecreasing:num_steps=1", "LossSpike:warmup=5"]
)
def test_a_small_data_set_that_gets_worse_is_found(out_dir, rule):
    steps = []
    for epoch in range(12):
        falling, other = 1 - epoch / 20, 1.0 if epoch < 11 else 2.0
        steps += training(falling) + evaluation([falling] * 40, a=1) + evaluation([other], a=1)
    found = [f for f in firings(rule, recorded(out_dir, steps)) if f.step % 43 > 1]
    assert {f.step % 43 for f in found} == {42}
    assert found[-1].value == 2


@pytest.mark.parametrize(
    ("rule", "steps", "reason"),
    [
        ("Overfit", training() + evaluation(MISFITS), "takes 2 epochs .* there are 1"),
        ("Overfit", (training(float("nan")) + evaluation(MISFITS)) * 3, "finite training loss"),
        ("Overtraining", training(), "takes 6 saved steps"),
        (
            "Overtraining",
            [step for n in range(8) for step in training(9.0 - n)] + evaluation(MISFITS),
            "takes 11 validations, and there are 1",
        ),
    ],
    ids=range(4),
)
def test_too_little_is_not_checked(out_dir, rule, steps, reason):
    with pytest.raises(InsufficientInformationForRuleInvocation, match=reason):
        firings(rule, recorded(out_dir, steps))
