"""Hands out a run's saved steps once each, as they arrive."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tevent.trials import Trial
from tevent.trials._polling import Patience
from tevent.trials._run import RUNNING
from tevent.trials.trial import run_of

_CHUNK_ROWS = 1 << 18


class Cursor:
    """Covers the global steps from `start` up to, but not including, `end`."""

    def __init__(
        self, trial: Trial, start: int = 0, end: float = math.inf, follows: bool = True
    ) -> None:
        self._follows = follows
        self.trial, self._start, self._next, self._end = trial, start, start, end
        self._writers = set(run_of(trial).writers)
        self._generation = run_of(trial).generation
        self.last_saved = -1
        self.reached_end = self.done = False

    def arrived(self) -> Iterator[list[int]]:
        """The steps that the trial newly shows, in chunks of bounded size, or one empty chunk. A
        step that a crash cut short comes once the run is over. After a restart, the replaced steps
        come again."""
        run = run_of(self.trial)
        over, writers = run.status != RUNNING, run.writers
        if run.generation != self._generation:
            new = (writers[id].start.first_step for id in writers.keys() - self._writers)
            self._next = max(self._start, min([self._next, *new]))
        self._writers, self._generation = set(writers), run.generation

        saved = run.saved_steps()
        rows_per_step = max(1, run.row_count() // max(1, len(saved)))
        if not over:
            saved = saved[saved < run.first_open_step()]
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
        run = run_of(self.trial)
        with run.patience(None if self._follows and run.status == RUNNING else 0):
            run.refresh(force=True)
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
