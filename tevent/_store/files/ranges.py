"""Reads parts of a file on a store that may answer with more or less than was asked for."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any


def read_range(fs: Any, path: str, size: int, start: int, end: int) -> bytes:
    """Returns exactly those bytes, or raises. pyarrow would overrun its buffer if given more."""
    if fs.async_impl:
        data = bytes(fs.cat_file(path, start=start, end=end))
    else:  # `cat_file` of fsspec's HDFS ignores a range, or fails on one, depending on its version
        with fs.open(path, "rb") as file:
            file.seek(start)
            data = bytes(file.read(end - start))
    if len(data) == size:  # the store has sent the whole file
        return data[start:end]
    if len(data) != end - start:
        raise OSError(f"asked for {end - start} bytes of {path}, and got {len(data)}")
    return data


class RangeReader(io.RawIOBase):
    """A seekable file for pyarrow, which calls `fetch(start, end)` for each read."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"a read begins {-position} bytes before the file")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        end = self._size if size is None or size < 0 else min(self._position + size, self._size)
        data = self._fetch(self._position, end) if end > self._position else b""
        self._position += len(data)
        return data
