"""One pass over a run that keeps a few facts about each step and each name, and no rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from tevent.analysis._loss_scaler import GRADIENT, OUTCOME, StepFlags
from tevent.analysis._masks import Masks, is_gradient, may_be_masked
from tevent.analysis._names import LOSS_SCALE
from tevent.trials._fold import NEVER, Fold
from tevent.trials._rows import NONFINITE_COUNTS, Mask, Rows
from tevent.trials._run import Run, Steps

SURVEYED_COLUMNS = ("step", "name", "kind", "dtype", "numel", "zero_count", *NONFINITE_COUNTS)


class Signs:
    """What the counts of each row suggest."""

    def __init__(self, rows: Rows) -> None:
        spoilt, lows = rows.nonfinite(), rows["neginf_count"]
        numel, zeros = rows["numel"], rows["zero_count"]
        self.nonfinite: Mask = spoilt > 0
        self.infinite: Mask = spoilt > rows["nan_count"]
        self.maybe_mask: Mask = (lows > 0) & (lows == spoilt)
        if self.maybe_mask.any():
            self.maybe_mask &= rows.where(may_be_masked)
        self.additive_mask: Mask = self.maybe_mask & (zeros > 0) & (zeros + lows == numel)
        """The row holds nothing but 0 and -inf."""
        self.doubtful: Mask = self.maybe_mask & (~self.additive_mask | rows.of_kind("parameter"))
        """The row may be a mask, but its own values do not prove that."""
        self.plain: Mask = ~self.nonfinite & (zeros < numel)
        """The row is finite and not all zero, which an additive mask never is."""


def note_masks(masks: Masks, rows: Rows, signs: Signs) -> None:
    """`Masks.saw` for many rows at once."""
    partly_finite = rows["neginf_count"] < rows["numel"]
    _note_first_steps(masks.first_seen, rows)
    _note_first_steps(masks.first_masked, rows.take(signs.maybe_mask & partly_finite))


def _note_first_steps(firsts: dict[str, int], rows: Rows) -> None:
    """Lowers each name's entry to the first step at which these rows hold it."""
    fold, names = Fold(np.minimum, NEVER), rows.source.names
    fold.add(rows["name"], rows["step"])
    for code in np.flatnonzero(fold.results < NEVER).tolist():
        firsts[names[code]] = min(int(fold.results[code]), firsts.get(names[code], NEVER))


class Survey:
    """What the chosen names held in one stretch between seams, from the step `start` to `last`.

    `unsaved` are the rows of tensors that only a capture recorded.
    """

    def __init__(
        self, run: Run, unsaved: list[Rows], is_chosen: Callable[[str], bool], stretch: Steps
    ) -> None:
        self.run, self.unsaved, self.is_chosen = run, unsaved, is_chosen
        self.start, self.last = stretch
        self.flags, self.masks = StepFlags(), Masks()
        self.suggests_scaler = False
        """Whether there is a float16 tensor or a logged loss scale."""
        self.uncounted_rows = 0
        self._first_doubtful: dict[str, int] = {}
        self._first_plain: dict[str, int] = {}
        for rows in itertools.chain(run.scan(SURVEYED_COLUMNS, steps=stretch), unsaved):
            self._add(rows.take(rows.map("name", is_chosen)).without_captures())
        for name, onset in self.masks.first_masked.items():
            if self.was_plain(name, onset):
                self._first_doubtful[name] = min(onset, self._first_doubtful.get(name, onset))

    def _add(self, rows: Rows) -> None:
        signs, gradient = Signs(rows), rows.where(is_gradient)
        fault = signs.nonfinite & ~gradient & ~signs.maybe_mask
        self.flags.add(rows, fault, gradient, gradient & signs.nonfinite, gradient & signs.infinite)
        self.suggests_scaler |= bool(rows.named(LOSS_SCALE)) or "float16" in rows.distinct("dtype")
        self.uncounted_rows += int((~rows["counted"] & rows.map("dtype", "string".__ne__)).sum())
        note_masks(self.masks, rows, signs)
        _note_first_steps(self._first_doubtful, rows.take(signs.doubtful))
        _note_first_steps(self._first_plain, rows.take(signs.plain))

    def was_plain(self, name: str, before: float) -> bool:
        """Whether a tensor held ordinary values earlier. If so, 0 and -inf do not prove an additive
        mask, since log([1, 0]) gives them too."""
        return self._first_plain.get(name, before) < before

    def first_stray_step(self, end: float) -> int | None:
        """The first step before `end` at which a tensor held a -inf that is no mask's."""
        for name, onset in sorted(self._first_doubtful.items(), key=lambda item: item[1]):
            if onset < end and not self.is_mask(name, end):
                return onset
        return None

    def is_mask(self, name: str, end: float) -> bool:
        """Judges a tensor's -inf with hindsight, by what the steps before `end` show."""
        from_start = self.masks.from_start(name) and self.masks.first_seen[name] < end
        if from_start and not self.was_plain(name, end):
            return True
        rows = self.run.read(SURVEYED_COLUMNS, [name], (self.start, min(end - 1, self.last)))
        steps = rows["step"]
        masked = np.unique(steps[Signs(rows).maybe_mask])
        # Parameters and buffers do not depend on the batch, so their masks do not come and go.
        if not len(masked) or rows.of_kind("parameter", "buffer").any():
            return False
        between = np.unique(steps[(steps >= masked[0]) & (steps <= masked[-1])])
        comes_and_goes = len(masked) > 1 and (from_start or len(between) > len(masked))
        # A finite loss leaves the backward pass in doubt, until the next step has gone well too.
        return comes_and_goes or any(
            self.flags[step] & OUTCOME and (step + 1 < end or self.flags[step] & GRADIENT)
            for step in masked.tolist()
        )
