"""The rule on a loss that has stopped falling."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from tevent.config._modes import ModeKeys
from tevent.config._validators import Count, Flag, Magnitude, Mode
from tevent.rules._builtin.base import Finding, Selective
from tevent.rules._builtin.loss_series import Loss, OnLosses
from tevent.trials._rows import MODES

_STANDARD_ERRORS = 4
_LEAST_PATIENCE = 5


@dataclass
class _Course:
    """The history of one loss, in windows of `num_steps` steps."""

    window: list[float] = field(default_factory=list)
    opened_at: int | None = None
    previous: float | None = None
    best: float | None = None
    windows_to_best: int = 0
    windows_since: int = 0

    def close_window(self) -> tuple[float, float]:
        """Returns the window's mean, and how far noise alone may move it."""
        values, self.window = self.window, []
        chain = values if self.previous is None else [self.previous, *values]
        self.previous = values[-1]
        squares = [(b - a) * (b - a) for a, b in itertools.pairwise(chain)]
        error = math.sqrt(sum(squares) / max(1, len(squares)) / len(values))
        return sum(values) / len(values), _STANDARD_ERRORS * error


class LossNotDecreasing(Selective, OnLosses):
    """Fires when a loss's mean over a window of steps no longer beats the best window.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of the losses.
        tensor_regex: Patterns of names to judge, besides those collections.
        use_losses_collection: False makes `collection_names` or `tensor_regex` required.
        num_steps: The length of a window, in steps of the loss's mode.
        diff_percent: By how many percent a window must beat the best one.
        increase_threshold_percent: A rise of more than this, beyond the noise, fires at once.
        mode: The one mode to judge. GLOBAL judges each mode by itself.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(LossNotDecreasing(trial, num_steps=100, mode="TRAIN"), end_step=1000)
    """

    _JUDGES_NONFINITE = True

    use_losses_collection: Flag = True
    num_steps: Count = 10
    diff_percent: Magnitude = 0.1
    increase_threshold_percent: Magnitude = 5
    mode: Mode = ModeKeys.GLOBAL

    def _prepare(self) -> None:
        if not self.use_losses_collection:
            self._require_selection()

    def _begin(self) -> None:
        super()._begin()
        self._courses: dict[Hashable, _Course] = defaultdict(_Course)

    def _judge_losses(self, losses: Iterable[Loss]) -> None:
        for loss in losses:
            if self.mode not in (ModeKeys.GLOBAL, MODES[loss.mode]):
                continue
            course = self._courses[loss.series]
            course.window.append(loss.value)
            if course.opened_at is None or loss.mode_step - course.opened_at >= self.num_steps:
                course.opened_at = loss.mode_step
                if finding := self._judge_window(course):
                    self._fire(loss.step, loss.name, loss.worker, finding)

    def _judge_window(self, course: _Course) -> Finding | None:
        (mean, noise), best = course.close_window(), course.best
        if math.isnan(mean):
            return mean, best, "is not finite"
        needed = math.inf if best is None else best - abs(best) * self.diff_percent / 100
        self._judged += best is not None
        course.windows_since += 1
        if best is None or mean < needed:
            course.windows_to_best += course.windows_since
            course.best, course.windows_since = mean, 0
            return None

        allowed = best + abs(best) * self.increase_threshold_percent / 100
        if mean - noise > allowed:
            words = (
                f"rose to {mean:.4g}, over {self.increase_threshold_percent:g}% above {best:.4g}"
            )
            return mean, allowed, words
        is_flat = noise <= best - needed and mean - best <= best - needed
        if is_flat or course.windows_since >= max(_LEAST_PATIENCE, course.windows_to_best):
            words = f"averages {mean:.4g}, not {self.diff_percent:g}% under its best of {best:.4g}"
            return mean, needed, words
        return None

    def _shortfall(self) -> str:
        mode = "" if self.mode is ModeKeys.GLOBAL else f" of mode {self.mode.name}"
        return f"no loss was saved at two steps{mode} that lie {self.num_steps} or more apart"
