"""Aligned columns of text."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence

from rich.cells import cell_len

from tevent.cli._output import printable

_GAP = "  "
_TEXT_COLUMNS = {"name", "layer_type", "worker", "mode", "dtype", "shape", "trend", "non-finite"}
_WIDEST_PADDING = 80  # one very long name must not push every line apart


def table_lines(
    columns: Mapping[str, Sequence[str]], dispensable: Sequence[str] = ()
) -> Iterator[str]:
    """Yields the titles, then the rows. A narrow terminal drops `dispensable` columns, in order."""
    cells = {title: [title, *map(printable, column)] for title, column in columns.items()}
    widths = {title: min(max(map(cell_len, cells[title])), _WIDEST_PADDING) for title in cells}
    if sys.stdout.isatty():
        room = shutil.get_terminal_size().columns + len(_GAP)
        for title in dispensable:
            if sum(widths.values()) + len(_GAP) * len(widths) > room:
                widths.pop(title, None)

    def padded(title: str, text: str) -> str:
        padding = " " * (widths[title] - cell_len(text))
        return text + padding if title in _TEXT_COLUMNS else padding + text

    for line in zip(*(cells[title] for title in widths), strict=True):
        yield _GAP.join(map(padded, widths, line)).rstrip()


def fact_lines(facts: Mapping[str, str]) -> Iterator[str]:
    """Yields a line for each label and its text."""
    width = max(map(len, facts), default=0)
    return (f"{label:{width}}{_GAP}{text}" for label, text in facts.items())
