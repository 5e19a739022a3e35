"""`tevent show`."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import shutil
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from tevent.cli import _choosing
from tevent.cli._opening import open_snapshot
from tevent.cli._output import CannotRun, json_line, json_option, print_json, print_lines, progress
from tevent.cli._tables import fact_lines, table_lines
from tevent.config._modes import ModeKeys
from tevent.exceptions import StepNotYetAvailable, TensorUnavailableForStep

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tevent.trials._run import Subset
    from tevent.trials._tensor import Tensor

Row = dict[str, Any]

_PAGE_ROWS = 10_000
_PAGE_ELEMENTS = 1 << 16


def _step_range(_context: object, _option: object, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d*):(\d*)", text.strip())):
        raise click.BadParameter(f"{text!r} is not a range such as 100:200, 100: or :200")
    return int(match[1] or 0), int(match[2]) if match[2] else math.inf


@click.command("show")
@click.argument("run")
@click.argument("name")
@click.option("--step", type=int, help="Show the value at this step; -1 is the last.")
@click.option(
    "--steps", metavar="A:B", callback=_step_range, help="List the steps from A to before B."
)
@_choosing.mode_option
@_choosing.worker_option
@click.option("--full", is_flag=True, help="Print every element of a large value.")
@json_option
def command(
    run: str,
    name: str,
    step: int | None,
    steps: tuple[float, float] | None,
    mode: ModeKeys,
    worker: str | None,
    full: bool,
    as_json: bool,
) -> None:
    """Show the statistics of the tensor NAME at each step, or its value at one.

    With --mode, steps are counted as that mode counts them.
    """
    if step is not None and steps is not None:
        raise click.UsageError("give --step or --steps, not both")
    if full and step is None:
        raise click.UsageError("--full needs --step")
    with progress("Reading"):
        trial = open_snapshot(run)
        tensor = trial.tensor(name)
        subset = dataclasses.replace(_choosing.chosen_subset(trial, mode, worker), names=[name])
        if step is None:
            _show_history(tensor, subset, steps or (0, math.inf), as_json)
        else:
            _show_step(tensor, subset, step, full, as_json)


def _pages(tensor: Tensor, subset: Subset, first: float, end: float) -> Iterator[list[Row]]:
    """Yields the rows in pages, so that a long history is never held whole as Python objects."""
    from tevent.trials._overview import history
    from tevent.trials.trial import run_of

    global_steps = (first, end - 1) if subset.mode is ModeKeys.GLOBAL else (0, math.inf)
    candidates = history(run_of(tensor.trial), subset, global_steps)
    rows = (row for row in candidates if first <= row[subset.step_column] < end)
    if not (page := list(itertools.islice(rows, _PAGE_ROWS))):
        raise CannotRun(f"{tensor.name!r} was not saved at the steps and by the workers chosen")
    while page:
        yield page
        page = list(itertools.islice(rows, _PAGE_ROWS))


def _heading(row: Row) -> str:
    from tevent.trials import _descriptions

    return f"{row['name']}: {row['kind']}, {row['dtype']}, shape {_descriptions.shape(row)}"


def _show_history(
    tensor: Tensor, subset: Subset, steps: tuple[float, float], as_json: bool
) -> None:
    from tevent.trials._descriptions import CELLS, history_columns

    for number, rows in enumerate(_pages(tensor, subset, *steps)):
        if as_json:
            before = "," if number else f'{{"name": {json_line(tensor.name)}, "rows": ['
            print_lines([before + ", ".join(map(json_line, rows))])
        else:
            columns = {title: list(map(CELLS[title], rows)) for title in history_columns(rows)}
            table = table_lines(columns, dispensable=("zeros", "l2", "mode_step", "abs_mean"))
            print_lines([*[""] * bool(number), _heading(rows[0]), "", *table])
    if as_json:
        print_lines(["]}"])


def _show_step(tensor: Tensor, subset: Subset, wanted: int, full: bool, as_json: bool) -> None:
    from tevent.trials._descriptions import CELLS, history_columns
    from tevent.trials.trial import run_of

    positions = run_of(tensor.trial).positions(tensor.name)
    saved = positions.steps(subset.mode, subset.worker)[0].tolist()
    step = _choosing.chosen_step(wanted, saved, repr(tensor.name), subset.mode)
    rows = itertools.chain(*_pages(tensor, subset, step, step + 1))
    # The first worker's last row answers. "all", of joined shards, sorts before every real worker.
    row = min(reversed(list(rows)), key=lambda row: row["worker"])
    try:
        value, absence = tensor.value(step, subset.mode, subset.worker), ""
    except (TensorUnavailableForStep, StepNotYetAvailable) as error:
        value, absence = None, str(error)
    if not as_json:
        facts = {c: CELLS[c](row) for c in ("worker", *history_columns([row])) if c != "value"}
        elements = [absence] if value is None else _elements(value, full)
        print_lines([_heading(row), "", *fact_lines(facts), "", *elements])
    elif value is None or value.size <= _PAGE_ELEMENTS:
        print_json({**row, "value": value})
    else:
        for line in itertools.chain([f'{json_line(row)[:-1]}, "value":'], _json(value), "}"):
            print_lines([line])


def _json(value: NDArray[Any]) -> Iterator[str]:
    """Yields an array as pieces of JSON. As one list it would take 30 times the memory."""
    yield "["
    rows = _PAGE_ELEMENTS // value[0].size
    for at in range(0, len(value), rows or 1):
        yield from "," * bool(at)
        yield from [json_line(value[at : at + rows])[1:-1]] if rows else _json(value[at])
    yield "]"


def _elements(value: NDArray[Any], full: bool) -> list[str]:
    import numpy as np

    from tevent.cli._exporting import in_numpy_dtype

    return np.array2string(
        in_numpy_dtype(value),
        max_line_width=shutil.get_terminal_size().columns,
        threshold=sys.maxsize if full else 1000,
        floatmode="unique",
    ).split("\n")
