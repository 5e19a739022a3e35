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
    return _with_refresh(trials, False)


def refresh(trials: _Trials) -> AbstractContextManager[_Trials]:
    return _with_refresh(trials, True)
