"""The logger that smdebug's `get_logger()` hands to scripts and rules."""

from __future__ import annotations

import functools
import logging
import os
import sys

from tevent.config._validators import choice

_LEVELS = ("debug", "info", "warning", "error", "critical", "off")


def _setting(name: str) -> str:
    return os.environ.get(f"SMDEBUG_LOG_{name}", "").strip()


@functools.cache
def get_logger(name: str = "tevent") -> logging.Logger:
    """Returns the logger through which rules report.

    It prints to standard output, or to the file that `SMDEBUG_LOG_PATH` names. `SMDEBUG_LOG_LEVEL`
    sets its level, and `SMDEBUG_LOG_CONTEXT` is added to each line. The first call reads them.

    Args:
        name: The logger's name.

    Example:
        >>> get_logger().name
        'tevent'
    """
    level = choice(_setting("LEVEL") or "info", "SMDEBUG_LOG_LEVEL", _LEVELS)
    path = _setting("PATH")
    handler = logging.FileHandler(path) if path else logging.StreamHandler(sys.stdout)
    context = f" {_setting('CONTEXT')}".rstrip().replace("%", "%%")
    handler.setFormatter(logging.Formatter(f"[%(asctime)s{context} %(levelname)s] %(message)s"))
    logger = logging.getLogger(name)
    logger.addHandler(handler)
    logger.setLevel(logging.CRITICAL + 1 if level == "off" else level.upper())
    logger.propagate = False
    return logger
