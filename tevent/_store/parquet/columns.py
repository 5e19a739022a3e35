"""Operations on event rows. They avoid `pa.array`, which imports pandas: that is slow, and fails
while the interpreter exits."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._store.format import EVENTS_SCHEMA

_KNOWN = frozenset(EVENTS_SCHEMA.names)


def from_buffers(kind: pa.DataType, length: int, *buffers: object) -> pa.Array:
    """An array without nulls, over these buffers."""
    return pa.Array.from_buffers(kind, length, [None, *map(pa.py_buffer, buffers)])


def from_integers(values: NDArray[np.int64]) -> pa.Array:
    return from_buffers(pa.int64(), len(values), values)


def to_integers(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """A column of int64 without nulls, as one NumPy array."""
    chunks = [
        np.frombuffer(chunk.buffers()[1], np.int64, len(chunk), 8 * chunk.offset)
        for chunk in column.chunks
        if len(chunk)
    ]
    return np.concatenate([np.empty(0, np.int64), *chunks])


def with_column(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(EVENTS_SCHEMA.get_field_index(name), EVENTS_SCHEMA.field(name), column)


def with_unknown_columns(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """The format's columns, followed by any others that these schemas have."""
    unknown = {name: s.field(name) for s in schemas for name in s.names if name not in _KNOWN}
    added = [field.with_nullable(True) for field in unknown.values()]
    return pa.schema([*EVENTS_SCHEMA, *added]) if added else EVENTS_SCHEMA


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with exactly these columns. Those that it lacks are null."""
    if table.schema == schema:
        return table.replace_schema_metadata()
    held = set(table.column_names)
    columns = [table[f.name] if f.name in held else pa.nulls(len(table), f.type) for f in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def within(table: pa.Table, ranges: Mapping[str, tuple[float, float]]) -> pa.Table:
    """The rows whose columns all lie in the given ranges, both ends included."""
    if not ranges:
        return table
    values = {column: to_integers(table[column]) for column in ranges}
    masks = [(values[c] >= low) & (values[c] <= high) for c, (low, high) in ranges.items()]
    kept = np.flatnonzero(functools.reduce(np.logical_and, masks))
    if len(kept) and kept[-1] - kept[0] + 1 == len(kept):
        return table.slice(kept[0], len(kept))
    return table.take(from_integers(kept))
