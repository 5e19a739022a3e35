"""The rule on a loss that rises and stays up."""

from __future__ import annotations

from collections import defaultdict

from tevent.analysis._rises import LEAST_VALUES, Rises
from tevent.analysis._splits import Summaries, names_validation
from tevent.config._validators import Count, Magnitude
from tevent.rules._builtin.base import Selective
from tevent.rules._builtin.selection import LOSSES
from tevent.trials._rows import TRAIN, Rows


class DivergingLoss(Selective):
    """Fires when a training loss rises and stays up.

    The loss must have risen by more than its noise, and have given up a third of its progress.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        collection_names: Collections to judge, in place of the training losses.
        tensor_regex: Patterns of names to judge, besides those collections.
        threshold: The least rise, as a share of the best level.
        patience: The fewest steps for which the loss must stay up, unless it explodes or the run
            ends.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(DivergingLoss(trial, threshold=1), end_step=1000)
    """

    _ROLE = LOSSES
    _RECALLS = True
    _NEEDS = ("mean",)

    threshold: Magnitude = 0.5
    patience: Count = 100

    def _prepare(self) -> None:
        self._told: dict[tuple[str, str], int] = {}
        """The last step at which each loss fired, so that the end does not repeat it."""

    def _begin(self) -> None:
        self._summaries = Summaries()
        self._rises: dict[str, Rises] = defaultdict(lambda: Rises(self.threshold, self.patience))
        """By worker."""

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows)
        rows = rows.take((rows["mode"] <= TRAIN) | self._summaries.mask(rows))
        if self._chosen.role:  # a validation loss that the user chose is judged
            rows = rows.take(~rows.where(names_validation))
        rows = rows.take(rows.nonfinite() == 0)
        names, workers = rows.source.names, rows.source.labels["worker"].texts
        repeats = defaultdict(list)
        for step, worker, name, mean in rows.tuples("step", "worker", "name", "mean"):
            repeats[step, workers[worker], names[name]].append(mean)
        for (step, worker, name), values in repeats.items():
            greatest = max(values) if len(values) > 1 else None
            if self._rises[worker].add(name, step, min(values), greatest):
                self._judge_curve(worker, name, at_end=False)

    def _finish(self) -> None:
        for worker, rises in self._rises.items():
            for name, curve in rises.curves.items():
                curve.close()
                self._judge_curve(worker, name, at_end=True)

    def _judge_curve(self, worker: str, name: str, at_end: bool) -> None:
        curve, rise = self._rises[worker].curves[name], self._rises[worker].rise(name, at_end)
        self._judged += len(curve.levels) >= LEAST_VALUES
        if rise and self._told.get((worker, name)) != curve.last_step:
            self._told[worker, name] = curve.last_step
            words = (
                f"rose from {rise.lowest:.4g} to {rise.level:.4g}, and has been over "
                f"{rise.limit:.4g} since {self._step_words(rise.since)}"
            )
            self._fire(curve.last_step, name, worker, (rise.level, rise.limit, words))

    def _shortfall(self) -> str:
        advice = self._chosen.more_steps() if self._rises else "only validation losses were saved"
        return f"it takes {LEAST_VALUES} finite values of a training loss; {advice}"
