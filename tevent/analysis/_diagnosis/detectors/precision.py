"""Where a narrow dtype runs out of digits or of range."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, lasting, latest, median
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History
from tevent.analysis._diagnosis.tensors import GRADIENT, OUTPUT, UPDATE
from tevent.analysis._loss_scaler import LONGEST_BACKOFF
from tevent.analysis._names import LOSS_SCALE, STEP_SKIPPED

_MANY_LOST, _MOST_LOST = 0.5, 0.8
_LIMITS = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4e38}
_NEAR = 1 / 4  # of the limit


def updates_lost(h: History) -> Iterator[Clue]:
    is_narrow = h.parameters.having(lambda t: t.is_matrix and t.dtype.endswith("float16"))
    if h.parameters.tensors and not is_narrow.any():
        return
    h.require(GRADIENT, UPDATE)
    pulled = 1 - h.gradients["zeros"]
    lost = median(
        np.where(pulled > 0.1, 1 - (1 - h.updates["zeros"]) / pulled, np.nan)[:, is_narrow], 1
    )
    for rate in h.rates[:1]:  # the ends of a schedule are meant to change little
        rates = np.interp(h.steps, rate.steps, rate.values)
        lost[rates < rate.values.max() / 4] = np.nan
    if (row := int(lasting(lost > _MANY_LOST, ~np.isnan(lost)))) < 0:
        return
    share, tensor = float(median(lost[row:])), h.parameters.tensors[int(is_narrow.argmax())]
    at = h.onset(h.steps[row], ~np.isnan(lost))
    yield Clue(
        "updates_lost",
        at,
        f"From {at} on, {share:.0%} of the weights' updates are too small for {tensor.dtype}, and "
        "round to nothing.",
        series(h, "share of the updates that are lost", lost, share=share),
        tensor=f"update/{tensor.name}",
        is_sure=share > _MOST_LOST and not h.loss_left(h.steps[row]) < 0.2,
    )


def scale_collapsed(h: History) -> Iterator[Clue]:
    if (scale := h.settings.get(LOSS_SCALE)) is None:
        h.require_losses(1)
        return
    scale, skips = scale.take(scale.values >= 0), h.settings.get(STEP_SKIPPED)
    if not len(falls := np.flatnonzero(np.diff(values := scale.values) < 0)):
        return
    # A scaler begins by halving its scale until it fits, which ends well above 1.
    is_stuck = skips and lasting(skips.values > 0, skips.values >= 0, 2 * LONGEST_BACKOFF, 1) >= 0
    if not (values[-1] < min(1, values.max() / 1024) or is_stuck):
        return
    # The collapse begins with the first of the falls that come close together.
    pauses = np.flatnonzero((np.diff(falls) > 32) & (values[falls[1:]] >= 16))
    row = falls[pauses[-1] + 1 if len(pauses) else 0]
    yield Clue(
        "loss_scale_collapsed",
        at := h.moment(scale.steps[row]),
        f"From {at} on, the loss scale falls from {values[row]:.3g} to {values[-1]:.3g}, since the "
        "gradients keep overflowing.",
        series(h, "loss scale", scale, before=values[row], after=values[-1]),
        tensor=scale.name,
    )


def near_overflow(h: History) -> Iterator[Clue]:
    h.require(OUTPUT)
    grid = h.outputs
    limits = np.array([_LIMITS.get(tensor.dtype, np.inf) for tensor in grid.tensors])
    # A mask is made of one very low number, so a negative extreme counts only if it varies.
    lows = np.where(grid["min"] < -_NEAR * limits, grid["min"], np.nan)
    varies = np.fmax.reduce(lows, 0) > 0.99 * np.fmin.reduce(lows, 0)
    peaks = np.where(varies, grid["peak"], grid["max"])
    if not (is_near := peaks > _NEAR * limits).any():
        return
    row = int(is_near.any(1).argmax())
    tensor, peaks = grid.tensors[column := int(is_near[row].argmax())], peaks[:, column]
    known = grid.known[:, column]
    start = lasting((peaks > 4 * earliest(peaks))[: row + 1], known[: row + 1], least=1)
    at = h.onset(h.steps[max(0, int(start))], known)
    yield Clue(
        "near_overflow",
        at,
        f"From {at} on, the output of {named(tensor)} is large: it reaches {peaks[row]:.3g} by "
        f"{h.moment(h.steps[row])}, and {tensor.dtype} ends at {limits[column]:.3g}.",
        series(h, "largest magnitude", peaks, value=peaks[row], limit=limits[column]),
        tensor.name,
        tensor.layer,
        until=int(h.steps[row]),
        is_sure=bool(latest(peaks) > _NEAR * limits[column] / 4),
    )
