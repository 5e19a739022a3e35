"""`tevent export`."""

from __future__ import annotations

import click

from tevent.cli import _choosing
from tevent.cli._opening import open_snapshot
from tevent.cli._output import json_option, print_result, progress
from tevent.config._modes import ModeKeys


@click.command("export")
@click.argument("run")
@click.argument("out", required=False)
@click.option("--step", type=int, help="By default, the last that kept a tensor's values.")
@_choosing.regex_option
@_choosing.collection_option
@_choosing.mode_option
@_choosing.worker_option
@click.option("--tensorboard", is_flag=True, help="Convert the whole run, into the folder OUT.")
@click.option(
    "--statistic",
    "statistics",
    type=_choosing.STATISTICS,
    multiple=True,
    help="With --tensorboard: chart this for every tensor too. Repeatable.",
)
@json_option
def command(
    run: str,
    out: str | None,
    step: int | None,
    regex: tuple[str, ...],
    collection: str | None,
    mode: ModeKeys,
    worker: str | None,
    tensorboard: bool,
    statistics: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write the values kept at one step as a .npz file, or the whole run for TensorBoard.

    OUT is by default named after the run, in the current folder, with a number if that name is
    another run's. With --mode, steps are counted as that mode counts them.
    """
    from tevent.cli._exporting import export_board, export_step, step_to_export

    if tensorboard:
        if step is not None or regex or collection or worker or mode is not ModeKeys.GLOBAL:
            raise click.UsageError("--tensorboard converts every step, tensor, mode and worker")
        print_result(as_json, *export_board(open_snapshot(run), statistics, out))
        return
    if statistics:
        raise click.UsageError("--statistic needs --tensorboard")
    with progress("Reading"):
        trial = open_snapshot(run)
        subset = _choosing.chosen_subset(trial, mode, worker, regex, collection)
        step = step_to_export(trial, subset, step)
    print_result(as_json, *export_step(trial, subset, step, out))
