"""Writes arrays as a .npz file that plain NumPy loads and that is safe to unpack."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent.cli._output import CannotRun

_LONGEST_NAME_BYTES = 0xFFFF
# Characters that could lead out of a folder when the file is unzipped, and the dot of a final
# ".npy", which numpy.load would strip from the key.
_UNSAFE = re.compile(
    r"[%\\]|^/|(?<=/)/|/\Z|(?:^|(?<=/))\.(?=\.?(?:/|\Z))|(?<=^[A-Za-z]):|\.(?=npy\Z)"
)


def key_of(name: str) -> str:
    """Percent-encodes the unsafe characters of a name. `urllib.parse.unquote` restores them."""

    def quoted(text: str) -> str:
        return "".join(f"%{byte:02X}" for byte in text.encode())

    key = _UNSAFE.sub(lambda match: quoted(match[0]), name)
    return "".join(c if c.isprintable() else quoted(c) for c in key)


def in_numpy_dtype(value: NDArray[Any]) -> NDArray[Any]:
    """bfloat16 and the 8-bit floats become float32, which holds each of their values exactly."""
    return value if value.dtype.type.__module__ == "numpy" else value.astype(np.float32)


@contextlib.contextmanager
def new_archive(path: str, comment: bytes) -> Iterator[Callable[[str, NDArray[Any]], None]]:
    """Gives `add(name, value)`. The file appears whole, unless the block raises."""
    path = os.path.realpath(path)
    staged = os.path.join(os.path.dirname(path), f".tevent-{secrets.token_hex(4)}.tmp")

    def add(name: str, value: NDArray[Any]) -> None:
        member = zipfile.ZipInfo(f"{key_of(name)}.npy")
        if len(member.filename.encode()) > _LONGEST_NAME_BYTES:
            raise CannotRun(f"the name {name[:40]!r}... is too long for a .npz file; use --regex")
        member.comment, member.external_attr = value.dtype.name.encode(), 0o644 << 16
        with archive.open(member, "w", force_zip64=True) as file:
            np.lib.format.write_array(file, in_numpy_dtype(value), allow_pickle=False)

    try:
        with zipfile.ZipFile(staged, "x") as archive:
            archive.comment = comment
            yield add
        os.replace(staged, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(staged)
