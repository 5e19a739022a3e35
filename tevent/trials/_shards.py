"""Puts a tensor together from the rows of its parts, which are shards or micro-batches.

`merged` takes many tensors at once: `group` is sorted, and numbers them from 0. The other functions
take the rows of one tensor as dicts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent.exceptions import DamagedRunError
from tevent.trials._reductions import COUNT_COLUMNS, Floats

Row = dict[str, Any]

MERGED_COLUMNS = (
    *COUNT_COLUMNS,
    *("min", "max", "mean", "std", "abs_min", "abs_max", "abs_mean", "l2"),
)


def covering(rows: Sequence[Row]) -> list[Row]:
    """Of each worker's row of one tensor, those that hold each element once. If some elements are
    missing, the list is empty. Rows with equal offsets are replicas."""
    shards = [row for row in rows if row["shard"]]
    shape = shards[0]["shard"]["global_shape"]
    parts: dict[tuple[int, ...], Row] = {}
    for row in shards:
        if row["numel"] and row["shard"]["global_shape"] == shape:
            parts.setdefault(tuple(row["shard"]["offsets"]), row)
    if sum(part["numel"] for part in parts.values()) != math.prod(shape):
        return []
    return list(parts.values()) or shards[:1]


def merged(columns: Mapping[str, Any], group: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
    """The `MERGED_COLUMNS` of each whole tensor from those of its parts, with NaN for null."""
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    whole = {name: np.add.reduceat(np.asarray(columns[name]), starts) for name in COUNT_COLUMNS}
    part = {name: np.asarray(columns[name], np.float64) for name in MERGED_COLUMNS}
    finite = part["numel"] - part["nan_count"] - part["posinf_count"] - part["neginf_count"]
    all_finite = np.add.reduceat(finite, starts)
    weight = finite / np.maximum(all_finite, 1)[group]
    room = np.ldexp(1.0, np.frexp(all_finite)[1])  # a power of two, so that it divides exactly

    def reduced(operation: np.ufunc, values: Floats) -> Floats:
        result = operation.reduceat(np.where(finite > 0, values, 0), starts)
        return np.where(all_finite > 0, result, np.nan)

    with np.errstate(all="ignore"):
        for name in ("min", "abs_min"):
            whole[name] = np.fmin.reduceat(part[name], starts)
        for name in ("max", "abs_max"):
            whole[name] = np.fmax.reduceat(part[name], starts)
        for name in ("mean", "abs_mean"):
            whole[name] = reduced(np.add, finite / room[group] * part[name]) / (all_finite / room)
        # Rounding must not move the mean of a constant, which would give it a deviation.
        whole["mean"] = np.clip(whole["mean"], whole["min"], whole["max"])
        spread = np.hypot(part["std"], part["mean"] - whole["mean"][group])
        whole["std"] = reduced(np.hypot, np.sqrt(weight) * spread)  # hypot squares without overflow
        whole["l2"] = reduced(np.hypot, part["l2"])
    return whole


def merged_row(parts: Sequence[Row]) -> dict[str, Any]:
    columns = {name: [part[name] for part in parts] for name in MERGED_COLUMNS}
    whole = merged(columns, np.zeros(len(parts), np.int64))
    return {name: column[0] for name, column in whole.items()}


def merged_extra(name: str, parts: Sequence[Row]) -> dict[str, float]:
    """The whole tensor's `extra`, with that one reduction. It is empty if a part lacks the
    reduction, and for a median, which takes the values."""
    saved = [dict(part["extra"] or ()) for part in parts]
    if name.endswith("median") or not all(name in extra for extra in saved):
        return {}
    values = [math.nan if extra[name] is None else extra[name] for extra in saved]
    if name.endswith("prod") or any(map(math.isnan, values)):  # the product keeps a NaN
        return {name: math.prod(values)}
    squared = name == "abs_variance"
    of_magnitudes = [
        {**part, "min": part["abs_min"], "max": part["abs_max"], "mean": part["abs_mean"]}
        | {"std": math.sqrt(value) if squared else value}
        for part, value in zip(parts, values, strict=True)
    ]
    std = float(merged_row(of_magnitudes)["std"])
    return {name: std * std if squared else std}


def assembled(parts: Sequence[Row], read: Callable[[Row], NDArray[Any]]) -> NDArray[Any]:
    """The whole tensor's values from its `covering` rows. `read` gives the values of one row."""
    shape, whole = parts[0]["shard"]["global_shape"], None
    for part in parts:
        values = read(part)
        whole = np.empty(shape, values.dtype) if whole is None else whole
        offsets = part["shard"]["offsets"]
        box = whole[tuple(slice(at, at + n) for at, n in zip(offsets, values.shape, strict=True))]
        if values.size:
            if box.shape != values.shape:
                raise DamagedRunError(f"a shard of {part['name']!r} lies outside its shape {shape}")
            box[...] = values
    assert whole is not None
    return whole
