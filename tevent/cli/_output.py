"""How every command prints: results on stdout; errors, warnings and progress on stderr."""

from __future__ import annotations

import contextlib
import json
import math
import shutil
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import click

from tevent.exceptions import SMDebugError

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

_PROGRESS_DELAY_SECONDS = 0.5
_REDRAW_SECONDS = 0.2
_CLEAR_LINE = "\r\x1b[K"
_terminal = threading.Lock()
_progress_is_drawn = False


class CannotRun(click.ClickException):
    """A mistake, told in one line."""

    exit_code = 2


def printable(text: str, stream: Any = None) -> str:
    """Escapes what would steer the terminal, and what the stream (stdout) cannot encode."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _erase_progress() -> None:
    global _progress_is_drawn
    if _progress_is_drawn:
        sys.stderr.write(_CLEAR_LINE)
        sys.stderr.flush()
        _progress_is_drawn = False


def _write(lines: Iterable[str], stream: Any) -> None:
    text = "".join(f"{printable(line, stream)}\n" for line in lines)
    with _terminal:
        _erase_progress()
        stream.write(text)
        stream.flush()


def print_lines(lines: Iterable[str]) -> None:
    """Each item stays one line, whatever it holds."""
    _write(lines, sys.stdout)


def print_notice(line: str) -> None:
    """For what is not the result, and so goes to stderr."""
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
def one_line_errors() -> Iterator[None]:
    """Every command runs within this already."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (SMDebugError, OSError, ImportError, ValueError) as error:
        raise CannotRun(str(error)) from None


@contextlib.contextmanager
def one_line_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print_notice(f"Warning: {message}")
        yield


@contextlib.contextmanager
def progress(label: str, total: float | None = None) -> Iterator[Callable[..., None]]:
    """Gives `advance(amount=1, total=None)`, which may be left uncalled.

    Shows the time taken, and the share done if there is a total, but only if stderr is a terminal
    and the work lasts. The line is erased at the end.
    """
    done, whole, began, over = 0.0, total, time.monotonic(), threading.Event()

    def advance(amount: float = 1, total: float | None = None) -> None:
        nonlocal done, whole
        done, whole = done + amount, total or whole

    def draw() -> None:
        global _progress_is_drawn
        over.wait(_PROGRESS_DELAY_SECONDS)
        while not over.is_set():
            share = f" {min(done / whole, 1):.0%}" if whole else ""
            line = printable(f"{label}{share} ({time.monotonic() - began:.0f} s)", sys.stderr)
            with _terminal:
                sys.stderr.write(_CLEAR_LINE + line[1 - shutil.get_terminal_size().columns :])
                sys.stderr.flush()
                _progress_is_drawn = True
            over.wait(_REDRAW_SECONDS)

    if not sys.stderr.isatty():
        yield advance
        return
    drawer = threading.Thread(target=draw, name="tevent-progress", daemon=True)
    drawer.start()
    try:
        yield advance
    finally:
        over.set()
        drawer.join()
        with _terminal:
            _erase_progress()
