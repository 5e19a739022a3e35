"""Layers whose units pass on no gradient, since they are off or at the end of their range."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import lasting, median
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import GRADIENT, OUTPUT, Tensor
from tevent.analysis._names import RELU_CLASSES, SQUASHING_CLASSES
from tevent.trials._rows import Column

_MANY_DEAD, _MOST_DEAD = 0.7, 0.8
_SILENT = 0.995  # of a ReLU's outputs; sparse codes have fewer zeros
_FLATTISH, _FLAT = 0.2, 0.05  # the mean slope, as a share of the steepest
_PASSES_ON = re.compile("Identity|Norm|Dropout")


def _is_relu(tensor: Tensor) -> bool:
    return bool(re.search(RELU_CLASSES, tensor.layer_type or tensor.name))


def _dead_shares(h: History) -> Column:
    """For each bias, the share of its layer's units that were off for a whole batch.

    Their bias gets a gradient of exactly zero, and so does their row of weights. That holds for a
    ReLU that is only a function, too. A layer without a bias counts if all its gradient is zero.
    """
    tensors, zeros = h.parameters.tensors, h.gradients["zeros"]
    shares = np.full(zeros.shape, np.nan)
    layers: dict[str, list[int]] = {}
    for column in np.flatnonzero(h.gradients.known.any(0)).tolist():
        later = h.outputs.tensors[h.place_of(tensors[column].owner) + 1 :][:4]
        after = next((t.layer_type for t in later if not _PASSES_ON.search(t.layer_type)), "")
        if not (re.search(SQUASHING_CLASSES, after) or "Embed" in tensors[column].layer_type):
            layers.setdefault(tensors[column].owner, []).append(column)
    for columns in list(layers.values())[:-1]:  # the last layer's units are the model's answers
        share = zeros[:, columns].min(1)
        has_bias = any(len(tensors[column].shape) == 1 for column in columns)
        shares[:, columns[0]] = share if has_bias else np.floor(share)
    shares[~(h.gradients["l2"] > 0).any(1)] = np.nan  # the loss itself has no gradient
    return shares


def dead(h: History) -> Iterator[Clue]:
    relus = h.outputs.having(_is_relu)
    if not relus.any():
        h.require(GRADIENT)
    silent = lasting(h.outputs["zeros"] > _SILENT, h.outputs.known & relus, least=2)
    shares = _dead_shares(h)
    for least in (1 - 1e-9, _MOST_DEAD, _MANY_DEAD):
        if ((since := lasting(shares > least, ~np.isnan(shares))) >= 0).any():
            break
    if (since >= 0).any():  # the deepest one starves those before it
        tensor = h.parameters.tensors[column := int(np.flatnonzero(since >= 0)[-1])]
        values, name = shares[:, column], f"gradient/{tensor.stem}"
        row = max(0, int(lasting(values > _MANY_DEAD, ~np.isnan(values))))
    if (silent >= 0).any():
        relu = int((silent >= 0).argmax())
        if (since < 0).all() or relu + 1 < h.place_of(tensor.owner):
            tensor, row, least = h.outputs.tensors[relu], silent[relu], 1
            values, name = h.outputs["zeros"][:, relu], tensor.name
    elif (since < 0).all():
        return
    share, at = float(median(values[row:])), h.onset(h.steps[row], ~np.isnan(values))
    # With a few examples in a batch, or a loss of nearly 0, living units get no gradient either.
    batch = max((t.size / max(t.shape[-1:] or [1]) for t in h.outputs.tensors), default=8)
    is_sure = least > _MOST_DEAD or (
        least == _MOST_DEAD and batch >= 16 and not h.loss_left() < 0.2
    )
    yield Clue(
        "dead_units",
        at,
        f"From {at} on, {share:.0%} of the units of {named(tensor)} are dead: they give 0 for the "
        "whole batch, and pass on no gradient.",
        series(h, "share of dead units", values, share=share),
        name,
        tensor.layer,
        is_sure=is_sure and not (h.loss_left() < 0.01 and h.loss_left(h.steps[row]) < 0.1),
    )


def saturated(h: History) -> Iterator[Clue]:
    """The mean slope follows from the outputs' moments: 1 - y² for tanh, and y - y² for sigmoid."""
    h.require(OUTPUT)
    grid = h.outputs
    last = max(map(h.place_of, (t.owner for t in h.parameters.tensors)), default=len(grid.tensors))
    squashes = grid.having(lambda t: re.search(f"{SQUASHING_CLASSES}|^(RNN|GRU)", t.layer_type))
    squashes &= (np.arange(len(squashes)) < last) & ~(grid["peak"] > 1).any(0)
    is_sigmoid = grid.having(lambda t: "sigmoid" in t.layer_type.lower())
    squares = grid["rms"] ** 2
    slopes = np.where(
        squashes, np.where(is_sigmoid, 4 * (grid["mean"] - squares), 1 - squares), np.nan
    )
    if not ((since := lasting(slopes < _FLATTISH, ~np.isnan(slopes))) >= 0).any():
        return
    usual = median(
        np.where((np.arange(len(slopes))[:, None] >= since) & (since >= 0), slopes, np.nan)
    )
    column = int(np.argmax(usual <= max(_FLAT, np.nanmin(usual))))
    tensor, row, slope = grid.tensors[column], since[column], max(0, usual[column])
    at = h.onset(h.steps[row], grid.known[:, column])
    yield Clue(
        "saturated_units",
        at,
        f"From {at} on, {named(tensor)} is saturated, and passes on {slope:.1%} of the gradient "
        "that it could.",
        series(h, "mean slope, as a share of the steepest", slopes[:, column], slope=slope),
        tensor.name,
        tensor.layer,
        is_sure=slope < _FLAT and not h.loss_left() < 0.05,
    )
