"""Where the first NaN or Inf of a run appeared."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from tevent._store.read.reader import RunReader
from tevent.analysis import _masks
from tevent.analysis._captures import Capture, Captures
from tevent.analysis._loss_scaler import PERSISTENT, STUCK, first_fault, last_skips
from tevent.analysis._names import STEP_SKIPPED, Patterns, chooser
from tevent.analysis._order import ORDER_COLUMNS, Row, by_worker, earliest
from tevent.analysis._origins import Surroundings
from tevent.analysis._rows import (
    rows_between,
    scan,
    snapshot,
    stretches,
    with_names,
)
from tevent.analysis._survey import SIGN_COLUMNS, SKIPPED, SURVEYED_COLUMNS, Signs, Survey
from tevent.exceptions import TeventWarning
from tevent.trials import Trial, _descriptions
from tevent.trials._imported import NONFINITE_COUNTS, are_nonfinite

_UNCOUNTED = "{:,} rows have no counts of NaN and Inf, and were not examined."
_SIGNS = ("nonfinite", "gradient", "maybe_mask", "additive_mask", "doubtful")


@dataclass(frozen=True)
class NonFinite:
    """The first tensor that held NaN or Inf. docs/diagnosis.md describes the fields."""

    step: int
    name: str
    worker: str
    kind: str
    mode: str
    mode_step: int
    numel: int
    nan_count: int
    posinf_count: int
    neginf_count: int
    origin: str
    module: str | None
    inputs_finite: bool | None
    history: tuple[tuple[int, float], ...]
    notes: tuple[str, ...]

    @property
    def headline(self) -> str:
        values = _descriptions.counted(self.numel, "value")
        held = f"{_descriptions.nonfinite(vars(self))} among {values}"
        return f"{self.name} held {held} at step {self.step} on {self.worker}."

    def __str__(self) -> str:
        return " ".join([self.headline, *self.notes])


@dataclass(frozen=True)
class Examination:
    """The first fault, and the non-finite values before it that are not blamed."""

    first: NonFinite | None = None
    masks: tuple[str, ...] = ()
    overflow_steps: tuple[int, ...] = ()
    uncounted_rows: int = 0
    """Rows of numbers that have no counts, as some that were imported from smdebug."""
    unrecorded: tuple[str, ...] = ()
    """Signs of a fault before `first`, of which no tensor was recorded."""
    captures: tuple[Capture, ...] = ()

    def remarks(self) -> list[str]:
        remarks = list(self.unrecorded)
        if self.masks:
            remarks.append(
                f"Not blamed: -inf that acts as a mask, in {_descriptions.some(self.masks)}."
            )
        if steps := list(map(str, self.overflow_steps)):
            where = f"{'step' if len(steps) == 1 else 'steps'} {_descriptions.some(steps)}"
            remarks.append(f"Not blamed: gradients that overflowed and did no harm, at {where}.")
        return remarks


def first_nonfinite(trial: Trial, *, ignore: Patterns = None) -> NonFinite | None:
    """The first recorded tensor, in order of execution on any worker, that held NaN or Inf.

    Deliberate -inf masks and a loss scaler's isolated overflows are passed over, and so are the
    names that match `ignore`.
    """
    found = examine(trial, ignore)
    if found.uncounted_rows:
        warnings.warn(_UNCOUNTED.format(found.uncounted_rows), TeventWarning, stacklevel=2)
    for sign in found.unrecorded:
        warnings.warn(sign, TeventWarning, stacklevel=2)
    return found.first


def examine(trial: Trial, ignore: Patterns = None) -> Examination:
    """Each stretch between seams is examined by itself, up to the first with a tensor to blame."""
    reader, is_chosen = snapshot(trial), chooser(ignore=ignore)
    captures, found = Captures(reader), Examination()
    for stretch in stretches(reader):
        part = _examine_stretch(reader, captures, is_chosen, stretch)
        found = Examination(
            part.first,
            tuple(sorted({*found.masks, *part.masks})),
            found.overflow_steps + part.overflow_steps,
            found.uncounted_rows + part.uncounted_rows,
            found.unrecorded + part.unrecorded,
        )
        if found.first:
            break
    return replace(found, captures=tuple(captures.made))


def _examine_stretch(
    reader: RunReader,
    captures: Captures,
    is_chosen: Callable[[str], bool],
    stretch: tuple[float, float],
) -> Examination:
    found, (start, last) = Examination(), stretch
    tables = reader.scan(NONFINITE_COUNTS, steps=stretch)
    if any(t["nan_count"].null_count or are_nonfinite(t).any() for t in tables):
        unsaved = captures.unsaved_rows(["kind", *SURVEYED_COLUMNS], stretch)
        rows = itertools.chain(scan(reader, SURVEYED_COLUMNS, stretch), unsaved)
        found = _judged(reader, Survey(rows, is_chosen, stretch), captures)

    end = found.first.step if found.first else last + 1
    unrecorded = [
        f"{capture.tensor} held NaN or Inf at step {capture.step}, at which it was not recorded."
        for capture in captures.uncounted
        if start <= capture.step < end and is_chosen(capture.tensor or "")
    ]
    skips = last_skips(reader, stretch) if is_chosen(STEP_SKIPPED) else []
    if len(skips) >= PERSISTENT and skips[0] < end:
        began = f"That began at step {skips[0]}, whose non-finite gradients were not recorded."
        unrecorded.append(f"{STUCK.format(len(skips))} {began}")
    return replace(found, unrecorded=tuple(unrecorded))


def _judged(reader: RunReader, survey: Survey, captures: Captures) -> Examination:
    verdict = first_fault(survey)
    stray = _masks.first_stray_step(reader, survey, verdict.step)
    step = verdict.step if stray is None else stray
    end = math.inf if step is None else step
    masked = {name for name, onset in survey.first_masked.items() if onset < end}
    overflows = tuple(overflow for overflow in verdict.overflows if overflow < end)
    if step is None:
        return Examination(None, tuple(sorted(masked)), overflows, survey.uncounted_rows)

    workers = _judged_rows(reader, survey, captures, step, verdict.step)
    blamed = [row for rows in workers.values() for row in rows if row["blamed"]]
    # Gradients that the scaler threw away matter only if nothing else is wrong with the step.
    discarded = step in verdict.overflows or survey.has(step, SKIPPED)
    if discarded and not all(row["gradient"] for row in blamed):
        for row in blamed:
            row["blamed"] = not row["gradient"]
    culprits = earliest(workers, "blamed")
    row = culprits[0]
    around = Surroundings(reader, survey, workers, culprits)
    origin, notes = around.origin()
    if verdict.remark and row["gradient"]:
        notes.append(verdict.remark)
    masked.update(r["name"] for r in around.before if r["maybe_mask"])
    first = NonFinite(
        **{field: row[field] for field in ("step", "name", "worker", "kind", "mode", "mode_step")},
        **{field: row[field] for field in ("numel", *NONFINITE_COUNTS)},
        origin=origin,
        module=around.module,
        inputs_finite=around.inputs_finite,
        history=around.history,
        notes=(*notes, *around.growth()),
    )
    return Examination(first, tuple(sorted(masked)), overflows, survey.uncounted_rows)


def _judged_rows(
    reader: RunReader, survey: Survey, captures: Captures, step: int, fault: int | None
) -> dict[str, list[Row]]:
    """The rows of one step by worker, each with its signs and whether it is `blamed`."""
    columns = dict.fromkeys(["step", "mode", "mode_step", *ORDER_COLUMNS, *SIGN_COLUMNS])
    table = rows_between(reader, list(columns), (step, step))
    unsaved = captures.unsaved_rows(table.column_names, (step, step))
    table = with_names(pa.concat_tables([table, *unsaved]), survey.is_chosen)
    signs = Signs(table)
    for sign in _SIGNS:
        table = table.append_column(sign, [getattr(signs, sign)])
    workers = by_worker(table)

    end = math.inf if fault is None else fault
    doubtful = {
        row["name"]
        for rows in workers.values()
        for row in rows
        if row["doubtful"] or (row["maybe_mask"] and survey.was_plain(row["name"], step))
    }
    strays = {name for name in doubtful if not _masks.is_mask(reader, survey, name, end)}
    for rows in workers.values():
        for at, row in enumerate(rows):
            row["blamed"] = row["nonfinite"] and not row["maybe_mask"]
            if row["maybe_mask"] and row["name"] in strays:
                has_no_past = survey.first_seen[row["name"]] == step == fault
                row["blamed"] = not (has_no_past and _masks.is_absorbed(row, rows[at + 1 :]))
    return workers
