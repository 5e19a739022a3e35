"""The base of the rules on losses, which turns rows into points that can be compared."""

from __future__ import annotations

import bisect
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tevent.rules._builtin.base import BuiltIn
from tevent.rules._builtin.selection import LOSSES
from tevent.trials._data_sets import DataSet, data_sets, is_result
from tevent.trials._rows import TRAIN, Rows

UNNAMED: DataSet = "", 0
_LONGEST_EVALUATION = 10_000


class Loss(NamedTuple):
    """One point of a loss's curve."""

    name: str
    mode: int
    worker: str
    step: int
    mode_step: int
    total: float
    data_set: DataSet = UNNAMED
    steps: int = 1
    """How many steps `total` is the sum of."""

    @property
    def value(self) -> float:
        return self.total / self.steps

    @property
    def series(self) -> tuple[str, int, str, DataSet]:
        return self.name, self.mode, self.worker, self.data_set

    @property
    def stretch(self) -> tuple[int, int]:
        """A key that steps of one mode share, until a step of another mode comes between them."""
        return self.mode, self.step - self.mode_step


def pooled(losses: Sequence[Loss]) -> Loss:
    """One point for all of these, which lies at the last one's step."""
    total, steps = sum(loss.total for loss in losses), sum(loss.steps for loss in losses)
    return losses[-1]._replace(total=total, steps=steps)


@dataclass
class _Stretch:
    """One worker's consecutive EVAL or PREDICT steps. Its steps are numbered within that mode."""

    key: tuple[int, int]
    start: int
    """The last known step of this mode before the stretch."""
    last: int = -1
    steps: int = 0
    losses: list[Loss] = field(default_factory=list)
    results: dict[str, list[int]] = field(default_factory=dict)

    def evaluations(self) -> list[list[Loss]]:
        """For each loss and data set, its values by step."""
        found = data_sets(self.results, self.start, self.last)
        ends, parts = list(found), defaultdict(list)
        for loss in self.losses:
            data_set = found[ends[bisect.bisect_left(ends, loss.mode_step)]]
            parts[data_set, loss.name].append(loss._replace(data_set=data_set))
        return list(parts.values())


class OnLosses(BuiltIn):
    """Each training step is a point. A whole evaluation of one data set is one point too, once it
    has ended: its steps differ only in their batches, which are often sorted by class or length."""

    _ROLE = LOSSES
    _NEEDS = ("mean",)
    _RECALLS = True

    def _begin(self) -> None:
        self._open: dict[str, _Stretch] = {}
        self._last_steps: dict[tuple[str, int], int] = {}
        self._is_first = True

    @abstractmethod
    def _judge_losses(self, losses: Iterable[Loss]) -> None:
        """Judges the next points."""

    def _judge(self, rows: Rows) -> None:
        self._judge_losses(self._points(rows))

    def _finish(self) -> None:
        self._judge_losses(self._last_points(apart=not self._judged))

    def _points(self, rows: Rows) -> Iterator[Loss]:
        is_loss, names = self._chosen.mask(rows), rows.source.names
        is_marker = rows.where(is_result) & (rows["mode"] > TRAIN)
        rows = rows.replacing({"is_loss": is_loss}).take(is_loss | is_marker).averaged()
        columns = rows.tuples("is_loss", "name", "mode", "worker", "step", "mode_step", "mean")
        workers = rows.source.labels["worker"].texts
        for is_chosen, name, mode, worker, *rest in columns:
            row = Loss(names[name], mode, workers[worker], *rest)
            stretch = self._open.get(row.worker)
            is_full = stretch and stretch.steps >= _LONGEST_EVALUATION
            if stretch and (
                stretch.key != row.stretch or (is_full and row.mode_step > stretch.last)
            ):
                self._is_first = self._is_first and not stretch.losses
                self._last_steps[row.worker, stretch.key[0]] = stretch.last
                yield from map(pooled, self._open.pop(row.worker).evaluations())
            if mode <= TRAIN:
                yield row
            else:
                self._hold(row, is_chosen)

    def _hold(self, row: Loss, is_loss: bool) -> None:
        if row.worker not in self._open:
            start = self._last_steps.get((row.worker, row.mode), -1)
            self._open[row.worker] = _Stretch(row.stretch, start)
        stretch = self._open[row.worker]
        stretch.steps, stretch.last = stretch.steps + (row.mode_step > stretch.last), row.mode_step
        if is_loss:
            stretch.losses.append(row)
        if is_result(row.name):
            stretch.results.setdefault(row.name, []).append(row.mode_step)

    def _last_points(self, apart: bool) -> Iterator[Loss]:
        """Ends the evaluations that are still open. With `apart`, and if no evaluation came
        before, each of their steps is a point of its own."""
        left, self._open = self._open, {}
        for evaluation in (one for stretch in left.values() for one in stretch.evaluations()):
            yield from evaluation if apart and self._is_first else [pooled(evaluation)]
