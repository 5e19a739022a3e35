"""Whether what a rule looked at can speak for the whole run."""

from __future__ import annotations

import re

import numpy as np

from tevent.analysis._loss_scaler import PERSISTENT
from tevent.config._naming import is_loss
from tevent.trials import Trial
from tevent.trials._rows import Mask, Rows
from tevent.trials._tensor import GLOBAL
from tevent.trials.trial import run_of


def _is_hooks_own(name: str, kind: str) -> bool:
    return bool(re.fullmatch(r"scalar/(learning_rate[\d.]*|loss_scale|step_skipped)", name))


def are_telling(rows: Rows) -> Mask:
    """Marks the losses and tensors. Other scalars, such as a learning rate, are saved at every
    step and say nothing of the model."""
    return ~rows.of_kind("scalar") | rows.where(is_loss)


def unwatched(trial: Trial, first: int, last: int) -> str | None:
    """Given the first and last step that a rule looked at, says so if more steps came after them
    than they span. Only the steps since the last seam count."""
    run = run_of(trial)
    end = run.last_step()
    first = max([first, *(seam for seam in run.seams() if seam <= end)])
    if last < first:
        return f"none of its tensors was saved since the seam at step {first}"
    after = end - last
    mode, mode_step = trial.mode_modestep(last)
    if mode not in (None, GLOBAL):  # a long evaluation at the end has no gradients to miss
        ends = (w.mode_steps.get(mode.name, -1) for w in run.current_writers() if mode)
        after = min(after, max(ends, default=-1) - (mode_step or 0))
    if after <= last - first + 1:
        return None
    saved = f"only at step {last}" if first == last else f"only from step {first} to {last}"
    return f"it had tensors to judge {saved}, and the job went on to step {end}; save more steps"


class Coverage:
    """Follows the rows that a built-in rule selects, to tell whether "healthy" would be earned.

    `judges_nonfinite` says that a tensor with NaN or Inf still gets a verdict from the rule, and
    `takes_all` that the rule selects every tensor.
    """

    def __init__(self, judges_nonfinite: bool, takes_all: bool) -> None:
        self._judges_nonfinite, self._takes_all = judges_nonfinite, takes_all
        self._spans: dict[tuple[bool, bool], tuple[int, int]] = {}
        """The first and last step, by whether the rows are telling, and are of training."""
        self._spoilt: dict[tuple[str, int], int] = {}
        """By name and mode: the step since which it has held NaN or +Inf."""

    def add(self, rows: Rows) -> None:
        telling = rows.take(are_telling(rows))
        others = rows.take(~rows.where(_is_hooks_own)) if self._takes_all else rows
        for is_telling, some in ((True, telling), (False, others)):
            for trains, steps in ((True, some.training()["step"]), (False, some["step"])):
                if len(steps):
                    first = self._spans.get((is_telling, trains), (int(steps[0]),))[0]
                    self._spans[is_telling, trains] = first, int(steps[-1])
        if not self._judges_nonfinite:
            self._follow_spoilt(rows)

    def _follow_spoilt(self, rows: Rows) -> None:
        spoilt = rows["nan_count"] + rows["posinf_count"] > 0
        if not (self._spoilt or spoilt.any()):
            return
        names = rows.source.names
        for span in rows.by_step():
            part = slice(span.start, span.stop)
            if not (self._spoilt or spoilt[part].any()):
                continue
            step, mode = int(rows["step"][span.start]), int(rows["mode"][span.start])
            bad = set(rows["name"][part][spoilt[part]].tolist())
            for code in np.unique(rows["name"][part]).tolist():
                since = self._spoilt.pop((names[code], mode), step)
                if code in bad:
                    self._spoilt[names[code], mode] = since

    def doubt(self, trial: Trial) -> str | None:
        """Why the rule saw too little to speak for the run, if it did."""
        if not self._spans:
            return "only the learning rate or the loss scale was saved" if self._takes_all else None
        first, last = self._spans[max(self._spans)]
        for (name, _), since in self._spoilt.items():
            # A loss scaler's overflow may happen to fall on the last steps.
            if since == first or run_of(trial).last_step() - since + 1 >= PERSISTENT:
                return f"{name} holds NaN or Inf from step {since} on, which it cannot judge"
        return unwatched(trial, first, last)
