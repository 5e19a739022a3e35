"""Feeds a run's rows to the detectors: all at once for `diagnose`, or as they come for a rule."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tevent.analysis._diagnosis.detectors import OF_EVENTS, OF_TRENDS, Detector, nonfinite, ranks
from tevent.analysis._diagnosis.finding import Clue, Finding
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.ranking import ranked
from tevent.analysis._diagnosis.sample import Sample
from tevent.analysis._diagnosis.tensors import INPUT, LOSS, UNUSED, Tensors
from tevent.analysis._names import STEP_SKIPPED
from tevent.analysis._nonfinite import Examination, examine
from tevent.analysis._refreshing import no_refresh
from tevent.analysis._splits import Summaries, names_validation
from tevent.exceptions import DamagedRunError
from tevent.trials import Trial, create_trial
from tevent.trials._rows import EVAL, TRAIN, Rows, rank_order
from tevent.trials._run import CAPTURE, RUNNING, Location, Patterns, Run, chooser
from tevent.trials._shards import MERGED_COLUMNS
from tevent.trials.trial import run_of

_UNREAD = ("abs_min", "abs_max", "abs_mean")  # no detector uses them, but pooling expects them
_COLUMNS = (
    *("step", "mode", "mode_step", "train_step", "worker", "seq", "name", "kind", "digest"),
    *(column for column in MERGED_COLUMNS if column not in _UNREAD),
)
_PIECE_ROWS = 1 << 18
_CONTEXT, _AFTERMATH = 128, 16  # the steps before and after an event that tell what it was
_FULL_WORKERS = 4  # of further ones, only the inputs and losses are kept


class _Stretch:
    """The steps between two seams, beyond which there may be another model."""

    def __init__(self, run: Run, tensors: Tensors) -> None:
        self._run, self._tensors, self._summaries = run, tensors, Summaries()
        self._overviews: dict[str, Sample] = defaultdict(lambda: Sample(thins=True))
        self._recent: dict[str, Sample] = defaultdict(lambda: Sample(thins=False))
        self._replicas = ranks.ReplicaWatch()
        self._events: list[Clue] = []
        """Those before `_settled`, which no later step can change."""
        self._settled, self._last = 0, -1
        self.lacks: dict[str, str | None] = {}
        """For each kind, why it could not be checked; None if it has been."""

    def add(self, rows: Rows) -> None:
        role = self._tensors.roles(rows)
        is_used = (role != UNUSED) & (rows["numel"] > 0)
        is_used &= (rows["mode"] <= TRAIN) | ((rows["mode"] == EVAL) & (role == LOSS))
        if not len(
            rows := rows.replacing({"role": role, **dict.fromkeys(_UNREAD, rows["l2"])}).take(
                is_used
            )
        ):
            return
        self._last = int(rows["step"].max())
        if rows.may_repeat():
            rows = rows.sorted(rows["step"], rows["worker"], rows["seq"])
        if len(self._run.writers) > 1:
            self._replicas.add(rows)
        rows = self._run.without_thinned_shards(rows).whole()
        validates = self._are_validations(rows)
        training, validation = rows.take(~validates), rows.take(validates)
        # The steps of one validation have as many steps of other modes before them.
        turn = validation["step"] - np.where(validation["mode"] == EVAL, validation["mode_step"], 0)
        validation = validation.replacing({"mode_step": turn}).sorted(validation["step"])
        validation = validation.merged("worker", "name", "mode_step")
        workers = sorted(self._run.workers(), key=rank_order)
        for worker in (rows.distinct("worker") - {""}) or workers[:1]:
            is_own = training.map("worker", (worker, "").__contains__)
            if worker not in workers[:_FULL_WORKERS]:
                is_own &= (training["role"] == LOSS) | (training["role"] == INPUT)
            self._recent[worker].add(own := training.take(is_own))
            self._overviews[worker].add(
                own, validation.take(validation.map("worker", worker.__eq__))
            )
        if sum(sample.rows for sample in self._recent.values()) >= _PIECE_ROWS // 2:
            self._settle()

    def _are_validations(self, rows: Rows) -> np.ndarray:
        validates = (rows["role"] == LOSS) & ((rows["mode"] == EVAL) | rows.where(names_validation))
        if (validates & rows.of_kind("scalar")).any():
            is_loss = rows["role"] == LOSS
            validates[is_loss] &= ~self._summaries.mask(rows.take(is_loss))
        return np.asarray(validates)

    def _settle(self) -> None:
        """Looks for events among the recent steps, and then forgets most of those."""
        until = max(self._settled, self._last - _AFTERMATH)
        histories = self._histories(is_over=False)
        self._events += [clue for clue in self._recent_events(histories) if clue.at.step < until]
        self._events, self._settled = _first_of_each(self._events), until
        for sample in self._recent.values():
            sample.keep_latest(_CONTEXT + _AFTERMATH)

    def _histories(self, is_over: bool) -> list[History]:
        tensors, workers = self._tensors.by_number, sorted(self._overviews, key=rank_order)
        return [History(self._run, tensors, self._overviews[w], w, is_over) for w in workers]

    def _recent_events(self, overviews: list[History]) -> Iterator[Clue]:
        for overview in overviews:
            worker, tensors = overview.worker, self._tensors.by_number
            recent = self._recent[worker]
            history = History(self._run, tensors, recent, worker, overview.is_over, overview)
            yield from (c for c in self._detected(OF_EVENTS, history) if c.at.step >= self._settled)

    def _detected(
        self, detectors: dict[Detector, tuple[str, ...]], history: History
    ) -> Iterator[Clue]:
        for find, kinds in detectors.items():
            for clue in self._checked(kinds, find, history):
                clue.worker = history.worker
                yield clue

    def _checked(
        self, kinds: Iterable[str], find: Callable[..., Iterable[Clue]], on: object
    ) -> list[Clue]:
        try:
            clues = list(find(on))
        except Unchecked as lack:
            self.lacks = dict.fromkeys(kinds, str(lack)) | self.lacks
            return []
        self.lacks.update(dict.fromkeys(kinds))
        return clues

    def clues(self, is_over: bool) -> list[Clue]:
        if not (histories := self._histories(is_over)):
            histories = [History(self._run, {}, Sample(thins=True), "", is_over)]
        self.lacks = {kind: None for kind, lack in self.lacks.items() if lack is None}
        clues = [*self._events, *self._recent_events(histories)]
        for history in histories[:_FULL_WORKERS]:
            clues += self._detected(OF_TRENDS, history)
        if any(writer.start.world_size > 1 for writer in self._run.writers.values()):
            clues += self._checked(["odd_rank"], ranks.odd_rank, histories)
            clues += self._checked(["replicas_differ"], self._replicas.find, histories)
        self.first = histories[0]
        return _first_of_each(clues)


def _first_of_each(clues: list[Clue]) -> list[Clue]:
    """Of each kind, the first that is sure, and the first of all."""
    firsts: dict[tuple[str, bool], Clue] = {}
    for clue in sorted(clues, key=lambda clue: (clue.at.step, not clue.is_sure)):
        if (clue.kind, True) not in firsts:
            firsts.setdefault((clue.kind, clue.is_sure), clue)
    return list(firsts.values())


class Diagnosis:
    """Takes a run's steps in order, and can tell at any time what is wrong so far.

    Its memory is bounded, and so is the time of `findings`, unless the run holds NaN or Inf.

    Attributes:
        unchecked: After `findings`: the kinds that could not be looked for, each with the reason.
        examination: After `findings`: what the search for NaN and Inf found.
    """

    def __init__(self, trial: Trial, ignore: Patterns = None) -> None:
        self._trial, self._run, self._ignore = trial, run_of(trial), ignore
        self._tensors = Tensors(self._run, chooser(ignore=ignore))
        self._stretch = _Stretch(self._run, self._tensors)
        self._earlier: list[list[Clue]] = []
        """The clues of each stretch before the last seam."""
        self._last_step, self._may_be_spoilt = -1, False
        self.unchecked: dict[str, str] = {}
        self.examination = Examination()

    def add(self, rows: Rows) -> None:
        """Takes all rows of some steps that follow the last, as `Run.rows_at` gives them."""
        if not len(rows):
            return
        are_signs = rows.hold_nonfinite() | ~rows["counted"] | rows.of_kind(CAPTURE)
        self._may_be_spoilt |= bool(are_signs.any() or rows.named(STEP_SKIPPED)["max"].any())
        last = int(rows["step"].max())
        with np.errstate(all="ignore"):
            for seam in (seam for seam in self._run.seams() if self._last_step < seam <= last):
                self._stretch.add(rows.take(rows["step"] < seam))
                self._earlier.append(self._stretch.clues(is_over=True))
                self._tensors = Tensors(self._run, chooser(ignore=self._ignore))
                self._stretch = _Stretch(self._run, self._tensors)
                rows = rows.take(rows["step"] >= seam)
            self._stretch.add(rows)
        self._last_step = last

    def read(self) -> None:
        """Takes the rest of the run, or the steps that have ended if it is going on."""
        run = self._run
        end = run.first_open_step() if run.status == RUNNING else math.inf
        size = max(1, _PIECE_ROWS * (run.last_step() + 1) // max(1, run.row_count()))
        columns = [*_COLUMNS, "shard", *["extra"] * run.was_imported()]
        for first in itertools.count(self._last_step + 1, size):
            last = end - 1 if first + size > min(end, run.last_step()) else first + size - 1
            self.add(run.source.rows_of(run.reader.table(columns, steps=(first, last))))
            if last == end - 1:
                break

    def findings(self, is_over: bool) -> list[Finding]:
        """`is_over` says that no more steps will come, so that the last ones are judged as such."""
        with np.errstate(all="ignore"):
            stretches = [*self._earlier, self._stretch.clues(is_over)]
        if not self.examination.first and self._may_be_spoilt:
            with no_refresh(self._trial):
                self.examination = examine(self._trial, self._ignore)
        for clue in nonfinite.find(self.examination, self._stretch.first):
            at = sum(seam <= clue.at.step for seam in self._run.seams() if seam <= self._last_step)
            stretches[min(at, len(stretches) - 1)] = [*stretches[min(at, len(stretches) - 1)], clue]
        self.unchecked = {kind: lack for kind, lack in self._stretch.lacks.items() if lack}
        return [finding for clues in stretches for finding in ranked(clues)]


def diagnose(run: Trial | Location, *, ignore: Patterns = None) -> list[Finding]:
    """Says what went wrong in a run, from its statistics. It takes no thresholds.

    It can find only what was recorded. `tevent.watch` records all that it needs, and
    `tevent explain` says what a run lacks.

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
    trial = run if isinstance(run, Trial) else create_trial(run, timeout=0)
    stored = run_of(trial).refresh()
    diagnosis = Diagnosis(trial, ignore)
    diagnosis.read()
    findings = diagnosis.findings(is_over=stored.status != RUNNING)
    if not findings and (lost := stored.lost_rows()):
        raise DamagedRunError(f"nothing is wrong in what could be read, but {lost[0]}")
    return findings
