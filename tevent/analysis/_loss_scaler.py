"""Tells the overflows that a loss scaler absorbs from gradients that are at fault.

`LossScaler` follows the steps in order. The rule `ExplodingTensor` feeds it as they come, and
`first_fault` feeds it a whole run.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from tevent.analysis._names import LOSS_SCALE, STEP_SKIPPED
from tevent.trials._rows import Mask, Rows

PERSISTENT = 3  # overflows in a row that no longer pass for chance
LONGEST_BACKOFF = 16  # halvings from the usual first scale, 2**16, to 1
STUCK = "The loss scaler skipped its last {:,} updates, and has not recovered."

# What a step holds, on any worker
FAULT = 1  # a non-finite value that no overflow explains
GRADIENT = 2
BAD_GRADIENT = 4
INFINITE_GRADIENT = 8
OUTCOME = 16  # a loss or gradient that the model computed, finite or not


class StepFlags(Counter[int]):
    """The flags above, by step. A step that was never added has none."""

    def add(self, rows: Rows, fault: Mask, gradient: Mask, bad: Mask, infinite: Mask) -> None:
        """Each mask marks the rows that set the flag of that name."""
        masks = fault, gradient, bad, infinite, rows.of_kind("loss", "gradient")
        flags = FAULT, GRADIENT, BAD_GRADIENT, INFINITE_GRADIENT, OUTCOME
        for flag, mask in zip(flags, masks, strict=True):
            for step in np.unique(rows["step"][mask]).tolist():
                self[step] |= flag


class LossScaler:
    """A scaler's state, by its own rows if the hook saw it, and else by how gradients recover.

    `suspected` says that the run shows signs of an unseen scaler, such as a float16 tensor.
    """

    def __init__(self, suspected: bool = False) -> None:
        self.skipped: dict[int, bool] = {}
        """For each step of the rows last read at which the scaler decided: whether it skipped."""
        self.skips: list[int] = []
        """The steps of the updates that the scaler has skipped since it last let one through."""
        self.in_doubt: list[int] = []
        """The steps of the non-finite gradients since the last finite ones."""
        self.recovered: list[int] = []
        """The steps that were in doubt, and turned out harmless."""
        self._scales: dict[int, float] = {}
        self._scale, self._suspected = math.inf, suspected
        self._copes = self._went_on = False
        self._first_decision = math.inf

    def read(self, rows: Rows) -> list[int]:
        """Takes the scaler's own rows from among these, and returns their steps in order."""
        decisions = sorted(rows.named(STEP_SKIPPED).tuples("step", "max"))
        self.skipped = {step: flag > 0 for step, flag in decisions}  # on any worker
        self._first_decision = min([self._first_decision, *self.skipped])
        self._scales = dict(rows.named(LOSS_SCALE).tuples("step", "max"))
        return sorted({*self.skipped, *self._scales})

    def follow(self, step: int) -> bool:
        """Moves on to a step, and says whether the scaler absorbs an overflow at it.

        With accumulated gradients, it decides only some steps after the overflow.
        """
        self._scale = self._scales.get(step, self._scale)
        if step in self.skipped:
            self.skips.append(step)
            if not self.skipped[step]:
                self.skips.clear()
            self._copes = not self.is_stuck()
        return self._copes and self.skipped.get(step, True)

    def has_collapsed(self) -> bool:
        """Whether the scaler keeps skipping at a scale below 1, which rules out the scale."""
        return len(self.skips) >= PERSISTENT and self._scale < 1

    def is_stuck(self) -> bool:
        """Whether the scaler has skipped more updates than a search for its scale explains."""
        return self.has_collapsed() or len(self.skips) >= 2 * LONGEST_BACKOFF

    def await_recovery(self, step: int, flags: int) -> list[int]:
        """Moves on to a step, and returns the steps whose gradients it shows to be at fault.

        Without a scaler's rows, only a run that goes on unharmed shows that an update was skipped.
        """
        if flags & FAULT:
            return self.settle()
        if flags & BAD_GRADIENT:
            if not (self.in_doubt or self._suspected or flags & INFINITE_GRADIENT):
                return [step]
            self.in_doubt.append(step)
            self._went_on = False
            # With accumulation, one skipped update of a suspected scaler spans any number of steps.
            if len(self.in_doubt) > LONGEST_BACKOFF and not self._suspected:
                return self.settle()
        elif flags & GRADIENT:
            self.recovered += self.in_doubt
            self.in_doubt = []
        elif flags & OUTCOME:
            # A scaler's rows say what it skipped, so a finite loss excuses nothing.
            self._went_on = step < self._first_decision
        return []

    def settle(self) -> list[int]:
        """Ends the wait, and returns the steps in doubt unless they are few and the run went on."""
        steps, self.in_doubt = self.in_doubt, []
        if len(steps) >= PERSISTENT or not self._went_on:
            return steps
        self.recovered += steps
        return []


class FirstFault(NamedTuple):
    step: int | None
    remark: str
    """Why the step's gradients are no mere overflow."""
    overflows: list[int]
    """The steps before it whose non-finite gradients are not blamed."""


def first_fault(flags: StepFlags, scaler_rows: Rows, suspected: bool) -> FirstFault:
    """Judges with hindsight, so a fault is dated to the first of the overflows that led to it."""
    scaler = LossScaler(suspected)
    fault = min((step for step in flags if flags[step] & FAULT), default=None)
    steps = sorted(s for s in {*flags, *scaler.read(scaler_rows)} if fault is None or s < fault)
    if scaler.skipped:
        return _by_scaler_rows(scaler, flags, steps, fault)
    verdicts = (scaler.await_recovery(step, flags[step]) for step in steps)
    blamed, remark = next(filter(None, verdicts), None) or scaler.settle(), ""
    if len(blamed) >= PERSISTENT:
        remark = (
            f"Gradients were non-finite at {len(blamed)} or more recorded steps in a row; if a "
            'loss scaler is at work, save_scalar("step_skipped", flag) shows what it skipped.'
        )
    return FirstFault(blamed[0] if blamed else fault, remark, scaler.recovered)


def _by_scaler_rows(
    scaler: LossScaler, flags: StepFlags, steps: list[int], fault: int | None
) -> FirstFault:
    harmless: list[int] = []
    skipped: list[int] = []  # overflows since the last update, which the scaler has skipped
    undecided: list[int] = []  # and those on which it has yet to decide
    for step in steps:
        scaler.follow(step)
        if flags[step] & BAD_GRADIENT:
            undecided.append(step)
        if scaler.skipped.get(step):
            skipped, undecided = skipped + undecided, []
            if skipped and scaler.has_collapsed():
                remark = (
                    f"The loss scaler skipped {len(scaler.skips)} updates in a row, down to a "
                    "scale below 1, so its scale is not the cause."
                )
                return FirstFault(skipped[0], remark, harmless)
        elif step in scaler.skipped:
            harmless += skipped
            skipped = []
            if undecided:
                remark = "The loss scaler did not skip this update."
                return FirstFault(undecided[0], remark, harmless)
    if skipped and fault is None and scaler.is_stuck():
        return FirstFault(skipped[0], STUCK.format(len(scaler.skips)), harmless)
    if undecided and (fault is not None or len(undecided) > LONGEST_BACKOFF):
        return FirstFault(undecided[0], "", harmless + skipped)
    return FirstFault(fault, "", harmless + skipped + undecided)
