"""What one worker's process does. The command calls the methods of `Rank`, one at a time."""

from __future__ import annotations

import os
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

import tevent
from tevent._store.files.content import sync
from tevent._store.files.folder import RunFolder
from tevent._store.write.options import StoreOptions
from tevent._store.write.publisher import upload_threads
from tevent.cli._bench.values import Values
from tevent.exceptions import DamagedRunError, SMDebugError
from tevent.hook import Hook

RUN = "run"
_PLAIN_FILE_BYTES = 32 << 20
_PLAIN_WRITE_BYTES = 512 << 10  # larger writes are slower on some virtual machines


@dataclass(frozen=True)
class Load:
    """What each worker saves in one round."""

    tensor_bytes: int
    tensors: int
    in_step: int
    """The number of tensors in a step. The last step may have fewer."""

    @property
    def bytes(self) -> int:
        return self.tensors * self.tensor_bytes

    @property
    def steps(self) -> int:
        return -(-self.tensors // self.in_step)


class Rank:
    _hook: Hook
    _load: Load

    def begin(self, url: str, dtype: str, compression: str, pool_bytes: int) -> None:
        self._folder, self._run = RunFolder(url), f"{url}/{RUN}"
        self._values, self._compression = Values(dtype, pool_bytes), compression
        self._folder.exists(RUN)  # the connection is made before any clock runs

    def prepare(self, load: Load) -> None:
        self._load = load
        self._values.prepare(load.bytes)

    def write_plainly(self) -> None:
        """Stores the load's bytes with no format, in files and threads like the writer's."""
        pieces = [
            stretch[start : start + _PLAIN_FILE_BYTES]
            for stretch in self._values.stretches(self._load.tensors, self._load.tensor_bytes)
            for start in range(0, len(stretch), _PLAIN_FILE_BYTES)
        ]
        folder = self._folder
        paths = (f"{folder.root}/plain-{os.getpid()}-{number}" for number in range(len(pieces)))
        with ThreadPoolExecutor(upload_threads(folder, fsync=True)) as pool:
            list(pool.map(self._write_file, paths, pieces))

    def _write_file(self, path: str, piece: NDArray[np.uint8]) -> None:
        folder = self._folder
        if not folder.is_local:
            folder.writing(lambda: folder.fs.pipe_file(path, piece.tobytes()))
            return
        with open(path, "wb") as file:
            for start in range(0, len(piece), _PLAIN_WRITE_BYTES):
                file.write(piece[start : start + _PLAIN_WRITE_BYTES].data)
        sync(path)

    def open(self) -> None:
        self._hook = Hook(
            self._run,
            save_config=tevent.SaveConfig(save_interval=1),
            include_workers="all",
            on_error="raise",
            compression=self._compression,
            fsync=True,
        )
        self._hook.begin_step()  # a first step also announces the worker

    def save_all(self) -> None:
        for step in range(self._load.steps):
            self.save_step(step)
        self.close()

    def save_step(self, step: int) -> float:
        """Returns the seconds for which training would have waited."""
        hook, load, first = self._hook, self._load, step * self._load.in_step
        numbers = range(first, min(first + load.in_step, load.tensors))
        tensors = {f"t{n - first}": self._values.tensor(n, load.tensor_bytes) for n in numbers}
        began = time.perf_counter()
        if step:
            hook.begin_step()
        for name, tensor in tensors.items():
            hook.save_tensor(name, tensor)
        return time.perf_counter() - began

    def flush(self) -> int:
        """Returns how many bytes of such tensors the hook takes before training has to wait."""
        self._hook.flush()
        writer = self._hook.session.attempt.writer
        assert writer
        in_rows = not writer.staging.sealed_count  # as small tensors are
        return StoreOptions().row_bytes if in_rows else writer.staging.capacity

    def close(self) -> None:
        self._hook.close()

    def check(self, files: set[str], seconds: float) -> int:
        """Accounts for every row, and for the run's `files` that they point at. Then compares
        tensors for about `seconds`, the last one always, and returns how many."""
        load, worker = self._load, self._hook.worker
        trial = tevent.create_trial(self._run, timeout=0)
        trial.dynamic_refresh = False
        rows = trial.events(columns=["worker", "blob_parts"])
        if (count := rows["worker"].to_pylist().count(worker)) != load.tensors:
            raise DamagedRunError(f"{count} of {load.tensors} tensors have a row")
        needed = pc.unique(pc.struct_field(pc.list_flatten(rows["blob_parts"]), "file"))
        if missing := set(needed.to_pylist()) - files:
            raise DamagedRunError(f"{min(missing)} is missing")

        deadline, compared = time.monotonic() + seconds, 0
        others = random.sample(range(load.tensors - 1), min(load.tensors - 1, 10_000))
        for number in (load.tensors - 1, *others):
            step, place = divmod(number, load.in_step)
            stored = trial.tensor(f"t{place}").value(step, worker=worker)
            saved = self._values.tensor(number, load.tensor_bytes)
            if stored.dtype != saved.dtype or not np.array_equal(
                stored.view(np.uint8), saved.view(np.uint8)
            ):
                raise DamagedRunError(f"t{place} of step {step} came back with other values")
            compared += 1
            if time.monotonic() > deadline:
                break
        return compared


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent holds this pipe open, and never writes to it
    os._exit(1)


def serve() -> None:
    """Answers each call with its result, the text of its error, and whether that is damage."""
    warnings.simplefilter("ignore")  # the hook would warn of the waits that are being measured
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    connection: Connection[Any, Any] = Connection(int(sys.argv[1]))
    rank = Rank()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(rank, method)(*arguments), None, False))
        except Exception as error:
            kind = "" if isinstance(error, SMDebugError) else f"{type(error).__name__}: "
            cause = str(error).partition("; the spool at ")[0]  # which was turned off on purpose
            connection.send((None, f"{kind}{cause}", isinstance(error, DamagedRunError)))
