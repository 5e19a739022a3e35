"""The actions that need no network service."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable

from tevent import exceptions
from tevent._logging import get_logger
from tevent.trials import Trial
from tevent.trials._run import Firing
from tevent.trials.trial import run_of


def headline(firing: Firing) -> str:
    step = f" at step {firing.step}" if firing.step >= 0 else ""
    worker = f" on {firing.worker}" if firing.worker else ""
    return f"{firing.rule} fired{step}{worker}: {firing.message}".removesuffix(": ")


class Action(ABC):
    def __init__(self, label: str) -> None:
        self.label = label
        self.reset()

    def reset(self) -> None:  # noqa: B027
        """Forgets what was done for an earlier run."""

    @abstractmethod
    def run(self, firing: Firing, trial: Trial | None, notable: bool) -> None:
        """Called once for each step that fires. `notable` thins out a rule that keeps firing."""


class Log(Action):
    def run(self, firing: Firing, trial: Trial | None, notable: bool) -> None:
        if notable:
            get_logger().warning("%s", headline(firing))


class Call(Action):
    def __init__(self, function: Callable[[Firing], object]) -> None:
        super().__init__(getattr(function, "__qualname__", type(function).__name__))
        self._function = function

    def reset(self) -> None:
        self._stop = StopTraining(self.label)

    def run(self, firing: Firing, trial: Trial | None, notable: bool) -> None:
        try:
            self._function(firing)
        except exceptions.StopTraining as stop:
            self._stop.run(dataclasses.replace(firing, message=stop.reason), trial, notable)


class StopTraining(Action):
    """smdebug finds the job by `training_job_prefix`. Here it is the one that writes the run."""

    def __init__(self, label: str, training_job_prefix: object = None) -> None:
        super().__init__(label)

    def reset(self) -> None:
        self._asked: set[int] = set()

    def run(self, firing: Firing, trial: Trial | None, notable: bool) -> None:
        if trial is None:
            raise exceptions.SMDebugRuntimeError("there is no run to stop: the rule has no trial")
        starts = [writer.start for writer in run_of(trial).writers.values()]
        attempt = run_of(trial).newest_attempt
        first_step = min((s.first_step for s in starts if s.attempt == attempt), default=0)
        # What an earlier attempt recorded is no reason to stop this one.
        if attempt not in self._asked and not 0 <= firing.step < first_step:
            run_of(trial).request_stop(headline(firing))
            self._asked.add(attempt)
