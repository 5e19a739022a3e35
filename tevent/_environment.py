"""Reads numeric settings from environment variables."""

from __future__ import annotations

import contextlib
import os

from tevent.exceptions import SMDebugValueError


def number_from_environment(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    with contextlib.suppress(ValueError):
        if (number := float(text or default)) >= 0:
            return number
    raise SMDebugValueError(f"{variable}={text!r} must be a number, 0 or more")
