"""What a file is to hold, and how that gets onto a local disk."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from tevent._store.files.pieces import write_pieces
from tevent._store.files.seals import write_sealed
from tevent.exceptions import SMDebugRuntimeError

Content = bytes | list[bytes | memoryview] | Callable[[pa.NativeFile], None]
"""A file's bytes, whole or in pieces, or a function that writes Parquet with a blank seal. A retry
calls the function again."""

UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV)
"""The error numbers by which mounts say that they lack an operation."""


class Overtaken(SMDebugRuntimeError):
    """Someone else is moving the rows that were being copied. The store is not at fault."""


@dataclass
class Copy:
    """The content of a file whose rows another process may be moving too.

    `check` raises `Overtaken` if one is. It is called just before the file gets its name. On a
    store with a rename the file is staged by then, so a rival can still stop it by removing the
    staged file.
    """

    write: Callable[[pa.NativeFile], None]
    check: Callable[[], None]

    def __call__(self, sink: pa.NativeFile) -> None:
        self.write(sink)


def confirm(content: Content) -> None:
    """Runs a `Copy`'s last check. Other content has none."""
    if isinstance(content, Copy):
        content.check()


def as_bytes(content: Content) -> bytes:
    if isinstance(content, bytes):
        return content
    if isinstance(content, list):
        return b"".join(content)
    pieces: list[bytes] = []
    write_sealed(content, pieces.append)
    return b"".join(pieces)


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync(path: str) -> None:
    """Makes a file's bytes, or the names in a folder, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    finally:
        os.close(descriptor)


def write_file(path: str, content: Content, fsync: bool) -> None:
    with open(path, "wb", buffering=0) as file:
        if callable(content):
            write_sealed(content, lambda piece: write_pieces(file.fileno(), [piece]))
        else:
            pieces: list[bytes | memoryview] = content if isinstance(content, list) else [content]
            write_pieces(file.fileno(), pieces, is_whole=True)
        if fsync:
            _sync(file.fileno())
