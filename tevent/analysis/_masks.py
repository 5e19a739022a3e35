"""Which non-finite values are deliberate: a mask's -inf, and what overflows under a loss scaler.

These decisions need no rows, so the hook's capture shares them with the rules and with
`first_nonfinite`. This module must stay quick to import.
"""

from __future__ import annotations

from tevent.config import _naming


def is_gradient(name: str, kind: str) -> bool:
    """Whether a tensor is a gradient, by its kind or, if it was saved by hand, by its name."""
    by_hand = kind in _naming.HAND_SAVED_KINDS
    return kind in _naming.GRADIENT_KINDS or (by_hand and _naming.names_a_gradient(name))


def may_overflow(name: str, kind: str) -> bool:
    """Whether a loss scaler's overflow may spoil a tensor by design.

    That is so for gradients, and for all that is saved by hand except losses, since it may be a
    norm of the gradients under any name. This test is for deciding at once, in the job.
    """
    by_hand = kind in _naming.HAND_SAVED_KINDS
    return kind in _naming.GRADIENT_KINDS or (by_hand and not _naming.names_a_loss(name))


def may_be_masked(name: str, kind: str) -> bool:
    """Whether a tensor's -inf may be a mask. That of a loss, scalar or gradient never is."""
    if kind == "custom":
        return not (_naming.names_a_loss(name) or _naming.names_a_gradient(name))
    return kind in ("input", "output", "buffer", "parameter")


MASKED_AT_WILL = ("input", "output", "buffer")
"""The kinds whose -inf is passed over by whoever cannot see what follows. If it does harm, a NaN
or an infinite loss will show that. Any other kind must have been masked from the start."""


class Masks:
    """Remembers since when each tensor has been masked. Steps may come in any order."""

    def __init__(self) -> None:
        self.first_seen: dict[str, int] = {}
        self.first_masked: dict[str, int] = {}
        """The first step at which a name held -inf beside finite values, and nothing worse."""

    def saw(self, name: str, step: int, masked: bool = False) -> None:
        for firsts in (self.first_seen, self.first_masked) if masked else (self.first_seen,):
            firsts[name] = min(step, firsts.get(name, step))

    def from_start(self, name: str) -> bool:
        """Whether a tensor was masked at the first step at which it was seen."""
        return name in self.first_masked and self.first_masked[name] == self.first_seen[name]
