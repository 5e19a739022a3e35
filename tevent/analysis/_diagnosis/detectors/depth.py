"""Gradients or activations that shrink or grow from each layer to the next."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, lasting, median
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import GRADIENT
from tevent.trials._rows import Column

_STEEP, _VERY_STEEP = 2.0, 3.5  # powers of ten, from the last layer to the first


def _trend(sizes: Column) -> Column:
    """For each row, by how many powers of ten the last column exceeds the first. It is 0 unless
    the columns between them follow that trend."""
    logs = np.log10(np.where(sizes > 0, sizes, np.nan))
    total, path = logs[:, -1] - logs[:, 0], np.nansum(np.abs(np.diff(logs)), 1)
    return np.where(np.abs(total) < path / 3, 0, total)


def find(h: History) -> Iterator[Clue]:
    h.require(GRADIENT)
    chosen = h.parameters.having(lambda t: t.is_matrix) & (median(h.gradients["l2"]) > 0)
    if len(columns := np.flatnonzero(chosen)) < 2:
        return
    # The order of what is saved by hand says nothing, so the smaller end is taken for the first.
    ends = median(h.gradients["l2"][:, columns[[0, -1]]])
    if h.parameters.tensors[columns[0]].is_by_hand and ends[0] > ends[1]:
        columns = columns[::-1]
    first, last = (h.parameters.tensors[column] for column in columns[[0, -1]])
    sizes = h.gradients["l2"][:, columns]
    # Queries and keys get little gradient at first, so the first layers are taken together.
    width = 1 if len(columns) < 6 else 3
    trend = _trend(np.column_stack([sizes[:, :width].max(1), sizes[:, width:]]))
    known = ~np.isnan(trend)
    for sign, kind, verb in ((1, "vanishing", "smaller"), (-1, "exploding", "larger")):
        row = int(lasting(sign * trend > _STEEP, known))
        is_lasting, start = row >= 0, np.flatnonzero(known)[:3]
        if not is_lasting and not (len(start) and (sign * trend[start] > _STEEP).all()):
            continue
        row = row if is_lasting else start[0]
        powers = sign * float(median(trend[row:] if is_lasting else trend[start]))
        powers = max(powers, sign * float(median(trend[start])))
        at = h.onset(h.steps[row], known)
        yield Clue(
            f"{kind}_gradients",
            at,
            f"From {at} on, the gradient of {named(first)} is {10**powers:,.0f} times {verb} than "
            f"that of {named(last)}.",
            series(h, "first layer's gradient, over the last's", 10**-trend, ratio=10**powers),
            f"gradient/{first.stem}",
            first.layer,
            is_sure=is_lasting and powers > _VERY_STEEP and not h.loss_left() < 0.1,
        )
    yield from _compounding(h, columns, earliest(sizes))
    yield from _swelling(h, columns)


def _compounding(h: History, columns: Column, sizes: Column) -> Iterator[Clue]:
    """A stack in which each layer of the backward pass amplifies the first gradients."""
    runs = np.split(np.arange(len(sizes)), np.flatnonzero(~(sizes[:-1] > sizes[1:])) + 1)
    stack = max(runs, key=lambda run: sizes[run[0]] / sizes[run[-1]] * (len(run) > 4))
    if len(stack) > 4 and (ratio := sizes[stack[0]] / sizes[stack[-1]]) > 15:
        is_even = (sizes[stack[-5:-1]] < 3 * sizes[stack[-4:]]).all()  # unlike a block's parts
        first, last = (h.parameters.tensors[column] for column in columns[stack[[0, -1]]])
        yield Clue(
            "exploding_gradients",
            at := h.moment(h.steps[0]),
            f"From {at} on, the gradient grows at each of {len(stack)} layers, {ratio:.3g}-fold "
            f"from {named(last)} back to {named(first)}.",
            series(h, "norm of the gradient", h.gradients["l2"][:, columns[stack[0]]], ratio=ratio),
            f"gradient/{first.stem}",
            first.layer,
            is_sure=bool(len(stack) > 6 and is_even and h.loss_left() > 0.4),
        )


def _swelling(h: History, columns: Column) -> Iterator[Clue]:
    """Where every layer amplifies, all gradients are huge alike, and only the outputs show it."""
    places = sorted({h.place_of(h.parameters.tensors[column].owner) for column in columns} - {-1})
    if len(places) < 4:
        return
    sizes = earliest(h.outputs["rms"][:, places])
    factors = sizes[1:] / sizes[:-1]
    if (powers := float(_trend(sizes[None])[0])) > _STEEP and (factors > 1.3).mean() > 0.6:
        tensor, at = h.outputs.tensors[places[-1]], h.moment(h.steps[0])
        yield Clue(
            "exploding_gradients",
            at,
            f"From {at} on, each layer amplifies its input, {10**powers:,.0f}-fold in all by "
            f"{named(tensor)}, and the gradients grow with it.",
            series(
                h,
                "size of the last layer's output",
                h.outputs["rms"][:, places[-1]],
                ratio=10**powers,
            ),
            tensor.name,
            h.outputs.tensors[places[int((factors > 1.3).argmax()) + 1]].layer,
            is_sure=bool(sizes[-1] > 100),
        )
