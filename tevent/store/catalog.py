"""Which files hold each writer's rows, every row counted once."""

from __future__ import annotations

from collections import defaultdict

from tevent.store.folder import RunFolder
from tevent.store.format import EVENTS, LIVE, EventFile
from tevent.store.records import Head


def list_event_files(folder: RunFolder, table: str) -> dict[EventFile, int]:
    """The files of live/ or events/, with their sizes."""
    files = ((EventFile.parse(table, name), entry) for name, entry in folder.list(table).items())
    return {file: entry.size for file, entry in files if file}


def cover(files: list[EventFile]) -> dict[str, list[EventFile]]:
    """By writer and in order, without the files whose rows another one holds."""
    chosen: dict[str, list[EventFile]] = defaultdict(list)
    for file in sorted(files, key=lambda f: (f.first_seq, -f.last_seq, f.folder != EVENTS)):
        earlier = chosen[file.writer]
        if not earlier or file.last_seq > earlier[-1].last_seq:
            earlier.append(file)
    return dict(chosen)


def gaps(files: list[EventFile], head: Head) -> list[tuple[int, int]]:
    """The `seq` ranges that the head calls published, and that no file holds."""
    spans = [(file.first_seq, file.last_seq) for file in files]
    spans += [(first, last) for first, last in head.dropped_ranges]
    missing, expected = [], 0
    for first, last in [*sorted(spans), (head.last_seq + 1, head.last_seq)]:
        if first > expected:
            missing.append((expected, first - 1))
        expected = max(expected, last + 1)
    return missing


class Catalog:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._merged: dict[EventFile, int] = {}
        self.sizes: dict[EventFile, int] = {}
        self.files: dict[str, list[EventFile]] = {}

    def relist(self, heads: list[Head], thorough: bool) -> None:
        """live/ comes first, since rows move from there. Unless `thorough`, events/ is listed only
        if rows are missing without it."""
        for attempt in range(3):
            live = list_event_files(self._folder, LIVE)
            if thorough or attempt:
                self._merged = list_event_files(self._folder, EVENTS)
            self.sizes = live | self._merged
            self.files = cover(list(self.sizes))
            if not any(gaps(self.files.get(head.writer, []), head) for head in heads):
                return

    def last_seq(self, writer: str) -> int:
        files = self.files.get(writer)
        return files[-1].last_seq if files else -1
