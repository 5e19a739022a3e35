"""Rebuilds a kept tensor from its event row."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

from tevent.exceptions import DamagedRunError, SMDebugTypeError
from tevent.store.folder import RunFolder
from tevent.store.tensor_files import read_chunks

VALUE_COLUMNS = ("name", "step", "dtype", "shape", "numel", "digest", "data", "blob_parts")


def has_value(row: Mapping[str, Any]) -> bool:
    return row["data"] is not None or row["blob_parts"] is not None


def _numpy_dtype(name: str) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise SMDebugTypeError(f"dtype {name!r} is unknown to NumPy and ml_dtypes") from None
    if dtype.hasobject:
        raise SMDebugTypeError(f"dtype {name!r} cannot be read from bytes")
    return dtype


def read_value(folder: RunFolder, row: Mapping[str, Any]) -> NDArray[Any]:
    """A fresh, writable array, checked against the row's digest."""
    chunks = [row["data"]] if row["data"] is not None else read_chunks(folder, row["blob_parts"])
    damaged = DamagedRunError(
        f"the stored bytes of {row['name']!r} at step {row['step']} in {folder.url} "
        "are not those that were recorded"
    )
    hasher = xxhash.xxh3_64()

    if row["dtype"] == "string":
        text = b"".join(chunks)
        hasher.update(text)
        if hasher.intdigest() != row["digest"] % 2**64:
            raise damaged
        return np.array(json.loads(text), dtype=str).reshape(row["shape"])

    dtype = _numpy_dtype(row["dtype"])
    raw = np.empty(row["numel"] * dtype.itemsize, np.uint8)
    filled = 0
    for chunk in chunks:
        target = raw[filled : filled + len(chunk)]
        if len(target) != len(chunk):
            raise damaged
        target[:] = np.frombuffer(chunk, np.uint8)
        hasher.update(target.data)
        filled += len(chunk)
    if filled != len(raw) or hasher.intdigest() != row["digest"] % 2**64:
        raise damaged
    return raw.view(dtype).reshape(row["shape"])
