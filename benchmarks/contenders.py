"""The ways to record a PyTorch model's training. Each is a side for `paired.compare`."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.harness import scratch
from benchmarks.models import Training
from benchmarks.paired import Job
from benchmarks.recorders import hooked, open_trial
from benchmarks.results import verify


def bare(training: Training, out: str) -> Iterator[Job]:
    yield Job(training.step)


def empty_hooks(training: Training, out: str) -> Iterator[Job]:
    """What PyTorch takes to call a recorder at all, wherever tevent has a hook."""
    for module in (*training.model.modules(), training.criterion):
        module.register_forward_pre_hook(lambda *_: None, with_kwargs=True)
        module.register_forward_hook(lambda *_: None)
    for parameter in training.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda _: None)
    training.optimizer.register_step_pre_hook(lambda *_: None)
    training.optimizer.register_step_post_hook(lambda *_: None)
    yield Job(training.step)


@contextlib.contextmanager
def _hooked(library: str, training: Training, out: str, **options: Any) -> Iterator[Any]:
    with hooked(library, "pytorch", training.step, out, **options) as (hook, job):
        hook.register_module(training.model)
        hook.register_loss(training.criterion)
        if library == "tevent":
            hook.register_optimizer(training.optimizer)
        yield hook, job


def _verify_gradients(training: Training, norm_of: Callable[[str], float], bound: float) -> None:
    for name, parameter in training.model.named_parameters():
        actual = parameter.grad.double().norm().item()
        verify(abs(norm_of(name) - actual) <= bound * actual, f"the gradient of {name} is right")


def statistics(training: Training, out: str, **options: Any) -> Iterator[Job]:
    with _hooked("tevent", training, out, save_all=True, **options) as (hook, job):
        yield job
        trial, model = open_trial("tevent", hook.out_dir), training.model
        last = trial.events(steps=training.steps - 1).to_pylist()
        each_step = Counter(trial.events(columns="step")["step"].to_pylist())
    verify(each_step == dict.fromkeys(range(training.steps), len(last)), "every step is whole")
    rows, kinds = {row["name"]: row for row in last}, Counter(row["kind"] for row in last)
    _verify_gradients(training, lambda n: rows[f"gradient/{type(model).__name__}_{n}"]["l2"], 1e-5)
    verify(rows["CrossEntropyLoss_output_0"]["max"] == training.loss.item(), "the loss is right")

    parameters, more = len(list(model.parameters())), "include_collections" in options
    counts = kinds["parameter"], kinds["update"], kinds["buffer"]
    wanted = parameters, more * parameters, more * len(list(model.buffers()))
    verify(counts == wanted, "each parameter, update and buffer has its row")
    # PyTorch's attention uses the weights of out_proj, and never calls it.
    leaves = [n for n, m in model.named_modules() if not [*m.children()] and "out_proj" not in n]
    verify(all(f"{name}_output_0" in rows for name in leaves), "each layer's output has its row")
    if "reduction_config" in options:
        for row in last:
            counted = sum(count for _, count in row["histogram"] or ())
            verify(counted == row["numel"] or row["kind"] in ("loss", "scalar"), "all is counted")


def unbudgeted(training: Training, out: str) -> Iterator[Job]:
    import tevent

    def build(library: str, framework: str, folder: str, **arguments: Any) -> Any:
        hook = tevent.watch(training.model, out_dir=folder, budget=None, **arguments)
        hook.session.after_end = lambda error: None  # the closing summary, which `budget` measures
        return hook

    with hooked("tevent", "pytorch", training.step, out, build=build) as (hook, job):
        yield job
        trial = open_trial("tevent", hook.out_dir)
        rows = trial.events(columns="kind")["kind"].to_pylist()
    wanted = training.steps * len(list(training.model.parameters()))
    verify(rows.count("gradient") == rows.count("update") == wanted, "every step is whole")


def histograms(training: Training, out: str) -> Iterator[Job]:
    from tevent import ReductionConfig

    return statistics(training, out, reduction_config=ReductionConfig(histogram=True))


def not_due(training: Training, out: str) -> Iterator[Job]:
    from tevent import SaveConfig

    never_again = SaveConfig(save_interval=10**9)
    with _hooked("tevent", training, out, save_all=True, save_config=never_again) as (hook, job):
        training.step()
        hook.flush()  # the first step is due
        yield job
        verify(hook.step == training.steps - 1, "the hook counted every step")
        names = open_trial("tevent", hook.out_dir).tensor_names(step=1)
        verify(all(name.startswith("scalar/") for name in names), "no tensor was due")


def smdebug(training: Training, out: str) -> Iterator[Job]:
    """Without the layers' inputs, since it raises on tokens and labels."""
    chosen = {
        "include_collections": ["weights", "biases", "gradients"],
        "include_regex": ["_output_"],
    }
    with _hooked("smdebug", training, out, **chosen) as (hook, job):
        yield job
        trial, prefix = open_trial("smdebug", hook.out_dir), type(training.model).__name__
        verify(trial.steps() == list(range(training.steps)), "smdebug stored every step")

        def norm_of(name: str) -> float:
            tensor = trial.tensor(f"gradient/{prefix}_{name}")
            return tensor.reduction_value(training.steps - 1, "l2")

        _verify_gradients(training, norm_of, 0.05)  # its norm sums in float32


def _parameters_and_gradients(training: Training) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in training.model.named_parameters():
        yield name, parameter.detach()
        yield f"gradient/{name}", parameter.grad


def foreach_norm(training: Training, out: str) -> Iterator[Job]:
    parameters, norms = list(training.model.parameters()), []

    def step() -> None:
        training.step()
        with torch.no_grad():
            tensors = parameters + [parameter.grad for parameter in parameters]
            norms.append(torch.stack(torch._foreach_norm(tensors)).tolist())

    yield Job(step)
    names = [name for name, _ in training.model.named_parameters()]
    _verify_gradients(training, dict(zip(names, norms[-1][len(names) :], strict=True)).get, 0.05)


def tensorboard(training: Training, out: str) -> Iterator[Job]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    def step() -> None:
        training.step()
        for name, tensor in _parameters_and_gradients(training):
            writer.add_histogram(name, tensor, training.steps)

    with scratch(out) as folder:
        with SummaryWriter(folder) as writer:
            yield Job(step, writer.flush)
        stored = EventAccumulator(folder, {"histograms": 0}).Reload()
    for name, tensor in _parameters_and_gradients(training):
        events = stored.Histograms(name)
        is_right = len(events) == training.steps and events[-1].histogram_value.max == tensor.max()
        verify(is_right, f"TensorBoard stored {name} at every step")


def wandb_watch(training: Training, out: str) -> Iterator[Job]:
    """Its seconds of ending a run are not charged, since its service keeps up with the steps."""
    import wandb

    def step() -> None:
        training.step()
        run.log({"loss": training.loss.item()})

    # Its service must stay in this group of processes, to be stopped with it between turns.
    popen = subprocess.Popen
    in_group = mock.patch(
        "subprocess.Popen", lambda *a, **k: popen(*a, **{**k, "start_new_session": False})
    )
    with scratch(out) as folder:
        folders = "DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR", "CACHE_DIR"
        os.environ.update({f"WANDB_{name}": folder for name in folders}, HOME=folder)
        quiet = dict.fromkeys(("x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
        with in_group:
            run = wandb.init(mode="offline", settings={"disable_git": True, **quiet})
        run.watch(training.model, log="all", log_freq=1)
        yield Job(step)
        run.finish()
        wandb.teardown()
        stored = next(Path(folder).glob("wandb/offline-*/*.wandb")).read_bytes()
    for name, _ in training.model.named_parameters():
        counts = (stored.count(f"{kind}/{name}".encode()) for kind in ("parameters", "gradients"))
        verify(min(counts) >= training.steps, f"wandb stored {name} at every step")


@dataclass(frozen=True)
class Contender:
    label: str
    record: Callable[[Training, str], Iterator[Job]]
    """Yields the job, and then verifies what was stored."""
    environment: str | None = None
    imports: tuple[str, ...] = ()
    """Loaded once, and not by each of its processes."""


_TEVENT = "tevent.pytorch", "tevent.trials"
CONTENDERS = {
    "control": Contender("bare again (the control)", bare),
    "empty_hooks": Contender("hooks that do nothing", empty_hooks),
    "statistics": Contender("tevent: statistics", statistics, imports=_TEVENT),
    "updates": Contender(
        "tevent: with updates and buffers",
        functools.partial(statistics, include_collections=["updates", "buffers"]),
        imports=_TEVENT,
    ),
    "watch": Contender("tevent: watch(budget=None)", unbudgeted, imports=_TEVENT),
    "histograms": Contender("tevent: with histograms", histograms, imports=_TEVENT),
    "not_due": Contender("tevent: not due", not_due, imports=_TEVENT),
    "foreach_norm": Contender("_foreach_norm by hand*", foreach_norm),
    "tensorboard": Contender(
        "TensorBoard histograms*", tensorboard, imports=("torch.utils.tensorboard",)
    ),
    "wandb": Contender("wandb.watch*", wandb_watch, "wandb", ("wandb",)),
    "smdebug": Contender("smdebug", smdebug, "smdebug", ("smdebug.pytorch", "smdebug.trials")),
}
