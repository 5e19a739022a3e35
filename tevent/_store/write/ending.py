"""Asks whether a run has ended, or declares that it has."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping
from typing import Any

from tevent._store import records
from tevent._store.files.folder import Location, RunFolder
from tevent._store.format import end_marker_path, head_path, start_path
from tevent._store.read.roster import Roster, status_of
from tevent._store.records import FAILED, FINISHED, RUNNING, Head, StartRecord
from tevent._store.write.settling import Settling
from tevent._store.write.writer import flush_writers_of, is_open_here


def has_training_ended(
    trial_prefix: Location, storage_options: Mapping[str, Any] | None = None
) -> bool:
    """Says whether a run has finished or failed.

    Args:
        trial_prefix: The run's path or URL.
        storage_options: Options for fsspec, such as an S3 endpoint.

    Returns:
        False if the run is running or stalled, or if there is no run there.

    Example:
        >>> hook = tevent.Hook("runs/ending")
        >>> tevent.has_training_ended("runs/ending")
        False
        >>> hook.close()
        >>> tevent.has_training_ended("runs/ending")
        True
    """
    roster = Roster(RunFolder(trial_prefix, storage_options))
    roster.refresh()
    return roster.status() in (FINISHED, FAILED)


check_dir_exists = has_training_ended  # smdebug's other name for the same question


def training_has_ended(
    trial_prefix: Location, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Declares a run finished, so that its readers stop waiting.

    A folder without a run gets an empty, finished one.

    Args:
        trial_prefix: The run's path or URL.
        storage_options: Options for fsspec, such as an S3 endpoint.

    Example:
        >>> training_has_ended("runs/declared")
        >>> has_training_ended("runs/declared")
        True
    """
    folder = RunFolder(trial_prefix, storage_options)
    flush_writers_of(folder)
    roster = Roster(folder)
    roster.refresh()
    # A writer that runs in another process merges its own rows when it closes.
    idle = {id for id, h in roster.heads.items() if status_of(h) != RUNNING or is_open_here(id)}
    Settling(roster, folder.add).settle(lambda writer: writer.start.writer in idle)
    for id, head in roster.heads.items():
        if head.status == RUNNING:
            folder.add(end_marker_path(id), b"")
    if not roster.writers:
        folder.create()
        id, now = secrets.token_hex(8), time.time()
        folder.add(start_path(id), records.encode(StartRecord.plain(id, 0, 1, now)))
        folder.add(head_path(id), records.encode(Head(id, {}, 0, now, FINISHED, started=True)))
