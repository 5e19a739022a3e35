"""Reads a kept tensor of any size in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tevent._store.files.folder import RunFolder
from tevent._store.parquet.tensor_files import ROW_GROUP_BYTES, read_blob
from tevent._store.read.values import numpy_dtype, read_value
from tevent.exceptions import DamagedRunError

WHOLE_BYTES = 64 << 20


def read_stretches(folder: RunFolder, row: Mapping[str, Any]) -> Iterator[NDArray[Any]]:
    """A numeric tensor's elements in order, as flat arrays that are valid until the next is taken.

    All are checked before the first is given, so one above `WHOLE_BYTES` is read twice.
    """
    dtype = numpy_dtype(row["dtype"])
    size = row["numel"] * dtype.itemsize
    if size <= WHOLE_BYTES:
        yield read_value(folder, row).reshape(-1)
        return

    memory = np.empty(ROW_GROUP_BYTES, np.uint8).data

    def stretches() -> Iterator[memoryview]:
        for part in row["blob_parts"] or ():
            yield from read_blob(folder, [part], memory)

    hasher, filled = xxhash.xxh3_64(), 0
    for stretch in stretches():
        hasher.update(stretch)
        filled += len(stretch)
    if filled != size or hasher.intdigest() != row["digest"] % 2**64:
        raise DamagedRunError(
            f"the bytes of {row['name']!r} at step {row['step']} of {folder.url} "
            "are not those that were recorded"
        )
    for stretch in stretches():
        yield np.frombuffer(stretch, dtype)
