"""Statistics of many rows at once, for listings. They are those that `Tensor` answers with."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.scan import COUNTS, STATISTICS
from tevent.trials import _shards
from tevent.trials._reductions import Floats, from_columns

Flags = NDArray[np.bool_]

NONFINITE_COUNTS = COUNTS[:3]
_LABELS = ("name", "kind", "worker", "step", "mode", "mode_step", "dtype", "shape", "shard")
DESCRIBED_COLUMNS = (*_LABELS, "numel", *COUNTS, *STATISTICS, "extra", "seq")
# A sum of finite elements may be infinite, and smdebug's `std` of one element is NaN.
_EXTREMES, _SUMS = ("min", "max"), ("mean", "sum", "l1", "l2")
ALL_WORKERS = "all"
"""The worker of a row that joins shards. It sorts before every real one."""


def statistic_of(rows: pa.Table, name: str) -> tuple[Floats, Flags]:
    """Each row's statistic, NaN and Inf included, and whether the row has one: strings and empty
    tensors have none, and a row imported from smdebug only what is in its `extra`."""
    columns = {c: rows[c].to_numpy() for c in (name, "numel", *NONFINITE_COUNTS)}
    values = from_columns(name, columns, integers=False)
    counted = rows["nan_count"].is_valid().to_numpy()
    known = counted & (columns["numel"] > 0)
    if not counted.all():
        saved, is_saved = _from_extra(rows, name)
        values, known = np.where(counted, values, saved), known | is_saved
    return values, known


def _from_extra(rows: pa.Table, name: str) -> tuple[Floats, Flags]:
    first, every = (pc.map_lookup(rows["extra"], name, which) for which in ("first", "all"))
    return first.to_numpy(), every.is_valid().to_numpy()


def tracked_columns(statistic: str | None) -> list[str]:
    statistics = [statistic] if statistic else ["mean", "abs_mean"]
    return ["numel", *NONFINITE_COUNTS, *statistics, "extra"]


def tracked_of(rows: pa.Table, statistic: str | None) -> tuple[Floats, Flags]:
    """The one number to follow: by default the value of a single element, or else `abs_mean`."""
    if statistic:
        return statistic_of(rows, statistic)
    single = rows["numel"].to_numpy() == 1
    (means, has_mean), (sizes, has_size) = (statistic_of(rows, s) for s in ("mean", "abs_mean"))
    return np.where(single, means, sizes), np.where(single, has_mean, has_size)


def are_nonfinite(rows: pa.Table) -> Flags:
    """A row imported from smdebug has no counts, so its reductions must tell."""
    counts = [rows[column].fill_null(0).to_numpy() for column in NONFINITE_COUNTS]
    found = np.asarray(np.any(counts, axis=0))
    if rows["nan_count"].null_count:
        has_elements = rows["numel"].to_numpy() != 0
        for operation in (*_EXTREMES, *_SUMS):
            for name in (operation, f"abs_{operation}"):
                values, is_saved = _from_extra(rows, name)
                spoilt = ~np.isfinite(values) if operation in _EXTREMES else np.isnan(values)
                found |= has_elements & is_saved & spoilt
    return found


def imported_signs(rows: pa.Table) -> dict[str, Flags]:
    """What the reductions of rows from smdebug prove: a NaN (`nan_count`), a +Inf (`posinf_count`),
    or that there is neither NaN nor Inf (`finite`). They cannot tell a -Inf from a mask's."""
    signs = {name: np.zeros(rows.num_rows, bool) for name in ("nan_count", "finite")}
    for operation in (*_EXTREMES, *_SUMS):
        for name in (operation, f"abs_{operation}"):
            values, is_saved = _from_extra(rows, name)
            signs["nan_count"] |= is_saved & np.isnan(values)
            if operation in _SUMS:  # some frameworks' extremes pass over a NaN
                signs["finite"] |= np.isfinite(values)
    return {**signs, "posinf_count": _from_extra(rows, "max")[0] == np.inf}


def with_shards_joined(rows: pa.Table) -> pa.Table:
    """Shards that make up a whole tensor become one row, and others stay. `rows` has the
    `DESCRIBED_COLUMNS`, and is sorted by name, step, worker and `seq`."""
    if rows["shard"].null_count == rows.num_rows:
        return rows
    result = []
    for _, of_step in itertools.groupby(rows.to_pylist(), operator.itemgetter("name", "step")):
        group = list(of_step)
        last = {row["worker"]: row for row in group}
        peers = list(last.values())
        places, numels = ([row[column] for row in peers] for column in ("shard", "numel"))
        if any(places) and (covering := _shards.covering(places, numels)):
            parts = [peers[index] for index in covering]
            merged = {c: None if np.isnan(x) else x for c, x in _shards.merged_row(parts).items()}
            whole = {"worker": ALL_WORKERS, "shape": parts[0]["shard"]["global_shape"]}
            group = [row for row in group if row is not last[row["worker"]]]
            group.append({**parts[0], **merged, **whole, "shard": None})
        result += group
    return pa.Table.from_pylist(result, rows.schema)


def described(rows: pa.Table) -> list[dict[str, Any]]:
    """Rows with the `DESCRIBED_COLUMNS` as dicts, with None for what is not known."""
    records: list[dict[str, Any]] = rows.select([*_LABELS, "numel", *COUNTS]).to_pylist()
    for name in STATISTICS:
        values, known = statistic_of(rows, name)
        for record, value, is_known in zip(records, values.tolist(), known.tolist(), strict=True):
            record[name] = value if is_known else None
    for record in records:
        if record["numel"] < 0:
            record["shape"] = record["numel"] = None
    return records
