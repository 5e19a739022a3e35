"""What happens in a live run, as it arrives."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._store.format import CAPTURE
from tevent._store.records import RUNNING
from tevent.config._collection import CollectionKeys
from tevent.config._patterns import checked_patterns
from tevent.config._spelling import did_you_mean
from tevent.exceptions import TeventWarning
from tevent.trials._imported import (
    Flags,
    are_nonfinite,
    statistic_of,
    tracked_columns,
    tracked_of,
)
from tevent.trials._overview import run_error, saved_steps
from tevent.trials._polling import Patience

if TYPE_CHECKING:
    from tevent.trials.trial import Trial

News = dict[str, Any]

_PLACE = ("step", "mode", "mode_step", "worker")
_ORDER = ("attempt", "step", "worker", "seq")


def follow(
    trial: Trial, regex: Sequence[str], statistic: str | None, backlog: int
) -> Iterator[News]:
    """Ends with the run. Rows are told as they are stored, so a step may come in two parts."""
    with trial._reader.folder.patience():
        yield from _news(trial, regex, statistic, backlog)


def _news(
    trial: Trial, regex: Sequence[str], statistic: str | None, backlog: int
) -> Iterator[News]:
    reader, patterns = trial._reader, [re.compile(p) for p in checked_patterns(regex)]
    columns = list({*_PLACE, *_ORDER, "name", "kind", *tracked_columns(statistic)})
    seen, attempts, firings = reader.visible, _attempts(trial), trial.firings()
    names = _matching_so_far(trial, regex) if regex else None
    steps = (
        saved_steps(trial) if names is None else np.unique(reader.table(["step"], names)["step"])
    )
    if backlog and len(steps):
        rows = reader.table(columns, names, (steps[-backlog:][0], math.inf))
        yield from deque(_steps(trial, rows, patterns, statistic), backlog)
    yield from map(_firing, deque(firings, backlog))

    # By their text, since a firing's value may be NaN, which equals nothing.
    told, patience = set(map(repr, firings)), Patience(None)
    while reader.status == RUNNING:
        patience.pause()
        trial._refresh(force=True)
        earlier, attempts = attempts, _attempts(trial)
        for attempt, step in attempts.items():
            if attempt and attempt not in earlier:
                is_seam = step in reader.roster.seams()
                yield {"event": "restart", "attempt": attempt, "step": step, "seam": is_seam}
        if reader.visible != seen:
            yield from _steps(trial, reader.table(columns, after=seen), patterns, statistic)
            seen, patience = reader.visible, Patience(None)
        for firing in trial.firings():
            if repr(firing) not in told:
                told.add(repr(firing))
                yield _firing(firing)
    yield {"event": "end", "status": reader.status, "error": run_error(trial._run)}


def _matching_so_far(trial: Trial, regex: Sequence[str]) -> list[str]:
    if not (names := trial.tensor_names(regex=regex)) and (others := trial.tensor_names()):
        listed, hint = " or ".join(map(repr, regex)), did_you_mean(regex[0], others)
        warnings.warn(f"so far no name matches {listed}{hint}", TeventWarning, stacklevel=2)
    return names


def _attempts(trial: Trial) -> dict[int, int]:
    """The first step of each."""
    return {w.start.attempt: w.start.first_step for w in trial._reader.roster.writers.values()}


def _firing(firing: Any) -> News:
    return {"event": "firing", **dataclasses.asdict(firing)}


def _are_named(rows: pa.Table, is_wanted: Callable[[str], bool]) -> Flags:
    names = pa.array(filter(is_wanted, rows["name"].unique().to_pylist()), pa.string())
    return np.array(pc.is_in(rows["name"], names))


def _steps(
    trial: Trial, rows: pa.Table, patterns: list[re.Pattern[str]], statistic: str | None
) -> Iterator[News]:
    """One for each step and worker, and a further one whenever a shown name comes again."""
    rows = rows.sort_by([(column, "ascending") for column in _ORDER])
    if not rows.num_rows:
        return
    losses = trial._run.collections().get(CollectionKeys.LOSSES)
    is_loss = _are_named(rows, losses.matches if losses else lambda _: False)
    is_loss |= pc.equal(rows["kind"], "loss").to_numpy()
    if patterns:
        shown = _are_named(rows, lambda name: any(p.search(name) for p in patterns))
    else:
        shown = is_loss | pc.equal(rows["kind"], "scalar").to_numpy()
    # A capture may be all that there is of the first NaN, so only its numbers are left out.
    shown &= pc.not_equal(rows["kind"], CAPTURE).to_numpy()
    values, known = tracked_of(rows, statistic)
    if not statistic:
        values = np.where(is_loss, statistic_of(rows, "mean")[0], values)
    nonfinite, name_of = are_nonfinite(rows), rows["name"].combine_chunks()

    place = [rows[c].combine_chunks().dictionary_encode().indices.to_numpy() for c in _PLACE]
    starts = np.flatnonzero(np.diff(place, prepend=-1).any(axis=0)).tolist()
    labels = rows.select(_PLACE).take(starts).to_pylist()
    for label, start, end in zip(labels, starts, [*starts[1:], rows.num_rows], strict=True):
        numbers: dict[str, float | None] = {}
        spoilt: dict[str, None] = {}
        for at in (start + np.flatnonzero(shown[start:end] | nonfinite[start:end])).tolist():
            name = name_of[at].as_py()
            if shown[at]:
                if name in numbers:
                    yield _step(label, at - start, numbers, spoilt)
                    numbers, spoilt, start = {}, {}, at
                numbers[name] = float(values[at]) if known[at] else None
            if nonfinite[at]:
                spoilt[name] = None
        if numbers or spoilt or not patterns:
            yield _step(label, end - start, numbers, spoilt)


def _step(label: News, rows: int, values: dict[str, float | None], spoilt: dict[str, None]) -> News:
    return {"event": "step", **label, "rows": rows, "values": values, "nonfinite": list(spoilt)}
