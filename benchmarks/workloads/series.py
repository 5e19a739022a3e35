"""Opening a run and reading one tensor's series, from 20,000 rows to 10 million."""

from __future__ import annotations

import os

from benchmarks.harness import Settings, in_turn, scratch, seconds
from benchmarks.process_memory import peak_megabytes, reset_peak
from benchmarks.recorders import open_trial
from benchmarks.results import Report, verify

NAME = "Weights_weight77"


def with_smdebug(steps: int, out: str | None) -> list[float]:
    from benchmarks.workloads.small_tensors import record

    def read() -> None:
        tensor = open_trial("smdebug", f"{folder}/run").tensor(NAME)
        values = [tensor.reduction_value(step, "mean") for step in tensor.steps()]
        verify(len(values) == steps, "smdebug read every step")

    with scratch(out) as folder:
        record("smdebug", f"{folder}/run", steps)
        os.environ["SMDEBUG_TRAINING_END_DELAY_REFRESH"] = "0"  # else it only sleeps for a second
        return in_turn({"read": lambda: 1000 * seconds(read)}, 3)["read"]


def query(out_dir: str, warm_up_dir: str, steps: int) -> dict[str, list[float]]:
    """Each query opens the run anew. Another run first warms the process up."""

    def series() -> None:
        found, _ = open_trial("tevent", out_dir).tensor(NAME).series("mean")
        verify(found.tolist() == list(range(steps)), "the series has every step")

    def one_step() -> None:
        rows = open_trial("tevent", out_dir).events(steps=steps // 2, columns=["name", "mean"])
        verify(rows.num_rows == 200, "the step has every tensor")

    open_trial("tevent", warm_up_dir).tensor(NAME).series("mean")
    before = reset_peak()
    series()
    memory = peak_megabytes() - before
    times = in_turn({w.__name__: lambda w=w: 1000 * seconds(w) for w in (series, one_step)}, 7)
    return {**times, "memory": [memory]}


def run(settings: Settings) -> Report:
    from benchmarks.workloads.small_tensors import TENSORS, record

    lengths = (3, 6, 9) if settings.smoke else (100, 5000, 50_000)
    results = {}
    with scratch(settings.local_out) as folder:
        record("tevent", f"{folder}/warm-up", 2)
        for steps in lengths:
            record("tevent", f"{folder}/{steps}", steps)
            folders = {"out_dir": f"{folder}/{steps}", "warm_up_dir": f"{folder}/warm-up"}
            results[f"{steps * TENSORS:,} rows"] = settings.run_in(
                None, query, **folders, steps=steps
            )
    peer = settings.run_in("smdebug", with_smdebug, steps=lengths[0], out=settings.local_out)

    report = Report()
    small, middle, large = results
    times = {"tevent": results[small]["series"], "smdebug": peer or []}
    side_by_side = report.figure(f"Open {small} and read one series", "ms", times)
    if peer:
        report.target("times faster", side_by_side["smdebug"] / side_by_side["tevent"], at_least=50)
    for key, title, unit, more_rows in (
        ("series", "Open and read one series", "ms", lengths[2] / lengths[1]),
        ("memory", "Memory for that", "MB", lengths[2] / lengths[1]),
        ("one_step", "Open and read one step's 200 rows", "ms", None),
    ):
        figure = report.figure(title, unit, {rows: found[key] for rows, found in results.items()})
        if more_rows and figure[middle]:
            growth = figure[large] / figure[middle]
            report.target(
                f"{key}: growth for {more_rows:g} times the rows", growth, at_most=more_rows
            )
    return report
