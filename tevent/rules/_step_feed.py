"""Hands out a run's saved steps once each, as they arrive."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tevent._store.records import RUNNING
from tevent.trials import Trial
from tevent.trials._polling import Patience
from tevent.trials._tensor import GLOBAL

_CHUNK_ROWS = 1 << 18


class Cursor:
    """Covers the global steps from `start` up to, but not including, `end`."""

    def __init__(
        self, trial: Trial, start: int = 0, end: float = math.inf, follows: bool = True
    ) -> None:
        self._follows = follows
        self.trial, self._start, self._next, self._end = trial, start, start, end
        self._writers = set(trial._reader.roster.writers)
        self._generation = trial._reader.generation
        self.last_saved = -1
        self.reached_end = self.done = False

    def arrived(self) -> Iterator[list[int]]:
        """The steps that the trial newly shows, in chunks of bounded size, or one empty chunk. A
        step that a crash cut short comes once the run is over. After a restart, the replaced steps
        come again."""
        reader = self.trial._reader
        over, writers = reader.status != RUNNING, reader.roster.writers
        if reader.generation != self._generation:
            new = (writers[id].start.first_step for id in writers.keys() - self._writers)
            self._next = max(self._start, min([self._next, *new]))
        self._writers, self._generation = set(writers), reader.generation

        saved = self.trial._steps.update().of_mode(GLOBAL)[0]
        rows_per_step = max(1, sum(reader.visible.values()) // max(1, len(saved)))
        if not over:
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

    def poll(self) -> Iterator[list[int]]:
        """While a follower works on what it was given, its reads sit out the store's outages."""
        reader = self.trial._reader
        with reader.folder.patience(None if self._follows and reader.status == RUNNING else 0):
            self.trial._refresh(force=True)
            yield from self.arrived()


def keep_polling(polls: Sequence[Callable[[], bool | None]]) -> None:
    """Calls each in turn until it returns None. True means that there was news, and the pauses
    grow while there is none."""
    patience, waiting = Patience(None), list(polls)
    while waiting:
        answers = [poll() for poll in waiting]
        waiting = [poll for poll, news in zip(waiting, answers, strict=True) if news is not None]
        patience = Patience(None) if any(answers) else patience
        if waiting:
            patience.pause()
