"""One layer whose first weights are unlike those of its siblings."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tevent.analysis._diagnosis.changes import median
from tevent.analysis._diagnosis.finding import Clue, named, series
from tevent.analysis._diagnosis.history import History, Unchecked
from tevent.analysis._diagnosis.tensors import PARAMETER

_ODD, _ABSURD = 4.0, 10.0  # times the siblings' gain
_TINY = 1 / 20


def find(h: History) -> Iterator[Clue]:
    h.require(PARAMETER, steps=1)
    grid = h.parameters
    if h.ticks[0] > 0 and h.steps[0] not in h.run.seams():
        raise Unchecked("the parameters are not recorded at the first step")
    columns = np.flatnonzero(grid.having(lambda t: t.is_matrix and t.size > 8) & grid.known[0])
    if len(columns) < 2:
        return
    # The gain is the factor by which a layer scales its input. Every usual scheme keeps it near 1.
    gains = grid["l2"][0, columns] / np.sqrt([grid.tensors[k].shape[0] for k in columns])
    is_trained = h.gradients.known.any(0)[columns] | ~h.gradients.known.any()
    is_constant = (grid["std"][0, columns] == 0) & (gains > 0) & is_trained
    high, low = int(gains.argmax()), int(np.where(is_trained, gains, np.inf).argmin())
    at = h.moment(h.steps[0])
    for place in (*np.flatnonzero(is_constant)[:1], high, low):
        tensor, gain = grid.tensors[columns[place]], gains[place]
        others = np.delete(gains, place)
        ratio = gain / median(others[others > 0])
        if is_constant[place]:
            what, is_sure = "all the same number, so its units cannot come to differ", True
        elif place == high and ratio > _ODD and gain > _ODD / 2:
            what, is_sure = (
                f"{ratio:.3g} times as large as its siblings'",
                ratio > _ABSURD and gain > _ABSURD / 2,
            )
        elif place == low and ratio < _TINY and "lora" not in tensor.name.lower():
            what, is_sure = (
                f"{ratio:.2g} times as large as its siblings'" if gain else "all zero",
                False,
            )
        else:
            continue
        yield Clue(
            *("bad_initialization", at),
            f"At {at} the weights of {named(tensor)} are {what}.",
            series(h, "size of the weights", grid["rms"][:, columns[place]], ratio=ratio),
            *(tensor.name, tensor.layer, bool(is_sure)),
        )
        return
