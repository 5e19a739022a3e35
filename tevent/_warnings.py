"""Warnings and notices from places that must not raise."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings

from tevent.exceptions import TeventWarning


def warn_safely(message: str) -> None:
    """Gives a `TeventWarning`, or logs it where a filter would turn it into an error.

    Args:
        message: What the user reads.
    """
    try:
        warnings.warn(message, TeventWarning, stacklevel=2)
    except TeventWarning:
        logging.getLogger("tevent").warning("%s", message)


def say(line: str) -> None:
    """Prints to stderr, and never raises."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"tevent: {line}") + "\n"
    with contextlib.suppress(Exception):
        # What its buffer could not write would change the exit status.
        if (stream := sys.__stderr__) and stream is sys.stderr:
            stream.flush()
            os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))
        else:
            sys.stderr.write(text)
