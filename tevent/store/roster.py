"""A run's writers, and what follows from their records: status, complete steps, hidden steps."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from tevent.store import records
from tevent.store.folder import RunFolder
from tevent.store.format import HEADS, WRITER_ID, head_path, start_path
from tevent.store.liveness import heartbeat_is_fresh, seems_alive
from tevent.store.records import FAILED, FINISHED, RUNNING, STALLED, Head, StartRecord

_HEAD_NAME = re.compile(rf"({WRITER_ID})\.json")


@dataclass
class Writer:
    """A writer that has begun to record."""

    start: StartRecord
    head: Head
    hidden_from: float = math.inf
    """The step from which a later attempt replaces this one."""

    @property
    def last_ended_step(self) -> int:
        return max(self.head.last_ended_step, self.start.first_step - 1)

    @property
    def mode_steps(self) -> dict[str, int]:
        """As of `last_ended_step`."""
        ended_any = self.head.last_ended_step >= self.start.first_step
        return self.head.mode_steps if ended_any else self.start.mode_steps


def status_of(head: Head) -> str:
    return STALLED if head.status == RUNNING and not seems_alive(head) else head.status


def latest_by_rank(writers: list[Writer]) -> list[Writer | None]:
    """For each rank that the newest attempt expects to write, its last writer if it has one.

    `writers` is in the order of `Roster.writers`.
    """
    if not writers:
        return []
    latest = {writer.start.rank: writer for writer in writers}
    return [latest.get(rank) for rank in range(writers[-1].start.writing_workers)]


class Roster:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.heads: dict[str, Head] = {}
        self.writers: dict[str, Writer] = {}
        """By id, oldest attempt first."""
        self._versions: dict[str, object] = {}

    def refresh(self) -> None:
        """One listing, and a read of each head that changed."""
        entries = self.folder.list(HEADS)
        present = {
            match[1]: entries[match[0]] for match in map(_HEAD_NAME.fullmatch, entries) if match
        }
        known = set(self.writers)
        for writer in self.heads.keys() - present.keys():
            self._forget(writer)
        for writer, entry in present.items():
            if entry.version is None or entry.version != self._versions.get(writer):
                try:
                    self._read(writer)
                    self._versions[writer] = entry.version
                except FileNotFoundError:
                    self._forget(writer)
                    continue
            if f"{writer}.ended" in entries and self.heads[writer].status == RUNNING:
                self.heads[writer].status = FINISHED
        if known != set(self.writers):
            self._order_attempts()

    def _forget(self, writer: str) -> None:
        for table in (self.heads, self.writers, self._versions):
            table.pop(writer, None)

    def _load(self, kind: type[records.Record], path: str) -> records.Record:
        return records.decode(kind, self.folder.read(path), f"{self.folder.url}/{path}")

    def _read(self, writer: str) -> None:
        head = self.heads[writer] = self._load(Head, head_path(writer))
        if writer in self.writers:
            self.writers[writer].head = head
        elif head.started:
            self.writers[writer] = Writer(self._load(StartRecord, start_path(writer)), head)

    def _order_attempts(self) -> None:
        ordered = sorted(self.writers.values(), key=lambda w: (w.start.attempt, w.start.time))
        self.writers = {writer.start.writer: writer for writer in ordered}
        restarts = [writer.start for writer in ordered if writer.start.attempt]
        for writer in ordered:
            rank, attempt = writer.start.rank, writer.start.attempt
            writer.hidden_from = min(
                (
                    later.first_step
                    for later in restarts
                    if later.attempt > attempt
                    and (later.rank == rank or rank >= later.writing_workers)
                ),
                default=math.inf,
            )

    def current(self) -> list[Writer | None]:
        return latest_by_rank(list(self.writers.values()))

    def status(self) -> str:
        current = self.current()
        heads = [writer.head for writer in current if writer]
        statuses = {status_of(head) for head in heads}
        waiting = {status_of(head) for head in self.heads.values() if not head.started}
        if RUNNING in statuses | waiting:
            return RUNNING
        if not current:
            return FAILED if FAILED in waiting else STALLED
        for status in (FAILED, STALLED):
            if status in statuses:
                return status
        if None in current:  # the others have finished, and this one may yet come
            return RUNNING if any(map(heartbeat_is_fresh, heads)) else STALLED
        return FINISHED

    def incomplete_ranges(self) -> list[tuple[float, float]]:
        """Half-open ranges of the steps that some worker has not ended."""
        current = self.current()
        unfinished = [w for w in current if w is None or w.head.status != FINISHED]
        frontier = min((w.last_ended_step if w else -1 for w in unfinished), default=math.inf)
        return [(frontier + 1, math.inf)] + [
            (writer.last_ended_step + 1, writer.hidden_from)
            for writer in self.writers.values()
            if writer.head.status == RUNNING
            and writer.last_ended_step + 1 < writer.hidden_from < math.inf
        ]
