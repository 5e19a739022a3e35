"""Finds which elements of an array are missing, without importing the array's library."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent.exceptions import SMDebugValueError

Masked = tuple[Any, Any]
"""Elements that NumPy can read, and flags of the same shape that are True for each missing one."""


def split_mask(value: Any) -> Masked | None:
    """For NumPy's masked arrays, and the nullable ones of pandas, Arrow and Polars. Else None."""
    if isinstance(value, np.ndarray):
        mask = getattr(value, "mask", None)
        if mask is None or value.dtype.names:
            return None
        # `np.ma.masked` is a float64, which must not decide the dtype of a list that holds it.
        data = False if not value.ndim and mask else np.asarray(value)
        return data, np.broadcast_to(mask, value.shape)
    library = type(value).__module__.partition(".")[0]
    if library == "pandas":
        return _split_pandas(value)
    if library in ("pyarrow", "polars") and hasattr(value, "is_null"):
        mask = np.asarray(value.is_null())
        return (np.asarray(value), mask) if mask.any() else None
    return None


def _split_pandas(value: Any) -> Masked | None:
    """A NaN in a column of plain floats is a number like any other, so only `NA` is missing."""
    pandas = sys.modules["pandas"]
    if value is pandas.NA:
        return False, True
    if isinstance(value, pandas.DataFrame):
        columns = [column for _, column in value.items()]
        masked = [_split_pandas(column) for column in columns]
        if not any(masked):
            return None
        data, mask = stacked(columns, masked)
        return np.transpose(data), np.transpose(mask)
    dtype: Any = getattr(value, "dtype", None)
    if getattr(dtype, "na_value", None) is not pandas.NA or not hasattr(dtype, "numpy_dtype"):
        return None
    return value.to_numpy(dtype.numpy_dtype, na_value=0), np.asarray(value.isna())


def stacked(items: list[Any], masked: list[Masked | None]) -> Masked:
    """The elements and flags of a list, from those of the items that have a mask."""
    pairs = [
        own or (item, np.zeros(np.shape(item), bool))
        for item, own in zip(items, masked, strict=True)
    ]
    return [data for data, _ in pairs], [mask for _, mask in pairs]


def present(masked: Masked) -> NDArray[Any]:
    """The elements that are not missing: along one axis, unless that is all of them."""
    data, mask = map(np.asarray, masked)
    if not mask.any():
        return data
    if mask.all():
        raise SMDebugValueError("its mask hides every element")
    kept: NDArray[Any] = data[~mask]
    return kept
