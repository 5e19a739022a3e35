"""The rules on a model's data: its input images, labels and predictions."""

from __future__ import annotations

import math
import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from tevent.config._validators import (
    Count,
    Flag,
    Magnitude,
    Names,
    OptionalCount,
    Patterns,
    Share,
    Text,
    Whole,
)
from tevent.exceptions import SMDebugValueError
from tevent.rules._builtin.base import BuiltIn, Finding
from tevent.rules._builtin.selection import Role, Selection
from tevent.trials._rows import TRAIN, Column, Rows

_LEAST_FOR_ERROR_RATE = 10
_LEAST_FOR_CONFUSION = 50


@dataclass
class _Tally:
    """What has been counted for one mode and worker."""

    confused: dict[int, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """By label: how often each class was predicted, since that label was last judged."""
    labels: Counter[int] = field(default_factory=Counter)
    unjudged: int = 0
    errors: dict[int, float] = field(default_factory=dict)
    """By label: the share that was mispredicted when it was last judged."""


@dataclass(frozen=True)
class _Batch:
    step: int
    mode: int
    worker: str
    labels_name: str
    predictions_name: str | None


def _classes(labels: Column, scores: Column | None, argmax: bool) -> tuple[Column, Column | None]:
    """Labels and predictions as flat class numbers.

    Scores have the classes on their last axis, or on axis 1.
    """
    if scores is not None:
        if scores.size != labels.size and scores.ndim > 1:
            last = scores.shape[: labels.ndim] == labels.shape or scores.ndim == 2
            scores = scores.argmax(-1 if last else 1)
        elif labels.ndim > 1 and labels.shape[-1] > 1 and (argmax or _is_one_hot(labels, scores)):
            labels, scores = labels.argmax(-1), scores.argmax(-1)
        elif scores.dtype.kind == "f" and (scores != np.rint(scores)).any():
            scores = scores > (0.5 if scores.min() >= 0 and scores.max() <= 1 else 0)
    elif argmax and labels.ndim > 1 and labels.shape[-1] > 1:
        labels = labels.argmax(-1)
    flat = np.rint(labels.ravel().astype(np.float64)).astype(np.int64)
    return flat, None if scores is None else scores.ravel().astype(np.int64)


def _is_one_hot(labels: Column, scores: Column) -> bool:
    return scores.dtype.kind == "f" and bool(np.allclose(labels.sum(-1), 1))


class _OnClasses(BuiltIn):
    """Pairs the labels (`_chosen`) with the predictions of the same step and worker."""

    def _begin(self) -> None:
        self._predictions: Selection
        self._tallies: dict[Hashable, _Tally] = defaultdict(_Tally)

    @abstractmethod
    def _judge_batch(self, batch: _Batch, labels: Column) -> None:
        """The batch's predictions, if it has any, have been counted in its tally."""

    def _judge(self, rows: Rows) -> None:
        labels, predictions = self._chosen(rows), self._predictions(rows)
        waiting: dict[Hashable, list[int]] = defaultdict(list)
        for at, key in enumerate(predictions.tuples("step", "worker")):
            waiting[key].append(at)
        for at, (step, worker, mode) in enumerate(labels.tuples("step", "worker", "mode")):
            pair = waiting[step, worker].pop(0) if waiting[step, worker] else None
            truth = self._value(labels, at)
            scores = None if pair is None else self._value(predictions, pair)
            if truth is not None:
                name = None if pair is None or scores is None else predictions.text("name", pair)
                batch = _Batch(step, mode, labels.text("worker", at), labels.text("name", at), name)
                self._add(batch, *_classes(truth, scores, getattr(self, "argmax", False)))

    def _add(self, batch: _Batch, labels: Column, predicted: Column | None) -> None:
        counted = labels >= 0  # frameworks mark padding with a negative label
        if predicted is not None:
            if len(predicted) != len(labels):
                raise SMDebugValueError(
                    f"at {self._step_words(batch.step)}, {batch.labels_name} has {len(labels)} "
                    f"labels but {batch.predictions_name} has {len(predicted)} predictions"
                )
            confused = self._tallies[batch.mode, batch.worker].confused
            pairs = zip(labels[counted].tolist(), predicted[counted].tolist(), strict=True)
            for (label, prediction), count in Counter(pairs).items():
                confused[label][prediction] += count
        self._judge_batch(batch, labels[counted])


class ClassImbalance(_OnClasses):
    """Fires when one class is far more common than another, or is mostly mispredicted.

    It needs the values of the labels, and for the second test those of the predictions.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        threshold_imbalance: The greatest healthy ratio of the commonest class to the rarest.
        threshold_misprediction: The greatest share of a class that may be mispredicted.
        samples: How many labels come between two judgements.
        argmax: Whether labels are scores by class, such as one-hot rows.
        labels_regex: Patterns of the names of the labels.
        predictions_regex: Patterns of the names of the predictions.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(ClassImbalance(trial, threshold_imbalance=5), end_step=1000)
    """

    threshold_imbalance: Magnitude = 10
    threshold_misprediction: Share = 0.7
    samples: Count = 500
    argmax: Flag = False
    labels_regex: Patterns = ".*labels"
    predictions_regex: Patterns = ".*predictions"

    def _prepare(self) -> None:
        self._chosen = self._selection(None, self.labels_regex)
        self._predictions = self._selection(None, self.predictions_regex)

    def _judge_batch(self, batch: _Batch, labels: Column) -> None:
        tally = self._tallies[batch.mode, batch.worker]
        tally.labels.update(labels.tolist())
        tally.unjudged += len(labels)
        if tally.unjudged < self.samples:
            return
        tally.unjudged = 0
        self._judged += 1
        ranked = tally.labels.most_common()
        (common, most), (rare, fewest) = ranked[0], ranked[-1]
        ratio, others = most / fewest, f"{fewest} of class {rare}"
        if common == rare:
            ratio, others = math.inf, "none of any other"
        if ratio > (bound := self.threshold_imbalance):
            words = f"has had {most} of class {common} and {others}, a ratio over {bound:g}"
            self._fire(batch.step, batch.labels_name, batch.worker, (ratio, bound, words))
        confused, limit = tally.confused, self.threshold_misprediction
        for label in sorted(confused):
            if (total := confused[label].total()) >= _LEAST_FOR_ERROR_RATE:
                wrong = 1 - confused.pop(label)[label] / total
                is_learning = batch.mode == TRAIN and wrong < tally.errors.get(label, math.inf)
                tally.errors[label] = wrong
                if wrong > limit and not is_learning:
                    words = (
                        f"missed {wrong:.0%} of {total} samples of class {label}, over {limit:.0%}"
                    )
                    name = batch.predictions_name or batch.labels_name
                    self._fire(batch.step, name, batch.worker, (wrong, limit, words))

    def _shortfall(self) -> str:
        return f"under samples={self.samples} labels were saved; {self._chosen.more_steps()}"

    def _caveat(self) -> str | None:
        return None if self._predictions.matched else self._predictions.advice()


class Confusion(_OnClasses):
    """Fires when a class is too seldom predicted as itself, or too often as one other class.

    It needs the values of labels and predictions. An untrained model fires, so start late.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        category_no: The number of classes. If given, a label beyond it is an error.
        labels: The name of the labels.
        predictions: The name of the predictions.
        labels_collection: Collections that hold labels too.
        predictions_collection: Collections that hold predictions too.
        min_diag: The least share of a class that must be predicted as itself.
        max_off_diag: The greatest share that may be predicted as any one other class.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(Confusion(trial, min_diag=0.8), start_step=900, end_step=1000)
    """

    category_no: OptionalCount = None
    labels: Text = "labels"
    predictions: Text = "predictions"
    labels_collection: Names = "labels"
    predictions_collection: Names = "predictions"
    min_diag: Share = 0.9
    max_off_diag: Share = 0.1

    def _prepare(self) -> None:
        self._chosen, self._predictions = self._named("labels"), self._named("predictions")

    def _begin(self) -> None:
        super()._begin()
        self._last: dict[Hashable, _Batch] = {}

    def _named(self, what: str) -> Selection:
        name, collections = getattr(self, what), getattr(self, f"{what}_collection")
        pattern = re.compile(rf"{re.escape(name)}(_\d+)?")
        advice = f'no {what} have been saved; call hook.save_tensor("{name}", {what}, "{what}")'
        role = Role(advice, also=lambda candidate, kind: bool(pattern.fullmatch(candidate)))
        return self._selection(role, collections=collections)

    def _judge_batch(self, batch: _Batch, labels: Column) -> None:
        if self.category_no and labels.max(initial=0) >= self.category_no:
            raise SMDebugValueError(
                f"{batch.labels_name} holds the class {labels.max()} at "
                f"{self._step_words(batch.step)}, but category_no is {self.category_no}"
            )
        if batch.predictions_name:
            self._last[batch.mode, batch.worker] = batch
            self._judge_classes(batch, _LEAST_FOR_CONFUSION)

    def _finish(self) -> None:
        """A run too short for any class is judged on what it has."""
        for batch in [] if self._judged else self._last.values():
            self._judge_classes(batch, 1)

    def _judge_classes(self, batch: _Batch, least: int) -> None:
        confused = self._tallies[batch.mode, batch.worker].confused
        for label in sorted(label for label, row in confused.items() if row.total() >= least):
            self._judged += 1
            if finding := self._fault(label, confused.pop(label)):
                self._fire(batch.step, batch.predictions_name, batch.worker, finding)

    def _fault(self, label: int, row: Counter[int]) -> Finding | None:
        total = row.total()
        right = row.pop(label, 0) / total
        rival, count = row.most_common(1)[0] if row else (None, 0)
        samples = f"of {total} samples of class {label}"
        if right < self.min_diag:
            words = f"got {right:.0%} {samples} right, under {self.min_diag:.0%}"
            return right, self.min_diag, f"{words}; it took {count} for class {rival}"
        if (share := count / total) > self.max_off_diag:
            words = f"took {share:.0%} {samples} for class {rival}, over {self.max_off_diag:.0%}"
            return share, self.max_off_diag, words
        return None

    def _shortfall(self) -> str:
        if self._predictions.matched:
            return "no step has both labels and predictions"
        return self._predictions.advice()


class CheckInputImages(BuiltIn):
    """Fires when the input images are not centred on zero.

    It judges each channel if the values were kept, and else the mean of all channels.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        threshold_mean: How far from 0 a channel's mean may be.
        threshold_samples: Over how many images a mean is taken.
        regex: Patterns of the names of the model's input.
        channel: The axis of the channels.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(CheckInputImages(trial, regex="^Net_input_0$"), end_step=1000)
    """

    _JUDGES_NONFINITE = True

    threshold_mean: Magnitude = 0.2
    threshold_samples: Count = 500
    regex: Patterns = ".*hybridsequential0_input_0"
    channel: Whole = 1

    def _prepare(self) -> None:
        self._chosen = self._selection(None, self.regex)

    def _begin(self) -> None:
        self._gathered: dict[Hashable, tuple[Column, int]] = {}

    def _judge(self, rows: Rows) -> None:
        rows = self._chosen(rows)
        overall = np.where(rows.nonfinite() > 0, np.nan, rows["mean"])
        for at, series in enumerate(rows.series()):
            stored = rows.stored(at)
            shape, means = stored["shape"] or [1], overall[at : at + 1]
            if len(shape) > 2 and (value := rows.source.value(stored)) is not None:
                if self.channel >= len(shape):
                    name = rows.text("name", at)
                    raise SMDebugValueError(f"{name} of shape {shape} has no axis {self.channel}")
                others = tuple(axis for axis in range(len(shape)) if axis != self.channel)
                means = value.mean(others, np.float64)
            key = series, len(means)
            totals, samples = self._gathered.pop(key, (0, 0))
            totals, samples = totals + means * shape[0], samples + shape[0]
            if samples < self.threshold_samples:
                self._gathered[key] = totals, samples
                continue
            self._judged += 1
            worst = int(np.abs(totals).argmax())
            if not abs(mean := totals[worst] / samples) <= self.threshold_mean:
                where = f" in channel {worst}" if len(totals) > 1 else ""
                words = f"has a mean of {mean:.3g}{where} over {samples} samples"
                words += f", further than {self.threshold_mean:g} from 0"
                self._fire_at(rows, at, (mean, self.threshold_mean, words))

    def _shortfall(self) -> str:
        advice = self._chosen.more_steps()
        return f"under threshold_samples={self.threshold_samples} samples were saved; {advice}"
