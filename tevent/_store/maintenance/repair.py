"""Tidies a run whose writers are gone, so that any Parquet reader finds all of it in events/."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow.compute as pc

from tevent._store.files.folder import Location
from tevent._store.files.spooled import path_in_run, spooled_files
from tevent._store.format import STAGING, EventFile
from tevent._store.liveness import is_gone
from tevent._store.maintenance.rewriting import may_await_its_rows, supersede
from tevent._store.maintenance.verify import roster_of
from tevent._store.parquet.event_files import read_whole
from tevent._store.parquet.tensor_files import tensor_paths
from tevent._store.read.catalog import gaps
from tevent._store.read.roster import Roster, status_of
from tevent._store.records import RUNNING
from tevent._store.write.settling import Settling
from tevent._store.write.spool import has_ended_in_spool, send_spooled
from tevent.exceptions import DamagedRunError, SMDebugRuntimeError

_LONGEST_PAUSE_SECONDS = 30 * 86400


@dataclass
class Repair:
    """What `repair` did. Paths are relative to the run.

    Attributes:
        sent: The files that it sent from a spool on this machine.
        published: The files that it wrote to events/ and abandoned/.
        removed: The files that it removed.
        left: What it could not mend, and why.
    """

    sent: list[str] = field(default_factory=list)
    published: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


def repair(
    path: Location, dry_run: bool = False, storage_options: Mapping[str, Any] | None = None
) -> Repair:
    """Tidies a run whose writers are gone, so that any Parquet reader finds all of it in events/.

    It sends what dead writers left in a spool, moves their rows to events/ or abandoned/, brings
    older files up to today's format, and removes files that nothing refers to. It may be
    interrupted and repeated.

    Args:
        path: The run's path or URL.
        dry_run: Changes nothing, and only says what would be done.
        storage_options: Options for fsspec, such as an S3 endpoint.

    Returns:
        The paths that were `sent`, `published` and `removed`, and in `left` what is still wrong.

    Raises:
        RunNotFound: There is no run at `path`.
        SMDebugRuntimeError: The run is still being written.

    Example:
        >>> with tevent.Hook("runs/repaired") as hook:
        ...     hook.save_scalar("loss", 0.25)
        >>> tevent.repair("runs/repaired")  # a run that ended in good order needs none
        Repair(sent=[], published=[], removed=[], left=[])
    """
    roster = roster_of(path, storage_options)
    for head in roster.heads.values():
        if status_of(head) == RUNNING and not has_ended_in_spool(head.writer):
            raise SMDebugRuntimeError(
                f"{roster.folder.url} is still being written, by writer {head.writer}; "
                "repair it once the job has ended or stalled"
            )
    folder, result, known = roster.folder, Repair(), set(roster.heads)
    for writer, head in roster.heads.items():
        result.sent += map(path_in_run, spooled_files(writer))
        if not dry_run:
            send_spooled(folder, writer, is_gone(head))

    # Writers that begin meanwhile are left alone.
    settling = Settling(roster, folder.add, dry_run=dry_run)
    settling.settle(lambda writer: writer.start.writer in known)
    result.published, result.removed = settling.published, settling.removed
    result.left += settling.damage.values()
    result.removed += sorted(file.path for file in settling.half_written)
    if not dry_run:
        supersede(folder, settling.half_written)

    for paths in _unused_files(roster, known, result.left):
        result.removed += paths
        if not dry_run:
            folder.remove(paths)
    result.left = list(dict.fromkeys(result.left))
    return result


def _unused_files(roster: Roster, writers: set[str], problems: list[str]) -> Iterator[list[str]]:
    """Yields the tensor files that no row points at, and the half-written files. A silent writer on
    another machine may only be paused, so all that it could need is kept."""
    # Decided before the listings, so that what those show of these writers is final.
    gone = {id for id in roster.heads if is_given_up(roster, id)}
    catalog, tensor_files = roster.catalog(), tensor_paths(roster.folder)
    for id in sorted(writers & roster.heads.keys()):
        referred = _referred_to(roster, id, catalog.files.get(id, []), problems)
        if referred is not None and id in gone:
            unused = (path for path in tensor_files if id in path and path not in referred)
            yield [path for path in unused if not may_await_its_rows(path)]
    staged = (f"{STAGING}/{name}" for name in roster.folder.list(STAGING))
    yield [path for path in staged if not any(id in path for id in roster.heads.keys() - gone)]


def is_given_up(roster: Roster, id: str) -> bool:
    """Whether no more rows of this writer are to be expected."""
    head, writer = roster.heads[id], roster.writers.get(id)
    is_replaced = writer is not None and writer.hidden_from < math.inf
    is_forgotten = time.time() - head.heartbeat > _LONGEST_PAUSE_SECONDS
    has_ended = is_gone(head) or (status_of(head) != RUNNING and (is_replaced or is_forgotten))
    return has_ended and not spooled_files(id)


def _referred_to(
    roster: Roster, writer: str, files: list[EventFile], problems: list[str]
) -> set[str] | None:
    """The tensor files that a writer's rows point at. None if some rows are missing or unreadable,
    since those may yet turn up and need any file; `problems` is then told why."""
    referred: set[str] = set()
    missing = gaps(files, roster.heads[writer])
    found = [f"no file holds rows {a} to {b} of writer {writer}" for a, b in missing]
    for file in files:
        try:
            for rows in read_whole(roster.folder, file):
                parts = pc.list_flatten(rows["blob_parts"])
                referred.update(pc.struct_field(parts, "file").unique().to_pylist())
        except DamagedRunError as error:
            found.append(str(error))
        except FileNotFoundError:  # a restart has moved it
            return None
    problems += found
    return None if found else referred
