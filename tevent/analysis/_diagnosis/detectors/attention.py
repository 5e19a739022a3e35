"""Attention logits that grow until each position attends to only one other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, lasting, latest
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import OUTPUT
from tevent.trials._rows import Column

_LARGE, _HUGE = 100.0, 300.0
_GROWTH = 10.0
_PEAK = 8  # the largest logit, over the product of the sizes of queries and keys


def _logits(h: History) -> Iterator[tuple[str, str | None, Column, Column]]:
    """Each attention's layer, a tensor of it, and the steps and sizes of its largest logits.

    Where they were not measured, the queries and keys give them. Those come from one layer that
    triples the width, or from the first two of three in a row that have no activation between them.
    """
    for layer, (steps, values) in h.states("attention_logit/").items():
        yield layer, None, steps, values
    tensors, sizes = h.outputs.tensors, h.outputs["rms"]
    weights = {t.owner: t.shape for t in h.parameters.tensors if t.is_matrix and len(t.shape) == 2}
    at = 0
    while at < len(tensors):
        own, shape = tensors[at], weights.get(tensors[at].owner, (0, 1))
        three = tensors[at : at + 3]
        is_fused = max(shape) == 3 * min(shape) == own.shape[-1:][0] if own.shape else False
        is_apart = len(three) == 3 and all(
            weights.get(t.owner, (0, 0))[1] == shape[1] for t in three
        )
        is_apart = is_apart and len({t.owner.rpartition(".")[0] for t in three}) == 1
        if len(own.shape) == 3 and (is_fused or is_apart):
            values = _PEAK * sizes[:, at] * sizes[:, at + (not is_fused)]
            yield own.owner, own.name, h.steps[~np.isnan(values)], values[~np.isnan(values)]
            at += 2 * (not is_fused)
        at += 1


def find(h: History) -> Iterator[Clue]:
    h.require(OUTPUT)
    grown = [
        (float(values[-1]), layer, name, steps, values)
        for layer, name, steps, values in _logits(h)
        if len(values) > 3 and latest(values) > max(_LARGE, _GROWTH * earliest(values))
    ]
    if grown:
        size, layer, name, steps, values = max(grown, key=lambda each: each[0])
        row = max(1, int(lasting(values > max(_LARGE / 2, values[0]), values >= 0, least=1)))
        yield Clue(
            "growing_attention_logits",
            at := h.moment(steps[row], steps[row - 1] + 1),
            f"The attention logits of layer {layer} have grown from {values[0]:.2g} to "
            f"{'about ' * bool(name)}{size:.3g}, and have been large since {at}.",
            series(h, "largest attention logit", values, steps, before=values[0], after=size),
            name,
            layer,
            size > _HUGE or size > 4 * values[steps <= steps[-1] / 2].max(initial=values[0]),
        )
