"""Lets a rank of a large job find the writers that concern it, without reading every record.

Each writer of such a job leaves a file beside its start record, once its head says that it has
begun. The file's name repeats what a choice needs. It only saves reads: a writer without one is
always chosen.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tevent._store.files.folder import RunFolder
from tevent._store.format import STARTS, WRITER_ID
from tevent._store.liveness import machine_tag
from tevent._store.records import StartRecord

FEW = 16
"""In a job of up to this many ranks, each reads the records of all."""
_SAMPLE = 2
_NAME = re.compile(rf"({WRITER_ID})(?:\.json|-(\d+)-(\d+)-(\d+)-([0-9a-f]{{8}})\.place)")


class Place(NamedTuple):
    attempt: int
    rank: int
    writing_workers: int
    machine: str

    @property
    def leads(self) -> bool:
        return not (self.rank and self.writing_workers)


def is_large(world_size: int) -> bool:
    return world_size > FEW


def place_path(start: StartRecord) -> str:
    place = f"{start.attempt}-{start.rank}-{start.writing_workers}-{machine_tag()}"
    return f"{STARTS}/{start.writer}-{place}.place"


class Places:
    """One listing of meta/starts/. Its methods return writers' ids."""

    def __init__(self, folder: RunFolder) -> None:
        names = filter(None, map(_NAME.fullmatch, folder.names(STARTS)))
        self.known: dict[str, Place] = {}
        started = set()
        for id, attempt, rank, workers, machine in map(re.Match.groups, names):
            if attempt is None:
                started.add(id)
            else:
                self.known[id] = Place(int(attempt), int(rank), int(workers), machine)
        self.unknown = started - self.known.keys()

    def of_ranks(self, ranks: Collection[int]) -> set[str]:
        return self.unknown | {id for id, place in self.known.items() if place.rank in ranks}

    def sample(self) -> set[str]:
        """A few of the newest attempt: those that lead, and then the lowest ranks."""
        newest = max((place.attempt for place in self.known.values()), default=0)
        order = [(not p.leads, p.rank, id) for id, p in self.known.items() if p.attempt == newest]
        return self.unknown | {id for *_, id in sorted(order)[:_SAMPLE]}

    def latest(self, before: float) -> set[str]:
        """Of each rank, those of its last attempt below `before`."""
        earlier = {id: place for id, place in self.known.items() if place.attempt < before}
        last: dict[int, int] = defaultdict(int)
        for place in earlier.values():
            last[place.rank] = max(last[place.rank], place.attempt)
        return self.unknown | {id for id, p in earlier.items() if p.attempt == last[p.rank]}

    def history(self, ranks: Collection[int]) -> set[str]:
        """The writers of these ranks, and the leaders, whose restarts may replace their steps."""
        return self.of_ranks(ranks) | {id for id, place in self.known.items() if place.leads}

    def to_settle(self, writer: str, with_neighbours: bool) -> set[str] | None:
        """Those that `writer` may have to settle, and those that say what of them is abandoned.
        None stands for all. Its neighbours are the writers on this machine."""
        if (own := self.known.get(writer)) is None:
            return None
        earlier = (place for place in self.known.values() if place.attempt < own.attempt)
        if own.leads and any(place.rank >= own.writing_workers for place in earlier):
            return None
        near = (p.rank for p in self.known.values() if with_neighbours and p.machine == own.machine)
        return self.history({own.rank, *near})
