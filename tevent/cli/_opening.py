"""Opens the RUN of a command."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tevent.trials.trial import Trial


def open_run(run: str, wait: float | None = 0) -> Trial:
    """Waits up to `wait` seconds for the run to appear. By default a wrong path fails at once."""
    from tevent.trials.trial import create_trial

    return create_trial(run, timeout=wait)


def open_snapshot(run: str, wait: float | None = 0) -> Trial:
    """Opens a trial that sees no new rows until it is refreshed, so that its answers agree."""
    trial = open_run(run, wait)
    trial.dynamic_refresh = False
    return trial
