"""The built-in rules' verdicts on rows that are made to lie at their edges."""

import math

import ml_dtypes
import numpy as np
import pytest

import tevent
from tests.rules.verdicts import Collecting, firings, losses, record, recorded, steps_of
from tests.runs import every_step
from tevent._core.recorder import Request
from tevent.exceptions import InsufficientInformationForRuleInvocation, SMDebugValueError
from tevent.rules._specs import BUILT_IN

TRAIN, EVAL = tevent.modes.TRAIN, tevent.modes.EVAL
INF, NAN = math.inf, math.nan
STATISTICS = {"reduction_config": tevent.ReductionConfig()}


def test_exploding_tensor_tells_masks_from_faults(out_dir):
    first = {"scores": [2, -INF], "padding": [0.0, 0.0], "log": [2.0, 1.0], "big": 1.0}
    second = {"scores": [-INF, 3], "padding": [0, -INF], "log": [2, -INF], "big": INF}
    trial = recorded(out_dir, [first, {**second, "twice": (NAN, 1.0), "scalar/loss": -INF}])

    def tensors(spec):
        return [firing.tensor for firing in firings(spec, trial)]

    assert tensors("ExplodingTensor") == ["log", "big", "twice", "scalar/loss"]
    assert tensors("ExplodingTensor:only_nan=true") == ["twice"]
    assert tensors("ExplodingTensor:tensor_regex=padding") == ["padding"]


def test_a_skipped_step_excuses_gradients_and_not_the_loss(out_dir):
    def step(gradient, skipped=None, loss=1.0):
        flag = {} if skipped is None else {"scalar/step_skipped": skipped}
        return {"scalar/loss": loss, "gradient/w": gradient, **flag}

    steps = [step(INF, 1), step(INF), step(INF, 1), step(INF, 0), step(NAN, 1, loss=NAN)]
    found = firings("ExplodingTensor", recorded(out_dir, steps))
    assert [(f.step, f.tensor) for f in found] == [(3, "gradient/w"), (4, "scalar/loss")]


def test_thresholds_at_their_edges(out_dir):
    trial = recorded(out_dir, [{"gradient/w": [0, 0, 0, 2.0]}, {"gradient/w": ([0.0], [1.0])}])
    for spec, steps in {
        "VanishingGradient:threshold=0.5": [],
        "VanishingGradient:threshold=0.51": [0],
        "AllZero:tensor_regex=w,threshold=75": [0],
        "AllZero:tensor_regex=w,threshold=76": [],
        "TensorVariance:tensor_regex=w,min_threshold=0.74,max_threshold=0.76": [1],
        "TensorVariance:tensor_regex=w,max_threshold=0.74": [0],
    }.items():
        assert steps_of(spec, trial) == steps, spec


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "steps"),
    [
        ([1] * 21, [10, 20]),
        (np.linspace(1, 0.9, 41), []),
        (np.linspace(-1, -2, 41), []),
        ([0] * 11, [10]),
        (np.linspace(1, 2, 21), [10, 20]),
        (np.linspace(1, 1.03, 51), [50]),
        ([1] * 5 + [NAN] * 6, [10]),
    ],
    ids=["flat", "falling", "negative", "zero", "rising", "creeping", "nan"],
)
def test_loss_not_decreasing(out_dir, values, steps):
    assert steps_of("LossNotDecreasing", recorded(out_dir, losses(values))) == steps


@pytest.mark.slow
def test_a_noisy_loss_that_keeps_falling_is_decreasing(out_dir):
    noise = np.random.default_rng(0).normal(1, 0.15, 400)
    trial = recorded(out_dir, losses(noise * (1 + np.arange(400)) ** -0.3))
    assert firings("LossNotDecreasing", trial) == firings("LossSpike", trial) == []


@pytest.mark.slow
def test_modes_are_separate_series(out_dir):
    steps = []
    for epoch in range(12):
        steps += losses(1 - (epoch * 4 + np.arange(4)) / 100, TRAIN) + losses([50], EVAL)
    trial = recorded(out_dir, steps)
    assert firings("LossSpike", trial) == firings("LossNotDecreasing:mode=TRAIN", trial) == []
    assert steps_of("LossNotDecreasing", trial) == [54]


def test_loss_spike_averages_micro_batches_and_ignores_the_scale(out_dir):
    steps = [{"scalar/loss": (1, 1), "scalar/loss_scale": 2**n} for n in range(12)]
    steps += [{"scalar/loss": (3, 1)}, {"scalar/loss": (1.8, 1)}, {"scalar/loss": (NAN, 1)}]
    spike, nan = firings("LossSpike", recorded(out_dir, steps))
    assert (spike.step, spike.value, spike.threshold, nan.step) == (12, 2, 1.5, 14)


def test_gradient_spike_is_not_fooled_by_steps_that_save_more(out_dir):
    steps = [{"gradient/small": [0.1]} for _ in range(14)]
    steps[11]["gradient/large"] = np.ones(100)
    steps[13]["gradient/small"] = [0.7]
    assert steps_of("GradientSpike", recorded(out_dir, steps)) == [13]


def test_overfit_goes_by_names_where_there_are_no_modes(out_dir):
    validation = [1, 1.2, 1, 1.2, 1.2, 1.2]
    trial = recorded(out_dir, [{"scalar/val_loss": v, "scalar/train_loss": 1} for v in validation])
    found = firings("Overfit", trial)
    assert [(f.step, f.tensor) for f in found] == [(4, "scalar/val_loss"), (5, "scalar/val_loss")]
    assert found[0].value == pytest.approx(0.2)


def test_overtraining_without_validation(out_dir):
    trial = recorded(out_dir, losses([3, 2, 2.5, 1.5, 2, 1, *np.linspace(1, 0.995, 6)]))
    assert steps_of("Overtraining", trial) == [10, 11]


def test_weight_update_ratio_over_several_steps(out_dir):
    steps = [{"weight": [value], "bias": [0.1]} for value in (0.0, 1.0, 4.0, 16.0, 64.0)]
    trial = recorded(out_dir, steps, include_collections=["weights", "biases"])
    assert firings("WeightUpdateRatio", trial) == []
    (firing,) = firings("WeightUpdateRatio:num_steps=2", trial)
    assert (firing.step, firing.value) == (4, pytest.approx(15))


def test_unchanged_tensor_is_allclose(out_dir):
    def step(n):
        close, shuffled = [1 + n * 1e-6, 2], np.roll([1.0, 2, 3], n)
        return {"close": close, "shuffled": shuffled, "nan": [NAN, 1], "moves": [1 + n * 1e-4, 2]}

    trial = recorded(out_dir, map(step, range(3)))
    assert [f.tensor for f in firings("UnchangedTensor:tensor_regex=.", trial)] == ["close"]
    found = firings("UnchangedTensor:tensor_regex=.,equal_nan=true,rtol=0", trial)
    assert [f.tensor for f in found] == ["nan"]


def test_what_statistics_cannot_settle_is_said(out_dir):
    steps = [{"a_relu_output": [1, 1, 0, 1.0], "b_relu_output": [1, 0, 0, 0.0]}]
    driver = Collecting("DeadRelu", recorded(out_dir, steps, **STATISTICS))
    driver.feed([0])
    driver.finish()
    assert driver.found == []
    assert "cannot settle b_relu_output; keep the values" in driver.rule._doubt()


def test_dead_relu_goes_by_channel_and_gathers_small_batches(out_dir):
    image = np.zeros((1, 4, 2, 2), ml_dtypes.bfloat16)
    image[0, 0, 1, 1] = 1
    (firing,) = firings("DeadRelu", recorded(out_dir, [{"relu_output": image}] * 5))
    assert (firing.step, firing.value) == (3, 75)


def test_check_input_images_goes_by_channel(out_dir):
    images = np.ones((300, 2, 2, 3)) * [0.1, -0.5, 0.4]
    trial = recorded(out_dir, [{"hybridsequential0_input_0": images}] * 2)
    assert firings("CheckInputImages", trial) == []
    (firing,) = firings("CheckInputImages:channel=3", trial)
    assert firing.value == -0.5 and "in channel 1" in firing.message


@pytest.mark.slow
@pytest.mark.parametrize("form", ["classes", "scores", "one-hot", "probabilities", "logits"])
def test_confusion_reads_each_form_of_prediction(out_dir, form):
    labels, predicted = np.repeat([0, 1], 10), np.repeat([0, 1], [13, 7])
    scores = np.eye(2)[predicted] * 3 - 1
    labels, predictions = {
        "classes": (np.append(labels, -100), np.append(predicted, 0)),
        "scores": (labels, scores),
        "one-hot": (np.eye(2)[labels], scores),
        "probabilities": (labels, predicted[:, None] * 0.5 + 0.25),
        "logits": (labels, predicted * 0.7 - 0.4),
    }[form]
    trial = recorded(out_dir, [{"labels": labels, "predictions": predictions}])
    assert [(f.value, f.threshold) for f in firings("Confusion", trial)] == [(0.7, 0.9)]
    assert [(f.value, f.threshold) for f in firings("Confusion:min_diag=0", trial)] == [(0.3, 0.1)]
    with pytest.raises(SMDebugValueError, match="category_no is 1"):
        firings("Confusion:category_no=1", trial)


def several_workers(out_dir, monkeypatch, parts, **arguments):
    """Each worker records one `(values, offset)` of a weight of 4 elements."""
    monkeypatch.setenv("WORLD_SIZE", str(len(parts)))
    for rank, (values, offset) in enumerate(parts):
        monkeypatch.setenv("RANK", str(rank))
        with every_step(out_dir, include_workers="all", **arguments) as hook:
            hook.begin_step()
            shard = None if offset is None else ((4,), (offset,))
            hook.session.sink.record(
                Request("w", "parameter", shard=shard), np.array(values, np.float64)
            )
    return tevent.create_trial(out_dir)


def test_shards_are_judged_as_one_tensor(out_dir, monkeypatch):
    parts = [([0], 0), ([1, 2, 5], 1), ([0], 0), ([1, 2, 5], 1), ([], 4)]
    trial = several_workers(out_dir, monkeypatch, parts)
    assert firings("AllZero:tensor_regex=w", trial) == []
    (firing,) = firings("TensorVariance:tensor_regex=w,max_threshold=1", trial)
    assert (firing.value, firing.worker) == (pytest.approx(np.var([0, 1, 2, 5])), None)
    with pytest.raises(InsufficientInformationForRuleInvocation, match="digest=True"):
        firings("ReplicaMismatch", trial)


def test_replicas_differ_without_digests_if_their_extremes_do(out_dir, monkeypatch):
    trial = several_workers(out_dir, monkeypatch, [([1, 2], None), ([1, 3], None), ([1, 2], None)])
    assert [firing.worker for firing in firings("ReplicaMismatch", trial)] == ["worker_1"]
    found = firings("TensorVariance:tensor_regex=w,min_threshold=0.5", trial)
    assert [firing.worker for firing in found] == ["worker_0", "worker_2"]


def test_a_name_that_joins_a_collection_later_is_picked_up(out_dir):
    hook = record(every_step(out_dir), [{"x": 0}, {"x": 0}])
    driver = Collecting("AllZero:collection_names=mine", tevent.create_trial(out_dir))
    driver.feed([0])
    assert driver.found == []
    hook.get_collection("mine").include("x")
    hook.close()
    driver.feed(driver.trial.steps()[1:])
    assert len(driver.found) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_odd_tensors_break_no_rule(odd, name):
    parameters = {"tensor_regex": ".", "max_threshold": 1, "other_trials": odd, "regex": "."}
    taken = {k: v for k, v in parameters.items() if k in BUILT_IN[name].__dataclass_fields__}
    try:
        found = firings({"name": name, **taken}, odd)
    except InsufficientInformationForRuleInvocation as lack:
        assert lack.message
    else:
        assert not any("empty" in firing.tensor or "words" in firing.tensor for firing in found)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    values = {
        "empty": np.zeros((0, 2)),
        "words": ["a"],
        "bool": [True, False],
        "complex": [1j, 2],
        "zero-d": 2.0,
        "huge": [1e308, -1e308],
        "nan": [NAN],
        "float8": np.ones(2, ml_dtypes.float8_e5m2),
    }
    named = {f"{role}{k}": v for k, v in values.items() for role in ("gradient/", "loss/weight_")}
    steps = [{**named, "weight_grows": np.ones(n + 1)} for n in range(12)]
    return recorded(tmp_path_factory.mktemp("odd") / "run", steps, save_all=True)


def epochs(validation_levels):
    """Each validation meets an easy class, and then a hard one."""
    steps = []
    for epoch, level in enumerate(validation_levels):
        steps += losses(2 - (epoch * 5 + np.arange(5)) / 100, TRAIN)
        steps += losses(np.repeat([level / 2, level * 1.5], 12), EVAL)
    return steps


@pytest.mark.slow
def test_a_validation_sorted_by_class_is_one_point(tmp_path):
    falling = np.linspace(1, 0.8, 11)
    healthy = recorded(tmp_path / "healthy", epochs(falling))
    assert firings("LossSpike", healthy) == firings("LossNotDecreasing", healthy) == []
    (spike,) = firings("LossSpike", recorded(tmp_path / "spike", epochs([*falling, 9])))
    assert (spike.step, spike.value) == (12 * 29 - 1, 9)
    assert steps_of("LossNotDecreasing", recorded(tmp_path / "flat", epochs([1, 1]))) == [57]


def test_a_lone_evaluation_is_judged_by_its_steps(out_dir):
    trial = recorded(out_dir, losses([1] * 11 + [9], EVAL))
    assert steps_of("LossNotDecreasing", trial) == [10]
    assert steps_of("LossSpike", trial) == [11]


@pytest.mark.parametrize(
    ("values", "steps"),
    [([1, NAN, INF], [1, 2]), ([0] * 15 + [1] * 12 + [9], [27])],
    ids=["not finite in the warmup", "switched on late"],
)
def test_loss_spike_without_a_baseline(out_dir, values, steps):
    assert steps_of("LossSpike", recorded(out_dir, losses(values))) == steps


def test_which_names_are_losses(out_dir):
    named = ["trainLoss", "MSELoss", "val/LOSS", "losses", "aux_loss2"]
    others = ["glossary", "Lossless", "trainLossScale", "loss_weight"]
    trial = recorded(out_dir, [{f"scalar/{name}": NAN for name in named + others}])
    assert [f.tensor.removeprefix("scalar/") for f in firings("LossSpike", trial)] == named


def test_a_gradient_is_never_a_mask(out_dir):
    assert steps_of("ExplodingTensor", recorded(out_dir, [{"gradient/w": [0, -INF]}])) == [0]


def test_a_silent_layer_needs_few_samples(out_dir):
    assert steps_of("DeadRelu", recorded(out_dir, [{"relu_output": np.zeros(8)}] * 3)) == [1]


def test_one_class_alone_is_an_imbalance(out_dir):
    (firing,) = firings("ClassImbalance", recorded(out_dir, [{"labels": np.ones(500, int)}]))
    assert firing.value == INF and "none of any other" in firing.message
