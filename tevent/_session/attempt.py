"""A hook's part in a run: whether it writes, as which worker and attempt, and from which step."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from tevent._core.recorder import Recorder
from tevent._session.counters import GLOBAL, counters_at
from tevent._session.environment import describe_environment
from tevent._session.ranks import Rank, current_rank
from tevent._store.files.folder import RunFolder
from tevent._store.files.spooled import spooled_files
from tevent._store.liveness import is_gone
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import status_of
from tevent._store.records import FAILED, FINISHED, RUNNING, StartRecord
from tevent._store.write.attempts import (
    Continuation,
    continuation,
    refuse_duplicate,
    refuse_finished,
)
from tevent._store.write.options import StoreOptions
from tevent._store.write.spool import has_ended_in_spool, send_spooled
from tevent._store.write.writer import RunWriter
from tevent.exceptions import StoreUnavailable


class Attempt:
    """Finds its place in the run when the hook is built, and again in `settle` at the first step,
    since the script may have made its process group in between."""

    rank: Rank
    continuation: Continuation
    _goes_back = False

    def __init__(
        self,
        folder: RunFolder,
        options: StoreOptions,
        all_workers: bool,
        resume: bool,
    ) -> None:
        self.flush_seconds = options.flush_seconds
        self.folder, self._options, self.all_workers = folder, options, all_workers
        self._reader = RunReader(folder, warns=False)
        self._roster = self._reader.roster
        self.writer: RunWriter | None = None
        """None on a rank that does not write."""
        self.begun = False
        self._find_place(refuse_if_finished=not resume)

    @classmethod
    def absent(cls) -> Attempt:
        """For a hook that takes no part in any run."""
        attempt = cls.__new__(cls)
        attempt.writer, attempt.begun, attempt.rank = None, True, current_rank()
        attempt.continuation = Continuation(0, -1, {})
        return attempt

    def settle(self) -> None:
        """A store that fails now must not end the training: what was seen of it before will do."""
        if self._goes_back:
            self._replace_writer()
            return
        try:
            self._find_place()
        except StoreUnavailable:
            if self.writer is None:
                raise

    def _find_place(self, refuse_if_finished: bool = False) -> None:
        self.rank = current_rank()
        if self.rank.index and not self.all_workers:
            if self.writer:
                self.writer.withdraw()
            self.writer, self.continuation = None, Continuation(0, -1, {})
            return
        self._roster.refresh()
        if self.writer and self.writer.id not in self._roster.heads:
            raise StoreUnavailable(f"{self.folder.url} is missing")
        if refuse_if_finished:
            refuse_finished(self._roster)
        refuse_duplicate(self._roster, self.rank.index)
        if self.writer is None:
            self._send_earlier_spools()
        self.continuation = continuation(self._reader, self.rank.index)
        if self.writer is None:
            self.folder.create()
            self.writer = RunWriter(self.folder, self._options)

    def _send_earlier_spools(self) -> None:
        """Stores what this worker's earlier attempts left on this machine in an outage."""
        for id, head in list(self._roster.heads.items()):
            if writer := self._roster.writers.get(id):
                is_own = writer.start.rank == self.rank.index
            else:  # even its start record is in the spool
                is_own = not self.rank.index and (
                    status_of(head) != RUNNING or has_ended_in_spool(id)
                )
            if is_own and spooled_files(id):
                send_spooled(self.folder, id, is_gone(head))
                self._roster.refresh()

    def restart(self) -> None:
        """Goes back. The old writer stays until the next step, in case the job ends before then."""
        self.begun, self._goes_back = False, True
        self.continuation = replace(self.continuation, attempt=self.continuation.attempt + 1)

    def _replace_writer(self) -> None:
        """The new writer asks nothing of the store, which may be away."""
        self._goes_back = False
        if self.writer:
            self.writer = self.writer.successor()

    def earlier_counters(self, step: int | None = None) -> dict[str, int]:
        """Where the earlier attempts left off. Unless `step` goes back, that is after all that
        they stored, so that nothing is hidden."""
        earlier = self.continuation
        if step is not None and step <= earlier.reached.get(GLOBAL, -1):
            return counters_at(earlier.last_step, earlier.mode_steps)
        return counters_at(earlier.reached.get(GLOBAL, -1), earlier.reached)

    def begin(
        self,
        mode_steps: dict[str, int],
        collections: list[dict[str, Any]],
        config: dict[str, Any],
        was_told: bool,
    ) -> Recorder | None:
        """`was_told` says that `mode_steps` come from the script or from a checkpoint."""
        self.begun, first_step = True, mode_steps[GLOBAL] + 1
        if self.writer is None:
            return None
        start = StartRecord(
            writer=self.writer.id,
            worker=self.rank.worker,
            rank=self.rank.index,
            attempt=self.continuation.attempt,
            world_size=self.rank.world_size,
            writing_workers=self.rank.world_size if self.all_workers else 1,
            first_step=first_step,
            mode_steps=mode_steps,
            time=time.time(),
            collections=collections,
            environment=describe_environment(),
            seam=first_step > 0 and not was_told,
            config=config,
        )
        return self.writer.begin(start)

    def close(self, error: str | None) -> None:
        if self.writer:
            self.writer.close(FINISHED if error is None else FAILED, error)
