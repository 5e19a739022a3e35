"""Finds the run at a path, or says why there is none."""

from __future__ import annotations

import shlex

from tevent._store.read.path_hints import enclosing_run, holds_smdebug_output, runs_near
from tevent._store.read.reader import RunReader
from tevent._store.write.writer import flush_writers_of
from tevent.config._spelling import did_you_mean
from tevent.exceptions import RunNotFound
from tevent.trials._polling import Patience

OPEN_TIMEOUT = 10.0


def wait_for_run(reader: RunReader, timeout: float | None) -> None:
    """Waits only where a job that is starting up may yet make the run."""
    folder, patience = reader.folder, Patience(timeout)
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
