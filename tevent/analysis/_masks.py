"""Tells a deliberate -inf, such as an attention mask's, from a fault, such as log(0)."""

from __future__ import annotations

import math

import numpy as np

from tevent._store.read.reader import RunReader
from tevent.analysis._order import Row
from tevent.analysis._rows import counts
from tevent.analysis._survey import GRADIENT, OUTCOME, SIGN_COLUMNS, Signs, Survey


def first_stray_step(reader: RunReader, survey: Survey, fault: int | None) -> int | None:
    """The first step before the fault at which a tensor held a -inf that is no mask's."""
    end = math.inf if fault is None else fault
    for name, onset in sorted(survey.first_doubtful.items(), key=lambda item: item[1]):
        if onset < end and not is_mask(reader, survey, name, end):
            return onset
    return None


def is_mask(reader: RunReader, survey: Survey, name: str, end: float) -> bool:
    """By what the steps before `end` show."""
    from_start = survey.first_masked.get(name) == survey.first_seen[name] < end
    if from_start and not survey.was_plain(name, end):
        return True
    table = reader.table(
        ["step", "kind", *SIGN_COLUMNS], [name], (survey.start, min(end - 1, survey.last))
    )
    if {"parameter", "buffer"}.intersection(table["kind"].unique().to_pylist()):
        return False  # these do not depend on the batch
    steps = counts(table, "step")
    masked = np.unique(steps[Signs(table).maybe_mask])
    if not len(masked):
        return False
    between = np.unique(steps[(steps >= masked[0]) & (steps <= masked[-1])])
    comes_and_goes = len(masked) > 1 and (from_start or len(between) > len(masked))
    # A finite loss leaves the backward pass in doubt, until the next step has gone well too.
    return comes_and_goes or any(
        survey.has(step, OUTCOME) and (step + 1 < end or survey.has(step, GRADIENT))
        for step in masked.tolist()
    )


def is_absorbed(row: Row, later: list[Row]) -> bool:
    """For a tensor without a past: whether a layer turned finite again before anything worse."""
    if row["kind"] == "parameter":
        return bool(row["additive_mask"])
    for other in later:
        if other["nonfinite"] and not other["maybe_mask"]:
            break
        if other["kind"] in ("output", "loss", "custom") and not other["nonfinite"]:
            return True
    return False
