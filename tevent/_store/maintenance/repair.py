"""Tidies a run whose writers are gone, so that any Parquet reader finds all of it in events/."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow.compute as pc

from tevent._store.files.folder import Location, RunFolder
from tevent._store.files.spooled import path_in_run, spooled_files
from tevent._store.format import STAGING, TENSOR_FILE_PATH, TENSORS, EventFile
from tevent._store.liveness import is_gone
from tevent._store.maintenance.verify import roster_of
from tevent._store.parquet.event_files import read_whole
from tevent._store.read.catalog import Catalog, gaps
from tevent._store.read.roster import Roster, status_of
from tevent._store.records import RUNNING
from tevent._store.write.settling import Settling
from tevent._store.write.spool import has_ended_in_spool, send_spooled
from tevent.exceptions import DamagedRunError, SMDebugRuntimeError

_LONGEST_PAUSE_SECONDS = 30 * 86400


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
    """Sends what dead writers left in a spool, moves their rows to events/ or abandoned/, and
    removes files that nothing refers to. It can be interrupted and repeated. `dry_run` only says
    what it would do."""
    roster = roster_of(path, storage_options)
    for head in roster.heads.values():
        if status_of(head) == RUNNING and not has_ended_in_spool(head.writer):
            raise SMDebugRuntimeError(
                f"{roster.folder.url} is still being written, by writer {head.writer}; "
                "repair it once the job has ended or stalled"
            )
    return _Repairer(roster, dry_run).run()


class _Repairer:
    """A silent writer of another machine may only be paused, so nothing that it needs is removed.
    Writers that begin meanwhile are left alone."""

    def __init__(self, roster: Roster, dry_run: bool) -> None:
        self._roster, self._dry_run = roster, dry_run
        self._folder: RunFolder = roster.folder
        self._result = Repair()

    def run(self) -> Repair:
        roster, result = self._roster, self._result
        known = set(roster.heads)
        for writer, head in roster.heads.items():
            result.sent += map(path_in_run, spooled_files(writer))
            if not self._dry_run:
                send_spooled(self._folder, writer, is_gone(head))

        settling = Settling(roster, self._folder.add, dry_run=self._dry_run)
        settling.settle(lambda writer: writer.start.writer in known)
        result.published, result.removed = settling.published, settling.removed
        result.left += settling.damage.values()

        # Before the listings, so that what they show of these writers is final.
        gone = {id for id in roster.heads if self._is_given_up(id) and not spooled_files(id)}
        catalog = Catalog(self._folder)
        catalog.relist([writer.head for writer in roster.writers.values()], thorough=True)
        tensor_files = {f"{TENSORS}/{name}" for name in self._folder.list(TENSORS)}
        for writer in sorted(known & roster.heads.keys()):
            referred = self._referred_to(writer, catalog.files.get(writer, []))
            if referred is not None and writer in gone:
                own = (p for p in tensor_files if writer in p and TENSOR_FILE_PATH.fullmatch(p))
                self._remove(sorted(set(own) - referred))
        staged = (f"{STAGING}/{name}" for name in self._folder.list(STAGING))
        self._remove([p for p in staged if not any(id in p for id in roster.heads.keys() - gone)])
        result.left = list(dict.fromkeys(result.left))
        return result

    def _is_given_up(self, id: str) -> bool:
        head, writer = self._roster.heads[id], self._roster.writers.get(id)
        is_replaced = writer is not None and writer.hidden_from < math.inf
        is_forgotten = time.time() - head.heartbeat > _LONGEST_PAUSE_SECONDS
        return is_gone(head) or (status_of(head) != RUNNING and (is_replaced or is_forgotten))

    def _remove(self, paths: list[str]) -> None:
        self._result.removed += paths
        if not self._dry_run:
            self._folder.remove(paths)

    def _referred_to(self, writer: str, files: list[EventFile]) -> set[str] | None:
        """None if some rows are missing or unreadable: they may yet turn up, and need any file."""
        referred: set[str] = set()
        missing = gaps(files, self._roster.heads[writer])
        problems = [f"no file holds rows {a} to {b} of writer {writer}" for a, b in missing]
        for file in files:
            try:
                for rows in read_whole(self._folder, file):
                    parts = pc.list_flatten(rows["blob_parts"])
                    referred.update(pc.struct_field(parts, "file").unique().to_pylist())
            except DamagedRunError as error:
                problems.append(str(error))
            except FileNotFoundError:  # a restart has moved it
                return None
        self._result.left += problems
        return None if problems else referred
