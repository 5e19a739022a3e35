"""Gluon's LeNet and ResNet-18, with everything reduced at every step."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from benchmarks import paired
from benchmarks.harness import Settings, scratch, seconds
from benchmarks.recorders import build_hook, hooked, open_trial, watched
from benchmarks.results import Report, estimate, verify

# The batch's shape, the percent that recording may add, and the seconds to measure for.
MODELS = {"LeNet": ((4, 1, 28, 28), 40, 15), "ResNet-18": ((8, 3, 64, 64), 8, 50)}
CONTROL = "bare again"


def build(model: str) -> Any:
    from mxnet import gluon, init

    if model == "ResNet-18":
        net = gluon.model_zoo.vision.resnet18_v1(classes=10)
    else:
        net = gluon.nn.HybridSequential()
        for channels, width in ((6, 5), (16, 3)):
            net.add(gluon.nn.Conv2D(channels, width, activation="relu"), gluon.nn.MaxPool2D(2, 2))
        net.add(gluon.nn.Flatten())
        net.add(*(gluon.nn.Dense(units, activation="relu") for units in (120, 84)))
        net.add(gluon.nn.Dense(10))
    net.initialize(init.Xavier())
    return net


class Training:
    def __init__(self, model: str) -> None:
        from mxnet import autograd, gluon, nd

        shape, self.steps, self._recording = MODELS[model][0], 0, autograd.record
        self.net, self.criterion = build(model), gluon.loss.SoftmaxCrossEntropyLoss()
        self._trainer = gluon.Trainer(self.net.collect_params(), "sgd", {"learning_rate": 0.001})
        self._images, self._labels = nd.random.normal(shape=shape), nd.arange(shape[0])

    def step(self) -> None:
        """As in most scripts, the engine may still be updating when the next step begins."""
        with self._recording():
            loss = self.criterion(self.net(self._images), self._labels)
        loss.backward()
        self._trainer.step(len(self._labels))
        self.loss, self.steps = loss.asnumpy(), self.steps + 1

    def register(self, hook: Any) -> None:
        hook.register_hook(self.net)
        hook.register_hook(self.criterion)


@contextlib.contextmanager
def bare(model: str) -> Iterator[paired.Job]:
    yield paired.Job(Training(model).step)


@contextlib.contextmanager
def recorded(model: str, library: str, out: str | None) -> Iterator[paired.Job]:
    from mxnet import nd

    training = Training(model)
    with hooked(library, "mxnet", training.step, out, save_all=True) as (hook, job):
        training.register(hook)
        close = job.finish

        def finish() -> None:
            job.once += seconds(nd.waitall)  # the rest of the last step, which is not the hook's
            close()

        job.finish = finish
        yield job
        trial, last = open_trial(library, hook.out_dir), training.steps - 1
        stored = trial.tensor(f"{training.criterion.name}_output_0").value(last)
        verify((stored == training.loss).all(), "the last loss is right")
        for name, parameter in training.net.collect_params().items():
            if parameter.grad_req != "null":
                norm = trial.tensor(f"gradient/{name}").reduction_value(last, "l2")
                actual = (parameter.grad().asnumpy().astype(float) ** 2).sum() ** 0.5
                bound = 1e-6 if library == "tevent" else 0.05  # smdebug's norm sums in float32
                verify(abs(norm - actual) <= bound * actual, f"the gradient of {name} is right")


@contextlib.contextmanager
def budgeted(model: str, out: str | None) -> Iterator[paired.Job]:
    from mxnet import nd

    training = Training(model)
    with watched(training.net, training.step, out) as job:
        close = job.finish

        def finish() -> None:
            job.once += seconds(nd.waitall)
            close()

        job.finish = finish
        yield job


def measure_watch(model: str, out: str | None, **comparison: Any) -> dict[str, Any]:
    """For the workload `budget`."""
    for module in "mxnet", "tevent._watch", "tevent.mxnet", "tevent.rules._run_check":
        importlib.import_module(module)
    sides = {"default": functools.partial(budgeted, model, out)}
    return paired.compare(functools.partial(bare, model), sides, **comparison)


def read_once(model: str, out: str | None) -> list[float]:
    """The limit: the seconds that one thread takes to read as many bytes as a step records."""
    training = Training(model)
    with scratch(out) as folder:
        with build_hook("tevent", "mxnet", f"{folder}/run", save_all=True) as hook:
            training.register(hook)
            training.step()
        elements = sum(open_trial("tevent", hook.out_dir).events()["numel"].to_pylist())
    ones = b"\1" * (4 * elements)
    return [seconds(lambda: ones.find(0)) for _ in range(15)]


def measure(model: str, library: str, out: str | None, allowed: float) -> dict[str, Any]:
    for module in "mxnet", f"{library}.mxnet", f"{library}.trials":
        importlib.import_module(module)
    sides = {library: functools.partial(recorded, model, library, out)}
    if library != "tevent":  # one round shows a cost of that size
        return {"costs": paired.compare(functools.partial(bare, model), sides, 1)}
    sides[CONTROL] = functools.partial(bare, model)
    costs = paired.compare(sides[CONTROL], sides, allowed, margin=0.5)
    return {"costs": costs, "read": read_once(model, out)}  # last, since it starts the engine


def run(settings: Settings) -> Report:
    report = Report()
    for model, (_, bound, allowed) in MODELS.items():
        arguments = {"model": model, "out": settings.local_out, "allowed": allowed}
        if not (own := settings.run_in("mxnet", measure, library="tevent", **arguments)):
            continue
        peer = settings.run_in("smdebug", measure, library="smdebug", **arguments)
        figure = report.costs(model, own["costs"] | (peer["costs"] if peer else {}))
        step = estimate(own["costs"]["tevent"]["bare"])[0]
        figure.samples["reading those bytes once"] = [100 * time / step for time in own["read"]]
        added, margin = figure["tevent"], figure.margin("tevent")
        report.target(f"{model}: % added", added, at_most=bound, margin=margin)
        if peer:
            share = added / figure["smdebug"]
            report.target(f"{model}: share of smdebug's added time", share, at_most=0.05)
    return report
