"""A run's folder on any fsspec filesystem. Paths are relative to the run."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from tevent.exceptions import SMDebugTypeError, SMDebugValueError, StoreUnavailable
from tevent.store.content import Content, as_bytes, write_then_rename
from tevent.store.filesystems import connect, is_s3
from tevent.store.format import FOLDERS, STAGING
from tevent.store.redaction import has_user_info, redacted
from tevent.store.retries import retried

_T = TypeVar("_T")
Location = str | os.PathLike[str]

READ_TRIES = 8
_ABSENT = (FileNotFoundError, NotADirectoryError)
_LARGEST_PUT = 5 << 30
# A file replaced twice within the clock's resolution would look unchanged.
_COARSEST_MTIME_SECONDS = 2.0


@dataclass(frozen=True)
class Entry:
    size: int
    version: object
    """Changes when the file does. None where the listing cannot tell."""


def _version(info: Mapping[str, Any]) -> object:
    if tag := info.get("ETag") or info.get("etag"):
        return tag
    modified = info.get("mtime")
    if isinstance(modified, float) and time.time() - modified > _COARSEST_MTIME_SECONDS:
        return modified, info["size"]
    return None


class RunFolder:
    """Reads are retried, and raise `FileNotFoundError` or `StoreUnavailable`. Writes are tried
    once, and raise whatever the filesystem does: pass that through `describe`."""

    def __init__(
        self, location: Location, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        url = os.fspath(location) if isinstance(location, os.PathLike) else location
        if not isinstance(url, str):
            raise SMDebugTypeError(f"a run's location is a path or a URL, not {location!r}")
        if not url.strip():
            raise SMDebugValueError(f"a run's location must not be blank, but it is {url!r}")
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise SMDebugTypeError(f"storage_options must be a dict, not a {kind}")
        if is_s3(url) and has_user_info(url):
            raise SMDebugValueError("an S3 URL cannot hold credentials; use storage_options")
        self.url = redacted(url, url, {}) if "://" in url else url
        """For messages: without any user name and password."""
        # A path is made absolute now, in case the program changes its directory later.
        absolute = url if "://" in url else os.path.abspath(os.path.expanduser(url))
        self.address = absolute, dict(storage_options or {})
        self._fs, root = connect(*self.address)
        self._process = os.getpid()
        self.root = root.rstrip("/")
        self.is_local = type(self._fs) is LocalFileSystem
        self.is_remote = not isinstance(self._fs, LocalFileSystem | MemoryFileSystem)
        self._puts_whole_files = self._fs.async_impl or isinstance(self._fs, MemoryFileSystem)

    @property
    def fs(self) -> Any:
        if self._process != os.getpid():  # a connection does not survive a fork
            self._fs, self._process = connect(*self.address)[0], os.getpid()
        return self._fs

    @property
    def identity(self) -> tuple[object, str]:
        """Equal for two spellings of one place."""
        return type(self._fs), os.path.realpath(self.root) if self.is_local else self.root

    def describe(self, error: BaseException) -> str:
        return redacted(f"{type(error).__name__}: {error}", *self.address)

    def _full(self, path: str) -> str:
        return f"{self.root}/{path}"

    def _reading(self, operation: Callable[[], _T]) -> _T:
        try:
            tries = READ_TRIES if self.is_remote else 1
            return retried(operation, tries, final=(*_ABSENT, PermissionError))
        except _ABSENT as error:
            raise FileNotFoundError(self.describe(error)) from None
        except Exception as error:
            # Unchained, since the cause's own message may hold a credential.
            raise StoreUnavailable(f"cannot read {self.url}: {self.describe(error)}") from None

    def create(self) -> None:
        if not self._puts_whole_files:
            for folder in FOLDERS:
                self.fs.makedirs(self._full(folder), exist_ok=True)

    def list(self, folder: str) -> dict[str, Entry]:
        """The files by name; none for a missing folder."""
        for _ in range(1 if self._puts_whole_files else 3):  # a file that vanishes fails a listing
            with contextlib.suppress(FileNotFoundError):
                return {
                    info["name"].rpartition("/")[2]: Entry(info["size"], _version(info))
                    for info in self._reading(lambda: self.fs.ls(self._full(folder), detail=True))
                    if info["type"] == "file"
                }
        return {}

    def exists(self, path: str) -> bool:
        """For writers: tried once, and raises if the store cannot be asked."""
        try:
            self.fs.info(self._full(path))
        except _ABSENT:
            return False
        return True

    def read(self, path: str) -> bytes:
        return bytes(self._reading(lambda: self.fs.cat_file(self._full(path))))

    def read_many(self, paths: Sequence[str]) -> dict[str, bytes]:
        """All at once where the filesystem can. Leaves out those that do not exist."""
        found: dict[str, Any] = {}
        if self.fs.async_impl and len(paths) > 1:
            whole = [None] * len(paths)
            results = self.fs.cat_ranges(list(map(self._full, paths)), whole, whole, batch_size=32)
            found = {p: r for p, r in zip(paths, results, strict=True) if isinstance(r, bytes)}
        for path in paths:
            if path not in found:
                with contextlib.suppress(FileNotFoundError):
                    found[path] = self.read(path)
        return found

    def open(self, path: str, size: int | None = None) -> pa.NativeFile:
        """A file that reads only the ranges asked for."""
        full = self._full(path)
        if self.is_local:
            return self._reading(lambda: pa.OSFile(os.fsencode(full)))

        def fetch(start: int, end: int) -> bytes:
            return bytes(self._reading(lambda: self.fs.cat_file(full, start=start, end=end)))

        length = self._reading(lambda: self.fs.size(full)) if size is None else size
        return pa.PythonFile(_RangeReader(fetch, length), "r")

    def publish(self, path: str, content: Content, fsync: bool = False) -> None:
        """Makes the file appear whole or not at all. Never creates a folder."""
        if self._puts_whole_files:
            # One PUT, since an upload in parts would leave them behind if the process died.
            options = {"chunksize": _LARGEST_PUT} if is_s3(self.url) else {}
            self.fs.pipe_file(self._full(path), as_bytes(content), **options)
            return
        staged = self._full(f"{STAGING}/{path.rpartition('/')[2]}.{secrets.token_hex(4)}.tmp")
        try:
            if self.is_local:
                write_then_rename(staged, self._full(path), content, fsync)
            else:
                self.fs.pipe_file(staged, as_bytes(content))
                self.fs.mv(staged, self._full(path))
        except BaseException:
            with contextlib.suppress(Exception):
                self.fs.rm_file(staged)
            raise

    def add(self, path: str, content: Content, fsync: bool = False) -> None:
        """`publish` for those without a spool: retried, and else `StoreUnavailable`. It creates
        the folders, since a copy of a run may lack its empty ones."""

        def create_and_publish() -> None:
            self.create()
            self.publish(path, content, fsync)

        try:
            tries = READ_TRIES if self.is_remote else 1
            retried(create_and_publish, tries, final=(FileNotFoundError, PermissionError))
        except Exception as error:
            raise StoreUnavailable(f"cannot write to {self.url}: {self.describe(error)}") from None

    def remove(self, paths: Iterable[str]) -> None:
        for path in map(self._full, paths):
            with contextlib.suppress(FileNotFoundError):
                self._reading(lambda path=path: self.fs.rm_file(path))  # type: ignore[misc]


class _RangeReader(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        data = self._fetch(self._position, end) if end > self._position else b""
        self._position += len(data)
        return data
