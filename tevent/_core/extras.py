"""The reductions that the one-pass statistics cannot give, computed on a float64 copy."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from tevent._core.scan import summarize, widen

EXTRA_REDUCTIONS = frozenset(
    {"prod", "median", "abs_prod", "abs_median", "abs_std", "abs_variance"}
)


def extra_reductions(source: object, names: Iterable[str]) -> dict[str, float]:
    """Each covers all the elements, so NaN and Inf count as they do in NumPy."""
    values = widen(source)
    results = {}
    with np.errstate(all="ignore"):
        for name in names:
            operand = np.abs(values) if name.startswith("abs_") else values
            operation = name.removeprefix("abs_")
            if operation == "prod":
                result = float(np.prod(operand))
            elif operation == "median":
                result = float(np.median(operand)) if operand.size else math.nan
            else:
                std = summarize(operand)["std"]
                if std is None or not np.isfinite(operand).all():
                    std = math.nan
                result = std if operation == "std" else std * std
            results[name] = result
    return results
