"""Reads kept tensors on the executors. Each task turns Arrow batches into Arrow batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._store.files.folder import RunFolder
from tevent._store.read.values import VALUE_COLUMNS, read_in_pieces, read_value
from tevent.config._patterns import Patterns
from tevent.exceptions import DamagedRunError, SMDebugRuntimeError, SMDebugTypeError
from tevent.spark._reading import AGAIN, matching
from tevent.spark._stores import Store

Batches = Iterable[pa.RecordBatch]
Row = dict[str, Any]

KEY_COLUMNS = (
    *("run", "worker", "attempt", "writer", "seq", "step", "mode", "mode_step", "train_step"),
    *("name", "kind", "layer", "layer_type", "dtype", "shape", "shard"),
)
"""The columns of the event row that each result repeats."""
INPUT_COLUMNS = tuple(dict.fromkeys([*KEY_COLUMNS, *VALUE_COLUMNS]))

_WHOLE_NUMBER = pa.decimal128(20, 0)  # holds every int64 and uint64
# Spark copies each element by itself, and is faster if it need not ask whether that is null.
_DOUBLES = pa.list_(pa.field("element", pa.float64(), nullable=False))
CHUNK_SCHEMA = pa.schema(
    [
        ("offset", pa.int64()),
        ("values", _DOUBLES),
        ("imaginary", _DOUBLES),
        ("integers", pa.list_(_WHOLE_NUMBER)),
    ]
)
CHUNK_ELEMENTS = 1 << 17  # 1 MiB of doubles
_BATCH_BYTES = 2 << 20
_BATCH_ROWS = 4096


def keep_matching(patterns: Sequence[str], batches: Batches) -> Batches:
    """Keeps the rows whose name matches. Java would read some of Python's patterns differently."""
    wanted = Patterns(patterns)
    for batch in batches:
        yield batch.filter(matching(wanted, batch["name"]))


def for_each_tensor(
    runs: Mapping[str, Store],
    results_of: Callable[[RunFolder, Row], Iterator[list[pa.Array]]],
    schema: pa.Schema,
    batches: Batches,
) -> Batches:
    """Calls `results_of` for each event row, and yields its results after the `KEY_COLUMNS`.

    A result is one row, as arrays of length 1. Batches stay small, to spare the JVM's heap.
    """
    folder = functools.cache(lambda name: runs[name].open())

    def results_for(row: Row) -> Iterator[list[pa.Array]]:
        try:
            yield from results_of(folder(row["run"]), row)
        except DamagedRunError as error:
            if str(error).endswith(" is missing"):
                raise DamagedRunError(f"{error}; {AGAIN}") from None
            raise

    for batch in batches:
        sources: list[int] = []
        results: list[list[pa.Array]] = []
        size = 0
        for index, row in enumerate(batch.select(["run", *VALUE_COLUMNS]).to_pylist()):
            for result in results_for(row):
                sources.append(index)
                results.append(result)
                size += sum(array.get_total_buffer_size() for array in result)
                if size >= _BATCH_BYTES or len(results) == _BATCH_ROWS:
                    yield _joined(batch, sources, results, schema)
                    sources, results, size = [], [], 0
        if results:
            yield _joined(batch, sources, results, schema)


def _joined(
    batch: pa.RecordBatch, sources: list[int], results: list[list[pa.Array]], schema: pa.Schema
) -> pa.RecordBatch:
    joined = batch.select(KEY_COLUMNS).take(sources)
    for field, arrays in zip(schema, zip(*results, strict=True), strict=True):
        joined = joined.append_column(field, pa.concat_arrays(arrays))
    return joined


def chunks(folder: RunFolder, row: Row) -> Iterator[list[pa.Array]]:
    """Yields a tensor as rows of `CHUNK_SCHEMA`."""
    offset = 0
    no_imaginary, no_integers = (pa.nulls(1, kind) for kind in CHUNK_SCHEMA.types[2:])
    for piece in read_in_pieces(folder, row):
        for start in range(0, max(len(piece), 1), CHUNK_ELEMENTS):  # one if it is empty
            chunk = piece[start : start + CHUNK_ELEMENTS]
            is_complex, is_wide = chunk.dtype.kind == "c", row["dtype"] in ("int64", "uint64")
            yield [
                pa.array([offset], pa.int64()),
                _doubles(chunk.real if is_complex else chunk),
                _doubles(chunk.imag) if is_complex else no_imaginary,
                _list(pa.array(chunk).cast(_WHOLE_NUMBER)) if is_wide else no_integers,
            ]
            offset += len(chunk)


def _doubles(values: NDArray[Any]) -> pa.Array:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return _list(pa.array(values.astype(np.float64)), _DOUBLES)


def _list(elements: pa.Array, kind: pa.DataType | None = None) -> pa.Array:
    return pa.ListArray.from_arrays([0, len(elements)], elements, kind)


def apply(
    fn: Callable[[NDArray[Any]], Any], schema: pa.Schema, folder: RunFolder, row: Row
) -> Iterator[list[pa.Array]]:
    """Yields what `fn` makes of a tensor, as one row of `schema`."""
    what = f"{row['name']!r} at step {row['step']} of the run {row['run']!r}"
    value = read_value(folder, row)
    try:
        result = fn(value)
    except Exception as error:
        raise SMDebugRuntimeError(f"fn failed on {what}: {error!r}") from error
    try:
        cells = zip(_by_field(result, schema), schema, strict=True)
        yield [_cell(cell, field) for cell, field in cells]
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise SMDebugTypeError(f"fn's result for {what} does not fit the schema: {error}") from None


def _by_field(result: Any, schema: pa.Schema) -> Sequence[Any]:
    if isinstance(result, Mapping) and result.keys() == set(schema.names):
        return [result[name] for name in schema.names]
    if len(schema) == 1 and (
        pa.types.is_nested(schema[0].type) or not isinstance(result, tuple | list | Mapping)
    ):
        return [result]
    if isinstance(result, tuple | list) and len(result) == len(schema):
        return result
    raise TypeError(f"it must be a tuple or dict of {', '.join(schema.names)}, not {result!r:.100}")


def _cell(value: Any, field: pa.Field) -> pa.Array:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None:
        if not field.nullable:
            raise TypeError(f"{field.name} is None")
        return pa.nulls(1, field.type)
    leaf = field.type
    while pa.types.is_list(leaf):
        leaf = leaf.value_type
    if pa.types.is_integer(leaf) and (inferred := pa.array([value])).type != field.type:
        return inferred.cast(field.type)  # refuses a fraction, which pa.array would cut off
    return pa.array([value], field.type)
