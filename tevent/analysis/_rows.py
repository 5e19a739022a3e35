"""Reads a run's rows in pieces of bounded size, as NumPy arrays."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._store.format import CAPTURE, EVENTS_SCHEMA
from tevent._store.read.reader import ALL_STEPS, RunReader
from tevent.trials import Trial
from tevent.trials._imported import Flags
from tevent.trials._index import Integers
from tevent.trials._reductions import Floats
from tevent.trials.trial import run_of

WINDOW_ROWS = 1 << 18


def snapshot(trial: Trial) -> RunReader:
    """The run as it is now. It stays so until the trial is next queried."""
    return run_of(trial).refresh().reader


class Labels:
    """A column of few distinct strings: row i holds `distinct[codes[i]]`."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        encoded = column.combine_chunks().dictionary_encode()
        self.distinct: list[str] = encoded.dictionary.to_pylist()
        self.codes: Integers = encoded.indices.to_numpy().astype(np.int64)

    def where(self, test: Callable[[str], bool]) -> Flags:
        return np.fromiter(map(test, self.distinct), bool, len(self.distinct))[self.codes]

    def among(self, *labels: str) -> Flags:
        return self.where(labels.__contains__)


def counts(table: pa.Table, column: str) -> Integers:
    """0 for null."""
    values = table[column]
    return np.asarray((values.fill_null(0) if values.null_count else values).to_numpy(), np.int64)


def floats(table: pa.Table, column: str) -> Floats:
    """NaN for null."""
    return np.asarray(table[column].to_numpy(), np.float64)


def without_captures(table: pa.Table) -> pa.Table:
    """A capture copies what other rows have already described."""
    captures = pc.equal(table["kind"], CAPTURE)
    return table.filter(pc.invert(captures)) if pc.any(captures).as_py() else table


def with_names(table: pa.Table, is_chosen: Callable[[str], bool]) -> pa.Table:
    chosen = Labels(table["name"]).where(is_chosen)
    return table if chosen.all() else table.filter(chosen)


def scan(
    reader: RunReader, columns: Sequence[str], steps: tuple[float, float] = ALL_STEPS
) -> Iterator[pa.Table]:
    """In no set order, with `kind`, without captures, and never empty."""
    for table in map(without_captures, reader.scan(["kind", *columns], steps=steps)):
        if table.num_rows:
            yield table


def rows_between(
    reader: RunReader, columns: Sequence[str], steps: tuple[float, float] = ALL_STEPS
) -> pa.Table:
    """With `kind`, and without captures. Both ends of `steps` are included."""
    return without_captures(reader.table(["kind", *columns], steps=steps))


def stretches(reader: RunReader) -> list[tuple[float, float]]:
    """The ranges of steps between the seams, with both ends included."""
    edges = [0, *reader.roster.seams(), math.inf]
    return [(first, end - 1) for first, end in itertools.pairwise(edges)]


def lost_rows(reader: RunReader) -> list[str]:
    """A sentence for each thing that was dropped, is missing or cannot be read. It reads every
    column, since damage shows only when it is met."""
    for _ in reader.scan(EVENTS_SCHEMA.names):
        pass
    return reader.losses


def step_windows(readers: Iterable[RunReader]) -> Iterator[tuple[int, int]]:
    """Ranges of whole steps, in order, in which the runs together hold about WINDOW_ROWS rows."""
    rows: Counter[int] = Counter()
    for reader in readers:
        for table in reader.scan(["step"]):
            steps, sizes = np.unique(table["step"].to_numpy(), return_counts=True)
            rows.update(dict(zip(steps.tolist(), sizes.tolist(), strict=True)))
    first, held = 0, 0
    for step in sorted(rows):
        held += rows[step]
        if held >= WINDOW_ROWS:
            yield first, step
            first, held = step + 1, 0
    if held:
        yield first, max(rows)
