"""Diagnoses a run: all at once for `diagnose`, or for a rule as its steps come."""

from __future__ import annotations

import itertools
import math
import os
import warnings
from collections.abc import Callable

import numpy as np

from tevent.analysis._diagnosis.finding import Finding, from_json
from tevent.analysis._diagnosis.ranking import ranked, with_stored
from tevent.analysis._diagnosis.stretch import UNREAD, Stretch
from tevent.analysis._nonfinite import Examination, examine
from tevent.analysis._refreshing import no_refresh
from tevent.config._spelling import quoted
from tevent.exceptions import DamagedRunError, SMDebugTypeError, TeventWarning
from tevent.trials import Trial, create_trial
from tevent.trials._rows import Rows
from tevent.trials._run import RUNNING, Location, Patterns, chooser
from tevent.trials._shards import MERGED_COLUMNS
from tevent.trials.trial import run_of

_COLUMNS = (
    *("step", "mode", "mode_step", "train_step", "worker", "seq", "name", "kind", "digest"),
    *(column for column in MERGED_COLUMNS if column not in UNREAD),
)
_PIECE_ROWS = 1 << 17
_BASIC_KINDS = ("divergence", "vanishing_gradients")  # they need only the loss, and the gradients


class Diagnosis:
    """Takes a run's steps in order, and can tell at any time what is wrong so far.

    Its memory is bounded, and so is the time of `findings`, unless it must search for a NaN. The
    steps before `since` are only a background: no event or NaN in them is told of.

    Attributes:
        unchecked: After `findings`: the kinds that could not be looked for, each with the reason.
        examination: After `findings`: what the search for the run's first NaN or Inf found.
    """

    def __init__(self, trial: Trial, ignore: Patterns = None, since: int = 0) -> None:
        self._trial, self._run, self._ignore = trial, run_of(trial), ignore
        self._stretch = Stretch(self._run, since, chooser(ignore=ignore))
        self._earlier: list[Finding] = []
        """Those of the stretches before the last seam."""
        self._last_step, self._seam = -1, 0
        self._stored: list[Finding] = []
        """What a compaction found in steps that were thinned before they came here."""
        self._has_ignored_stored = False
        self.unchecked: dict[str, str] = {}
        self.examination = Examination()

    def add(self, rows: Rows) -> None:
        """Takes all rows of some steps that follow the last, as `Run.rows_at` gives them."""
        last = int(rows["step"].max(initial=self._last_step))
        if self._last_step + 1 < self._run.reader.compaction().thinned_before:
            self._stored = list(map(from_json, self._run.compacted_findings()))
        with np.errstate(all="ignore"):
            for seam in (seam for seam in self._run.seams() if self._last_step < seam <= last):
                self._stretch.add(rows.take(rows["step"] < seam))
                self._earlier = self._findings(is_over=True, end=seam)
                self._seam, start = seam, max(seam, self._stretch.start)
                self._stretch = Stretch(self._run, start, chooser(ignore=self._ignore))
                rows = rows.take(rows["step"] >= seam)
            self._stretch.add(rows)
        self._last_step = last

    @property
    def blindness(self) -> str | None:
        """After `findings`: why their absence would not mean health, if it would not."""
        if self._has_ignored_stored:
            return (
                "retention has thinned the run, and of those steps only an ignored finding is known"
            )
        lacks = [self.unchecked.get(kind) for kind in _BASIC_KINDS]
        return self._stretch.failure or (f"{lacks[0]}, and {lacks[1]}" if all(lacks) else None)

    def read(self, check: Callable[[], object] = int) -> None:
        """Takes the rest of the run, or the steps that have ended if it is going on. It calls
        `check` between pieces."""
        run = self._run
        end = run.first_open_step() if run.status == RUNNING else math.inf
        size = max(1, _PIECE_ROWS * (run.last_step() + 1) // max(1, run.row_count()))
        columns = [*_COLUMNS, "shard", *["extra"] * run.was_imported()]
        for first in itertools.count(self._last_step + 1, size):
            check()
            last = end - 1 if first + size > min(end, run.last_step()) else first + size - 1
            self.add(run.source.rows_of(run.reader.table(columns, steps=(first, last))))
            if last == end - 1:
                break

    def findings(self, is_over: bool) -> list[Finding]:
        """`is_over` says that no more steps will come, so that the last ones are judged as such."""
        with np.errstate(all="ignore"):
            found = self._findings(is_over, math.inf)
        is_chosen = chooser(ignore=self._ignore)
        stored = [f for f in self._stored if not f.tensor or is_chosen(f.tensor)]
        self._has_ignored_stored = len(stored) < len(self._stored)
        return with_stored(found, stored, self._run.seams())

    def _findings(self, is_over: bool, end: float) -> list[Finding]:
        stretch = self._stretch
        if stretch.needs_examining(is_over):
            with no_refresh(self._trial):
                found = examine(self._trial, self._ignore, stretch.start)
                stretch.examined(found if not found.first or found.first.step < end else None)
                if not self.examination.first:
                    self.examination = (
                        examine(self._trial, self._ignore) if stretch.start else found
                    )
        findings = ranked(stretch.clues(is_over))
        where = f", since the seam at step {self._seam}" * bool(self._seam)
        self.unchecked = {kind: lack + where for kind, lack in stretch.lacks.items() if lack}
        return [*self._earlier, *findings]


def diagnose(run: Trial | Location, *, ignore: Patterns = None) -> list[Finding]:
    """Says what went wrong in a run, from its statistics. It takes no thresholds.

    It can find only what was recorded. `tevent.watch` records all that it needs, and
    `tevent explain` says what a run lacks. A run with neither losses nor gradients gives a warning.

    Args:
        run: A trial, or a run's path or URL. The job may still be running.
        ignore: Patterns of names to pass over, such as a best score that starts at Inf.

    Returns:
        A `Finding` for each fault, with the likeliest cause first. It is empty for a healthy run.

    Raises:
        DamagedRunError: If nothing was found, but some of the run's rows are lost.

    Example:
        >>> with tevent.Hook("runs/spike") as hook:
        ...     for step in range(60):
        ...         hook.begin_step()
        ...         hook.save_scalar("loss", 9.0 if 30 <= step < 35 else 2 - step / 100)
        >>> [(finding.kind, finding.step) for finding in tevent.diagnose("runs/spike")]
        [('loss_spike', 30)]
    """
    if not isinstance(run, Trial | str | os.PathLike):
        raise SMDebugTypeError(f"diagnose takes a trial, or a run's path or URL, not {quoted(run)}")
    trial = run if isinstance(run, Trial) else create_trial(run, timeout=0)
    stored = run_of(trial).refresh()
    diagnosis = Diagnosis(trial, ignore)
    diagnosis.read()
    findings = diagnosis.findings(is_over=stored.status != RUNNING)
    if not findings and (lost := stored.lost_rows()):
        raise DamagedRunError(f"nothing is wrong in what could be read, but {lost[0]}")
    if not findings and (lacks := diagnosis.blindness):
        warnings.warn(f"too little could be checked for a diagnosis: {lacks}", TeventWarning, 2)
    return findings
