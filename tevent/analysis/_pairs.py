"""Pairs the rows of two runs, and says which pairs differ."""

from __future__ import annotations

import numpy as np

from tevent.trials._rows import GLOBAL, NONFINITE_COUNTS, Mask, Rows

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


def paired(both: Rows) -> tuple[Rows, Rows, Rows]:
    """Pairs the rows of one step, worker and name; by their turns where a name repeats.

    `both` has a column "side", which is 0 or 1. Returns it without superseded gradients, then the
    left and the right rows of the pairs that can be compared. Their column "turn" counts a name's
    rows within its step from 0, and "turns" says how many there are.
    """
    key = 2 * both.groups("step", "worker", "name")[0] + both["side"]
    rows = both.replacing({"key": key}).sorted(key, both["attempt"], both["seq"])
    # Whether a micro-batch's gradient is stored beside the step's last depends on the flush timer.
    rows = rows.take(~((np.diff(rows["key"], append=-1) == 0) & rows.of_kind("gradient")))
    key = rows["key"]
    turn = np.arange(len(rows)) - np.searchsorted(key, key)
    partner = np.searchsorted(key, key + 1) + turn
    is_paired = (rows["side"] == 0) & (partner < np.searchsorted(key, key + 2))
    pairs = np.stack([np.flatnonzero(is_paired), partner[is_paired]])

    # A micro-batch that only one run has goes uncompared, unless it alone holds NaN or Inf.
    begin, end = np.searchsorted(key, key ^ 1), np.searchsorted(key, key ^ 1, "right")
    spoilt = rows.nonfinite() > 0
    surplus = np.flatnonzero(spoilt & (begin < end) & (turn >= end - begin) & ~spoilt[end - 1])
    pairs = np.hstack([pairs, np.sort([surplus, end[surplus] - 1], axis=0)])
    rows = rows.replacing(
        {"turn": turn, "turns": np.searchsorted(key, key, "right") - np.searchsorted(key, key)}
    )
    left, right = map(rows.take, pairs)

    # Runs of different world sizes cut a tensor into shards that cannot be compared.
    same_part = (left["part"] == right["part"]) & (
        (left["part"] == 0) | (left["shape"] == right["shape"])
    )
    alike = same_part & (have_digests(left, right) | (left["counted"] & right["counted"]))
    return rows, left.take(alike), right.take(alike)


def have_digests(left: Rows, right: Rows) -> Mask:
    return np.asarray((left["digest"] != 0) & (right["digest"] != 0))


def differences(left: Rows, right: Rows, tolerance: tuple[float, float] | None) -> dict[str, Mask]:
    """For each column, the pairs that differ in it. The most telling column comes first.

    `tolerance` is the relative one, then the absolute one.
    """

    def unequal(column: str) -> Mask:
        """False where either is NaN, which stands for null."""
        return np.asarray((left[column] < right[column]) | (left[column] > right[column]))

    counted, digested = left["counted"] & right["counted"], have_digests(left, right)
    strings = left.map("dtype", "string".__eq__) | right.map("dtype", "string".__eq__)
    exactly = strings | (tolerance is None)
    found = {
        "mode": unequal("mode") & (left["mode"] != GLOBAL) & (right["mode"] != GLOBAL),
        "shape": unequal("shape"),
        "dtype": unequal("dtype") & exactly,
        **{column: unequal(column) & counted for column in NONFINITE_COUNTS},
    }
    undecided = (unequal("digest") | ~digested) & counted
    relative, absolute = tolerance or (0.0, 0.0)
    for column, scales in _SCALES.items():
        scale = np.maximum.reduce([rows[s] for rows in (left, right) for s in scales])
        with np.errstate(over="ignore", invalid="ignore"):
            apart = np.abs(left[column] - right[column])
            noise = 0.0 if column in _EXACT else _SUMMING_ERROR * scale
            found[column] = undecided & (apart > np.maximum(absolute + relative * scale, noise))
    if tolerance is None:
        found.update({column: undecided & unequal(column) for column in (*_EXACT, "zero_count")})
    return {**found, "digest": unequal("digest") & digested & exactly}
