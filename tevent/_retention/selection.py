"""Which rows of the older steps stay.

A name's rows of one step stay or go together, on all workers. So shards still join, micro-batches
still pool, and every number that a thinned run gives is the one that it gave before.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from tevent._store.format import CAPTURE, STATE
from tevent._store.read.compactions import Ranges, covers
from tevent.analysis._masks import Masks, may_be_masked
from tevent.config._naming import is_loss
from tevent.trials._rows import BATCH_KINDS, NONFINITE_COUNTS, Column, Integers, Mask, Rows, Source
from tevent.trials._run import Run, step_windows
from tevent.trials._series import ANSWER_COLUMNS
from tevent.trials._shards import MERGED_COLUMNS

COLUMNS = ("name", "kind", "step", "numel", "shard", "extra", *NONFINITE_COUNTS)
"""What `Selection.stays` needs."""
_FOLLOWED = [column for column in MERGED_COLUMNS if column != "numel"]
_Table = dict[str, Column]


def _is_never_thinned(name: str, kind: str) -> bool:
    return kind in ("scalar", STATE, CAPTURE) or is_loss(name, kind)


def is_exempt(rows: Rows) -> Mask:
    """Whether each row stays with its values, however old: scalars, losses, states and captures."""
    is_single = (rows["numel"] == 1) & (rows["part"] == 0) & ~rows.of_kind(*BATCH_KINDS)
    return np.asarray(is_single | rows.where(_is_never_thinned))


def _extremes(table: _Table, shift: int) -> _Table:
    """For each series and window, the rows with the least and greatest of each statistic, and the
    one whose mode step has most trailing zeros. That one is an unbiased sample, as a stride's."""
    keys = [table["step"], table["step"] >> shift, table["series"]]
    order = np.lexsort(keys)
    is_first = np.diff([key[order] for key in keys[1:]], prepend=-1).any(axis=0)
    starts, group = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    chosen = np.zeros(len(order), bool)
    for name in ("roundness", *_FOLLOWED) if len(order) else ():
        values = table[name][order]
        for fold in (np.fmax, np.fmin)[: 1 + (name != "roundness")]:
            at = np.flatnonzero(values == fold.reduceat(values, starts)[group])
            chosen[at[np.diff(group[at], prepend=-1) > 0]] = True  # the earliest of equals
    return {name: column[order[chosen]] for name, column in table.items()}


class Selection:
    """Thins the steps from `first` up to `end`, in windows of a power of two, but for `whole`."""

    def __init__(self, run: Run, first: int, end: int, window: int, whole: Ranges) -> None:
        self._run, self._first, self._end, self._whole = run, first, end, whole
        self._shift = window.bit_length() - 1
        self.source, self._masks = Source(run.reader), Masks()
        self._keys = np.empty(0, np.int64)
        """The names and steps that stay, each as one number, in order."""

    def _key(self, names: Integers, steps: Integers) -> Integers:
        return names * self._end + steps

    def choose(self, check: Callable[[], None]) -> None:
        """Reads the steps in order. Only the last window's candidates are held as rows."""
        run, keys = self._run, [self._keys]
        waiting: list[_Table] = []
        columns = [*ANSWER_COLUMNS, *MERGED_COLUMNS, "mode", "shard", "extra"]
        for steps in step_windows([run], steps=(self._first, self._end - 1)):
            check()
            rows = self.source.rows_of(run.reader.table(list(dict.fromkeys(columns)), steps=steps))
            rows = rows.take(~is_exempt(rows))
            self._note_masks(rows)
            # Only where some of a step's rows are finite, or a diverged run would fill the memory.
            own, is_spoilt = self._key(rows["name"], rows["step"]), self._are_spoilt(rows)
            keys.append(
                np.intersect1d(own[is_spoilt], own[~is_spoilt]) if is_spoilt.any() else own[:0]
            )
            tables = [*waiting, *self._candidates(rows)]
            best = _extremes(
                {c: np.concatenate([t[c] for t in tables]) for c in tables[0]}, self._shift
            )
            is_open = best["step"] >> self._shift == int(steps[1]) >> self._shift
            keys.append(np.unique(best["key"][~is_open]))
            waiting = [{name: column[is_open] for name, column in best.items()}]
        self._keys = np.unique(np.concatenate([*keys, *(table["key"] for table in waiting)]))

    def _candidates(self, rows: Rows) -> Iterator[_Table]:
        """A name has two series: what `Tensor.series` gives, and its single rows on any worker."""
        views = [rows]
        if len(self._run.writers) > 1 or rows.may_repeat():
            answers = rows.answers("step", joins=True)
            views.insert(0, answers.take(answers["part"] == 0))
        for at, view in enumerate(views):
            table = {name: view[name].astype(float) for name in _FOLLOWED}
            table["roundness"] = np.where(
                view["mode_step"] > 0, view["mode_step"] & -view["mode_step"], 1 << 62
            )
            table["series"] = (view["name"] * 4 + view["mode"]) * 2 + at
            yield table | {"step": view["step"], "key": self._key(view["name"], view["step"])}

    def _note_masks(self, rows: Rows) -> None:
        firsts = rows.take(rows.map("name", lambda name: name not in self._masks.first_seen))
        firsts = firsts.sorted(-firsts["step"]).last_of_each("name")
        for at, is_masked in enumerate(self._look_masked(firsts).tolist()):
            self._masks.saw(firsts.text("name", at), int(firsts["step"][at]), is_masked)

    @staticmethod
    def _look_masked(rows: Rows) -> Mask:
        has_only_neginf = (rows["neginf_count"] > 0) & (rows["neginf_count"] == rows.nonfinite())
        has_finite = rows["neginf_count"] < rows["numel"]
        return np.asarray(has_only_neginf & has_finite & rows.where(may_be_masked))

    def _are_spoilt(self, rows: Rows) -> Mask:
        """Whether each row holds NaN or Inf, but for a mask that was there from the start."""
        is_mask = self._look_masked(rows) & rows.map("name", self._masks.from_start)
        return rows.hold_nonfinite() & ~is_mask

    def is_protected(self, rows: Rows) -> Mask:
        """Whether each row stays with its values. The rows must come from `source`."""
        return is_exempt(rows) | covers(self._whole, rows["step"])

    def stays(self, rows: Rows) -> Mask:
        stays = (rows["step"] < self._first) | (rows["step"] >= self._end)
        if len(self._keys):
            keys = self._key(rows["name"], rows["step"])
            stays |= self._keys.take(np.searchsorted(self._keys, keys), mode="clip") == keys
        return np.asarray(stays | self.is_protected(rows) | self._are_spoilt(rows))
