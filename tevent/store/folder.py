"""A run's folder on any fsspec filesystem. Paths are relative to the run."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.store.format import FOLDERS, STAGING

Location = str | os.PathLike[str]
Content = bytes | Callable[[pa.NativeFile], None]
"""A file's bytes, or a function that writes them and may be called again for a retry."""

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
    def __init__(
        self, location: Location, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        url = os.fspath(location) if isinstance(location, os.PathLike) else location
        if not isinstance(url, str):
            raise SMDebugTypeError(f"a run's location is a path or a URL, not {location!r}")
        if not url.strip():
            raise SMDebugValueError(f"a run's location must not be blank, but it is {url!r}")
        if "://" not in url:
            # Made absolute now, in case the program changes its directory later.
            self.fs, self.root = LocalFileSystem(), os.path.abspath(os.path.expanduser(url))
        else:
            options = {**(storage_options or {}), "use_listings_cache": False}
            self.fs, self.root = fsspec.core.url_to_fs(url, **options)
        self.root = self.root.rstrip("/")
        self.url = re.sub(r"(?<=://)[^/]*@", "", url)
        """For messages: without any user name and password."""
        self.is_local = type(self.fs) is LocalFileSystem
        self._puts_whole_files = self.fs.async_impl or isinstance(self.fs, MemoryFileSystem)

    @property
    def identity(self) -> tuple[object, str]:
        """Equal for two spellings of one place."""
        return type(self.fs), os.path.realpath(self.root) if self.is_local else self.root

    def _full(self, path: str) -> str:
        return f"{self.root}/{path}"

    def create(self) -> None:
        if not self._puts_whole_files:
            for folder in FOLDERS:
                self.fs.makedirs(self._full(folder), exist_ok=True)

    def list(self, folder: str) -> dict[str, Entry]:
        """The files by name; none for a missing folder."""
        for _ in range(3):  # a listing fails too if one of its files vanishes meanwhile
            try:
                return {
                    info["name"].rpartition("/")[2]: Entry(info["size"], _version(info))
                    for info in self.fs.ls(self._full(folder), detail=True)
                    if info["type"] == "file"
                }
            except (FileNotFoundError, NotADirectoryError):
                if self._puts_whole_files:
                    break
        return {}

    def exists(self, path: str) -> bool:
        """Raises, unlike fsspec's own test, if the store cannot be asked."""
        try:
            self.fs.info(self._full(path))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def read(self, path: str) -> bytes:
        return bytes(self.fs.cat_file(self._full(path)))

    def open(self, path: str) -> Any:
        """A seekable file that reads only the ranges asked for."""
        if self.is_local:
            return pa.OSFile(self._full(path))
        if isinstance(self.fs, MemoryFileSystem):  # its readers would share one file position
            return pa.BufferReader(self.read(path))
        return self.fs.open(self._full(path), "rb", cache_type="none")

    def publish(self, path: str, content: Content, fsync: bool = False) -> None:
        """Makes the file appear whole or not at all. Never creates a folder."""
        if self._puts_whole_files:
            self.fs.pipe_file(self._full(path), bytes(as_buffer(content)))
            return
        staged = self._full(f"{STAGING}/{path.rpartition('/')[2]}.{secrets.token_hex(4)}.tmp")
        try:
            if self.is_local:
                _publish_locally(staged, self._full(path), content, fsync)
            else:
                self.fs.pipe_file(staged, bytes(as_buffer(content)))
                self.fs.mv(staged, self._full(path))
        except BaseException:
            with contextlib.suppress(Exception):
                self.fs.rm_file(staged)
            raise

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                self.fs.rm_file(self._full(path))


def as_buffer(content: Content) -> bytes | pa.Buffer:
    if isinstance(content, bytes):
        return content
    sink = pa.BufferOutputStream()
    content(sink)
    return sink.getvalue()


def _publish_locally(staged: str, target: str, content: Content, fsync: bool) -> None:
    # Arrow's own file, because writing through a Python one would take the GIL for every page.
    with pa.output_stream(pa.OSFile(staged, "wb"), buffer_size=1 << 16) as sink:
        if isinstance(content, bytes):
            sink.write(content)
        else:
            content(sink)
    if fsync:
        _fsync(staged)
    os.replace(staged, target)
    if fsync:
        _fsync(os.path.dirname(target))


def _fsync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
