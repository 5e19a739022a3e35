"""One layer whose first weights are unlike those of its siblings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import SupportsIndex

import numpy as np

from tevent.analysis._diagnosis.changes import median
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import PARAMETER

_ODD, _ABSURD = 4.0, 10.0  # times the siblings' gain
_USUAL = 1.2  # a gain; they may all be too large
_TINY = 1 / 20


def find(h: History) -> Iterator[Clue]:
    h.require(PARAMETER, steps=1)
    grid = h.parameters
    if h.ticks[0] > 0 and h.steps[0] not in h.run.seams():
        raise Unchecked("the parameters are not recorded at the first step")
    is_trained = h.gradients.known.any(0) | ~h.gradients.known.any()
    is_weight = grid.having(lambda t: len(t.shape) > 1 and t.size > 8) & grid.known[0] & is_trained
    is_matrix = is_weight & grid.having(lambda t: t.is_matrix)
    if is_weight.sum() < 2 or not is_matrix.any():
        return
    # The gain is the factor by which a layer scales its input. Every usual scheme keeps it near 1.
    # An embedding's input is a single 1, so its gain is the size of its entries.
    outputs = [t.shape[0] if t.is_matrix and t.shape else t.size for t in grid.tensors]
    gains = np.where(is_weight, grid["l2"][0] / np.sqrt(outputs), np.nan)
    usual = min(_USUAL, -float(median(-gains[is_matrix & (gains > 0)])))  # of two, the lower
    is_table = grid.having(lambda t: "Embed" in t.layer_type)
    ratios = np.where(is_matrix, gains / usual, np.where(is_table, gains / 1.5, np.nan))
    # A model that has been trained before has every right to be uneven.
    scales = grid.having(lambda t: "Norm" in t.layer_type)
    is_new = not (grid["std"][0, scales] > 0).any()
    last = grid.tensors[np.flatnonzero(is_matrix)[-1]].owner  # whose bias may be a prior
    is_bias = grid.having(lambda t: len(t.shape) == 1 and t.owner != last) & is_trained & is_new
    if (is_constant := (grid["std"][0] == 0) & (gains > 0) & (is_matrix | is_table)).any():
        yield _clue(h, is_constant.argmax(), "all the same number, so its units are all alike")
    elif (is_large := (ratios > _ODD) & (gains > _ODD / 2)).any():
        ratio, gain = ratios[column := np.where(is_large, ratios, 0).argmax()], gains[column]
        is_sure = is_new and gain > _ODD and (ratio > _ABSURD or h.loss_left() > 0.1)
        yield _clue(h, column, f"{ratio:.3g} times as large as they should be", is_sure)
    elif (is_far := is_bias & (grid["rms"][0] > _ODD * max(0.75, usual))).any():
        size = grid["rms"][0, column := is_far.argmax()]
        clue = _clue(h, column, f"about {size:.2g} in size, which swamps its input")
        # If units are seen to be dead or saturated, that says more.
        yield replace(clue, kind="saturated_units", shown_as=clue.kind)
    elif (is_small := (ratios < _TINY) & is_matrix).any() and is_trained.all():
        # An adapter, a residual branch or a head may start at zero, and the rest learns meanwhile.
        ratio = ratios[column := is_small.argmax()]
        later = h.gradients["l2"][0, column:][is_matrix[column:] & ~is_small[column:]]
        blocks = len(later) and later[0] == 0 and not (h.gradients["l2"][0, :column] > 0).any()
        what = f"{ratio:.2g} times as large as its siblings'" if ratio else "all zero"
        yield _clue(h, column, what, bool(blocks))


def _clue(h: History, column: SupportsIndex, what: str, is_sure: bool = True) -> Clue:
    tensor, sizes = h.parameters.tensors[int(column)], h.parameters["rms"][:, int(column)]
    part = "weights" if len(tensor.shape) > 1 else "biases"
    return Clue(
        "bad_initialization",
        at := h.moment(h.steps[0]),
        f"At {at} the {part} of {named(tensor)} are {what}.",
        series(h, "root mean square of the parameter", sizes, first=sizes[0]),
        tensor.name,
        tensor.layer,
        is_sure=bool(is_sure),
    )
