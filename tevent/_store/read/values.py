"""Rebuilds a kept tensor from its event row."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tevent._store.files.folder import RunFolder
from tevent._store.parquet.tensor_files import Part, most_bytes, read_blob
from tevent.exceptions import DamagedRunError, SMDebugTypeError

BlobReader = Callable[[RunFolder, Sequence[Part], memoryview], Iterator[memoryview]]

VALUE_COLUMNS = ("name", "step", "dtype", "shape", "numel", "digest", "data", "blob_parts")


def has_value(row: Mapping[str, Any]) -> bool:
    return row["data"] is not None or row["blob_parts"] is not None


def numpy_dtype(name: str) -> np.dtype[Any]:
    kind: Any = name
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # which takes longer than all the rest of tevent

        kind = getattr(ml_dtypes, name, name)
    try:
        dtype: np.dtype[Any] = np.dtype(kind)
    except TypeError:
        raise SMDebugTypeError(f"dtype {name!r} is unknown to NumPy and ml_dtypes") from None
    if dtype.hasobject:
        raise SMDebugTypeError(f"dtype {name!r} cannot be read from bytes")
    return dtype


def read_value(
    folder: RunFolder, row: Mapping[str, Any], read: BlobReader = read_blob
) -> NDArray[Any]:
    """A fresh, writable array, checked against the row's digest."""
    what = f"{row['name']!r} at step {row['step']} of {folder.url}"
    inline, parts, is_text = row["data"], row["blob_parts"], row["dtype"] == "string"
    dtype = np.dtype(np.uint8) if is_text else numpy_dtype(row["dtype"])
    room = most_bytes(folder, parts) if inline is None else len(inline)
    size = room if is_text else row["numel"] * dtype.itemsize
    if not 0 <= size <= room or math.prod(row["shape"]) != row["numel"]:
        raise DamagedRunError(
            f"{what} claims the shape {row['shape']}, which its bytes cannot have"
        )

    raw = np.empty(size, np.uint8)
    if inline is not None:
        raw[:] = np.frombuffer(inline, np.uint8, size)

    def fill() -> tuple[int, int]:
        hasher, filled = xxhash.xxh3_64(), 0
        for stretch in [raw.data] if inline is not None else read(folder, parts, raw.data):
            hasher.update(stretch)
            filled += len(stretch)
        return filled, hasher.intdigest()

    filled, digest = folder.reading(fill)
    if (filled != size and not is_text) or digest != row["digest"] % 2**64:
        files = "".join(sorted({f", in {part['file']}," for part in parts or ()}))
        raise DamagedRunError(f"the bytes of {what}{files} are not those that were recorded")
    if is_text:
        return np.array(json.loads(raw[:filled].tobytes()), dtype=str).reshape(row["shape"])
    return raw.view(dtype).reshape(row["shape"])
