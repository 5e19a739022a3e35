"""The one way in to a trial's run, for the packages that build on `trials`.

`run_of(trial)` gives a `Run`. Unlike a `Trial`, it checks no arguments and never refreshes by
itself, so its answers agree with one another until `refresh` is called.
"""

from __future__ import annotations

from collections.abc import Collection as Names
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tevent._store.firings import Firing, firings_file, stop_file
from tevent._store.format import CAPTURE, EVENTS_SCHEMA, HEADS
from tevent._store.read.reader import ALL_STEPS, RunReader
from tevent._store.read.roster import Writer, status_of
from tevent._store.records import FAILED, FINISHED, RUNNING, STALLED
from tevent.config._collection import Collection
from tevent.config._modes import ModeKeys
from tevent.exceptions import RunNotFound
from tevent.trials._index import Integers, StepIndex
from tevent.trials._rows import Mask, Rows, Source

__all__ = ["ALL_STEPS", "CAPTURE", "FAILED", "FINISHED", "RUNNING", "STALLED", "Firing", "Run"]


class Run:
    """A snapshot of a run: its writers, steps, rows and firings. All steps are global."""

    def __init__(self, reader: RunReader) -> None:
        self.reader, self.url = reader, reader.folder.url
        self.follows = True
        """`Trial.dynamic_refresh`."""
        self.patience = reader.folder.patience
        """A context in which reads sit out the store's outages for that many seconds."""
        self.seams = reader.roster.seams
        self.source = Source(reader)
        """Numbers the names of the rows that `rows_at` gives."""
        self._steps = StepIndex(reader)
        self._last_rows: tuple[object, Rows] | None = None

    def refresh(self, force: bool = False) -> Run:
        """Moves the snapshot on, if the trial follows its run or `force` is given."""
        if (force or self.follows) and self.status != FINISHED:
            self.reader.refresh()
            if not self.reader.roster.heads:
                raise RunNotFound(f"the run at {self.url} has been deleted")
        return self

    # Writers

    @property
    def status(self) -> str:
        return self.reader.status

    @property
    def generation(self) -> int:
        """Goes up when a restart may have hidden rows that were visible."""
        return self.reader.generation

    @property
    def writers(self) -> dict[str, Writer]:
        """By id, oldest attempt first."""
        return self.reader.roster.writers

    @property
    def newest_attempt(self) -> int:
        return self.reader.roster.newest_attempt

    def current_writers(self) -> list[Writer]:
        """The last writer of each rank that the newest attempt expects."""
        return [writer for writer in self.reader.roster.current() if writer]

    def dead_writers(self) -> list[Writer]:
        """The current writers that died without closing."""
        return [writer for writer in self.current_writers() if status_of(writer.head) == STALLED]

    def collections(self) -> dict[str, Collection]:
        """As last configured, but selecting all that any worker or attempt selected."""
        merged: dict[str, Collection] = {}
        for collection in map(Collection.from_dict, self.reader.collections()):
            if earlier := merged.get(collection.name):
                collection.include(earlier.include_regex)
                collection.tensor_names.update(earlier.tensor_names)
            merged[collection.name] = collection
        return merged

    def includes(self, *collections: str | None) -> bool:
        """Whether the job was told to save one of these."""
        return any(c["name"] in collections and c.get("active") for c in self.reader.collections())

    # Steps

    @property
    def steps(self) -> StepIndex:
        return self._steps.update()

    def saved_steps(self, mode: ModeKeys = ModeKeys.GLOBAL) -> Integers:
        """The steps of that mode that hold a row, whether they have ended or not."""
        return self.steps.of_mode(mode)[1]

    def are_complete(self, steps: Integers) -> Mask:
        """Whether every worker has ended each of these steps."""
        complete = np.ones(len(steps), bool)
        for begin, end in self.reader.roster.incomplete_ranges():
            complete &= (steps < begin) | (steps >= end)
        return complete

    def first_open_step(self) -> float:
        """The first step that some current worker has yet to end."""
        return self.reader.roster.incomplete_ranges()[0][0]

    def last_step(self) -> int:
        """The last step that the job is known to have ended, saved or not; or -1."""
        ended = max((writer.last_ended_step for writer in self.current_writers()), default=-1)
        return int(min(ended, self.reader.steps[1]))

    # Rows

    def row_count(self) -> int:
        """How many rows were written, hidden ones included."""
        return sum(last_seq + 1 for last_seq in self.reader.visible.values())

    def scan(
        self,
        columns: Sequence[str],
        names: Names[str] | None = None,
        steps: tuple[float, float] = ALL_STEPS,
    ) -> Iterator[Rows]:
        """Pieces of bounded size, in no set order. Both ends of `steps` are included."""
        source = Source(self.reader)
        return map(source.rows_of, self.reader.scan(columns, names, steps))

    def read(
        self,
        columns: Sequence[str],
        names: Names[str] | None = None,
        steps: tuple[float, float] = ALL_STEPS,
    ) -> Rows:
        """What `scan` gives, in one piece."""
        return Source(self.reader).rows_of(self.reader.table(columns, names, steps))

    def rows_at(self, steps: list[int]) -> Rows:
        """All rows of these ascending steps, by step, worker and order of capture.

        The last answer is kept, so that all the rules on a trial share one read.
        """
        key = list(steps), self.generation, dict(self.reader.visible)
        if self._last_rows is None or self._last_rows[0] != key:
            self._last_rows = None  # so that two chunks are never held
            self._last_rows = key, self.source.in_order(steps)
        return self._last_rows[1]

    def value(self, row: Mapping[str, Any]) -> Any:
        """The kept values of a row that has the `VALUE_COLUMNS`."""
        return self.reader.value(row)

    def lost_rows(self, thorough: bool = False) -> list[str]:
        """A sentence for each thing that was dropped, is missing or could not be read.

        Damage inside a file shows only once it is read, so `thorough` first reads every column.
        """
        for _ in self.reader.scan(EVENTS_SCHEMA.names) if thorough else ():
            pass
        return self.reader.losses

    # What rules leave in a run

    def firings(self) -> list[Firing]:
        first, last = self.reader.steps
        return [f for f in self.reader.firings.visible() if first <= max(f.step, 0) <= last]

    def store_firings(self, firings: Sequence[Firing]) -> None:
        if firings:
            self._add_file(*firings_file(self.newest_attempt, firings))

    def request_stop(self, reason: str) -> None:
        """Asks the attempt of this snapshot to stop, so that the request cannot hit a restart."""
        if self.status not in (FINISHED, FAILED):
            self._add_file(*stop_file(self.newest_attempt, reason))

    def _add_file(self, path: str, content: bytes) -> None:
        if not self.reader.folder.list(HEADS):
            raise RunNotFound(f"the run at {self.url} has been deleted")
        self.reader.folder.add(path, content)
