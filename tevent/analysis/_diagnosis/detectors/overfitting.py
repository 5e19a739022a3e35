"""A validation loss that rises while the training loss falls."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.finding import Clue, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.sample import Curve
from tevent.trials._rows import Column

_VALIDATIONS = 4
_WORSE, _WORSE_IF_MEMORISED = 0.15, 0.1  # than the best validation loss


def _validations(loss: Curve, is_over: bool) -> tuple[Column, Column]:
    """The last step and the mean of each validation, which may have come in parts."""
    loss = loss.take(~np.isnan(loss.values))
    turn = np.cumsum(np.diff(loss.ticks, prepend=-1) != 0) - 1
    values = np.bincount(turn, loss.values * loss.repeats) / np.bincount(turn, loss.repeats)
    whole = slice(None if is_over else -1)
    return loss.steps[np.diff(turn, append=-1) != 0][whole], values[whole]


def find(h: History) -> Iterator[Clue]:
    training = h.require_losses(3)[0]
    curves = {loss.name: _validations(loss, h.is_over) for loss in h.validations}
    if not (curves := {name: c for name, c in curves.items() if len(c[0]) >= _VALIDATIONS}):
        raise Unchecked(f"it takes {_VALIDATIONS} validations with a loss")
    for name, (steps, values) in curves.items():
        row, width = int(values.argmin()), max(2, len(values) // 10)
        span, before = max(1, len(training.steps) // 20), (training.steps <= steps[row]).sum()
        then = np.median(training.values[: max(1, before)][-span:])
        now = np.median(training.values[-span:])
        # The lowest of many validations is a lucky one, so its neighbours have a say.
        best = (
            values[row] + np.median(values[max(0, row - width // 2) : row + width // 2 + 1])
        ) / 2
        last, turns = values[-width:].min(), np.diff(values[row:])
        wobble = -turns[turns < 0].sum() / max(1, len(turns))
        share = _WORSE_IF_MEMORISED if 0 < 5 * now < last else _WORSE
        has_risen = last - best > max(share * abs(best), 4 * wobble, 0.03 * (values[0] - best))
        if has_risen and now < min(then - 0.1 * abs(then), last - 0.3 * abs(last)):
            yield Clue(
                "overfitting",
                at := h.moment(steps[row]),
                f"Since {at} the validation loss has risen from {values[row]:.4g} to "
                f"{values[-1]:.4g}, while the training loss fell from {then:.4g} to {now:.4g}.",
                series(h, "validation loss", values, steps, best=values[row], last=values[-1]),
                name,
            )
