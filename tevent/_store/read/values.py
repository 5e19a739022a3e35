"""Rebuilds a kept tensor from its event row."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tevent._store.files.folder import RunFolder
from tevent._store.parquet.tensor_files import ROW_GROUP_BYTES, Part, most_bytes, read_blob
from tevent.exceptions import DamagedRunError, SMDebugTypeError

BlobReader = Callable[[RunFolder, Sequence[Part], memoryview], Iterator[memoryview]]

VALUE_COLUMNS = ("name", "step", "dtype", "shape", "numel", "digest", "data", "blob_parts")
WHOLE_BYTES = 64 << 20


def has_value(row: Mapping[str, Any]) -> bool:
    return row["data"] is not None or row["blob_parts"] is not None


def numpy_dtype(name: str) -> np.dtype[Any]:
    kind: Any = name
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # only now, since it is slow to import

        kind = getattr(ml_dtypes, name, name)
    try:
        dtype: np.dtype[Any] = np.dtype(kind)
    except TypeError:
        raise SMDebugTypeError(f"dtype {name!r} is unknown to NumPy and ml_dtypes") from None
    if dtype.hasobject:
        raise SMDebugTypeError(f"dtype {name!r} cannot be read from bytes")
    return dtype


def _describe(folder: RunFolder, row: Mapping[str, Any]) -> str:
    return f"{row['name']!r} at step {row['step']} of {folder.url}"


def _checked_size(
    folder: RunFolder, row: Mapping[str, Any], pieces: Iterable[memoryview], size: int | None
) -> int:
    """Counts the bytes, and raises unless they have the row's digest and, if given, that size."""
    hasher, filled = xxhash.xxh3_64(), 0
    for piece in pieces:
        hasher.update(piece)
        filled += len(piece)
    if size not in (None, filled) or hasher.intdigest() != row["digest"] % 2**64:
        files = "".join(sorted({f", in {part['file']}," for part in row["blob_parts"] or ()}))
        raise DamagedRunError(
            f"the bytes of {_describe(folder, row)}{files} are not those that were recorded"
        )
    return filled


def _room_needed(folder: RunFolder, row: Mapping[str, Any]) -> int:
    """The size of the row's bytes, or for strings a bound. Raises if the row contradicts itself."""
    room = most_bytes(folder, row["blob_parts"]) if row["data"] is None else len(row["data"])
    size = room if row["dtype"] == "string" else row["numel"] * numpy_dtype(row["dtype"]).itemsize
    if not 0 <= size <= room or math.prod(row["shape"]) != row["numel"]:
        claim = f"claims the shape {row['shape']}, which its bytes cannot have"
        raise DamagedRunError(f"{_describe(folder, row)} {claim}")
    return size


def read_value(
    folder: RunFolder, row: Mapping[str, Any], read: BlobReader = read_blob
) -> NDArray[Any]:
    """A row's kept values as a new, writable array, checked against the row's digest."""
    inline, parts, is_text = row["data"], row["blob_parts"], row["dtype"] == "string"
    size = _room_needed(folder, row)
    raw = np.empty(size, np.uint8)
    if inline is not None:
        raw[:] = np.frombuffer(inline, np.uint8, size)

    def fill() -> int:
        pieces = [raw.data] if inline is not None else read(folder, parts, raw.data)
        return _checked_size(folder, row, pieces, None if is_text else size)

    filled = folder.reading(fill)
    if is_text:
        return np.array(json.loads(raw[:filled].tobytes()), dtype=str).reshape(row["shape"])
    return raw.view(numpy_dtype(row["dtype"])).reshape(row["shape"])


def _chunks(folder: RunFolder, row: Mapping[str, Any]) -> Iterator[memoryview]:
    """Yields a blob's bytes, unchecked. Each chunk is valid until the next is taken."""
    memory = np.empty(ROW_GROUP_BYTES, np.uint8).data
    for part in row["blob_parts"] or ():
        yield from read_blob(folder, [part], memory)


def check_value(folder: RunFolder, row: Mapping[str, Any]) -> None:
    """Raises what `read_value` would, in bounded memory."""
    if (size := _room_needed(folder, row)) <= WHOLE_BYTES:
        read_value(folder, row)
    else:
        expected = None if row["dtype"] == "string" else size
        folder.reading(lambda: _checked_size(folder, row, _chunks(folder, row), expected))


def read_in_pieces(folder: RunFolder, row: Mapping[str, Any]) -> Iterator[NDArray[Any]]:
    """Yields a numeric tensor's elements in order, as flat arrays, in bounded memory.

    Each array is valid until the next is taken. The digest is checked before the first is given, so
    a tensor above `WHOLE_BYTES` is read twice.
    """
    dtype = numpy_dtype(row["dtype"])
    if row["numel"] * dtype.itemsize <= WHOLE_BYTES:
        yield read_value(folder, row).reshape(-1)
    else:
        check_value(folder, row)
        yield from (np.frombuffer(chunk, dtype) for chunk in _chunks(folder, row))
