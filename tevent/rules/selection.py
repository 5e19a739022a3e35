"""Which tensors a built-in rule looks at, and what to tell a user who saved none of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tevent.analysis.names import STEP_SKIPPED
from tevent.config.collection import Collection
from tevent.config.naming import HAND_SAVED_KINDS, is_loss
from tevent.config.spelling import did_you_mean
from tevent.rules.rows import Mask, Rows
from tevent.store.format import CAPTURE
from tevent.trials import Trial


@dataclass(frozen=True)
class Role:
    """The tensors that a rule takes unless it is told which: those of `kinds`, and those saved by
    hand that are in `collection`."""

    advice: str
    kinds: tuple[str, ...] = ()
    collection: str | None = None
    also: Callable[[str, str], bool] = lambda name, kind: False
    without: str | None = None


EVERYTHING = Role("no tensor has been saved", also=lambda name, kind: True)
GRADIENTS = Role(
    'no gradient has been saved; add "gradients" to include_collections', ("gradient",), "gradients"
)
WEIGHT_GRADIENTS = Role(GRADIENTS.advice, ("gradient",), "gradients", without="bias")
UPDATES = Role('no update has been saved; add "updates" to include_collections', ("update",))
PARAMETERS = Role(
    'no weight has been saved; add "weights" to include_collections', ("parameter",), "weights"
)
WEIGHTS = Role(PARAMETERS.advice, ("parameter",), "weights", without="bias")
LOSSES = Role(
    'the collection "losses" is empty; register the loss, or call save_scalar("loss", value)',
    ("loss",),
    "losses",
    is_loss,
)


class Selection:
    """The union of a role, collections and patterns. Each name is tested once."""

    def __init__(
        self,
        trial: Trial,
        role: Role | None = None,
        collections: Sequence[str] | None = None,
        patterns: Sequence[str] | None = None,
    ) -> None:
        self._trial, self._role = trial, role
        self._collections, self._patterns = list(collections or ()), list(patterns or ())
        self._chosen = np.zeros(0, bool)
        self._revisions: object = None
        self.matched = self.lacks_statistics = False

    def mask(self, rows: Rows) -> Mask:
        """Rows without statistics or elements are left out."""
        codes, source = rows["name"], rows.source
        if needs_collections := self._collections or (self._role and self._role.collection):
            writers = self._trial._reader.roster.writers.values()
            revisions = [writer.head.collections_revision for writer in writers]
            if revisions != self._revisions:
                self._chosen, self._revisions = self._chosen[:0], revisions
        if (known := len(self._chosen)) < len(source.names):
            stored = self._trial._stored_collections() if needs_collections else {}
            new = zip(source.names[known:], source.kinds[known:], strict=True)
            self._chosen = np.append(self._chosen, [self._takes(*pair, stored) for pair in new])
        chosen, bare = self._chosen[codes], rows["nan_count"] < 0
        if bare.any():  # strings have a digest
            self.lacks_statistics |= bool((chosen & bare & (rows["digest"] == 0)).any())
        mask: Mask = chosen & ~bare & (rows["numel"] > 0)
        self.matched = self.matched or bool(mask.any())
        return mask

    def __call__(self, rows: Rows) -> Rows:
        return rows.take(self.mask(rows))

    def _takes(self, name: str, kind: str, stored: dict[str, Collection]) -> bool:
        def is_in(collection: str | None) -> bool:
            return collection in stored and (
                collection == "all" or stored[collection].matches(name)
            )

        if kind == CAPTURE or (self._role and self._role.without and self._role.without in name):
            return False
        if (role := self._role) and (kind in role.kinds or role.also(name, kind)):
            return True
        if role and kind in HAND_SAVED_KINDS and is_in(role.collection):
            return True
        return any(map(is_in, self._collections)) or any(re.search(p, name) for p in self._patterns)

    def advice(self) -> str:
        """For a selection that has matched nothing."""
        stored = self._trial._stored_collections()
        parts = [self._role.advice] if self._role else []
        for name in self._collections:
            parts.append(
                f'nothing in the collection "{name}" has been saved; add it to include_collections'
                if name in stored
                else f'the run has no collection "{name}"{did_you_mean(name, stored)}'
            )
        if self._patterns:
            parts.append(
                f"no saved tensor matches '{'|'.join(self._patterns)}'; save a collection with "
                "that include_regex, or give the rule a pattern that fits your names"
            )
        if self._chosen.any():
            return "the tensors that it selects are empty, or were stored without statistics"
        return "; ".join(parts)


def skipped_steps(rows: Rows) -> list[int]:
    """The steps whose update a loss scaler left out."""
    flags = rows.named(STEP_SKIPPED)
    return list(flags["step"][flags["mean"] > 0].tolist()) if len(flags) else []
