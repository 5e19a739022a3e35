"""The rules that compare a tensor with itself at another step, worker or run."""

from __future__ import annotations

import contextlib
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from tevent.analysis._refreshing import no_refresh
from tevent.analysis._replicas import Replicas
from tevent.config import _validators
from tevent.config._validators import Flag, Magnitude, Names, Patterns, Several
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TensorUnavailableForStep
from tevent.rules._builtin.base import BuiltIn, Finding, Selective
from tevent.rules._builtin.selection import EVERYTHING, PARAMETERS, skipped_steps
from tevent.trials import Trial, create_trial
from tevent.trials._rows import TRAIN, Column, Mask, Rows, as_real
from tevent.trials.trial import run_of

_EXTREMES, _AVERAGES = ("min", "max"), ("mean", "abs_mean", "std")
_STATISTICS_ERROR = 2e-6
_COMPARED = ("numel", "nan_count", "posinf_count", "neginf_count", "digest", *_EXTREMES, *_AVERAGES)


@dataclass(frozen=True)
class Tolerance:
    """Tells whether two tensors are close as `numpy.allclose` does, by their rows if it can."""

    rtol: float
    atol: float
    equal_nan: bool

    def settle(self, a: Rows, b: Rows) -> tuple[Mask, Mask, Column]:
        """For each pair of rows: whether the tensors are surely close, whether they are surely not,
        and by how much some element differs at least."""
        largest = np.fmax(np.abs(b["min"]), np.abs(b["max"]))
        extremes, averages = (
            np.fmax.reduce([np.abs(a[column] - b[column]) for column in columns])
            for columns in (_EXTREMES, _AVERAGES)
        )
        gaps = np.fmax(extremes, averages - _STATISTICS_ERROR * largest)
        apart = gaps > self.atol + self.rtol * largest
        for count in _COMPARED[:4]:
            apart |= a[count] != b[count]
        if not self.equal_nan:
            apart |= a["nan_count"] > 0
        same = (a["digest"] == b["digest"]) & (a["digest"] != 0)
        same |= (a["min"] == a["max"]) & (b["min"] == b["max"]) & (extremes == 0)
        return same & ~apart, apart, gaps

    def compare(self, a: Column, b: Column) -> tuple[bool, float]:
        """Whether the values are close, and their largest difference."""
        if a.shape != b.shape:
            return False, np.nan
        close = np.allclose(a, b, self.rtol, self.atol, self.equal_nan)
        return close, float(np.fmax.reduce(np.abs(np.subtract(a, b, dtype=np.float64)), axis=None))


class UnchangedTensor(Selective):
    """Fires when a tensor has stayed the same over its last `num_steps` saved steps.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge. This or `tensor_regex` is required.
        tensor_regex: Patterns of names to judge, besides those collections.
        num_steps: How many saved steps in a row must each be close to the one before, counting the
            first.
        rtol: The relative tolerance, as in `numpy.allclose`.
        atol: The absolute tolerance.
        equal_nan: Whether NaN counts as close to NaN.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(UnchangedTensor(trial, collection_names="weights"), end_step=1000)
    """

    _JUDGES_NONFINITE = True

    num_steps: Several = 3
    rtol: Magnitude = 1e-5
    atol: Magnitude = 1e-8
    equal_nan: Flag = False

    def _prepare(self) -> None:
        self._require_selection()
        self._tolerance = Tolerance(self.rtol, self.atol, self.equal_nan)

    def _begin(self) -> None:
        self._carried: dict[str, Column] = {}
        """The columns of the last row of each series."""
        self._streaks: dict[Hashable, tuple[int, int]] = defaultdict(lambda: (-1, 1))
        """By series: the last step at which it was unchanged, and for how many saved steps."""
        self._compared_steps = 0

    def _judge(self, rows: Rows) -> None:
        chosen = self._chosen(rows)
        # Only what depends on the batch is expected to move outside training, or in a skipped step.
        trains = (chosen["mode"] <= TRAIN) & ~np.isin(chosen["step"], skipped_steps(rows))
        rows = chosen.take(trains | chosen.of_kind("input", "output", "loss", "scalar")).latest()
        rows, previous = self._with_previous(rows)
        self._compared_steps += sum(1 for _ in rows.by_step())
        same, apart, gaps = self._tolerance.settle(rows, previous)
        self._judged += int(apart.sum())
        series = rows.series() if not apart.all() else []
        for at in np.flatnonzero(~apart).tolist():
            step, before = int(rows["step"][at]), int(previous["step"][at])
            close, gap = (True, gaps[at]) if same[at] else self._compare_values(rows, at, before)
            self._judged += close is not None
            if close:
                ended, length = self._streaks[series[at]]
                length = length + 1 if ended == before else 2
                self._streaks[series[at]] = step, length
                if length >= self.num_steps:
                    words = f"has not changed over its last {length} saved steps"
                    self._fire_at(rows, at, (np.nan_to_num(gap), self.atol, words))

    def _doubt(self) -> str | None:
        if (doubt := super()._doubt()) or self._compared_steps + 1 >= self.num_steps:
            return doubt
        return f"it takes {self.num_steps} saved steps; {self._chosen.more_steps()}"

    def _with_previous(self, rows: Rows) -> tuple[Rows, Rows]:
        """The rows that follow another of their series, and for each the row that it follows."""
        carried = len(self._carried.get("step", ()))
        columns = {
            column: np.concatenate([self._carried.get(column, rows[column][:0]), rows[column]])
            for column in ("name", "mode", "worker", "step", *_COMPARED)
        }
        both = Rows(rows.source, carried + len(rows), columns.__getitem__)
        group, last = both.groups("name", "mode", "worker")
        self._carried = {column: values[last] for column, values in columns.items()}
        order = np.argsort(group, kind="stable")
        forerunner = np.full(len(group), -1)
        forerunner[order[1:]] = np.where(np.diff(group[order]) == 0, order[:-1], -1)
        has_one = forerunner[carried:] >= 0
        return rows.take(has_one), both.take(forerunner[carried:][has_one])

    def _compare_values(self, rows: Rows, at: int, before: int) -> tuple[bool | None, float]:
        """Whether a row's values are close to those at step `before`; None if not kept."""
        name, value = rows.text("name", at), rows.value(at)
        if value is not None:
            with no_refresh(self.base_trial), contextlib.suppress(TensorUnavailableForStep):
                # The earlier row may have moved to another file, so it is looked up again.
                earlier = self.base_trial.tensor(name).value(before, worker=rows.text("worker", at))
                return self._tolerance.compare(value, as_real(earlier))
        self._valueless[name] = None
        return None, math.nan


def _trials(value: object, name: str) -> list[Trial]:
    items = _validators.listed(value)
    if not all(isinstance(item, Trial | str | os.PathLike) for item in items):
        raise SMDebugTypeError(f"{name} must be trials or their paths, not {value!r}")
    return [item if isinstance(item, Trial) else create_trial(item, timeout=0) for item in items]


class SimilarAcrossRuns(BuiltIn):
    """Fires when a tensor is not close to that of the same name, step and worker in another run.

    Without values on both sides, it compares their statistics.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        other_trials: The runs to compare with, as trials or paths. Required.
        collection_names: Collections to judge, in place of all tensors.
        tensor_regex: Patterns of names to judge, besides those collections.
        rtol: The relative tolerance, as in `numpy.allclose`.
        atol: The absolute tolerance.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(SimilarAcrossRuns(trial, "runs/baseline", "weights"), end_step=1000)
    """

    _ROLE = EVERYTHING
    _JUDGES_NONFINITE = True

    other_trials: Annotated[Any, _trials] = None
    collection_names: Names = None
    tensor_regex: Patterns = None
    rtol: Magnitude = 1e-5
    atol: Magnitude = 1e-8

    def _prepare(self) -> None:
        if not self.other_trials:
            raise SMDebugValueError("SimilarAcrossRuns needs other_trials")
        self._tolerance = Tolerance(self.rtol, self.atol, equal_nan=True)
        self._unmatched = 0
        """How many rows had no counterpart in another run."""
        self._thinned = 0
        """How many of those its budget left out."""

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows).unreplaced()
        for other in self.other_trials if len(rows) else ():
            self._compare(rows, other)

    def _compare(self, rows: Rows, other: Trial) -> None:
        theirs = run_of(other).refresh(force=True).rows_at(np.unique(rows["step"]).tolist())
        theirs = theirs.take(theirs["counted"]).unreplaced()
        places = {key: at for at, key in enumerate(_identities(theirs))}
        found = np.array([places.get(key, -1) for key in _identities(rows)], np.int64)
        self._unmatched += len(unmatched := rows.take(found < 0))
        self._thinned += int(run_of(other).thinned_out(unmatched).sum())
        ours, theirs = rows.take(found >= 0), theirs.take(found[found >= 0])

        same, apart, gaps = self._tolerance.settle(ours, theirs)
        for at in np.flatnonzero(~same & ~apart & (ours["digest"] != 0)).tolist():
            a, b = ours.value(at), theirs.value(at)
            if a is not None and b is not None:
                close, gaps[at] = self._tolerance.compare(a, b)
                apart[at] = not close
        bounds = self.atol + self.rtol * np.fmax(np.abs(theirs["min"]), np.abs(theirs["max"]))

        def finding(at: int) -> Finding:
            extent = f"by {gaps[at]:.3g} or more" if gaps[at] > 0 else "in shape, NaN or Inf"
            return gaps[at], bounds[at], f"differs from that of the run {other.name} {extent}"

        self._fire_where(ours, apart, finding)

    def _shortfall(self) -> str:
        return "the runs share no tensor at any step; save the same collections at the same steps"

    def _doubt(self) -> str | None:
        if self._unmatched - self._thinned > self._judged:
            return f"only {self._judged} of {self._judged + self._unmatched} rows could be compared"
        return super()._doubt()

    def _caveat(self) -> str | None:
        return f"{self._unmatched} rows have no counterpart to compare" if self._unmatched else None


def _identities(rows: Rows) -> Sequence[tuple[int, str, str, int]]:
    keys, labels = rows.tuples("step", "worker", "name", "turn"), rows.source.labels
    workers, names = labels["worker"].texts, labels["name"].texts
    return [(step, workers[worker], names[name], turn) for step, worker, name, turn in keys]


class ReplicaMismatch(Selective):
    """Fires when workers hold different bytes for one parameter, or for one shard of it.

    It names the workers that differ from the majority. The job needs `include_workers="all"`.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of the parameters.
        tensor_regex: Patterns of names to judge, besides those collections.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(ReplicaMismatch(trial), end_step=1000)
    """

    _ROLE = PARAMETERS
    _FROM_OUTSIDE = True
    _JUDGES_NONFINITE = True

    def _judge(self, rows: Rows) -> None:
        replicas = Replicas(rows := self._chosen(rows).latest())
        self._judged += replicas.settled
        for code in replicas.unsettled_names:
            self._valueless[rows.source.names[code]] = None
        for at, reference, workers, versions in replicas.outliers():
            words = f"differs from {reference}'s; {workers} workers hold {versions} versions"
            self._fire_at(rows, at, (versions, 1, words))

    def _remedy(self) -> str:
        return "use ReductionConfig(digest=True)"

    def _shortfall(self) -> str:
        starts = [writer.start for writer in run_of(self.base_trial).writers.values()]
        if all(start.world_size == 1 for start in starts):
            return "the job had one worker"
        lack = "no parameter, or shard of one, was saved by two workers"
        if any(start.writing_workers > 1 for start in starts):
            return lack
        return f'{lack}; pass include_workers="all"'
