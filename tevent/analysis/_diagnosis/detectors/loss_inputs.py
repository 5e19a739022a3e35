"""A standard loss that is given something else than it expects."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tevent.analysis._diagnosis.changes import lasting, latest, median
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import Grid, History, Unchecked

_LOSSES = {
    "softmax": r"(?<!binary)crossentropy|softmaxce",
    "sigmoid": r"withlogits|sigmoidbinary|sigmoidbce",
    "log": r"nll",
    "binary": r"bce|binarycrossentropy",
    "squares": r"mse|l2loss",
    "distance": r"l1loss|huber",
}


class Given(NamedTuple):
    """Where the grid has a loss's prediction, and its target if that is recorded."""

    sort: str
    loss: str
    grid: Grid
    prediction: int
    target: int | None

    @property
    def classes(self) -> int:
        shape = self.grid.tensors[self.prediction].shape
        return shape[min(1, len(shape) - 1)] if shape else 1


def given(h: History) -> Iterator[Given]:
    """For each of the standard losses, which are known by their names."""
    places = {tensor.name: at for at, tensor in enumerate(h.loss_inputs.tensors)}
    result = h.outputs.tensors[-1].shape if h.outputs.tensors else ()
    for loss in h.losses:
        stem, letters = loss.name.removesuffix("_output_0"), loss.name.lower().replace("_", "")
        sort = next((key for key, pattern in _LOSSES.items() if re.search(pattern, letters)), None)
        if sort and (at := places.get(f"{stem}_input_0")) is not None:
            yield Given(sort, loss.name, h.loss_inputs, at, places.get(f"{stem}_input_1"))
        elif sort == "softmax" and len(h.losses) == 1 and len(result) == 2:
            # The model's result is presumed to be what the loss was given.
            yield Given(sort, loss.name, h.outputs, len(h.outputs.tensors) - 1, None)


def find(h: History) -> Iterator[Clue]:
    if not (losses := list(given(h))):
        raise Unchecked("the inputs of no standard loss are recorded")
    for loss in losses:
        yield from _squashed_twice(h, loss)
        yield from _broadcast(h, loss)


def _squashed_twice(h: History, loss: Given) -> Iterator[Clue]:
    low, high, mean = (loss.grid[key][:, loss.prediction] for key in ("min", "max", "mean"))
    are_shares = (low >= 0) & (high <= 1) & (high > low)
    sum_to_one = are_shares & (np.abs(mean * loss.classes - 1) < 0.005) & (loss.classes > 1)
    # Logits may stay between 0 and 1 while nothing is learnt, but then they stay close together.
    is_bounded = are_shares[~np.isnan(low)].all() and (~np.isnan(low)).sum() >= 12
    if not (is_bounded and (latest(high - low) > 0.5 or latest(low) < 0.01)):
        are_shares = sum_to_one
    is_wrong, what = {
        "softmax": (are_shares, "probabilities, and applies a softmax to them again"),
        "sigmoid": (are_shares, "probabilities, and applies a sigmoid to them again"),
        "log": (high > 1e-3, "positive numbers, where it expects the logarithms of probabilities"),
    }.get(loss.sort, (np.zeros(len(low), bool), ""))
    known, values = ~np.isnan(low), next(c.values for c in h.losses if c.name == loss.loss)
    row = int(lasting(is_wrong, known, min(4, known.sum()), np.inf))
    if loss.grid is h.outputs:
        # The script may do anything between the model and the loss, so the loss must confirm it.
        # After two softmaxes it stays within 1 of a floor, however large the logits grow.
        above = values - math.log(1 + (loss.classes - 1) / math.e)
        if len(values) < 100 or above.min() < -0.01 or above.max() > 1:
            return
        if row < 0 and latest(high - low) > 16 and np.median(above[-10:]) < 0.2:
            row = int(known.argmax())
    if row < 0:
        return
    layers = [t for t in h.outputs.tensors[-2:] if re.fullmatch("Softmax|Sigmoid", t.layer_type)]
    at = h.onset(h.steps[row], known)
    yield Clue(
        "double_softmax",
        at,
        f"From {at} on, {loss.loss.removesuffix('_output_0')} is given {what}.",
        series(h, "largest input of the loss", high, largest=median(high[row:])),
        loss.grid.tensors[loss.prediction].name,
        layers[-1].layer if layers else None,
    )


def _broadcast(h: History, loss: Given) -> Iterator[Clue]:
    if loss.sort not in ("squares", "distance") or loss.target is None:
        return
    a, b = (loss.grid.tensors[column] for column in (loss.prediction, loss.target))
    pairs = math.prod(
        map(max, zip(a.shape[::-1] + (1,) * 8, b.shape[::-1] + (1,) * 8, strict=False))
    )
    if a.size == b.size < pairs and "l2" not in loss.loss.lower():  # Gluon reshapes the target
        yield Clue(
            "loss_broadcast",
            at := h.moment(a.order[0]),
            f"From {at} on, {loss.loss.removesuffix('_output_0')} is given the shapes {a.shape} "
            f"and {b.shape}, so it compares every prediction with every target.",
            series(h, "training loss", next(c for c in h.losses if c.name == loss.loss)),
            tensor=a.name,
        )
