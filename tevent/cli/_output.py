"""How every command prints: results on stdout; errors, warnings and progress on stderr."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_PROGRESS_DELAY_SECONDS = 0.5


class CannotRun(click.ClickException):
    """Ends the command with a one-line error and exit code 2."""

    exit_code = 2


def printable(text: str, stream: Any = None) -> str:
    """Escapes what would steer the terminal, and what the stream (stdout) cannot encode."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _write(lines: Iterable[str], stream: Any) -> None:
    stream.write("".join(f"{printable(line, stream)}\n" for line in lines))
    stream.flush()


def print_lines(lines: Iterable[str]) -> None:
    """Prints the result to stdout. A line break within an item is escaped."""
    _write(lines, sys.stdout)


def print_notice(line: str) -> None:
    """Prints a warning, an error or a remark to stderr."""
    _write([line], sys.stderr)


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, complex):
        return _strict([value.real, value.imag])
    return _strict(value.tolist()) if hasattr(value, "tolist") else value


def json_line(document: Any) -> str:
    """Strict JSON, with "NaN", "Infinity" and "-Infinity" as strings. Takes NumPy's numbers and
    arrays too."""
    return json.dumps(_strict(document), allow_nan=False)


def print_json(document: Any) -> None:
    print_lines([json_line(document)])


@contextlib.contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Shows a progress bar if stderr is a terminal and the work lasts, and erases it at the end.

    Gives `advance(amount=1, total=None)`. Without a total, the bar shows only the time taken.
    """
    if not sys.stderr.isatty():
        yield lambda amount=1, total=None: None
        return
    from rich import progress as bars
    from rich.console import Console

    bar = bars.Progress(
        label,
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        # While the bar shows, rich takes over sys.stderr, and prints its lines above the bar.
        console=Console(file=sys.stderr, markup=False, emoji=False, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total)
    timer = threading.Timer(_PROGRESS_DELAY_SECONDS, bar.start)
    timer.start()
    try:
        yield lambda amount=1, total=None: bar.update(task, advance=amount, total=total or None)
    finally:
        timer.cancel()
        timer.join()
        bar.live.stop()
