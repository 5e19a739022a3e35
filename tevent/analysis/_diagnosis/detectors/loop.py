"""A loop that lacks `zero_grad` or `step`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, median
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Unchecked

_PASSES, PASSES_IF_RUNNING = 32, 2048  # in one step; accumulation may explain fewer


def not_cleared(h: History) -> Iterator[Clue]:
    if not (states := h.states("uncleared/")):
        yield from _piling_up(h)
    held = h.gradients.recorded
    for name, (steps, flags) in states.items():
        # A script may clear them now and then, as at each epoch.
        flagged = np.append(0, flags)[np.searchsorted(steps, h.steps, "right")]
        if flags.any() and flagged[held & (h.steps >= (since := steps[flags.argmax()]))].sum() >= 2:
            at, norms = h.onset(since, held), np.sqrt(np.nansum(h.gradients["l2"] ** 2, 1))
            if (h.ticks[h.steps <= since] <= 2).all():
                at = h.moment(h.steps[0])
            yield Clue(
                "gradients_not_cleared",
                at,
                f"From {at} on, gradients are not cleared between updates, so each update applies "
                "the sum of the earlier ones.",
                series(h, "norm of all gradients", np.where(held, norms, np.nan)),
                tensor=f"gradient/{name}",
            )


def _piling_up(h: History) -> Iterator[Clue]:
    """Where no hook saw it: a sum of gradients grows, and hardly changes with the batch."""
    grid = h.gradients
    is_whole = grid.known.all(0) & (grid["l2"][:1] > 0).all(0)
    if len(h.steps) < _PASSES or (np.diff(h.ticks[:_PASSES]) > 1).any() or not is_whole.any():
        raise Unchecked("only tevent.watch sees them cleared, at PyTorch's updates without FSDP")
    means, norms = grid["mean"][:, is_whole], grid["l2"][:, is_whole]
    is_next = np.diff(h.ticks) == 1
    roughness = median((np.diff(means, axis=0)[is_next] ** 2).mean(0) / (2 * means.var(0)))
    is_noisy = any((np.diff(loss.values[:_PASSES]) > 0).mean() > 0.2 for loss in h.losses)
    if (growth := median(norms[4:8].mean(0) / norms[0])) > 2.5 and roughness < 0.1 and is_noisy:
        yield Clue(
            "gradients_not_cleared",
            at := h.moment(h.steps[0]),
            f"From {at} on, the gradients behave like a running sum: they grow {growth:.2g}-fold "
            "in a few steps, and hardly change with the batch.",
            series(h, "norm of all gradients", np.sqrt((norms**2).sum(1)), growth=growth),
            is_sure=False,
            until=int(h.steps[-1]),
        )


def endless_step(h: History) -> Iterator[Clue]:
    """Updates end the steps, and each records its learning rate. Without them, losses pile up."""
    for loss in h.raw_losses[:1]:
        last_update = h.last_update
        if (
            not len((since := loss.take(loss.steps > last_update)).steps)
            or not h.gradients.known.any()
        ):
            return
        passes = int(since.repeats.sum() if h.rates else since.repeats[0])
        usual = loss.repeats[loss.steps <= last_update].max(initial=1)
        flags = h.states("training/")
        has_finished = h.is_over and h.run.error() is None
        norms = h.parameters["l2"][h.steps >= since.steps[0]]
        if norms.size and (np.abs(norms - earliest(norms)) > 0).any():
            return  # the script changes them by hand
        if h.rates and flags and not any(values[-1] for _, values in flags.values()):
            return  # an attack, or a measure of importance, after the training
        earlier = loss.repeats[loss.steps <= last_update].sum()
        if passes >= max(_PASSES if has_finished else PASSES_IF_RUNNING, 4 * usual, earlier / 4):
            yield Clue(
                "no_update",
                at := h.moment(since.steps[0]),
                f"No optimizer has updated the model since {at}, though "
                f"{since.repeats.sum():,} losses have been computed.",
                series(h, "training loss", loss, losses=since.repeats.sum()),
                loss.name,
            )
