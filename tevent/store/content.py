"""What a file is to hold, and how that gets onto a local disk."""

from __future__ import annotations

import os
from collections.abc import Callable

import pyarrow as pa

from tevent.store.seals import seal_file, sealed

Content = bytes | list[bytes | memoryview] | Callable[[pa.NativeFile], None]
"""The bytes, whole or in pieces, or a function that writes Parquet, to be sealed. It may be
called again."""

_MOST_PIECES = 1024  # that one system call takes
# Larger writes make Linux cache the file in huge pages, which a virtual machine is slow to supply.
_BYTES_PER_WRITE = 512 << 10


def as_bytes(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, list):
        return b"".join(content)
    sink = pa.BufferOutputStream()
    content(sink)
    return sealed(sink.getvalue())


def _write_pieces(path: str, pieces: list[bytes | memoryview]) -> None:
    """Small pieces share a call, since after each call the thread must wait for the GIL."""
    with open(path, "wb", buffering=0) as file:
        pieces, done = list(pieces), 0
        while done < len(pieces):
            end, size = done, 0
            while end < min(len(pieces), done + _MOST_PIECES) and size < _BYTES_PER_WRITE:
                end, size = end + 1, size + len(pieces[end])
            written = os.writev(file.fileno(), pieces[done:end])
            while done < len(pieces) and written >= len(pieces[done]):
                written -= len(pieces[done])
                done += 1
            if written:
                pieces[done] = memoryview(pieces[done])[written:]


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_then_rename(staged: str, target: str, content: Content, fsync: bool) -> None:
    if callable(content):
        # Arrow's own file, because writing through a Python one would take the GIL for every page.
        with pa.output_stream(pa.OSFile(staged, "wb"), buffer_size=1 << 16) as sink:
            content(sink)
        seal_file(staged)
    else:
        _write_pieces(staged, [content] if isinstance(content, bytes) else content)
    if fsync:
        _sync(staged)
    os.replace(staged, target)
    if fsync:
        _sync(os.path.dirname(target))
