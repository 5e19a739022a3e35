"""A writer's own view of its run, in which the newest steps come straight from memory."""

from __future__ import annotations

import bisect
import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._core.recorder import Batch
from tevent._store.files.folder import RunFolder
from tevent._store.liveness import HEARTBEAT_SECONDS
from tevent._store.parquet.columns import within
from tevent._store.parquet.tensor_files import Part, read_blob
from tevent._store.places import Places, is_large
from tevent._store.read.reader import RunReader
from tevent._store.read.roster import Writer
from tevent._store.read.values import read_value
from tevent._store.records import Head
from tevent._store.write.writer import RunWriter
from tevent.exceptions import DamagedRunError

MOST_BYTES = 64 << 20
_TABLE_BYTES = 48 << 10  # about what a table's arrays take when they are empty


class _Step(NamedTuple):
    step: int
    first_seq: int
    last_seq: int
    size: int
    rows: pa.Table


def _as_only_worker(writer: Writer) -> Writer:
    start = dataclasses.replace(writer.start, rank=0, writing_workers=1)
    return Writer(start, writer.head, writer.hidden_from)


class RecentReader(RunReader):
    """Shows one worker's rows, up to the last step that it has ended. Use it only on the training
    thread.

    A row in memory has the number of its capture as `seq`. That is never below the `seq` that it is
    stored with, and is above it once rows have been superseded.
    """

    def __init__(self, writer: RunWriter) -> None:
        super().__init__(writer.folder)
        self._writer, start = writer, writer.start
        self._stored, self._stored_is_stale = RunReader(writer.folder), True
        self._recent: list[_Step] = []
        self._bytes = 0
        self._unended: pa.Table | None = None
        self._forgotten_step = self._forgotten_seq = -1
        self._numbers_differ = False

        if start.attempt:
            if is_large(start.world_size):
                self._stored.roster.choose = lambda: Places(writer.folder).history({start.rank})
            self._stored.refresh()
        for id, earlier in self._stored.roster.writers.items():
            if earlier.start.rank == start.rank and earlier.start.attempt < start.attempt:
                self.roster.writers[id] = shown = _as_only_worker(earlier)
                shown.hidden_from = min(shown.hidden_from, start.first_step)
                self.visible[id] = self._stored.visible[id]
        self._head = Head(writer.id, {}, HEARTBEAT_SECONDS, started=True)
        self.roster.writers[writer.id] = _as_only_worker(Writer(start, self._head))
        self.roster.heads = {id: shown.head for id, shown in self.roster.writers.items()}
        self._hidden_from = {id: shown.hidden_from for id, shown in self.roster.writers.items()}
        self.visible[writer.id] = -1
        self._stored.roster.choose = self.roster.writers.keys

    def refresh(self) -> None:
        """Does nothing: only `advance` moves this reader on."""

    def advance(self, batch: Batch, ended: tuple[int, dict[str, int]]) -> list[int]:
        """Takes the recorder's mirrored rows, and returns the newly ended steps that have rows.

        `ended` is `RunWriter.ended`, read before the batch was taken.
        """
        self._head.last_ended_step, self._head.mode_steps = ended
        rows = self._unended
        if batch.length:
            new = pa.Table.from_batches([pa.record_batch(batch)])
            rows = new if rows is None else pa.concat_tables([rows, new])
        if rows is None:
            return []
        if batch.superseded:
            self._numbers_differ = True
            rows = rows.take(np.flatnonzero(~np.isin(rows["seq"].to_numpy(), batch.superseded)))

        self._forget_old_steps()
        steps, seqs, added, first = rows["step"].to_numpy(), rows["seq"].to_numpy(), [], 0
        row_bytes = rows.get_total_buffer_size() // len(steps)
        while first < len(steps) and (step := int(steps[first])) <= ended[0]:
            end = int(np.searchsorted(steps, step, "right"))
            own = rows if end - first == len(steps) else rows.slice(first, end - first)
            size = _TABLE_BYTES + row_bytes * (end - first)
            self._recent.append(_Step(step, int(seqs[first]), int(seqs[end - 1]), size, own))
            self._bytes += size
            added.append(step)
            first = end
        self._unended = rows.slice(first) if first < len(steps) else None
        if added:
            self.visible = {**self.visible, self._writer.id: self._recent[-1].last_seq}
        return added

    def _forget_old_steps(self) -> None:
        """Once memory is full, drops the oldest half of the steps, if the store has them."""
        if self._bytes <= MOST_BYTES:
            return
        published, count = self._writer.last_published_step, 0
        for old in self._recent:
            if self._bytes <= MOST_BYTES // 2 or old.step > published:
                break
            self._forgotten_step, self._forgotten_seq = old.step, old.last_seq
            self._bytes -= old.size
            count += 1
        if count:
            del self._recent[:count]
            self._stored_is_stale = True
            self.generation += self._numbers_differ

    def collections(self) -> list[dict[str, Any]]:
        return self._writer.collections

    def value(self, row: Mapping[str, Any]) -> NDArray[Any]:
        try:
            return read_value(self.folder, row, self._read_blob)
        except DamagedRunError:
            self._stored.refresh()  # only the store can tell whether a compaction is the cause
            return self._stored.value(row)

    def _read_blob(
        self, folder: RunFolder, parts: Sequence[Part], out: memoryview
    ) -> Iterator[memoryview]:
        """Reads from the writer's buffers, or else from the store. A buffer is reused only after
        its file is written, so this never waits."""
        for part in parts:
            staged = self._writer.staging.chunks(**part)
            if staged is not None:
                out[: len(staged)] = staged
            # Checked again after the copy: a device's thread may have reused the buffer.
            if staged is not None and self._writer.staging.chunks(**part) is not None:
                size = len(staged)
            else:
                size = sum(map(len, read_blob(folder, [part], out)))
            yield out[:size]
            out = out[size:]

    def _tables(
        self,
        writer: str,
        columns: Sequence[str],
        names: Sequence[str] | None,
        steps: tuple[float, float],
        first_seq: int,
        last_seq: int,
    ) -> Iterator[pa.Table]:
        if writer != self._writer.id:
            yield from self._stored._tables(writer, columns, names, steps, first_seq, last_seq)
            return
        if first_seq <= self._forgotten_seq and steps[0] <= self._forgotten_step:
            if self._stored_is_stale:
                self._stored.refresh()
                self._stored_is_stale = False
            old_steps = steps[0], min(steps[1], self._forgotten_step)
            yield from self._stored._tables(writer, columns, names, old_steps, first_seq, last_seq)

        first = max(
            bisect.bisect_left(self._recent, steps[0], key=operator.attrgetter("step")),
            bisect.bisect_left(self._recent, first_seq, key=operator.attrgetter("last_seq")),
        )
        for recent in self._recent[first:]:
            if recent.step > steps[1] or recent.first_seq > last_seq:
                break
            if first_seq <= recent.first_seq and recent.last_seq <= last_seq:
                yield recent.rows.select(columns)
            else:
                rows = recent.rows.select(list(dict.fromkeys([*columns, "seq"])))
                yield within(rows, {"seq": (first_seq, last_seq)}).select(columns)
