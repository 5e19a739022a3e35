"""All statistics of 256 MiB on one thread, and what a histogram adds to them."""

from __future__ import annotations

import functools
import timeit

import ml_dtypes
import numpy as np
import torch

from benchmarks.harness import Settings, in_turn, seconds
from benchmarks.recorders import seven_torch_ops
from benchmarks.results import Report, verify
from tevent._core.scan import summarize

IN_CACHE = 1 << 18  # elements
WORST = "the worst case, all binades"


def with_numpy(values: np.ndarray) -> tuple[object, ...]:
    magnitudes = np.abs(values)
    return (
        *(values.min(), values.max(), values.mean(), values.std(), np.linalg.norm(values)),
        *(magnitudes.min(), magnitudes.max(), magnitudes.mean()),
        *(np.isnan(values).sum(), np.isinf(values).sum(), np.count_nonzero(values)),
    )


def histogram_inputs(count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    normal = rng.standard_normal(count, np.float32)
    return {
        "normal float32": normal,
        "bfloat16 after a ReLU": np.maximum(normal, 0).astype(ml_dtypes.bfloat16),
        "normal float16": normal.astype(np.float16),
        "normal float64": normal.astype(np.float64),
        "gradients over 30 binades": normal * rng.lognormal(-9, 2, count).astype(np.float32),
        # No window of binades holds much, so nearly every element is counted singly.
        WORST: np.ldexp(normal, rng.integers(-145, 120, count, np.int32)),
    }


def add_histograms(report: Report, settings: Settings) -> None:
    inputs = histogram_inputs(IN_CACHE)
    for name, values in inputs.items():
        wide = values.astype(np.float64)
        keys = np.sign(wide).astype(int) * (np.frexp(wide)[1] + 1074)
        expected = dict(zip(*np.unique(keys, return_counts=True), strict=True))
        verify(
            summarize(values, True)["histogram"] == expected, f"the histogram of {name} is right"
        )

    for place, size, calls in (("in cache", 0, 10), ("from memory", 256 << 20, 1)):
        multiples = {}
        for name, values in inputs.items():
            repeats = settings.size(max(1, size // values.nbytes), 1)
            values = np.tile(values, repeats)
            # The worst case slows plain statistics too, which would flatter it.
            plain = np.tile(inputs["normal float32"], repeats) if name == WORST else values
            work = {
                "plain": functools.partial(summarize, plain),
                "histogram": functools.partial(summarize, values, True),
            }
            times = in_turn(
                {n: functools.partial(timeit.timeit, w, number=calls) for n, w in work.items()},
                settings.size(7 if size else 40, 1),
            )
            multiples[name] = np.divide(times["histogram"], times["plain"])
        figure = report.figure(f"With a histogram, {place}", "times plain statistics", multiples)
        for name in ("normal float32", "bfloat16 after a ReLU", WORST):
            most = 28 if name == WORST else 3  # 28 is what counting one by one costs
            report.target(f"histogram of {name}, {place}", figure[name], at_most=most)


def run(settings: Settings) -> Report:
    count = settings.size(64 << 20, 1 << 16)
    single = np.random.default_rng(0).standard_normal(count, np.float32)
    arrays = {
        "float32": single,
        "float16": single.astype(np.float16),
        "bfloat16": single.astype(ml_dtypes.bfloat16),
        "float64": single.astype(np.float64),
    }
    for name, values in arrays.items():
        wide, summary = values.astype(np.float64), summarize(values)
        verify(abs(summary["std"] / wide.std() - 1) < 1e-6, f"the {name} std is right")
        verify(summary["max"] == wide.max(), f"the {name} maximum is right")

    # The limit is the fastest of three ways to read that many bytes.
    tensor, ones = torch.from_numpy(single), np.ones(single.nbytes, np.uint8).tobytes()
    reads = {"memchr": lambda: ones.find(0), "np.max": single.max, "torch.sum": tensor.sum}
    work = {
        **{name: functools.partial(summarize, values) for name, values in arrays.items()},
        **reads,
        "NumPy": lambda: with_numpy(single),
        "PyTorch": lambda: seven_torch_ops(tensor),
    }
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    times = in_turn(
        {n: functools.partial(seconds, w) for n, w in work.items()}, settings.size(15, 1)
    )
    torch.set_num_threads(threads)

    fastest_read = min((times[name] for name in reads), key=np.median)
    rows = {"reading it once": fastest_read, "tevent": times["float32"]}
    rows |= {name: times[name] for name in ("PyTorch", "NumPy")}
    report = Report()
    rate = report.figure(
        "All statistics of float32",
        "GB/s",
        {name: single.nbytes / 1e9 / np.array(values) for name, values in rows.items()},
    )
    elements = report.figure(
        "tevent by dtype",
        "billion elements/s",
        {name: count / 1e9 / np.array(times[name]) for name in arrays},
    )
    report.target("share of the read rate", rate["tevent"] / rate["reading it once"], at_least=0.65)
    for name in ("float16", "bfloat16"):
        report.target(f"{name} / float32", elements[name] / elements["float32"], at_least=1)
    add_histograms(report, settings)
    return report
