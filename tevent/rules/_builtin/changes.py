"""The rules on how a tensor changes from one saved step to the next."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from tevent.config._validators import Flag, Magnitude, OptionalCount, Several
from tevent.exceptions import SMDebugValueError, TensorUnavailableForStep
from tevent.rules._builtin.base import KEEP_VALUES, BuiltIn, Finding, Selective
from tevent.rules._builtin.selection import UPDATES, WEIGHTS, skipped_steps
from tevent.rules._builtin.tolerance import COMPARED, Tolerance
from tevent.trials._descriptions import some
from tevent.trials._rows import TRAIN, Column, Rows, as_real
from tevent.trials.trial import run_of


class WeightUpdateRatio(BuiltIn):
    """Fires when the L2 norm of a weight's change, over that of the weight, leaves a band.

    The change comes from the collection `updates`, or else from the weights' kept values.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        num_steps: The fewest steps over which to measure a change. More than 1 needs the values.
        large_threshold: The greatest healthy ratio.
        small_threshold: The least healthy ratio.
        epsilon: Added to the weight's norm before dividing.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(WeightUpdateRatio(trial, large_threshold=0.1), end_step=1000)
    """

    _ROLE = WEIGHTS

    num_steps: OptionalCount = None
    large_threshold: Magnitude = 10.0
    small_threshold: Magnitude = 1e-8
    epsilon: Magnitude = 1e-9

    def _prepare(self) -> None:
        if self.small_threshold > self.large_threshold:
            raise SMDebugValueError("WeightUpdateRatio's small_threshold is above large_threshold")
        self._updates = self._selection(UPDATES)
        self._updated: set[str] = set()
        """The weights that have a row in `updates` at some step."""

    def _begin(self) -> None:
        self._earlier: dict[Hashable, tuple[int, Column]] = {}

    def _judge(self, rows: Rows) -> None:
        rows = rows.training()
        weights = self._chosen(rows).latest()
        # A step that a scaler skipped changes nothing, and is no start for a comparison either.
        weights = weights.take(~np.isin(weights["step"], skipped_steps(rows)))
        weights = weights.take(weights.nonfinite() == 0)
        changes = self._recorded_changes(weights, rows)
        norms = weights["l2"].copy()
        without = np.isnan(changes) & (weights["digest"] == 0)
        for code in np.unique(weights["name"][without]):
            self._valueless[rows.source.names[code]] = None
        series = weights.series()
        for at in np.flatnonzero(np.isnan(changes) & ~without).tolist():
            changes[at], norms[at] = self._measured_change(weights, at, series[at])

        known = (changes >= 0) & (norms > 0)  # a weight that begins at zero has no ratio
        weights, ratios = weights.take(known), (changes / (norms + self.epsilon))[known]

        def finding(at: int) -> Finding:
            side, bound = "under", self.small_threshold
            if ratios[at] > self.large_threshold:
                side, bound = "over", self.large_threshold
            if not ratios[at]:
                return 0, bound, "did not change: it is frozen, or no update reaches it"
            return ratios[at], bound, f"changed by {ratios[at]:.3g} of its norm, {side} {bound:g}"

        fires = (ratios > self.large_threshold) | (ratios < self.small_threshold)
        self._fire_where(weights, fires, finding)

    def _recorded_changes(self, weights: Rows, rows: Rows) -> Column:
        """The norm of each weight's row in `updates`, or NaN."""
        updates = self._updates(rows)
        if (self.num_steps or 1) > 1 or not len(updates):
            return np.full(len(weights), np.nan)
        names = rows.source.names
        self._updated.update(names[code].partition("/")[2] for code in np.unique(updates["name"]))
        updates = updates.replacing({"l2": np.where(updates.nonfinite(), np.inf, updates["l2"])})
        norms = {
            (step, worker, names[name].partition("/")[2]): norm
            for step, worker, name, norm in updates.tuples("step", "worker", "name", "l2")
        }
        keys = weights.tuples("step", "worker", "name")
        return np.array([norms.get((s, w, names[n]), np.nan) for s, w, n in keys], np.float64)

    def _measured_change(self, weights: Rows, at: int, series: Hashable) -> tuple[float, float]:
        """From kept values: the norms of a weight's change and of its earlier value, or NaN."""
        step = int(weights["mode_step"][at])
        then, earlier = self._earlier.get(series, (None, None))
        if then is not None and step - then < (self.num_steps or 1):
            return math.nan, math.nan
        if (value := self._value(weights, at)) is None:
            return math.nan, math.nan
        self._earlier[series] = step, value
        if earlier is None or earlier.shape != value.shape:
            return math.nan, math.nan
        before = earlier.astype(np.float64)
        return float(np.linalg.norm(value - before)), float(np.linalg.norm(before))

    def _without_values(self) -> str | None:
        # Once the optimizer's steps have been seen, a weight without an update got none.
        return None if self._updated else super()._without_values()

    def _remedy(self) -> str:
        if (self.num_steps or 1) > 1:
            return KEEP_VALUES
        if run_of(self.base_trial).includes("updates"):
            return f"register the optimizer, so that its updates are seen, or {KEEP_VALUES}"
        return f'save "updates" too, or {KEEP_VALUES}'

    def _shortfall(self) -> str:
        if self._updated:
            return "no finite weight but zeros was saved at a step that has its update"
        return super()._shortfall()

    def _caveat(self) -> str | None:
        frozen = [name for name in self._valueless if name not in self._updated]
        if not (frozen and self._updated):
            return None
        return f"passed over as frozen, or in no registered optimizer: {some(frozen, 3)}"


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
        self._streaks: dict[Hashable, tuple[int, int]] = defaultdict(lambda: (-1, 1))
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

    def _with_previous(self, rows: Rows) -> tuple[Rows, dict[str, Column]]:
        """The rows that follow another of their series, and the columns of those others."""
        carried = len(self._carried.get("step", ()))
        both = {
            column: np.concatenate([self._carried.get(column, rows[column][:0]), rows[column]])
            for column in ("name", "mode", "worker", "step", *COMPARED)
        }
        group, last = Rows(rows.source, carried + len(rows), both.__getitem__).groups(
            "name", "mode", "worker"
        )
        self._carried = {column: values[last] for column, values in both.items()}
        order = np.argsort(group, kind="stable")
        forerunner = np.full(len(group), -1)
        forerunner[order[1:]] = np.where(np.diff(group[order]) == 0, order[:-1], -1)
        forerunner = forerunner[carried:]
        has_one = forerunner >= 0
        return rows.take(has_one), {c: values[forerunner[has_one]] for c, values in both.items()}

    def _compare_values(self, rows: Rows, at: int, before: int) -> tuple[bool | None, float]:
        """Whether a row's values are close to those at step `before`; None if not kept."""
        name, value = rows.text("name", at), rows.value(at)
        if value is not None:
            with contextlib.suppress(TensorUnavailableForStep):
                # The earlier row may have moved to another file, so it is looked up again.
                earlier = self.base_trial.tensor(name).value(before, worker=rows.text("worker", at))
                return self._tolerance.compare(value, as_real(earlier))
        self._valueless[name] = None
        return None, math.nan
