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
@click.option("--train-step", type=int, help="By default, the last that kept a tensor's values.")
@click.option("--step", type=int, help="A global step, instead of a train step.")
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
@click.option(
    "--axis", type=_choosing.AXES, help="With --tensorboard: the charts' steps. By default, global."
)
@json_option
def command(
    run: str,
    out: str | None,
    train_step: int | None,
    step: int | None,
    regex: tuple[str, ...],
    collection: str | None,
    mode: ModeKeys,
    worker: str | None,
    tensorboard: bool,
    statistics: tuple[str, ...],
    axis: str | None,
    as_json: bool,
) -> None:
    """Write the values kept at one step as a .npz file, or the whole run for TensorBoard.

    OUT is by default named after the run, in the current folder, with a number if that name is
    another run's. With --mode, --step counts as that mode does.
    """
    from tevent.cli._exporting import export_board, export_step, steps_to_export

    _choosing.at_most_one(step=step, train_step=train_step)
    if tensorboard:
        has_step = step is not None or train_step is not None
        if has_step or regex or collection or worker or mode is not ModeKeys.GLOBAL:
            raise click.UsageError("--tensorboard converts every step, tensor, mode and worker")
        print_result(as_json, *export_board(open_snapshot(run), statistics, axis or "step", out))
        return
    if statistics or axis:
        raise click.UsageError(f"--{'axis' if axis else 'statistic'} needs --tensorboard")
    with progress("Reading"):
        trial = open_snapshot(run)
        subset = _choosing.chosen_subset(trial, mode, worker, regex, collection)
        steps = steps_to_export(trial, subset, step, train_step)
    print_result(as_json, *export_step(trial, subset, steps, out))
