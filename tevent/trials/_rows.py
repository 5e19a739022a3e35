"""The one way to read rows in bulk: pieces of the events table as NumPy columns.

`Run.scan`, `Run.read` and `Run.rows_at` give `Rows`. Rules, analysis, listings, the report and
`Trial.statistics` are all written against that class.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.extras import EXTRA_REDUCTIONS
from tevent._store.format import CAPTURE
from tevent._store.read import summaries
from tevent._store.read.reader import Removed, RunReader
from tevent._store.read.values import VALUE_COLUMNS, has_value
from tevent.config._membership import Membership, StoredMembership
from tevent.config._modes import ModeKeys
from tevent.config._naming import HAND_SAVED_KINDS, is_loss
from tevent.trials import _imported, _reductions, _shards

Column = NDArray[Any]
Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

# GLOBAL comes first, so that of two rows of one step, one in a real mode decides the step's mode.
MODES = tuple(ModeKeys[name] for name in summaries.MODES)
GLOBAL, TRAIN, EVAL = range(3)
NONFINITE_COUNTS = ("nan_count", "posinf_count", "neginf_count")
_SHARD_FIELDS = {"part": "offsets", "whole_shape": "global_shape"}
_LAYER_COLUMNS = ("layer", "layer_type")
# Each row of these describes one batch. Of other tensors, a later row replaces an earlier.
BATCH_KINDS = ("input", "output", "loss", "activation_gradient")
_BATCH_COLLECTIONS = ("inputs", "outputs", "losses")


def rank_order(worker: str) -> tuple[int, str]:
    """A sort key that puts worker_2 before worker_10."""
    return len(worker), worker


class Labels:
    """Numbers strings in the order in which it first sees them."""

    def __init__(self, *known: str) -> None:
        self.texts = list(known)
        self._numbers = {text: number for number, text in enumerate(known)}
        self._array = pa.array(self.texts, pa.string())
        """Some of the first texts. Arrow hashes all of it at each lookup, so it stays short."""

    def codes(self, column: pa.ChunkedArray) -> Column:
        codes = pc.index_in(column, self._array)
        if not codes.null_count:
            return np.asarray(codes.to_numpy(), np.int64)
        distinct = column.unique()
        texts = distinct.to_pylist()
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in texts]
        known = len(self.texts)
        self.texts += [text for text, number in zip(texts, numbers, strict=True) if number >= known]
        if len(self.texts) <= 4 * len(column) + 256:
            self._array = pa.array(self.texts, pa.string())
        return np.array(numbers, np.int64).take(np.asarray(pc.index_in(column, distinct)))


class Source:
    """Turns a reader's tables into `Rows`, in all of which a string has the same number."""

    def __init__(self, reader: RunReader) -> None:
        self.reader = reader
        self.labels = {column: Labels() for column in ("name", "kind", "writer", "dtype", "shape")}
        self.labels["mode"] = Labels(*(mode.name for mode in MODES))
        # Number 0 means the workers together, that a row is no shard, and that it has no layer.
        self.labels.update({c: Labels("") for c in ("worker", *_SHARD_FIELDS, *_LAYER_COLUMNS)})
        self.names = self.labels["name"].texts
        self.kinds: list[str] = []
        """The kind of each name's first row. It is right only if `kind` is read with `name`."""
        self._stored_membership = StoredMembership()
        self.tested: dict[object, Mask] = {}
        """For `Rows.where`: each test's answers, by the number of the name."""

    def rows_of(self, table: pa.Table) -> Rows:
        rows = Rows(self, table.num_rows, lambda column: self._column(table, column), table)
        if min(map(table.schema.get_field_index, ("name", "kind"))) >= 0:  # both were read
            codes = rows["name"]
            if len(self.kinds) < len(self.names):
                distinct, first = np.unique(codes, return_index=True)
                self.kinds += table["kind"].take(first[distinct >= len(self.kinds)]).to_pylist()
        return rows

    def _column(self, table: pa.Table, name: str) -> Column:
        if name == "row":
            return np.arange(table.num_rows)
        if name == "rows":
            return np.ones(table.num_rows, np.int64)
        if name == "counted":
            return np.asarray(table["nan_count"].is_valid().to_numpy())
        if " " in name:
            question, what = name.split()
            return (_imported.has if question == "has" else _imported.saved)(table, what)
        if name in _SHARD_FIELDS:
            if table["shard"].null_count == table.num_rows:
                return np.zeros(table.num_rows, np.int64)
            column = pc.struct_field(table["shard"], _SHARD_FIELDS[name])
        else:
            column = table[name]
        if name == "shape" or name in _SHARD_FIELDS:
            column = pc.binary_join(column.cast(pa.list_(pa.string())), " ").fill_null("")
        if name in self.labels:
            return self.labels[name].codes(column.fill_null("") if column.null_count else column)
        if name == "time":
            return np.asarray(column.cast(pa.int64()).to_numpy() / 1e6)
        if column.null_count and pa.types.is_integer(column.type):
            column = column.fill_null(-1 if name == "train_step" else 0)
        values = np.asarray(column.to_numpy())
        if name in _shards.MERGED_COLUMNS and _has_imported_rows(table):
            estimated = _imported.estimate(table, name, values)
            return np.where(self._column(table, "counted"), values, estimated)
        return values

    def describes_batch(self, name: str, kind: str) -> bool:
        """Whether the tensor is a loss, an input or an output, of which each micro-batch has its
        own. One that was saved by hand shows that by its name or its collection."""
        if kind not in HAND_SAVED_KINDS or is_loss(name, kind):
            return kind in (*BATCH_KINDS, *HAND_SAVED_KINDS)
        return not self.membership().holders(name).isdisjoint(_BATCH_COLLECTIONS)

    def membership(self) -> Membership:
        """Which of the stored collections, of any writer, hold each name."""
        return self._stored_membership.of(self.reader.collections())

    def value(self, stored: dict[str, Any]) -> Column | None:
        """The kept values of what `Rows.stored` gave, if there are any."""
        with contextlib.suppress(Removed):
            return as_real(self.reader.value(stored)) if has_value(stored) else None
        return None


def _has_imported_rows(table: pa.Table) -> bool:
    return table.schema.get_field_index("extra") >= 0 and bool(table["nan_count"].null_count)


def as_real(value: Column) -> Column:
    """The values in a dtype that NumPy computes well with. A complex one gives its magnitude."""
    if value.dtype.kind == "c":
        return np.asarray(np.abs(value))
    is_narrow = value.dtype.kind not in "iub" and value.dtype.itemsize < 4
    return np.asarray(value, np.float32 if is_narrow else None)


class Rows:
    """Some rows of a run. `rows["step"]` is a NumPy column, which is made on first use.

    A null is NaN, or 0 in a column of integers, but -1 in `train_step`. A string or a shape is its
    number in `source.labels`, and `time` is in seconds. These columns are derived:

    - "counted": whether the row has counts. Strings have none, nor have tensors that were imported
      from smdebug without their values. If `extra` was read, the counts and statistics of the
      latter are estimated from the reductions that smdebug saved.
    - "has mean", "saved mean" and the like: what `extra` holds. See `_imported`.
    - "part" and "whole_shape": a shard's offsets and its tensor's shape; 0 if it is no shard.
    - "row": the row's position in the table that was read.
    - "rows": how many stored rows it stands for, which is 1 until rows are merged.
    """

    def __init__(
        self, source: Source, length: int, make: Callable[[str], Column], table: pa.Table = None
    ) -> None:
        self.source, self._table, self._length, self._make = source, table, length, make
        self._columns: dict[str, Column] = {}

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, column: str) -> Column:
        if column not in self._columns:
            self._columns[column] = self._make(column)
        return self._columns[column]

    # Choosing rows

    def take(self, which: Column) -> Rows:
        """The rows that a mask, or an array of indexes, picks."""
        if which.dtype == bool:
            which = which.nonzero()[0]
            if len(which) == len(self):
                return self
        return Rows(self.source, len(which), lambda column: self[column][which], self._table)

    def sorted(self, *keys: Column) -> Rows:
        """The rows in the order of the first key, then of the second, and so on."""
        return self.take(np.lexsort(keys[::-1]))

    def named(self, name: str) -> Rows:
        names = self.source.names
        return self.take(self["name"] == (names.index(name) if name in names else -1))

    def training(self) -> Rows:
        return self.take(self["mode"] <= TRAIN)

    def without_captures(self) -> Rows:
        """Leaves out a capture's rows, which are copies of tensors that other rows describe."""
        return self.take(~self.of_kind(CAPTURE))

    def replacing(self, columns: dict[str, Column]) -> Rows:
        def make(column: str) -> Column:
            return columns[column] if column in columns else self[column]

        return Rows(self.source, len(self), make, self._table)

    def followed_by(self, *others: pa.Table) -> Rows:
        """These rows, and then those of tables that have at least the same columns."""
        own = self.arrow()
        more = (table.select(own.column_names).cast(own.schema) for table in others)
        return self.source.rows_of(pa.concat_tables([own, *more]))

    # Columns of strings

    def text(self, column: str, at: int) -> str:
        code = self[column][at]  # which may add to the labels
        return str(self.source.labels[column].texts[code])

    def distinct(self, column: str) -> set[str]:
        codes = np.flatnonzero(np.bincount(self[column]))
        return {self.source.labels[column].texts[code] for code in codes}

    def map(self, column: str, function: Callable[[str], object], dtype: type = bool) -> Column:
        """The function of each row's string. It is called once for each string of the source."""
        codes, texts = self[column], self.source.labels[column].texts
        return np.array([function(text) for text in texts], dtype)[codes]

    def where(self, test: Callable[[str, str], bool]) -> Mask:
        """The test of each row's name and kind. The source remembers each name's answer."""
        source = self.source
        known = source.tested.get(test, np.zeros(0, bool))
        if (at := len(known)) < len(source.kinds):
            new = map(test, source.names[at:], source.kinds[at:])
            known = source.tested[test] = np.append(known, np.fromiter(new, bool))
        return known.take(self["name"])

    def of_kind(self, *kinds: str) -> Mask:
        return self.map("kind", kinds.__contains__)

    def ranks(self, column: str, key: Callable[[str], Any] = str) -> Column:
        """Numbers that sort as the rows' strings do."""
        codes, texts = self[column], self.source.labels[column].texts
        return np.asarray(np.argsort(sorted(range(len(texts)), key=lambda c: key(texts[c])))[codes])

    # Statistics

    def nonfinite(self) -> Column:
        """How many elements are NaN or Inf."""
        return np.asarray(self["nan_count"] + self["posinf_count"] + self["neginf_count"])

    def hold_nonfinite(self) -> Mask:
        """Whether each row holds NaN or Inf, even if only smdebug's reductions show it."""
        found: Mask = self.nonfinite() > 0
        if _has_imported_rows(self._table):
            found = (found | self["has infinity"]) & (self["numel"] != 0)
        return found

    def reduction(self, name: str) -> tuple[Column, Mask]:
        """A reduction or count as `Tensor` answers it, NaN and Inf included, and whether each row
        has it. It needs `_reductions.columns_for(name)`, and for a reduction `extra`."""
        if name in _reductions.COUNT_COLUMNS:
            known = self[name] >= 0 if name == "numel" else self["counted"]
            return np.where(known, self[name], np.nan), known
        if name in EXTRA_REDUCTIONS:  # a part's is not that of the whole
            known = self[f"has {name}"] & (self["rows"] == 1)
            return np.where(known, self[f"saved {name}"], np.nan), known
        integers = name in _reductions.TOTALS and self.map("dtype", _reductions.is_integer_dtype)
        values, known = _reductions.from_columns(name, self, integers), self["counted"]
        if known.all():
            return values, known
        return np.where(known, values, self[f"saved {name}"]), known | self[f"has {name}"]

    # Rows as Python objects and as tables

    def tuples(self, *columns: str) -> list[tuple[Any, ...]]:
        return list(zip(*(self[column].tolist() for column in columns), strict=True))

    def series(self) -> list[tuple[Any, ...]]:
        """For each row, the key of its history: name, mode and worker."""
        return self.tuples("name", "mode", "worker")

    def arrow(self, *columns: str) -> pa.Table:
        """A table of the given columns, or of all that were read, as they are stored."""
        return (self._table.select(columns) if columns else self._table).take(self["row"])

    def stored(self, at: int) -> dict[str, Any]:
        """Reads one row's shape, and where its values lie."""
        address = self.text("writer", at), int(self["seq"][at]), self.text("name", at)
        try:
            return self.source.reader.row(*address, VALUE_COLUMNS)
        except Removed:
            return {**dict.fromkeys(VALUE_COLUMNS), "shape": [-1]}

    def value(self, at: int) -> Column | None:
        """One row's values, or None if they were not kept."""
        return self.source.value(self.stored(at)) if self["digest"][at] else None

    # Repeats, workers and shards. In these methods, "last" refers to the present order of the rows.

    def by_step(self) -> Iterator[range]:
        edges = [0, *(np.flatnonzero(np.diff(self["step"])) + 1).tolist(), len(self)]
        return map(range, edges, edges[1:]) if len(self) else iter(())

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

    def last_of_each(self, *columns: str) -> Rows:
        return self.take(self.groups(*columns)[1])

    def may_repeat(self) -> bool:
        """Whether some worker has a name twice within a step."""
        if len(self) < 2 or np.bincount(self["name"]).max() == 1:
            return False
        if (np.diff(self["step"]) > 0).all():  # as in one name's history
            return False
        keys = self["step"] - self["step"].min(), self["worker"], self["name"]
        if math.prod(sizes := [int(key.max()) + 1 for key in keys]) <= 8 * len(self):  # no sort
            return bool(np.bincount(np.ravel_multi_index(keys, sizes)).max() > 1)
        return len(self.groups("step", "worker", "name")[1]) < len(self)

    def averaged(self) -> Rows:
        """One row for each step, worker and name, whose `mean` covers any repeats, and is NaN if
        an element is not finite."""
        rows = self.merged("step", "worker", "name") if self.may_repeat() else self
        return rows.replacing({"mean": np.where(rows.nonfinite() > 0, np.nan, rows["mean"])})

    def latest(self) -> Rows:
        """Keeps only the last row where a worker repeats a name within a step."""
        return self.last_of_each("step", "worker", "name") if self.may_repeat() else self

    def unreplaced(self) -> Rows:
        """The rows that answer for their steps: each micro-batch's loss, input and output, and the
        last row of anything else. The column "turn" counts a name's rows back from the last.

        What the script saved is never replaced in a step in which it held NaN or Inf, since its
        later rows, unlike a gradient's, need not show that.
        """
        if not self.may_repeat():
            return self.replacing({"turn": np.zeros(len(self), np.int64)})
        group, last = self.groups("step", "worker", "name")
        was_spoilt = (np.bincount(group, self.nonfinite()) > 0)[group]
        stays = self.where(self.source.describes_batch)
        stays |= was_spoilt & self.of_kind(*HAND_SAVED_KINDS)
        stays &= (np.bincount(group, ~self["counted"]) == 0)[group]
        stays[last] = True
        rows, group = self.take(stays), group[stays]
        places = np.argsort(np.argsort(group, kind="stable"))
        return rows.replacing({"turn": np.cumsum(np.bincount(group))[group] - 1 - places})

    def merged(self, *columns: str) -> Rows:
        """One row for each group that agrees in `columns`: its last, with the statistics of all
        their elements."""
        group, last = self.groups(*columns)
        if len(last) == len(self):
            return self
        order, sizes = np.argsort(group, kind="stable"), np.bincount(group)
        merged = _shards.merged({c: self[c][order] for c in _shards.MERGED_COLUMNS}, group[order])
        merged = {c: np.where(sizes > 1, column, self[c][last]) for c, column in merged.items()}
        merged["rows"] = np.bincount(group, self["rows"]).astype(np.int64)
        return self.take(last).replacing(merged)

    def pooled(self) -> Rows:
        """One row for each step, worker and name, which covers all of the step's micro-batches."""
        return self.unreplaced().merged("step", "worker", "name") if self.may_repeat() else self

    def whole(self) -> Rows:
        """As `pooled`, with whatever shards there are of each tensor merged into one row."""
        if not self["part"].any():
            return self.pooled()
        return self.unreplaced()._joined().merged("step", "name", "owner")

    def _joined(self) -> Rows:
        """Merges the shards of each turn. The column "owner" is 0 for them, and else the worker."""
        rows = self.replacing({"owner": np.where(self["part"] > 0, 0, self["worker"])})
        tensor = "step", "name", "turn", "owner", "whole_shape"
        # Replicas count once. `numel` tells an empty shard from another at the same offsets.
        rows = rows.last_of_each(*tensor, "part", "numel").merged(*tensor)
        return rows.replacing({"worker": np.where(rows["rows"] > 1, 0, rows["worker"])})

    def lacking_shards(self) -> Rows:
        """One row for each sharded tensor of which some elements are in no row."""
        rows = self.take(self["part"] > 0).whole()
        sizes = rows.map("whole_shape", lambda shape: math.prod(map(int, shape.split())), int)
        return rows.take(rows["numel"] < sizes)

    def answers(self, step_column: str, joins: bool) -> Rows:
        """For each step and name, the row that `Tensor` answers with, in the order of the steps.

        That is the pooled row of the first worker in alphabetical order. With `joins`, shards that
        cover their tensor become one row that is no shard; if some are missing, a shard remains.
        """
        attempts = {id: at for at, id in enumerate(self.source.reader.roster.writers)}
        writers = self.map("writer", attempts.get, int)
        rows = self.sorted(self[step_column], -self.ranks("worker"), writers, self["seq"])
        first = rows.pooled().last_of_each(step_column, "name")
        if not (joins and first["part"].any()):
            return first
        turns = rows.unreplaced()._joined()
        sizes = turns.map("whole_shape", lambda shape: math.prod(map(int, shape.split())), int)
        group = turns.groups("step", "name", "owner")[0]
        lacking = np.bincount(group, turns["numel"] != sizes) > 0
        whole = turns.merged("step", "name", "owner").replacing({"lacking": lacking})
        whole = whole.last_of_each(step_column, "name")  # which lines up with `first`
        covered = (first["part"] > 0) & ~whole["lacking"]
        columns = {
            c: np.where(covered, whole[c], first[c]) for c in (*_shards.MERGED_COLUMNS, "rows")
        }
        columns.update({c: np.where(covered, 0, first[c]) for c in ("worker", "part")})
        return first.replacing(columns)
