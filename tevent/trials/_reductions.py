"""Answers a reduction from a row's columns as NumPy would from the values, NaN and Inf included."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._core.extras import EXTRA_REDUCTIONS, extra_reductions
from tevent._core.scan import COUNTS, summarize
from tevent._store.write.imported import UNKNOWN_DTYPE
from tevent.config._modes import ModeKeys
from tevent.config._reductions import ALLOWED_NORMS, ALLOWED_REDUCTIONS
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugValueError, TensorUnavailableForStep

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


def from_imported(
    name: str,
    extra: Iterable[tuple[str, float | None]] | None,
    tensor_name: str,
    step: int,
    mode: ModeKeys,
) -> np.float64:
    """The reduction as smdebug saved it in such a row's `extra`."""
    saved = dict(extra or ())
    if name not in saved:
        error = TensorUnavailableForStep(tensor_name, step, mode, has_reductions=bool(saved))
        error.args = (
            f"{name} of {tensor_name!r} at step {step} of mode {mode.name} is not known: smdebug "
            f"saved only its {', '.join(saved) or 'shape'}",
        )
        raise error
    value = saved[name]
    return np.float64(math.nan if value is None else value)


def from_columns(name: str, columns: Any, integers: Any) -> Floats:
    """`columns` gives arrays or single values by name, with NaN for null.
    `integers` marks the rows of an
    integer dtype. A reduction that has no value for an empty tensor gives NaN."""
    statistic = _STATISTIC.get(name, name)
    result = np.asarray(columns[statistic], np.float64)
    numel, nans, posinfs, neginfs = (np.asarray(columns[c]) for c in ("numel", *COUNTS[:3]))
    no_finite = numel == nans + posinfs + neginfs
    high, low = posinfs > 0, neginfs > 0
    with np.errstate(all="ignore"):
        if name == "variance":
            result = result * result
        elif name in TOTALS:
            result = np.where(integers, np.rint(result * numel), result * numel)
        if name in TOTALS or statistic == "l2":
            result = np.where(numel == 0, 0.0, result)

        if statistic == "min":
            result = np.where(low, -np.inf, np.where(high & no_finite, np.inf, result))
        elif statistic == "max":
            result = np.where(high, np.inf, np.where(low & no_finite, -np.inf, result))
        elif statistic == "mean":
            infinite = np.where(high, np.inf, 0.0) + np.where(low, -np.inf, 0.0)
            result = np.where(high | low, infinite, result)
        elif statistic == "std":
            result = np.where(high | low, np.nan, result)
        elif statistic == "abs_min":
            result = np.where((high | low) & no_finite, np.inf, result)
        else:
            result = np.where(high | low, np.inf, result)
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
