"""Aligned columns of text."""

from __future__ import annotations

import shutil
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

from tevent.cli._output import printable

_GAP = "  "
_TEXT_COLUMNS = {"name", "worker", "mode", "dtype", "shape", "trend", "non-finite"}
_WIDEST_PADDING = 80  # one very long name must not push every line apart


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def table_lines(
    columns: Mapping[str, Sequence[str]], dispensable: Sequence[str] = ()
) -> Iterator[str]:
    """A terminal that is too narrow loses the `dispensable` columns, from the first on."""
    cells = {title: [title, *map(printable, column)] for title, column in columns.items()}
    widths = {title: min(max(map(_width, cells[title])), _WIDEST_PADDING) for title in cells}
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns + len(_GAP)
        for title in dispensable:
            if sum(widths.values()) + len(_GAP) * len(widths) > room:
                widths.pop(title, None)

    def padded(title: str, text: str) -> str:
        padding = " " * (widths[title] - _width(text))
        return text + padding if title in _TEXT_COLUMNS else padding + text

    for line in zip(*(cells[title] for title in widths), strict=True):
        yield _GAP.join(map(padded, widths, line)).rstrip()


def fact_lines(facts: Mapping[str, str]) -> Iterator[str]:
    width = max(map(len, facts))
    return (f"{label:{width}}{_GAP}{text}" for label, text in facts.items())
