"""Warnings from places that must not raise."""

from __future__ import annotations

import logging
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
