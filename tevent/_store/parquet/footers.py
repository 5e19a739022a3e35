"""Writes Parquet that any engine reads, and opens Parquet that may be damaged."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tevent._store.files.seals import BLANK_SEAL, SEAL_KEY
from tevent.exceptions import DamagedRunError, SMDebugError

# pyarrow's defaults change between its releases, and some readers misread the newer choices.
_WRITER_OPTIONS = {
    "version": "2.6",
    "data_page_version": "1.0",
    "data_page_size": 1 << 20,
    "dictionary_pagesize_limit": 1 << 20,
    "use_byte_stream_split": False,
    "use_compliant_nested_type": True,
    "use_deprecated_int96_timestamps": False,
    "write_page_index": False,
    "store_schema": False,
}


@contextlib.contextmanager
def parquet_writer(
    sink: pa.NativeFile, schema: pa.Schema, **options: Any
) -> Iterator[pq.ParquetWriter]:
    """A Parquet writer with fixed options. The file gets a blank seal, for `write_sealed`."""
    with pq.ParquetWriter(sink, schema, **_WRITER_OPTIONS, **options) as writer:
        yield writer
        writer.add_key_value_metadata({SEAL_KEY: BLANK_SEAL})


@contextlib.contextmanager
def damage_named(where: str) -> Iterator[None]:
    """Turns whatever a parser raises into `DamagedRunError`. A missing file is not damage, nor is
    a read that the system refuses."""
    try:
        yield
    except (SMDebugError, FileNotFoundError):
        raise
    except (OSError, pa.ArrowException, ValueError, LookupError, TypeError, OverflowError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        cause = (str(error).splitlines() or [""])[0]
        raise DamagedRunError(f"{where} is damaged: {type(error).__name__}: {cause}") from error


def check_schema(parquet: pq.ParquetFile, expected: pa.Schema) -> None:
    """Raises if a column has the wrong type, or if one that cannot be null is missing.

    Call it within `damage_named`, before a column's metadata is touched: pyarrow aborts the process
    if that disagrees with the schema.
    """
    found = parquet.schema_arrow
    if not found.equals(expected):
        for field in expected:
            is_later_addition = field.nullable and field.name not in found.names
            if not (is_later_addition or found.field(field.name).equals(field)):
                raise ValueError(f"its column {field.name} has another type than the format's")


def check_sizes(
    group: pq.RowGroupMetaData,
    columns: Iterable[int],
    file_bytes: int,
    most_rows: int,
    most_bytes: int,
) -> None:
    """Raises if a footer claims impossible sizes, before a reader allocates that much. Call it
    within `damage_named`."""
    if not 0 <= group.num_rows <= most_rows:
        raise ValueError(f"a row group claims {group.num_rows} rows")
    for column in map(group.column, columns):
        stored, whole = column.total_compressed_size, column.total_uncompressed_size
        if not (0 <= stored <= file_bytes and 0 <= whole <= most_bytes):
            raise ValueError(f"column {column.path_in_schema} claims {max(stored, whole)} bytes")
        if not 0 <= column.num_values <= most_bytes:
            raise ValueError(f"column {column.path_in_schema} claims {column.num_values} values")
