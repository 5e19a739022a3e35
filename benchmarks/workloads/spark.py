"""Spark with its default memory aggregates 2 GB of kept tensors, one of them 512 MiB, and
diagnoses many runs."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from typing import Any

import numpy as np

import tevent
from benchmarks.harness import Settings, scratch, seconds
from benchmarks.results import Report, verify

STEPS, LAYERS = 12, 8
LARGE_ELEMENTS = (512 << 20) // 4
MANY_RUNS = 2000
_SUM = "aggregate(values, {}, (total, value) -> total + value) as total"

Totals = dict[str, tuple[int, float]]
"""By name, the number of elements in all steps, and their sum."""


def local_session() -> Any:
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    return (
        SparkSession.builder.master("local[2]")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )


def record(out_dir: str, large_elements: int) -> Totals:
    """One large tensor, and three times its bytes in small ones. Whole numbers add up exactly."""
    rng, totals = np.random.default_rng(0), {}
    with tevent.Hook(out_dir, save_config=tevent.SaveConfig(save_interval=1)) as hook:
        for step in range(STEPS):
            hook.begin_step()
            sizes = {f"layer{layer}": large_elements // 32 for layer in range(LAYERS)}
            for name, size in (sizes if step else {**sizes, "embedding": large_elements}).items():
                values = rng.integers(0, 100, size, np.int8).astype(np.float32)
                hook.save_tensor(name, values)
                count, total = totals.get(name, (0, 0.0))
                totals[name] = count + size, total + float(values.sum(dtype=np.float64))
    return totals


def _by_name(frame: Any) -> Totals:
    rows = frame.groupBy("name").sum("count", "total").collect()
    return {name: (count, total) for name, count, total in rows}


def with_tensors(spark: Any, run: str) -> Totals:
    import tevent.spark

    chunks = tevent.spark.tensors(spark, run)
    return _by_name(chunks.selectExpr("name", "size(values) as count", _SUM.format("0D")))


def with_map_tensors(spark: Any, run: str) -> Totals:
    import tevent.spark

    schema = "count long, total double"
    return _by_name(
        tevent.spark.map_tensors(spark, run, lambda a: (a.size, a.sum(dtype=np.float64)), schema)
    )


def with_trial(run: str) -> Totals:
    trial, totals = tevent.create_trial(run), {}
    for name in trial.tensor_names():
        arrays = map(trial.tensor(name).value, trial.tensor(name).steps())
        counts, sums = zip(*((a.size, a.sum(dtype=np.float64)) for a in arrays), strict=True)
        totals[name] = sum(counts), float(sum(sums))
    return totals


def parts_of_tensors(spark: Any, run: str, elements: int) -> dict[str, list[float]]:
    """Where the time of `tensors` goes: into bringing the values to the JVM, and into Spark's own
    sum, here of as many elements that are there already."""
    import tevent.spark

    sizes = tevent.spark.tensors(spark, run).selectExpr("sum(size(values))")
    chunks = spark.range(elements >> 17, numPartitions=4)
    chunks = chunks.selectExpr("id", f"array_repeat(1D, {1 << 17}) as values")
    sums = chunks.selectExpr(_SUM.format("double(id)")).selectExpr("sum(total)")
    return {
        "tensors, without the sum": [seconds(sizes.collect)],
        "the sum, without tevent": [seconds(sums.collect)],
    }


def many_runs(spark: Any, folder: str, count: int) -> dict[str, list[float]]:
    """Every tenth run has a spike in its loss."""
    import tevent.spark

    runs = [f"{folder}/many/{index}" for index in range(count)]
    for index, run in enumerate(runs):
        if index % 10 > 1:
            shutil.copytree(runs[1], run)
            continue
        with tevent.Hook(run) as hook:
            for step in range(200):
                hook.begin_step()
                hook.save_scalar("loss", 2 - step / 200 + 7 * (index % 10 == 0 and 90 <= step < 95))
    rows: list[Any] = []
    taken = seconds(lambda: rows.extend(tevent.spark.diagnose(spark, runs).collect()))
    expected = {str(index): "healthy" if index % 10 else "fired" for index in range(count)}
    verify({row.run: row.verdict for row in rows} == expected, "each run gets its verdict")
    return {"diagnose": [taken]}


def measure(spark: Any, folder: str, large_elements: int) -> dict[str, list[float]]:
    """A small run first warms each contender up."""
    contenders = {
        "tensors": functools.partial(with_tensors, spark),
        "map_tensors": functools.partial(with_map_tensors, spark),
        "Trial, in one process": with_trial,
    }
    times = {}
    for elements in dict.fromkeys([1 << 16, large_elements]):
        run = f"{folder}/{elements}"
        expected = record(run, elements)
        for name, add_up in contenders.items():
            found: Totals = {}
            times[name] = [seconds(lambda: found.update(add_up(run)))]  # noqa: B023
            verify(found == expected, f"{name} adds up every element once")
    return times | parts_of_tensors(spark, run, sum(count for count, _ in expected.values()))


def in_new_session(out: str | None, large_elements: int, runs: int) -> list[dict[str, list[float]]]:
    with local_session() as spark, scratch(out) as folder:
        heap = spark._jvm.Runtime.getRuntime().maxMemory()
        verify(heap <= 1 << 30, "Spark has its default heap of 1 GiB")
        return [measure(spark, folder, large_elements), many_runs(spark, folder, runs)]


def run(settings: Settings) -> Report:
    elements = settings.size(LARGE_ELEMENTS, 1 << 16)
    runs = settings.size(MANY_RUNS, 2)
    times, many = settings.run_in(
        None, in_new_session, out=settings.local_out, large_elements=elements, runs=runs
    )
    report = Report()
    report.figure(f"Add up {16 * elements >> 20} MiB of float32, on two cores", "s", times)
    report.figure(f"Diagnose {runs:,} runs of 200 steps, on two cores", "s", many)
    return report
