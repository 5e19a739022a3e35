"""`tevent report`."""

from __future__ import annotations

import click

from tevent.cli import _choosing
from tevent.cli._output import CannotRun, json_option, print_result, progress


@click.command("report")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "-o",
    "output",
    metavar="FILE",
    help="By default report.html, if no other run has it.",
)
@_choosing.regex_option
@click.option("--from-step", type=click.IntRange(0), metavar="N", help="The first global step.")
@click.option("--to-step", type=click.IntRange(0), metavar="N", help="The last global step.")
@json_option
def command(
    runs: tuple[str, ...],
    output: str | None,
    regex: tuple[str, ...],
    from_step: int | None,
    to_step: int | None,
    as_json: bool,
) -> None:
    """Write one HTML file that works offline: findings, loss, heat maps and every tensor.

    Several runs are overlaid. Fewer tensors or steps leave room for more detail. Exits with 2,
    once the file is written, if a run has lost rows; its other findings are in the file.
    """
    from tevent.report import write_report
    from tevent.trials.trial import create_trial, run_of

    if to_step is not None and (from_step or 0) > to_step:
        raise click.UsageError("--from-step is after --to-step")
    steps = from_step, None if to_step is None else to_step + 1
    trials = [create_trial(run, range_steps=steps, timeout=0) for run in runs]
    with progress("Reading"):
        path = write_report(trials, output or None, regex=list(regex) or None)
    size = path.stat().st_size
    line = f"Wrote {path} ({size / 1e6:.1f} MB)"
    print_result(as_json, {"path": str(path), "bytes": size}, [line])
    for run, trial in zip(runs, trials, strict=True):
        if lost := run_of(trial).lost_rows():
            raise CannotRun(f"the report lacks rows of {run}: {lost[0]}")
