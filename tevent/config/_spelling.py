"""What an error says of a wrong value: the value itself, and a name that was perhaps meant."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

_MOST_NAMES_LISTED = 12
_REST_OF_URL = re.compile(r"(?:[/\\?#]|%2[Ff]|:[^\s/]*@).*", re.DOTALL)


def quoted(value: object) -> str:
    """The value's repr, cut where a URL's path or password could begin.

    A value in the wrong place may be a webhook's address, which is a secret even if misspelt.
    """
    return _REST_OF_URL.sub("...", repr(value))


def did_you_mean(value: object, valid: Iterable[str]) -> str:
    """The end of an error message: the name in `valid` nearest to `value`, or a short list."""
    names = list(dict.fromkeys(valid))
    by_folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(str(value).strip().casefold(), by_folded, n=1)
    if nearest:
        return f"; did you mean {by_folded[nearest[0]]!r}?"
    if 0 < len(names) <= _MOST_NAMES_LISTED:
        return f"; valid: {', '.join(names)}"
    return ""
