"""`DivergingLoss` on curves of known shape. test_on_training.py tries it on real ones."""

import numpy as np
import pytest

import tevent
from tests.rules.verdicts import firings, losses, recorded, steps_of
from tests.runs import every_step
from tevent.exceptions import InsufficientInformationForRuleInvocation

STEPS = np.arange(400)
FALLING = 0.2 + 2 * np.exp(-STEPS / 30)
NOISE = np.random.default_rng(0).lognormal(0, 0.3, len(STEPS))

RISING = {
    "slow growth": 1.003**STEPS * NOISE,
    "a plateau": np.where(STEPS < 300, 1, 3) * NOISE,
    "back to chance": np.where(STEPS < 250, FALLING, 2.2) * NOISE,
    "at once": np.minimum(10.0 ** np.minimum(STEPS, 9), 500) * NOISE,
    "a short run": [1, 3, 9, 27],
    "negative": np.where(STEPS < 250, -100 - STEPS / 100, -80),
    "through zero": STEPS / 50 - 5,
    "after a steep start": np.where(STEPS < 250, 0.1 + 100 * np.exp(-STEPS / 3), 10),
}
SOUND = {
    "flat": NOISE,
    "a bump while warming up": FALLING + 8 * np.exp(-(((STEPS - 15) / 8) ** 2)),
    "warm restarts": FALLING / 4 + 0.4 * (1 - STEPS % 150 / 150) + 2 * np.exp(-STEPS / 10),
    "a spike that passes": np.where(abs(STEPS - 200) < 10, 30, FALLING),
    "a spike at the end": np.append(FALLING, 99),
    "a floor that moves": np.where(STEPS < 200, np.exp(-STEPS / 10), 1e-4),
    "negative": -STEPS / 100 + NOISE - 1,
    "switched on late": np.where(STEPS < 100, 0, NOISE),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", RISING)
def test_it_fires_on_a_loss_that_stays_up(out_dir, shape):
    values = RISING[shape]
    assert steps_of("DivergingLoss", recorded(out_dir, losses(values)))[-1] == len(values) - 1


@pytest.mark.slow
@pytest.mark.parametrize("shape", SOUND)
def test_it_is_quiet_on_a_sound_loss(out_dir, shape):
    assert firings("DivergingLoss", recorded(out_dir, losses(SOUND[shape]))) == []


@pytest.mark.slow
def test_it_fires_while_the_job_runs_once_its_patience_is_over(out_dir):
    trial = recorded(out_dir, losses([1] * 100 + [3] * 300))
    assert 200 <= steps_of("DivergingLoss", trial)[0] < 220
    assert 300 <= steps_of("DivergingLoss:patience=200", trial)[0] < 330
    assert firings("DivergingLoss:threshold=2.5", trial) == []


def far_apart(out_dir, values):
    with every_step(out_dir) as hook:
        for number, value in enumerate(values):
            hook.begin_step(500 * number)
            hook.save_scalar("loss", value)
    return tevent.create_trial(out_dir)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "fires"),
    [([1, 400], True), ([1, 4, 16], True), ([2.3, 0.4, 0.2, 2.3, 2.3], True), ([1, 0.5, 2], False)],
    ids=str,
)
def test_the_fewer_the_values_the_greater_the_rise_must_be(out_dir, values, fires):
    assert bool(firings("DivergingLoss", far_apart(out_dir, values))) is fires


@pytest.mark.parametrize(("last", "fires"), [(4, False), (40, True)])
def test_a_lucky_first_value_does_not_set_the_size_of_a_noisy_loss(out_dir, last, fires):
    values = [0.05, 1.2, 0.06, 0.9, 1.4, 0.04, last]
    assert bool(firings("DivergingLoss", far_apart(out_dir, values))) is fires


def test_two_values_show_no_health(out_dir):
    with pytest.raises(InsufficientInformationForRuleInvocation, match="3 finite values"):
        firings("DivergingLoss", far_apart(out_dir, [1, 2]))


@pytest.mark.slow
@pytest.mark.parametrize(("height", "fires"), [(3, False), (300, True)])
@pytest.mark.parametrize("names", [("d_loss", "g_loss"), ("loss1", "loss2")], ids=str)
def test_a_loss_may_rise_at_the_cost_of_another_but_not_far(out_dir, names, height, fires):
    rising = 0.7 + height * (1 - np.exp(-STEPS / 50))
    steps = [
        {f"scalar/{names[0]}": a, f"scalar/{names[1]}": b}
        for a, b in zip(FALLING, rising, strict=True)
    ]
    assert bool(firings("DivergingLoss", recorded(out_dir, steps))) is fires


@pytest.mark.slow
def test_a_falling_loss_does_not_excuse_the_collapse_of_another(out_dir):
    pairs = zip(FALLING, RISING["back to chance"], strict=True)
    trial = recorded(out_dir, [{"scalar/aux_loss": a, "scalar/loss": b} for a, b in pairs])
    assert {firing.tensor for firing in firings("DivergingLoss", trial)} == {"scalar/loss"}


@pytest.mark.slow
def test_a_validation_loss_counts_only_if_it_is_chosen(out_dir):
    trial = recorded(out_dir, [{"scalar/loss": 1, "scalar/val_loss": 1 + n} for n in range(30)])
    assert firings("DivergingLoss", trial) == []
    assert firings("DivergingLoss:tensor_regex=val", trial)
