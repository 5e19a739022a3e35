"""Moves rows to where plain Parquet readers expect them: those that count to events/, once each and
in today's format, and those that a restart has replaced to abandoned/.

Every step leaves a run that reads whole, so settling may be cut short, or run twice at once. A file
is removed only when durable files hold all its rows. To split a file of events/ without showing a
row twice, the rows that stay take a detour through live/.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._store import records
from tevent._store.files.content import Content, Copy, Overtaken
from tevent._store.files.retries import jittered
from tevent._store.format import (
    ABANDONED,
    EVENTS,
    EVENTS_SCHEMA,
    FORMAT_VERSION,
    LIVE,
    NO_EVENTS,
    STAGING,
    EventFile,
    head_path,
    taken_marker_path,
)
from tevent._store.liveness import is_gone
from tevent._store.parquet.columns import to_integers, with_column, with_unknown_columns, within
from tevent._store.parquet.event_files import read_source, read_whole, write_events
from tevent._store.read.catalog import by_writer, is_unconfirmed, list_event_files, uncovered
from tevent._store.read.misplaced import misplaced_files, narrow_files
from tevent._store.read.roster import Roster, Writer
from tevent._store.read.row_groups import RowGroups
from tevent._store.records import FINISHED, FileRecord, Head
from tevent.exceptions import DamagedRunError, StoreUnavailable

_MOST_ROUNDS = 20
_MOST_ROWS = 1_000_000  # of one new file
_MOST_BYTES = 512 << 20
_NO_STEPS = pa.Table.from_batches([], EVENTS_SCHEMA).select(["seq", "step"])
_VERSION_ID = f"{FORMAT_VERSION:016x}"


def _nothing(*_: object) -> None:
    """Stands in for each change, in a dry run."""


class Settling:
    """Settles some of a run's writers.

    `send` stores a file durably. `own_id` is the writer that is settling, if one is. With `dry_run`
    nothing changes, and `published` and `removed` say what would.
    """

    def __init__(
        self,
        roster: Roster,
        send: Callable[[str, Content], None],
        compression: str | None = None,
        own_id: str | None = None,
        dry_run: bool = False,
    ) -> None:
        self._roster, self._folder = roster, roster.folder
        self._compression, self._dry_run = compression, dry_run
        self._send = _nothing if dry_run else send
        self._delete = _nothing if dry_run else self._folder.remove
        self._told = {own_id}
        self.published: list[str] = []
        self.removed: list[str] = []
        self.moved: set[str] = set()
        """The writers some of whose rows have moved."""
        self.damage: dict[EventFile, str] = {}
        """The files that had to stay as they are, each with what is wrong with it."""
        self.half_written: set[EventFile] = set()
        """The replacements that a compaction is still writing, or was when it was killed."""

    def settle(self, is_chosen: Callable[[Writer], bool], last_seq: float = math.inf) -> None:
        """Moves the chosen writers' rows, in rounds, until a round changes nothing.

        Files that begin after `last_seq` are left alone, and so are those that a writer adds
        meanwhile, unless a compaction's replacement ties them to earlier rows.
        """
        ends: dict[str, float] = {}
        for round_number in range(_MOST_ROUNDS):
            self._groups, self.half_written = RowGroups(self._folder), set()
            listed = self._roster.to_list(is_chosen)
            self._groups.relist(list_event_files(self._folder, writers=listed))
            # After the listing, so that whatever made a detour necessary is known by now.
            self._roster.refresh()
            for id, own in by_writer(self._groups.sizes).items():
                ends.setdefault(id, min(last_seq, max(file.last_seq for file in own)))
                for file in own:
                    if file.revision and file.first_seq <= ends[id]:
                        ends[id] = max(ends[id], file.last_seq)
            files = by_writer(f for f in self._groups.sizes if f.first_seq <= ends[f.writer])
            changes = len(self.published) + len(self.removed)
            try:
                for id, writer in self._roster.writers.items():
                    if is_chosen(writer):
                        self._tell(writer)
                        self._settle(writer, files.get(id, []))
            except (FileNotFoundError, Overtaken):
                time.sleep(jittered(0.01 * round_number))
                continue
            if self._dry_run or changes == len(self.published) + len(self.removed):
                self._remove_placeholder()
                return
        raise StoreUnavailable(f"the files of {self._folder.url} keep changing")

    def _remove_placeholder(self) -> None:
        """Once events/ has rows it needs no empty file, whose columns may be out of date."""
        has_rows = any(file.folder == EVENTS for file in self._groups.sizes)
        if has_rows and self._folder.reading(lambda: self._folder.exists(NO_EVENTS)):
            self.removed.append(NO_EVENTS)
            self._delete([NO_EVENTS])

    def _tell(self, writer: Writer) -> None:
        """Marks the writer as taken, so that a paused one does not merge the same rows."""
        id = writer.start.writer
        if id not in self._told and not is_gone(writer.head):
            if not self._folder.reading(lambda: self._folder.exists(taken_marker_path(id))):
                self._send(taken_marker_path(id), b"")
            self._told.add(id)

    def _check_no_rival(self, target: EventFile) -> None:
        """Removes other processes' staged copies of these rows. Raises if one has been finished."""

        def is_rival(file: EventFile | None) -> bool:
            return bool(file and file != target and file.overlaps(target))

        for name in self._folder.list(STAGING):
            if is_rival(EventFile.parse(target.folder, name.rsplit(".", 2)[0])):
                self._folder.remove([f"{STAGING}/{name}"])
        placed = list_event_files(self._folder, [EVENTS, ABANDONED], [target.writer])
        for file in placed.keys() - self._files:
            if is_rival(file):
                raise Overtaken(f"{file.path} has appeared")

    def _settle(self, writer: Writer, files: list[EventFile]) -> None:
        self._writer, self._files = writer, set(files)
        self._steps: dict[EventFile, pa.Table] = {}
        files = self._without_replaced(files)
        self._narrow = narrow_files(files, self._groups)
        misplaced = misplaced_files(writer, files, self._groups, self._narrow)
        self._placed = list(set(files) - set(misplaced))
        last = max(self._placed, key=lambda file: file.last_seq, default=None)
        suspects = [f for f in self._placed if any(map(f.overlaps, misplaced))]
        if last and last not in suspects and is_unconfirmed(last, writer.head):
            suspects.append(last)
        for file in suspects:
            self._make_sure_of(file)

        stretch: list[EventFile] = []
        for file in misplaced:
            if stretch and not self._may_extend(stretch, file):
                self._move(stretch)
                stretch = []
            if any(other.overlaps(file) for other in self._placed if other in self.damage):
                continue
            if not self._unplaced(file, file) or self._is_sound(file):
                stretch.append(file)
        if stretch:
            self._move(stretch)

    def _without_replaced(self, files: list[EventFile]) -> list[EventFile]:
        """Removes the files that a compaction has replaced. A replacement that is still being
        written is left alone, and out of the result."""
        waiting = (file for file in files if file.folder == LIVE and file.revision)
        for new in sorted(waiting, key=lambda file: -file.revision):
            if new in files and (old := [file for file in files if new.replaces(file)]):
                if self._is_sound(new):
                    self._folder.sync(new.path)
                    self._remove(old)
                else:
                    self.damage.pop(new, None)
                    self.half_written.add(new)
                    old = [new]
                files = [file for file in files if file not in old]
        return files

    def _is_sound(self, file: EventFile) -> bool:
        """Reads the file whole, once, and notes its steps or its damage."""
        if file not in self._steps and file not in self.damage:
            try:
                self._groups.record(file)
                parts = [rows.select(["seq", "step"]) for rows in read_whole(self._folder, file)]
                self._steps[file] = pa.concat_tables(parts or [_NO_STEPS])
            except DamagedRunError as error:
                if file.folder != LIVE or not is_unconfirmed(file, self._writer.head):
                    self.damage[file] = str(error)
        return file in self._steps

    def _make_sure_of(self, file: EventFile) -> None:
        """Checks and syncs a placed file before its sources are removed.

        If it is half written and other files hold its rows, it is removed instead.
        """
        if self._is_sound(file):
            self._folder.sync(file.path)
            return
        head, last_seq = self._writer.head, file.last_seq
        if is_unconfirmed(file, head) and all(f.last_seq <= last_seq for f in self._files):
            last_seq = head.last_seq
        others = [f for f in self._files if f.overlaps(file) and self._is_sound(f)]
        spans = [f.seqs for f in others] + head.dropped_ranges
        if not uncovered((file.first_seq, last_seq), spans):
            del self.damage[file]
            self._placed.remove(file)
            self._remove([file])

    def _may_extend(self, stretch: list[EventFile], file: EventFile) -> bool:
        """Whether `file` can join these in one new file, whose name must not claim missing rows."""
        return (
            stretch[-1].folder == file.folder == LIVE
            and file.first_seq == stretch[-1].last_seq + 1
            and not (file.revision or stretch[-1].revision)
            and file.last_seq - stretch[0].first_seq < _MOST_ROWS
            and sum(self._groups.sizes[f] for f in stretch) < _MOST_BYTES
        )

    def _unplaced(self, first: EventFile, last: EventFile) -> list[tuple[int, int]]:
        """The ranges of `seq`, from `first` to `last`, that no placed file holds yet."""
        return uncovered((first.first_seq, last.last_seq), (file.seqs for file in self._placed))

    def _targets(self, sources: list[EventFile]) -> Iterator[EventFile]:
        """The files to make of `sources`: one for each run of rows that go to the same folder."""
        writer, revision = sources[0].writer, sources[0].revision
        is_renamed = any(f.widened_to or (f.rewritten_as and f in self._narrow) for f in sources)
        width = len(EVENTS_SCHEMA) if is_renamed else 0
        for first, last in self._unplaced(sources[0], sources[-1]):
            rows = pa.concat_tables(self._steps[f] for f in sources if f in self._steps)
            seqs, steps = to_integers(rows["seq"]), to_integers(rows["step"])
            order = np.argsort(seqs)
            order = order[(seqs[order] >= first) & (seqs[order] <= last)]
            seqs, is_hidden = seqs[order], steps[order] >= self._writer.hidden_from
            changes = (np.flatnonzero(np.diff(is_hidden)) + 1).tolist()
            bounds = [first, *seqs[changes].tolist(), last + 1]
            for at, begin, end in zip([0, *changes], bounds, bounds[1:], strict=False):
                if len(seqs) or revision:  # else all of them were dropped
                    folder = ABANDONED if is_hidden[at:][:1].any() else EVENTS
                    yield EventFile(folder, writer, begin, end - 1, FORMAT_VERSION, width, revision)

    def _raise_version(self) -> None:
        """Adds a head of today's format to an older run. Older releases then refuse the run, where
        they would otherwise miss the new files."""
        versions = (writer.start.format_version for writer in self._roster.writers.values())
        if max(versions) != FORMAT_VERSION and _VERSION_ID not in self._told:
            head = Head(_VERSION_ID, {}, 0, status=FINISHED)
            self._send(head_path(_VERSION_ID), records.encode(head))
            self._told.add(_VERSION_ID)

    def _move(self, sources: list[EventFile]) -> None:
        self._raise_version()
        self.moved.add(sources[0].writer)
        targets = list(self._targets(sources))
        detours = {
            target: dataclasses.replace(target, folder=LIVE)
            for target in targets
            if target.folder == sources[0].folder == EVENTS
        }
        sound = [file for file in sources if file in self._steps]
        if targets:
            record = self._groups.record(sound[-1])
            self._schema = with_unknown_columns(map(self._groups.schema, sound))
        # The last rows first: a reader notices a gap, but not that a writer's end is missing.
        for target in reversed(targets):
            self._copy(sound, detours.get(target, target), record)
        self._remove(sources)
        for target, detour in detours.items():
            self._copy([detour], target, record)
            self._delete([detour.path])
        self._placed += targets
        for file in sound:
            del self._steps[file]
        self.published += [target.path for target in targets]

    def _copy(self, sources: list[EventFile], target: EventFile, record: FileRecord) -> None:
        write = functools.partial(self._write, sources, target, record)
        self._send(target.path, Copy(write, lambda: self._check_no_rival(target)))

    def _write(
        self, sources: list[EventFile], target: EventFile, record: FileRecord, sink: pa.NativeFile
    ) -> None:
        def tables() -> Iterator[pa.Table]:
            for file in filter(target.overlaps, sources):
                for rows in read_source(self._folder, file, self._schema):
                    if file.first_seq < target.first_seq or file.last_seq > target.last_seq:
                        rows = within(rows, {"seq": target.seqs})
                    yield rows if self._writer.start.format_version > 1 else _from_format_1(rows)

        write_events(sink, tables(), record, self._compression, schema=self._schema)

    def _remove(self, files: list[EventFile]) -> None:
        self.removed += [file.path for file in files]
        self._files -= set(files)
        self._delete([file.path for file in files])


def _from_format_1(rows: pa.Table) -> pa.Table:
    """Clears the mean of a loss with NaN or Inf. Format 1 stored that of its other elements."""
    nonfinite = pc.add(pc.add(rows["nan_count"], rows["posinf_count"]), rows["neginf_count"])
    is_loss = pc.match_substring_regex(rows["kind"], "^loss$")
    is_spoilt = pc.and_(is_loss, pc.and_kleene(nonfinite.is_valid(), nonfinite.cast(pa.bool_())))
    return with_column(rows, "mean", pc.if_else(is_spoilt, pa.nulls(len(rows)), rows["mean"]))
