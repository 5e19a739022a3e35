"""Where one writer's files wait while its store is away: a local folder, or else memory."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import threading
from dataclasses import dataclass
from pathlib import Path

from tevent._environment import number_from_environment
from tevent._store.files.content import Content, as_bytes, write_file
from tevent._store.files.folder import RunFolder
from tevent._store.files.spooled import path_in_run, spool_folder, spooled_files
from tevent._store.format import LIVE, TENSORS, head_path
from tevent._store.heads import HeadFiles, numbers_of
from tevent._store.records import RUNNING, Head, decode

DEFAULT_BYTES = 4 << 30
_SHARE_FOR_VALUES = 0.9  # the rest is kept for rows, which say more for their size


def _unsent(file: Path) -> bytes:
    """The file's content, or nothing if a repair or a restart has sent it meanwhile."""
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""


def has_ended_in_spool(writer: str) -> bool:
    """Whether the writer closed during an outage, so that the store still shows it running."""
    heads = [file for file in spooled_files(writer) if path_in_run(file) == head_path(writer)]
    content = _unsent(heads[-1]) if heads else b""
    return bool(content) and decode(Head, content, str(heads[-1])).status != RUNNING


def send_spooled(folder: RunFolder, writer: str, is_gone: bool) -> None:
    """Sends what another writer left in its spool.

    Unless that writer provably `is_gone`, each file is left there empty, to tell it that the file
    has been sent.
    """
    is_gone = is_gone or has_ended_in_spool(writer)
    for file in spooled_files(writer):
        if not (content := _unsent(file)):
            continue
        if (path := path_in_run(file)) == head_path(writer):
            numbers = numbers_of(folder, writer)
            folder.writing(functools.partial(HeadFiles(folder, writer, True, numbers).put, content))
        else:
            folder.add(path, content)
        with contextlib.suppress(FileNotFoundError):  # by a rename, as others may read it
            (empty := file.with_name(f"sent-{os.getpid()}")).touch()
            empty.replace(file)
    if is_gone:
        shutil.rmtree(spool_folder(writer), ignore_errors=True)


@dataclass(eq=False)
class Waiting:
    """A file in the spool."""

    path: str
    """Its path in the run."""
    file: Path
    size: int
    held: bytes | None = None
    """The content, if the spool's disk would not take it."""

    @property
    def is_values(self) -> bool:
        return self.path.startswith(TENSORS)


class Spool:
    """The files that wait for the store. Threads may share it. Only the newest head is kept."""

    def __init__(self, writer: str, memory_bytes: int, fsync: bool) -> None:
        self.folder = spool_folder(writer)
        self._head, self._fsync = head_path(writer), fsync
        self._most_bytes = number_from_environment("TEVENT_SPOOL_BYTES", DEFAULT_BYTES)
        self._most_held_bytes = memory_bytes
        self._lock = threading.Lock()
        self._waiting: dict[str, Waiting] = {}
        """The files by path, oldest first."""
        self._bytes = self._held_bytes = self._added = 0

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def place(self) -> str:
        if not self._held_bytes:
            return str(self.folder)
        return "memory" if self._held_bytes == self._bytes else f"memory and {self.folder}"

    @property
    def holds_rows(self) -> bool:
        with self._lock:
            return any(path.startswith(LIVE) for path in self._waiting)

    def add(self, path: str, content: Content) -> None:
        pieces = content if isinstance(content, list) else [as_bytes(content)]
        with self._lock:
            file = self.folder / f"{self._added:010d}+{path.replace('/', '+')}"
            waiting = Waiting(path, file, sum(map(len, pieces)))
            share, is_head = _SHARE_FOR_VALUES if waiting.is_values else 1, path == self._head
            if self._bytes + waiting.size > share * self._most_bytes and not is_head:
                raise OSError(f"the spool at {self.folder} is full (TEVENT_SPOOL_BYTES)")
            try:
                self._write(file, list(pieces))
            except OSError:
                if self._held_bytes + waiting.size > share * self._most_held_bytes and not is_head:
                    raise
                waiting.held = b"".join(pieces)
                self._held_bytes += waiting.size
            self._remove(self._waiting.get(path))
            self._waiting[path] = waiting
            self._added += 1
            self._bytes += waiting.size

    def _write(self, file: Path, content: Content) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        staged = self.folder / "staged"
        try:
            write_file(str(staged), content, self._fsync)
            staged.replace(file)
        finally:
            staged.unlink(missing_ok=True)

    def oldest(self, with_values: bool) -> tuple[Waiting, bytes] | None:
        """The oldest file and its content. The file stays in the spool until `remove`."""
        with self._lock:
            for waiting in self._waiting.values():
                if with_values or not waiting.is_values:
                    held = waiting.held
                    return waiting, waiting.file.read_bytes() if held is None else held
            return None

    def empty_memory(self) -> list[Waiting]:
        """Tries again to write the files in memory to disk. Drops and returns those that fail."""
        with self._lock:
            refused = []
            for waiting in list(self._waiting.values()):
                if waiting.held is not None:
                    try:
                        self._write(waiting.file, waiting.held)
                        waiting.held = None
                        self._held_bytes -= waiting.size
                    except OSError:
                        refused.append(waiting)
                        self._remove(waiting)
            return refused

    def remove(self, *sent: Waiting) -> None:
        with self._lock:
            for waiting in sent:
                self._remove(waiting)
            if not self._waiting:
                shutil.rmtree(self.folder, ignore_errors=True)

    def _remove(self, waiting: Waiting | None) -> None:
        if waiting and self._waiting.get(waiting.path) is waiting:
            del self._waiting[waiting.path]
            self._bytes -= waiting.size
            if waiting.held is not None:
                self._held_bytes -= waiting.size
            with contextlib.suppress(OSError):
                waiting.file.unlink()

    def clear(self) -> None:
        self.remove(*list(self._waiting.values()))
