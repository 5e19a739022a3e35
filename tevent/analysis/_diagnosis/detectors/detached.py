"""Trainable layers that take part in the forward pass, and that no gradient reaches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import lasting, latest
from tevent.analysis._diagnosis.detectors.stillness import still_since
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import GRADIENT, PARAMETER, Tensor
from tevent.trials._rows import Column, Mask


def _model_of(parameter: Tensor) -> str:
    """`Net_` for `Net_block.fc.weight`."""
    return parameter.name.rpartition(f"{parameter.owner}.")[0]


def find(h: History) -> Iterator[Clue]:
    h.require(PARAMETER, GRADIENT)
    if not (states := h.states("trainable/")):
        raise Unchecked("only tevent.watch records which parameters are frozen")
    grid, has = h.parameters, h.gradients.known
    is_backward = h.gradients.recorded
    since = lasting(~has, np.broadcast_to(is_backward[:, None], has.shape), strictness=np.inf)
    flows = has.any(0) & (since < 0)
    trained = grid.those(flows)
    # A model without any gradient is a teacher or a target, and an average of weights moves.
    models, layers = set(map(_model_of, trained)), {tensor.owner for tensor in trained}
    is_cut = grid.having(lambda t: _model_of(t) in models and t.owner not in layers)
    is_cut &= grid.having(lambda t: t.name in states and states[t.name][1][-1])
    idle = {name for name, (_, numbers) in h.states("optimizer/").items() if not numbers[-1]}
    is_cut &= grid.having(lambda t: t.name not in idle)  # it was never meant to be trained
    # Where gradients are zeroed and not removed, an optimizer's momentum goes on moving it.
    coasts = (h.updates.known & ~has & (np.arange(len(has))[:, None] >= since)).sum(0) >= 3
    is_cut &= (since >= 0) & (coasts | (still_since(h) >= 0)) & grid.known[grid.recorded][-1]
    places = np.array([h.place_of(tensor.owner) for tensor in grid.tensors])
    if (places >= 0).any():  # a layer that is not called needs no gradient
        last_calls = latest(np.where(h.outputs.known, np.arange(len(has))[:, None], np.nan))
        is_cut &= (places >= 0) & (last_calls[places] >= since)
        flows &= places >= 0
    if not (is_cut.any() and flows.any()):
        return
    if not (is_cut := is_cut & (has.any(0) | _is_of_trunk(h, flows, places))).any():
        return
    cut = grid.those(is_cut)
    column = int((is_cut & grid.having(lambda t: t.owner == cut[-1].owner)).argmax())
    yield Clue(
        "detached",
        at := h.onset(h.steps[since[column]], is_backward),
        f"From {at} on, no gradient reaches the trainable {named(cut[-1], cut)}, though later "
        "layers get one.",
        series(h, "norm of the parameter", grid["l2"][:, column]),
        grid.tensors[column].name,
        cut[-1].layer,
        # To run a backbone under no_grad is a usual way to freeze it.
        is_sure=bool(has[:, column].any() or not h.states(f"no_grad/{cut[-1].owner}")),
    )


def _is_of_trunk(h: History, flows: Mask, places: Column) -> Mask:
    """A head that the loss does not use has no gradient either. But it follows trained layers, and
    unlike a block of the trunk it has no trained twin but the other heads."""
    is_inner = places < places[flows].max()
    inner = h.parameters.those(flows & is_inner)
    twins = {(tensor.layer_type, tensor.shape) for tensor in inner if len(tensor.shape) > 1}
    has_twin = h.parameters.having(lambda t: (t.layer_type, t.shape) in twins)
    return np.asarray((np.arange(len(flows)) < flows.argmax()) | (has_twin & is_inner))
