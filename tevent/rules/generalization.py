"""The rules that compare training with validation, epoch by epoch."""

from __future__ import annotations

import functools
import math
import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from tevent.rules.built_in import BuiltIn
from tevent.rules.parameters import Count, Magnitude, Patterns, Whole
from tevent.rules.rows import EVAL, Rows
from tevent.rules.selection import LOSSES

_VALIDATION = "val|valid|validation|eval|test"
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_VALIDATION}|train|training)(?![a-z])")


@functools.lru_cache(maxsize=4096)
def _stem_and_split(name: str) -> tuple[str, bool]:
    """`val_loss` has the stem of `train/loss` and `loss`, and is a validation loss by its name."""
    lower = name.lower().removeprefix("scalar/")
    validates = any(not word.startswith("train") for word in _SPLIT_WORD.findall(lower))
    return re.sub(r"[\W_]", "", _SPLIT_WORD.sub("", lower)), validates


@dataclass
class _Phase:
    """One loss over an unbroken stretch of training or of validation."""

    name: str = ""
    worker: str = ""
    step: int = 0
    total: float = 0.0
    count: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.count


@dataclass(eq=False, repr=False)
class _ByEpoch(BuiltIn):
    """An epoch is a stretch of training and the validation after it. It ends when training goes on
    at a later step."""

    _RECALLS = True

    def _begin(self) -> None:
        self._epochs: dict[str, tuple[dict[str, _Phase], dict[str, _Phase]]] = {}

    @abstractmethod
    def _judge_epoch(
        self, stem: str, training: _Phase | None, validation: _Phase | None
    ) -> None: ...

    def _judge_step(self, stem: str, phase: _Phase, loss: float) -> None:
        """Sees each training loss as it comes."""

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows)
        rows = rows.take(rows["mode"] <= EVAL).averaged()
        names, workers = rows.source.names, rows.source.labels["worker"].texts
        points = [
            (
                step,
                mode == EVAL or _stem_and_split(names[code])[1],
                names[code],
                workers[worker],
                loss,
            )
            for step, mode, code, worker, loss in rows.tuples(
                "step", "mode", "name", "worker", "mean"
            )
        ]
        for step, validates, name, worker, loss in sorted(points, key=lambda point: point[:2]):
            stem = _stem_and_split(name)[0]
            epoch = self._epochs.setdefault(worker, ({}, {}))
            if not validates and any(phase.step < step for phase in epoch[1].values()):
                self._end_epoch(worker)
            phase = epoch[validates].setdefault(stem, _Phase(name, worker))
            phase.step, phase.total, phase.count = step, phase.total + loss, phase.count + 1
            if not validates:
                self._judge_step(stem, phase, loss)

    def _end_epoch(self, worker: str) -> None:
        training, validation = self._epochs[worker]
        if len(training) == len(validation) == 1:  # a pair, whatever their names
            self._judge_epoch(*next(iter(training.items())), *validation.values())
        elif validation:
            for stem in {**training, **validation}:
                self._judge_epoch(stem, training.get(stem), validation.get(stem))
        training.clear()
        validation.clear()

    def _finish(self) -> None:
        for worker in self._epochs:
            self._end_epoch(worker)


@dataclass(eq=False, repr=False)
class Overfit(_ByEpoch):
    """Fires when the validation loss exceeds the training loss by the share `ratio_threshold`, in
    more than `patience` epochs in a row."""

    tensor_regex: Patterns = None
    start_step: Whole = 0
    patience: Whole = 1
    ratio_threshold: Magnitude = 0.1

    def _begin(self) -> None:
        super()._begin()
        self._chosen = self._selection(LOSSES, patterns=self.tensor_regex)
        self._streaks: dict[Hashable, int] = defaultdict(int)

    def _judge_epoch(self, stem: str, training: _Phase | None, validation: _Phase | None) -> None:
        if not (training and validation) or validation.step < self.start_step:
            return
        self._judged += 1
        gap, key = validation.mean - training.mean, (stem, validation.worker)
        ratio = gap / abs(training.mean) if training.mean else gap * math.inf
        self._streaks[key] = self._streaks[key] + 1 if ratio > self.ratio_threshold else 0
        if self._streaks[key] > self.patience:
            words = (
                f"averages {validation.mean:.4g} in validation and {training.mean:.4g} in "
                f"training, a gap of {ratio:.0%}, over {100 * self.ratio_threshold:g}%"
            )
            finding = ratio, self.ratio_threshold, words
            self._fire(validation.step, validation.name, validation.worker, finding)

    def _shortfall(self) -> str:
        return (
            f"no validation loss follows a training loss from step {self.start_step} on; save "
            '"losses" in both modes, with hook.set_mode(modes.TRAIN) and modes.EVAL'
        )


@dataclass
class _Record:
    best: float = math.inf
    last: float = math.inf
    misses: int = 0


@dataclass(eq=False, repr=False)
class Overtraining(_ByEpoch):
    """Fires when a loss has not beaten its best epoch by `delta` for so many epochs. Before any
    validation each step counts as an epoch, unless the loss moves by more than `delta`."""

    patience_train: Count = 5
    patience_validation: Count = 10
    delta: Magnitude = 0.01

    def _begin(self) -> None:
        super()._begin()
        self._chosen = self._selection(LOSSES)
        self._records: dict[Hashable, _Record] = defaultdict(_Record)
        self._validated = False

    def _judge_step(self, stem: str, phase: _Phase, loss: float) -> None:
        if not self._validated:
            record = self._records[stem, phase.worker, "steps"]
            if abs(loss - record.last) > self.delta:
                record.best = math.inf
            self._compare(record, phase, loss, self.patience_train, "training steps")

    def _judge_epoch(self, stem: str, training: _Phase | None, validation: _Phase | None) -> None:
        self._validated = True
        for phase, patience, what in (
            (training, self.patience_train, "epochs of training"),
            (validation, self.patience_validation, "validations"),
        ):
            if phase:
                record = self._records[stem, phase.worker, what]
                self._compare(record, phase, phase.mean, patience, what)

    def _compare(
        self, record: _Record, phase: _Phase, loss: float, patience: int, what: str
    ) -> None:
        self._judged += record.last < math.inf
        record.last, needed = loss, record.best - self.delta
        record.best, record.misses = (
            (loss, 0) if loss < needed else (record.best, record.misses + 1)
        )
        if record.misses >= patience:
            words = (
                f"is {loss:.4g}, and has not fallen below {needed:.4g} in {record.misses} {what}"
            )
            self._fire(phase.step, phase.name, phase.worker, (loss, needed, words))
