"""Gathers the rows that make one point of a chart, such as the micro-batches of a step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tevent._tensorboard.tags import Roles
from tevent.trials._reductions import is_imported
from tevent.trials._rows import NONFINITE_COUNTS
from tevent.trials._series import pools_across_steps
from tevent.trials._shards import merged_row

Row = dict[str, Any]

_MOST_SCALARS_HELD = 1024


@dataclass
class Point:
    rows: list[Row]
    is_written: bool = False

    def pooled(self) -> Row:
        """The last row, with the statistics of all."""
        if len(self.rows) == 1:
            return self.rows[0]
        merged = {column: x.item() for column, x in merged_row(self.rows).items()}
        return {**self.rows[-1], **{c: None if math.isnan(x) else x for c, x in merged.items()}}


class Points:
    """Pools one writer's rows as `Tensor.series` does, and hands each point to `write`.

    Each name's rows must come in order. If `write` raises, the call can be repeated.
    """

    def __init__(self, roles: Roles, axis: str, write: Callable[[Point], None]) -> None:
        self._axis, self._write, self._run = axis, write, roles.run
        self._describes_batch = roles.describes_batch
        self._latest: dict[str, Point] = {}

    def add(self, row: Row) -> None:
        name, is_batch = row["name"], self._describes_batch(row["name"], row["kind"])
        if is_imported(row["dtype"]) or not (is_batch or self._axis == "train_step"):
            self._write(Point([row]))
            return
        point = self._latest.get(name)
        if point is None or not self._share_a_point(point.rows[-1], row):
            if point and not point.is_written:
                self._write(point)
            self._latest[name] = Point([row])
            return
        last = point.rows[-1]
        is_replaced = last["step"] == row["step"] and not any(last[c] for c in NONFINITE_COUNTS)
        if not pools_across_steps(name, row["kind"]) or (is_replaced and not is_batch):
            point.rows.pop()
        elif row["kind"] == "scalar" and len(point.rows) >= _MOST_SCALARS_HELD:
            point.rows = [point.pooled()]
        point.rows.append(row)
        point.is_written = False

    def _share_a_point(self, earlier: Row, row: Row) -> bool:
        if any(earlier[column] != row[column] for column in (self._axis, "mode")):
            return False
        if earlier["step"] == row["step"]:
            return True
        first, second = self._run.points.of(np.array([earlier["step"], row["step"]]), row["name"])
        return bool(first == second)

    def finish(self, last_step: float) -> None:
        """Writes the points up to that global step. One that then grows is written again."""
        for point in self._latest.values():
            if not point.is_written and point.rows[-1]["step"] <= last_step:
                self._write(point)
                point.is_written = True
