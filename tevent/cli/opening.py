"""Opens the RUN of a command."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tevent.trials.trial import Trial


def open_run(run: str, wait: float | None = 0) -> Trial:
    """A wrong path fails at once, unless `wait` gives the seconds that a job may take to start."""
    from tevent.trials.trial import create_trial

    return create_trial(run, timeout=wait)
