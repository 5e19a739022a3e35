"""What recording everything at every step adds to training.

tevent stores all statistics of each parameter, gradient, layer input and layer output. smdebug
stores seven, and no inputs. The peers marked * take only parameters and gradients: `_foreach_norm`
one norm, which it stores nowhere, and TensorBoard and wandb (offline) a histogram."""

from __future__ import annotations

import contextlib
import importlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import paired
from benchmarks.contenders import CONTENDERS, bare
from benchmarks.harness import Settings, scratch, seconds
from benchmarks.models import BFLOAT16, Training, batch_shape, emulates_bfloat16
from benchmarks.results import Report, estimate

SECONDS = 645

# The comparisons, and their shares of the time, which on two cores are about seconds. Most get
# enough for three rounds. Those with targets come last, and take all that is left.
PLAN = [
    ("mlp", ["smdebug"], 9),
    ("cnn", ["smdebug"], 17),
    ("transformer", ["smdebug"], 17),
    ("mlp", ["wandb"], 10),
    ("cnn", ["wandb"], 13),
    ("transformer", ["wandb"], 15),
    ("llama", ["wandb"], 15),
    ("mlp-bf16", ["statistics", "histograms"], 11),
    ("cnn-bf16", ["statistics", "histograms"], 25),
    ("transformer-bf16", ["statistics"], 30),
    ("llama-bf16", ["statistics"], 25),
    ("mlp", ["histograms", "foreach_norm", "tensorboard"], 13),
    ("cnn", ["histograms", "foreach_norm", "tensorboard"], 17),
    ("transformer", ["histograms", "foreach_norm", "tensorboard"], 25),
    ("llama", ["statistics", "updates", "histograms", "foreach_norm", "tensorboard"], 38),
    ("narrow", ["not_due"], 6),
    ("mlp", ["control", "empty_hooks", "not_due", "statistics", "updates", "watch"], 95),
    ("cnn", ["control", "statistics", "updates", "watch"], 110),
    ("transformer", ["control", "statistics", "updates", "watch"], 150),
]
TARGETS = {
    "mlp": {"statistics": 8, "updates": 12, "watch": 12},
    "cnn": {"statistics": 3, "updates": 5, "watch": 5},
    "transformer": {"statistics": 2, "updates": 4, "watch": 4},
}


def side(record: Callable[..., Iterator[paired.Job]], model: str, out: str, smoke: bool) -> Any:
    return lambda: contextlib.contextmanager(record)(Training(model, smoke), out)


def preload(model: str, *modules: str) -> None:
    """Imports what each fresh process would otherwise spend seconds on."""
    llama = ["transformers.models.llama.modeling_llama"] * model.startswith("llama")
    for module in ("torch._dynamo", *llama, *modules):
        importlib.import_module(module)


def read_once(model: str, smoke: bool) -> dict[str, list[float]]:
    """The limit: the percent of a step that it takes to sum the bytes of each recorded tensor, on
    PyTorch's threads, where the hook reads it. The cost of calling `sum` is taken off."""
    training, nothing = Training(model, smoke), torch.zeros(1)
    spent, size = defaultdict(float), defaultdict(int)

    def read(tensors: object, contender: str = "statistics") -> None:
        began = time.perf_counter()
        for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
            start = tensor.storage_offset() * tensor.itemsize
            memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            memory = memory[start // 4 * 4 :][: tensor.nbytes]
            words = memory[: len(memory) // 4 * 4].view(torch.float32)
            nothing.sum()
            spent[contender] += seconds(words.sum) - seconds(nothing.sum)
            size[contender] += words.nbytes
        spent["in all"] += time.perf_counter() - began

    for module in (*training.model.modules(), training.criterion):
        module.register_forward_pre_hook(lambda _, *inputs: read(inputs), with_kwargs=True)
        module.register_forward_hook(lambda _, __, output: read(output))
    parameters = list(training.model.parameters())
    training.optimizer.register_step_pre_hook(lambda *_: read([p.grad for p in parameters]))

    def step() -> None:
        read(parameters)
        read(list(training.model.buffers()), "updates")
        training.step()
        read(parameters, "updates")

    shares, began = defaultdict(list), time.monotonic()
    while training.steps < (2 if smoke else 6) or (not smoke and time.monotonic() - began < 0.3):
        spent.clear(), size.clear()
        percent = 100 / (seconds(step) - spent["in all"])
        first, more = size["statistics"] / 1e6, size["updates"] / 1e6
        shares[f"one read of those {first:.3g} MB"].append(spent["statistics"] * percent)
        shares[f"of {first + more:.3g} MB, with updates and buffers"].append(
            (spent["statistics"] + spent["updates"]) * percent
        )
    return {label: values[1:] for label, values in shares.items()}


def measure(
    plan: list[Any], deadline: float, limits: list[str], margin: float, out: str, smoke: bool
) -> dict[str, Any]:
    """Makes comparisons in one environment. Each has its share of the time that is left."""
    for model, names, _ in plan:
        preload(model, *(module for name in names for module in CONTENDERS[name].imports))
    costs = defaultdict(dict)
    for position, (model, names, share) in enumerate(plan):
        left = deadline - time.monotonic() - len(limits)  # a limit takes about a second
        allowed = max(left * share / sum(later for *_, later in plan[position:]), 1)
        sides = {name: side(CONTENDERS[name].record, model, out, smoke) for name in names}
        base = side(bare, model, out, smoke)
        costs[model] |= paired.compare(base, sides, 0 if smoke else allowed, margin)
    # These come last, since they start this process's threads.
    return {"costs": costs, "limits": {model: read_once(model, smoke) for model in limits}}


def chosen(settings: Settings) -> list[Any]:
    models = settings.models or list(TARGETS)
    if settings.contenders:
        groups = defaultdict(list)
        for name in dict.fromkeys(settings.contenders):
            groups[CONTENDERS[name].environment].append(name)
        rows = [(model, names, len(names) + 1) for model in models for names in groups.values()]
        # smdebug's environment, with its old NumPy, has no transformers.
        return [row for row in rows if not (row[0].startswith("llama") and "smdebug" in row[1])]
    if settings.smoke and not settings.models:
        return [("mlp", [name for name, c in CONTENDERS.items() if not c.environment], 1)]
    planned = [row for row in PLAN if not settings.models or row[0] in models]
    others = [model for model in models if all(row[0] != model for row in planned)]
    return planned + [(model, ["statistics"], 10) for model in others]


def run(settings: Settings) -> Report:
    plan = chosen(settings)
    deadline = time.monotonic() + (settings.seconds or SECONDS)
    costs, limits = defaultdict(dict), {}
    with scratch(settings.local_out) as out:
        for environment in ("smdebug", "wandb", None):
            own = [row for row in plan if CONTENDERS[row[1][0]].environment == environment]
            if not own:
                continue
            share = sum(row[2] for row in own) / sum(row[2] for row in plan)
            plan, now = [row for row in plan if row not in own], time.monotonic()
            found = settings.run_in(
                environment,
                measure,
                plan=own,
                deadline=now + share * (deadline - now),
                limits=[model for model, names, _ in own if "statistics" in names],
                margin=settings.margin,
                out=out,
                smoke=settings.smoke,
            ) or {"costs": {}, "limits": {}}
            limits |= found["limits"]
            for model, measured in found["costs"].items():
                costs[model] |= measured

    report = Report()
    for model, measured in costs.items():
        title = f"{model}, {'x'.join(map(str, batch_shape(model, settings.smoke)))}"
        if model.endswith(BFLOAT16) and emulates_bfloat16():
            title += ", emulated"
        labelled = {c.label: measured[name] for name, c in CONTENDERS.items() if name in measured}
        report.costs(title, labelled).samples |= limits.get(model, {})
        for name, bound in TARGETS.get(model, {}).items():
            if name in measured:
                value, margin = estimate(measured[name]["wall"])
                report.target(f"{model}: % added by {name}", value, at_most=bound, margin=margin)

    # A step that is not due reads no tensor, so narrow layers show its cost with far less noise.
    if "transformer" in costs and (narrow := costs.get("narrow", {}).get("not_due")):
        step = estimate([t for cost in costs["transformer"].values() for t in cost["bare"]])[0]
        pairs = zip(narrow["wall"], narrow["bare"], strict=True)
        value, margin = estimate([percent * own_step / step for percent, own_step in pairs])
        report.target("transformer: % added when not due", value, at_most=0.5, margin=margin)
    return report
