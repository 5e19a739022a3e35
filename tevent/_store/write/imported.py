"""Writes a run that another recorder made. The heads come last, so until then it is no run."""

from __future__ import annotations

import contextlib
import math
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from tevent._core.recorder import Recorder, Request
from tevent._store import records
from tevent._store.files.content import Content
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, EVENTS_SCHEMA, FOLDERS, EventFile, head_path, start_path
from tevent._store.parquet.columns import with_column
from tevent._store.parquet.event_files import events_content
from tevent._store.records import FileRecord, Head, StartRecord
from tevent._store.write.uploads import Uploads
from tevent.exceptions import SMDebugValueError

UNKNOWN_DTYPE = "unknown"
UNKNOWN_SHAPE = (-1,)

FILE_ROWS = 100_000
FILE_BYTES = 64 << 20
_STAGING_BYTES = 128 << 20


class ImportedRun:
    """A context manager for writing the run. If its block fails, it removes all that it wrote."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.heads: list[Head] = []
        self._written: list[str] = []

    def __enter__(self) -> ImportedRun:
        folder = self.folder
        if any(folder.list(name) for name in ("", *FOLDERS)):
            raise SMDebugValueError(f"{folder.url} is not empty; import into a new folder")
        folder.create()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                for head in self.heads:
                    self.send(head_path(head.writer), records.encode(head))
                self._written.clear()
        finally:
            with contextlib.suppress(OSError):
                self.folder.remove(reversed(self._written))

    def send(self, path: str, content: Content) -> None:
        self._written.append(path)
        self.folder.add(path, content, fsync=False)


class ImportedWorker:
    """Takes one worker's rows, step by step. Close it, whether or not it was finished."""

    def __init__(self, run: ImportedRun, rank: int) -> None:
        self._run, self._rank, self._id = run, rank, secrets.token_hex(8)
        self.name = f"worker_{rank}"
        self.head = Head(self._id, {}, 0.0, started=True, status=records.FINISHED)
        self._uploads = Uploads(run, self._id, _STAGING_BYTES, None, 1)  # type: ignore[arg-type]
        self._recorder = Recorder(self.name, 0, self._id, self._uploads.staging, FILE_BYTES, int)
        self._position: dict[str, Any] = {}
        self._first_time: int | None = None
        self._stored_rows = 0
        # Rows that are in no file yet. The recorder holds those with values, but not their stamps.
        self._stamps: dict[str, list[int]] = {"seq": [], "time": []}
        self._summaries: list[dict[str, Any]] = []

    def begin_step(
        self, step: int, mode: str, mode_step: int, train_step: int | None = None
    ) -> None:
        waiting_rows = self.head.last_seq + 1 - self._stored_rows
        if waiting_rows >= FILE_ROWS or self._recorder.waiting_bytes >= FILE_BYTES:
            self._store_rows()
        self._position = {"step": step, "mode": mode, "mode_step": mode_step}
        self._position["train_step"] = train_step
        self._recorder.move_to(step, mode, mode_step, -1 if train_step is None else train_step)

    def end_step(self) -> None:
        step, mode, mode_step, _ = self._position.values()
        self.head.last_ended_step = step
        self.head.mode_steps = {**self.head.mode_steps, mode: mode_step, "GLOBAL": step}

    def add_value(
        self,
        name: str,
        kind: str,
        value: NDArray[Any],
        reductions: Sequence[str],
        micros: int,
        loss: bool,
    ) -> None:
        request = Request(name, kind, keep=True, reductions=tuple(reductions), loss=loss)
        if value.dtype.hasobject:
            self._recorder.record_strings(request, value.ravel().tolist(), value.shape)
        else:
            self._recorder.record(request, value)
        for column, stamp in self._next_stamps(micros).items():
            self._stamps[column].append(stamp)

    def add_summary(
        self,
        name: str,
        kind: str,
        shape: Sequence[int] | None,
        reductions: Mapping[str, float],
        micros: int,
    ) -> None:
        """Adds a tensor of which only these reductions are known. Its statistics stay null."""
        shape = UNKNOWN_SHAPE if shape is None else shape
        self._summaries.append(
            {
                **self._position,
                **self._next_stamps(micros),
                "worker": self.name,
                "attempt": 0,
                "writer": self._id,
                "name": name,
                "kind": kind,
                "dtype": UNKNOWN_DTYPE,
                "shape": shape,
                "numel": math.prod(shape),
                "reductions": list(reductions),
                "extra": [(key, None if math.isnan(x) else x) for key, x in reductions.items()],
            }
        )

    def finish(
        self, workers: int, collections: list[dict[str, Any]], environment: dict[str, Any]
    ) -> None:
        self._store_rows()
        began = self._first_time / 1e6 if self._first_time else time.time()
        start = StartRecord.plain(self._id, self._rank, workers, began)
        start = replace(start, collections=collections, environment=environment)
        self._run.send(start_path(self._id), records.encode(start))
        self.head.heartbeat = time.time()
        self._run.heads.append(self.head)

    def close(self) -> None:
        self._uploads.settle()  # so that no file arrives after a failed import has been undone
        self._uploads.stop()

    def _next_stamps(self, micros: int) -> dict[str, int]:
        self._first_time = self._first_time or micros
        self.head.last_seq += 1
        return {"seq": self.head.last_seq, "time": micros}

    def _store_rows(self) -> None:
        self._uploads.settle()
        for error in self._uploads.lost.values():
            raise error
        head = self.head
        if head.last_seq < self._stored_rows:
            return
        recorded = pa.table(pa.record_batch(self._recorder.take()))
        for column, stamps in self._stamps.items():
            stamped = pa.array(stamps, EVENTS_SCHEMA.field(column).type)
            recorded = with_column(recorded, column, stamped)
            stamps.clear()
        tables = [recorded, pa.Table.from_pylist(self._summaries, EVENTS_SCHEMA)]
        record = FileRecord(head.last_ended_step, head.mode_steps)
        file = EventFile(EVENTS, self._id, self._stored_rows, head.last_seq)
        self._run.send(file.path, events_content(tables, record))
        self._summaries, self._stored_rows = [], head.last_seq + 1
