"""The general tests that the detectors share. A NaN stands for a step that was not recorded."""

from __future__ import annotations

import numpy as np

from tevent.trials._rows import Column, Mask


def lasting(holds: Mask, known: Mask, least: int = 3, strictness: float = 2) -> Column:
    """For each column, the row from which something holds to the end; or -1.

    It must hold in the last known row and in `least` rows. A row in which it does not hold cancels
    `strictness` rows in which it does.
    """
    if not len(holds):
        return np.full(holds.shape[1:], -1)
    votes = np.where(known, np.where(holds, 1, -min(strictness, len(holds))), 0)
    totals = np.cumsum(votes[::-1], axis=0)
    start = len(holds) - 1 - totals.argmax(axis=0)
    return np.where(
        (totals.max(axis=0) >= least) & (latest(np.where(known, holds, np.nan)) > 0), start, -1
    )


def filled(values: Column) -> Column:
    """Each NaN is replaced by the last value above it, if there is one."""
    if not (is_missing := np.isnan(values)).any():
        return values
    rows = np.arange(len(values)).reshape(-1, *[1] * (values.ndim - 1))
    places = np.maximum.accumulate(np.where(is_missing, 0, rows), axis=0)
    return np.take_along_axis(values, places, axis=0)


def previous(values: Column) -> Column:
    """Each row's last known value before it."""
    return np.concatenate([np.full_like(values[:1], np.nan), filled(values)[:-1]])


def latest(values: Column) -> Column:
    return np.asarray(filled(values)[-1])


def earliest(values: Column) -> Column:
    return latest(values[::-1])


def median(values: Column, axis: int = 0) -> Column:
    """Of the known values. Unlike `nanmedian` it is quick, and silent where there are none."""
    if not values.shape[axis]:
        return np.asarray(values.sum(axis) * np.nan)
    counts = np.expand_dims((~np.isnan(values)).sum(axis), axis)
    return np.take_along_axis(np.sort(values, axis), counts // 2, axis).squeeze(axis)


def noise(values: Column) -> float:
    """A curve's deviation from its trend, going by the changes between neighbours."""
    return float(np.abs(np.diff(values)).mean() / 1.128) if len(values) > 1 else 0.0
