"""`tevent ls`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from tevent.cli import _choosing
from tevent.cli._opening import open_snapshot
from tevent.cli._output import json_option, print_json, print_lines, printable, progress
from tevent.cli._tables import fact_lines, table_lines
from tevent.config._modes import ModeKeys

if TYPE_CHECKING:
    from tevent.trials._overview import TensorOverview

_TREND_CELLS = 20


@click.command("ls")
@click.argument("run")
@_choosing.regex_option
@_choosing.collection_option
@_choosing.mode_option
@_choosing.worker_option
@click.option("--statistic", type=_choosing.STATISTICS, help="What the trends follow.")
@json_option
def command(
    run: str,
    regex: tuple[str, ...],
    collection: str | None,
    mode: ModeKeys,
    worker: str | None,
    statistic: str | None,
    as_json: bool,
) -> None:
    """List a run's status, workers, steps, size and cost, and its tensors' latest statistics.

    A trend follows a single number's value, or a tensor's abs_mean. Each of its characters shows
    the most extreme value of its steps, or ! if any of them held a NaN or an Inf.
    """
    from tevent.trials import _descriptions
    from tevent.trials._overview import run_facts, survey, tensors_line
    from tevent.trials.trial import run_of

    with progress("Reading") as advance:
        trial = open_snapshot(run)
        subset = _choosing.chosen_subset(trial, mode, worker, regex, collection)
        facts = {**run_facts(run_of(trial), trial.name), "costs": run_of(trial).costs()}
        if subset.names is None:
            advance(0, run_of(trial).row_count())
        tensors = survey(run_of(trial), subset, _TREND_CELLS, statistic, advance)
    if as_json:
        print_json({**facts, "tensors": [_document(tensor) for tensor in tensors]})
    else:
        lines = {**_descriptions.run_lines(facts), "tensors": tensors_line(tensors)}
        print_lines([*fact_lines(lines), *(["", *_table(tensors)] if tensors else [])])


def _document(tensor: TensorOverview) -> dict[str, Any]:
    cells = zip(tensor.trend.peak.tolist(), tensor.trend.nonfinite, strict=True)
    return {
        **tensor.latest,
        "rows": tensor.rows,
        "first_nonfinite_step": tensor.first_nonfinite_step,
        "first_nonfinite_train_step": tensor.first_nonfinite_train_step,
        "trend": [float("nan") if bad else peak if peak == peak else None for peak, bad in cells],
    }


def _table(tensors: list[TensorOverview]) -> Iterator[str]:
    from tevent.trials._descriptions import CELLS, listing_columns
    from tevent.trials._trends import ASCII_BLOCKS, BLOCKS

    blocks = BLOCKS if printable(BLOCKS) == BLOCKS else ASCII_BLOCKS
    rows = [tensor.latest for tensor in tensors]
    columns = {title: list(map(CELLS[title], rows)) for title in listing_columns(rows)}
    columns["trend"] = [tensor.trend.sparkline(blocks) for tensor in tensors]
    if any(firsts := [tensor.first_nonfinite() for tensor in tensors]):
        columns["non-finite"] = firsts
    least_needed = ["dtype", *["step"] * ("train_step" in columns), "layer_type", "min", "max"]
    return table_lines(columns, dispensable=(*least_needed, "non-finite", "std", "shape"))
