"""Tells a run that was deleted from one that is only out of sight."""

from __future__ import annotations

import contextlib
import enum
import os
import weakref
from pathlib import Path

MISSING_SECONDS = 60.0
"""How long a run may be missing, for no known reason, before it counts as deleted."""


class Absence(enum.Enum):
    DELETED = enum.auto()
    MOVED = enum.auto()
    UNMOUNTED = enum.auto()
    UNKNOWN = enum.auto()


class Presence:
    """Holds a local folder open, to learn what became of it once its path leads nowhere."""

    def __init__(self, path: str | None) -> None:
        """`path` is None on other stores, where the reason for an absence is never known."""
        self._path, self._descriptor = path or "", -1
        self._close: weakref.finalize[[int], Presence] | None = None
        with contextlib.suppress(OSError):
            descriptor = os.open(self._path, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, descriptor)
            self._close.atexit = False  # a hook may close later
            if os.fstat(descriptor).st_nlink:  # some mounts do not count links
                self._descriptor = descriptor

    def close(self) -> None:
        """Lets go of the folder, which until then keeps its disk from being unmounted."""
        self._descriptor = -1
        if self._close:
            self._close()

    def absence(self) -> Absence:
        """Why the folder is not at its path. UNKNOWN if it is there, or no reason shows."""
        try:
            held = os.fstat(self._descriptor)
            if not held.st_nlink:
                return Absence.DELETED
            path = Path(self._path)
            nearest = next(place for place in (path, *path.parents) if place.exists()).stat()
        except OSError:
            return Absence.UNKNOWN
        if os.path.samestat(held, nearest):
            return Absence.UNKNOWN
        return Absence.MOVED if nearest.st_dev == held.st_dev else Absence.UNMOUNTED
