"""Gathers the steps between two seams, and runs the detectors on them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tevent.analysis._diagnosis.detectors import OF_EVENTS, OF_TRENDS, Detector, nonfinite, ranks
from tevent.analysis._diagnosis.finding import Clue
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.sample import Sample
from tevent.analysis._diagnosis.tensors import INPUT, LOSS, SETTING, UNUSED, Tensors
from tevent.analysis._masks import is_gradient
from tevent.analysis._names import STEP_SKIPPED
from tevent.analysis._nonfinite import Examination
from tevent.analysis._splits import Summaries, names_validation
from tevent.trials._rows import EVAL, TRAIN, Rows, rank_order
from tevent.trials._run import CAPTURE, Run

UNREAD = ("abs_min", "abs_max", "abs_mean")  # no detector uses them, but pooling expects them
_RECENT_ROWS = 1 << 17
_CONTEXT, _AFTERMATH = 128, 16  # the steps before and after an event that tell what it was
_DOUBTFUL = 8
_FULL_WORKERS = 4  # of further ones, only the inputs and losses are kept


class Stretch:
    """The steps between two seams, beyond which there may be another model.

    Events and NaN are looked for from the step `start` on.
    """

    def __init__(self, run: Run, start: int, is_chosen: Callable[[str], bool]) -> None:
        self._run, self.start = run, start
        self._tensors, self._summaries = Tensors(run, is_chosen), Summaries()
        self._examination, self._examined_at = Examination(), start - 1
        self._is_spoilt = self._may_be_spoilt = False
        self._overviews: dict[str, Sample] = defaultdict(lambda: Sample(thins=True))
        self._recent: dict[str, Sample] = defaultdict(lambda: Sample(thins=False))
        self._replicas = ranks.ReplicaWatch()
        self._events: list[Clue] = []
        """Those before `_settled`, which no later step can change."""
        self._settled, self._last = start, -1
        self.failure: str | None = None
        self.lacks: dict[str, str | None] = {}
        """For each kind, why it could not be checked; None if it has been."""

    def add(self, rows: Rows) -> None:
        if not len(rows):
            return
        self._last = int(rows["step"].max())
        self._note_nonfinite(rows)
        role = self._tensors.roles(rows)
        is_used = (role != UNUSED) & (rows["numel"] > 0)
        # The extremes that a compaction keeps would be a biased sample.
        is_used &= (role == LOSS) | (role == SETTING) | ~self._run.compacted(rows["step"])
        is_used &= (rows["mode"] <= TRAIN) | ((rows["mode"] == EVAL) & (role == LOSS))
        rows = rows.replacing({"role": role, **dict.fromkeys(UNREAD, rows["l2"])}).take(is_used)
        if not len(rows):
            return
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
        if sum(sample.rows for sample in self._recent.values()) >= _RECENT_ROWS:
            self._settle()

    def _note_nonfinite(self, rows: Rows) -> None:
        if len(odd := rows.take(rows.hold_nonfinite() | ~rows["counted"] | rows.of_kind(CAPTURE))):
            is_grave = (odd["nan_count"] + odd["posinf_count"] > 0) & ~odd.where(is_gradient)
            self._may_be_spoilt, self._is_spoilt = True, self._is_spoilt or bool(is_grave.any())
        self._may_be_spoilt |= bool(rows.named(STEP_SKIPPED)["max"].any())

    def needs_examining(self, is_over: bool) -> bool:
        """The search reads the whole run. So masks and overflows, which are mostly harmless, set
        it off only when the steps have doubled."""
        is_due = is_over or self._last - self.start > 2 * (self._examined_at - self.start)
        return not self._examination.first and (self._is_spoilt or (self._may_be_spoilt and is_due))

    def examined(self, found: Examination | None) -> None:
        self._examination, self._examined_at = found or Examination(), self._last
        self._is_spoilt = False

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
        clues: list[Clue] = []
        try:
            clues.extend(find(on))  # what it found before it met a lack still counts
        except Unchecked as lack:
            self.lacks = dict.fromkeys(kinds, str(lack)) | self.lacks
        except Exception as error:  # the other detectors may yet find the fault
            self.failure = f"{find.__module__.rpartition('.')[2]}.py failed with {error!r}"
            self.lacks.update(dict.fromkeys(kinds, self.failure))
        else:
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
        clues += nonfinite.find(self._examination, histories[0])
        return _first_of_each(clues)


def _first_of_each(clues: list[Clue]) -> list[Clue]:
    """Of each kind, the first that is sure, and a few of the doubtful ones before it."""
    kept: dict[str, list[Clue]] = defaultdict(list)
    for clue in sorted(clues, key=lambda clue: (clue.at.step, not clue.is_sure)):
        if not ((own := kept[clue.kind]) and own[-1].is_sure):
            own.append(clue)
    return [clue for own in kept.values() for clue in own[:1] + own[1:][-_DOUBTFUL:]]
