"""Where a new writer fits into a run that may already have others."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Set
from dataclasses import dataclass

from tevent._store.files.spooled import spool_folder
from tevent._store.format import HEADS
from tevent._store.heads import head_numbers
from tevent._store.liveness import PROOF_SECONDS, STALL_SECONDS, process_runs, start_time
from tevent._store.places import Places, is_large
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import Roster, Writer, awaited, newest_of, status_of
from tevent._store.records import FAILED, FINISHED, RUNNING, STALLED
from tevent._store.write.continuations import Continuation, shared, worked_out
from tevent._store.write.spool import has_ended_in_spool
from tevent._store.write.writer import is_open_here
from tevent.exceptions import SMDebugRuntimeError


@dataclass(frozen=True)
class Newcomer:
    """A rank that is looking for its place."""

    rank: int
    world_size: int
    is_expected: bool
    """Whether every rank of its job writes, and tells readers to wait for all."""
    resumes: bool

    def belongs_to(self, attempt: list[Writer]) -> bool:
        """Whether these writers of one attempt are its peers, rather than of an earlier job."""
        is_over = any(
            start.rank == self.rank
            or (start.time and start.world_size != self.world_size)  # else it is a guess
            or (self.is_expected and 0 < start.writing_workers <= self.rank)
            or status_of(head) in (FAILED, STALLED)
            for start, head in ((writer.start, writer.head) for writer in attempt)
        )
        has_finished = all(each and each.head.status == FINISHED for each in awaited(attempt))
        return not (is_over or (self.resumes and has_finished and not self.is_expected))


def survey(
    roster: Roster, newcomer: Newcomer, also: Set[str] = frozenset(), with_waiting: bool = False
) -> Places | None:
    """Refreshes the roster, so that it can answer this module's questions for the newcomer.

    In a large job it reads the earlier writers of its rank, a few of the newest attempt, and
    `also`; the rest of that attempt only if those leave a doubt. `with_waiting` adds the hooks that
    have yet to begin. It returns None for a small job, in which it reads all.
    """
    if not is_large(newcomer.world_size):
        roster.choose = lambda: None
        roster.refresh()
        return None
    folder, places = roster.folder, Places(roster.folder)
    ids = {*(roster.scope or ()), *also, *places.of_ranks({newcomer.rank}), *places.sample()}
    roster.choose = lambda: ids

    def waiting() -> Set[str]:
        return head_numbers(folder.names(HEADS)).keys() - places.known.keys()

    if with_waiting:
        ids |= waiting()
    elif os.path.isdir(spools := spool_folder("")) and (spooled := set(os.listdir(spools))):
        ids |= waiting() & spooled
    roster.refresh()
    if (newest := newest_of(list(roster.writers.values()))) and _leave_doubt(newest, newcomer):
        ids |= places.latest(before=math.inf) | waiting()
        roster.refresh()
    return places


def _leave_doubt(sample: list[Writer], newcomer: Newcomer) -> bool:
    """Whether the rest of an attempt could show that it is over, or that its run has finished."""
    if newcomer.belongs_to(sample):  # one that began after this process did is of its own job
        born = start_time(os.getpid())
        return not any(w.head.status == RUNNING and w.start.time > born for w in sample)
    is_resumed = newcomer.resumes and any(w.start.rank == newcomer.rank for w in sample)
    return not is_resumed and all(writer.head.status == FINISHED for writer in sample)


def refuse_finished(roster: Roster, newcomer: Newcomer) -> None:
    """A run that did not wait for a rank may finish before that comes, which is no fault."""
    if newcomer.resumes or roster.status() != FINISHED:
        return
    if not newcomer.belongs_to(newest_of(list(roster.writers.values()))):
        raise SMDebugRuntimeError(
            f"{roster.folder.url} holds a finished run; choose another out_dir, "
            "or pass resume=True to add to it"
        )


def has_leader(roster: Roster, rank: int, world_size: int) -> bool:
    """Whether rank 0 of this job records here, or a rank below `rank` does so in its place."""
    for writer in newest_of(list(roster.writers.values())):
        start, status = writer.start, status_of(writer.head)
        if start.world_size == world_size and start.rank < rank:
            if start.rank == 0 and status in (RUNNING, FINISHED):
                return True
            if start.writing_workers == 0 and status == RUNNING:
                return True
    return False


def refuse_duplicate(roster: Roster, rank: int) -> None:
    """Raises if another hook is provably writing as this rank."""
    for id, writer in list(roster.writers.items()):
        if writer.start.rank == rank and _is_provably_writing(roster, writer):
            host, pid = writer.start.environment.get("host"), writer.head.process.get("pid")
            raise SMDebugRuntimeError(
                f"{writer.start.worker} of {roster.folder.url} is still being written, by process "
                f"{pid} on {host} (writer {id}); close that hook, choose another out_dir, or give "
                "each process its own RANK, and WORLD_SIZE"
            )


def _is_provably_writing(roster: Roster, writer: Writer) -> bool:
    """For a process on another machine, this waits for a new heartbeat. A recent one proves
    nothing, since a job that was killed a moment ago has one too."""
    head = writer.head
    if head.status != RUNNING or has_ended_in_spool(head.writer):
        return False
    if (runs := process_runs(head)) is not None:
        return runs and (head.process["pid"] != os.getpid() or is_open_here(head.writer))
    period = min(head.heartbeat_seconds, STALL_SECONDS)
    silence = min(2.5 * period, max(1.25 * period, PROOF_SECONDS))
    deadline = time.monotonic() + silence
    while time.time() - head.heartbeat < silence and time.monotonic() < deadline:
        time.sleep(silence / 20)
        roster.refresh()
        if writer.head.heartbeat != head.heartbeat:
            return writer.head.status == RUNNING
    return False


def _next_attempt(writers: list[Writer], newcomer: Newcomer) -> int:
    """The newest attempt, if that is the newcomer's own; else the one after."""
    if not writers:
        return 0
    return writers[-1].start.attempt + (not newcomer.belongs_to(newest_of(writers)))


def continuation(reader: RunReader, newcomer: Newcomer, places: Places | None) -> Continuation:
    """Where this rank continues. Every rank of a restarted job gets the same step, in whatever
    order they ask. Call `survey` first, and pass what it returned."""
    roster = reader.roster
    if not (attempt := _next_attempt(list(roster.writers.values()), newcomer)):
        return Continuation(0, -1, {})
    if places is None:
        reader.shows_only_ends = True
        reader.refresh()  # a killed writer's last file may say more than its head
        return worked_out(reader, _next_attempt(list(roster.writers.values()), newcomer))
    earlier = {id for id, writer in roster.writers.items() if writer.start.attempt < attempt}
    return shared(roster.folder, attempt, newcomer.rank, places, places.unknown - earlier)
