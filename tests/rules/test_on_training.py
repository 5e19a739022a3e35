"""Each built-in rule fires on real training with its fault, and is quiet on healthy training."""

import math
import time

import pytest

torch = pytest.importorskip("torch")

import tevent  # noqa: E402
from tests.rules.training import CLASSES, Job, at_step  # noqa: E402
from tests.rules.verdicts import firings, steps_of  # noqa: E402
from tevent.exceptions import InsufficientInformationForRuleInvocation  # noqa: E402
from tevent.rules import SimilarAcrossRuns  # noqa: E402
from tevent.rules._builtin.base import BUILT_IN  # noqa: E402
from tevent.rules._run_check import DEFAULT_RULES, RunCheck  # noqa: E402

pytestmark = pytest.mark.slow

STATISTICS = {"reduction_config": tevent.ReductionConfig()}
WEIGHTS = {"save_all": False, "include_collections": ["weights"]}
GRADIENTS = {"save_all": False, "include_collections": ["gradients"], **STATISTICS}
LOSSES = {"save_all": False}

QUIET = [
    "AllZero:collection_names=weights,gradients",
    "CheckInputImages:regex=Net_input_0",
    "ClassImbalance",
    "DeadRelu",
    "Diagnosis",
    "DivergingLoss",
    "ExplodingTensor",
    "GradientSpike",
    "LossNotDecreasing",
    "LossSpike",
    "Overfit",
    "Overtraining:patience_validation=2",
    "PoorWeightInitialization",
    "SaturatedActivation",
    "StalledTrainingRule",
    "TensorVariance:collection_names=weights,min_threshold=1e-3,max_threshold=1",
    "UnchangedTensor:collection_names=weights",
    "VanishingGradient",
    "WeightUpdateRatio",
]


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("healthy") / "run", batch=128).epochs(4).trial()


def default_firings(trial):
    check = RunCheck(trial, DEFAULT_RULES)
    check.poll()
    assert [rule._ledger.error for rule in check.rules if rule._ledger.error] == []
    return sorted((f for rule in check.rules for f in rule._ledger.kept), key=lambda f: f.step)


def test_all_rules_are_tried_on_healthy_training():
    apart = {"Confusion", "ReplicaMismatch", "SimilarAcrossRuns"}
    assert {spec.partition(":")[0] for spec in QUIET} | apart == set(BUILT_IN)
    assert len(BUILT_IN) == 22


@pytest.mark.parametrize("spec", QUIET)
def test_quiet_on_healthy_training(healthy, spec):
    assert firings(spec, healthy) == []


def test_exploding_tensor_names_the_first_tensor_to_go_bad(out_dir):
    def poison(job):
        job.model.b1.fc.bias[3] = math.nan

    trial = Job(out_dir, at_step(4, poison), **STATISTICS).train(6).trial()
    found = firings("ExplodingTensor", trial)
    first = found[0]
    assert (first.step, first.tensor, first.worker) == (4, "Net_b1.fc.bias", "worker_0")
    assert (first.value, first.threshold) == (1, 0)
    assert [firing.step for firing in found] == [4] * 10 + [5] * 10
    assert firings("ExplodingTensor:tensor_regex=output", trial)[0].tensor == "b1.fc_output_0"
    assert default_firings(trial)[0].tensor == first.tensor


def test_vanishing_gradient_in_a_deep_sigmoid_net(out_dir):
    trial = Job(out_dir, activations=["sigmoid"] * 12, **GRADIENTS).train(2).trial()
    found = [f for f in firings("VanishingGradient", trial) if f.tensor.endswith("b0.fc.weight")]
    assert found[0].value == trial.tensor(found[0].tensor).reduction_value(0, "abs_mean") < 1e-7
    assert found[0].threshold == 1e-7
    assert {firing.rule for firing in default_firings(trial)} == {"VanishingGradient"}


def test_loss_not_decreasing_without_a_learning_rate(out_dir):
    trial = Job(out_dir, lr=0, **LOSSES).train(150).trial()
    assert firings("LossNotDecreasing", trial)[0].tensor == "CrossEntropyLoss_output_0"


def test_the_default_set_fires_on_a_loss_that_climbs_without_a_spike(out_dir):
    job = Job(out_dir, lr=0.003, **LOSSES)
    job.optimizer.param_groups[0]["maximize"] = True
    assert {firing.rule for firing in default_firings(job.train(350).trial())} == {"DivergingLoss"}


def test_the_default_set_is_quiet_on_warm_restarts(out_dir):
    def restart(job):
        job.optimizer.param_groups[0]["lr"] = 0.3 * (1 + math.cos(math.pi * (job.step % 60) / 60))

    assert default_firings(Job(out_dir, restart, **LOSSES).train(200).trial()) == []


@pytest.mark.parametrize("kept", [{}, STATISTICS], ids=["values", "statistics"])
def test_dead_relu(out_dir, kept):
    fault = at_step(3, lambda job: job.model.b1.fc.bias.fill_(-50))
    trial = Job(out_dir, fault, **kept).train(5).trial()
    found = firings("DeadRelu", trial)
    assert [(f.step, f.tensor, f.value) for f in found] == [
        (step, "b1.relu_output_0", 100) for step in (3, 4)
    ]
    assert "DeadRelu" in {firing.rule for firing in default_firings(trial)}


def test_dead_relu_counts_units(out_dir):
    fault = at_step(1, lambda job: job.model.b0.fc.bias[:20].fill_(-50))
    (firing,) = firings(
        "DeadRelu:tensor_regex=b0.relu_output", Job(out_dir, fault).train(2).trial()
    )
    assert (firing.value, firing.threshold) == (100 * 20 / 32, 50)


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_saturated_activation(out_dir, activation):
    fault = at_step(2, lambda job: job.model.b0.fc.weight.mul_(100))
    trial = Job(out_dir, fault, activations=[activation]).train(3).trial()
    (firing,) = firings("SaturatedActivation", trial)
    assert (firing.step, firing.tensor) == (2, f"b0.{activation}_input_0")
    assert "SaturatedActivation" in {firing.rule for firing in default_firings(trial)}


def test_weight_update_ratio_from_values(out_dir):
    trial = Job(out_dir, lr=1e4, **WEIGHTS).train(2).trial()
    firing = firings("WeightUpdateRatio", trial)[0]
    before, after = map(torch.tensor, trial.tensor(firing.tensor).values().values())
    assert firing.value == pytest.approx(((after - before).norm() / before.norm()).item(), 1e-5)
    assert firing.value > firing.threshold == 10


@pytest.mark.parametrize(("lr", "threshold"), [(1e4, 10), (0.05, None), (0, 1e-8)])
def test_weight_update_ratio_from_the_statistics_of_updates(out_dir, lr, threshold):
    collections = {"save_all": False, "include_collections": ["weights", "updates"]}
    job = Job(out_dir, lr=lr, **collections, **STATISTICS)
    job.hook.register_optimizer(job.optimizer)
    found = firings("WeightUpdateRatio", job.train(1).trial())
    assert {firing.threshold for firing in found} == ({threshold} if threshold else set())


@pytest.mark.parametrize(
    "kept",
    [{}, {"reduction_config": tevent.ReductionConfig(digest=True)}],
    ids=["values", "digest"],
)
def test_unchanged_tensor_in_a_frozen_layer(out_dir, kept):
    fault = at_step(2, lambda job: job.model.b1.requires_grad_(False))
    trial = Job(out_dir, fault, **WEIGHTS, **kept).train(6).evaluate(4).trial()
    found = firings("UnchangedTensor:collection_names=weights", trial)
    assert [(f.step, f.tensor) for f in found] == [(4, "Net_b1.fc.weight"), (5, "Net_b1.fc.weight")]


def test_all_zero_behind_a_zeroed_layer(out_dir):
    trial = Job(out_dir, at_step(2, lambda job: job.model.head.weight.zero_()), **GRADIENTS)
    found = firings("AllZero:collection_names=gradients", trial.train(4).trial())
    assert {(firing.step, firing.value) for firing in found} == {(2, 100)}
    assert len(found) == 6


def test_tensor_variance(out_dir):
    fault = at_step(2, lambda job: job.model.b0.fc.weight.mul_(10))
    trial = Job(out_dir, fault, **WEIGHTS, **STATISTICS).train(3).trial()
    (firing,) = firings("TensorVariance:collection_names=weights,max_threshold=1", trial)
    assert firing.value == trial.tensor("Net_b0.fc.weight").reduction_value(2, "variance")


@pytest.mark.parametrize(
    ("scale", "lr", "tensor"),
    [(10, 0.05, "b1.relu_input_0"), (1e-3, 0.05, "gradient/"), (1e-4, 1e-6, "CrossEntropyLoss")],
)
def test_poor_weight_initialization(out_dir, scale, lr, tensor):
    def initialize(job):
        for block in list(job.model)[:-1]:
            block.fc.weight.mul_(scale)
        job.model.head.bias.zero_()

    trial = Job(out_dir, at_step(0, initialize), lr=lr).train(12).trial()
    found = firings("PoorWeightInitialization", trial)
    assert any(firing.tensor.startswith(tensor) for firing in found)
    assert found[-1].step < 10


@pytest.fixture(scope="module")
def memorising(tmp_path_factory):
    def one_batch(job):
        job.inputs, job.labels = vars(job).setdefault("only", (job.inputs, job.labels))

    out_dir = tmp_path_factory.mktemp("memorising") / "run"
    return Job(out_dir, one_batch, lr=0.3, batch=32, separation=0.2, **LOSSES).epochs(14).trial()


def test_overfit(memorising):
    first = firings("Overfit", memorising)[0]
    assert memorising.mode(first.step) is tevent.modes.EVAL
    assert first.value > first.threshold == 0.1
    assert steps_of("Overfit:start_step=100,patience=0", memorising) == list(range(107, 168, 12))


def test_overtraining(memorising):
    assert any("in 10 validations" in f.message for f in firings("Overtraining", memorising))


def test_similar_across_runs(tmp_path):
    def run(name, fault=None):
        return Job(tmp_path / name, fault, **WEIGHTS).train(4).trial()

    base, twin = run("base"), run("twin")
    other = run("other", at_step(2, lambda job: job.model.b1.fc.weight[3, 3].add_(1e-4)))
    assert firings(SimilarAcrossRuns(other_trials=[twin]), base) == []
    first = firings(f"SimilarAcrossRuns:other_trials={twin.path},{other.path}", base)[0]
    assert (first.step, first.tensor) == (2, "Net_b1.fc.weight")
    assert first.value == pytest.approx(1e-4, 0.01)


def test_stalled_training(out_dir):
    trial = Job(out_dir, at_step(2, lambda job: time.sleep(0.3)), **LOSSES).train(3).trial()
    (firing,) = (f for f in firings("StalledTrainingRule:threshold=0.25", trial) if f.step == 2)
    assert firing.value > firing.threshold == 0.25


def test_check_input_images(out_dir):
    job = Job(out_dir, lambda job: job.inputs.add_(0.5), **STATISTICS)
    (firing,) = firings("CheckInputImages:regex=Net_input_0", job.train(8).trial())
    assert (firing.step, firing.value) == (7, pytest.approx(0.5, abs=0.1))


def test_class_imbalance(out_dir):
    def mostly_one_class(job):
        job.labels[8:], job.inputs[8:] = 0, job.centres[0]

    found = firings("ClassImbalance", Job(out_dir, mostly_one_class, **LOSSES).train(24).trial())
    assert (found[0].step, found[0].tensor, found[0].threshold) == (7, "labels", 10)
    assert {(firing.tensor, firing.threshold) for firing in found} == {
        ("labels", 10),
        ("predictions", 0.7),
    }


@pytest.mark.parametrize("mislabelled", [False, True])
def test_confusion(out_dir, mislabelled):
    job = Job(out_dir, separation=2, lr=0.2, **LOSSES).train(30)
    if mislabelled:
        job.fault = lambda job: job.labels.masked_fill_(job.labels == 1, 2)
    job.train(5).hook.close()
    found = firings("Confusion", tevent.create_trial(out_dir, range_steps=(20, None)))
    assert bool(found) is mislabelled
    assert all("of class 2" in f.message and "for class 1" in f.message for f in found[:1])


def test_spikes_at_a_corrupt_batch(out_dir):
    def corrupt(job):
        job.labels = (job.labels + 1) % CLASSES
        job.inputs *= 30

    job = Job(out_dir, at_step(40, corrupt), activations=["relu"] * 2, **GRADIENTS)
    trial = job.train(41).trial()
    (loss,), (gradient,) = firings("LossSpike", trial), firings("GradientSpike", trial)
    assert loss.value == trial.tensor(loss.tensor).value(40) > loss.threshold
    norms = trial.events("^gradient", steps=40, columns=["name", "l2"]).to_pydict()
    assert gradient.value == pytest.approx(math.hypot(*norms["l2"]))
    assert gradient.tensor == max(zip(norms["l2"], norms["name"], strict=True))[1]
    assert {firing.rule for firing in default_firings(trial)} == {"LossSpike", "GradientSpike"}


@pytest.mark.parametrize("drifts", [False, True])
def test_replica_mismatch(out_dir, monkeypatch, drifts):
    """Three workers average their gradients, and one of them may miss an exchange."""
    monkeypatch.setenv("WORLD_SIZE", "3")
    jobs, digests = [], tevent.ReductionConfig(digest=True)
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        jobs.append(Job(out_dir, include_workers="all", reduction_config=digests, **WEIGHTS))
        jobs[-1].hook.begin_step()
    for step in range(4):
        for job in jobs:
            if step:
                job.hook.begin_step()
            job.optimizer.zero_grad()
            job.inputs, job.labels = job.draw()
            job.forward().backward()
        for replicas in zip(*(job.model.parameters() for job in jobs), strict=True):
            mean = torch.stack([replica.grad for replica in replicas]).mean(0)
            for replica in replicas[drifts and step == 2 :]:
                replica.grad = mean.clone()
        for job in jobs:
            job.optimizer.step()
    trial = [job.trial() for job in jobs][-1]
    found = firings("ReplicaMismatch", trial)
    assert {(f.step, f.worker, f.value) for f in found} == (
        {(3, "worker_0", 2)} if drifts else set()
    )


class Scaled(Job):
    def update(self):
        self.scaler.scale(self.forward()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


class ScaledByHand(Job):
    """No hook can see this scaler."""

    def update(self):
        self.forward().backward()
        if all(parameter.grad.isfinite().all() for parameter in self.model.parameters()):
            self.optimizer.step()


def scaled_run(out_dir, overflows, scaler, steps=30):
    job = (ScaledByHand if scaler == "by hand" else Scaled)(out_dir, **GRADIENTS)
    job.scaler = torch.amp.GradScaler("cpu")
    job.model.head.weight.register_hook(lambda g: g * math.inf if job.step in overflows else g)
    if scaler == "registered":
        job.hook.register_optimizer(job.optimizer, job.scaler)
    return job.train(steps).trial()


@pytest.mark.parametrize("scaler", ["registered", "found", "by hand"])
def test_a_scalers_overflows_are_not_blamed(out_dir, scaler):
    trial = scaled_run(out_dir, {0, 1, 2, 3, 20}, scaler)
    assert default_firings(trial) == []
    assert steps_of("ExplodingTensor", trial) == ([0, 1, 2, 3, 20] if scaler == "by hand" else [])


@pytest.mark.parametrize(("scaler", "first"), [("registered", 22), ("found", 22), ("by hand", 5)])
def test_overflows_that_never_end_are_blamed(out_dir, scaler, first):
    trial = scaled_run(out_dir, range(5, 99), scaler)
    assert steps_of(DEFAULT_RULES[0], trial) == list(range(first, 30))


def test_the_default_set_is_quiet_on_healthy_training(healthy):
    assert default_firings(healthy) == []


@pytest.mark.parametrize(
    ("batch", "separation", "lr"), [(2, 0.6, 0.02), (8, 1.2, 0.05), (64, 3, 0.3)], ids=str
)
def test_the_default_set_is_quiet_on_noisy_and_on_converged_losses(out_dir, batch, separation, lr):
    job = Job(out_dir, batch=batch, separation=separation, lr=lr, **GRADIENTS)
    assert default_firings(job.train(600).trial()) == []


def test_the_default_set_is_quiet_on_masked_attention(out_dir):
    """Its key's bias has no gradient, and at first nor has anything before the zeroed head."""
    torch.manual_seed(0)
    nn, mask = torch.nn, torch.nn.Transformer.generate_square_subsequent_mask(5)

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
            self.softmax = nn.Softmax(-1)
            nn.init.zeros_(self.head.weight)

        def forward(self, x, mask):
            return self.head(self.softmax(self.query(x) @ self.key(x).mT + mask) @ x)

    model = Attention()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    every_step = tevent.SaveConfig(save_interval=1)
    with tevent.pytorch.Hook(out_dir, save_config=every_step, save_all=True) as hook:
        hook.register_module(model)
        for x in torch.randn(15, 16, 5, 8):
            optimizer.zero_grad()
            (model(x, mask) - x).square().mean().backward()
            optimizer.step()
    trial = tevent.create_trial(out_dir)
    assert default_firings(trial) == firings("ExplodingTensor", trial) == []
    assert steps_of("ExplodingTensor:tensor_regex=softmax_input", trial) == list(range(15))
    assert steps_of("VanishingGradient", trial) == list(range(15))


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("VanishingGradient", 'add "gradients" to include_collections'),
        ("GradientSpike", 'add "gradients" to include_collections'),
        ("PoorWeightInitialization", "relu_input.*gradients"),
        ("WeightUpdateRatio", 'save "updates" too, or keep the values'),
        ("AllZero:collection_names=biases", '"biases" has been saved; add it'),
        ("AllZero:collection_names=wieghts", "did you mean 'weights'"),
        ("DeadRelu", "no saved tensor matches '.*relu_output'"),
        ("UnchangedTensor:collection_names=weights", "save_raw_tensor=True"),
        ("LossSpike", "more than 10 saved steps"),
        ("LossNotDecreasing:mode=eval", "two steps of mode EVAL"),
        ("Overfit", "modes.EVAL"),
        ("ReplicaMismatch", "the job had one worker"),
        ("Confusion", "cannot settle labels"),
        ("ClassImbalance", "cannot settle labels"),
    ],
)
def test_a_rule_without_its_data_says_what_to_save(sparse, spec, advice):
    with pytest.raises(InsufficientInformationForRuleInvocation, match=advice):
        firings(spec, sparse)


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    out_dir = tmp_path_factory.mktemp("sparse") / "run"
    return Job(out_dir, lr=0, **WEIGHTS, **STATISTICS).train(4).trial()


def test_inside_training_the_verdicts_are_those_on_the_stored_run(out_dir):
    def fault(job):
        if job.step == 14:
            job.model.b1.fc.bias.fill_(-50)
        if job.step == 25:
            job.model.head.bias[0] = math.inf

    specs = [spec for spec in QUIET if spec != "StalledTrainingRule"]
    rules = [tevent.rules._specs.rule_from(spec, None) for spec in specs]
    trial = Job(out_dir, fault, rules=rules).epochs(3).trial()
    stored = [firing for spec in specs for firing in firings(spec, trial)]
    assert len({firing.rule for firing in stored}) >= 8
    assert sorted(map(repr, trial.firings())) == sorted(map(repr, stored))
