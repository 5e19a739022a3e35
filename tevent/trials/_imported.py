"""What can be said of a row that was imported from smdebug without its values.

Such a row has no counts and no statistics, only the reductions that smdebug saved, in `extra`.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._core.scan import STATISTICS

_EXTREMES = ("min", "max", "abs_min", "abs_max")
_SUMS = ("mean", "sum", "l1", "l2", "abs_mean", "abs_sum", "abs_l1", "abs_l2")


def saved(table: pa.Table, reduction: str) -> NDArray[np.float64]:
    """The reduction as each row's `extra` has it, or NaN."""
    return np.asarray(pc.map_lookup(table["extra"], reduction, "first").to_numpy())


def has(table: pa.Table, what: str) -> NDArray[Any]:
    """Whether each row's `extra` has a reduction, or proves what is named.

    `what` may also be "NaN", "infinity" (of either sign), or "finiteness": that the reductions
    settle whether there is a fault. They cannot tell a -Inf from a mask's.
    """
    if what == "NaN":  # not from `std`, which smdebug gives as NaN for a single element
        signs = [has(table, name) & np.isnan(saved(table, name)) for name in (*_EXTREMES, *_SUMS)]
    elif what == "infinity":  # not from a sum, which may overflow
        signs = [np.isinf(saved(table, name)) for name in _EXTREMES]
    elif what == "finiteness":  # not from extremes, which pass over a NaN in some frameworks
        signs = [np.isfinite(saved(table, name)) for name in _SUMS]
        signs += [has(table, "NaN"), saved(table, "max") == np.inf]
    else:
        signs = [pc.map_lookup(table["extra"], what, "all").is_valid().to_numpy()]
    return np.asarray(np.any(signs, axis=0))


def estimate(table: pa.Table, column: str, stored: NDArray[Any]) -> NDArray[Any]:
    """A column as far as the reductions give it. A count of 1 then means "some"."""
    if column == "nan_count":
        return has(table, "NaN")
    if column == "posinf_count":
        return np.asarray(saved(table, "max") == np.inf)
    if column == "numel":
        return np.asarray(abs(stored))  # an unknown shape has -1, and counts as one element
    return saved(table, column) if column in STATISTICS else stored
