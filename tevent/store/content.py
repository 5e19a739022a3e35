"""What a file is to hold, and how that gets onto a local disk."""

from __future__ import annotations

import os
from collections.abc import Callable

import pyarrow as pa

from tevent.store.pieces import write_pieces
from tevent.store.seals import seal_file, sealed

Content = bytes | list[bytes | memoryview] | Callable[[pa.NativeFile], None]
"""The bytes, whole or in pieces, or a function that writes Parquet, to be sealed. It may be
called again."""


def as_bytes(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, list):
        return b"".join(content)
    sink = pa.BufferOutputStream()
    content(sink)
    return sealed(sink.getvalue())


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_then_rename(staged: str, target: str, content: Content, fsync: bool) -> None:
    if callable(content):
        # Arrow's own file, because writing through a Python one would take the GIL for every page.
        with pa.output_stream(pa.OSFile(os.fsencode(staged), "wb"), buffer_size=1 << 16) as sink:
            content(sink)
        seal_file(staged)
    else:
        with open(staged, "wb", buffering=0) as file:
            write_pieces(file.fileno(), [content] if isinstance(content, bytes) else content)
    if fsync:
        _sync(staged)
    os.replace(staged, target)
    if fsync:
        _sync(os.path.dirname(target))
