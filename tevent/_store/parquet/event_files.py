"""Writes and reads the Parquet of event rows."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tevent._core.scan import COUNTS, STATISTICS
from tevent._store import records
from tevent._store.files.content import Content, Overtaken
from tevent._store.files.filesystems import LastingExecutor
from tevent._store.files.folder import RunFolder
from tevent._store.files.seals import open_sealed, seal
from tevent._store.format import EVENTS_SCHEMA, EventFile
from tevent._store.parquet.columns import conformed, to_integers, with_unknown_columns
from tevent._store.parquet.footers import check_schema, check_sizes, damage_named, parquet_writer
from tevent._store.parquet.joining import join
from tevent._store.records import FileRecord

ROW_GROUP_ROWS = 8192
SORT_WINDOW_BYTES = 16 << 20
_PIECE_GROUPS = 8
_FEW_ROWS = 2048  # preparing these would cost more than it saves
_LARGEST_COLUMN = 1 << 30  # bytes in one row group
_FETCHED_WHOLE_BYTES = 64 << 20
_LARGEST_DELTA = 1 << 26  # fastparquet misreads those of more than 28 bits
_NUMBER_BYTES = 16  # what `data` takes for a row that keeps one number

_STEPS = ["step", "mode_step", "train_step"]
_CLOCKS = [*_STEPS, "time"]
_LABELS = ["worker", "attempt", "writer", "mode", "name", "kind", "dtype"]
_TEXTS = {"worker", "writer", "mode", "kind", "dtype", "layer", "layer_type"}
_ONE_TEXT = pa.dictionary(pa.int8(), pa.string())
# These columns can have empty dictionaries, which fastparquet reads only if they are compressed.
_MAY_BE_ALL_NULL = [
    "layer",
    "layer_type",
    "shape.list.element",
    *COUNTS,
    "reductions.list.element",
    "extra.key_value.key",
    "histogram.key_value.key",
    "blob_parts.list.element.file",
]
_REPETITIVE = [*_LABELS, "numel", *_MAY_BE_ALL_NULL]
_QUICK_CODECS = dict.fromkeys(["seq", *_CLOCKS], "zstd") | dict.fromkeys(_MAY_BE_ALL_NULL, "snappy")
_FINAL_CODECS = _QUICK_CODECS | dict.fromkeys(
    ["name", "layer", *STATISTICS, "digest", "blob", "histogram.key_value.value"], "zstd"
)


def write_events(
    sink: pa.NativeFile,
    sources: Iterable[pa.Table | bytes],
    record: FileRecord,
    compression: str | None,
    hurry: bool = False,
    schema: pa.Schema = EVENTS_SCHEMA,
) -> None:
    """Writes an event file. A source is a table that has `schema`, or what `live_content` made of
    rows that fill a window.

    Rows are sorted by name within windows, so that they shrink and a name is in few groups. With
    `hurry`, a second thread prepares the next window while one is written.
    """
    windows = _one_ahead(_windows(sources)) if hurry else _windows(sources)
    parts = (w if isinstance(w, bytes) else _encoded(w, record, compression) for w in windows)
    first = list(itertools.islice(parts, 2))
    if len(first) == 1 and not isinstance(first[0], bytes):
        sink.write(first[0])
    else:
        empty = _encoded(pa.Table.from_batches([], schema), record, compression)
        join(itertools.chain(first, parts), empty, sink.write)


def events_content(tables: Sequence[pa.Table], record: FileRecord) -> Content:
    """A file of rows that are in memory, with the default compression."""
    return lambda sink: write_events(sink, tables, record, None)


def fills_window(rows: pa.Table) -> bool:
    """Whether sorting these rows alone is nearly as good as sorting them with their neighbours."""
    return bool(2 * rows.get_total_buffer_size() >= SORT_WINDOW_BYTES)


def live_content(rows: pa.Table, record: FileRecord, compression: str | None) -> bytearray:
    """A sealed file for live/. Rows that fill a window get their final form at once, so that the
    merge only has to copy them. Others are sorted and compressed in the merge."""
    is_final = fills_window(rows)
    content = bytearray(_encoded(_prepared(rows, sort=is_final), record, compression, is_final))
    seal(content, len(content))
    return content


def _has_small_deltas(column: pa.ChunkedArray) -> bool:
    return not column.null_count and int(np.ptp(to_integers(column))) < _LARGEST_DELTA


def _encoded(
    rows: pa.Table, record: FileRecord, compression: str | None, is_final: bool = True
) -> pa.Buffer:
    """Rows that are not final will be encoded again, and get as little work as will do."""
    codecs, deltas = _QUICK_CODECS, ["seq"]
    if is_final and rows.num_rows:
        # Whole tensors shrink little and take long, so they are compressed only on request.
        keeps_numbers = rows["data"].nbytes <= _NUMBER_BYTES * len(rows)
        codecs = _FINAL_CODECS | {"data": "zstd" if keeps_numbers else "none"}
        deltas += [name for name in _STEPS if _has_small_deltas(rows[name])]
    sink = pa.BufferOutputStream()
    with parquet_writer(
        sink,
        rows.schema,
        compression=compression if compression and is_final else codecs,
        use_dictionary=_REPETITIVE,
        column_encoding=dict.fromkeys(deltas, "DELTA_BINARY_PACKED"),
        write_statistics=["seq", *_CLOCKS, *_LABELS, *COUNTS, *STATISTICS],
        write_batch_size=1024,
        write_page_checksum=True,
    ) as writer:
        if rows.num_rows:
            writer.write_table(rows, row_group_size=ROW_GROUP_ROWS)
        writer.add_key_value_metadata({"tevent": records.encode(record)})
    return sink.getvalue()


def _one_ahead(windows: Iterator[pa.Table | bytes]) -> Iterator[pa.Table | bytes]:
    """Yields the windows, while a second thread prepares the next."""
    window = next(windows, None)
    with LastingExecutor(1, "tevent-merge") as helper:
        while window is not None:
            following = helper.submit(next, windows, None)
            yield window
            window = following.result()


def _windows(sources: Iterable[pa.Table | bytes]) -> Iterator[pa.Table | bytes]:
    window: list[pa.Table] = []
    size = 0

    def taken() -> pa.Table:
        rows = pa.concat_tables(window)
        window.clear()
        return _prepared(rows)

    for source in sources:
        if not isinstance(source, bytes):
            window.append(source)
            size += source.get_total_buffer_size()
        if window and (size >= SORT_WINDOW_BYTES or isinstance(source, bytes)):
            yield taken()
            size = 0
            # Arrow's allocator would keep several times what is in use, for each thread.
            pa.default_memory_pool().release_unused()
        if isinstance(source, bytes):
            yield source
    if window:
        yield taken()


def _prepared(rows: pa.Table, sort: bool = True) -> pa.Table:
    """The rows for Parquet's writer. It makes few calls, since each may wait long for the GIL."""
    if len(rows) < min(_FEW_ROWS, ROW_GROUP_ROWS):
        return rows
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    # A column that is the same in all rows needs no sorting, and as a dictionary no hashing.
    same = {name: column for name, column in columns.items() if column.null_count == len(rows)}
    zeros = [None, pa.py_buffer(bytes(len(rows)))]
    for name in _TEXTS - same.keys():
        chunks = list(filter(len, columns[name].chunks))
        if all(chunk[:1] == chunks[0][:1] and chunk[1:] == chunk[:-1] for chunk in chunks):
            same[name] = pa.DictionaryArray.from_buffers(_ONE_TEXT, len(rows), zeros, chunks[0][:1])
    if sort:
        names = columns["name"].dictionary_encode().combine_chunks()
        order = pc.sort_indices(pc.rank(names.dictionary).take(names.indices))
        varying = [name for name in columns if name not in same]
        moved = pc.take(rows.select(varying), order, boundscheck=False)
        columns.update(zip(varying, moved.columns, strict=True))
    columns |= same
    fields = [field.with_type(columns[field.name].type) for field in rows.schema]
    return pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))


def read_whole(folder: RunFolder, file: EventFile, size: int = 0) -> Iterator[pa.Table]:
    """One table for each row group: the format's columns, and then any that it does not know.

    If its `size` is given, a large file is fetched a group at a time, and may vanish in between.
    """
    with _opened(folder, file, size) as (parquet, file_bytes):
        schema = with_unknown_columns([parquet.schema_arrow])
        for group in range(parquet.num_row_groups):
            yield conformed(read_groups(parquet, file, file_bytes, [group], schema.names), schema)


@contextlib.contextmanager
def _opened(folder: RunFolder, file: EventFile, size: int) -> Iterator[tuple[pq.ParquetFile, int]]:
    is_large = size > _FETCHED_WHOLE_BYTES
    source = folder.open(file.path, size) if is_large else pa.BufferReader(folder.read(file.path))
    with source, damage_named(f"{folder.url}/{file.path}"):
        options = {"pre_buffer": is_large and folder.is_remote, "page_checksum_verification": True}
        parquet = open_sealed(source, **options)
        check_schema(parquet, EVENTS_SCHEMA)
        yield parquet, source.size()


def read_source(folder: RunFolder, file: EventFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """Reads a file that is being copied into one with `schema`. No column is ever left out."""
    try:
        for table in read_whole(folder, file):
            if table.schema != schema and not set(table.column_names) <= set(schema.names):
                raise Overtaken(f"{folder.url}/{file.path} has been given further columns")
            yield conformed(table, schema)
    except FileNotFoundError:
        raise Overtaken(f"{folder.url}/{file.path} is missing") from None


def read_pieces(
    folder: RunFolder, file: EventFile, size: int, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Some columns of all the file's rows, a few row groups at a time."""
    schema = pa.schema(map(EVENTS_SCHEMA.field, columns))
    with _opened(folder, file, size) as (parquet, file_bytes):
        groups = range(parquet.num_row_groups)
        for first in groups[::_PIECE_GROUPS]:
            table = read_groups(parquet, file, file_bytes, groups[first:][:_PIECE_GROUPS], columns)
            yield conformed(table, schema)


def read_groups(
    parquet: pq.ParquetFile,
    file: EventFile,
    file_bytes: int,
    groups: Sequence[int],
    columns: Sequence[str],
) -> pa.Table:
    """Reads those of the columns that the file has. Call it within `damage_named`."""
    leaves = [i for i, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    rows, most_rows = 0, file.last_seq - file.first_seq + 1
    for description in map(parquet.metadata.row_group, groups):
        check_sizes(description, leaves, file_bytes, most_rows, _LARGEST_COLUMN)
        rows += description.num_rows
    table = parquet.reader.read_row_groups(groups, leaves, use_threads=False)
    if table.num_rows != rows:
        raise ValueError(f"a row group holds {table.num_rows} rows of {rows}")
    return table
