"""Parameters that should be learning, and do not move."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import filled, lasting, latest, median, previous
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import GRADIENT, PARAMETER
from tevent.trials._descriptions import counted
from tevent.trials._rows import Column, Mask

_STEPS = 20  # without a change; accumulation and taking turns explain fewer


def _still_since(h: History) -> Column:
    """For each parameter, the row since which it has been the same for long; or -1."""
    grid = h.parameters
    moved = np.any([grid[key] != previous(grid[key]) for key in ("mean", "l2", "max")], 0)
    since = len(moved) - 1 - (moved & grid.known)[::-1].argmax(0)
    until = latest(np.where(grid.known, h.ticks[:, None], np.nan))
    span = until - h.ticks[since]
    is_long = span >= np.where(since > 0, max(_STEPS, (h.ticks[-1] - h.ticks[0]) / 5), _STEPS / 4)
    return np.where(is_long, since, -1)


def _others(h: History, chosen: Mask, at: int) -> str:
    more = len({h.parameters.tensors[k].owner for k in np.flatnonzero(chosen)}) - 1
    return named(h.parameters.tensors[at]) + (
        f" and {counted(more, 'more')[: -1 if more > 1 else None]}" if more else ""
    )


def not_updated(h: History) -> Iterator[Clue]:
    h.require(PARAMETER, GRADIENT)
    since, sizes, rows = _still_since(h), h.gradients["rms"], np.arange(len(h.steps))[:, None]
    pull = median(np.where(rows > since, sizes, np.nan))
    is_stuck = (since >= 0) & (pull > 0)
    if not is_stuck.any():
        return
    moves = (since < 0) & h.parameters.known.any(0) & h.gradients.known.any(0)
    has_updates = (h.updates.known & (rows > since)).any(0)
    if (not moves.any() and h.loss_left() > 0.01) or (not moves.any() and np.isnan(h.loss_left())):
        column = int(np.flatnonzero(is_stuck)[0])
        at = h.moment(h.steps[since[is_stuck].max()], h.steps[max(0, since[is_stuck].max() - 1)])
        yield Clue(
            *("no_update", at),
            f"No parameter has changed since {at}, though there are gradients.",
            series(h, "norm of the parameter", h.parameters["l2"][:, column]),
            tensor=h.parameters.tensors[column].name,
        )
        return
    # Without rows of updates, a gradient too small to move its parameter looks the same.
    is_felt = h.updates.known.any() | (pull > 1e-3 * median(median(sizes)[moves]))
    if not (left_out := is_stuck & ~has_updates & is_felt).any():
        return
    column = int(np.argmax(np.where(left_out, [t.size for t in h.parameters.tensors], 0)))
    tensor, known = h.parameters.tensors[column], h.parameters.known[:, column]
    at = h.onset(h.steps[since[column]], known)
    has_orphans = any(values[-1] for _, values in h.states("orphans/").values())
    why = "was replaced after the optimizer was built" if has_orphans else "is in no optimizer"
    # To train only a head, many scripts leave the rest out of the optimizer without freezing it.
    is_probe = np.flatnonzero(left_out)[-1] < np.flatnonzero(moves).min(initial=len(moves))
    is_probe &= left_out.sum() >= 2 * moves.sum() and not since[column] and not has_orphans
    yield Clue(
        *("not_in_optimizer", at),
        f"From {at} on, {_others(h, left_out, column)} gets gradients and never changes: it {why}.",
        series(h, "norm of the parameter", h.parameters["l2"][:, column]),
        *(tensor.name, tensor.layer),
        is_sure=not is_probe,
    )


def detached(h: History) -> Iterator[Clue]:
    h.require(PARAMETER, GRADIENT)
    if not (trainable := h.states("trainable/")):
        raise Unchecked("only tevent.watch records which parameters are frozen")
    tensors, has = h.parameters.tensors, h.gradients.known
    lacks_since = lasting(~has, np.broadcast_to(has.any(1)[:, None], has.shape), strictness=1e9)
    is_cut = (lacks_since >= 0) & (_still_since(h) >= 0)
    is_cut &= h.parameters.having(lambda t: t.name in trainable and trainable[t.name][1][-1])
    is_cut &= h.parameters.known[-max(2, len(has) // 4) :].any(0)  # it has not been removed
    flows = has[-max(2, len(has) // 4) :].any(0)
    places = np.array([h.place_of(tensor.owner) for tensor in tensors])
    if h.outputs.known.any():  # a layer that is not called needs no gradient
        last_call = latest(np.where(h.outputs.known, np.arange(len(has))[:, None], np.nan))
        is_cut &= (places >= 0) & (last_call[places] >= lacks_since)
    # A model that gets no gradient at all is a teacher, or a target.
    models = [
        tensor.name.removesuffix(tensor.name.rpartition(".")[2]).removesuffix(f"{tensor.owner}.")
        for tensor in tensors
    ]
    trained = {model for model, does in zip(models, flows, strict=True) if does}
    is_cut &= np.array([model in trained for model in models], bool)
    is_cut &= (
        h.parameters.having(
            lambda t: t.owner not in {tensors[k].owner for k in np.flatnonzero(flows)}
        )
        if is_cut.any()
        else False
    )
    if not is_cut.any():
        return
    # A head that the loss does not use has no gradient either. But it follows trained layers, and
    # unlike a block of the trunk it has no trained twin.
    first_flow = np.flatnonzero(flows & ((places >= 0) | (places.max() < 0)))[:1].sum()
    twins = {
        (t.layer_type, t.shape)
        for t, p in zip(tensors, flows & (places < places[flows].max()), strict=True)
        if p and len(t.shape) > 1
    }
    is_trunk = (np.arange(len(tensors)) < first_flow) | (lacks_since > has.any(1).argmax())
    is_trunk |= (
        h.parameters.having(lambda t: (t.layer_type, t.shape) in twins)
        & (places >= 0)
        & (places < places[flows].max())
    )
    if not (is_cut := is_cut & is_trunk).any():
        return
    last = np.flatnonzero(is_cut)[-1]
    column = next(k for k in np.flatnonzero(is_cut) if tensors[k].owner == tensors[last].owner)
    at = h.onset(h.steps[lacks_since[column]], has.any(1))
    yield Clue(
        *("detached", at),
        f"From {at} on, no gradient reaches {_others(h, is_cut, column)}, though it is trainable "
        "and later layers get one.",
        series(h, "norm of the parameter", filled(h.parameters["l2"][:, column])),
        *(tensors[column].name, tensors[column].layer),
    )
