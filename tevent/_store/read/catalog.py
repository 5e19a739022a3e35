"""Which files hold each writer's rows, every row counted once."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tevent._store.files import presence
from tevent._store.files.folder import RunFolder
from tevent._store.files.seals import open_sealed
from tevent._store.format import ABANDONED, EVENTS, LIVE, ROW_FOLDERS, EventFile
from tevent._store.parquet.footers import damage_named
from tevent._store.read.row_groups import RowGroups
from tevent._store.records import RUNNING, Head
from tevent.exceptions import DamagedRunError

_FEWEST_LISTINGS, _MOST_LISTINGS = 3, 20

Span = tuple[int, int]
"""A range of `seq`, with both ends included."""


def list_event_files(
    folder: RunFolder, tables: Sequence[str] = ROW_FOLDERS
) -> dict[EventFile, int]:
    """The event files and their sizes. Folders are listed in the order in which rows move, so rows
    that move meanwhile are seen twice rather than missed."""
    return {
        file: entry.size
        for table in tables
        for name, entry in folder.list(table).items()
        if (file := EventFile.parse(table, name))
    }


def in_order(files: Iterable[EventFile]) -> list[EventFile]:
    """Sorts files by `seq`. Of those that begin at one row, the best to read comes first."""
    return sorted(
        files,
        key=lambda f: (
            f.first_seq,
            -f.last_seq,
            -f.revision,
            -ROW_FOLDERS.index(f.folder),
            -f.rewritten_as,
        ),
    )


def by_writer(files: Iterable[EventFile]) -> dict[str, list[EventFile]]:
    grouped: dict[str, list[EventFile]] = defaultdict(list)
    for file in in_order(files):
        grouped[file.writer].append(file)
    return dict(grouped)


def cover(files: Iterable[EventFile]) -> list[EventFile]:
    """One writer's files in order, without those whose rows another one holds."""
    chosen: list[EventFile] = []
    for file in in_order(files):
        if not chosen or file.last_seq > chosen[-1].last_seq:
            chosen.append(file)
    return chosen


def uncovered(wanted: Span, spans: Iterable[Span]) -> list[Span]:
    """The parts of `wanted` that none of `spans` covers."""
    missing, expected = [], wanted[0]
    for first, last in [*sorted(spans), (wanted[1] + 1, wanted[1])]:
        if expected <= (end := min(first - 1, wanted[1])):
            missing.append((expected, end))
        expected = max(expected, last + 1)
    return missing


def gaps(files: Sequence[EventFile], head: Head) -> list[Span]:
    """The ranges of `seq` that should exist, by the head or a later file, and are in no file."""
    last_seq = max([head.last_seq, *(file.last_seq for file in files)])
    return uncovered((0, last_seq), [file.seqs for file in files] + head.dropped_ranges)


def is_unconfirmed(file: EventFile, head: Head) -> bool:
    """Whether the file is newer than the head, so that a crash may have cut it short."""
    return head.status == RUNNING and bool(head.process) and file.last_seq > head.last_seq


class Catalog:
    """A listing of a run's event files. `files` has each writer's, without repeats."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.groups = folder, RowGroups(folder)
        self._settled: dict[EventFile, int] = {}
        self._whole: dict[EventFile, int] = {}
        self._missing: set[tuple[str, Span]] = set()
        self.sizes: dict[EventFile, int] = {}
        self.files: dict[str, list[EventFile]] = {}

    def relist(self, heads: Sequence[Head] = (), thorough: bool = True) -> None:
        """Lists the files, and lists again while rows that should exist are in no file.

        Unless `thorough`, the first listing is of live/ alone.
        """
        by_id = {head.writer: head for head in heads}
        # A killed writer's last file may be newer than its head. Once seen, it must not be missed.
        heads = [replace(h, last_seq=max(h.last_seq, self.last_seq(h.writer))) for h in heads]
        began = time.monotonic()
        for listing in itertools.count(1):
            before, live = self.sizes, list_event_files(self._folder, [LIVE])
            if thorough or listing > 1:
                self._settled = list_event_files(self._folder, [EVENTS, ABANDONED])
            self.sizes = live | self._settled
            self.files = {
                writer: cover(self._finished(files, by_id.get(writer)))
                for writer, files in by_writer(self.sizes).items()
            }
            missing = {
                (h.writer, gap) for h in heads for gap in gaps(self.files.get(h.writer, []), h)
            }
            if not missing:
                break
            if listing < (_FEWEST_LISTINGS if self.sizes == before else _MOST_LISTINGS):
                continue
            # A follower would pass over these rows for good, and a network mount caches listings.
            may_be_stale = self._folder.is_followed and not missing <= self._missing
            if may_be_stale and time.monotonic() - began < presence.MISSING_SECONDS:
                time.sleep(0.5)
            elif not self._folder.await_return():
                break
        self._missing = missing
        self.groups.relist(self.sizes)
        self._whole = dict(self._whole.items() & self.sizes.items())

    def _finished(self, files: list[EventFile], head: Head | None) -> list[EventFile]:
        """Leaves out half-written files, which show where a rename is not atomic.

        Only two kinds of file are opened to check: the newest, and copies whose source is still
        there.
        """
        if self._folder.is_object_store:
            return files
        copies = {file for file in files if file.folder == LIVE and file.rewritten_as}
        last = files[0]
        for file in files[1:]:
            if last.overlaps(file):
                copies.update(f for f in (last, file) if f.folder != LIVE)
            last = max(last, file, key=lambda f: f.last_seq)
        finished = [file for file in files if file not in copies or self._is_whole(file)]
        for file in sorted(finished, key=lambda file: -file.last_seq):
            if not (head and is_unconfirmed(file, head)) or self._is_whole(file):
                break
            finished.remove(file)
        return finished

    def _is_whole(self, file: EventFile) -> bool:
        size = self.sizes[file]

        def check() -> None:
            with damage_named(file.path), self._folder.open(file.path, size) as source:
                open_sealed(source)
                self._whole[file] = source.size()

        if self._whole.get(file) != size:
            try:
                with contextlib.suppress(DamagedRunError):
                    self._folder.reading(check)
            except FileNotFoundError:  # it has moved on, and whoever reads it will list again
                return True
        return self._whole.get(file) == size

    def last_seq(self, writer: str) -> int:
        files = self.files.get(writer)
        return files[-1].last_seq if files else -1
