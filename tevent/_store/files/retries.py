"""Tries an operation again after a fault that may pass."""

from __future__ import annotations

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

FIRST_DELAY = 0.05
MOST_SECONDS = 10.0  # tries that each run into a timeout must not add up
_LASTING = (errno.EEXIST, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTDIR, errno.EROFS)
_jitter = random.SystemRandom()  # the global generator belongs to the training run


def jittered(seconds: float) -> float:
    """Varies a pause, so that workers that failed together do not retry together."""
    return seconds * _jitter.uniform(0.5, 1.5)


def is_lasting(error: Exception) -> bool:
    """Whether trying again at once is pointless."""
    number = getattr(error, "errno", None)
    return isinstance(error, PermissionError | NotImplementedError) or number in _LASTING


def retried(operation: Callable[[], _T], tries: int, final: tuple[type[Exception], ...] = ()) -> _T:
    """Calls the operation up to `tries` times, with pauses that double. Errors of a `final` type
    are not retried."""
    deadline = time.monotonic() + MOST_SECONDS
    for attempt in range(tries - 1):
        try:
            return operation()
        except final:
            raise
        except Exception as error:
            if is_lasting(error) or time.monotonic() > deadline:
                raise
        time.sleep(jittered(FIRST_DELAY * 2**attempt))
    return operation()
