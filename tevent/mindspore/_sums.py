"""Works out what an update applied, from the backward passes that came before it.

MindSpore hands each pass's gradients to the script, whose arithmetic no hook can watch. So the
passes are summed here too, and the sum is compared with what the optimizer is given.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tevent.adapter import GradientChange, Plan

Array = np.ndarray[Any, Any]
Arrays = Mapping[str, Array]


def widened(array: Array) -> Array:
    """A copy. 16 bits would lose what a loss scale is there to keep."""
    return array.astype(np.result_type(array, np.float32))


@dataclass
class Sum:
    """One weight's gradients since its last update, with their loss scale still in them."""

    first_step: int
    scale: float = 1
    passes: int = 0
    passes_in_step: int = 0
    last: Array | None = None
    total: Array | None = None
    """None once a pass has gone by unread."""
    was_clipped: bool = False
    """Whether an earlier pass was clipped on its own."""
    plan: Plan | None = None
    """That of a due step which only accumulated. The sum stays due until its update."""

    def add(self, gradient: Array | None) -> None:
        self.last = None if gradient is None else gradient.copy()
        if self.passes and self.total is not None and self.last is not None:
            with np.errstate(all="ignore"):
                self.total = np.asarray(widened(self.total) + self.last)
        else:
            self.total = None if self.passes else self.last
        self.passes, self.passes_in_step = self.passes + 1, self.passes_in_step + 1


def divided(array: Array, divisor: float) -> Array:
    with np.errstate(all="ignore"):
        return array if divisor == 1 else np.asarray(widened(array) / divisor)


def change_between(before: Arrays, after: Arrays) -> GradientChange:
    samples: tuple[list[Array], list[Array]] = [], []
    for name, array in before.items():
        largest = [int(abs(array).argmax())] if array.size else []  # or the first NaN
        for side, values in zip(samples, (array, after[name]), strict=True):
            side.append(GradientChange.sample(values, *largest))
    is_coarse = any(array.itemsize < 4 for side in (before, after) for array in side.values())
    return GradientChange(*samples, is_coarse)


def applied(
    sums: Mapping[str, Sum], handed: Arrays, is_unclipped: bool, own_scale: float, has_peers: bool
) -> Arrays | None:
    """The gradients of an update, unscaled and unclipped, or None if they cannot be told.

    Args:
        sums: By the weights' names.
        handed: What the optimizer was given or, if `is_unclipped`, the clipping before it.
        is_unclipped: Whether `handed` is known to come before the clipping.
        own_scale: The loss scale that the optimizer divides out itself.
        has_peers: Whether other ranks may have added to the gradients.
    """
    passes = max(each.passes for each in sums.values())
    scale = max(each.scale for each in sums.values())
    scale = own_scale if scale == 1 else scale
    totals = {name: each.total for name, each in sums.items() if each.total is not None}
    lasts = {name: each.last for name, each in sums.items() if each.last is not None}
    as_handed = {name: divided(array, own_scale) for name, array in handed.items()}
    # A script may also have made earlier passes for another purpose, and dropped them.
    candidates = [(totals, passes), (lasts, 1)] if passes > 1 else [(lasts, 1)]
    compared = [
        (arrays, count, change_between(arrays, as_handed))
        for arrays, count in candidates
        if len(arrays) == len(sums)
    ]
    for must_be_uniform in True, False:
        for arrays, count, change in compared:
            fits = change.is_uniform or (count == passes and not must_be_uniform)
            if fits and (divisor := change.divisor(count, scale)):
                return {name: divided(array, divisor) for name, array in arrays.items()}

    if is_unclipped:
        return as_handed
    if len(totals) < len(sums) or any(each.was_clipped for each in sums.values()):
        return None
    change = compared[0][2]
    if not change.is_shrunk:  # no clipping does that
        return as_handed if passes == 1 or has_peers else None
    if not any(map(np.any, handed.values())) and all(map(_has_a_norm, totals.values())):
        return as_handed
    if (
        passes == 1 or change.ratio * own_scale * passes > 1
    ):  # else it may have been the sum or the mean
        return {name: divided(array, scale) for name, array in totals.items()}
    return None


def _has_a_norm(array: Array) -> bool:
    """Clipping by a norm that has overflowed gives zeros."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite(np.square(array).sum()))
