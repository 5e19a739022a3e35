"""Tells training losses from validation losses, where a script saves them by hand."""

from __future__ import annotations

import functools
import re

import numpy as np

from tevent.config import _naming
from tevent.trials._rows import EVAL, Mask, Rows

_VALIDATION = "val|valid|validation|eval|test"
_SPLIT_WORD = re.compile(rf"(?<![a-z])({_VALIDATION}|train|training)(?![a-z])")


@functools.lru_cache(maxsize=4096)
def stem_and_split(name: str) -> tuple[str, bool | None]:
    """A loss's name without words such as `val` and `train`, and whether those words make it a
    validation loss (None if it has none). `val_loss`, `train/loss` and `loss` share one stem."""
    lower = name.lower().removeprefix("scalar/")
    words = _SPLIT_WORD.findall(lower)
    validates = any(not word.startswith("train") for word in words) if words else None
    return re.sub(r"[\W_]", "", _SPLIT_WORD.sub("", lower)), validates


def names_validation(name: str, kind: str = "") -> bool:
    """`Rows.where` also passes a kind."""
    return bool(re.search(rf"\b({_VALIDATION})\b", _naming._words(name)))


class Summaries:
    """Finds the training losses that a script logs after its validation, and so in an EVAL step.

    Such a scalar says so by its name, as `train_loss` does; or it is plain `loss`, and has so far
    come only beside a `val_loss`.
    """

    def __init__(self) -> None:
        self._seen_alone: set[int] = set()

    def mask(self, losses: Rows) -> Mask:
        scalars, names = np.flatnonzero(losses.of_kind("scalar")), losses.source.names
        keys = losses.take(scalars).tuples("step", "worker", "name")
        held = {(step, worker, *stem_and_split(names[name])) for step, worker, name in keys}
        found = np.zeros(len(losses), bool)
        for at, (step, worker, name) in zip(scalars.tolist(), keys, strict=True):
            stem, validates = stem_and_split(names[name])
            if (step, worker, stem, True) not in held:
                self._seen_alone.add(name)
            found[at] = name not in self._seen_alone if validates is None else not validates
        return np.asarray(found & (losses["mode"] == EVAL))
