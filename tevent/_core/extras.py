"""The reductions that the one-pass statistics cannot give, computed on a float64 copy."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tevent._core.scan import summarize, widen

EXTRA_REDUCTIONS = frozenset(
    {"prod", "median", "abs_prod", "abs_median", "abs_std", "abs_variance"}
)


def extra_reductions(source: object, names: Iterable[str], zeros: int = 0) -> dict[str, float]:
    """Each covers all the elements, so NaN and Inf count as they do in NumPy.

    `zeros` is the number of further elements that a sparse tensor does not store.
    """
    values = widen(source)
    results = {}
    with np.errstate(all="ignore"):
        for name in names:
            operand = np.abs(values) if name.startswith("abs_") else values
            operation = name.removeprefix("abs_")
            if operation == "prod":
                result = float(np.prod(operand, initial=0 if zeros else 1))
            elif operation == "median":
                result = _median(operand, zeros)
            else:
                std = _std(operand, zeros)
                result = std if operation == "std" else std * std
            results[name] = result
    return results


def _median(values: NDArray[np.float64], zeros: int) -> float:
    # Zeros beyond the number of the other elements only widen the middle, which is zero by then.
    if zeros:
        values = np.append(values, np.zeros(min(zeros, values.size + 1)))
    return float(np.median(values)) if values.size else math.nan


def _std(values: NDArray[np.float64], zeros: int) -> float:
    if not values.size:
        return 0.0 if zeros else math.nan
    if not np.isfinite(values).all():
        return math.nan
    summary, total = summarize(values), values.size + zeros
    std, mean = summary["std"], summary["mean"]
    assert std is not None and mean is not None
    return math.sqrt(values.size / total) * math.hypot(std, mean * math.sqrt(zeros / total))
