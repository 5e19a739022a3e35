"""Pairs the rows of two runs, and says which pairs differ."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent.analysis._rows import Labels, counts, floats
from tevent.trials._imported import NONFINITE_COUNTS, Flags
from tevent.trials._index import Integers

# Each statistic, and those whose size a relative tolerance refers to. A mean near zero has no
# digits of its own to compare.
_SCALES = {
    "mean": ("abs_mean",),
    "std": ("std", "abs_mean"),
    "abs_mean": ("abs_mean",),
    "min": ("abs_max",),
    "max": ("abs_max",),
}
_EXACT = ("min", "max", "abs_min")
_SUMMING_ERROR = 2e-6  # two sums of the same values, each within the kernel's bound
COMPARED_COLUMNS = (
    *("mode", "dtype", "shape", "shard", "digest", *NONFINITE_COUNTS, "zero_count"),
    *("abs_min", "abs_max", *_SCALES),
)


class Tolerance(NamedTuple):
    relative: float
    absolute: float


def paired(left: pa.Table, right: pa.Table) -> tuple[pa.Table, pa.Table, Integers, Integers]:
    """Both tables without superseded gradients, and the indices of the rows that correspond: those
    of one step, worker and name, and of one turn where a name repeats."""
    both = pa.concat_tables([left, right])
    key = np.unique(counts(both, "step"), return_inverse=True)[1]
    for column in ("worker", "name"):
        labels = Labels(both[column])
        key = key * len(labels.distinct) + labels.codes
    key = np.unique(key, return_inverse=True)[1]
    left, left_key = _with_turns(left, key[: left.num_rows], len(key))
    right, right_key = _with_turns(right, key[len(key) - right.num_rows :], len(key))
    _, in_left, in_right = np.intersect1d(left_key, right_key, True, return_indices=True)
    columns = ["shard", "shape", "digest", "nan_count"]
    pairs = left.select(columns).take(in_left), right.select(columns).take(in_right)
    alike = _same_part(*pairs) & (has_digests(*pairs) | _both_have("nan_count", *pairs))
    return left, right, in_left[alike], in_right[alike]


def _with_turns(table: pa.Table, key: Integers, most_turns: int) -> tuple[pa.Table, Integers]:
    order = np.lexsort((counts(table, "seq"), counts(table, "attempt"), key))
    # Whether a micro-batch's gradient is stored beside the step's last depends on the flush timer.
    repeats = np.append(key[order][1:] == key[order][:-1], False)[: len(order)]
    order = order[~(repeats & Labels(table["kind"]).among("gradient")[order])]
    key = key[order]
    turns = np.arange(len(key)) - np.searchsorted(key, key)
    return table.take(order), key * most_turns + turns


def _texts(lists: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join(lists.cast(pa.list_(pa.string())), ",").fill_null("none")


def _unequal(left: pa.ChunkedArray, right: pa.ChunkedArray) -> Flags:
    """False where either is null."""
    return np.asarray(pc.not_equal(left, right).fill_null(False).to_numpy(), bool)


def _same_part(left: pa.Table, right: pa.Table) -> Flags:
    """Runs of different world sizes cut a tensor into shards that cannot be compared."""
    sharded: Flags = np.asarray(pc.or_(left["shard"].is_valid(), right["shard"].is_valid()), bool)
    if not sharded.any():
        return ~sharded
    offsets = (_texts(pc.struct_field(table["shard"], "offsets")) for table in (left, right))
    return ~(
        sharded & (_unequal(*offsets) | _unequal(_texts(left["shape"]), _texts(right["shape"])))
    )


def _both_have(column: str, left: pa.Table, right: pa.Table) -> Flags:
    return np.asarray(pc.and_(left[column].is_valid(), right[column].is_valid()), bool)


def has_digests(left: pa.Table, right: pa.Table) -> Flags:
    return _both_have("digest", left, right)


def differences(left: pa.Table, right: pa.Table, tolerance: Tolerance | None) -> dict[str, Flags]:
    """For each column, the pairs that differ in it; the most telling column first."""

    def unequal(column: str) -> Flags:
        return _unequal(left[column], right[column])

    has_modes = ~(Labels(left["mode"]).among("GLOBAL") | Labels(right["mode"]).among("GLOBAL"))
    strings = Labels(left["dtype"]).among("string") | Labels(right["dtype"]).among("string")
    exactly = strings | (tolerance is None)
    found = {
        "mode": unequal("mode") & has_modes,
        "shape": _unequal(_texts(left["shape"]), _texts(right["shape"])),
        "dtype": unequal("dtype") & exactly,
        **{column: unequal(column) for column in NONFINITE_COUNTS},
    }
    undecided = unequal("digest") | ~has_digests(left, right)
    relative, absolute = tolerance or (0.0, 0.0)
    for column, scales in _SCALES.items():
        scale = np.maximum.reduce([floats(table, s) for table in (left, right) for s in scales])
        with np.errstate(over="ignore", invalid="ignore"):
            apart = np.abs(floats(left, column) - floats(right, column))
            noise = 0.0 if column in _EXACT else _SUMMING_ERROR * scale
            found[column] = undecided & (apart > np.maximum(absolute + relative * scale, noise))
    if tolerance is None:
        found.update({column: undecided & unequal(column) for column in (*_EXACT, "zero_count")})
    return {**found, "digest": unequal("digest") & exactly}
