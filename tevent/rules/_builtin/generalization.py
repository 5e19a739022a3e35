"""The rules that compare training with validation, epoch by epoch."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from tevent.analysis._splits import Summaries, stem_and_split
from tevent.config._validators import Count, Magnitude, Patterns, Whole
from tevent.rules._builtin.loss_series import Loss, OnLosses, pooled
from tevent.trials._rows import EVAL, TRAIN, Rows


def _validates(loss: Loss) -> bool:
    by_name = stem_and_split(loss.name)[1]
    return loss.mode == EVAL if by_name is None else by_name


def _stem(loss: Loss) -> str:
    return stem_and_split(loss.name)[0]


@dataclass
class _Epoch:
    """Each series of losses, pooled over the epoch's training or over its validation."""

    training: dict[Hashable, Loss] = field(default_factory=dict)
    validation: dict[Hashable, Loss] = field(default_factory=dict)
    last: Loss | None = None

    def add(self, loss: Loss) -> None:
        phase = self.validation if _validates(loss) else self.training
        earlier = phase.get(loss.series)
        self.last = phase[loss.series] = pooled([earlier, loss]) if earlier else loss

    def is_over_at(self, loss: Loss) -> bool:
        if not (self.validation and self.last):
            return False
        if loss.mode == EVAL:  # the training in between may have saved no loss
            return self.last.mode == EVAL and self.last.stretch != loss.stretch
        steps = (validation.step for validation in self.validation.values())
        return not _validates(loss) and min(steps) < loss.step

    def pairs(self) -> Iterator[tuple[Loss, Loss]]:
        """Pairs of a training loss and the validation of the same loss on one data set."""
        training: dict[str, Loss] = {}
        for loss in sorted(self.training.values(), key=lambda loss: loss.mode):
            training.setdefault(_stem(loss), loss)  # an EVAL of the training set is second best
        by_data_set = defaultdict(list)
        for loss in self.validation.values():
            by_data_set[loss.data_set].append(loss)
        for losses in by_data_set.values():
            others = training.keys() - map(_stem, losses)
            for loss in losses:
                # `eval_news_loss` goes with `loss`. A lone pair goes together whatever its names.
                is_alone = len(training) == len(losses) == 1
                stems = [stem for stem in others if is_alone or stem in _stem(loss)]
                if _stem(loss) in training:
                    yield training[_stem(loss)], loss
                elif len(stems) == 1:
                    yield training[stems[0]], loss


class _ByEpoch(OnLosses):
    """An epoch is a stretch of training and the validation after it. It ends when training goes on
    at a later step."""

    def _begin(self) -> None:
        super()._begin()
        self._epochs: dict[str, _Epoch] = defaultdict(_Epoch)
        self._summaries = Summaries()
        self._summed_up: set[tuple[int, str]] = set()

    def _judge(self, rows: Rows) -> None:
        chosen = self._chosen(rows)
        summaries = chosen.take(self._summaries.mask(chosen)).tuples("step", "name")
        self._summed_up.update((step, rows.source.names[name]) for step, name in summaries)
        super()._judge(rows)

    @abstractmethod
    def _judge_epoch(self, epoch: _Epoch) -> None: ...

    def _judge_step(self, loss: Loss) -> None:
        """Sees each training loss as it comes."""

    def _judge_losses(self, losses: Iterable[Loss]) -> None:
        losses = (
            loss._replace(mode=TRAIN) if (loss.step, loss.name) in self._summed_up else loss
            for loss in losses
        )
        for loss in sorted(losses, key=lambda loss: (loss.step, _validates(loss))):
            if loss.mode > EVAL:
                continue
            if self._epochs[loss.worker].is_over_at(loss):
                self._judge_epoch(self._epochs.pop(loss.worker))
            self._epochs[loss.worker].add(loss)
            if loss.mode != EVAL and not _validates(loss):
                self._judge_step(loss)

    def _finish(self) -> None:
        self._judge_losses(self._last_points(apart=False))
        for worker, epoch in sorted(self._epochs.items()):
            if epoch.validation:
                self._judge_epoch(epoch)
            del self._epochs[worker]


class Overfit(_ByEpoch):
    """Fires when the validation loss stays well above the training loss.

    An epoch is a stretch of training and the validation after it.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        tensor_regex: Patterns of names to judge, in place of the losses.
        start_step: The global step from which to judge.
        patience: It fires after more than this many such epochs in a row.
        ratio_threshold: The greatest healthy gap, as a share of the training loss.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(Overfit(trial, ratio_threshold=0.2), end_step=1000)
    """

    tensor_regex: Patterns = None
    start_step: Whole = 0
    patience: Whole = 1
    ratio_threshold: Magnitude = 0.1

    def _begin(self) -> None:
        super()._begin()
        self._streaks: Counter[Hashable] = Counter()
        self._compared: Counter[Hashable] = Counter()

    def _judge_epoch(self, epoch: _Epoch) -> None:
        for training, loss in epoch.pairs():
            gap, key = loss.value - training.value, loss.series
            if loss.step < self.start_step or math.isnan(gap) or math.isinf(training.value):
                continue
            self._compared[key] += 1
            self._judged += self._compared[key] > self.patience
            ratio = gap / abs(training.value) if training.value else gap * math.inf
            self._streaks[key] = self._streaks[key] + 1 if ratio > self.ratio_threshold else 0
            if self._streaks[key] > self.patience:
                words = (
                    f"averages {loss.value:.4g} in validation and {training.value:.4g} in "
                    f"training, a gap of {ratio:.0%}, over {100 * self.ratio_threshold:g}%"
                )
                self._fire(loss.step, loss.name, loss.worker, (ratio, self.ratio_threshold, words))

    def _shortfall(self) -> str:
        if self._compared:
            return (
                f"it takes {self.patience + 1} epochs with a training and a validation loss, and "
                f"there are {max(self._compared.values())}"
            )
        return (
            f"no validation loss follows a finite training loss from step {self.start_step} on; "
            'save "losses" at steps of both modes.TRAIN and modes.EVAL; set_mode names a mode'
        )


@dataclass
class _Record:
    best: float = math.inf
    last: float = math.inf
    misses: int = 0
    count: int = 0


class Overtraining(_ByEpoch):
    """Fires when a loss has not beaten its best epoch for several epochs.

    An epoch is a stretch of training and the validation after it. Before the first validation each
    saved step counts as one, and a move of more than `delta` restarts the count.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        patience_train: How many epochs without a new best make a training loss fire.
        patience_validation: The same for a validation loss.
        delta: By how much a loss must beat its best.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(Overtraining(trial, patience_validation=3), end_step=1000)
    """

    patience_train: Count = 5
    patience_validation: Count = 10
    delta: Magnitude = 0.01

    def _begin(self) -> None:
        super()._begin()
        self._records: dict[Hashable, _Record] = defaultdict(_Record)
        self._validations = 0
        """The most epochs that any one validation loss has had."""

    def _judge_step(self, loss: Loss) -> None:
        if not self._validations:
            record = self._records[loss.series, "steps"]
            if abs(loss.value - record.last) > self.delta:
                record.best = math.inf
            self._compare(record, loss, self.patience_train, "training steps")

    def _judge_epoch(self, epoch: _Epoch) -> None:
        for series, loss in epoch.training.items():
            self._compare(self._records[series], loss, self.patience_train, "epochs of training")
        for series, loss in epoch.validation.items():
            self._compare(self._records[series], loss, self.patience_validation, "validations")
            self._validations = max(self._validations, self._records[series].count)

    def _compare(self, record: _Record, at: Loss, patience: int, what: str) -> None:
        record.count += 1
        self._judged += record.count > patience
        loss = record.last = at.value
        needed = record.best - self.delta
        record.misses += 1
        if loss < needed:
            record.best, record.misses = loss, 0
        if record.misses >= patience:
            words = f"has not fallen below {needed:.4g} in {record.misses} {what}"
            self._fire(at.step, at.name, at.worker, (loss, needed, f"is {loss:.4g}, and {words}"))

    def _lack(self) -> str | None:
        """The steps before the first validation say nothing of the epochs after it."""
        if 0 < self._validations <= self.patience_validation and not self._ledger.firing_steps:
            return (
                f"it takes {self.patience_validation + 1} validations, and there are "
                f"{self._validations}; lower patience_validation"
            )
        return super()._lack()

    def _shortfall(self) -> str:
        return f"it takes {self.patience_train + 1} saved steps of a training loss"
