"""A loop that lacks `zero_grad` or `step`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest
from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Unchecked

_PASSES, _PASSES_IF_RUNNING = 32, 2048  # in one step; accumulation may explain fewer


def not_cleared(h: History) -> Iterator[Clue]:
    if not (states := h.states("uncleared/")):
        raise Unchecked("only tevent.watch under PyTorch sees whether gradients are cleared")
    held = h.gradients.known.any(1)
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


def endless_step(h: History) -> Iterator[Clue]:
    """Updates end the steps, and each records its learning rate. Without them, losses pile up."""
    for loss in h.losses[:1]:
        last_update = max((rate.steps[-1] for rate in h.rates), default=-1)
        if (
            not len((since := loss.take(loss.steps > last_update)).steps)
            or not h.gradients.known.any()
        ):
            return
        passes = int(since.repeats.sum() if h.rates else since.repeats[0])
        usual = loss.repeats[loss.steps <= last_update].max(initial=1)
        has_finished = h.is_over and h.run.error() is None
        norms = h.parameters["l2"][h.steps >= since.steps[0]]
        if norms.size and (np.abs(norms - earliest(norms)) > 0).any():
            return  # the script changes them by hand
        if passes >= max(_PASSES if has_finished else _PASSES_IF_RUNNING, 4 * usual):
            yield Clue(
                "no_update",
                at := h.moment(since.steps[0]),
                f"No optimizer has updated the model since {at}, though "
                f"{since.repeats.sum():,} losses have been computed.",
                series(h, "training loss", loss, losses=since.repeats.sum()),
                loss.name,
            )
