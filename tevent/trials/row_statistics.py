"""Statistics of many rows at once, for listings. They are those that `Tensor` answers with."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.scan import COUNTS, STATISTICS
from tevent.trials.reductions import Floats, from_columns

Flags = NDArray[np.bool_]

NONFINITE_COUNTS = COUNTS[:3]
_LABELS = ("name", "kind", "worker", "step", "mode", "mode_step", "dtype", "shape", "numel")
DESCRIBED_COLUMNS = (*_LABELS, *COUNTS, *STATISTICS, "extra")


def statistic_of(rows: pa.Table, name: str) -> tuple[Floats, Flags]:
    """Each row's statistic, NaN and Inf included, and whether the row has one: strings and empty
    tensors have none, and a row imported from smdebug only what is in its `extra`."""
    columns = {c: rows[c].to_numpy() for c in (name, "numel", *NONFINITE_COUNTS)}
    values = from_columns(name, columns, integers=False)
    counted = rows["nan_count"].is_valid().to_numpy()
    known = counted & (columns["numel"] > 0)
    if not counted.all():
        known |= pc.map_lookup(rows["extra"], name, "all").is_valid().to_numpy()
        values = np.where(counted, values, pc.map_lookup(rows["extra"], name, "first").to_numpy())
    return values, known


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
    counts = [rows[column].fill_null(0).to_numpy() for column in NONFINITE_COUNTS]
    return np.asarray(np.any(counts, axis=0))


def described(rows: pa.Table) -> list[dict[str, Any]]:
    """Rows with the `DESCRIBED_COLUMNS` as dicts, with None for what is not known."""
    records: list[dict[str, Any]] = rows.select([*_LABELS, *COUNTS]).to_pylist()
    for name in STATISTICS:
        values, known = statistic_of(rows, name)
        for record, value, is_known in zip(records, values.tolist(), known.tolist(), strict=True):
            record[name] = value if is_known else None
    for record in records:
        if record["numel"] < 0:
            record["shape"] = record["numel"] = None
    return records
