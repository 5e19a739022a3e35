"""Gluon's LeNet and ResNet-18, with everything reduced at every step."""

from __future__ import annotations

import statistics
from typing import Any

from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.recorders import build_hook, open_trial
from benchmarks.results import Report, verify

# The batch's shape, and the steps in a stretch.
MODELS = {"LeNet": ((4, 1, 28, 28), 50), "ResNet-18": ((8, 3, 64, 64), 4)}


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


def stretch(model: str, library: str | None, out: str | None) -> float:
    from mxnet import autograd, gluon, nd

    shape, steps = MODELS[model]
    net, loss_function = build(model), gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.001})
    images, labels = nd.random.normal(shape=shape), nd.arange(shape[0])
    losses = []

    def train(count: int) -> None:
        for _ in range(count):
            with autograd.record():
                loss = loss_function(net(images), labels)
            loss.backward()
            trainer.step(shape[0])
            losses.append(loss.asnumpy())
        nd.waitall()

    if library is None:
        train(1)
        return seconds(lambda: train(steps)) / steps
    with scratch(out) as folder:
        hook = build_hook(library, "mxnet", f"{folder}/run", save_all=True)
        hook.register_hook(net)
        hook.register_hook(loss_function)
        train(1)
        time = seconds(lambda: (train(steps), hook.close())) / steps

        trial = open_trial(library, f"{folder}/run")
        stored = trial.tensor(f"{loss_function.name}_output_0").value(steps)
        verify((stored == losses[-1]).all(), "the last loss is right")
        for name, parameter in net.collect_params().items():
            if parameter.grad_req != "null":
                norm = trial.tensor(f"gradient/{name}").reduction_value(steps, "l2")
                actual = (parameter.grad().asnumpy().astype(float) ** 2).sum() ** 0.5
                bound = 1e-6 if library == "tevent" else 0.05  # smdebug's norm sums in float32
                verify(abs(norm - actual) <= bound * actual, f"the gradient of {name} is right")
    return time


def measure(model: str, library: str, out: str | None, rounds: int) -> dict[str, list[float]]:
    contenders = {
        "plain": lambda: stretch(model, None, out),
        "recorded": lambda: stretch(model, library, out),
    }
    return in_turn(contenders, rounds)


def run(settings: Settings) -> Report:
    report = Report()
    for model in MODELS:
        added, plain = {}, []
        for library, environment, rounds in (("tevent", "mxnet", 7), ("smdebug", "smdebug", 2)):
            arguments = {"model": model, "library": library, "out": settings.local_out}
            if times := settings.run_in(environment, measure, **arguments, rounds=rounds):
                pairs = zip(times["recorded"], times["plain"], strict=True)
                added[library] = [1000 * (own - other) for own, other in pairs]
                plain += times["plain"]
        if added:
            title = f"Time added to a {model} step of {1000 * statistics.median(plain):.1f} ms"
            figure = report.figure(title, "ms", added)
        if len(added) == 2:
            share = figure["tevent"] / figure["smdebug"]
            report.target(f"{model}: share of smdebug's added time", share, at_most=0.05)
    return report
