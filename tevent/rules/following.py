"""Hands out a run's saved steps once each, as they arrive."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tevent.store.records import RUNNING
from tevent.trials import Trial
from tevent.trials.polling import Patience
from tevent.trials.tensor import GLOBAL

_CHUNK_ROWS = 1 << 18


class Cursor:
    """Covers the global steps from `start` up to, but not including, `end`."""

    def __init__(
        self, trial: Trial, start: int = 0, end: float = math.inf, refreshes: bool = True
    ) -> None:
        self._refreshes = refreshes
        self._trial, self._start, self._next, self._end = trial, start, start, end
        self._writers = set(trial._reader.roster.writers)
        self._generation = trial._reader.generation
        self.last_saved = -1
        self.reached_end = start >= end
        self.done = self.reached_end

    def arrived(self) -> Iterator[list[int]]:
        """The new steps in chunks of bounded size, or one empty chunk. A step that a crash cut
        short comes once the run is over. After a restart, the replaced steps come again."""
        trial, reader = self._trial, self._trial._reader
        if self._refreshes:
            trial._refresh(force=True)
        over, writers = reader.status != RUNNING, reader.roster.writers
        if reader.generation != self._generation:
            new = (writers[id].start.first_step for id in writers.keys() - self._writers)
            self._next = max(self._start, min([self._next, *new]))
        self._writers, self._generation = set(writers), reader.generation

        saved = trial._steps.update().of_mode(GLOBAL)[0]
        rows_per_step = max(1, sum(reader.visible.values()) // max(1, len(saved)))
        if not over:  # and only a restart leaves an incomplete step before a complete one
            saved = saved[saved < reader.roster.incomplete_ranges()[0][0]]
        self.last_saved = int(saved.max(initial=-1))
        self.reached_end = self.last_saved >= self._end - 1
        self.done = over or self.reached_end
        steps = saved[np.searchsorted(saved, self._next) : np.searchsorted(saved, self._end)]
        size = max(1, _CHUNK_ROWS // rows_per_step)
        for at in range(0, max(1, len(steps)), size):
            chunk: list[int] = steps[at : at + size].tolist()
            self._next = chunk[-1] + 1 if chunk else self._next
            yield chunk


def follow(cursors: list[Cursor]) -> Iterator[tuple[int, list[int]]]:
    """Chunks of steps, each with the index of its cursor, until every cursor is done."""
    patience = Patience(None)
    while True:
        for index, cursor in enumerate(cursors):
            for steps in () if cursor.done else cursor.arrived():
                patience = Patience(None) if steps else patience
                yield index, steps
        if all(cursor.done for cursor in cursors):
            return
        patience.pause()
