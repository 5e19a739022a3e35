"""Stands in for a start record that is damaged, so that the writer's rows are not lost with it."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from tevent._store.files.folder import RunFolder
from tevent._store.parquet.event_files import read_whole
from tevent._store.read.catalog import list_event_files
from tevent._store.records import StartRecord
from tevent.exceptions import DamagedRunError


def start_from_rows(folder: RunFolder, writer: str) -> StartRecord | None:
    """Guesses a start record from the writer's first row. None if it has no readable row.

    Its collections and the number of workers cannot be known.
    """
    files = list_event_files(folder, writers=[writer])
    for file in sorted(files, key=lambda file: file.first_seq):
        with contextlib.suppress(DamagedRunError, FileNotFoundError):
            groups = (
                rows.sort_by("seq").slice(0, 1).to_pylist() for rows in read_whole(folder, file)
            )
            row = min((row for rows in groups for row in rows), key=lambda row: row["seq"])
            rank = int(row["worker"].rpartition("_")[2])
            # A time of 0 sorts it first, so that a sound record gives the number of workers.
            start = StartRecord.plain(writer, rank, workers=rank + 1, began=0)
            # If the format was newer than 1, the files are only rewritten needlessly.
            return replace(start, attempt=row["attempt"], first_step=row["step"], format_version=1)
    return None
