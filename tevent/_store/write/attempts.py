"""Where a new writer fits into a run that may already have others."""

from __future__ import annotations

import math
import os
import time
from dataclasses import dataclass, field

from tevent._store.liveness import STALL_SECONDS, process_runs
from tevent._store.parquet.columns import within
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import Roster, Writer, latest_by_rank, status_of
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


def refuse_finished(roster: Roster) -> None:
    if roster.status() == FINISHED:
        raise SMDebugRuntimeError(
            f"{roster.folder.url} holds a finished run; choose another out_dir, "
            "or pass resume=True to add to it"
        )


def refuse_duplicate(roster: Roster, rank: int) -> None:
    """Raises if another hook is provably writing as this rank."""
    for id, writer in list(roster.writers.items()):
        if writer.start.rank == rank and _is_provably_writing(roster, writer):
            host, pid = writer.start.environment.get("host"), writer.head.process.get("pid")
            raise SMDebugRuntimeError(
                f"{writer.start.worker} of {roster.folder.url} is still being written, by process "
                f"{pid} on {host} (writer {id}); close that hook, choose another out_dir, or give "
                "each process its own RANK"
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


def _next_attempt(writers: list[Writer], rank: int) -> int:
    """The newest attempt, if that still waits for this rank; else the one after."""
    newest = writers[-1].start.attempt if writers else 0
    is_over = any(
        writer.start.rank == rank
        or writer.start.writing_workers <= rank
        or status_of(writer.head) in (FAILED, STALLED)
        for writer in writers
        if writer.start.attempt == newest
    )
    return newest + is_over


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


def continuation(reader: RunReader, rank: int) -> Continuation:
    """Where this rank continues. Every rank of a restarted job gets the same step, in whatever
    order they ask. Refresh the reader's roster first."""
    roster = reader.roster
    if _next_attempt(list(roster.writers.values()), rank):
        reader.refresh()  # a killed writer's last file may say more than its head
    writers = list(roster.writers.values())
    attempt = _next_attempt(writers, rank)
    before = [writer for writer in writers if writer.start.attempt < attempt]
    if not before:
        return Continuation(attempt, -1, {})
    latest = latest_by_rank(before)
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
