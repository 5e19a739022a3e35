"""A loop that lacks `zero_grad` or `step`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Unchecked

_PASSES, _PASSES_IF_RUNNING = 32, 2048  # in one step; accumulation may explain fewer


def not_cleared(h: History) -> Iterator[Clue]:
    if not (states := h.states("uncleared/")):
        raise Unchecked("only tevent.watch under PyTorch sees whether gradients are cleared")
    for name, (steps, flags) in states.items():
        held = h.gradients.known.any(1)
        if flags[-1] and (h.steps[held] >= steps[-1]).sum() >= 2:
            at, norms = h.onset(steps[-1], held), np.sqrt(np.nansum(h.gradients["l2"] ** 2, 1))
            if len(steps) == 1 or h.ticks[h.steps == steps[-1]] <= 2:
                at = h.moment(h.steps[0])
            yield Clue(
                *("gradients_not_cleared", at),
                f"From {at} on, gradients are not cleared between updates, so each update applies "
                "the sum of all earlier ones.",
                series(h, "norm of all gradients", np.where(held, norms, np.nan)),
                tensor=f"gradient/{name}",
            )


def endless_step(h: History) -> Iterator[Clue]:
    """Where updates end the steps, a loop without any stays in one step."""
    for loss in h.losses[:1]:
        step, passes = loss.steps[-1], int(loss.repeats[-1])
        usual = loss.repeats[:-1].max(initial=1)
        has_finished = h.is_over and h.run.error() is None
        if passes < max(_PASSES if has_finished else _PASSES_IF_RUNNING, 4 * usual):
            continue
        trains = h.gradients.known.any()
        if trains and all(rate.steps[-1] < step for rate in h.rates):
            yield Clue(
                *("no_update", at := h.moment(step)),
                f"No optimizer has updated the model since {at}, though {passes:,} losses have "
                "been computed.",
                series(h, "losses in each step", loss.repeats, loss.steps, losses=passes),
                tensor=loss.name,
            )
