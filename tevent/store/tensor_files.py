"""Writes and reads the Parquet of tensors/."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tevent._core.staging import Segment
from tevent.exceptions import DamagedRunError
from tevent.store.folder import RunFolder
from tevent.store.format import TENSOR_FILE_PATH, TENSORS_SCHEMA


def _wrap(kind: pa.DataType, length: int, *buffers: object) -> pa.Array:
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def _strings(values: list[str]) -> pa.Array:
    """For ASCII. `pa.array` would import pandas, which is slow, and fails at interpreter exit."""
    bounds = np.array([0, *itertools.accumulate(map(len, values))], np.int32)
    return _wrap(pa.string(), len(values), bounds, "".join(values).encode("ascii"))


def write_segment(sink: pa.NativeFile, segment: Segment, compression: str | None) -> None:
    chunks = len(segment.blobs)
    columns = [
        _strings(segment.blobs),
        _strings(segment.dtypes),
        _wrap(pa.int64(), chunks, np.array(segment.offsets, np.int64)),
        _wrap(pa.binary(), chunks, np.array(segment.bounds, np.int32), segment.memory),
    ]
    table = pa.Table.from_arrays(columns, schema=TENSORS_SCHEMA)
    with pq.ParquetWriter(
        sink,
        TENSORS_SCHEMA,
        compression={"data": compression or "none"},
        use_dictionary=False,
        write_statistics=["blob"],
        write_batch_size=1,  # a page for each chunk, not one page that is grown again and again
        store_schema=False,
    ) as writer:
        for start, end in itertools.pairwise([*segment.group_starts, chunks]):
            writer.write_table(table.slice(start, end - start))


def read_chunks(folder: RunFolder, parts: Sequence[Mapping[str, Any]]) -> Iterator[pa.Buffer]:
    """A blob's bytes, in order."""
    for path, parts_in_file in itertools.groupby(parts, key=lambda part: part["file"]):
        if not TENSOR_FILE_PATH.fullmatch(path):
            raise DamagedRunError(f"a row of {folder.url} points at {path!r}, outside tensors/")
        try:
            with folder.open(path) as source:
                parquet = pq.ParquetFile(source)
                for part in parts_in_file:
                    group = parquet.read_row_group(part["row_group"], ["data"], use_threads=False)
                    for chunk in group["data"].slice(part["first_row"], part["rows"]):
                        yield chunk.as_buffer()
        except (OSError, pa.ArrowException) as error:
            raise DamagedRunError(f"cannot read {folder.url}/{path}: {error}") from error
