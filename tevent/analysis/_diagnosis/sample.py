"""Keeps one worker's training steps in bounded memory, by thinning them as a budget would."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from tevent.analysis._diagnosis.tensors import LOSS, SETTING
from tevent.trials._rows import Column, Mask, Rows

Table = dict[str, Column]
CLOCKS = ("step", "mode_step", "train_step")
_STATISTICS = ("mean", "std", "min", "max", "l2")
_MOST_ROWS, _MOST_STEPS = 1 << 18, 1 << 11  # of tensors
_MOST_POINTS, _MOST_CURVES = 1 << 13, 256  # of losses and settings
_DETAIL = 16  # no stride exceeds this share of the steps so far, so the start stays in detail


def joined(tables: list[Table]) -> Table:
    return {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}


def _taken(table: Table, which: Column | slice) -> Table:
    return {key: column[which] for key, column in table.items()}


def _survives(counts: Column, stride: int) -> Mask:
    lowest_bit = counts & -counts
    return np.asarray((lowest_bit >= stride) | (counts <= _DETAIL * lowest_bit))


class Curve(NamedTuple):
    """One number's values, in the order of the steps. Repeats within a step are pooled."""

    name: str
    steps: Column
    ticks: Column
    """The steps as their own mode counts them."""
    train_steps: Column
    values: Column
    lows: Column
    highs: Column
    repeats: Column

    def take(self, which: Any) -> Curve:
        return Curve(self.name, *(column[which] for column in self[1:]))


class _Points:
    """The parts of one curve."""

    def __init__(self) -> None:
        self.parts: list[Table] = []
        self.seen, self.held, self.stride = 0, 0, 1

    def add(self, part: Table, thins: bool) -> None:
        part["count"] = np.arange(self.seen, self.seen + len(part["step"]))
        self.parts.append(part)
        self.seen, self.held = self.seen + len(part["step"]), self.held + len(part["step"])
        if thins and self.held > 2 * _MOST_POINTS:
            while self.seen > self.stride * _MOST_POINTS:
                self.stride *= 2
            table = joined(self.parts)
            keeps = _survives(table["count"], self.stride)
            keeps[-_DETAIL:] = True
            self.parts, self.held = [_taken(table, keeps)], int(keeps.sum())

    def curve(self, name: str) -> Curve:
        self.parts = [table := joined(self.parts)]
        return Curve(name, *(table[key] for key in (*CLOCKS, "mean", "low", "high", "rows")))


class Sample:
    """With `thins` false it keeps every step, until `keep_latest` drops it."""

    def __init__(self, thins: bool) -> None:
        self._thins, self._stride = thins, 1
        self._tables: list[Table] = []
        self._steps = 0
        self.points: dict[int, _Points] = defaultdict(_Points)
        """By the name's number. These are the losses and settings of training."""
        self.validations: dict[int, _Points] = defaultdict(_Points)

    @property
    def rows(self) -> int:
        held = sum(points.held for points in self.points.values())
        return held + sum(len(table["step"]) for table in self._tables)

    def add(self, training: Rows, validation: Rows | None = None) -> None:
        """Both have one row for each step and name, and the column "role"."""
        is_number = (training["role"] == LOSS) | (training["role"] == SETTING)
        self._add_points(self.points, training.take(is_number))
        if validation is not None:
            self._add_points(self.validations, validation)
        if self._stride > 1:
            is_number |= ~_survives(training["mode_step"], self._stride)
        if not len(rows := training.take(~is_number)):
            return
        is_finite = rows.nonfinite() == 0
        table = {key: rows[key] for key in (*CLOCKS, "digest")}
        table |= {key: np.where(is_finite, rows[key], np.nan) for key in _STATISTICS}
        table |= {"name": rows["name"].astype(np.int32), "role": rows["role"]}
        table |= {"numel": rows["numel"], "zeros": rows["zero_count"] / rows["numel"]}
        self._tables.append(table)
        self._steps += len(np.unique(table["step"])) if self._thins else 0
        while self._thins and self._stride < 1 << 40 and self._is_too_large():
            self._stride *= 2
            table = self.table()
            self._tables = [table := _taken(table, _survives(table["mode_step"], self._stride))]
            self._steps = len(np.unique(table["step"]))

    def _is_too_large(self) -> bool:
        rows = sum(len(table["step"]) for table in self._tables)
        return self._steps > _MOST_STEPS or (rows > _MOST_ROWS and self._steps > 8 * _DETAIL)

    def _add_points(self, curves: dict[int, _Points], rows: Rows) -> None:
        rows = rows.sorted(rows["name"], rows["step"])
        mean = np.where(rows.nonfinite() > 0, np.nan, rows["mean"])
        are_single = (rows["numel"] == rows["rows"]) & ~np.isnan(mean)
        table = {key: rows[key] for key in (*CLOCKS, "rows")} | {"mean": mean}
        table["low"], table["high"] = (np.where(are_single, rows[c], mean) for c in ("min", "max"))
        starts = np.flatnonzero(np.diff(rows["name"], prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
            if (number := int(rows["name"][start])) in curves or len(curves) < _MOST_CURVES:
                curves[number].add(_taken(table, slice(start, end)), self._thins)

    def table(self) -> Table:
        """The tensors' rows, in no set order. It has no columns if there are none."""
        self._tables = [joined(self._tables)] if len(self._tables) > 1 else self._tables
        return self._tables[0] if self._tables else {}

    def keep_latest(self, count: int) -> None:
        """Forgets all but so many steps of each curve, and of the tensors if they are few."""
        if table := self.table():
            steps = np.unique(table["step"])
            fitting = max(count // 6, _MOST_ROWS // 4 * len(steps) // len(table["step"]))
            self._tables = [_taken(table, table["step"] >= steps[-min(count, fitting) :][0])]
        for points in self.points.values():
            table = _taken(joined(points.parts), slice(-count, None))
            points.parts, points.held = [joined([table])], len(table["step"])
