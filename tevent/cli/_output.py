"""How every command prints: results on stdout; errors, warnings and progress on stderr."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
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


def print_lines(lines: Iterable[str], stream: Any = None) -> None:
    """Prints to `stream`, by default stdout. A line break within an item is escaped."""
    text = "".join(f"{printable(line, stream)}\n" for line in lines)
    print(text, end="", file=stream, flush=True)


def print_notice(line: str) -> None:
    """Prints a warning, an error or a remark to stderr."""
    print_lines([line], sys.stderr)


def _encodable(value: Any) -> Any:
    """What stands in JSON for a complex number, a NumPy number or array, or a dataclass."""
    if isinstance(value, complex):
        return [value.real, value.imag]
    return value.tolist() if hasattr(value, "tolist") else dataclasses.asdict(value)


def json_line(document: Any) -> str:
    """Strict JSON, with "NaN", "Infinity" and "-Infinity" as strings."""
    text = json.dumps(document, default=_encodable)
    if "NaN" in text or "Infinity" in text:
        return json.dumps(json.loads(text, parse_constant=str))
    return text


def print_json(document: Any) -> None:
    print_lines([json_line(document)])


def print_result(as_json: bool, document: Any, lines: Iterable[str]) -> None:
    """Prints a command's result in the form that `--json` chooses."""
    print_lines([json_line(document)] if as_json else lines)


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
