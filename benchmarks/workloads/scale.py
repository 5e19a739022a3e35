"""The usual questions at 1, 10 and 100 million rows, and after a month of merges."""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
from collections.abc import Callable
from unittest import mock

import tevent
from benchmarks.harness import ROOT, Settings, folder_bytes, in_turn, scratch, seconds
from benchmarks.long_runs import make_run, name_of
from benchmarks.process_memory import peak_megabytes
from benchmarks.results import Report, verify
from tests.s3.proxy import Proxy
from tests.s3.server import BUCKET, environment_for, s3_server

# The names, the files, and the steps in each.
RUNS = {
    "1M rows": (1000, 1, 1000),
    "10M rows": (1000, 10, 1000),
    "100M rows": (1000, 100, 1000),
    "8,640 files, 10M rows": (100, 8640, 12),
}
_SMOKE_RUNS = {"short": (9, 1, 4), "long": (9, 16, 4)}
_NAME = name_of(5)
QUESTIONS = ("latest step", "ls", "idle refresh", "series")


def question(name: str, run: str, steps: int) -> Callable[[], object]:
    """Each but the refresh opens the run anew."""

    def latest_step() -> None:
        trial = tevent.create_trial(run)
        rows = trial.events(steps=(last := trial.steps()[-1]))
        mean = trial.tensor(_NAME).reduction_value(last, "mean")
        verify(last == steps - 1 and mean in rows["mean"].to_pylist(), "the last step is read")

    def ls() -> None:
        from tevent.cli import main

        with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
            main(["ls", run])
        verify(f"{steps:,} saved" in out.getvalue(), "every step is listed")

    def series() -> None:
        found, _ = tevent.create_trial(run).tensor(_NAME).series("mean")
        verify(len(found) == steps, "the series has every step")

    if name == "idle refresh":
        trial = tevent.create_trial(run)
        return lambda: verify(trial.status == "running", "there is something to wait for")
    return {"latest step": latest_step, "ls": ls, "series": series}[name]


def ask(name: str, run: str, steps: int, rounds: int) -> dict[str, list[float]]:
    work = question(name, run, steps)
    work()
    memory = peak_megabytes()
    return {"ms": [1000 * seconds(work) for _ in range(rounds)], "MB": [memory]}


def maintain(job: str, run: str) -> dict[str, float]:
    jobs = {
        "verify": lambda: verify(tevent.verify(run).ok, "the run is sound"),
        "compact": lambda: verify(not tevent.compact(run, "100MB").left, "the size is met"),
    }
    return {"s": seconds(jobs[job]), "MB": peak_megabytes()}


def _whole_process(name: str, run: str, steps: int) -> float:
    code = f"from {__name__} import question; question({name!r}, {run!r}, {steps})()"
    return seconds(lambda: subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True))


def _on_s3(report: Report, runs: dict[str, tuple[str, int]]) -> None:
    counts: dict[str, dict[str, list[float]]] = {name: {} for name in QUESTIONS}
    sizes: dict[str, dict[str, list[float]]] = {name: {} for name in QUESTIONS}
    times: dict[str, dict[str, list[float]]] = {name: {} for name in QUESTIONS}
    with s3_server() as server, Proxy(server.port) as proxy:
        with mock.patch.dict(os.environ, environment_for(proxy.port)):
            for at, (label, (run, steps)) in enumerate(runs.items()):
                server.fs.put(run, f"{BUCKET}/{at}", recursive=True, batch_size=4)
                for name in QUESTIONS:
                    work = question(name, f"s3://{BUCKET}/{at}", steps)
                    proxy.requests.clear()
                    times[name][label] = [seconds(work)]
                    counts[name][label] = [len(proxy.requests)]
                    sizes[name][label] = [sum(r.reply_size for r in proxy.requests) / 1e6]
                server.fs.rm(f"{BUCKET}/{at}", recursive=True)
        server.fs.clear_instance_cache()  # they remember this server's address
    for name in QUESTIONS:
        figure = report.figure(f"On S3: {name}", "requests", counts[name])
        figure.beside = {"MB": sizes[name], "seconds": times[name]}


def run(settings: Settings) -> Report:
    report, shapes, rounds = Report(), _SMOKE_RUNS if settings.smoke else RUNS, settings.size(5, 1)
    with scratch(settings.local_out) as folder:
        runs = {}
        for at, (label, (names, files, steps)) in enumerate(shapes.items()):
            make_run(f"{folder}/{at}", names, files, steps)
            runs[label] = f"{folder}/{at}", files * steps
        report.figure(
            "Size", "MB", {label: [folder_bytes(run) / 1e6] for label, (run, _) in runs.items()}
        )
        (least, *larger) = runs
        for name in QUESTIONS:
            found = {
                label: ask(name, run, steps, 1)
                if settings.smoke
                else settings.run_in(None, ask, name=name, run=run, steps=steps, rounds=rounds)
                for label, (run, steps) in runs.items()
            }
            figure = report.figure(name, "ms", {label: own["ms"] for label, own in found.items()})
            figure.beside["MB of the process"] = {label: own["MB"] for label, own in found.items()}
            if name == "series":
                for label in larger:
                    report.target(f"series, {label}: ms", figure[label], at_most=1000)
                continue
            if name != "idle refresh" and not settings.smoke:
                commands = {
                    k: lambda run=v, q=name: _whole_process(q, *run) for k, v in runs.items()
                }
                figure = report.figure(f"{name}, in a new process", "s", in_turn(commands, rounds))
            for label in larger:
                growth = figure[label] / figure[least]
                report.target(f"{name}: {label} against {least}", growth, at_most=2)
        if not settings.smoke:
            _on_s3(report, runs)
            for job in ("verify", "compact"):
                cost = settings.run_in(None, maintain, job=job, run=runs["10M rows"][0])
                figure = report.figure(f"{job}, 10M rows", "s", {job: [cost["s"]]})
                figure.beside["MB of the process"] = {job: [cost["MB"]]}
    return report
