"""The event files of one writer in one folder."""

from __future__ import annotations

import io
import os

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from tevent._store.files.folder import RunFolder
from tevent._store.files.retries import retried
from tevent._store.records import StartRecord
from tevent.exceptions import StoreUnavailable

# An object cannot be appended to, so it is replaced as it grows, until it has this size.
LARGEST_OBJECT_BYTES = 1 << 20
_WRITE_TRIES = 4


class EventFiles:
    """Writes events over any earlier export of the writer. A failed `flush` can be repeated."""

    def __init__(
        self, destination: RunFolder, folder: str, start: StartRecord, first_step: int
    ) -> None:
        self._destination, self._folder, self._start = destination, folder, start
        # TensorBoard reads files in the order of their names.
        order = f"{int(start.time):010d}.{start.attempt:06d}"
        self._stem = f"events.out.tfevents.{order}.{start.writer}"
        self._part = 0
        self._begin_part()
        # This makes TensorBoard forget the steps that an earlier attempt abandoned.
        restart = SessionLog(status=SessionLog.START)
        self.add(Event(wall_time=start.time, step=first_step, session_log=restart))

    def _begin_part(self) -> None:
        self._stored_bytes = 0
        self._buffer = io.BytesIO()
        self.add(Event(wall_time=self._start.time, file_version="brain.Event:2"))
        self._has_news = False

    def add(self, event: Event) -> None:
        RecordWriter(self._buffer).write(event.SerializeToString())
        self._has_news = True

    def flush(self) -> None:
        try:
            if self._has_news:
                self._write()
        except Exception as error:
            cause = self._destination.describe(error)
            raise StoreUnavailable(f"cannot write {self._destination.url}: {cause}") from None

    def _write(self) -> None:
        destination, content = self._destination, self._buffer.getvalue()
        if not (self._part or self._stored_bytes):
            if destination.is_local:
                os.makedirs(f"{destination.root}/{self._folder}", exist_ok=True)
            earlier = (n for n in destination.list(self._folder) if n.startswith(self._stem))
            destination.remove(f"{self._folder}/{name}" for name in earlier)
        path = f"{destination.root}/{self._folder}/{self._stem}.{self._part:06d}"
        if destination.is_local:
            with open(path, "r+b" if self._stored_bytes else "wb") as file:
                file.seek(self._stored_bytes)
                file.write(content)
            self._stored_bytes += len(content)
            self._buffer = io.BytesIO()
        else:
            retried(lambda: destination.fs.pipe_file(path, content), _WRITE_TRIES)
            self._stored_bytes = len(content)
            if len(content) >= LARGEST_OBJECT_BYTES:
                self._part += 1
                self._begin_part()
        self._has_news = False
