"""The rules that hold a series against its own recent past."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np

from tevent.analysis._baseline import LEAST_GRADIENT_DEVIATION, LEAST_LOSS_DEVIATION, Baseline
from tevent.config._validators import Magnitude, Several
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import Selective
from tevent.rules._builtin.loss_series import Loss, OnLosses
from tevent.rules._builtin.selection import GRADIENTS
from tevent.trials._descriptions import some
from tevent.trials._rows import Rows
from tevent.trials.trial import run_of

_Series = tuple[Any, ...]


class _Spike(Selective):
    _RECALLS = True
    _LEAST_DEVIATION: ClassVar[float]

    threshold: Magnitude = 10.0
    window: Several = 50
    warmup: Several = 10

    def _prepare(self) -> None:
        if self.warmup > self.window:
            raise SMDebugValueError(f"{self.rule_name}'s warmup cannot exceed its window")

    def _begin(self) -> None:
        super()._begin()
        self._baselines: dict[_Series, Baseline] = defaultdict(lambda: Baseline(self.window))

    def _crossed(self, series: _Series, value: float, step: int) -> tuple[float, str] | None:
        """Adds the value to its series. If it is a spike, returns the limit and what to say."""
        baseline, crossed = self._baselines[series], None
        if value and not baseline.peak:  # a term that was switched off has set no scale
            baseline = self._baselines[series] = Baseline(self.window)
        if len(baseline.values) >= self.warmup:
            self._judged += 1
            baseline.judged_at = step
            limit = baseline.limit_crossed(value, self.threshold, self._LEAST_DEVIATION)
            if limit is not None:
                crossed = limit, f"past {limit:.4g}, from a recent median of {baseline.median:.4g}"
        baseline.add(value, crossed is not None, step)
        return crossed

    def _shortfall(self) -> str:
        return f"it takes more than {self.warmup} saved steps; {self._chosen.more_steps()}"


class LossSpike(_Spike, OnLosses):
    """Fires when a loss jumps far above its recent median, or is not finite.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of the losses.
        tensor_regex: Patterns of names to judge, besides those collections.
        threshold: How many deviations above the median a spike lies.
        window: How many of the latest values the median and the deviation come from.
        warmup: How many values it takes before any is judged.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(LossSpike(trial, threshold=5), end_step=1000)
    """

    _LEAST_DEVIATION = LEAST_LOSS_DEVIATION
    _JUDGES_NONFINITE = True

    def _caveat(self) -> str | None:
        judged = {key[0] for key, past in self._baselines.items() if past.added > self.warmup}
        short = list(dict.fromkeys(name for name, *_ in self._baselines if name not in judged))
        if not short or self._ledger.firing_steps:
            return None
        return f"too few values of {some(short, 1)} were saved to judge"

    def _judge_losses(self, losses: Iterable[Loss]) -> None:
        for loss in losses:
            if not math.isfinite(value := loss.value):
                self._fire(loss.step, loss.name, loss.worker, (value, None, "is not finite"))
            elif crossed := self._crossed(loss.series, value, loss.mode_step):
                finding = value, crossed[0], f"jumped to {value:.4g}, {crossed[1]}"
                self._fire(loss.step, loss.name, loss.worker, finding)


class GradientSpike(_Spike):
    """Fires when the norm of all of a worker's gradients jumps far above its recent median.

    It names the largest gradient, and leaves NaN and Inf to `ExplodingTensor`.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of the gradients.
        tensor_regex: Patterns of names to judge, besides those collections.
        threshold: How many deviations above the median a spike lies.
        window: How many of the latest values the median and the deviation come from.
        warmup: How many values it takes before any is judged.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(GradientSpike(trial, window=100), end_step=1000)
    """

    _LEAST_DEVIATION = LEAST_GRADIENT_DEVIATION
    _ROLE = GRADIENTS
    _NEEDS = ("l2",)

    def _doubt(self) -> str | None:
        judged = max((past.judged_at for past in self._baselines.values()), default=-1)
        seen = max((step for past in self._baselines.values() for step in past.steps), default=-1)
        if 0 <= 2 * judged < seen and "gradient" in run_of(self.base_trial).strides():
            return f"the run's later half has too few gradients; {self._chosen.more_steps()}"
        return super()._doubt()

    def _judge(self, rows: Rows) -> None:
        rows = self._whole(rows)
        group, last = rows.groups("step", "worker")
        norms = np.sqrt(np.bincount(group, rows["l2"] ** 2))
        finite = np.bincount(group, rows.nonfinite()) == 0
        # Steps that save much more or less than others have a baseline of their own.
        sizes = np.rint(np.log2(np.bincount(group, rows["numel"]))).tolist()
        modes, workers, steps = (rows[c][last].tolist() for c in ("mode", "worker", "mode_step"))
        is_thinned = functools.cache(lambda: "gradient" in run_of(self.base_trial).strides())
        for index in np.flatnonzero(finite).tolist():
            norm, step = float(norms[index]), steps[index]
            past = self._baselines[series := (modes[index], workers[index], sizes[index])]
            if past.steps and step - past.steps[-1] > 4 and is_thinned():
                past.space_out(step - past.steps[-1])
            if crossed := self._crossed(series, norm, step):
                first = int(np.searchsorted(rows["step"], rows["step"][last[index]]))
                members = first + np.flatnonzero(group[first : last[index] + 1] == index)
                words = f"leads a jump of the gradient norm to {norm:.4g}, {crossed[1]}"
                largest = members[rows["l2"][members].argmax()]
                self._fire_at(rows, largest, (norm, crossed[0], words))
