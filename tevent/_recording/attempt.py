"""A hook's part in a run: whether it writes, as which worker and attempt, and from which step."""

from __future__ import annotations

import time
from typing import Any

from tevent._core.recorder import Recorder
from tevent._recording.environment import describe_environment
from tevent._recording.ranks import current_rank
from tevent.store.attempts import Continuation, continuation, refuse_duplicate, refuse_finished
from tevent.store.folder import RunFolder
from tevent.store.options import StoreOptions
from tevent.store.records import FINISHED, StartRecord
from tevent.store.roster import Roster
from tevent.store.writer import RunWriter


class Attempt:
    """The rank is looked up again by `settle`, since a process group may be made after the hook."""

    def __init__(
        self, folder: RunFolder, options: StoreOptions, all_workers: bool, resume: bool
    ) -> None:
        self._folder, self._options, self._all_workers = folder, options, all_workers
        self._roster = Roster(folder)
        self.writer: RunWriter | None = None
        """None on a rank that does not write."""
        self.begun = False
        self.settle(refuse_if_finished=not resume)

    def settle(self, refuse_if_finished: bool = False) -> None:
        self.rank = current_rank()
        self.continuation = Continuation(0, -1, {})
        if self.rank.index and not self._all_workers:
            if self.writer:
                self.writer.withdraw()
            self.writer = None
            return
        self._roster.refresh()
        if refuse_if_finished:
            refuse_finished(self._roster)
        refuse_duplicate(self._roster, self.rank.index)
        self.continuation = continuation(self._roster, self.rank.index)
        self.writer = self.writer or RunWriter(self._folder, self._options)

    def restart(self) -> None:
        """The new writer's head comes first, so that the run never looks finished in between."""
        self.begun = False
        if earlier := self.writer:
            self.writer = RunWriter(self._folder, self._options)
            earlier.close(FINISHED)
            self.settle()
            earlier.raise_losses()

    def begin(
        self, first_step: int, mode_steps: dict[str, int], collections: list[dict[str, Any]]
    ) -> Recorder | None:
        self.begun = True
        if self.writer is None:
            return None
        start = StartRecord(
            writer=self.writer.id,
            worker=self.rank.worker,
            rank=self.rank.index,
            attempt=self.continuation.attempt,
            world_size=self.rank.world_size,
            writing_workers=self.rank.world_size if self._all_workers else 1,
            first_step=first_step,
            mode_steps=mode_steps,
            time=time.time(),
            collections=collections,
            environment=describe_environment(),
        )
        return self.writer.begin(start)
