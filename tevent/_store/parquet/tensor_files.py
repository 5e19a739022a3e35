"""Writes and reads the Parquet of tensors/."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tevent._core.staging import Segment
from tevent._store.files.content import Content
from tevent._store.files.folder import RunFolder
from tevent._store.files.seals import open_sealed
from tevent._store.format import TENSOR_FILE_PATH, TENSORS, TENSORS_SCHEMA
from tevent._store.parquet.columns import from_buffers, from_integers
from tevent._store.parquet.footers import check_schema, check_sizes, damage_named, parquet_writer
from tevent._store.parquet.plain_parquet import CHUNK_RANGES_KEY, lay_out
from tevent.exceptions import DamagedRunError

CHUNK_BYTES = 1 << 20
ROW_GROUP_BYTES = 16 << 20
_SHARED_GROUP_BYTES = 256 << 10  # a copy is read a row group at a time
_TRUSTED_BYTES = 1 << 30

_parsed_index = functools.lru_cache(4)(json.loads)  # tensors in a row often share a file

Part = Mapping[str, Any]
"""An element of a row's `blob_parts`."""
Place = tuple[int, int, int]
"""Its row group, first row and number of rows."""


def _strings(values: list[str]) -> pa.Array:
    """An array of ASCII strings. `pa.array` would import pandas, which fails at exit."""
    bounds = np.array([0, *itertools.accumulate(map(len, values))], np.int32)
    return from_buffers(pa.string(), len(values), bounds, "".join(values).encode("ascii"))


def segment_content(segment: Segment, compression: str | None) -> Content:
    if compression is None:
        return lay_out(segment)
    return functools.partial(_write_compressed, segment, compression)


def _write_compressed(segment: Segment, compression: str, sink: pa.NativeFile) -> None:
    chunks = len(segment.blobs)
    columns = [
        _strings(segment.blobs),
        _strings(segment.dtypes),
        from_integers(np.array(segment.offsets, np.int64)),
        from_buffers(pa.binary(), chunks, np.array(segment.bounds, np.int32), segment.memory),
    ]
    table = pa.Table.from_arrays(columns, schema=TENSORS_SCHEMA)
    _write_groups(table, segment.group_starts, compression, sink)


def _write_groups(
    table: pa.Table, starts: list[int], compression: str, sink: pa.NativeFile
) -> None:
    with parquet_writer(
        sink,
        TENSORS_SCHEMA,
        compression={"data": compression},
        use_dictionary=False,
        write_statistics=["blob"],
        write_batch_size=1,  # a page for each chunk, not one page that is grown again and again
        write_page_checksum=False,  # each row has the digest of its values
    ) as writer:
        for start, end in itertools.pairwise([*starts, len(table)]):
            writer.write_table(table.slice(start, end - start))


def copy_parts(
    folder: RunFolder, path: str, places: Sequence[Place]
) -> tuple[Content, dict[Place, Place]] | None:
    """A file with only these parts, which are in order, and their places in it. None if they are
    all that there is."""
    pieces, starts, new = [], [0], {}
    rows = group_bytes = 0
    source = pa.BufferReader(content := folder.read(path))
    with damage_named(f"{folder.url}/{path}"):
        parquet = open_sealed(source)
        if sum(count for _, _, count in places) == parquet.metadata.num_rows:
            return None
        codec = (
            parquet.metadata.row_group(0).column(TENSORS_SCHEMA.get_field_index("data")).compression
        )
        for group, own in itertools.groupby(places, key=lambda place: place[0]):
            table = _read_group(parquet, len(content), group, TENSORS_SCHEMA.names)
            for _, first, count in own:
                pieces.append(piece := table.slice(first, count).cast(TENSORS_SCHEMA))
                if group_bytes and group_bytes + piece.nbytes > _SHARED_GROUP_BYTES:
                    starts.append(rows)
                    group_bytes = 0
                new[group, first, count] = len(starts) - 1, rows - starts[-1], count
                rows, group_bytes = rows + count, group_bytes + piece.nbytes
    compression = "none" if codec == "UNCOMPRESSED" else codec.removesuffix("_RAW")
    return functools.partial(_write_groups, pa.concat_tables(pieces), starts, compression), new


def tensor_paths(folder: RunFolder) -> list[str]:
    paths = (f"{TENSORS}/{name}" for name in folder.list(TENSORS))
    return sorted(filter(TENSOR_FILE_PATH.fullmatch, paths))


def most_bytes(folder: RunFolder, parts: Sequence[Part]) -> int:
    """The most bytes that these parts can hold. Large claims are checked against the footers."""
    total: int = sum(min(part["rows"] * CHUNK_BYTES, ROW_GROUP_BYTES) for part in parts)
    if total > _TRUSTED_BYTES:
        claimed = {(part["file"], part["row_group"]) for part in parts}
        if len(claimed) < len(parts) or any(group < 0 for _, group in claimed):
            raise DamagedRunError(f"a row of {folder.url} claims impossible row groups")
        for path, group in dict(sorted(claimed)).items():  # the last of each file
            with _opened(folder, path) as (_, parquet):
                if group >= parquet.num_row_groups:
                    raise ValueError(f"a row claims its row group {group}")
    return total


@contextlib.contextmanager
def _opened(folder: RunFolder, path: str) -> Iterator[tuple[pa.NativeFile, pq.ParquetFile]]:
    if not TENSOR_FILE_PATH.fullmatch(path):
        raise DamagedRunError(f"a row of {folder.url} points at {path!r}, outside tensors/")
    where = f"{folder.url}/{path}"
    try:
        with folder.open(path) as source, damage_named(where):
            yield source, open_sealed(source)
    except FileNotFoundError:
        raise DamagedRunError(f"{where} is missing") from None


def read_blob(folder: RunFolder, parts: Sequence[Part], out: memoryview) -> Iterator[memoryview]:
    """Reads a tensor's bytes into the start of `out`, and yields each chunk of it once filled."""
    for path, parts_in_file in itertools.groupby(parts, key=lambda part: part["file"]):
        with _opened(folder, path) as (source, parquet):
            index = _parsed_index((parquet.metadata.metadata or {}).get(CHUNK_RANGES_KEY, "null"))
            for part in parts_in_file:
                rows = slice(part["first_row"], part["first_row"] + part["rows"])
                if index is None:
                    sizes = _decode(parquet, source.size(), part["row_group"], rows, out)
                else:
                    sizes = _copy(source, index[part["row_group"]][rows], out, folder.is_local)
                filled = 0
                for size in sizes:
                    yield out[filled : filled + size]
                    filled += size
                out = out[filled:]


def check_whole(folder: RunFolder, path: str) -> None:
    """Decodes the whole file as another engine would. `read_blob` usually skips the decoding."""
    with contextlib.suppress(FileNotFoundError):
        content = folder.read(path)
        with damage_named(f"{folder.url}/{path}"):
            parquet = open_sealed(pa.BufferReader(content))
            for group in range(parquet.num_row_groups):
                table = _read_group(parquet, len(content), group, TENSORS_SCHEMA.names)
                table.select(TENSORS_SCHEMA.names).validate(full=True)


def _read_group(
    parquet: pq.ParquetFile, file_bytes: int, group: int, columns: list[str]
) -> pa.Table:
    check_schema(parquet, TENSORS_SCHEMA)
    description = parquet.metadata.row_group(group)
    leaves = range(description.num_columns)
    check_sizes(description, leaves, file_bytes, ROW_GROUP_BYTES, ROW_GROUP_BYTES)
    return parquet.read_row_group(group, columns, use_threads=False)


def _decode(
    parquet: pq.ParquetFile, file_bytes: int, group: int, rows: slice, out: memoryview
) -> Iterator[int]:
    """Decodes chunks through pyarrow into `out`, and yields their sizes."""
    for cell in _read_group(parquet, file_bytes, group, ["data"])["data"][rows]:
        chunk = memoryview(cell.as_buffer()).cast("B")
        out[: len(chunk)], out = chunk, out[len(chunk) :]
        yield len(chunk)


def _copy(
    source: pa.NativeFile, ranges: list[list[int]], out: memoryview, is_local: bool
) -> Iterator[int]:
    """Copies uncompressed chunks into `out`, by one request if remote. Yields their sizes."""
    first, span = ranges[0][0], ranges[-1][0] + ranges[-1][1] - ranges[0][0]
    if not (0 <= span <= ROW_GROUP_BYTES and all(0 <= size <= CHUNK_BYTES for _, size in ranges)):
        raise ValueError(f"its index claims {span} bytes in one row group")
    if not is_local:
        source = pa.BufferReader(source.read_at(span, first))
    for position, size in ranges:
        source.seek(position if is_local else position - first)
        if source.readinto(out[:size]) != size:
            raise ValueError("a chunk has another size than its row says")
        out = out[size:]
        yield size
