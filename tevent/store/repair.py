"""Tidies a run whose writers are gone, so that any Parquet reader finds all of it in events/."""

from __future__ import annotations

import functools
import itertools
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tevent.exceptions import DamagedRunError, SMDebugRuntimeError
from tevent.store.catalog import Catalog, gaps
from tevent.store.content import Content
from tevent.store.event_files import read_whole, write_events
from tevent.store.folder import Location, RunFolder
from tevent.store.format import (
    EVENTS,
    LIVE,
    STAGING,
    TENSOR_FILE_PATH,
    TENSORS,
    EventFile,
    head_path,
)
from tevent.store.records import RUNNING, FileRecord, Head, decode
from tevent.store.roster import Roster, status_of
from tevent.store.row_groups import RowGroups
from tevent.store.spool import path_in_run, spool_folder, spooled_files
from tevent.store.verify import roster_of


@dataclass
class Repair:
    """Paths are relative to the run."""

    sent: list[str] = field(default_factory=list)
    """From a spool on this machine."""
    published: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What could not be mended, and why."""


def repair(
    path: Location, dry_run: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Repair:
    """Sends what dead writers left in a spool, publishes their live/ rows, and removes files that
    nothing refers to. It can be interrupted and repeated. `dry_run` only says what it would do."""
    roster = roster_of(path, storage_options)
    for head in roster.heads.values():
        if status_of(head) == RUNNING and not _has_ended_in_its_spool(head.writer):
            raise SMDebugRuntimeError(
                f"{roster.folder.url} is still being written, by writer {head.writer}; "
                "repair it once the job has ended or stalled"
            )
    return _Repairer(roster, dry_run).run()


def _has_ended_in_its_spool(writer: str) -> bool:
    """It closed during an outage, so the store still has it as running."""
    heads = [file for file in spooled_files(writer) if path_in_run(file) == head_path(writer)]
    return bool(heads) and decode(Head, heads[-1].read_bytes(), str(heads[-1])).status != RUNNING


class _Repairer:
    def __init__(self, roster: Roster, dry_run: bool) -> None:
        self._roster, self._dry_run = roster, dry_run
        self._folder: RunFolder = roster.folder
        self._result = Repair()
        self._catalog, self._groups = Catalog(self._folder), RowGroups(self._folder)

    def run(self) -> Repair:
        unsent = {writer for writer in self._roster.heads if self._send_spool(writer)}
        self._roster.refresh()
        self._catalog.relist([w.head for w in self._roster.writers.values()], thorough=True)
        self._groups.sizes.update(self._catalog.sizes)
        tensor_files = [f"{TENSORS}/{name}" for name in self._folder.list(TENSORS)]
        for writer in self._roster.heads:
            own = [p for p in tensor_files if writer in p and TENSOR_FILE_PATH.fullmatch(p)]
            self._tidy(writer, own, all_rows_are_here=not (self._dry_run and writer in unsent))
        self._remove([f"{STAGING}/{name}" for name in self._folder.list(STAGING)])
        return self._result

    def _publish(self, path: str, content: Content) -> None:
        if not self._dry_run:
            self._folder.add(path, content, fsync=True)

    def _remove(self, paths: list[str]) -> None:
        self._result.removed += paths
        if not self._dry_run:
            self._folder.remove(paths)

    def _send_spool(self, writer: str) -> bool:
        files, listing = spooled_files(writer), functools.cache(self._folder.list)
        for file in files:
            path = path_in_run(file)
            folder, _, name = path.rpartition("/")
            if path == head_path(writer) or name not in listing(folder):
                self._publish(path, file.read_bytes())
                self._result.sent.append(path)
        if not self._dry_run:
            shutil.rmtree(spool_folder(writer), ignore_errors=True)
        return bool(files)

    def _tidy(self, writer: str, tensor_files: list[str], all_rows_are_here: bool) -> None:
        files, head = self._catalog.files.get(writer, []), self._roster.heads[writer]
        referred: set[str] = set()
        sound = [file for file in files if self._read_references(file, referred)]

        covered = [
            live.path
            for live in self._catalog.sizes
            if live.writer == writer and live.folder == LIVE and live not in files
            if any(f.first_seq <= live.first_seq and live.last_seq <= f.last_seq for f in sound)
        ]
        self._remove(covered)
        for stretch in _stretches([file for file in sound if file.folder == LIVE]):
            merged = EventFile(EVENTS, writer, stretch[0].first_seq, stretch[-1].last_seq)
            record = self._groups.record(stretch[-1])
            self._publish(merged.path, functools.partial(self._merge, stretch, record))
            self._result.published.append(merged.path)
            self._remove([file.path for file in stretch])

        missing = gaps(files, head)
        self._result.left += [
            f"no file holds rows {a} to {b} of writer {writer}" for a, b in missing
        ]
        # Rows that are not here, or not readable, may yet turn up and need any of these.
        if all_rows_are_here and sound == files and not missing:
            self._remove([path for path in tensor_files if path not in referred])

    def _read_references(self, file: EventFile, referred: set[str]) -> bool:
        try:
            self._groups.record(file)
            for rows in read_whole(self._folder, file):
                parts = pc.list_flatten(rows["blob_parts"])
                referred.update(pc.struct_field(parts, "file").unique().to_pylist())
        except DamagedRunError as error:
            self._result.left.append(str(error))
            return False
        return True

    def _merge(self, files: list[EventFile], record: FileRecord, sink: pa.NativeFile) -> None:
        tables = itertools.chain.from_iterable(read_whole(self._folder, file) for file in files)
        write_events(sink, tables, record, None)


def _stretches(files: list[EventFile]) -> Iterator[list[EventFile]]:
    """A merged file's name must not claim rows that are missing."""
    stretch: list[EventFile] = []
    for file in files:
        if stretch and file.first_seq != stretch[-1].last_seq + 1:
            yield stretch
            stretch = []
        stretch.append(file)
    if stretch:
        yield stretch
