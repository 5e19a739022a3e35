"""The threads that write the files of tensors/."""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import sys
import threading

from tevent._core.staging import Segment, Staging
from tevent._store.format import tensor_file_path
from tevent._store.parquet.tensor_files import segment_content
from tevent._store.write.delivery import Delivery


def _yield_to_training() -> None:
    """Lowers this thread's priority. Only on Linux does a thread have its own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(10)


class Uploads:
    """Writes the staging pool's full segments. A segment is *settled* once it is stored or lost."""

    def __init__(
        self, delivery: Delivery, writer: str, max_bytes: int, compression: str | None, threads: int
    ) -> None:
        self._delivery = delivery
        self._compression = compression
        self._path = functools.partial(tensor_file_path, writer)
        self._sealed: queue.SimpleQueue[Segment | None] = queue.SimpleQueue()
        self.staging = Staging(max_bytes, writer, self._path, self._sealed, compression is not None)
        self.lost: dict[str, BaseException] = {}
        """The error that lost each file, by its path."""
        self._progress = threading.Condition()
        self._settled: set[str] = set()
        self._awaited = self.stored_bytes = 0
        # All start now, because no thread can be started while the interpreter exits.
        self.threads = [
            threading.Thread(target=self._work, name="tevent-tensors", daemon=True)
            for _ in range(threads)
        ]
        for thread in self.threads:
            thread.start()

    def _work(self) -> None:
        _yield_to_training()
        while (segment := self._sealed.get()) is not None:
            self.staging.await_turn()
            size = segment.bounds[-1]
            try:
                self._delivery.send(segment.file, segment_content(segment, self._compression))
            except BaseException as error:
                error.__cause__ = error.__context__ = None
                self.lost[segment.file] = error.with_traceback(None)  # its frames hold the bytes
                self.staging.forget_blobs()
            self.staging.recycle(segment)
            with self._progress:
                self._settled.add(segment.file)
                self.stored_bytes += size
                self._progress.notify_all()

    def settle(self) -> None:
        """Waits until every chunk staged so far is settled. Only one thread may call it."""
        sealed = self.staging.seal()
        with self._progress:
            while self._awaited < sealed:
                if (path := self._path(self._awaited)) in self._settled:
                    self._settled.remove(path)
                    self._awaited += 1
                else:
                    self._progress.wait()

    def stop(self) -> None:
        self.staging.stop()
        for _ in self.threads:
            self._sealed.put(None)
