"""Finds the newest sound head of each writer, while heads come and go."""

from __future__ import annotations

import re
from collections.abc import Set
from dataclasses import dataclass

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.files.listings import Entry
from tevent._store.format import HEADS, STARTS, WRITER_ID, end_marker_path, head_path
from tevent._store.heads import head_numbers
from tevent._store.read.catalog import list_event_files
from tevent._store.records import FINISHED, RUNNING, Head
from tevent.exceptions import DamagedRunError

_LARGEST_HEAD_BYTES = 16 << 20
_MOST_LISTINGS = 10
_START_NAME = re.compile(rf"({WRITER_ID})\.json")


@dataclass
class Found:
    """A writer's head, and the file that it came from."""

    head: Head
    number: int = 0
    version: object = None
    """The file's `Entry.version`. None if the file must be read again."""
    damage: str | None = None
    """Set if the writer has rows but no sound head, so that `head` is a guess. Says why."""


class HeadReader:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._found: dict[str, Found] = {}
        self._started: set[str] = set()
        """The writers that had a start record when first looked for. Each should have a head."""
        self._looked_for: Set[str] | None = set()

    def read(self, begun: Set[str], scope: Set[str] | None) -> dict[str, Found]:
        """The head of each writer, or of each in `scope`. `begun` names those known to have one, so
        that a listing without them is taken again."""
        part = None if scope is None else dict.fromkeys(scope, "")
        if self._looked_for is not None:  # before the heads, since a writer's first head is older
            new = None if scope is None else dict.fromkeys(scope - self._looked_for, "")
            names = map(_START_NAME.fullmatch, self._folder.list(STARTS, new))
            self._started |= {match[1] for match in names if match}
            self._looked_for = None if scope is None else {*self._looked_for, *scope}
        if scope is not None:
            self._started, begun = {*(self._started & scope)}, begun & scope
        entries = self._folder.list(HEADS, part)
        if begun - head_numbers(entries).keys():
            self._folder.await_return()
            entries = self._folder.list(HEADS, part)
        for _ in range(_MOST_LISTINGS):
            numbers = head_numbers(entries)
            found, doubtful = self._read_listed(entries, numbers) if entries else ({}, set())
            if not doubtful:
                break
            entries = self._folder.list(HEADS, part)
            later = head_numbers(entries)
            if all(later.get(id) == numbers.get(id) for id in doubtful):
                break
        for id, each in found.items():
            if _name(end_marker_path(id)) in entries and each.head.status == RUNNING:
                each.head.status = FINISHED
        self._found = found
        return found

    def _read_listed(
        self, entries: dict[str, Entry], numbers: dict[str, list[int]]
    ) -> tuple[dict[str, Found], set[str]]:
        """Reads the heads that changed. Also returns the writers whose newest head could not be
        read, perhaps because they have just replaced it."""
        found: dict[str, Found] = {}
        for id, known in self._found.items():
            if id in numbers:
                newest = numbers[id][0]
                version = entries[_name(head_path(id, newest))].version
                is_unchanged = newest == known.number and version == known.version
                is_stale = newest < known.number  # the listing is older than the last one
                if (is_unchanged and version is not None) or is_stale:
                    found[id] = known

        faults: dict[str, str] = {}
        for age in range(max(map(len, numbers.values()), default=0)):
            wanted = {id: n[age] for id, n in numbers.items() if id not in found and age < len(n)}
            paths = {id: head_path(id, number) for id, number in wanted.items()}
            small = [p for p in paths.values() if entries[_name(p)].size <= _LARGEST_HEAD_BYTES]
            contents = self._folder.read_many(small)
            for id, path in paths.items():
                if id in self._found and wanted[id] < self._found[id].number:
                    found[id] = self._found[id]
                    continue
                try:
                    head = records.decode(
                        Head, contents.get(path, b""), f"{self._folder.url}/{path}"
                    )
                    found[id] = Found(head, wanted[id], entries[_name(path)].version)
                except DamagedRunError as error:
                    faults.setdefault(id, str(error))
        return found, faults.keys() | self._stand_in(found, numbers.keys(), faults)

    def _stand_in(
        self, found: dict[str, Found], listed: Set[str], faults: dict[str, str]
    ) -> set[str]:
        """Adds a guessed head to `found` for each writer without a sound one.

        Returns those of them that have rows. That is damage, since a head that says `started` is
        stored before any row.
        """
        started = self._started
        unbegun = (listed | started) - found.keys()
        unbegun |= {
            id
            for id, each in found.items()
            if not (each.number or each.head.started or each is self._found.get(id))
            and (id in started or id in faults)
        }
        files = list_event_files(self._folder, writers=unbegun) if unbegun else {}
        with_rows = {file.writer for file in files}
        for id in (unbegun & listed) - found.keys() - with_rows:
            found[id] = Found(Head(id, {}, 0))
        for id in unbegun & with_rows:
            lacking = f"{self._folder.url} lacks the last head of writer {id}"
            stalled = Head(id, {}, 0, started=True)  # its files say how far it came
            found[id] = Found(stalled, damage=faults.get(id, lacking))
        return unbegun & with_rows


def _name(path: str) -> str:
    return path.rpartition("/")[2]
