"""The tensors that a custom rule asks for before it judges a step."""

from __future__ import annotations

import operator
from collections.abc import Iterable, KeysView, ValuesView

from tevent.exceptions import (
    NoMoreData,
    SMDebugValueError,
    StepNotYetAvailable,
    StepUnavailable,
)
from tevent.trials import StepState, Tensor, Trial
from tevent.trials._tensor import GLOBAL

__all__ = ["RequiredTensors", "RequiredTensorsForTrial"]


def await_step(trial: Trial, step: int) -> None:
    """As `wait_for_steps`, but content with a step that a crash cut short."""
    try:
        trial.wait_for_steps([step])
    except (NoMoreData, StepUnavailable):
        if trial.mode(step) is None:
            raise


class RequiredTensorsForTrial:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._steps: dict[str, list[int]] = {}
        self._tensors: dict[str, Tensor] = {}
        self._was_asked = False

    def add(self, name: str, steps: int | Iterable[int], should_match_regex: bool = False) -> None:
        listed = list(map(operator.index, steps if isinstance(steps, Iterable) else [steps]))
        self._was_asked = True
        for match in self.trial.tensor_names(regex=[name]) if should_match_regex else [name]:
            self._tensors[match] = self.trial.tensor(match)
            self._steps.setdefault(match, []).extend(listed)

    def get_tensor_steps(self, name: str) -> list[int]:
        return self._steps[name]

    def get_names(self) -> KeysView[str]:
        return self._steps.keys()

    def get(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def clear(self) -> None:
        self._steps.clear()
        self._tensors.clear()
        self._was_asked = False

    def matches_nothing(self) -> bool:
        """Whether patterns were added, and no name fits any."""
        return self._was_asked and not self._steps

    def fetch(self, wait: bool = True) -> None:
        """Raises unless each tensor has a row at each of its steps. Statistics are enough."""
        for step in sorted({step for steps in self._steps.values() for step in steps}):
            if wait:
                await_step(self.trial, step)
            elif self.trial.has_passed_step(step) is StepState.NOT_YET_AVAILABLE:
                raise StepNotYetAvailable(step, GLOBAL)
        for name, steps in self._steps.items():
            for step in steps:
                self._tensors[name].workers(step)


class RequiredTensors:
    """`trial` defaults to the base trial everywhere."""

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] | None = None) -> None:
        self.base_trial = base_trial
        trials = [base_trial, *(other_trials or ())]
        self._of_trial = {trial: RequiredTensorsForTrial(trial) for trial in trials}

    def _of(self, trial: Trial | None) -> RequiredTensorsForTrial:
        found = self._of_trial.get(self.base_trial if trial is None else trial)
        if found is None:
            raise SMDebugValueError(f"{trial!r} is neither the base trial nor among other_trials")
        return found

    def add(
        self,
        name: str,
        steps: int | Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        self._of(trial).add(name, steps, should_match_regex)

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        return self._of(trial).get_tensor_steps(name)

    def get_names(self, trial: Trial | None = None) -> KeysView[str]:
        return self._of(trial).get_names()

    def get(self, trial: Trial | None = None) -> ValuesView[Tensor]:
        return self._of(trial).get()

    def clear(self) -> None:
        for required in self._of_trial.values():
            required.clear()

    def fetch(self, wait: bool = True) -> None:
        for required in self._of_trial.values():
            required.fetch(wait)
