"""Finds the first step with a fault, passing over the overflows that a loss scaler absorbs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from tevent._store.read.reader import RunReader
from tevent.analysis._names import STEP_SKIPPED
from tevent.analysis._rows import counts, floats
from tevent.analysis._survey import (
    BAD_GRADIENT,
    FAULT,
    GRADIENT,
    INFINITE_GRADIENT,
    OUTCOME,
    SKIPPED,
    UPDATED,
    Survey,
)

PERSISTENT = 3  # overflows in a row, if the scaler does not recover from them
LONGEST_BACKOFF = 16  # halvings from the usual first scale, 2**16, to 1
STUCK = "The loss scaler skipped its last {:,} updates, and has not recovered."


@dataclass
class Verdict:
    step: int | None = None
    """Of the first fault."""
    remark: str = ""
    overflows: list[int] = field(default_factory=list)
    """The steps before it whose non-finite gradients are not blamed."""

    def blame(self, step: int | None, remark: str = "") -> Verdict:
        self.step, self.remark = step, remark
        return self


def last_skips(reader: RunReader, stretch: tuple[float, float]) -> list[int]:
    """The steps whose updates a registered scaler has skipped since it last let one through."""
    table = reader.table(["step", "max"], [STEP_SKIPPED], stretch)
    steps, skipped = counts(table, "step"), floats(table, "max") > 0
    return sorted(set(steps[steps > steps[~skipped].max(initial=-1)].tolist()))


def first_fault(survey: Survey) -> Verdict:
    fault = min((step for step, flags in survey.steps.items() if flags & FAULT), default=None)
    before = sorted(step for step in survey.steps if fault is None or step < fault)
    recorded = any(flags & (UPDATED | SKIPPED) for flags in survey.steps.values())
    return (_by_scaler_rows if recorded else _by_recovery)(survey, before, fault)


def _by_scaler_rows(survey: Survey, steps: list[int], fault: int | None) -> Verdict:
    """With accumulated gradients, the scaler's decision comes some steps after the overflow."""
    verdict = Verdict()
    undecided: list[int] = []
    streak: list[int] = []
    skips = 0
    for step in steps:
        if survey.has(step, BAD_GRADIENT):
            undecided.append(step)
        if survey.has(step, SKIPPED):
            streak += undecided
            undecided, skips = [], skips + 1
            if streak and skips >= PERSISTENT and survey.scales.get(step, math.inf) < 1:
                remark = (
                    f"The loss scaler skipped {skips} updates in a row, down to a scale below 1"
                )
                return verdict.blame(streak[0], f"{remark}, so its scale is not the cause.")
        elif survey.has(step, UPDATED):
            verdict.overflows += streak
            streak, skips = [], 0
            if undecided:
                return verdict.blame(undecided[0], "The loss scaler did not skip this update.")
    if streak and fault is None and skips >= PERSISTENT:
        return verdict.blame(streak[0], STUCK.format(skips))
    verdict.overflows += streak
    if undecided and (fault is not None or len(undecided) > LONGEST_BACKOFF):
        return verdict.blame(undecided[0])
    verdict.overflows += undecided
    return verdict.blame(fault)


def _by_recovery(survey: Survey, steps: list[int], fault: int | None) -> Verdict:
    """Without a scaler's rows, only a run that goes on unharmed shows that it skipped an update."""
    verdict = Verdict()
    streak: list[int] = []
    went_on = False
    for step in steps:
        if survey.has(step, BAD_GRADIENT):
            if not (streak or survey.suggests_scaler or survey.has(step, INFINITE_GRADIENT)):
                return verdict.blame(step)
            streak.append(step)
            went_on = False
            # With accumulation, one skipped update spans any number of steps.
            if len(streak) > LONGEST_BACKOFF and not survey.suggests_scaler:
                break
        elif survey.has(step, GRADIENT):
            verdict.overflows += streak
            streak = []
        elif survey.has(step, OUTCOME):
            went_on = True
    if len(streak) >= PERSISTENT:
        remark = (
            f"Gradients were non-finite at {len(streak)} or more recorded steps in a row; if a "
            "loss scaler is at work, register it to show which updates it skipped."
        )
        return verdict.blame(streak[0], remark)
    if streak and not went_on:
        return verdict.blame(streak[0])
    verdict.overflows += streak
    return verdict.blame(fault)
