"""One pass over a run that keeps a few facts about each step and each name, and no rows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from tevent.analysis import _names
from tevent.analysis._rows import (
    Labels,
    counts,
    floats,
    with_names,
)
from tevent.config import _naming
from tevent.trials._imported import NONFINITE_COUNTS, Flags
from tevent.trials._index import Integers

# What a step holds, on any worker
FAULT = 1  # a non-finite value that is neither a gradient nor possibly a mask
GRADIENT = 2
BAD_GRADIENT = 4
INFINITE_GRADIENT = 8
OUTCOME = 16  # a loss or gradient that the model computed, finite or not
UPDATED = 32  # a loss scaler let an update through
SKIPPED = 64

SIGN_COLUMNS = ("name", "numel", "zero_count", *NONFINITE_COUNTS)
SURVEYED_COLUMNS = ("step", "dtype", "max", *SIGN_COLUMNS)
_MASK_KINDS = ("input", "output", "custom", "buffer", "parameter")


class Signs:
    """What the counts of each row suggest."""

    def __init__(self, table: pa.Table) -> None:
        self.name, kind = Labels(table["name"]), Labels(table["kind"])
        nans, highs, lows = (counts(table, column) for column in NONFINITE_COUNTS)
        numel, zeros = counts(table, "numel"), counts(table, "zero_count")
        self.nonfinite: Flags = nans + highs + lows > 0
        self.infinite: Flags = highs + lows > 0
        self.outcome = kind.among("loss", "gradient")
        self.gradient: Flags = kind.among(*_naming.GRADIENT_KINDS) | (
            kind.among(*_naming.HAND_SAVED_KINDS) & self.name.where(_naming.names_a_gradient)
        )
        self.maybe_mask: Flags = (lows > 0) & (nans + highs == 0)
        if self.maybe_mask.any():
            losses = kind.among("custom") & self.name.where(_naming.names_a_loss)
            self.maybe_mask &= kind.among(*_MASK_KINDS) & ~self.gradient & ~losses
        self.additive_mask: Flags = self.maybe_mask & (zeros > 0) & (zeros + lows == numel)
        """Nothing but 0 and -inf."""
        self.doubtful: Flags = self.maybe_mask & (~self.additive_mask | kind.among("parameter"))
        self.partly_finite: Flags = nans + highs + lows < numel
        self.plain: Flags = ~self.nonfinite & (zeros < numel)
        """Finite, and not all zero: an additive mask is never so."""


class Survey:
    """Of one stretch between seams, from the step `start` to the step `last`."""

    def __init__(
        self,
        tables: Iterable[pa.Table],
        is_chosen: Callable[[str], bool],
        stretch: tuple[float, float],
    ) -> None:
        self.is_chosen = is_chosen
        self.start, self.last = stretch
        self.steps: dict[int, int] = defaultdict(int)
        """The flags above."""
        self.scales: dict[int, float] = {}
        self.suggests_scaler = False
        """Whether there is a float16 tensor or a logged loss scale."""
        self.first_seen: dict[str, int] = {}
        self.first_masked: dict[str, int] = {}
        """The first step at which a name held -inf beside finite values, and nothing worse."""
        self.first_doubtful: dict[str, int] = {}
        self.first_plain: dict[str, int] = {}
        self.uncounted_rows = 0
        for table in tables:
            self._add(with_names(table, is_chosen))
        for name, onset in self.first_masked.items():
            if self.was_plain(name, onset):
                self.first_doubtful[name] = min(onset, self.first_doubtful.get(name, onset))

    def _add(self, table: pa.Table) -> None:
        signs, steps, values = Signs(table), counts(table, "step"), floats(table, "max")
        verdicts, scales = (
            signs.name.among(_names.STEP_SKIPPED),
            signs.name.among(_names.LOSS_SCALE),
        )
        for flag, rows in (
            (FAULT, signs.nonfinite & ~signs.gradient & ~signs.maybe_mask),
            (GRADIENT, signs.gradient),
            (BAD_GRADIENT, signs.gradient & signs.nonfinite),
            (INFINITE_GRADIENT, signs.gradient & signs.infinite),
            (OUTCOME, signs.outcome),
            (UPDATED, verdicts & (values == 0)),
            (SKIPPED, verdicts & (values > 0)),
        ):
            for step in table["step"].filter(rows).unique().to_pylist():
                self.steps[step] |= flag
        self.scales.update(zip(steps[scales].tolist(), values[scales].tolist(), strict=True))
        dtypes = Labels(table["dtype"])
        self.suggests_scaler |= bool(scales.any()) or "float16" in dtypes.distinct
        self.uncounted_rows += table["nan_count"].null_count - int(dtypes.among("string").sum())
        _lower(self.first_seen, signs.name, steps, np.ones(len(steps), bool))
        _lower(self.first_masked, signs.name, steps, signs.maybe_mask & signs.partly_finite)
        _lower(self.first_doubtful, signs.name, steps, signs.doubtful)
        _lower(self.first_plain, signs.name, steps, signs.plain)

    def was_plain(self, name: str, before: float) -> bool:
        """If so, its 0 and -inf make no additive mask: log([1, 0]) gives them too."""
        return self.first_plain.get(name, before) < before

    def has(self, step: int, flag: int) -> bool:
        return bool(self.steps.get(step, 0) & flag)


def _lower(firsts: dict[str, int], labels: Labels, steps: Integers, rows: Flags) -> None:
    if not rows.any():
        return
    never = np.iinfo(np.int64).max
    lowest = np.full(len(labels.distinct), never)
    np.minimum.at(lowest, labels.codes[rows], steps[rows])
    for name, step in zip(labels.distinct, lowest.tolist(), strict=True):
        if step < firsts.get(name, never):
            firsts[name] = step
