"""Checks and splits the regular expressions that select tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from tevent.exceptions import SMDebugTypeError, SMDebugValueError

_TOKEN = re.compile(
    r"""
      \\.                                  # an escaped character
    | \[ \^? \]? (?: \\. | [^]\\] )* \]    # a class; a leading ] belongs to it
    | \{ [^{}]* \}                         # a repeat count
    | .
    """,
    re.DOTALL | re.VERBOSE,
)
_GLOB_WILDCARD = re.compile(r"(?:^|[|(])\*|^\?|\*\*")


def _checked(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise SMDebugTypeError(f"a regex must be a string, not {pattern!r}")
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        message = f"{pattern!r} is not a valid regex: {error}"
        if _GLOB_WILDCARD.search(pattern):
            translated = re.sub(r"\*+", ".*", pattern.replace(".", r"\.").replace("?", "."))
            message += f"; patterns are not globs: did you mean {translated!r}?"
        raise SMDebugValueError(message) from None
    return str(pattern)


def checked_patterns(patterns: str | Iterable[str]) -> list[str]:
    """The patterns as a list, if all are valid. A bare string is one pattern."""
    if isinstance(patterns, str | bytes | Mapping) or not isinstance(patterns, Iterable):
        return [_checked(patterns)]
    return [_checked(pattern) for pattern in patterns]


def split_patterns(joined: str) -> list[str]:
    """Splits at the commas that are neither escaped nor inside `()`, `[]` or `{}`."""
    patterns = [""]
    depth = 0
    for token in _TOKEN.findall(joined):
        if token == "," and depth == 0:
            patterns.append("")
            continue
        if token == "(":
            depth += 1
        elif token == ")" and depth:
            depth -= 1
        patterns[-1] += token
    return [pattern.strip() for pattern in patterns if pattern.strip()]
