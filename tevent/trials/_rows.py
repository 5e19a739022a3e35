"""The rows of some steps as NumPy columns, read once for all the rules on a trial."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.scan import STATISTICS
from tevent._store.read.reader import RunReader
from tevent._store.read.values import VALUE_COLUMNS, has_value
from tevent.config._modes import ModeKeys
from tevent.trials import _shards
from tevent.trials._imported import imported_signs, statistic_of
from tevent.trials._index import MODES

Column = NDArray[Any]
Mask = NDArray[np.bool_]

GLOBAL, TRAIN, EVAL = (MODES.index(ModeKeys[name]) for name in ("GLOBAL", "TRAIN", "EVAL"))
_COLUMNS = (
    *("step", "mode", "mode_step", "worker", "writer", "seq", "time", "name", "kind"),
    *("digest", "shard", "extra", *_shards.MERGED_COLUMNS),
)


class _Labels:
    """Gives each string a number that lasts."""

    def __init__(self, *known: str) -> None:
        self.texts = list(known)
        self._array = pa.array(self.texts, pa.string())

    def codes(self, column: pa.ChunkedArray) -> Column:
        codes = pc.index_in(column, self._array)
        if codes.null_count:
            self.texts += column.filter(codes.is_null()).unique().to_pylist()
            self._array = pa.array(self.texts, pa.string())
            codes = pc.index_in(column, self._array)
        return np.asarray(codes.to_numpy(), np.int64)


class Source:
    """A reader's rows. Their columns of strings are indexes into `labels`."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self.labels = {column: _Labels() for column in ("name", "kind", "writer")}
        self.labels["mode"] = _Labels(*(mode.name for mode in MODES))
        self.labels["worker"] = _Labels("")  # which stands for several
        self.labels["part"] = _Labels("")  # the offsets of a shard
        self.names = self.labels["name"].texts
        self.kinds: list[str] = []
        """Of each name, as first seen."""

    def rows_of(self, table: pa.Table) -> Rows:
        return Rows(self, table.num_rows, lambda column: self._column(table, column))

    def in_order(self, steps: list[int]) -> Rows:
        table = self._reader.table(_COLUMNS, steps=(steps[0], steps[-1]) if steps else (0, -1))
        rows = self.rows_of(table)
        codes = rows["name"]
        if len(self.kinds) < len(self.names):
            distinct, first = np.unique(codes, return_index=True)
            self.kinds += table["kind"].take(first[distinct >= len(self.kinds)]).to_pylist()

        keys = [rows["seq"]]
        if len(self._reader.roster.writers) > 1:
            workers, known = rows["worker"], self.labels["worker"].texts
            ranked = sorted(known, key=lambda worker: (len(worker), worker))
            keys.append(np.array([ranked.index(worker) for worker in known])[workers])
        if len(steps) == 1:
            is_in_order = len(keys) == 1 and (keys[0][1:] > keys[0][:-1]).all()
            return rows if is_in_order else rows.take(np.lexsort(keys))
        rows = rows.take(np.lexsort([*keys, rows["step"]]))
        return rows.take(np.isin(rows["step"], steps))

    def _column(self, table: pa.Table, name: str) -> Column:
        if name == "counted":
            return np.asarray(table["nan_count"].is_valid().to_numpy())
        if name.startswith("has "):
            return _imported_has(table, name.removeprefix("has "))
        column = table["shard" if name == "part" else name]
        if name == "part":
            if column.null_count == len(column):
                return np.zeros(len(column), np.int64)
            offsets = pc.struct_field(column, "offsets").cast(pa.list_(pa.string()))
            column = pc.binary_join(offsets, ",").fill_null("")
        if name in self.labels:
            return self.labels[name].codes(column)
        if name == "time":
            return np.asarray(column.cast(pa.int64()).to_numpy() / 1e6)
        if column.null_count and pa.types.is_integer(column.type):
            column = column.fill_null(0)
        values = np.asarray(column.to_numpy())
        if "nan_count" in table.column_names and table["nan_count"].null_count:
            return np.where(self._column(table, "counted"), values, _imported(table, name, values))
        return values

    def stored(self, writer: str, seq: int, name: str) -> dict[str, Any]:
        return dict(self._reader.row(writer, seq, name, VALUE_COLUMNS))

    def value(self, stored: dict[str, Any]) -> Column | None:
        return as_real(self._reader.value(stored)) if has_value(stored) else None


def _imported(table: pa.Table, name: str, values: Column) -> Column:
    """A column as far as smdebug's reductions give it. A count is then 1 for "some"."""
    if name in ("nan_count", "posinf_count"):
        return imported_signs(table)[name]
    if name == "numel":
        return np.abs(values)  # an unknown shape counts as one element
    return statistic_of(table, name)[0] if name in STATISTICS else values


def _imported_has(table: pa.Table, need: str) -> Mask:
    """`need` is a statistic, or "finiteness"."""
    if need == "finiteness":
        return np.asarray(np.any(list(imported_signs(table).values()), axis=0))
    return statistic_of(table, need)[1]


def as_real(value: Column) -> Column:
    """In a dtype that NumPy computes well with. Complex numbers count by their magnitude."""
    if value.dtype.kind == "c":
        return np.asarray(np.abs(value))
    is_narrow = value.dtype.kind not in "iub" and value.dtype.itemsize < 4
    return np.asarray(value, np.float32 if is_narrow else None)


class Rows:
    """Columns are made on first use. A null is NaN, or 0 in a column of integers.

    Strings, and tensors that were imported without their values, are not `counted`. Of the latter,
    a column such as "has mean" says which reductions smdebug saved.
    """

    def __init__(self, source: Source, length: int, make: Callable[[str], Column]) -> None:
        self.source, self._length, self._make = source, length, make
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, column: str) -> Column:
        if column not in self._columns:
            self._columns[column] = self._make(column)
        return self._columns[column]

    def take(self, which: Column) -> Rows:
        """`which` is a mask, or indexes."""
        if which.dtype == bool:
            which = which.nonzero()[0]
            if len(which) == len(self):
                return self
        return Rows(self.source, len(which), lambda column: self[column][which])

    def replacing(self, columns: dict[str, Column]) -> Rows:
        return Rows(self.source, len(self), lambda c: columns[c] if c in columns else self[c])

    def text(self, column: str, at: int) -> str:
        code = self[column][at]  # which may add to the labels
        return str(self.source.labels[column].texts[code])

    def of_kind(self, *kinds: str) -> Mask:
        codes = self["kind"]
        return np.array([k in kinds for k in self.source.labels["kind"].texts], bool)[codes]

    def named(self, name: str) -> Rows:
        names = self.source.names
        return self.take(self["name"] == (names.index(name) if name in names else -1))

    def training(self) -> Rows:
        return self.take(self["mode"] <= TRAIN)

    def nonfinite(self) -> Column:
        return np.asarray(self["nan_count"] + self["posinf_count"] + self["neginf_count"])

    def tuples(self, *columns: str) -> list[tuple[Any, ...]]:
        return list(zip(*(self[column].tolist() for column in columns), strict=True))

    def series(self) -> list[tuple[Any, ...]]:
        """For each row, what its history goes by."""
        return self.tuples("name", "mode", "worker")

    def stored(self, at: int) -> dict[str, Any]:
        """With the shape, and where the values lie."""
        return self.source.stored(
            self.text("writer", at), int(self["seq"][at]), self.text("name", at)
        )

    def value(self, at: int) -> Column | None:
        """None if the values were not kept."""
        return self.source.value(self.stored(at)) if self["digest"][at] else None

    def groups(self, *columns: str) -> tuple[Column, Column]:
        """Each row's group among those that agree in `columns`, and the last row of each group.
        Groups are numbered in the order of their last rows."""
        keys = [self[column] for column in columns]
        order = np.lexsort(keys[::-1])
        ends = np.zeros(len(self), bool)
        ends[-1:] = True
        for key in keys:
            ends[:-1] |= (ordered := key[order])[1:] != ordered[:-1]
        last = order[ends]
        by_position = np.argsort(last)
        group = np.empty(len(self), np.int64)
        group[order] = np.argsort(by_position)[np.cumsum(ends) - ends]
        return group, last[by_position]

    def latest(self) -> Rows:
        """Where a worker repeats a name within a step, the last row."""
        if len(self) < 2 or np.bincount(self["name"]).max() == 1:
            return self
        return self.take(self.groups("step", "worker", "name")[1])

    def averaged(self) -> Rows:
        """As `latest`, but `mean` covers the repeats too, and is NaN if any is not finite."""
        means = np.where(self.nonfinite() > 0, np.nan, self["mean"])
        if len(self) < 2:
            return self.replacing({"mean": means})
        group, last = self.groups("step", "worker", "name")
        return self.take(last).replacing({"mean": np.bincount(group, means) / np.bincount(group)})

    def by_step(self) -> Iterator[range]:
        edges = [0, *(np.flatnonzero(np.diff(self["step"])) + 1).tolist(), len(self)]
        return map(range, edges, edges[1:]) if len(self) else iter(())

    def whole(self) -> Rows:
        """The latest rows, with the shards of each tensor merged into one row of no one worker."""
        rows = self.latest()
        if not rows["part"].any():
            return rows
        rows = rows.replacing({"owner": np.where(rows["part"] > 0, 0, rows["worker"])})
        rows = rows.take(rows.groups("step", "name", "part", "owner")[1])  # one of any replicas
        group, last = rows.groups("step", "name", "owner")
        order = np.argsort(group, kind="stable")
        merged = _shards.merged({c: rows[c][order] for c in _shards.MERGED_COLUMNS}, group[order])
        merged["worker"] = np.where(np.bincount(group) > 1, 0, rows["worker"][last])
        return rows.take(last).replacing(merged)
