"""The pauses of a wait, which grow so that an idle run is asked less and less often."""

from __future__ import annotations

import math
import time

LONGEST_PAUSE = 2.0


class Patience:
    """One wait, of `timeout` seconds or, for None, without end."""

    def __init__(self, timeout: float | None) -> None:
        self._began = time.monotonic()
        self._timeout = math.inf if timeout is None else timeout

    def pause(self) -> bool:
        """False, without pausing, once the time is up."""
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            return False
        time.sleep(min(0.02 + waited / 4, LONGEST_PAUSE, self._timeout - waited))
        return True
