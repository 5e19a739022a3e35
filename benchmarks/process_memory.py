"""This process's resident memory, as Linux reports it."""

from __future__ import annotations

import re
from pathlib import Path


def peak_megabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def reset_peak() -> float:
    """Returns the present size, which is the new peak."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_megabytes()
