"""Writes the Parquet of live/ and events/."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from tevent._core.scan import COUNTS, STATISTICS
from tevent.store import records
from tevent.store.folder import RunFolder
from tevent.store.format import EVENTS_SCHEMA, EventFile
from tevent.store.records import FileRecord

ROW_GROUP_ROWS = 8192
SORT_WINDOW_BYTES = 32 << 20

_COUNTERS = ["seq", "step", "mode_step", "time"]
_LABELS = ["worker", "attempt", "writer", "mode", "name", "kind", "dtype"]
_REPETITIVE = [
    *_LABELS,
    "shape.list.element",
    "numel",
    *COUNTS,
    "reductions.list.element",
    "extra.key_value.key",
    "histogram.key_value.key",
    "blob_parts.list.element.file",
]


def write_events(
    sink: pa.NativeFile, tables: Iterable[pa.Table], record: FileRecord, compression: str | None
) -> None:
    """Rows are sorted by name within windows, so that one name's rows fill few row groups."""
    with pq.ParquetWriter(
        sink,
        EVENTS_SCHEMA,
        compression=compression or "none",
        use_dictionary=_REPETITIVE,
        column_encoding=dict.fromkeys(_COUNTERS, "DELTA_BINARY_PACKED"),
        write_statistics=[*_COUNTERS, *_LABELS, *COUNTS, *STATISTICS],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        for window in _windows(tables):
            ordered = window.sort_by("name") if window.num_rows > ROW_GROUP_ROWS else window
            writer.write_table(ordered, row_group_size=ROW_GROUP_ROWS)
        writer.add_key_value_metadata({"tevent": records.encode(record)})


def _windows(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    window: list[pa.Table] = []
    size = 0
    for table in tables:
        window.append(table)
        size += table.get_total_buffer_size()
        if size >= SORT_WINDOW_BYTES:
            yield pa.concat_tables(window)
            window, size = [], 0
    if window:
        yield pa.concat_tables(window)


def read_whole(folder: RunFolder, file: EventFile) -> pa.Table:
    parquet = pq.ParquetFile(
        pa.BufferReader(folder.read(file.path)), page_checksum_verification=True
    )
    return parquet.read(EVENTS_SCHEMA.names, use_threads=False).cast(EVENTS_SCHEMA)
