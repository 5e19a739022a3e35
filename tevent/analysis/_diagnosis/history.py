"""What a detector reads: one worker's training, as grids of steps by tensors, and as curves."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tevent._modes import step_words
from tevent.analysis._diagnosis import tensors as roles
from tevent.analysis._diagnosis.changes import noise
from tevent.analysis._diagnosis.sample import Curve, Sample, Table
from tevent.analysis._diagnosis.tensors import Tensor
from tevent.analysis._names import RATES
from tevent.analysis._rises import names_a_rival
from tevent.trials._descriptions import counted
from tevent.trials._rows import EVAL, Column, Mask
from tevent.trials._run import Run

_FIRST_VALUES = 3
_WORDS = {
    roles.PARAMETER: "parameters",
    roles.GRADIENT: "gradients",
    roles.UPDATE: "updates",
    roles.OUTPUT: "layers' outputs",
    roles.INPUT: "model's inputs",
    roles.LOSS_INPUT: "loss's inputs",
}


class Unchecked(Exception):
    """The record lacks what a detector needs. The message says what, and how to get it."""


class Moment(NamedTuple):
    step: int
    train_step: int | None
    earliest: int
    """How early it may really have been, which a thinned record or a slow change leaves open."""

    def __str__(self) -> str:
        return step_words(self.step, self.train_step)


class Grid:
    """`grid["l2"]` has a row for each of the history's steps and a column for each of `tensors`.

    It is NaN where nothing was recorded, or the tensor was not finite. Besides the stored
    statistics there are "rms", "peak" (the largest magnitude) and "zeros" (their share).
    """

    def __init__(self, tensors: Sequence[Tensor], make: Callable[[str], Column]) -> None:
        self.tensors, self._make, self._made = tensors, make, dict[str, Column]()

    def __getitem__(self, key: str) -> Column:
        if key not in self._made:
            if key == "rms":
                self._made[key] = self["l2"] / np.sqrt(self["numel"])
            elif key == "peak":
                self._made[key] = np.maximum(self["max"], -self["min"])
            else:
                self._made[key] = self._make(key)
        return self._made[key]

    @cached_property
    def known(self) -> Mask:
        return np.asarray(~np.isnan(self["l2"]))

    @cached_property
    def recorded(self) -> Mask:
        """For each step, whether it has any of the tensors."""
        return np.asarray(self.known.any(1))

    def those(self, chosen: Mask) -> list[Tensor]:
        return list(itertools.compress(self.tensors, chosen))

    def having(self, test: Callable[[Tensor], object]) -> Mask:
        return np.array([bool(test(tensor)) for tensor in self.tensors], bool)


class History:
    """`parameters`, `gradients` and `updates` have the same columns. All are in order of execution.

    `is_over` says that no more steps can follow. `whole` is given if `sample` has only the latest.
    """

    def __init__(
        self,
        run: Run,
        tensors: dict[int, Tensor],
        sample: Sample,
        worker: str,
        is_over: bool,
        whole: History | None = None,
    ) -> None:
        self.run, self.worker, self.is_over = run, worker, is_over
        self._tensors, self._sample, self._whole = tensors, sample, whole

    @property
    def overview(self) -> History:
        """The whole stretch, which may be thinned."""
        return self._whole or self

    # Tensors

    @cached_property
    def _table(self) -> Table:
        keys = ("step", "mode_step", "name", "role")
        return self._sample.table() or dict.fromkeys(keys, np.zeros(0, np.int64))

    @cached_property
    def _axis(self) -> tuple[Column, Column, Column]:
        """The steps, a row of the table for each, and each row's place among the steps."""
        steps = np.unique(self._table["step"])
        places, rows = np.searchsorted(steps, self._table["step"]), np.zeros(len(steps), int)
        rows[places] = np.arange(len(places))
        return steps, rows, places

    @property
    def steps(self) -> Column:
        return self._axis[0]

    @cached_property
    def ticks(self) -> Column:
        """The same steps, as training counts them."""
        return self._table["mode_step"][self._axis[1]]

    def _of_role(self, role: int) -> list[Tensor]:
        counts = np.bincount(self._table["name"][self._table["role"] == role])
        found = [(self._tensors[n], counts[n]) for n in np.flatnonzero(counts).tolist()]
        if len(found) * len(self.steps) > 16 * counts.sum():  # as with a new name at every step
            found = [(tensor, count) for tensor, count in found if 16 * count >= len(self.steps)]
        return sorted((tensor for tensor, _ in found), key=lambda tensor: tensor.order)

    def _grid(self, role: int, columns: Sequence[Tensor] | None = None) -> Grid:
        tensors = self._of_role(role) if columns is None else columns
        places = {tensor.stem: at for at, tensor in enumerate(tensors)}
        by_number = np.full(max(self._tensors, default=0) + 1, -1)
        for number, tensor in self._tensors.items():
            if tensor.role == role:
                by_number[number] = places.get(tensor.stem, -1)
        is_chosen = (column := by_number[self._table["name"]]) >= 0
        if columns is None and self.rates and is_chosen.any():
            # Calls after the last update, as in an attack, are no part of the training.
            counts, updated = self._table["train_step"], self.last_update
            is_chosen &= (self._table["step"] <= updated) | (counts != counts.max()) | (counts < 0)
        chosen = np.flatnonzero(is_chosen)
        cells = self._axis[2][chosen], column[chosen]
        table, shape = self._table, (len(self.steps), len(tensors))

        def make(key: str) -> Column:  # it must not hold `self`, or only a collection frees both
            grid = np.full(shape, np.nan)
            if len(chosen):
                grid[cells] = table[key][chosen]
            return grid

        return Grid(tensors, make)

    @cached_property
    def _weights(self) -> list[Tensor]:
        found: dict[str, Tensor] = {}
        for tensor in self._of_role(roles.PARAMETER) + self._of_role(roles.GRADIENT)[::-1]:
            found.setdefault(tensor.stem, tensor)
        return sorted(found.values(), key=lambda tensor: self.place_of(tensor.owner))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {t.owner: at for at, t in reversed(list(enumerate(self.outputs.tensors))) if t.owner}

    def place_of(self, layer: str) -> int:
        """The column of `outputs` that the layer, or else its nearest parent, gives; or -1."""
        while layer and layer not in self._places:
            layer = layer.rpartition(".")[0]
        return self._places.get(layer, -1)

    @cached_property
    def parameters(self) -> Grid:
        return self._grid(roles.PARAMETER, self._weights)

    @cached_property
    def gradients(self) -> Grid:
        return self._grid(roles.GRADIENT, self._weights)

    @cached_property
    def updates(self) -> Grid:
        return self._grid(roles.UPDATE, self._weights)

    @cached_property
    def outputs(self) -> Grid:
        return self._grid(roles.OUTPUT)

    @cached_property
    def inputs(self) -> Grid:
        return self._grid(roles.INPUT)

    @cached_property
    def loss_inputs(self) -> Grid:
        return self._grid(roles.LOSS_INPUT)

    def require(self, *wanted: int, steps: int = 3) -> None:
        """Raises `Unchecked` unless tensors of each role were recorded at so many steps."""
        for role in wanted:
            if (count := self._counts[role]) < steps:
                when = f"recorded at only {counted(count, 'step')}" if count else "not recorded"
                raise Unchecked(f"the {_WORDS[role]} are {when}")

    @cached_property
    def _counts(self) -> Column:
        held = np.zeros((roles.SETTING, len(self.steps)), bool)
        held[self._table["role"], self._axis[2]] = True
        return np.asarray(held.sum(1))

    # Numbers

    def _curves(self, points: dict[int, Any], role: int) -> list[Curve]:
        own = sorted(points, key=lambda number: self._tensors[number].order)
        own = [number for number in own if self._tensors[number].role == role]
        curves = (points[number].curve(self._tensors[number].name) for number in own)
        return [curve for curve in curves if len(curve.steps)]

    @cached_property
    def raw_losses(self) -> list[Curve]:
        return self._curves(self._sample.points, roles.LOSS)

    @cached_property
    def losses(self) -> list[Curve]:
        """The training losses, but for values that are not finite or led to no update."""
        curves = []
        for curve in self.raw_losses:
            is_trained, counts = ~np.isnan(curve.values), curve.train_steps
            if self.rates and counts[0] >= 0 and not curve.name.startswith("scalar/"):
                has_updated = curve.steps[-1] <= self.last_update
                is_trained &= np.diff(counts, append=counts[-1] + has_updated) != 0
            curves.append(curve.take(is_trained))
        return [curve for curve in curves if len(curve.steps)]

    def require_losses(self, values: int) -> list[Curve]:
        if not (found := [loss for loss in self.losses if len(loss.steps) >= values]):
            lack = f"has under {values} finite values" if self.raw_losses else "is not recorded"
            raise Unchecked(f"the training loss {lack}")
        return found

    @cached_property
    def validations(self) -> list[Curve]:
        """A point is the mean of the validation steps between two training steps."""
        return self._curves(self._sample.validations, roles.LOSS)

    @cached_property
    def settings(self) -> dict[str, Curve]:
        return {curve.name: curve for curve in self._curves(self._sample.points, roles.SETTING)}

    @property
    def rates(self) -> list[Curve]:
        return [curve for name, curve in self.settings.items() if RATES.fullmatch(name)]

    @property
    def last_update(self) -> int:
        """The last step with a learning rate, which each update records; or -1."""
        return int(max((rate.steps[-1] for rate in self.rates), default=-1))

    @cached_property
    def is_contest(self) -> bool:
        """Whether the losses trade off, as a GAN's do, so that none is meant to fall."""
        has_two = "scalar/learning_rate2" in self.settings
        repeats = any(np.median(loss.repeats) > 1 for loss in self.losses) or len(self.losses) > 1
        return (has_two and repeats) or any(names_a_rival(loss.name) for loss in self.losses)

    def loss_left(self, step: float = math.inf) -> float:
        """What share of the first loss was left by that step. It is NaN if that is not known."""
        if not self.overview.losses or self.overview.is_contest:
            return math.nan
        loss = self.overview.losses[0]
        values = loss.values[loss.steps <= step]
        if not len(values) or (first := np.median(values[:_FIRST_VALUES])) <= 0:
            return math.nan
        return float(np.median(values[-max(5, len(values) // 10) :]) / first)

    def worsens(self, step: int) -> bool:
        """Whether the loss is clearly higher just after this step than it was before."""
        for loss in self.losses[: not self.overview.is_contest]:
            at = int(np.searchsorted(loss.steps, step))
            if len(before := loss.values[:at][-24:]) >= 8:
                later = loss.values[at : at + 48]
                for width in (w for w in (4, 16) if w <= len(later)):
                    rise = np.convolve(later, np.ones(width) / width, "valid").max() - before.mean()
                    error = noise(before) * np.sqrt(1 / width + 1 / len(before))
                    if rise > max(5 * error, 0.15 * abs(before.mean())):
                        return True
        return False

    def states(self, prefix: str, mode: int | None = None) -> dict[str, tuple[Column, Column]]:
        """The steps and values of the states with this prefix, by the rest of their names. They
        are those of training, unless `mode` is EVAL."""
        found, writers = {}, self.run.writers
        first, last = self.span
        start = max([0, *(seam for seam in self.run.seams() if seam <= first)])
        for name, own in self.run.states().histories.items():
            parts = [
                both
                for (id, its_mode), both in (own.items() if name.startswith(prefix) else ())
                if writers[id].start.worker == self.worker and (its_mode >= EVAL) == (mode == EVAL)
            ]
            if parts:
                both = np.hstack(parts)
                both = both[:, np.argsort(both[0], kind="stable")]
                both = both[:, (both[0] >= start) & (both[0] <= last)]
                if both.size:
                    found[name.removeprefix(prefix)] = both[0].clip(first).astype(int), both[1]
        return found

    # Time

    @cached_property
    def _clock(self) -> tuple[Column, Column]:
        curves = [*self.raw_losses, *self.validations, *self.settings.values()]
        trained = self._table.get("train_step", self.steps)[self._axis[1]]
        steps, first = np.unique(np.hstack([self.steps, *(c.steps for c in curves)]), True)
        return steps, np.hstack([trained, *(curve.train_steps for curve in curves)])[first]

    @property
    def span(self) -> tuple[int, int]:
        """The first step and the last."""
        steps = self._clock[0]
        return (int(steps[0]), int(steps[-1])) if len(steps) else (0, -1)

    def train_steps(self, steps: Iterable[int]) -> list[int | None]:
        known, trained = self._clock
        counts = np.append(trained, trained[-1:] if len(known) else -1)
        return [None if n < 0 else n for n in counts[np.searchsorted(known, list(steps))].tolist()]

    def moment(self, step: Any, earliest: Any = None) -> Moment:
        earliest = step if earliest is None else earliest
        return Moment(int(step), self.train_steps([step])[0], int(earliest))

    def onset(self, step: int, known: Mask) -> Moment:
        """When something began that first shows at this step, going by the steps at which it was
        `known`. If those before were thinned, a break in the loss dates it."""
        steps = self.steps[known]
        if not len(before := steps[steps < step]):
            return self.moment(step, self.span[0])
        for loss in self.losses[:1]:
            if (found := _break_in(loss, before[-1], step)) is not None:
                return self.moment(found, before[-1] + 1)
        return self.moment(step, before[-1] + 1)


def _break_in(loss: Curve, after: int, until: int, width: int = 6) -> int | None:
    """The step in this range at which the loss rises most clearly, if it does so."""
    first, end = np.searchsorted(loss.steps, [after, until], "right")
    first, end = max(first, width), min(end, len(loss.steps) - 1)
    if end - first < 2:
        return None
    clarity = []
    for at in range(first, min(end, first + 4096)):
        before, later = loss.values[max(0, at - 3 * width) : at], loss.values[at : at + width]
        spread = np.abs(np.diff(before)).mean() + 0.01 * abs(before.mean())
        rise = min(later[0], later.mean()) - before[-width:].mean()
        clarity.append(rise / spread if spread else 0)
    return int(loss.steps[first + np.argmax(clarity)]) if max(clarity) > 3 else None
