"""A hook's part in a run: whether it writes, as which worker and attempt, and from which step."""

from __future__ import annotations

import time
from typing import Any

from tevent._core.recorder import Recorder
from tevent._recording.environment import describe_environment
from tevent._recording.ranks import Rank, current_rank
from tevent._tensorboard import Follower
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
    _export: Follower | None = None

    def __init__(
        self,
        folder: RunFolder,
        options: StoreOptions,
        all_workers: bool,
        resume: bool,
        tensorboard_dir: str | None,
    ) -> None:
        self.flush_seconds = options.flush_seconds
        self._tensorboard_dir = tensorboard_dir
        self.folder, self._options, self._all_workers = folder, options, all_workers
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
        self.writer = self.writer or RunWriter(self.folder, self._options)

    def restart(self) -> None:
        """The new writer's head comes first, so that the run never looks finished in between."""
        self.begun = False
        if earlier := self.writer:
            self.writer = RunWriter(self.folder, self._options)
            self._close(earlier, FINISHED, None)
            self.settle()
            earlier.raise_losses()

    def begin(
        self,
        first_step: int,
        mode_steps: dict[str, int],
        collections: list[dict[str, Any]],
        was_told: bool,
    ) -> Recorder | None:
        """`was_told` says that `first_step` comes from the script or from a checkpoint."""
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
            seam=first_step > 0 and not was_told,
        )
        recorder = self.writer.begin(start)
        if self._tensorboard_dir:
            self._export = Follower(
                self.folder, self.writer.id, self._tensorboard_dir, self.flush_seconds
            )
        return recorder

    def flush(self, seconds: float) -> None:
        if self.writer:
            self.writer.flush(seconds)
            if self._export:
                self._export.flush(seconds)

    def close(self, status: str, error: str | None) -> None:
        if self.writer:
            self._close(self.writer, status, error)

    def _close(self, writer: RunWriter, status: str, error: str | None) -> None:
        writer.close(status, error)
        if export := self._export:
            self._export = None
            export.close()
