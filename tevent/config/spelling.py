"""Suggestions for misspelt names."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

__all__ = ["did_you_mean"]

_MOST_NAMES_LISTED = 12


def did_you_mean(value: object, valid: Iterable[str]) -> str:
    """The end of an error message: the nearest valid name, else a short list, else nothing."""
    names = list(dict.fromkeys(valid))
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(str(value).strip().casefold(), by_folded, n=1)
    if nearest:
        return f"; did you mean {by_folded[nearest[0]]!r}?"
    if 0 < len(names) <= _MOST_NAMES_LISTED:
        return f"; valid: {', '.join(names)}"
    return ""
