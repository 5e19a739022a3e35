"""A first pass over a run: which series it has, in which order, and at which steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tevent._store.read.reader import RunReader
from tevent.analysis._order import rank_order
from tevent.analysis._rows import Labels, counts, scan
from tevent.config import _naming
from tevent.trials._index import Integers

KEY_COLUMNS = ("name", "mode")


@dataclass
class Series:
    """The rows of one name in one mode, from every worker."""

    name: str
    mode: str
    kind: str
    is_loss: bool
    is_chosen: bool
    rows: int = 0
    first: tuple[float, ...] = (np.inf,)
    """The step, rank and `seq` of its first row, which place it in the order of execution."""

    @property
    def is_curve(self) -> bool:
        """Losses and scalars, which are few and get more detail."""
        return self.is_loss or self.kind == "scalar"


class Catalog:
    def __init__(self, reader: RunReader, is_chosen: Callable[[str], bool]) -> None:
        self._is_chosen = is_chosen
        self._numbers: dict[tuple[str, str], int] = {}
        self._workers = sorted(
            {w.start.worker for w in reader.roster.writers.values()}, key=rank_order
        )
        self.series: list[Series] = []
        steps: dict[bool, set[int]] = {True: set(), False: set()}
        for table in scan(reader, [*KEY_COLUMNS, "step", "worker", "seq"]):
            distinct, codes = self._add(table)
            for is_curve, seen in steps.items():
                rows = np.array([s.is_chosen and s.is_curve == is_curve for s in distinct])[codes]
                seen.update(table["step"].filter(rows).unique().to_pylist())
        self.steps = {key: np.array(sorted(seen), np.int64) for key, seen in steps.items()}
        """Those that hold a curve (True), and those that hold another tensor."""

    def numbers(self, table: pa.Table) -> tuple[Integers, Integers]:
        """The index in `series` of the table's distinct series, and each row's among those."""
        name, mode = (Labels(table[column]) for column in KEY_COLUMNS)
        keys = name.codes * len(mode.distinct) + mode.codes
        a_row = np.full(len(name.distinct) * len(mode.distinct), -1)
        a_row[keys] = np.arange(len(keys))
        present = a_row >= 0
        numbers = []
        keyed = itertools.compress(
            itertools.product(name.distinct, mode.distinct), present.tolist()
        )
        for key, row in zip(keyed, a_row[present].tolist(), strict=True):
            if key not in self._numbers:
                self._numbers[key] = len(self.series)
                self.series.append(self._new(*key, table["kind"][row].as_py()))
            numbers.append(self._numbers[key])
        return np.array(numbers), (np.cumsum(present) - 1)[keys]

    def _new(self, name: str, mode: str, kind: str) -> Series:
        is_loss = _naming.is_loss(name, kind)
        if kind == "custom":
            kind = "loss" if is_loss else "gradient" if _naming.names_a_gradient(name) else kind
        return Series(name, mode, kind, is_loss, is_loss or self._is_chosen(name))

    def _add(self, table: pa.Table) -> tuple[list[Series], Integers]:
        numbers, codes = self.numbers(table)
        distinct = [self.series[number] for number in numbers]
        for series, rows in zip(distinct, np.bincount(codes).tolist(), strict=True):
            series.rows += rows
        if counts(table, "step").min() <= max(series.first[0] for series in distinct):
            self._place(table, distinct, codes)
        return distinct, codes

    def _place(self, table: pa.Table, distinct: list[Series], codes: Integers) -> None:
        workers = Labels(table["worker"])
        ranks = np.array(list(map(self._workers.index, workers.distinct)))[workers.codes]
        leading, firsts = np.ones(len(codes), bool), []
        for key in (counts(table, "step"), ranks, counts(table, "seq")):
            least = np.full(len(distinct), np.iinfo(np.int64).max)
            np.minimum.at(least, codes[leading], key[leading])
            leading &= key == least[codes]
            firsts.append(least.tolist())
        for series, *first in zip(distinct, *firsts, strict=True):
            series.first = min(series.first, tuple(first))
