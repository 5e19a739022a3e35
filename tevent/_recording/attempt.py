"""A hook's part in a run: whether it writes, as which worker and attempt, and from which step."""

from __future__ import annotations

import time
from typing import Any

from tevent._core.recorder import Recorder
from tevent._recording.environment import describe_environment
from tevent._recording.ranks import Rank, current_rank
from tevent.store.attempts import Continuation, continuation, refuse_duplicate, refuse_finished
from tevent.store.folder import RunFolder
from tevent.store.notices import warn_safely
from tevent.store.options import StoreOptions
from tevent.store.reader import RunReader
from tevent.store.records import FINISHED, StartRecord
from tevent.store.spool import spool_folder, spooled_files
from tevent.store.writer import RunWriter


class Attempt:
    """The rank is looked up again by `settle`, since a process group may be made after the hook."""

    rank: Rank

    def __init__(
        self, folder: RunFolder, options: StoreOptions, all_workers: bool, resume: bool
    ) -> None:
        self._folder, self._options, self._all_workers = folder, options, all_workers
        self._reader = RunReader(folder, warns=False)
        self._roster = self._reader.roster
        self.writer: RunWriter | None = None
        """None on a rank that does not write."""
        self.begun = False
        self.settle(refuse_if_finished=not resume)
        for id, writer in self._roster.writers.items():
            if writer.start.rank == self.rank.index and spooled_files(id):
                warn_safely(
                    f"an earlier attempt left files for {folder.url} in {spool_folder(id)}; "
                    "`tevent repair` sends them once this job has ended"
                )

    @classmethod
    def absent(cls) -> Attempt:
        """For a hook that takes no part in any run."""
        attempt = cls.__new__(cls)
        attempt.writer, attempt.begun, attempt.rank = None, True, current_rank()
        return attempt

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
        if self.continuation.attempt:
            self._reader.refresh()  # a killed writer's last file may say more than its head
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
