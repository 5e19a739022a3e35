"""Checks, splits and searches the regular expressions that select tensors."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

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
# Flags, comments, escapes of several characters, and braces that are no count.
_HARD_TO_READ = re.compile(r"\(\?[^:=!<P]|\\[\dxuUN]|\{(?!\d*,?\d*\})")
_FEW_PATTERNS = 8  # trying each of these is faster than looking them up

compiled = functools.lru_cache(1 << 16)(re.compile)  # Python's own cache holds only 512


def _checked(pattern: object) -> str:
    if not isinstance(pattern, str):
        raise SMDebugTypeError(f"a regex must be a string, not {pattern!r}")
    try:
        compiled(pattern)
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


def _required_texts(pattern: str) -> list[str]:
    """Texts that every match of a valid pattern contains. It may leave out any."""
    texts, depth = [""], 0
    for token in [] if _HARD_TO_READ.search(pattern) else _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if depth:
            texts.append("")
        elif token == "|":
            return []
        elif token[0] in "*?{":  # the character before it is optional
            texts[-1:] = texts[-1][:-1], ""
        elif token[0] in "[.^$+)" or (token[0] == "\\" and token[-1].isalnum()):
            texts.append("")
        else:
            texts[-1] += token[-1]
    return list(filter(None, texts))


class Patterns:
    """Any number of valid patterns, of which a name is searched only for the few that can match.

    Each is filed under a text that its matches contain, the one that the fewest others share.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        distinct = dict.fromkeys(patterns)
        is_few = len(distinct) <= _FEW_PATTERNS
        texts = {pattern: [] if is_few else _required_texts(pattern) for pattern in distinct}
        sharing = Counter(text for own in texts.values() for text in set(own))
        filed = defaultdict(list)
        for pattern, own in texts.items():
            filed[min(own, key=lambda t: (sharing[t], -len(t)), default="")].append(pattern)
        self._always, self._filed = filed.pop("", []), dict(filed)
        self._lengths = set(map(len, filed))

    def matching(self, name: str) -> Iterator[str]:
        """The patterns that are found in the name."""
        parts = {name[at : at + n] for n in self._lengths for at in range(len(name) - n + 1)}
        for patterns in (self._always, *map(self._filed.__getitem__, parts & self._filed.keys())):
            for pattern in patterns:
                if compiled(pattern).search(name):
                    yield pattern

    def match(self, name: str) -> bool:
        return next(self.matching(name), None) is not None
