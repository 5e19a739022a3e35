"""A hook's part in a run: whether it writes, as which worker and attempt, and from which step."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

from tevent._core.recorder import Recorder, Request
from tevent._session.counters import GLOBAL, counters_at
from tevent._session.environment import describe_environment
from tevent._session.ranks import Rank, current_rank
from tevent._store.files.folder import RunFolder
from tevent._store.files.spooled import spooled_files
from tevent._store.format import CAPTURE, STATE
from tevent._store.liveness import is_gone
from tevent._store.places import Place, Places
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import status_of
from tevent._store.records import FAILED, FINISHED, RUNNING, StartRecord
from tevent._store.write.attempts import (
    Newcomer,
    continuation,
    has_leader,
    refuse_duplicate,
    refuse_finished,
    survey,
)
from tevent._store.write.continuations import Continuation
from tevent._store.write.options import StoreOptions
from tevent._store.write.spool import has_ended_in_spool, send_spooled
from tevent._store.write.writer import RunWriter
from tevent._warnings import warn_safely
from tevent.exceptions import StoreUnavailable

# How long a rank looks for rank 0 before it records for itself. In a joined job the wait is free
# while rank 0 is late, since the first collective would wait for it too.
PATIENCE_SECONDS, JOINED_PATIENCE_SECONDS = 1.0, 5.0
# Without these, a rank's own rules would take an overflow that its loss scaler absorbs for a fault.
_SCALER_NAMES = ("scalar/loss_scale", "scalar/step_skipped")


class Attempt:
    """Finds its place in the run when the hook is built, and again in `settle` at the first step,
    since the script may have made its process group in between.

    Unless all workers are to write, a rank above 0 leaves the writing to rank 0, with two
    exceptions. It stores its shards. And it stands in for a rank 0 that is not in the folder.
    """

    rank: Rank
    continuation: Continuation
    shard_holders: Set[int] = frozenset()
    """The ranks that have shards, from when the script has any that may be wanted."""
    shards_only = False
    """Whether another rank records all that is no shard."""
    seconds_in_hook: Callable[[], float] = float
    """The time that the script has spent in the hook so far."""
    is_tentative = False
    """Whether it leaves no run unless it has begun."""
    final_folder: Callable[[], RunFolder | None] | None = None
    """Asked as the first step begins, when the process's job is certain. None means to stay."""
    _places: Places | None = None
    _stands_in = _goes_back = _has_given_up = False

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
        self.begun, self._resumes = False, resume
        self._built_at = self._look_at = time.monotonic()
        self.rank, self.continuation = current_rank(), Continuation(0, -1, {})
        if self._always_writes:
            self._take_place()
            return
        with contextlib.suppress(StoreUnavailable):
            self._look()
            if not (self.rank.is_joined or self._is_led()):  # it may have the folder to itself
                refuse_finished(self._roster, self._newcomer)
            self.continuation = continuation(self._reader, self._newcomer, self._places)

    @classmethod
    def absent(cls) -> Attempt:
        """For a hook that takes no part in any run."""
        attempt = cls.__new__(cls)
        attempt.writer, attempt.begun, attempt.rank = None, True, current_rank()
        attempt.continuation = Continuation(0, -1, {})
        return attempt

    @property
    def _always_writes(self) -> bool:
        return self.all_workers or not self.rank.index

    @property
    def _newcomer(self) -> Newcomer:
        is_expected = self.all_workers and not self.rank.is_task
        return Newcomer(self.rank.index, self.rank.world_size, is_expected, self._resumes)

    def _look(self) -> None:
        own = {self.writer.id} if self.writer else set()
        needs_leader = not (self._always_writes or self.writer)
        self._places = survey(self._roster, self._newcomer, own, with_waiting=needs_leader)

    def settle(self) -> None:
        """A store that fails now must not end the training: what was seen of it before will do."""
        if self._goes_back:
            self._replace_writer()
            self.join_for_shards()
            return
        self.rank = current_rank()
        try:
            if folder := self.final_folder and self.final_folder():
                self.withdraw()
                self.folder, self._reader = folder, RunReader(folder, warns=False)
                self._roster = self._reader.roster
            if self._always_writes:
                self._take_place()
            else:
                self._follow_or_stand_in()
        except StoreUnavailable as error:
            if self.writer is None:
                if self._always_writes:
                    raise
                self._give_up(error)

    def _give_up(self, cause: object) -> None:
        self._has_given_up = True
        warn_safely(f"{self.rank.worker} records nothing: {cause}")

    def withdraw(self) -> None:
        """Takes back a writer that has not begun."""
        if writer := self.writer:
            self.writer = None
            writer.withdraw()

    def _follow_or_stand_in(self) -> None:
        self.withdraw()  # the hook may have been built before the process had its rank
        self.shards_only = self._finds_leader()
        self._stands_in = not self.shards_only
        if self._stands_in or self.shard_holders:
            self._take_place()
        else:  # it counts its steps as rank 0 does, in case shards come later
            self.continuation = continuation(self._reader, self._newcomer, self._places)

    def _finds_leader(self) -> bool:
        if self.rank.is_joined:
            return self._comes_true(self._is_led, time.monotonic() + JOINED_PATIENCE_SECONDS)
        return self._comes_true(self._is_led, self._built_at + PATIENCE_SECONDS)

    def _comes_true(self, condition: Callable[[], bool], deadline: float) -> bool:
        """Reads the roster until the condition holds or the deadline has passed, at least once."""
        pause = 0.01
        while True:
            self._look()
            if (holds := condition()) or (left := deadline - time.monotonic()) <= 0:
                return holds
            time.sleep(min(pause, left))
            pause = min(2 * pause, 0.5)

    def _is_led(self) -> bool:
        """A hook that has yet to begin has stored no rank, but only rank 0 announces one early."""
        waiting = (head for head in self._roster.heads.values() if not head.started)
        if self.writer is None and RUNNING in map(status_of, waiting):
            return True
        return has_leader(self._roster, self.rank.index, self.rank.world_size)

    def look_for_leader(self) -> None:
        """Between steps: a stand-in gives way to a rank 0 that has come late. It looks ever more
        seldom."""
        if self._stands_in and not self.shards_only and (now := time.monotonic()) >= self._look_at:
            self._look_at = now + (now - self._built_at) / 4
            with contextlib.suppress(StoreUnavailable):
                self._look()
                self.shards_only = self._is_led()

    def leaves_out(self, request: Request) -> bool:
        """Whether this tensor is another rank's to record."""
        if not self.shards_only or request.shard:
            return False
        return request.kind not in (CAPTURE, STATE) and request.name not in _SCALER_NAMES

    def absent_holders(self) -> list[int]:
        """The ranks whose shards this attempt lacks, as far as the store tells."""

        def absent() -> Set[int]:
            starts: list[StartRecord | Place] = [w.start for w in self._roster.writers.values()]
            starts += self._places.known.values() if self._places else ()
            present = {start.rank for start in starts if start.attempt >= self.continuation.attempt}
            return self.shard_holders - present - {self.rank.index}

        with contextlib.suppress(StoreUnavailable):
            if not self._comes_true(lambda: not absent(), time.monotonic() + PATIENCE_SECONDS):
                return sorted(absent())
        return []

    def _take_place(self) -> None:
        self._look()
        if self.writer and self.writer.id not in self._roster.heads:
            raise StoreUnavailable(f"{self.folder.url} is missing")
        if self.writer is None:
            refuse_finished(self._roster, self._newcomer)
        refuse_duplicate(self._roster, self.rank.index)
        if self.writer is None:
            self._send_earlier_spools()
        self.continuation = continuation(self._reader, self._newcomer, self._places)
        if self.writer is None:
            self.folder.create()
            self.writer = RunWriter(self.folder, self._options)

    def join_for_shards(self) -> bool:
        """Gives a writer to a rank that has settled without one and now has shards.

        Returns whether it did. If so, call `begin`.
        """
        if self.writer or self._has_given_up or not self.shard_holders:
            return False
        try:
            self._look()
            if not self._roster.heads or self._roster.newest_attempt > self.continuation.attempt:
                raise StoreUnavailable(
                    f"{self.folder.url} no longer holds the run that it began in"
                )
            self.writer = RunWriter(self.folder, self._options)
        except StoreUnavailable as error:
            self._give_up(error)
        return self.writer is not None

    def _send_earlier_spools(self) -> None:
        """Stores what this worker's earlier attempts left on this machine in an outage."""
        for id, head in list(self._roster.heads.items()):
            if writer := self._roster.writers.get(id):
                is_own = writer.start.rank == self.rank.index
            else:  # even its start record is in the spool
                is_own = (self._stands_in or not self.rank.index) and (
                    status_of(head) != RUNNING or has_ended_in_spool(id)
                )
            if is_own and spooled_files(id):
                send_spooled(self.folder, id, is_gone(head))
                self._look()

    def restart(self) -> None:
        """Goes back. The old writer stays until the next step, in case the job ends before then."""
        self.begun, self._goes_back = False, True
        self.continuation = replace(self.continuation, attempt=self.continuation.attempt + 1)

    def give_way(self) -> None:
        """Leaves the run to other processes. Its next step, if any, comes after theirs."""
        if self.writer and (self.begun or self._goes_back):
            self.writer.close(FINISHED)
            self.writer = None
        self.withdraw()
        self.begun, self._goes_back, self._resumes, self.final_folder = False, False, True, None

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
        self.is_tentative = False
        self.begun, first_step = True, mode_steps[GLOBAL] + 1
        if self.writer is None:
            return None
        start = StartRecord(
            writer=self.writer.id,
            worker=self.rank.worker,
            rank=self.rank.index,
            attempt=self.continuation.attempt,
            world_size=self.rank.world_size,
            writing_workers=self._expected_workers(),
            first_step=first_step,
            mode_steps=mode_steps,
            time=time.time(),
            collections=collections,
            environment=describe_environment(),
            seam=first_step > 0 and not was_told,
            config=config,
        )
        return self.writer.begin(start, self.seconds_in_hook)

    def _expected_workers(self) -> int:
        """How many ranks readers wait for. They also count any other from when it begins."""
        if self.all_workers and (self.rank.index or not self.rank.is_task):
            return self.rank.world_size
        return 0 if self._stands_in else 1

    def close(self, error: str | None) -> None:
        if self.is_tentative:
            self.withdraw()
        if self.writer:
            self.writer.close(FINISHED if error is None else FAILED, error)
