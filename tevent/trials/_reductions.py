"""Answers a reduction from a row's columns as NumPy would from the values, NaN and Inf included."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._core.extras import EXTRA_REDUCTIONS, extra_reductions
from tevent._core.scan import COUNTS, summarize
from tevent._store.write.imported import UNKNOWN_DTYPE
from tevent.config._reductions import ALLOWED_NORMS, ALLOWED_REDUCTIONS
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugValueError

Floats = NDArray[np.float64]

_OPERATIONS = (*ALLOWED_REDUCTIONS, *ALLOWED_NORMS)
REDUCTIONS = (*_OPERATIONS, *(f"abs_{operation}" for operation in _OPERATIONS))
COUNT_COLUMNS = ("numel", *COUNTS)

# The one statistic that each reduction comes from, where that has another name.
_STATISTIC = {
    "variance": "std",
    "sum": "mean",
    "abs_sum": "abs_mean",
    "l1": "abs_mean",
    "abs_l1": "abs_mean",
    "abs_l2": "l2",
}
TOTALS = ("sum", "abs_sum", "l1", "abs_l1")


def stored_name(name: object, absolute: bool = False, counts: bool = False) -> str:
    """The spelling that rows use, such as `abs_max`."""
    valid = (*REDUCTIONS, *COUNT_COLUMNS) if counts else REDUCTIONS
    if not isinstance(name, str) or name not in valid:
        raise SMDebugValueError(f"{name!r} is not a reduction{did_you_mean(name, valid)}")
    return f"abs_{name}" if absolute and not name.startswith("abs_") else name


def columns_for(name: str) -> list[str]:
    """The columns that a reduction or count is answered from."""
    if name in COUNT_COLUMNS:
        return ["dtype", name]
    if name in EXTRA_REDUCTIONS:
        return ["dtype", "extra"]
    return ["dtype", _STATISTIC.get(name, name), "numel", *COUNTS[:3]]


def is_integer_dtype(dtype: str) -> bool:
    return dtype.startswith(("int", "uint", "bool"))


def is_imported(dtype: str) -> bool:
    """Whether the row has no statistics, but only the reductions that smdebug saved."""
    return dtype == UNKNOWN_DTYPE


def from_columns(name: str, columns: Any, integers: Any) -> Floats:
    """A reduction from stored statistics. One that an empty tensor does not have is NaN.

    `columns` gives arrays or single values by name, with NaN or None for null. `integers` marks the
    rows of an integer dtype.
    """
    statistic = _STATISTIC.get(name, name)
    result = np.asarray(columns[statistic], np.float64)
    numel, nans, posinfs, neginfs = (np.asarray(columns[c]) for c in ("numel", *COUNTS[:3]))
    high, low = posinfs > 0, neginfs > 0
    with np.errstate(all="ignore"):
        if name == "variance":
            result = result * result
        elif name in TOTALS:
            result = np.where(integers, np.rint(result * numel), result * numel)
        if name in TOTALS or statistic == "l2":
            result = np.where(numel == 0, 0.0, result)

        if (infinite := high | low).any():
            with_infinity: dict[str, Any] = {
                "min": np.where(low, -np.inf, np.fmin(result, np.inf)),
                "max": np.where(high, np.inf, np.fmax(result, -np.inf)),
                "mean": np.where(high, np.inf, 0.0) + np.where(low, -np.inf, 0.0),
                "std": np.nan,
                "abs_min": np.fmin(result, np.inf),
            }
            result = np.where(infinite, with_infinity.get(statistic, np.inf), result)
    return np.where(nans > 0, np.nan, result)


def get_numpy_reduction(reduction_name: str, numpy_data: Any, abs: bool = False) -> np.float64:
    """The reduction of an array, as a `Tensor` that held it would answer.

    Args:
        reduction_name: One of those that `Tensor.reduction_value` takes.
        numpy_data: The array.
        abs: Whether to reduce the elements' magnitudes.

    Example:
        >>> float(get_numpy_reduction("max", [1, -3], abs=True))
        3.0
    """
    name, values = stored_name(reduction_name, abs), np.asarray(numpy_data)
    if name in EXTRA_REDUCTIONS:
        return np.float64(extra_reductions(values, [name])[name])
    return np.float64(from_columns(name, summarize(values), is_integer_dtype(values.dtype.name)))
