"""Holds trials still, or lets them follow their runs, for the length of a block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from tevent.trials import Trial

_Trials = TypeVar("_Trials", bound=Trial | Sequence[Trial])


@contextmanager
def _with_refresh(trials: _Trials, enabled: bool) -> Iterator[_Trials]:
    members: Sequence[Trial] = [trials] if isinstance(trials, Trial) else trials
    before = [(trial, trial.dynamic_refresh) for trial in members]
    for trial, _ in before:
        trial.dynamic_refresh = enabled
    try:
        yield trials
    finally:
        for trial, setting in before:
            trial.dynamic_refresh = setting


def no_refresh(trials: _Trials) -> AbstractContextManager[_Trials]:
    """A block in which queries see no new data, so that their answers agree with one another.

    Args:
        trials: One trial, or a list of them.

    Example:
        >>> with no_refresh(trial):
        ...     last_loss = trial.tensor("scalar/loss").value(trial.steps()[-1])
    """
    return _with_refresh(trials, False)


def refresh(trials: _Trials) -> AbstractContextManager[_Trials]:
    """The opposite of `no_refresh`: a block in which queries pick up new data.

    Args:
        trials: One trial, or a list of them.

    Example:
        >>> with no_refresh(trial), refresh(trial):
        ...     trial.dynamic_refresh
        True
    """
    return _with_refresh(trials, True)
