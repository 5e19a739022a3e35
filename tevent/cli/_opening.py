"""Opens the RUN of a command."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tevent.trials.trial import Trial


def open_run(run: str, wait: float | None = 0) -> Trial:
    """A wrong path fails at once, unless `wait` gives the seconds that a job may take to start."""
    from tevent.trials.trial import create_trial

    return create_trial(run, timeout=wait)


def open_snapshot(run: str, wait: float | None = 0) -> Trial:
    """Its answers agree with one another, since it sees no new rows until it is told to refresh."""
    trial = open_run(run, wait)
    trial.dynamic_refresh = False
    return trial
