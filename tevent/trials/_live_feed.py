"""What happens in a live run, as it arrives."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tevent.config._collection import CollectionKeys
from tevent.config._spelling import did_you_mean
from tevent.exceptions import TeventWarning
from tevent.trials._overview import starting_train_steps, tracked, with_batches_pooled
from tevent.trials._polling import Patience
from tevent.trials._rows import Rows
from tevent.trials._run import CAPTURE, RUNNING, Firing, Run, chooser
from tevent.trials._shards import MERGED_COLUMNS

Event = dict[str, Any]
"""A line of `tevent tail --json`. Its "event" is "step", "firing", "restart" or "end"."""

_PLACE = ("train_step", "step", "mode", "mode_step", "worker")
_COLUMNS = (*_PLACE, "attempt", "writer", "seq", "name", "kind", "extra", *MERGED_COLUMNS)


def follow(run: Run, regex: Sequence[str], statistic: str | None, backlog: int) -> Iterator[Event]:
    """Yields the last `backlog` events, and then the new ones until the run ends.

    Rows are told as they are stored, so a step may come in two parts. A number then covers the
    step's earlier micro-batches too.
    """
    is_chosen = chooser(regex) if regex else None
    is_remote = run.reader.folder.is_remote
    with run.patience():
        seen, attempts, firings = run.reader.visible, _first_steps(run), run.firings()
        names = list(filter(is_chosen, run.names())) if regex else None
        if names == [] and run.names():
            listed = " or ".join(map(repr, regex)) + did_you_mean(regex[0], sorted(run.names()))
            warnings.warn(f"so far no name matches {listed}", TeventWarning, stacklevel=2)
        steps = run.saved_steps() if names is None else np.unique(run.read(["step"], names)["step"])
        if backlog and len(steps):
            rows = run.read(_COLUMNS, names, (steps[-backlog:][0], math.inf))
            yield from deque(_steps(run, rows, {}, is_chosen, statistic), backlog)
        yield from map(_firing, deque(firings, backlog))

        # Firings are compared as text, since a firing's value may be NaN, which equals nothing.
        told, patience = set(map(repr, firings)), Patience(None, is_remote)
        while run.status == RUNNING:
            patience.pause()
            run.refresh(force=True)
            earlier, attempts = attempts, _first_steps(run)
            for attempt, step in attempts.items():
                if attempt and attempt not in earlier:
                    place = {"train_step": starting_train_steps(run)[step], "step": step}
                    is_seam = step in run.seams()
                    yield {"event": "restart", "attempt": attempt, **place, "seam": is_seam}
            if run.reader.visible != seen:
                if len(steps := run.read(["step"], after=seen)["step"]):
                    rows = run.read(_COLUMNS, steps=(steps.min(), steps.max()))
                    yield from _steps(run, rows, seen, is_chosen, statistic)
                seen, patience = run.reader.visible, Patience(None, is_remote)
            for firing in run.firings():
                if repr(firing) not in told:
                    told.add(repr(firing))
                    yield _firing(firing)
        yield {"event": "end", "status": run.status, "error": run.error()}


def _first_steps(run: Run) -> dict[int, int]:
    """The step at which each attempt began."""
    return {writer.start.attempt: writer.start.first_step for writer in run.writers.values()}


def _firing(firing: Firing) -> Event:
    return {"event": "firing", **dataclasses.asdict(firing)}


def _news(rows: Rows, seen: Mapping[str, int]) -> Rows:
    """The rows that are not yet `seen`, each micro-batch pooled with the others of its step. The
    column "rows" counts only the new ones."""
    is_new = rows["seq"] > rows.map("writer", lambda writer: seen.get(writer, -1), int)
    rows = with_batches_pooled(rows.replacing({"rows": is_new * 1}))
    return rows.take(rows["rows"] > 0)


def _steps(
    run: Run,
    rows: Rows,
    seen: Mapping[str, int],
    is_chosen: Callable[[str], bool] | None,
    statistic: str | None,
) -> Iterator[Event]:
    """An event for each step and worker, and a further one whenever a shown name comes again.

    Without `is_chosen`, the losses and scalars are shown.
    """
    rows = rows.sorted(rows["attempt"], rows["step"], rows.ranks("worker"), rows["seq"])
    rows = _news(rows, seen)
    is_loss = rows.of_kind("loss")
    if losses := run.collections().get(CollectionKeys.LOSSES):
        is_loss |= rows.map("name", losses.matches)
    shown = rows.map("name", is_chosen) if is_chosen else is_loss | rows.of_kind("scalar")
    # A capture may be all that there is of the first NaN, so only its numbers are left out.
    shown &= ~rows.of_kind(CAPTURE)
    values, known = tracked(rows, statistic, by_mean=is_loss)
    nonfinite, counts = rows.hold_nonfinite(), rows["rows"]

    starts = np.flatnonzero(np.diff([rows[c] for c in _PLACE], prepend=-2).any(axis=0))
    labels = rows.take(starts).arrow(*_PLACE).to_pylist()
    spans = itertools.pairwise([*starts.tolist(), len(rows)])
    for label, (start, end) in zip(labels, spans, strict=True):
        numbers: dict[str, float | None] = {}
        spoilt: dict[str, None] = {}
        for at in (start + np.flatnonzero(shown[start:end] | nonfinite[start:end])).tolist():
            name = rows.text("name", at)
            if shown[at]:
                if name in numbers:
                    yield _step(label, int(counts[start:at].sum()), numbers, spoilt)
                    numbers, spoilt, start = {}, {}, at
                numbers[name] = float(values[at]) if known[at] else None
            if nonfinite[at]:
                spoilt[name] = None
        if numbers or spoilt or not is_chosen:
            yield _step(label, int(counts[start:end].sum()), numbers, spoilt)


def _step(
    label: Event, rows: int, values: dict[str, float | None], spoilt: dict[str, None]
) -> Event:
    return {"event": "step", **label, "rows": rows, "values": values, "nonfinite": list(spoilt)}
