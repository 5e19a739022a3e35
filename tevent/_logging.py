"""The logger that smdebug's `get_logger()` hands to scripts and rules."""

from __future__ import annotations

import functools
import logging
import os
import sys

from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugValueError

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}


def _setting(name: str, default: str = "") -> str:
    value = os.environ.get(f"TEVENT_LOG_{name}") or os.environ.get(f"SMDEBUG_LOG_{name}")
    return (value or default).strip()


@functools.cache
def get_logger(name: str = "tevent") -> logging.Logger:
    """Prints to standard output, or to the file that `SMDEBUG_LOG_PATH` names."""
    level = _setting("LEVEL", "info").lower()
    if level not in _LEVELS:
        raise SMDebugValueError(f"{level!r} is not a log level{did_you_mean(level, _LEVELS)}")
    path = _setting("PATH")
    handler = logging.FileHandler(path) if path else logging.StreamHandler(sys.stdout)
    context = f" {_setting('CONTEXT')}".rstrip().replace("%", "%%")
    handler.setFormatter(logging.Formatter(f"[%(asctime)s{context} %(levelname)s] %(message)s"))
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    logger.setLevel(_LEVELS[level])
    logger.propagate = False
    return logger
