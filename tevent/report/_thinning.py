"""Folds a run's rows into cells, each one series over a span of steps. A cell keeps the extremes of
its points and never averages them, so no spike, dip or NaN is lost."""

from __future__ import annotations

import base64
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent.report._catalog import Catalog
from tevent.trials._fold import NEVER
from tevent.trials._reductions import Floats
from tevent.trials._rows import NONFINITE_COUNTS, Integers, Rows

CELL_BYTES = (8 + 6 * 4 + 2) * 4 / 3  # in base64
_SERIES_BYTES = 110  # of JSON, besides its name and layer
_MOST_SPANS, _MOST_CURVE_SPANS, _CURVE_DETAIL = 1000, 2000, 10
_MOST_CELLS_IN_MEMORY = 1 << 20


def spans_within(catalogs: Sequence[Catalog], budget: float) -> int:
    """The most spans of steps for which all the runs' cells fit in `budget` bytes; at least 1."""
    series = [(s, catalog) for catalog in catalogs for s in catalog.series]
    budget -= sum(
        _SERIES_BYTES + 2 * len(ascii([s.name, s.layer, s.layer_type])) for s, _ in series
    )
    lengths = [(min(s.rows, len(catalog.steps[s.curve])), s.curve) for s, catalog in series]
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
    """Cuts the recorded steps into at most `most` spans, each with the same number of them."""

    def __init__(self, steps: Integers, most: int) -> None:
        stride = math.ceil(len(steps) / most) or 1
        starts = np.arange(0, len(steps), stride)
        self.first: Integers = steps[starts]
        self.last: Integers = steps[np.minimum(starts + stride, len(steps)) - 1]

    def index(self, steps: Integers) -> Integers:
        return np.searchsorted(self.first, steps, "right") - 1


class Cells:
    """The cells of one run. `masks` names the tensors whose -inf is deliberate, and not marked."""

    def __init__(self, catalog: Catalog, spans: int, masks: Collection[str]) -> None:
        self._series, self._masks = catalog.series, masks
        self._spans = {
            True: _Spans(catalog.steps[True], _curve_spans(spans)),
            False: _Spans(catalog.steps[False], spans),
        }
        count = max((series.number + 1 for series in catalog.series), default=0)
        lengths, self._curves = np.zeros((2, count), np.int64)
        for series in catalog.series:
            lengths[series.number] = len(self._spans[series.curve].first)
            self._curves[series.number] = series.curve
        self._starts = np.append(0, np.cumsum(lengths))
        size = self._starts[-1]
        self._lows = {name: np.full(size, np.nan) for name in ("rms", "mean", "min")}
        self._highs = {name: np.full(size, np.nan) for name in ("rms", "mean", "max", "zeros")}
        self._marks = np.zeros(size, np.uint8)
        self._peak, self._peak_step = np.full(size, -1.0), np.full(size, NEVER)
        columns = ["numel", "zero_count", "mean", "std", "min", "max", *NONFINITE_COUNTS]
        for rows in catalog.points(columns):
            self._add(rows)

    def _add(self, rows: Rows) -> None:
        steps, series = rows["place"], rows["series"]
        span = np.where(self._curves[series], *(self._spans[c].index(steps) for c in (True, False)))
        cells = self._starts[series] + span

        rms, zeros = np.hypot(rows["mean"], rows["std"]), rows["zero_count"]
        rows = rows.replacing({"rms": rms, "zeros": zeros / np.maximum(rows["numel"], 1)})
        for extremes, fold in ((self._lows, np.fmin), (self._highs, np.fmax)):
            for name, folded in extremes.items():
                fold.at(folded, cells, rows[name])

        nans, highs, lows = (rows[column] > 0 for column in NONFINITE_COUNTS)
        lows &= ~rows.map("name", self._masks.__contains__)
        for bit, marked in enumerate((nans, highs, lows)):
            self._marks[cells[marked]] |= 1 << bit
        self._place_peaks(cells, steps, np.where(nans | highs | lows, np.inf, rms))

    def _place_peaks(self, cells: Integers, steps: Integers, heights: Floats) -> None:
        """A cell is drawn at its first non-finite step, or else at that of its largest RMS."""
        before = self._peak[cells]
        np.fmax.at(self._peak, cells, heights)
        peaks = self._peak[cells]
        self._peak_step[cells[peaks > before]] = NEVER
        np.minimum.at(self._peak_step, cells[heights == peaks], steps[heights == peaks])

    def document(self) -> dict[str, Any]:
        """What data.js decodes: the series in order of execution, and the cells that are filled."""
        filled = self._peak_step != NEVER
        offsets = np.append(0, np.cumsum(filled))[self._starts].tolist()
        listed = [
            {"name": s.name, "mode": s.mode, "kind": s.kind, "loss": s.loss, "curve": s.curve}
            | {"layer": s.layer, "layerType": s.layer_type}
            | {"from": offsets[s.number], "to": offsets[s.number + 1]}
            for s in self._series
            if offsets[s.number] < offsets[s.number + 1]
        ]
        drawn = {entry["name"] for entry in listed}
        numbers = {
            f"{name}{side}": _text(_upper_halves(values[filled]))
            for side, extremes in (("Low", self._lows), ("High", self._highs))
            for name, values in extremes.items()
            if name != "zeros"
        }
        # In half per cents, rounded so that 100% means all zeros, and 0% means none.
        zeros = self._highs["zeros"][filled]
        halves = np.clip(np.rint(zeros * 200), zeros > 0, 200 - (zeros < 1))
        return {
            "series": listed,
            "undrawn": len({s.name for s in self._series} - drawn),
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
    """The upper four bytes of each float64. They keep six digits, and the whole range, which an
    exploding tensor may need."""
    bits = values.view(np.uint64)
    rounded = np.where(np.abs(values) < 1e308, bits + np.uint64(1 << 31), bits)
    return (rounded >> np.uint64(32)).astype("<u4")


def _text(values: NDArray[Any]) -> str:
    return base64.b64encode(values.tobytes()).decode()
