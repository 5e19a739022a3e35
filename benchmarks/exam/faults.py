"""The faults. Each changes a script as a real mistake would, and returns the right answer."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.exam import healthy
from benchmarks.exam.cases import Answer, case
from benchmarks.exam.criteria import clearly_above, first, overfitted, spiked, worse
from benchmarks.exam.script import Curves, Script
from benchmarks.exam.subject import Subject
from benchmarks.exam.surgery import deepen, norm, own_rate, weights
from benchmarks.exam.tasks import Batch

fault = partial(case, True)
FLOAT16_MAX = torch.finfo(torch.float16).max


def has_modes(subject: Subject) -> bool:
    return subject.has(nn.Dropout) or healthy.has_batch_norm(subject)


def worse_or_spiked(onset: int) -> Callable[[Curves, Curves], bool]:
    return lambda run, twin: worse(run, twin) or spiked(run, twin, onset)


def owners(s: Script, chosen: Callable[[nn.Parameter], bool]) -> list[str]:
    paths = {name.rpartition(".")[0] for name, p in s.model.named_parameters() if chosen(p)}
    return sorted(paths - {""})


# The loop


@fault()
def no_zero_grad(s: Script) -> Answer:
    s.clears_until = onset = s.start_or_midway()
    return Answer("gradients_not_cleared", onset)


@fault()
def no_optimizer_step(s: Script) -> Answer:
    s.updates_until = onset = s.start_or_midway()
    return Answer("no_update", onset)


@fault()
def optimizer_of_a_copy(s: Script) -> Answer:
    s.groups = lambda: [{"params": list(copy.deepcopy(s.model).parameters())}]
    return Answer("not_in_optimizer no_update")


@fault()
def layers_left_out(s: Script) -> Answer:
    layers = s.subject.layers
    count = s.random.randint(1, len(layers) // 2 + 1)
    paths = s.random.choice([layers[:count], layers[-count:]])
    missing = {p for path in paths for p in s.layer(path).parameters()}
    s.groups = lambda: [{"params": [p for p in s.parameters() if p not in missing]}]
    return Answer("not_in_optimizer", 0, paths)


@fault()
def layer_replaced(s: Script) -> Answer:
    onset, path = s.start_or_midway(), s.random.choice([s.head, s.subject.layers[0]])
    new = copy.deepcopy(s.layer(path))
    new.reset_parameters()
    old = s.parameters()
    s.groups = lambda: [{"params": old}]
    if onset:
        s.before_step = lambda: s.step == onset and s.model.set_submodule(path, new)
    else:
        s.model.set_submodule(path, new)
    return Answer("not_in_optimizer", onset, [path], harmed=worse_or_spiked(onset))


@fault()
def detached(s: Script) -> Answer:
    onset, cut = s.start_or_midway(), s.random.choice(s.subject.cuts)
    s.layer(cut).register_forward_pre_hook(lambda _, x: x[0].detach() if s.step >= onset else None)
    s.step = onset
    s.model.eval()
    s.loss(s.task.x[:4], s.task.y[:4]).backward()
    cut_off = owners(s, lambda parameter: parameter.grad is None)
    s.model.zero_grad()
    return Answer("detached", onset, [*cut_off, cut])


def much_dropout(s: Script) -> None:
    for module in s.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.4


def little_data(s: Script) -> None:
    """So little that dropout matters."""
    much_dropout(s)
    rows = 9 * s.batch
    s.task, s.steps = replace(s.task, x=s.task.x[:rows], y=s.task.y[:rows]), s.steps * 3 // 2


@fault(fits=has_modes, setting=little_data)
def left_in_eval_mode(s: Script) -> Answer:
    """No `train()` after the first validation, or none after loading the model."""
    s.validates, onset = True, s.random.choice([0, s.validate_every, s.validate_every])
    s.train_mode = lambda: None
    s.model.train(onset > 0)
    return Answer("trained_in_eval_mode", onset)


@fault(fits=has_modes, setting=much_dropout)
def no_eval_mode(s: Script) -> Answer:
    """Harmed if the last validation loss that it reports is 3% off the twin's."""
    s.validates, s.eval_mode = True, lambda: None
    return Answer(
        "validated_in_training_mode",
        s.validate_every,
        harmed=lambda run, twin: abs(run.validation[s.steps] / twin.final - 1) > 0.03,
    )


# The optimizer


@fault()
def rate_too_high(s: Script) -> Answer:
    s.rate *= (factor := s.log_uniform(20, 300))
    return Answer("learning_rate_too_high", if_diverged="divergence", detail=f"x{factor:.0f}")


@fault()
def rate_jumps(s: Script) -> Answer:
    """As when a schedule is lost on resuming."""
    onset, factor = s.midway(0.3, 0.7), s.log_uniform(20, 200)
    s.schedule = lambda step: factor if step >= onset else 1
    kinds = "learning_rate_too_high"
    return Answer(kinds, onset, if_diverged="divergence", detail=f"x{factor:.0f}")


@fault()
def rate_decays_early(s: Script) -> Answer:
    """A schedule meant for epochs, stepped at each batch. Fair from a tenth to a 10,000th."""
    n = s.midway(0.08, 0.25)
    s.schedule = s.random.choice(
        [lambda t: max(0, 1 - t / n), lambda t: 0.1 ** (2 * t // n), lambda t: 0.01 ** (t / n)]
    )
    start, end = (first((s.schedule(t) <= x for t in range(s.steps)), s.steps) for x in (0.1, 1e-4))
    return Answer("learning_rate_zero", window=lambda run: (start, end))


@fault()
def weight_decay(s: Script) -> Answer:
    """Fair until the weights have lost half their norm."""
    coupled = type(s.make_optimizers()[0]) in (torch.optim.Adam, torch.optim.RMSprop)
    decay = s.log_uniform(0.1, 2) if coupled else s.log_uniform(0.015, 0.08) / s.rate
    s.groups = lambda: [{"params": s.parameters(), "weight_decay": decay}]
    s.probe = partial(norm, weights(s.model))
    half = s.probe() / 2
    return Answer(
        "weight_decay_too_high",
        window=lambda run: (0, first((x < half for x in run.probe), s.steps)),
        detail=f"{decay:.2g}",
    )


def small_rate(s: Script) -> None:
    """Small steps from a pretrained model."""
    healthy.pretrained(s)
    s.make_optimizers = lambda: [torch.optim.AdamW(s.parameters(), lr=1.5e-4)]


@fault(setting=small_rate)
def bfloat16_weights(s: Script) -> Answer:
    s.dtype = torch.bfloat16
    s.model.bfloat16()
    return Answer("updates_lost")


def root_of_zero(output: Tensor) -> Tensor:
    """A distance of 0, whose gradient is NaN."""
    return (output - output.detach()).square().sum().sqrt()


def float16(s: Script) -> None:
    s.autocast, s.scaler = torch.float16, torch.amp.GradScaler("cpu", init_scale=2.0**12)


@fault(fits=healthy.autocasts, setting=float16)
def scale_collapses(s: Script) -> Answer:
    """Some or all gradients are NaN at any scale. Fair until the scale is below 1."""
    onset, share = s.midway(0.05, 0.3), s.random.choice([1, 1, 0.6])
    s.penalty = lambda y: root_of_zero(y) if s.step >= onset and s.random.random() < share else 0
    s.probe = s.scaler.get_scale
    return Answer(
        "loss_scale_collapsed nonfinite",
        window=lambda run: (onset, first((scale < 1 for scale in run.probe), s.steps)),
    )


# The model


@fault(fits=lambda subject: subject.rectified)
def dead_units(s: Script) -> Answer:
    path, share = s.random.choice(s.subject.rectified), s.random.choice([0.85, 0.92, 1])
    bias = s.layer(path).bias.data
    bias[: round(share * len(bias))] = -s.random.uniform(4, 10)
    return Answer("dead_units bad_initialization", 0, [path], detail=f"{share:.0%}")


@fault(fits=lambda subject: subject.squashed)
def saturated_units(s: Script) -> Answer:
    path, size = s.random.choice(s.subject.squashed), s.random.uniform(4, 12)
    for name, parameter in s.layer(path).named_parameters():
        if "bias" in name:
            parameter.data += size * torch.randn_like(parameter).sign()
    return Answer("saturated_units bad_initialization", 0, [path], detail=f"biases of {size:.0f}")


@fault()
def vanishing_gradients(s: Script) -> Answer:
    """A deep plain stack of sigmoids, or of layers that are all too small."""
    activation, gain = s.random.choice([(nn.Sigmoid, 1), (nn.Sigmoid, 1), (nn.Tanh, 0.25)])
    stack = deepen(s, activation, gain, s.random.randint(7, 12))
    kinds = "vanishing_gradients" + " bad_initialization" * (gain != 1)
    below = owners(s, lambda p: all(p is not q for q in s.layer(s.head).parameters()))
    return Answer(kinds, 0, [*below, *stack], detail=activation.__name__)


@fault(setting=healthy.deep)
def exploding_gradients(s: Script) -> Answer:
    """Every layer of a deep stack is too large."""
    factor, stack = s.random.uniform(3, 6), s.head.rpartition(".")[0]
    for weight in weights(s.layer(stack))[:-1]:
        weight.data *= factor
    modules = [*owners(s, lambda parameter: True), stack]
    return Answer("exploding_gradients bad_initialization", 0, modules, detail=f"x{factor:.1f}")


@fault()
def layer_too_large(s: Script) -> Answer:
    path, factor = s.random.choice(s.subject.layers), s.log_uniform(20, 300)
    for weight in weights(s.layer(path)):
        weight.data *= factor
    kinds = "bad_initialization" + " saturated_units" * (path in s.subject.squashed)
    return Answer(kinds, 0, [path], detail=f"x{factor:.0f}")


@fault()
def constant_layer(s: Script) -> Answer:
    path, value = s.random.choice(s.subject.layers[:-1]), s.random.choice([0, 0.5, 1])
    for parameter in s.layer(path).parameters():
        nn.init.constant_(parameter, value if parameter.ndim > 1 else 0)
    kinds = "bad_initialization" + " dead_units" * (value == 0 and path in s.subject.rectified)
    return Answer(kinds, 0, [path], detail=f"all {value}")


@fault(fits=healthy.classifies)
def double_softmax(s: Script) -> Answer:
    """Harm is judged on the probabilities, as if the second softmax were not there."""
    if s.random.random() < 0.5:
        s.model.set_submodule(s.head, nn.Sequential(s.layer(s.head), nn.Softmax(-1)))
    else:
        s.model.register_forward_hook(lambda _, x, output: output.softmax(-1))
    s.to_scores = lambda probabilities: probabilities.clamp_min(1e-30).log()
    return Answer("double_softmax")


@fault(fits=lambda subject: subject.regression)
def loss_broadcast(s: Script) -> Answer:
    criterion = s.criterion
    s.criterion = lambda output, y: criterion(output, y[:, 0])
    return Answer("loss_broadcast")


@fault(fits=lambda subject: subject.attention)
def attention_grows(s: Script) -> Answer:
    """One block's queries and keys take ever larger steps. Fair until its logits are 100-fold."""
    names, onset = s.random.choice(s.subject.attention), s.midway(0, 0.2)
    chosen, factor = [s.model.get_parameter(name) for name in names], s.log_uniform(100, 400)
    own_rate(s, chosen, lambda step: 1 + factor * max(0, step - onset) / s.steps)
    start = norm(chosen)
    s.probe = lambda: (norm(chosen) / start) ** 2
    return Answer(
        "growing_attention_logits learning_rate_too_high",
        modules=[name.rpartition(".")[0] for name in names],
        harmed=lambda run, twin: worse(run, twin) and run.probe[-1] > 10,
        window=lambda run: (onset, first((x > 100 for x in run.probe), s.steps)),
    )


@fault(fits=lambda subject: subject.normed, setting=float16)
def nearing_overflow(s: Script) -> Answer:
    """An output grows behind a norm. Harmed above a quarter of the limit; fair until then."""
    path, onset = s.random.choice(s.subject.normed), s.midway(0, 0.3)
    growth, cap = 3e4 ** (1 / s.midway(0.4, 0.6)), s.random.uniform(0.4, 0.7) * FLOAT16_MAX
    gain, peak = 1.0, 0.0

    def amplify(layer: nn.Module, _: object, output: Tensor) -> Tensor:
        nonlocal gain, peak
        output = (output.float() * gain).to(output.dtype)
        if layer.training:
            peak = output.detach().abs().max().item()
            gain *= min(growth, cap / peak) if s.step >= onset and peak < FLOAT16_MAX else 1
        return output

    s.layer(path).register_forward_hook(amplify)
    s.probe = lambda: peak / FLOAT16_MAX
    return Answer(
        "near_overflow",
        modules=[path],
        harmed=lambda run, twin: max(run.probe) > 0.25,
        window=lambda run: (onset, first((x > 0.5 for x in run.probe), s.steps)),
        if_diverged="nonfinite",
    )


# The data


@fault(fits=healthy.takes_floats)
def raw_inputs(s: Script) -> Answer:
    """All features in raw units, or only one."""
    scale, offset = torch.tensor(s.log_uniform(30, 500)), s.random.choice([0, 2, 5])
    if s.random.random() < 0.3:
        scale = torch.where(torch.arange(s.task.x.shape[-1]) == 1, 10 * scale, 1)
    x, val_x = ((x + offset * (scale > 1)) * scale for x in (s.task.x, s.task.val_x))
    s.task = replace(s.task, x=x, val_x=val_x)
    return Answer("inputs_not_normalized", detail=f"x{scale.max():.0f}")


@fault(fits=healthy.takes_floats)
def raw_inputs_later(s: Script) -> Answer:
    """The later shards were not normalised."""
    onset, scale = s.midway(0.3, 0.7), s.log_uniform(20, 255)
    s.feed = lambda b: ((b[0] + 2) * scale, b[1]) if s.step >= onset else b
    return Answer("inputs_not_normalized", onset, detail=f"x{scale:.0f}")


@fault()
def corrupt_batch(s: Script) -> Answer:
    onset, size = s.midway(0.3, 0.85), s.log_uniform(1e2, 1e4)
    ways = ["garbage", "sentinels", "nan"] + ["labels"] * s.subject.regression
    way = s.random.choice(ways if healthy.takes_floats(s.subject) else ["zeros"])

    def corrupt(x: Tensor, y: Tensor) -> Batch:
        if way == "labels":
            return x, y * size
        if way == "zeros":
            return torch.zeros_like(x), y
        if way == "garbage":
            return size * torch.randn_like(x), y
        return x.masked_fill(torch.rand_like(x) < 0.1, torch.nan if way == "nan" else -9999), y

    s.feed = lambda batch: corrupt(*batch) if s.step == onset else batch
    kinds = "corrupt_batch" + {"nan": " nonfinite", "labels": " loss_spike"}.get(way, "")
    return Answer(kinds, onset, harmed=worse_or_spiked(onset), detail=way)


@fault()
def repeated_batch(s: Script) -> Answer:
    """`next(iter(loader))` within the loop, or a loader that is stuck on a few batches."""
    onset, period = s.start_or_midway(), s.random.choice([1, 1, 1, 2, 4])
    rows = [slice(i * s.batch, (i + 1) * s.batch) for i in range(period)]
    stuck = itertools.cycle([(s.task.x[chosen], s.task.y[chosen]) for chosen in rows])
    s.feed = lambda batch: next(stuck) if s.step >= onset else batch
    return Answer("repeated_batch", onset, detail=f"{period} in turn")


@fault()
def shuffled_labels(s: Script) -> Answer:
    """Inputs and labels were shuffled apart. Any step is fair."""
    s.task = replace(s.task, y=s.task.y[torch.randperm(len(s.task.y))])
    return Answer("no_progress", window=lambda run: (0, s.steps))


# The course of the run


@fault()
def rate_spike(s: Script) -> Answer:
    onset, length, factor = s.midway(0.4, 0.8), s.random.randint(1, 4), s.log_uniform(30, 150)
    s.schedule = lambda step: factor if onset <= step < onset + length else 1
    return Answer(
        "loss_spike learning_rate_too_high",
        onset,
        harmed=lambda run, twin: spiked(run, twin, onset),
        if_diverged="divergence",
        detail=f"x{factor:.0f} for {length}",
    )


@fault()
def one_layer_runs_away(s: Script) -> Answer:
    """One group's rate jumps, so that layer moves first."""
    path, onset = s.random.choice(s.subject.layers), s.midway(0.3, 0.7)
    factor = s.log_uniform(100, 1000)
    own_rate(s, list(s.layer(path).parameters()), lambda step: factor if step >= onset else 1)
    kinds = "divergence loss_spike learning_rate_too_high"
    return Answer(kinds, onset, [path], harmed=worse_or_spiked(onset), detail=f"x{factor:.0f}")


@fault()
def endless_warm_up(s: Script) -> Answer:
    """The rate grows without end. Fair until the loss is clearly above its best for good."""
    onset, factor = s.midway(0.2, 0.4), s.log_uniform(300, 3000)
    s.schedule = lambda step: factor ** (max(0, step - onset) / (s.steps - onset))

    def window(run: Curves) -> tuple[int, int]:
        means = torch.tensor(run.train).unfold(0, 10, 1).mean(1).nan_to_num(torch.inf).tolist()
        fine = [
            t for t, x in enumerate(means) if not clearly_above(x, 1.5 * min(means), run.chance)
        ]
        return onset, max(onset, fine[-1] + 10)

    return Answer("divergence learning_rate_too_high", window=window)


@fault()
def overfitting(s: Script) -> Answer:
    """Little data. Fair from the validation before the best to the first that is clearly worse."""
    rows = s.random.randint(3, 6) * s.batch
    s.task = replace(s.task, x=s.task.x[:rows], y=s.task.y[:rows])
    s.validates, s.steps = True, 400

    def window(run: Curves) -> tuple[int, int]:
        best, low = min(run.validation.items(), key=lambda item: item[1])
        above = (
            t for t, x in run.validation.items() if t > best and clearly_above(x, low, run.chance)
        )
        return best - s.validate_every, next(above)

    return Answer(
        "overfitting",
        harmed=lambda run, twin: worse(run, twin) and overfitted(run),
        window=window,
        detail=f"{rows} rows",
    )


@fault()
def weight_overwritten(s: Script) -> Answer:
    """Other code resets, rescales or perturbs a layer between two steps."""
    path, onset = s.random.choice(s.subject.layers), s.midway(0.4, 0.9)
    way = s.random.choice(["reset", "rescaled", "perturbed"])
    changes = [(weight.data, weight.data.clone()) for weight in weights(s.layer(path))]

    def overwrite() -> None:
        for weight, initial in changes if s.step == onset else ():
            if way == "reset":
                weight.copy_(initial.flip(0, 1))
            elif way == "rescaled":
                weight.mul_(6)
            else:
                weight.add_(2 * weight.std() * torch.randn_like(weight))

    s.before_step = overwrite
    return Answer("unexplained_change", onset, [path], harmed=worse_or_spiked(onset), detail=way)


@fault()
def nan_in_a_layer(s: Script) -> Answer:
    """A layer divides by zero, or takes the logarithm of a negative number."""
    paths = [p for p in s.subject.layers if not isinstance(s.layer(p), nn.RNNBase)]
    path = s.random.choice([p for p in paths if not isinstance(s.layer(p), nn.MultiheadAttention)])
    onset, broken = s.midway(0.1, 0.9), s.random.choice([torch.log, lambda y: y / y.relu()])
    s.layer(path).register_forward_hook(
        lambda layer, _, y: broken(y) if s.step == onset and layer.training else None
    )
    return Answer("nonfinite", onset, [path])


@fault()
def nan_gradient(s: Script) -> Answer:
    onset = s.midway(0.1, 0.9)
    s.penalty = lambda output: root_of_zero(output) if s.step == onset else 0
    return Answer("nonfinite", onset)


# Several ranks


def drifted(run: Curves, twin: Curves) -> bool:
    return not run.drift <= 0.01 and twin.drift == 0


@fault(ranks=3, setting=healthy.replicas)
def unsynchronized(s: Script) -> Answer:
    """The script calls the module within DDP, so no gradients are averaged."""
    onset, wrapped = s.start_or_midway(), s.forward
    s.forward = lambda x: (s.model if s.step >= onset else wrapped)(x)
    return Answer("replicas_differ", onset, harmed=drifted)


@fault(ranks=3, setting=healthy.replicas)
def one_rank_schedules(s: Script) -> Answer:
    """Only one rank lowers its rate."""
    onset, rank = s.midway(), s.random.randrange(3)
    s.schedule = lambda step: 0.1 if s.rank == rank and step >= onset else 1
    return Answer("replicas_differ odd_rank", onset, worker=f"worker_{rank}", harmed=drifted)


@fault(ranks=3, setting=healthy.replicas)
def one_rank_has_bad_data(s: Script) -> Answer:
    """Its inputs are raw, or its labels are out of order."""
    onset, rank = s.start_or_midway(), s.random.randrange(3)
    raw = healthy.takes_floats(s.subject) and s.random.random() < 0.5
    if s.rank == rank:
        s.feed = lambda b: (
            b if s.step < onset else (50 * b[0] + 100, b[1]) if raw else (b[0], b[1].roll(1, 0))
        )
    return Answer(
        "odd_rank" + " inputs_not_normalized" * raw,
        worker=f"worker_{rank}",
        # Wrong labels show only once the other ranks have learnt something.
        window=lambda run: (onset, onset if raw else max(onset, learnt(run))),
        detail="raw inputs" if raw else "wrong labels",
    )


def learnt(run: Curves) -> int:
    return next((t for t, x in run.validation.items() if x < 0.8 * run.chance), len(run.train))
