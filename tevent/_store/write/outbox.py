"""Rows on their way from the recorder to a file."""

from __future__ import annotations

import time
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._core.recorder import Batch
from tevent._store.parquet.columns import from_integers, with_column


class Outbox:
    """Removes superseded rows, holds back those that may yet be, and numbers the rest."""

    def __init__(self) -> None:
        self.next_seq = 0
        self._held: pa.Table | None = None
        self._first_held = 0
        self._superseded: set[int] = set()

    def release(self, batch: Batch, hold_seconds: float) -> pa.Table | None:
        """The rows to store now. Replaceable ones wait until they are `hold_seconds` old."""
        self._superseded.update(batch.superseded)
        if batch.length:
            rows = pa.Table.from_batches([pa.record_batch(batch)])
            self._held = rows if self._held is None else pa.concat_tables([self._held, rows])
        if self._held is None:
            return None

        first, count = self._first_held, self._held.num_rows
        if batch.open_from is not None and time.monotonic() - batch.open_since < hold_seconds:
            count = max(0, batch.open_from - first)
        rows, self._held = self._held, None
        if count < rows.num_rows:
            rows, self._held = rows.slice(0, count), rows.slice(count)
        self._first_held += count

        if self._superseded:
            captures = np.arange(first, first + count)
            kept = np.flatnonzero(~np.isin(captures, list(self._superseded)))
            rows = rows.take(from_integers(kept))
            self._superseded = {capture for capture in self._superseded if capture >= first + count}
        if not rows.num_rows:
            return None
        first_seq, self.next_seq = self.next_seq, self.next_seq + rows.num_rows
        if self.next_seq == self._first_held:  # none was ever removed, so their numbers are right
            return rows
        return with_column(rows, "seq", from_integers(np.arange(first_seq, self.next_seq)))


def without_lost_blobs(rows: pa.Table, lost_files: Collection[str]) -> tuple[pa.Table, int]:
    """Clears the references to lost tensor files. Returns the rows, and how many it changed."""
    parts = rows["blob_parts"].combine_chunks()
    files = pc.list_flatten(parts).field("file").to_pylist()
    owners = pc.list_parent_indices(parts).to_pylist()
    lost = {row for row, file in zip(owners, files, strict=True) if file in lost_files}
    if lost:
        indices = pa.array([None if row in lost else row for row in range(len(parts))], pa.int64())
        for name in ("blob", "blob_parts"):
            rows = with_column(rows, name, rows[name].take(indices))
    return rows, len(lost)
