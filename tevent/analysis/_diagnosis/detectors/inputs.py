"""Inputs of the wrong size: all of them, or those of one batch."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import lasting, median
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import INPUT
from tevent.trials._rows import Column

_LARGE, _HUGE, _TINY = 4.0, 10.0, 0.01  # root mean squares
_OUTLIER = 5.0  # times the usual size


def _sizes(h: History) -> Iterator[tuple[str, Column, Column]]:
    """Each input of real numbers with its sizes and deviations. An additive mask is left out."""
    grid = h.inputs
    for column, tensor in enumerate(grid.tensors):
        is_mask = not (grid["max"][:, column] > 0).any() and (grid["min"][:, column] <= -1e4).any()
        if tensor.is_float and not is_mask:
            yield tensor.name, grid["rms"][:, column], grid["std"][:, column]


def not_normalized(h: History) -> Iterator[Clue]:
    h.require(INPUT, steps=1)
    for name, sizes, spreads in _sizes(h):
        known = ~np.isnan(sizes) & ((sizes > 0) | (len(h.inputs.tensors) == 1))  # not a first state
        row = int(lasting((sizes > _LARGE) | (sizes < _TINY), known, min(3, known.sum())))
        if row < 0 and np.diff(h.ticks[known][-2:]).sum() > 1:  # a thinned record may have no more
            row = int(lasting(sizes > _HUGE * max(1, float(median(sizes))), known, 1))
        if row < 0:
            continue
        size, spread = median(sizes[row:]), median(spreads[row:])
        # The model may normalise them itself, or take them for positions or times.
        first = next((t for t in h.parameters.tensors if t.is_matrix), None)
        if size > _LARGE and first and not re.search("RNN|LSTM|GRU", first.layer_type):
            place = h.place_of(first.owner)
            if place >= 0 and median(h.outputs["rms"][row:, place]) < size / 20:
                continue
        at = h.onset(h.steps[row], known)
        yield Clue(
            "inputs_not_normalized",
            at,
            f"From {at} on, the model's input {name} is not normalised: its values have a typical "
            f"size of {size:.3g}, and a deviation of {spread:.3g}.",
            series(h, "root mean square of the input", sizes, size=size, deviation=spread),
            tensor=name,
            is_sure=bool(size > _HUGE),
        )


def corrupt(h: History) -> Iterator[Clue]:
    h.require(INPUT, steps=8)
    for name, sizes, _ in _sizes(h):
        rows = np.flatnonzero(~np.isnan(sizes))
        if len(rows) < 8:
            continue
        logs = np.log(sizes[rows] + 1e-30)
        low, usual, high = np.quantile(logs, [0.1, 0.5, 0.9])
        is_odd = np.abs(logs - usual) > max(np.log(_OUTLIER), 4 * (high - low))
        # A change that stays is no one batch's.
        comes_back = np.convolve(~is_odd, np.ones(4), "full")[3:] > 0
        for row in rows[is_odd & comes_back & ~np.append(False, is_odd[:-1])][:4]:
            yield Clue(
                "corrupt_batch",
                at := h.moment(h.steps[row]),
                f"At {at} the model's input {name} has values of about {sizes[row]:.3g}, where "
                f"other batches have {np.exp(usual):.3g}.",
                series(
                    h, "root mean square of the input", sizes, size=sizes[row], usual=np.exp(usual)
                ),
                tensor=name,
                is_sure=bool(sizes[row] > 2 * _OUTLIER * np.exp(usual)) or h.worsens(at.step),
            )
