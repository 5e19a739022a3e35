"""Which files hold each writer's rows, every row counted once."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set

from tevent._store.files import presence
from tevent._store.files.folder import RunFolder
from tevent._store.files.listings import Part
from tevent._store.files.seals import open_sealed
from tevent._store.format import LIVE, ROW_FOLDERS, EventFile
from tevent._store.liveness import seems_alive
from tevent._store.parquet.footers import damage_named
from tevent._store.read.row_groups import RowGroups
from tevent._store.records import RUNNING, Head
from tevent.exceptions import DamagedRunError

_FEWEST_LISTINGS, _MOST_LISTINGS = 3, 20

Span = tuple[int, int]
"""A range of `seq`, with both ends included."""


def list_event_files(
    folder: RunFolder, tables: Sequence[str] = ROW_FOLDERS, writers: Iterable[str] | None = None
) -> dict[EventFile, int]:
    """The event files, of all writers or of some, and their sizes. Folders are listed in the order
    in which rows move, so rows that move meanwhile are seen twice rather than missed."""
    part = None if writers is None else dict.fromkeys(writers, "")
    return {
        file: entry.size
        for table in tables
        for name, entry in folder.list(table, part).items()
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


def _before(files: list[EventFile], seq: int) -> int:
    """How many of these sorted files begin before `seq`."""
    return bisect.bisect_left(files, seq, key=operator.attrgetter("first_seq"))


def _from_seqs(seqs: Mapping[str, int]) -> Part:
    """The files of these writers that begin at their `seq` or later."""
    return {id: f"{id}-{seq:012d}" if seq else "" for id, seq in seqs.items()}


class Catalog:
    """A listing of a run's event files. `files` has each writer's, without repeats.

    A new listing changes both dicts in place, but never a list of `files`.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self.groups = folder, RowGroups(folder)
        self.sizes = self.groups.sizes
        self.files: dict[str, list[EventFile]] = {}
        self.revisions = {0}
        """Those of all the files that were ever listed."""
        self._listed: dict[str, list[EventFile]] = {}
        """Each writer's files in order, with repeats."""
        self._parsed: dict[str, EventFile] = {}
        self._holes: dict[str, list[Span]] = {}
        """The rows that each writer's `files` lack, before the last."""
        self._whole: dict[EventFile, int] = {}
        self._missing: dict[str, list[Span]] = {}
        self._skipped: dict[str, int] = {}
        """For the writers of which only the end was listed, the `seq` at which that begins."""

    def relist(
        self, heads: Sequence[Head] = (), thorough: bool = True, only: Set[str] | None = None
    ) -> None:
        """Lists the files, of all writers or `only` of some. It lists a writer's again while rows
        that should exist are in no file.

        Unless `thorough`, it looks only for what the writers of `heads` have added or merged. Older
        files stay in the catalog then, even if a restart or a compaction has replaced them.
        """
        by_id = {head.writer: head for head in heads}
        # A killed writer's last file may be newer than its head. Once seen, it must not be missed.
        seen = {id: self.last_seq(id) for id in by_id}
        if thorough:
            self._list(None if only is None else dict.fromkeys(only, 0), by_id)
        else:
            chosen = [id for id in by_id if only is None or id in only]
            unclear = [id for id in chosen if not self._take_from(by_id[id])]
            starts = {id: self._last_merged(id)[0] for id in unclear}
            self._list(starts | dict.fromkeys(self._missing.keys() & by_id.keys(), 0), by_id)
        if only is not None:
            by_id = {id: head for id, head in by_id.items() if id in only or id in self._missing}
        self._find_missing(by_id, seen)

    def list_ends(self, heads: Sequence[Head]) -> None:
        """Lists only the last few files of these writers, however many they have."""
        by_id = {head.writer: head for head in heads}
        live = {id: head.live_files[0][0] if head.live_files else 0 for id, head in by_id.items()}
        merged = {id: min(live[id], h.merged[0]) if h.merged else 0 for id, h in by_id.items()}
        self._list(merged, by_id, live)
        self._skipped = live
        self._find_missing(by_id, dict.fromkeys(by_id, -1))

    def list_again(self, file: EventFile, heads: Sequence[Head]) -> None:
        """Lists enough of a writer's files to show what has replaced one that has vanished."""
        id, (first, last) = file.writer, self._last_merged(file.writer)
        own, seen = {head.writer: head for head in heads if head.writer == id}, self.last_seq(id)
        self._list({id: first if file.first_seq > last else 0}, own)
        self._find_missing(own, {id: seen})

    def gaps(self, head: Head, seen: int = -1) -> list[Span]:
        """As the function `gaps`, for a writer's `files`. Rows up to `seen` should exist too."""
        id = head.writer
        holes = [*self._holes.get(id, ()), (self.last_seq(id) + 1, max(head.last_seq, seen))]
        excused = [*head.dropped_ranges, (0, self._skipped.get(id, 0) - 1)]
        return [gap for hole in holes if hole[0] <= hole[1] for gap in uncovered(hole, excused)]

    def _find_missing(self, heads: Mapping[str, Head], seen: Mapping[str, int]) -> None:
        began, has_changed = time.monotonic(), True
        known = {(id, gap) for id, spans in self._missing.items() for gap in spans}
        for listing in itertools.count(1):
            missing = {id: lack for id, h in heads.items() if (lack := self.gaps(h, seen[id]))}
            if not missing:
                break
            if listing >= (_MOST_LISTINGS if has_changed else _FEWEST_LISTINGS):
                # A follower would pass over these rows for good, and network mounts cache listings.
                is_new = any((id, gap) not in known for id in missing for gap in missing[id])
                may_be_stale = self._folder.is_followed and is_new
                if may_be_stale and time.monotonic() - began < presence.MISSING_SECONDS:
                    time.sleep(0.5)
                elif not self._folder.await_return():
                    break
            has_changed = self._list(dict.fromkeys(missing, 0), heads)
        self._missing = {id: s for id, s in self._missing.items() if id not in heads} | missing

    def _last_merged(self, writer: str) -> Span:
        """The range of the writer's last file outside live/."""
        files = reversed(self.files.get(writer, ()))
        return next((file.seqs for file in files if file.folder != LIVE), (0, -1))

    def _take_from(self, head: Head) -> bool:
        """Adds the files that the head names. Returns False if they may not be all that is new."""
        id, next_seq = head.writer, self.last_seq(head.writer) + 1
        has_merged = head.merged and head.merged[1] > self._last_merged(id)[1]
        named = {EventFile(LIVE, id, a, b): size for a, b, size in head.live_files if a >= next_seq}
        lacking = uncovered((next_seq, head.last_seq), (file.seqs for file in named))
        if has_merged or lacking or head.status != RUNNING or not seems_alive(head):
            return False
        if named:
            self._replace(id, next_seq, named, head)
        return True

    def _list(
        self,
        starts: Mapping[str, int] | None,
        heads: Mapping[str, Head],
        live_starts: Mapping[str, int] | None = None,
    ) -> bool:
        """Lists all files or, for each writer in `starts`, those from that `seq` on. Returns
        whether any has changed."""
        if starts is not None and not starts:
            return False
        found: dict[str, dict[EventFile, int]] = defaultdict(dict)
        for table in ROW_FOLDERS:
            seqs = live_starts if table == LIVE and live_starts else starts
            part = _from_seqs(seqs) if seqs else None
            for name, entry in self._folder.list(table, part).items():
                path = f"{table}/{name}"
                if file := self._parsed.get(path) or EventFile.parse(table, name):
                    self._parsed[path] = file
                    found[file.writer][file] = entry.size
        starts = starts or dict.fromkeys([*self._listed, *found], 0)
        changes = [self._replace(id, seq, found[id], heads.get(id)) for id, seq in starts.items()]
        return any(changes)

    def _replace(self, id: str, seq: int, found: dict[EventFile, int], head: Head | None) -> bool:
        """Takes `found` as the writer's files from `seq` on. Returns whether that is news."""
        listed, files = self._listed.setdefault(id, []), self.files.get(id, [])
        at, new = _before(listed, seq), in_order(found)
        old = {file: self.sizes[file] for file in listed[at:]}
        self.groups.forget(file for file, size in old.items() if found.get(file) != size)
        self.sizes.update(found)
        self.revisions.update(file.revision for file in found)

        files = files[: _before(files, seq)]
        reached = files[-1].last_seq if files else -1
        holes = [hole for hole in self._holes.get(id, ()) if hole[1] < reached]
        for file in cover(self._finished(new, head)) if new else ():
            if file.last_seq > reached:
                if file.first_seq > reached + 1:
                    holes.append((reached + 1, file.first_seq - 1))
                files.append(file)
                reached = file.last_seq
        listed[at:], self._holes[id], self.files[id] = new, holes, files
        if not listed:
            del self.files[id]
        for file in old.keys() - found.keys():
            del self.sizes[file]
            self._whole.pop(file, None)
            self._parsed.pop(file.path, None)
        return old != found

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
            if file.first_seq <= last.last_seq:
                copies.update(f for f in (last, file) if f.folder != LIVE)
            if file.last_seq > last.last_seq:
                last = file
        newest = [file for file in files if head and is_unconfirmed(file, head)]
        halves = {file for file in copies if not self._is_whole(file)}
        for file in sorted(newest, key=lambda file: -file.last_seq):
            if file not in halves and self._is_whole(file):
                break
            halves.add(file)
        return [file for file in files if file not in halves] if halves else files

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
