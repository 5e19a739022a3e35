"""Waits for a run to appear, or to move on."""

from __future__ import annotations

import math
import shlex
import time

from tevent._store.read.path_hints import enclosing_run, holds_smdebug_output, runs_near
from tevent._store.read.reader import RunReader
from tevent._store.write.writer import flush_writers_of
from tevent.config._spelling import did_you_mean
from tevent.exceptions import RunNotFound

PAUSES = 0.02, 2.0
REMOTE_PAUSES = 2.0, 5.0
"""The shortest and longest, where requests are billed. By default a writer flushes every 2 s."""


class Patience:
    """One wait, of `timeout` seconds or, for None, without end.

    Its pauses grow, so that an idle run is asked less and less often.
    """

    def __init__(self, timeout: float | None, is_remote: bool) -> None:
        self._shortest, self._longest = REMOTE_PAUSES if is_remote else PAUSES
        self._began = time.monotonic()
        self._timeout = math.inf if timeout is None else timeout

    def pause(self) -> bool:
        """Sleeps and returns True; or, once the time is up, returns False at once."""
        waited = time.monotonic() - self._began
        if waited >= self._timeout:
            return False
        time.sleep(min(self._shortest + waited / 4, self._longest, self._timeout - waited))
        return True


def wait_for_run(reader: RunReader, timeout: float | None) -> None:
    """Refreshes the reader until it finds a run, or raises an error that says why there is none.

    A path that no job can turn into a run is refused without waiting.
    """
    folder, patience = reader.folder, Patience(timeout, reader.folder.is_remote)
    flush_writers_of(folder)
    reader.refresh()
    if reader.roster.heads:
        return
    if holds_smdebug_output(folder):
        raise RunNotFound(
            f"{folder.url} was written by smdebug; convert it with "
            f"`tevent import-smdebug {shlex.quote(folder.url)} NEW_RUN`"
        )
    if outer := enclosing_run(folder):
        raise RunNotFound(f"{folder.url} is a part of a run; did you mean {outer!r}?")
    while not reader.roster.heads:
        if not patience.pause():
            hint = did_you_mean(folder.root, runs_near(folder))
            waited = f" after {timeout:g} s" if timeout else ""
            raise RunNotFound(f"there is no tevent run at {folder.url}{waited}{hint}")
        reader.refresh()
