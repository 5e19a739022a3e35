"""A run's losses, as points that can be compared with each other."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tevent.rules.rows import TRAIN, Rows

_LONGEST_EVALUATION = 10_000


class Loss(NamedTuple):
    name: str
    mode: int
    worker: str
    step: int
    mode_step: int
    value: float

    @property
    def series(self) -> tuple[str, int, str]:
        return self.name, self.mode, self.worker


def _mean(losses: list[Loss]) -> Loss:
    return losses[-1]._replace(value=sum(loss.value for loss in losses) / len(losses))


class Losses:
    """Each training step is a point. So is a whole evaluation, once it has ended: its steps differ
    only in their batches, which are often sorted by class or by length."""

    def __init__(self) -> None:
        self._open: dict[str, dict[str, list[Loss]]] = {}
        self._stretches: dict[str, tuple[int, int]] = {}
        self._is_first = True

    def of(self, rows: Rows) -> Iterator[Loss]:
        rows = rows.averaged()
        columns = rows.tuples("name", "mode", "worker", "step", "mode_step", "mean")
        names, workers = rows.source.names, rows.source.labels["worker"].texts
        for name, mode, worker, *rest in columns:
            loss = Loss(names[name], mode, workers[worker], *rest)
            stretch = mode, loss.step - loss.mode_step  # which a step of another mode changes
            held = len(self._open.get(loss.worker, {}).get(loss.name, ()))
            if self._stretches.get(loss.worker) != stretch or held >= _LONGEST_EVALUATION:
                self._stretches[loss.worker] = stretch
                for evaluation in self._open.pop(loss.worker, {}).values():
                    self._is_first = False
                    yield _mean(evaluation)
            if mode <= TRAIN:
                yield loss
            else:
                self._open.setdefault(loss.worker, {}).setdefault(loss.name, []).append(loss)

    def at_end(self, apart: bool) -> Iterator[Loss]:
        """The last evaluation. If it is the only one, `apart` gives its steps instead."""
        left, self._open = self._open, {}
        for evaluation in (one for of_worker in left.values() for one in of_worker.values()):
            yield from evaluation if apart and self._is_first else [_mean(evaluation)]
