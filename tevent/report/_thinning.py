"""Folds a run's rows into cells, each one series over a span of steps. A cell keeps extremes and
never averages, so no spike, dip or NaN is lost."""

from __future__ import annotations

import base64
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._store.read.reader import RunReader
from tevent.analysis._rows import counts, floats, scan
from tevent.report._catalog import KEY_COLUMNS, Catalog
from tevent.trials._imported import NONFINITE_COUNTS
from tevent.trials._index import Integers
from tevent.trials._reductions import Floats

CELL_BYTES = (8 + 6 * 4 + 2) * 4 / 3  # in base64
_SERIES_BYTES = 90  # of JSON, besides its name
_MOST_SPANS, _MOST_CURVE_SPANS, _CURVE_DETAIL = 1000, 2000, 10
_MOST_CELLS_IN_MEMORY = 1 << 20
_NEVER = np.iinfo(np.int64).max


def spans_within(catalogs: Sequence[Catalog], budget: float) -> int:
    """The most spans of steps for which all the runs' cells fit in `budget` bytes; at least 1."""
    series = [(s, catalog) for catalog in catalogs for s in catalog.series if s.is_chosen]
    budget -= sum(_SERIES_BYTES + 2 * len(ascii(s.name)) for s, _ in series)
    lengths = [(min(s.rows, len(catalog.steps[s.is_curve])), s.is_curve) for s, catalog in series]
    # A span's first and last step take no more room than a cell.
    lengths += [(len(steps), curve) for c in catalogs for curve, steps in c.steps.items()]
    most, curves = map(np.array, zip(*lengths, strict=True))
    for spans in range(min(_MOST_SPANS, _MOST_CELLS_IN_MEMORY // (len(series) or 1)), 1, -1):
        cells = np.minimum(most, np.where(curves, _curve_spans(spans), spans)).sum()
        if cells * CELL_BYTES <= budget:
            return spans
    return 1


def _curve_spans(spans: int) -> int:
    return min(_CURVE_DETAIL * spans, _MOST_CURVE_SPANS)


class _Spans:
    """Each holds the same number of recorded steps."""

    def __init__(self, steps: Integers, most: int) -> None:
        stride = math.ceil(len(steps) / most) or 1
        self.first: Integers = steps[::stride]
        self.last: Integers = steps[
            np.minimum(np.arange(0, len(steps), stride) + stride, len(steps)) - 1
        ]

    def index(self, steps: Integers) -> Integers:
        return np.searchsorted(self.first, steps, "right") - 1


class Cells:
    """`masks` names the tensors whose -inf is deliberate, and is not marked."""

    def __init__(
        self, reader: RunReader, catalog: Catalog, spans: int, masks: Collection[str]
    ) -> None:
        self._catalog = catalog
        self._spans = {
            True: _Spans(catalog.steps[True], _curve_spans(spans)),
            False: _Spans(catalog.steps[False], spans),
        }
        series = catalog.series
        self._chosen = np.array([s.is_chosen for s in series], bool)
        self._curves = np.array([s.is_curve for s in series], bool)
        self._masks = np.array([s.name in masks for s in series], bool)
        lengths = [len(self._spans[s.is_curve].first) * s.is_chosen for s in series]
        self._starts = np.cumsum([0, *lengths])
        size = self._starts[-1]
        self._lows = {name: np.full(size, np.nan) for name in ("rms", "mean", "min")}
        self._highs = {name: np.full(size, np.nan) for name in ("rms", "mean", "max", "zeros")}
        self._marks = np.zeros(size, np.uint8)
        self._peak, self._peak_step = np.full(size, -1.0), np.full(size, _NEVER)
        columns = ["step", "numel", "zero_count", "mean", "std", "min", "max", *NONFINITE_COUNTS]
        for table in scan(reader, [*KEY_COLUMNS, *columns]):
            self._add(table)

    def _add(self, table: pa.Table) -> None:
        numbers, codes = self._catalog.numbers(table)
        series = numbers[codes]
        if not (chosen := self._chosen[series]).all():
            table, series = table.filter(chosen), series[chosen]
        steps = counts(table, "step")
        span = np.where(self._curves[series], *(self._spans[c].index(steps) for c in (True, False)))
        cells = self._starts[series] + span

        values = {name: floats(table, name) for name in ("mean", "min", "max")}
        values["rms"] = np.hypot(values["mean"], floats(table, "std"))
        values["zeros"] = counts(table, "zero_count") / np.maximum(counts(table, "numel"), 1)
        for extremes, fold in ((self._lows, np.fmin), (self._highs, np.fmax)):
            for name, folded in extremes.items():
                fold.at(folded, cells, values[name])

        nans, highs, lows = (counts(table, column) > 0 for column in NONFINITE_COUNTS)
        lows &= ~self._masks[series]
        for bit, rows in enumerate((nans, highs, lows)):
            self._marks[cells[rows]] |= 1 << bit
        self._place_peaks(cells, steps, np.where(nans | highs | lows, np.inf, values["rms"]))

    def _place_peaks(self, cells: Integers, steps: Integers, heights: Floats) -> None:
        """A cell is drawn at its first non-finite step, or else at that of its largest RMS."""
        before = self._peak[cells]
        np.fmax.at(self._peak, cells, heights)
        peaks = self._peak[cells]
        self._peak_step[cells[peaks > before]] = _NEVER
        np.minimum.at(self._peak_step, cells[heights == peaks], steps[heights == peaks])

    def document(self) -> dict[str, Any]:
        """The series in order of execution. Each has a run of the cells, without its empty ones."""
        filled = self._peak_step != _NEVER
        offsets = np.append(0, np.cumsum(filled))[self._starts].tolist()
        listed = [
            {"name": s.name, "mode": s.mode, "kind": s.kind, "loss": s.is_loss}
            | {"curve": s.is_curve, "from": offsets[at], "to": offsets[at + 1]}
            for at, s in sorted(enumerate(self._catalog.series), key=lambda entry: entry[1].first)
            if offsets[at] < offsets[at + 1]
        ]
        drawn = {entry["name"] for entry in listed}
        numbers = {
            f"{name}{side}": _text(_upper_halves(values[filled]))
            for side, extremes in (("Low", self._lows), ("High", self._highs))
            for name, values in extremes.items()
            if name != "zeros"
        }
        # Half per cents. Only a tensor of nothing but zeros reaches 100, and only one without 0.
        zeros = self._highs["zeros"][filled]
        halves = np.clip(np.rint(zeros * 200), zeros > 0, 200 - (zeros < 1))
        return {
            "series": listed,
            "undrawn": len({s.name for s in self._catalog.series if s.is_chosen} - drawn),
            "spans": {
                label: {"first": spans.first.tolist(), "last": spans.last.tolist()}
                for label, spans in zip(("curves", "tensors"), self._spans.values(), strict=True)
            },
            "numbers": numbers,
            "steps": _text(self._peak_step[filled].astype("<f8")),
            "marks": _text(self._marks[filled]),
            "zeros": _text(halves.astype(np.uint8)),
        }


def _upper_halves(values: Floats) -> NDArray[np.uint32]:
    """Six digits and all of float64's range, which an exploding tensor may need, in four bytes."""
    bits = values.view(np.uint64)
    rounded = np.where(np.abs(values) < 1e308, bits + np.uint64(1 << 31), bits)
    return (rounded >> np.uint64(32)).astype("<u4")


def _text(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()
