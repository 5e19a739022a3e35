"""Brings a writer's summary up to date, from the files that it does not describe yet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS, STATE
from tevent._store.parquet.event_files import read_pieces
from tevent._store.read.catalog import cover, list_event_files
from tevent._store.read.summaries import (
    CELL,
    MODES,
    NEVER,
    Integers,
    Summary,
    greatest_of_each,
    identity,
    is_worth_summarising,
    list_summaries,
    packed,
    read_summaries,
    summary_path,
)

_MOST_WINDOWS = 64
_MOST_CELLS = 1 << 19  # this runs in the training process, whose names may be without end
_PIECE_ROWS = 1 << 16
_LABELS = ("name", "kind", "mode")
_NONFINITE = ("nan_count", "posinf_count", "neginf_count")
_NUMBERS = ("step", "mode_step", "train_step", "numel", "mean", "abs_mean", *_NONFINITE)
_COLUMNS = (*_LABELS, *_NUMBERS)
_FOLDS = {
    **dict.fromkeys(("rows", "count", "total"), np.add),
    "last": np.maximum,
    "first_nonfinite": np.minimum,
    "low": np.fmin,
    "high": np.fmax,
}


def _numbers(column: pa.ChunkedArray, dtype: Any, null: float = 0) -> NDArray[Any]:
    """The column, with `null` for its nulls. Arrow's own ways would import pandas."""
    array = column.combine_chunks()
    validity, data = array.buffers()
    values = np.frombuffer(data, dtype, array.offset + len(array))
    if array.null_count:
        bits = np.unpackbits(
            np.frombuffer(validity, np.uint8), count=len(values), bitorder="little"
        )
        values = np.where(bits, values, null)
    return values[array.offset :]


def _folded(cells: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """One cell for each label and window."""
    windows = cells["window"] - cells["window"].min(initial=NEVER)
    keys = cells["label"] * (windows.max(initial=0) + 1) + windows
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    folded = np.empty(len(starts), CELL)
    for name in ("label", "window"):
        folded[name] = cells[name][order[starts]]
    with np.errstate(all="ignore"):
        for name, fold in _FOLDS.items() if len(starts) else ():
            folded[name] = fold.reduceat(cells[name][order], starts)
    return folded


class _Builder:
    """Starts from what an earlier summary says of the steps before `until`, a window's first."""

    def __init__(self, earlier: Summary, until: float) -> None:
        self._labels = {label: at for at, label in enumerate(earlier.labels or ())}
        self._has_cells, self._shift = earlier.labels is not None, earlier.shift
        self._cells, self._steps = [earlier.unpacked_cells()], list(earlier.steps)
        self._places = [np.empty((4, 0), np.int64)]
        if until < math.inf:
            self._cells = [(cells := self._cells[0])[cells["last"] < until]]
            self._steps, self._places = [], [(held := earlier.places())[:, held[0] < until]]
        self._first = int(self._cells[0]["last"].min(initial=NEVER))

    def add(self, table: pa.Table, since: float) -> tuple[int, int]:
        """Takes the rows from that step on. Returns the first and last step of all of them."""
        columns = {c: _numbers(table[c], np.int64, -1) for c in ("step", "mode_step", "train_step")}
        labels, codes = self._encoded(table)
        steps = columns["step"]
        modes = np.array([MODES.index(mode) for _, _, mode in labels])[codes]
        is_tensor = np.array([kind != STATE for _, kind, _ in labels])[codes] & (steps >= since)
        places = np.stack([steps, modes, columns["mode_step"], columns["train_step"]])
        self._places.append(greatest_of_each(places if is_tensor.all() else places[:, is_tensor]))
        if self._has_cells:
            numbers = [self._labels.setdefault(label, len(self._labels)) for label in labels]
            self._add_cells(table, np.array(numbers)[codes], steps, since)
        return int(steps.min()), int(steps.max())

    @staticmethod
    def _encoded(table: pa.Table) -> tuple[list[Any], Integers]:
        """The distinct labels, and each row's number among them."""
        keys, texts = np.zeros(len(table), np.int64), []
        for column in _LABELS:
            encoded = table[column].dictionary_encode().combine_chunks()
            texts.append(encoded.dictionary.to_pylist())
            keys = keys * len(texts[-1]) + _numbers(pa.chunked_array([encoded.indices]), np.int32)
        distinct = np.flatnonzero(np.bincount(keys))
        places = zip(texts, np.unravel_index(distinct, list(map(len, texts))), strict=True)
        labels = zip(*([own[i] for i in at.tolist()] for own, at in places), strict=True)
        return list(labels), np.searchsorted(distinct, keys)

    def _add_cells(self, table: pa.Table, labels: Integers, steps: Integers, since: float) -> None:
        self._first = min(self._first, int(steps.min()))
        while (steps.max() >> self._shift) - (self._first >> self._shift) >= _MOST_WINDOWS:
            self._shift += 1
        mean, abs_mean = (_numbers(table[c], np.float64, np.nan) for c in ("mean", "abs_mean"))
        values = np.where(_numbers(table["numel"], np.int64) == 1, mean, abs_mean)
        is_spoilt = sum(_numbers(table[column], np.int64) for column in _NONFINITE) > 0
        counts = np.isfinite(values) & ~is_spoilt
        rows = {
            "label": labels,
            "window": steps >> self._shift,
            "last": steps,
            "rows": np.ones_like(steps),
            "count": counts.astype(np.int64),
            **dict.fromkeys(("low", "high"), np.where(counts, values, np.nan)),
            "total": np.where(counts, values, 0.0),
            "first_nonfinite": np.where(is_spoilt, steps, NEVER),
        }
        if steps.min() < since:
            rows = {name: column[steps >= since] for name, column in rows.items()}
        self._cells.append(_folded(rows))
        if sum(map(len, self._cells[1:])) > max(len(self._cells[0]), _PIECE_ROWS):
            self._fold()

    def _fold(self) -> None:
        cells = np.concatenate(self._cells)
        cells["window"] = cells["last"] >> self._shift
        self._cells = [_folded({name: cells[name] for name in CELL.fields or ()})]
        self._has_cells &= len(self._cells[0]) <= _MOST_CELLS

    def summary(self, files: list[list[int]]) -> Summary:
        self._fold()
        places = np.diff(greatest_of_each(np.hstack(self._places)), prepend=0)
        known = packed(np.array(files, "<i8")), [*self._steps, packed(places.astype("<i8"))]
        if not self._has_cells:
            return Summary(*known, labels=None)
        return Summary(*known, list(self._labels), self._shift, packed(self._cells[0]))


def summarise(folder: RunFolder, writer: str, is_called_off: Callable[[], bool] = bool) -> None:
    """Stores a new summary of one writer's files, unless the last is still good enough.

    It raises if a file moves meanwhile or is damaged, and makes one try at writing.
    """
    files = cover(sizes := list_event_files(folder, [EVENTS], [writer]))
    if not is_worth_summarising(files):
        return
    stored = list_summaries(folder, [writer]).get(writer, [])
    newest = {writer: summary_path(writer, *stored[0])} if stored else {}
    earlier = read_summaries(folder, newest).get(writer, Summary())
    unchanged = earlier.count_unchanged(files, sizes)
    listed, gone = earlier.listed[:unchanged].tolist(), earlier.listed[unchanged:]
    if not len(gone) and not is_worth_summarising(files[unchanged:]):
        return
    # A window that held rows of a file that has gone is counted again.
    until = int(gone[:, 4].min()) >> earlier.shift << earlier.shift if len(gone) else math.inf
    builder = _Builder(earlier if unchanged else Summary(), until)
    for at, file in enumerate(files):
        if at >= unchanged or listed[at][5] >= until:
            since = until if at < unchanged else 0
            bounds = [(NEVER, -1)]
            for piece in read_pieces(folder, file, sizes[file], _COLUMNS):
                if is_called_off():
                    return
                bounds.append(builder.add(piece, since))
            listed[at : at + 1] = [[*identity(file, sizes[file]), *_hull(bounds)]]

    number = stored[0][0] + 1 if stored else 0
    path = summary_path(writer, number, files[-1].last_seq)
    folder.publish(path, records.encode(builder.summary(listed)))
    # The last one stays for readers that have yet to see the newest files.
    folder.remove(summary_path(writer, *name) for name in stored[1:])


def _hull(bounds: Iterable[tuple[int, int]]) -> tuple[int, int]:
    firsts, lasts = zip(*bounds, strict=True)
    return min(firsts), max(lasts)
