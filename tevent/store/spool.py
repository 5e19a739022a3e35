"""A local folder in which one writer's files wait, in order, while a remote store is away."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import threading
from collections import deque
from pathlib import Path

from tevent.exceptions import SMDebugValueError
from tevent.store.content import Content, as_bytes, write_then_rename
from tevent.store.format import FOLDERS, TENSORS, head_path

DEFAULT_BYTES = 4 << 30
_SHARE_FOR_VALUES = 0.9  # the rest is kept for rows, which say more for their size
_NAME = re.compile(rf"\d+\+((?:{'|'.join(FOLDERS).replace('/', '[+]')})\+[\w-]+\.\w+)")


def number_from_environment(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    with contextlib.suppress(ValueError):
        if (number := float(text or default)) >= 0:
            return number
    raise SMDebugValueError(f"{variable}={text!r} must be a number, 0 or more")


def spool_folder(writer: str) -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    parent = os.environ.get("TEVENT_SPOOL_DIR") or f"{cache}/tevent/spool"
    return Path(os.path.abspath(os.path.expanduser(parent)), writer)


def path_in_run(file: Path) -> str:
    return file.name.partition("+")[2].replace("+", "/")


def spooled_files(writer: str) -> list[Path]:
    """What a writer on this machine left behind, in the order to send it."""
    return sorted(file for file in spool_folder(writer).glob("*") if _NAME.fullmatch(file.name))


class Spool:
    """Safe to share between threads. Only the newest head is kept."""

    def __init__(self, writer: str) -> None:
        self.folder = spool_folder(writer)
        self._head = head_path(writer)
        self._most_bytes = number_from_environment("TEVENT_SPOOL_BYTES", DEFAULT_BYTES)
        self._lock = threading.Lock()
        self._sizes: dict[Path, int] = {}
        self._order: deque[Path] = deque()
        self._last_head: Path | None = None
        self._bytes = self._added = 0

    def __len__(self) -> int:
        return len(self._sizes)

    def add(self, path: str, content: Content, fsync: bool) -> None:
        pieces = content if isinstance(content, list) else [as_bytes(content)]
        size = sum(map(len, pieces))
        room = self._most_bytes * (_SHARE_FOR_VALUES if path.startswith(TENSORS) else 1)
        with self._lock:
            if self._bytes + size > room and path != self._head:
                raise OSError(f"the spool at {self.folder} is full (TEVENT_SPOOL_BYTES)")
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            file, staged = f"{self._added:010d}+{path.replace('/', '+')}", self.folder / "staged"
            try:
                write_then_rename(str(staged), str(self.folder / file), list(pieces), fsync)
            finally:
                staged.unlink(missing_ok=True)
            self._added += 1
            self._bytes += size
            self._sizes[self.folder / file] = size
            self._order.append(self.folder / file)
            if path == self._head:
                self._remove(self._last_head)
                self._last_head = self.folder / file

    def oldest(self) -> tuple[Path, bytes] | None:
        """It stays in the spool until it is removed."""
        with self._lock:
            while self._order and self._order[0] not in self._sizes:
                self._order.popleft()
            return (self._order[0], self._order[0].read_bytes()) if self._order else None

    def remove(self, file: Path) -> None:
        with self._lock:
            self._remove(file)
            if not self._sizes:
                shutil.rmtree(self.folder, ignore_errors=True)

    def _remove(self, file: Path | None) -> None:
        if file in self._sizes:
            file.unlink(missing_ok=True)
            self._bytes -= self._sizes.pop(file)

    def clear(self) -> None:
        for file in list(self._sizes):
            self.remove(file)
