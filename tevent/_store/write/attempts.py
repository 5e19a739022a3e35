"""Where a new writer fits into a run that may already have others."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass, field

from tevent._store.liveness import STALL_SECONDS, process_runs
from tevent._store.parquet.columns import within
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import Roster, Writer, awaited, newest_of, status_of
from tevent._store.records import FAILED, FINISHED, RUNNING, STALLED
from tevent._store.write.spool import has_ended_in_spool
from tevent._store.write.writer import is_open_here
from tevent.exceptions import SMDebugRuntimeError


@dataclass(frozen=True)
class Continuation:
    """Where a new writer takes up the run."""

    attempt: int
    last_step: int
    """The last step that all the earlier workers ended, or -1."""
    mode_steps: dict[str, int]
    reached: dict[str, int] = field(default_factory=dict)
    """The last step of each mode that any earlier worker began, even if it did not end it."""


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
    silence = 2.5 * min(head.heartbeat_seconds, STALL_SECONDS)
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


def _reached(reader: RunReader, writers: list[Writer]) -> dict[str, int]:
    """The last step of each mode that the writers began. A killed one may have rows of a step that
    it did not end."""
    steps = [item for writer in writers for item in writer.mode_steps.items()]
    steps += [("GLOBAL", writer.last_ended_step) for writer in writers]
    columns = ["step", "mode", "mode_step", "train_step"]
    for writer in writers:
        if writer.head.status != FINISHED:
            for rows in reader.last_rows(writer.start.writer, columns):
                rows = within(rows, {"step": (writer.last_ended_step + 1, math.inf)})
                for step, mode, mode_step, done in zip(*rows.to_pydict().values(), strict=True):
                    steps += ("GLOBAL", step), (mode, mode_step)
                    if done is not None:
                        steps.append(("train_step", done))
    return dict(sorted(steps))


def continuation(reader: RunReader, newcomer: Newcomer) -> Continuation:
    """Where this rank continues. Every rank of a restarted job gets the same step, in whatever
    order they ask. Refresh the reader's roster first."""
    roster = reader.roster
    if _next_attempt(list(roster.writers.values()), newcomer):
        reader.refresh()  # a killed writer's last file may say more than its head
    writers = list(roster.writers.values())
    attempt = _next_attempt(writers, newcomer)
    before = [writer for writer in writers if writer.start.attempt < attempt]
    if not before:
        return Continuation(attempt, -1, {})
    latest = awaited(before)
    earlier = [writer for writer in latest if writer]
    reached = _reached(reader, earlier)
    if len(earlier) < len(latest):  # a worker that never began has ended no step
        start = before[-1].start
        return Continuation(attempt, start.first_step - 1, start.mode_steps, reached)
    if unfinished := [writer for writer in earlier if writer.head.status != FINISHED]:
        last = min(unfinished, key=lambda writer: writer.last_ended_step)
    else:
        last = max(earlier, key=lambda writer: writer.last_ended_step)
    return Continuation(attempt, last.last_ended_step, last.mode_steps, reached)
