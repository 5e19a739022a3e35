"""`tevent report`."""

from __future__ import annotations

import click

from tevent.cli import _choosing
from tevent.cli._opening import open_snapshot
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
@click.option(
    "--from-train-step", type=click.IntRange(0), metavar="N", help="The first train step."
)
@click.option("--to-train-step", type=click.IntRange(0), metavar="N", help="The last train step.")
@click.option("--from-step", type=click.IntRange(0), metavar="N", help="The first global step.")
@click.option("--to-step", type=click.IntRange(0), metavar="N", help="The last global step.")
@click.option(
    "--axis",
    type=_choosing.AXES,
    help="What the charts count. By default train steps, if they can.",
)
@json_option
def command(
    runs: tuple[str, ...],
    output: str | None,
    regex: tuple[str, ...],
    from_train_step: int | None,
    to_train_step: int | None,
    from_step: int | None,
    to_step: int | None,
    axis: str | None,
    as_json: bool,
) -> None:
    """Write one HTML file that works offline: findings, loss, heat maps and every tensor.

    Several runs are overlaid. Fewer tensors or steps leave room for more detail. Exits with 2,
    once the file is written, if a run has lost rows; its other findings are in the file.
    """
    from tevent.report import write_report
    from tevent.trials.trial import create_trial, run_of

    _choosing.at_most_one(from_step=from_step, from_train_step=from_train_step)
    _choosing.at_most_one(to_step=to_step, to_train_step=to_train_step)
    ranges = {"step": (from_step, to_step), "train-step": (from_train_step, to_train_step)}
    for noun, (first, last) in ranges.items():
        if last is not None and (first or 0) > last:
            raise click.UsageError(f"--from-{noun} is after --to-{noun}")
    trials = []
    with progress("Reading"):
        for run in runs:
            begin = from_step if from_train_step is None else _step_reaching(run, from_train_step)
            end = None if to_step is None else to_step + 1
            if to_train_step is not None:
                end = _step_reaching(run, to_train_step + 1)
            trials.append(create_trial(run, range_steps=(begin, end), timeout=0))
        path = write_report(trials, output or None, regex=list(regex) or None, axis=axis)
    size = path.stat().st_size
    line = f"Wrote {path} ({size / 1e6:.1f} MB)"
    print_result(as_json, {"path": str(path), "bytes": size}, [line])
    for run, trial in zip(runs, trials, strict=True):
        if lost := run_of(trial).lost_rows():
            raise CannotRun(f"the report lacks rows of {run}: {lost[0]}")


def _step_reaching(path: str, train_step: int) -> int:
    """The first saved global step whose train step is at least this, or else one past the run."""
    from tevent.trials.trial import run_of

    run = run_of(open_snapshot(path))
    _choosing.require_train_steps(run, "--from-step and --to-step")
    steps = run.saved_steps()
    past_end = steps.max(initial=run.last_step()) + 1
    return int(steps[run.steps.train_steps(steps) >= train_step].min(initial=past_end))
