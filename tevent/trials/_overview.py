"""A run at a glance, for `tevent ls` and notebooks. Rows are read in pieces, and not kept."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._store.format import FOLDERS
from tevent._store.read.reader import ALL_STEPS
from tevent.config._modes import ModeKeys
from tevent.trials._imported import (
    DESCRIBED_COLUMNS,
    are_nonfinite,
    described,
    tracked_columns,
    tracked_of,
    with_shards_joined,
)
from tevent.trials._index import Integers
from tevent.trials._run import Run
from tevent.trials._trends import Trend, Trends

if TYPE_CHECKING:
    from tevent.trials.trial import Trial

_NEVER = np.iinfo(np.int64).max
_MOST_SCANS_FOR_LATEST = 8
_DESCRIBED_AT_ONCE = 4096
_ORDER = [(column, "ascending") for column in ("name", "step", "worker", "seq")]


@dataclass(frozen=True)
class TensorOverview:
    latest: dict[str, Any]
    """The row that `Tensor` answers with at the last step, as `described` gives it."""
    rows: int
    first_nonfinite_step: int | None
    """Like `trend`, it covers every worker."""
    trend: Trend


@dataclass(frozen=True)
class Subset:
    """Some of a run's rows. None means all."""

    names: Collection[str] | None = None
    mode: ModeKeys = ModeKeys.GLOBAL
    worker: str | None = None

    @property
    def step_column(self) -> str:
        """The one that counts steps as the mode does."""
        return "step" if self.mode is ModeKeys.GLOBAL else "mode_step"

    def scan(
        self, trial: Trial, columns: Collection[str], steps: tuple[float, float] = ALL_STEPS
    ) -> Iterator[pa.Table]:
        mode = None if self.mode is ModeKeys.GLOBAL else self.mode.name
        required = {c: value for c, value in (("mode", mode), ("worker", self.worker)) if value}
        for piece in trial._reader.scan(list({*columns, *required}), self.names, steps):
            for column, value in required.items():
                piece = piece.filter(pc.equal(piece[column], value))
            if piece.num_rows:
                yield piece


def saved_steps(trial: Trial, mode: ModeKeys = ModeKeys.GLOBAL) -> Integers:
    """Global steps, with those that have not ended."""
    return trial._run.saved_steps(mode)


def _steps_taken(run: Run, last_saved: int) -> int:
    """Saved or not. A job may begin at a step other than 0."""
    began = min((w.start.first_step for w in run.writers.values()), default=0)
    return max(0, max(run.last_step(), last_saved) + 1 - int(max(began, run.reader.steps[0])))


def run_error(run: Run) -> str | None:
    """What ended a failed run."""
    return next((w.head.error for w in run.current_writers() if w.head.error), None)


def run_facts(run: Run, name: str) -> dict[str, Any]:
    status, steps = run.status, run.saved_steps()
    folder, roster = run.reader.folder, run.reader.roster
    first, last = run.reader.steps
    return {
        "name": name,
        "path": folder.url,
        "status": status,
        "error": run_error(run),
        "workers": sorted({writer.start.worker for writer in run.writers.values()}),
        "attempts": len({writer.start.attempt for writer in roster.writers.values()}),
        "steps": len(steps),
        "steps_taken": _steps_taken(run, int(steps.max(initial=-1))),
        "seams": [seam for seam in roster.seams() if first < seam <= last],
        "first_step": int(steps[0]) if len(steps) else None,
        "last_step": int(steps[-1]) if len(steps) else None,
        "modes": {mode.name: len(run.saved_steps(mode)) for mode in run.steps.modes()},
        "bytes": sum(entry.size for part in FOLDERS for entry in folder.list(part).values()),
        "firings": [asdict(firing) for firing in run.firings()],
    }


def survey(
    trial: Trial,
    subset: Subset,
    cells: int,
    statistic: str | None = None,
    advance: Callable[[int], object] = int,
) -> list[TensorOverview]:
    """By name. The trends share one axis: the steps saved in the subset's mode."""
    trends = Trends(saved_steps(trial, subset.mode), cells)
    numbers: dict[str, int] = {}
    rows, last_steps, first_nonfinite = np.empty((3, 0), np.int64)
    columns = ["name", "step", *tracked_columns(statistic)]
    for piece in subset.scan(trial, columns):
        names = piece["name"].combine_chunks().dictionary_encode()
        known = [numbers.setdefault(name, len(numbers)) for name in names.dictionary.to_pylist()]
        series, steps = np.array(known)[names.indices.to_numpy()], piece["step"].to_numpy()
        new = (0, len(numbers) - len(rows))
        rows = np.pad(rows, new) + np.bincount(series, minlength=len(numbers))
        last_steps = np.pad(last_steps, new)
        first_nonfinite = np.pad(first_nonfinite, new, constant_values=_NEVER)

        values, has_value = tracked_of(piece, statistic)
        nonfinite = are_nonfinite(piece)
        np.maximum.at(last_steps, series, steps)
        np.minimum.at(first_nonfinite, series[nonfinite], steps[nonfinite])
        trends.add(series, steps, np.where(nonfinite, np.nan, values), has_value | nonfinite)
        advance(piece.num_rows)

    overviews = []
    for latest in _latest_rows(trial, subset, list(numbers), last_steps):
        at = numbers[latest["name"]]
        first = None if first_nonfinite[at] == _NEVER else int(first_nonfinite[at])
        overviews.append(TensorOverview(latest, int(rows[at]), first, trends.of(at)))
    return sorted(overviews, key=lambda overview: natural_order(overview.latest["name"]))


def _latest_rows(
    trial: Trial, subset: Subset, names: list[str], last_steps: Integers
) -> Iterator[dict[str, Any]]:
    listed, distinct = pa.array(names, pa.string()), np.unique(last_steps)
    for steps in filter(len, np.array_split(distinct, _MOST_SCANS_FOR_LATEST)):
        found = []
        for piece in subset.scan(trial, DESCRIBED_COLUMNS, (steps[0], steps[-1])):
            series = pc.index_in(piece["name"], listed).to_numpy()
            rows = piece.filter(piece["step"].to_numpy() == last_steps[series]).sort_by(_ORDER)
            # A step may hold one name any number of times.
            keys = pc.binary_join_element_wise(rows["worker"], rows["name"], " ").to_pylist()
            last = {key: at for at, key in enumerate(keys)}
            found.append(rows.take(pa.array(last.values(), pa.int64())))
        for _, rows in itertools.groupby(_in_order(found, subset), operator.itemgetter("name")):
            yield answering(list(rows))


def history(
    trial: Trial, subset: Subset, steps: tuple[float, float] = ALL_STEPS
) -> Iterator[dict[str, Any]]:
    """The subset's rows as `described` gives them, by name, step, worker and order of capture."""
    return _in_order(list(subset.scan(trial, DESCRIBED_COLUMNS, steps)), subset)


def _in_order(pieces: list[pa.Table], subset: Subset) -> Iterator[dict[str, Any]]:
    if pieces:
        rows = pa.concat_tables(pieces).sort_by(_ORDER)
        pieces.clear()
        rows = rows if subset.worker else with_shards_joined(rows)
        for at in range(0, rows.num_rows, _DESCRIBED_AT_ONCE):
            yield from described(rows.slice(at, _DESCRIBED_AT_ONCE))


def answering(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Of one name's `history` at one step, the row that `Tensor` answers with."""
    first = min(row["worker"] for row in rows)
    return [row for row in rows if row["worker"] == first][-1]


def natural_order(name: str) -> list[tuple[str, int, str]]:
    """Puts `layer2` before `layer10`."""
    return [(text, len(digits), digits) for text, digits in re.findall(r"(\D*)(\d*)", name)]
