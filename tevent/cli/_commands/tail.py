"""`tevent tail`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import click

from tevent._modes import step_words
from tevent.cli import _choosing
from tevent.cli._opening import open_snapshot
from tevent.cli._output import CannotRun, print_json, print_lines


@click.command("tail")
@click.argument("run")
@click.option(
    "-r",
    "--regex",
    multiple=True,
    metavar="PATTERN",
    help="Show the names that match, instead of the losses and scalars. Repeatable.",
)
@click.option("--statistic", type=_choosing.STATISTICS, help="What to show of each tensor.")
@click.option(
    "-n",
    "lines",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    help="How many earlier lines to begin with.",
)
@click.option(
    "--wait",
    type=click.FloatRange(0),
    default=0,
    metavar="SECONDS",
    help="How long to wait for a job that has not begun.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line.")
def command(
    run: str, regex: tuple[str, ...], statistic: str | None, lines: int, wait: float, as_json: bool
) -> None:
    """Follow a job: its losses and scalars, non-finite tensors, rule firings and restarts.

    A tensor of several elements is shown by its abs_mean, and a loss by its mean, over all the
    micro-batches of a step. Exits with 0 when the run has finished, with 1 if it failed or stalled,
    and else with 2 if it lost rows.
    """
    from tevent.trials._live_feed import follow
    from tevent.trials.trial import run_of

    trial = open_snapshot(run, wait)
    for event in follow(run_of(trial), regex, statistic, min(lines, sys.maxsize)):
        if as_json:
            print_json(event)
        else:
            print_lines([_line(event, with_worker=trial.num_workers > 1)])
    if trial.status != "finished":
        raise SystemExit(1)
    if lost := run_of(trial).lost_rows():
        raise CannotRun(f"{run} has finished, but rows are lost: {lost[0]}")


def _line(event: Mapping[str, Any], with_worker: bool) -> str:
    from tevent.trials import _descriptions

    if event["event"] == "firing":
        return _descriptions.firing(event)
    if event["event"] == "restart":
        seam = ", but may not continue what came before" if event["seam"] else ""
        step = step_words(event["step"], event["train_step"])
        return f"attempt {event['attempt']} goes on from {step}{seam}"
    if event["event"] == "end":
        return f"the run has {event['status']}" + (f": {event['error']}" if event["error"] else "")
    parts = [step_words(event["step"], event["train_step"])]
    if event["mode"] != "GLOBAL":
        parts.append(f"{event['mode']} {event['mode_step']}")
    if with_worker:
        parts.append(event["worker"])
    parts += [f"{name}={_descriptions.number(value, 6)}" for name, value in event["values"].items()]
    if not event["values"]:
        parts.append(_descriptions.counted(event["rows"], "tensor"))
    if event["nonfinite"]:
        parts.append(f"NON-FINITE: {_descriptions.some(event['nonfinite'], 3)}")
    return "  ".join(parts)
