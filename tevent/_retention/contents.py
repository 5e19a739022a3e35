"""What an event file holds, as far as a compaction needs to know."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._retention.parts import Parts, joined, parts_of
from tevent._retention.selection import is_exempt
from tevent.trials._fold import NEVER
from tevent.trials._rows import Integers, Rows

_SPANS, _ROW_BYTES = 64, 35
COLUMNS = ("name", "kind", "step", "numel", "dtype", "shard", "data", "blob_parts")


def have_values(table: pa.Table) -> np.ndarray:
    return np.asarray(pc.or_(table["data"].is_valid(), table["blob_parts"].is_valid()))


def _spans(steps: Integers, weights: Integers) -> Integers:
    """Cuts the rows, in the order of their steps, into a few parts of about equal weight."""
    order = np.argsort(steps)
    steps, totals = steps[order], np.cumsum(weights[order])
    ends = np.flatnonzero(np.diff(totals * _SPANS // totals[-1], append=-1))
    firsts = steps[np.append(0, ends[:-1] + 1)]
    return np.stack([firsts, steps[ends], np.diff(totals[ends], prepend=0)], axis=1)


def last_steps(parts: Iterable[Integers], count: int) -> Integers:
    return np.unique(np.concatenate([np.empty(0, np.int64), *parts]))[-count:]


@dataclass
class Contents:
    """Of one file. It grows with the names and the large values, but not with the rows."""

    most_steps: int
    rows: int = 0
    first_step: int = NEVER
    last_step: int = -1
    inline_bytes: int = 0
    spans: list[Integers] = field(default_factory=list)
    """Rows of a first step, a last step and a weight. They tell where the file's bytes lie, which
    is far from even once its older steps are thinned."""
    parts: Parts = field(default_factory=dict)
    value_steps: dict[str, Integers] = field(default_factory=dict)
    """For each name whose values may be removed, the last `most_steps` steps that have them."""
    first_value_steps: dict[str, int] = field(default_factory=dict)

    def add(self, rows: Rows, table: pa.Table) -> None:
        """Takes a piece of the file, in both forms."""
        if not len(rows):
            return
        self.rows += len(rows)
        self.first_step = min(self.first_step, int(rows["step"].min()))
        self.last_step = max(self.last_step, int(rows["step"].max()))
        inline = np.asarray(pc.binary_length(table["data"]).fill_null(0), np.int64)
        self.inline_bytes += int(inline.sum())
        self.spans.append(_spans(rows["step"], inline + _ROW_BYTES))
        self.parts = joined([self.parts, parts_of(table)])
        valued = rows.take(have_values(table) & ~is_exempt(rows))
        valued = valued.sorted(valued["name"], valued["step"])
        starts = np.flatnonzero(np.diff(valued["name"], prepend=-1))
        for at, steps in zip(starts.tolist(), np.split(valued["step"], starts[1:]), strict=False):
            name = valued.text("name", at)
            known = self.value_steps.get(name, steps[:0])
            self.value_steps[name] = last_steps([known, steps], self.most_steps)
            self.first_value_steps[name] = min(
                self.first_value_steps.get(name, NEVER), int(steps[0])
            )
