"""Writes and reads the Parquet of event rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tevent._core.scan import COUNTS, STATISTICS
from tevent._store import records
from tevent._store.files.content import Content, Overtaken
from tevent._store.files.filesystems import LastingExecutor
from tevent._store.files.folder import RunFolder
from tevent._store.files.seals import open_sealed
from tevent._store.format import EVENTS_SCHEMA, EventFile
from tevent._store.parquet.columns import conformed, with_unknown_columns
from tevent._store.parquet.footers import check_schema, check_sizes, damage_named, parquet_writer
from tevent._store.records import FileRecord

ROW_GROUP_ROWS = 8192
SORT_WINDOW_BYTES = 16 << 20
_LARGEST_COLUMN = 1 << 30  # bytes in one row group

# Deltas would be smaller still, but fastparquet misreads the large ones that these can have.
_CLOCKS = ["step", "mode_step", "train_step", "time"]
_LABELS = ["worker", "attempt", "writer", "mode", "name", "kind", "dtype"]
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
_CODECS = dict.fromkeys(_CLOCKS, "zstd") | dict.fromkeys(_MAY_BE_ALL_NULL, "snappy")


def write_events(
    sink: pa.NativeFile,
    tables: Iterable[pa.Table],
    record: FileRecord,
    compression: str | None,
    hurry: bool = False,
    schema: pa.Schema = EVENTS_SCHEMA,
) -> None:
    """Writes an event file. Each of `tables` must have `schema`.

    Rows are sorted by name within windows, so that one name's rows fill few row groups. With
    `hurry`, a second thread prepares the next window while one is written.
    """
    with parquet_writer(
        sink,
        schema,
        compression=compression or _CODECS,
        use_dictionary=_REPETITIVE,
        column_encoding={"seq": "DELTA_BINARY_PACKED"},
        write_statistics=["seq", *_CLOCKS, *_LABELS, *COUNTS, *STATISTICS],
        write_batch_size=1024,
        write_page_checksum=True,
    ) as writer:
        for window in _one_ahead(_windows(tables)) if hurry else _windows(tables):
            writer.write_table(window, row_group_size=ROW_GROUP_ROWS)
            del window  # frees it before the next one is read
            # Arrow's allocator would keep several times what is in use, for each thread.
            pa.default_memory_pool().release_unused()
        writer.add_key_value_metadata({"tevent": records.encode(record)})


def events_content(tables: Sequence[pa.Table], record: FileRecord) -> Content:
    """An uncompressed file of rows that are in memory."""
    return lambda sink: write_events(sink, tables, record, None)


def _one_ahead(windows: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yields the windows, while a second thread prepares the next."""
    window = next(windows, None)
    with LastingExecutor(1, "tevent-merge") as helper:
        while window is not None:
            following = helper.submit(next, windows, None)
            yield window
            window = following.result()


def _windows(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    window: list[pa.Table] = []
    size = 0
    for table in tables:
        window.append(table)
        size += table.get_total_buffer_size()
        if size >= SORT_WINDOW_BYTES:
            yield _sorted_by_name(window)
            size = 0
    if window:
        yield _sorted_by_name(window)


def _sorted_by_name(window: list[pa.Table]) -> pa.Table:
    """Joins and sorts the tables. It empties `window` and replaces one column at a time, so that
    the rows are never in memory twice."""
    columns, schema = pa.concat_tables(window).columns, window[0].schema
    window.clear()
    if len(columns[0]) > ROW_GROUP_ROWS:
        names = columns[schema.get_field_index("name")].combine_chunks().dictionary_encode()
        order = pc.sort_indices(pc.rank(names.dictionary).take(names.indices))
        for index in range(len(columns)):
            columns[index] = columns[index].take(order)
    return pa.Table.from_arrays(columns, schema=schema)


def read_whole(folder: RunFolder, file: EventFile) -> Iterator[pa.Table]:
    """One table for each row group: the format's columns, and then any that it does not know."""
    content = folder.read(file.path)
    with damage_named(f"{folder.url}/{file.path}"):
        parquet = open_sealed(pa.BufferReader(content), page_checksum_verification=True)
        check_schema(parquet, EVENTS_SCHEMA)
        schema = with_unknown_columns([parquet.schema_arrow])
        for group in range(parquet.num_row_groups):
            yield read_group(parquet, file, len(content), group, schema)


def read_source(folder: RunFolder, file: EventFile, schema: pa.Schema) -> Iterator[pa.Table]:
    """Reads a file that is being copied into one with `schema`. No column is ever left out."""
    try:
        for table in read_whole(folder, file):
            if not set(table.column_names) <= set(schema.names):
                raise Overtaken(f"{folder.url}/{file.path} has been given further columns")
            yield conformed(table, schema)
    except FileNotFoundError:
        raise Overtaken(f"{folder.url}/{file.path} is missing") from None


def read_group(
    parquet: pq.ParquetFile, file: EventFile, file_bytes: int, group: int, schema: pa.Schema
) -> pa.Table:
    """Reads the columns of `schema`; those that the file lacks are null. Call it within
    `damage_named`."""
    description, columns = parquet.metadata.row_group(group), schema.names
    leaves = [i for i, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    check_sizes(
        description, leaves, file_bytes, file.last_seq - file.first_seq + 1, _LARGEST_COLUMN
    )
    table = parquet.read_row_group(group, columns, use_threads=False)
    if table.num_rows != description.num_rows:
        raise ValueError(f"a row group holds {table.num_rows} rows of {description.num_rows}")
    return conformed(table, schema)
