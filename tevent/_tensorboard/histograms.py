"""Histograms of a row's finite values, from the values or from the stored counts."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto

from tevent._core.scan import widen

BUCKETS = 64
_BLOCK_ELEMENTS = 1 << 16
_EXPONENT_BIAS = 1075  # of the `histogram` column's keys


def _histogram(
    row: Mapping[str, Any], right_edges: Sequence[float], counts: Sequence[int]
) -> HistogramProto:
    number = sum(counts)
    return HistogramProto(
        min=row["min"],
        max=row["max"],
        num=number,
        sum=math.nan if row["mean"] is None else row["mean"] * number,  # a non-finite loss has none
        sum_squares=row["l2"] * row["l2"],
        bucket_limit=right_edges,
        bucket=counts,
    )


def from_values(row: Mapping[str, Any], arrays: Iterable[NDArray[Any]]) -> HistogramProto:
    """A histogram of all the arrays, with buckets of one width from `min` to `max`."""
    low, high, shares = row["min"], row["max"], np.arange(1, BUCKETS) / BUCKETS
    # This form avoids high - low, which may overflow.
    inner = np.unique(low * (1 - shares) + high * shares)
    inner = inner[(low < inner) & (inner < high)]
    edges = np.array([-sys.float_info.max, *inner, sys.float_info.max])
    counts = np.zeros(len(inner) + 1, np.int64)
    for flat in (array.reshape(-1) for array in arrays):
        for at in range(0, flat.size, _BLOCK_ELEMENTS):
            counts += np.histogram(widen(flat[at : at + _BLOCK_ELEMENTS]), edges)[0]
    return _histogram(row, [*inner.tolist(), high], counts.tolist())


def _bounds(key: int) -> tuple[float, float]:
    if key == 0:
        return 0.0, 0.0
    nearer = math.ldexp(1.0, abs(key) - _EXPONENT_BIAS)
    return (nearer, 2 * nearer) if key > 0 else (-2 * nearer, -nearer)


def from_counts(row: Mapping[str, Any], parts: Iterable[Mapping[str, Any]]) -> HistogramProto:
    """A histogram with a bucket for each power of two, and an empty one for each gap."""
    totals: Counter[int] = Counter()
    for part in parts:
        totals.update(dict(part["histogram"]))
    right_edges: list[float] = []
    counts: list[int] = []
    for key, count in sorted(totals.items()):
        left, right = _bounds(key)
        if right_edges and left > right_edges[-1]:
            right_edges.append(left)
            counts.append(0)
        right_edges.append(min(right, row["max"]))
        counts.append(count)
    return _histogram(row, right_edges, counts)
