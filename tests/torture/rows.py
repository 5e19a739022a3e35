"""What the jobs record, and how it is read back: by a trial, and as plain Parquet."""

import collections
import contextlib
import functools
import os
import threading
import warnings
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tevent.exceptions import TeventWarning

NAMES = ("small", "large", "unchanging", "single", "last")
COLUMNS = ["min", "step", "name", "digest"]

_listeners = threading.local()


class Row(NamedTuple):
    life: int
    """Counts the jobs of a run. It is stored as the tensor's minimum."""
    step: int
    name: str


def content(row):
    step = 0 if row.name == "unchanging" else row.step
    sizes = {"large": 2000 if step % 16 else 300_000, "unchanging": 3000, "single": 1}
    size = sizes.get(row.name, 8)
    values = np.random.default_rng([row.life, step, NAMES.index(row.name)]).random(size, np.float32)
    values[0] = 0
    if has_nan(row):
        values[1] = np.nan
    return values + row.life


def has_nan(row):
    return row.name == "small" and row.step % 5 == 3


def is_value_of(row, value):
    return np.array_equal(value, content(row), equal_nan=True)


def nth_row(life, first_step, index):
    return Row(life, first_step + index // len(NAMES), NAMES[index % len(NAMES)])


@functools.cache
def _digest(row):
    return xxhash.xxh3_64_intdigest(content(row))


def some(rows):
    return f"{len(rows)}, such as {[tuple(row) for row in sorted(rows)[:6]]}"


def checked_rows(tables, source):
    """The set of their rows, each of which must be right and come once."""
    counts = collections.Counter()
    for table in tables:
        for life, step, name, digest in zip(
            *table.select(COLUMNS).to_pydict().values(), strict=True
        ):
            row = Row(int(life), step, name)
            assert digest % 2**64 == _digest(row), f"{source} shows a wrong digest for {row}"
            counts[row] += 1
    doubled = [row for row, count in counts.items() if count > 1]
    assert not doubled, f"{source} shows rows twice: {some(doubled)}"
    return set(counts)


def plain_table(fs, path, columns=COLUMNS):
    return pq.ParquetFile(pa.BufferReader(fs.cat_file(path))).read(columns, use_threads=False)


def gaps(rows, steps):
    """The rows that are lacking from a listed step, or from between two rows of their life."""
    lives = {(row.step, row.name): row.life for row in rows}
    assert len(lives) == len(rows), "the trial shows two attempts at one step"
    lacking = {Row(-1, s, name) for s in steps for name in NAMES if (s, name) not in lives}
    for life in {row.life for row in rows}:
        places = {r.step * len(NAMES) + NAMES.index(r.name) for r in rows if r.life == life}
        span = range(min(places) - min(places) % len(NAMES), max(places))
        lacking |= {nth_row(life, 0, place) for place in span if place not in places}
    return lacking


def hear_warnings_by_thread():
    """Python's own way of catching warnings does not tell threads apart."""
    show = warnings.showwarning

    def tell(message, category, *arguments):
        if issubclass(category, TeventWarning) and hasattr(_listeners, "heard"):
            _listeners.heard.append(str(message))
        else:
            show(message, category, *arguments)

    warnings.simplefilter("always", TeventWarning)
    warnings.showwarning = tell


def of_losses(messages):
    """Without those that only say that files wait in the spool."""
    return [message for message in messages if os.environ["TEVENT_SPOOL_DIR"] not in message]


@contextlib.contextmanager
def warnings_heard():
    _listeners.heard = heard = []
    try:
        yield heard
    finally:
        del _listeners.heard
