"""Reads parts of a file on a store that may answer with more or less than was asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile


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


class RangeReader(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable file for pyarrow, which calls `fetch(start, end)` for each read."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch_range = lambda start, end: fetch(start, min(end, size))
        super().__init__(None, "", cache_type="none", size=size)
