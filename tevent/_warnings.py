"""Warnings from places that must not raise."""

from __future__ import annotations

import logging
import warnings

from tevent.exceptions import TeventWarning


def warn_safely(message: str) -> None:
    """Logs the warning instead, where a filter would turn it into an error."""
    try:
        warnings.warn(message, TeventWarning, stacklevel=2)
    except TeventWarning:
        logging.getLogger("tevent").warning("%s", message)
