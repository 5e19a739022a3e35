"""A run's writers, and what follows from their records: status, complete steps, hidden steps."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import dataclass

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.files.retries import retried
from tevent._store.format import head_path, start_path
from tevent._store.liveness import heartbeat_is_fresh, seems_alive
from tevent._store.read.catalog import Catalog
from tevent._store.read.head_reader import HeadReader
from tevent._store.read.recovery import start_from_rows
from tevent._store.records import FAILED, FINISHED, RUNNING, STALLED, Head, StartRecord
from tevent.exceptions import DamagedRunError, StoreUnavailable

Choice = Callable[[], Set[str] | None]
"""Gives the ids of the writers to read at a refresh, or None for all."""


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
        """Each mode's counter at `last_ended_step`."""
        ended_any = self.head.last_ended_step >= self.start.first_step
        return self.head.mode_steps if ended_any else self.start.mode_steps


def status_of(head: Head) -> str:
    """The head's status, or STALLED if it says running and its writer seems dead."""
    return STALLED if head.status == RUNNING and not seems_alive(head) else head.status


def newest_of(writers: list[Writer]) -> list[Writer]:
    """The writers of the newest attempt. `writers` is in the order of `Roster.writers`."""
    return [writer for writer in writers if writer.start.attempt == writers[-1].start.attempt]


def latest_by_rank(writers: list[Writer]) -> list[Writer | None]:
    """The last writer, if there is one, of each rank that the newest attempt has or expects."""
    starts = [writer.start for writer in newest_of(writers)]
    expected = max((start.writing_workers for start in starts), default=0)
    latest = {writer.start.rank: writer for writer in writers}
    return [latest.get(rank) for rank in sorted({*range(expected), *(s.rank for s in starts)})]


def awaited(writers: list[Writer]) -> list[Writer | None]:
    """`latest_by_rank`, without the ranks that are not coming to this folder. That is so if it
    lacks rank 0, or if no other has come long after rank 0 has finished."""
    latest = latest_by_rank(writers)
    present = [writer for writer in latest if writer]
    if not present or not latest[0]:
        return [*present]
    head = present[0].head
    is_alone = len(present) == 1 and head.status == FINISHED and not heartbeat_is_fresh(head)
    return [*present] if is_alone else latest


class Roster:
    """The writers of a run, as of the last `refresh`."""

    def __init__(self, folder: RunFolder, choose: Choice = lambda: None) -> None:
        self.folder, self.choose = folder, choose
        self.scope: Set[str] | None = None
        """What `choose` last returned. Unless that is None, the roster knows of no other writer."""
        self.heads: dict[str, Head] = {}
        self.writers: dict[str, Writer] = {}
        """Those that have begun to record, by id, oldest attempt first."""
        self.damage: dict[str, str] = {}
        """What is wrong with each record that had to be guessed, by its path."""
        self._head_reader = HeadReader(folder)

    def refresh(self) -> None:
        """Lists the heads and reads those that changed. If it raises, the roster is unchanged."""
        scope = self.choose()
        found = self._head_reader.read(self.writers.keys(), scope)
        known = set(self.writers)
        new = [id for id, each in found.items() if each.head.started and id not in known]
        contents = self.folder.read_many(list(map(start_path, new)))
        starts = {id: self._start(id, contents.get(start_path(id))) for id in new}

        self.scope = scope
        self.heads = {id: each.head for id, each in found.items()}
        self.writers = {id: writer for id, writer in self.writers.items() if id in found}
        for id, each in found.items():
            self.damage.pop(head_path(id), None)
            if each.damage:
                self.damage[head_path(id)] = each.damage
            if start := starts.get(id):
                self.writers[id] = Writer(start, each.head)
            elif id in self.writers:
                self.writers[id].head = each.head
        if known != set(self.writers):
            self._order_attempts()

    def _start(self, id: str, content: bytes | None) -> StartRecord | None:
        path = start_path(id)
        if content is None:  # it was stored before the head, so the read may have been stale
            with contextlib.suppress(FileNotFoundError):
                content = retried(lambda: self.folder.read(path), 6, final=(StoreUnavailable,))
        try:
            return records.decode(StartRecord, content or b"", f"{self.folder.url}/{path}")
        except DamagedRunError as error:
            self.damage[path] = str(error) if content else f"{self.folder.url}/{path} is missing"
            return start_from_rows(self.folder, id)

    def _order_attempts(self) -> None:
        """Sorts the writers by attempt, and sets the step from which each is hidden."""
        ordered = sorted(self.writers.values(), key=lambda w: (w.start.attempt, w.start.time))
        self.writers = {writer.start.writer: writer for writer in ordered}
        # The lowest first step among later attempts, by rank and by number of workers.
        by_rank: dict[int, float] = defaultdict(lambda: math.inf)
        by_count: dict[int, float] = defaultdict(lambda: math.inf)
        for _, attempt in itertools.groupby(reversed(ordered), key=lambda w: w.start.attempt):
            writers = list(attempt)
            for writer in writers:
                rank = writer.start.rank
                without_it = (step for count, step in by_count.items() if count <= rank)
                writer.hidden_from = min([by_rank[rank], *without_it])
            for start in (writer.start for writer in writers):
                by_rank[start.rank] = min(by_rank[start.rank], start.first_step)
                if start.time:  # else it was recovered, and its number of workers is a guess
                    count = start.writing_workers
                    by_count[count] = min(by_count[count], start.first_step)

    def catalog(self) -> Catalog:
        """Lists the files of the writers that have begun."""
        catalog = Catalog(self.folder)
        catalog.relist([writer.head for writer in self.writers.values()], only=self.scope)
        return catalog

    def to_list(self, is_chosen: Callable[[Writer], bool]) -> list[str] | None:
        """The writers whose files are needed for the chosen ones. None stands for all."""
        chosen = [id for id, writer in self.writers.items() if is_chosen(writer)]
        return None if self.scope is None else chosen

    @property
    def newest_attempt(self) -> int:
        return next((writer.start.attempt for writer in reversed(self.writers.values())), 0)

    def seams(self) -> list[int]:
        """The first steps of the attempts that may not continue what came before them."""
        shown = (w.start for w in self.writers.values() if w.start.first_step < w.hidden_from)
        return sorted({start.first_step for start in shown if start.seam})

    def current(self) -> list[Writer | None]:
        """The latest writer of each rank that should write, or None for one that never has."""
        return latest_by_rank(list(self.writers.values()))

    def status(self) -> str:
        """The status of the run as a whole."""
        current = awaited(list(self.writers.values()))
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
        current = awaited(list(self.writers.values()))
        unfinished = [w for w in current if w is None or w.head.status != FINISHED]
        # A worker that is yet to begin holds back only the steps of the newest attempt.
        before = next((w.start.first_step - 1 for w in reversed(self.writers.values())), -1)
        frontier = min((w.last_ended_step if w else before for w in unfinished), default=math.inf)
        return [(frontier + 1, math.inf)] + [
            (writer.last_ended_step + 1, writer.hidden_from)
            for writer in self.writers.values()
            if writer.head.status != FINISHED
            and writer.last_ended_step + 1 < writer.hidden_from < math.inf
        ]
