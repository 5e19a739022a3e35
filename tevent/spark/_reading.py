"""Reads event rows through fsspec, on the executors.

Spark's Python data sources are of no use here. They are never told which columns a query needs, and
all uses of one frame share the filters that were pushed last, which gives wrong rows. But Spark
drops a UDF whose result is unused, and filters rows before it calls one. So a scan gives only the
`FIRST_COLUMNS` and each row's place, and every other column is a UDF of that place.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import TaskContext, cloudpickle

from tevent._store.files.folder import RunFolder
from tevent._store.format import EventFile
from tevent._store.parquet.columns import within
from tevent._store.read.inventory import Span, read_span
from tevent._store.read.reader import ALL_STEPS
from tevent._store.read.row_groups import RowGroups
from tevent.config._patterns import Patterns
from tevent.exceptions import DamagedRunError
from tevent.spark._stores import Store

FIRST_COLUMNS = ("step", "name", "kind")
PLACE = ("_piece", "_group", "_row")
AGAIN = "after a repair, a compaction or a restart, make the frame again"


@dataclass
class Piece:
    """A file or a span of one run."""

    run: str
    rows: EventFile | Span
    size: int
    hidden_from: int | None


@dataclass(frozen=True)
class Selection:
    """The rows that are worth reading. Others may come too."""

    steps: tuple[float, float] = ALL_STEPS
    patterns: Sequence[str] | None = None


class Pieces:
    """Pieces with their stores. It travels packed, since each column's UDF has a copy."""

    def __init__(self, pieces: list[Piece], stores: Mapping[str, Store]) -> None:
        self.pieces, self._stores = pieces, stores
        self.folder: Callable[[str], RunFolder] = functools.cache(lambda run: stores[run].open())

    def packed(self) -> bytes:
        return zlib.compress(cloudpickle.dumps((self.pieces, self._stores)))

    @classmethod
    def unpacked(cls, packed: bytes) -> Pieces:
        return cls(*pickle.loads(zlib.decompress(packed)))


class _File:
    """An event file that a frame relies on."""

    def __init__(self, folder: RunFolder, file: EventFile, size: int) -> None:
        self._url, self._file, self._groups = f"{folder.url}/{file.path}", file, RowGroups(folder)
        self._groups.relist({file: size})
        self._read = self._groups.reading(file, cache=False)

    @contextlib.contextmanager
    def _expected(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            gone = f"{self._url} has gone or changed since the frame was made; {AGAIN}"
            raise DamagedRunError(gone) from None

    def groups(self, steps: tuple[float, float]) -> list[int]:
        with self._expected():
            zones = enumerate(self._groups.zones(self._file))
        return [group for group, zone in zones if zone.may_hold(None, steps, self._file.seqs)]

    def read(self, group: int, columns: Sequence[str]) -> pa.Table:
        with self._expected():
            return self._read(group, columns)


def matching(patterns: Patterns, names: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    distinct = names.unique()
    matches = pa.array(list(map(patterns.match, distinct.to_pylist())), pa.bool_())
    return pc.is_in(names, distinct.filter(matches))


def scan(
    packed: bytes,
    tasks: Sequence[range],
    selection: Selection,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of the tasks whose indices are in the input's `id` column.

    `schema` has `run`, some columns of the events and, for files, perhaps the `PLACE`.
    """
    source = Pieces.unpacked(packed)
    columns = [name for name in schema.names if name not in ("run", *PLACE)]
    wanted = None if selection.patterns is None else Patterns(selection.patterns)
    numbers = (number for batch in batches for number in batch["id"].to_pylist())
    for index in itertools.chain.from_iterable(tasks[number] for number in numbers):
        piece, (first, last) = source.pieces[index], selection.steps
        steps = first, last if piece.hidden_from is None else min(last, piece.hidden_from - 1)
        for group, table in _tables(source.folder(piece.run), piece, steps, wanted, columns):
            count = table.num_rows
            added = [pa.repeat(piece.run, count), pa.repeat(index, count), pa.repeat(group, count)]
            found = dict(zip(("run", *PLACE), [*added, np.arange(count)], strict=True))
            found.update(zip(table.column_names, table.columns, strict=True))
            table = pa.table([found[name] for name in schema.names], schema.names).cast(schema)
            yield from within(table, {"step": steps}).to_batches()


def _tables(
    folder: RunFolder,
    piece: Piece,
    steps: tuple[float, float],
    wanted: Patterns | None,
    columns: Sequence[str],
) -> Iterator[tuple[int, pa.Table]]:
    """Whole row groups with their numbers, or the rows of a span."""
    if isinstance(piece.rows, Span):
        yield from enumerate(read_span(folder, piece.rows))
        return
    file = _File(folder, piece.rows, piece.size)
    for group in file.groups(steps):
        if wanted is None or pc.any(matching(wanted, file.read(group, ["name"])["name"])).as_py():
            yield group, file.read(group, columns)


class _Fetcher:
    """Reads, in one go, the columns of all the UDFs that a task calls with the same places."""

    def __init__(self, packed: bytes) -> None:
        self.columns: list[str] = []
        self._source = Pieces.unpacked(packed)
        self._file = functools.lru_cache(1)(self._open)
        self._group = functools.lru_cache(1)(self._read)  # a batch may end within a row group
        self._last: tuple[Sequence[pa.Array], pa.Table] | None = None

    def _open(self, index: int) -> _File:
        piece = self._source.pieces[index]
        assert isinstance(piece.rows, EventFile)
        return _File(self._source.folder(piece.run), piece.rows, piece.size)

    def _read(self, index: int, group: int, columns: tuple[str, ...]) -> pa.Table:
        return self._file(index).read(group, columns)

    def fetch(self, column: str, place: Sequence[pa.Array]) -> pa.Array:
        if not (self._last and self._last[0] == place and column in self._last[1].column_names):
            pieces, groups, rows = (array.to_numpy() for array in place)
            cuts = np.flatnonzero((np.diff(pieces) != 0) | (np.diff(groups) != 0)) + 1
            tables = [
                self._group(int(pieces[a]), int(groups[a]), tuple(self.columns)).take(rows[a:b])
                for a, b in itertools.pairwise([0, *cuts, len(rows)])
            ]
            self._last = place, pa.concat_tables(tables)
        return self._last[1][column].combine_chunks()


@functools.lru_cache(1)
def _fetcher(packed: bytes, task: int) -> _Fetcher:
    return _Fetcher(packed)


class LateColumn:
    """One column of the rows at some places. A worker unpickles all its UDFs before it calls any,
    which is how the fetcher learns what the query needs."""

    def __init__(self, packed: bytes, field: pa.Field) -> None:
        self._packed, self._field = packed, field
        if task := TaskContext.get():
            self._fetcher = _fetcher(packed, task.taskAttemptId())
            self._fetcher.columns += [field.name] * (field.name not in self._fetcher.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return LateColumn, (self._packed, self._field)

    def at(self, piece: pa.Array, group: pa.Array, row: pa.Array) -> pa.Array:
        if not len(row):
            return pa.array([], self._field.type)
        return self._fetcher.fetch(self._field.name, (piece, group, row))
