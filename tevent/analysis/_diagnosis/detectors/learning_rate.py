"""A learning rate that throws the weights about, or that reaches zero with training left to do."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import earliest, lasting, median, noise, previous
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import PARAMETER, Tensor
from tevent.trials._rows import Column

_LARGE, _LARGE_FOR_ONE, _ABSURD = 0.1, 0.3, 1.0  # an update's norm, as a share of its weight's
_LONGEST_EPOCH = 20_000  # steps
_JUMP = 4.0  # times the highest rate so far


def _relative_updates(h: History) -> Column:
    """For the weight matrices. Without updates, a change of norm gives a lower bound."""
    norms = h.parameters["l2"]
    first = earliest(h.parameters["rms"])
    is_usual = h.parameters.having(lambda t: t.is_matrix)
    is_usual &= first > 0.1 * median(first[is_usual])  # one that starts near zero moves quickly
    updates = h.updates["l2"]
    if not h.updates.known.any():
        updates = (
            np.abs(np.diff(norms, axis=0, append=np.nan)) / np.diff(h.ticks, append=0)[:, None]
        )
    return np.asarray(np.where((updates > 0) & is_usual, updates, np.nan) / norms)


def too_high(h: History) -> Iterator[Clue]:
    yield from _jump(h)
    yield from _climb(h)
    h.require(PARAMETER)
    shares = _relative_updates(h)
    usual, most = median(shares, 1), np.fmax.reduce(shares, 1, initial=0)
    has_updates = h.updates.known.any()  # without them, anything may have changed one layer
    if not (is_large := (usual > _LARGE) | (most > _LARGE_FOR_ONE) & has_updates).any():
        return
    row = int(is_large.argmax())
    # If training has long gone well at this rate, something else has made the gradients large.
    is_no_higher = all(rate.values.max() <= 1.5 * rate.values[:50].max() for rate in h.rates)
    if h.ticks[row] > h.ticks[0] + 50 and is_no_higher and h.loss_left(h.steps[row] - 5) < 0.7:
        return
    at, share = h.onset(h.steps[row], ~np.isnan(usual)), most[row]
    tensor = h.parameters.tensors[int(np.nanargmax(shares[row]))]
    rates = [rate.values[rate.steps <= h.steps[row]][-1:] for rate in h.rates]
    rate = np.hstack([*rates, np.nan]).astype(float)
    of = f" of {np.nanmax(rate):.3g}" if len(rate) > 1 else ""
    yield Clue(
        "learning_rate_too_high",
        at,
        f"At {at} the learning rate{of} changes the weights of {named(tensor)} by {share:.0%} of "
        "their size in one update.",
        series(
            h,
            "largest update, as a share of its weight",
            np.where(most > 0, most, np.nan),
            share=share,
        ),
        tensor=h.rates[0].name if h.rates else None,
        until=int(h.steps[is_large | (usual > _LARGE / 3)][-1]),
        is_sure=bool(has_updates and (usual > _ABSURD).any() and not h.loss_left() < 0.3),
    )


def _jump(h: History) -> Iterator[Clue]:
    for rate in h.rates:
        peaks = previous(np.maximum.accumulate(rate.values))
        # A warm-up's first steps multiply the rate too.
        jumps = (rate.values > _JUMP * peaks) & (peaks > 0) & (rate.ticks > rate.ticks[0] + 4)
        for row in np.flatnonzero(jumps)[:1]:
            at, (before, after) = h.moment(rate.steps[row]), rate.values[row - 1 : row + 1]
            own = _layer_of_group(h, at.step, after / before) if len(h.rates) > 1 else None
            yield Clue(
                "learning_rate_too_high",
                at,
                f"At {at} the learning rate{f' of {named(own)}' if own else ''} jumps from "
                f"{before:.3g} to {after:.3g}.",
                series(h, "learning rate", rate, before=before, after=after),
                rate.name,
                own.layer if own else None,
                # The end of a warm-up may shake the loss too, but it then falls further.
                is_sure=h.worsens(at.step)
                and (
                    after > rate.values[row:][:32].min() * _JUMP
                    or h.loss_left() > h.loss_left(at.step)
                ),
            )


def _climb(h: History) -> Iterator[Clue]:
    """A rate that goes on rising after the loss has passed its best."""
    if not h.losses or len(loss := h.losses[0].values) < 40 or h.is_contest:
        return
    width = min(len(loss) // 12, 64)
    step = h.losses[0].steps[np.convolve(loss, np.ones(width), "valid").argmin() + width - 1]
    for rate in h.rates[:1]:
        earlier, later = rate.values[rate.steps <= step], rate.values[rate.steps >= step]
        is_gradual = len(earlier) and len(later) > 1 and (later[1:] < 1.5 * later[:-1]).all()
        if is_gradual and later.max() > 3 * earlier.max() > 0:
            yield Clue(
                "learning_rate_too_high",
                at := h.moment(step),
                f"The loss is lowest at {at}, and the learning rate then goes on rising, from "
                f"{later[0]:.3g} to {later.max():.3g}.",
                series(h, "learning rate", rate, before=later[0], after=later.max()),
                rate.name,
                is_sure=False,
                until=int(rate.steps[-1]),
            )


def _layer_of_group(h: History, step: int, factor: float) -> Tensor | None:
    """The weight whose updates grew most as one group's rate jumped, unless all grew alike."""
    sizes = h.updates["l2"]
    if not 0 < (row := int(np.searchsorted(h.steps, step))) < len(sizes) or not sizes.size:
        return None
    growth = np.nan_to_num(earliest(sizes[row:]) / median(sizes[:row][-16:]), posinf=0)
    if growth.max() < np.sqrt(factor) * growth[growth > 0].min(initial=np.inf):
        return None
    is_large = h.parameters.having(lambda t: len(t.shape) > 1)
    return h.parameters.tensors[int(np.where(is_large, growth, growth / 10).argmax())]


def zero(h: History) -> Iterator[Clue]:
    if not h.rates:
        raise Unchecked("the learning rate is not recorded")
    starts = []
    for rate in h.rates:
        is_off = rate.values <= 1e-3 * rate.values.max()
        starts.append(int(lasting(is_off, np.ones_like(is_off), least=20)))
    if min(starts) < 0:  # a group at a rate of zero is merely frozen
        return
    rate, row = max(zip(h.rates, starts, strict=True), key=lambda pair: pair[0].steps[pair[1]])
    share = (rate.ticks[-1] - rate.ticks[row]) / max(1, rate.ticks[-1] - rate.ticks[0])
    peak, last = rate.values.max(), rate.values[-1]
    # A warm-up that is stepped once an epoch begins with a whole epoch at zero.
    if peak < 0 or (not peak and not h.is_over and rate.ticks[-1] < _LONGEST_EPOCH):
        return
    if share < 0.3 or last > 1e-4 * peak or h.loss_left(rate.steps[row]) < 0.02:
        return
    # A schedule that cuts the rate because the loss has ceased to fall is doing its job.
    fell = rate.steps[np.flatnonzero(rate.values >= peak / 2)[-1]]
    if peak and h.losses and len(before := h.losses[0].values[h.losses[0].steps <= fell]) >= 40:
        earlier, later = np.array_split(before[-len(before) // 2 :], 2)
        if earlier.mean() - later.mean() < noise(later) * np.sqrt(2 / len(later)):
            return
    at = h.moment(rate.steps[row], min(fell, rate.steps[row]))
    yield Clue(
        "learning_rate_zero",
        at,
        f"By {at} the learning rate is down to {rate.values[row]:.2g} from {peak:.3g}, so the last "
        f"{share:.0%} of the steps learn nothing."
        if peak
        else f"From {at} on, the learning rate is 0.",
        series(h, "learning rate", rate, peak=peak, share=share),
        tensor=rate.name,
    )
