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

    from tevent.trials._run import Run, Subset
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
@click.option("--train-step", type=int, help="Show the value at this train step; -1 is the last.")
@click.option(
    "--train-steps", metavar="A:B", callback=_step_range, help="List those from A to before B."
)
@click.option("--step", type=int, help="As --train-step, for a global step.")
@click.option(
    "--steps", metavar="A:B", callback=_step_range, help="As --train-steps, for global steps."
)
@_choosing.mode_option
@_choosing.worker_option
@click.option("--full", is_flag=True, help="Print every element of a large value.")
@json_option
def command(
    run: str,
    name: str,
    train_step: int | None,
    train_steps: tuple[float, float] | None,
    step: int | None,
    steps: tuple[float, float] | None,
    mode: ModeKeys,
    worker: str | None,
    full: bool,
    as_json: bool,
) -> None:
    """Show the statistics of the tensor NAME at each step, or its value at one.

    A train step is the number of training iterations that were complete. With --mode, --step and
    --steps count as that mode does.
    """
    from tevent.trials.trial import run_of

    _choosing.at_most_one(step=step, steps=steps, train_step=train_step, train_steps=train_steps)
    if full and step is None and train_step is None:
        raise click.UsageError("--full needs --step or --train-step")
    with progress("Reading"):
        trial = open_snapshot(run)
        tensor, stored = trial.tensor(name), run_of(trial)
        subset = dataclasses.replace(_choosing.chosen_subset(trial, mode, worker), names=[name])
        what = repr(name) + f", which {stored.thinner()} thinned," * (
            tensor._kind in stored.strides()
        )
        if train_step is not None:
            chosen = _choosing.chosen_train_step(stored, subset, train_step, what)
            _show_step(tensor, subset, chosen, full, as_json)
        elif step is not None:
            own, saved = (s.tolist() for s in stored.positions(name).steps(mode, worker))
            at = saved[own.index(_choosing.chosen_step(step, own, what, mode))]
            _show_step(tensor, subset, [at], full, as_json)
        elif train_steps is not None:
            _choosing.require_train_steps(stored, "--steps")
            _show_history(stored, subset, "train_step", train_steps, as_json)
        else:
            _show_history(stored, subset, subset.step_column, steps or (0, math.inf), as_json)


def _heading(run: Run, row: Row) -> list[str]:
    from tevent.trials._descriptions import identity, setup_lines
    from tevent.trials._overview import setup_facts

    return [f"{row['name']}: {identity(row)}", *fact_lines(setup_lines(setup_facts(run))), ""]


def _show_history(
    run: Run, subset: Subset, column: str, steps: tuple[float, float], as_json: bool
) -> None:
    """Lists the rows whose `column` is in the half-open range `steps`. It goes page by page, so
    that a long history is never held whole as Python objects."""
    from tevent.trials._descriptions import CELLS, history_columns
    from tevent.trials._overview import history, setup_facts

    (name,), (first, end) = subset.names or (), steps
    candidates = history(run, subset, (first, end - 1) if column == "step" else (0, math.inf))
    chosen = (row for row in candidates if row[column] is not None and first <= row[column] < end)
    pages = 0
    while rows := list(itertools.islice(chosen, _PAGE_ROWS)):
        if as_json:
            head = json_line({"name": name, **setup_facts(run)})[:-1] + ', "rows": ['
            print_lines([("," if pages else head) + ", ".join(map(json_line, rows))])
        else:
            columns = {title: list(map(CELLS[title], rows)) for title in history_columns(rows)}
            table = table_lines(columns, dispensable=("zeros", "l2", "mode_step", "abs_mean"))
            print_lines([*([""] if pages else _heading(run, rows[0])), *table])
        pages += 1
    if not pages:
        raise CannotRun(f"{name!r} was not saved at the steps and by the workers chosen")
    if as_json:
        print_lines(["]}"])


def _show_step(tensor: Tensor, subset: Subset, steps: list[int], full: bool, as_json: bool) -> None:
    """Shows the statistics over these global steps, for each data set that they evaluate, and the
    value at the last."""
    import numpy as np

    from tevent.trials._descriptions import CELLS, history_columns
    from tevent.trials._overview import setup_facts, summary
    from tevent.trials.trial import run_of

    run = run_of(tensor.trial)
    points = run.points.of(np.array(steps), tensor.name) if len(steps) > 1 else np.array(steps)
    parts = np.split(steps, np.flatnonzero(np.diff(points)) + 1)
    *earlier, row = (summary(run, subset, (int(part[0]), int(part[-1]))) for part in parts)
    try:
        value, absence = tensor.value(row[subset.step_column], subset.mode, subset.worker), ""
    except (TensorUnavailableForStep, StepNotYetAvailable) as error:
        value, absence = None, str(error)
    if not as_json:
        lines = _heading(run, row)
        for number, each in enumerate([*earlier, row], 1):
            lines += [f"Evaluation {number} of {len(parts)}"] * bool(earlier)
            columns = (c for c in (*history_columns([each]), "worker") if c != "value")
            lines += [*fact_lines({column: CELLS[column](each) for column in columns}), ""]
        elements = [absence] if value is None else _elements(value, full)
        if value is not None and row["batches"] != 1:
            elements.insert(0, "The last batch, of those that `tevent export` writes:")
        print_lines([*lines, *elements])
        return
    row.update(setup_facts(run), earlier_evaluations=earlier)
    if value is None or value.size <= _PAGE_ELEMENTS:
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
