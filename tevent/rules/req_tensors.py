"""The tensors that a custom rule asks for before it judges a step."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable, KeysView, ValuesView

from tevent.config._modes import ModeKeys
from tevent.exceptions import NoMoreData, SMDebugValueError, StepNotYetAvailable, StepUnavailable
from tevent.trials import StepState, Tensor, Trial
from tevent.trials.trial import run_of

__all__ = ["RequiredTensors", "RequiredTensorsForTrial"]


def await_step(trial: Trial, step: int) -> None:
    """Waits for a step. Unlike `Trial.wait_for_steps`, accepts one that a crash cut short."""
    try:
        trial.wait_for_steps([step])
    except (NoMoreData, StepUnavailable):
        if trial.mode(step) is None:
            raise


class RequiredTensors:
    """The tensors that a rule needs in order to judge a step. Each rule has one, `req_tensors`.

    Args:
        base_trial: The trial that the methods mean by default.
        other_trials: The other trials that they may be given.

    Example:
        >>> required = RequiredTensors(trial)
        >>> required.add("scalar/loss", steps=[0, 1])
        >>> list(required.get_names()), required.get_tensor_steps("scalar/loss")
        (['scalar/loss'], [0, 1])
    """

    def __init__(self, base_trial: Trial, other_trials: Iterable[Trial] | None = None) -> None:
        self.base_trial = base_trial
        self._trials = [base_trial, *(other_trials or ())]
        self._tensors: dict[Trial, dict[str, Tensor]] = defaultdict(dict)
        self._steps: dict[Trial, dict[str, list[int]]] = defaultdict(dict)
        self._was_asked = False

    def add(
        self,
        name: str,
        steps: int | Iterable[int],
        trial: Trial | None = None,
        should_match_regex: bool = False,
    ) -> None:
        """Requires a tensor at some steps, besides any at which it is required already.

        Args:
            name: The tensor's name, or a pattern.
            steps: Global steps.
            trial: One of the rule's trials; by default the base trial.
            should_match_regex: Whether `name` is a pattern, which may match nothing.

        Raises:
            TensorUnavailable: `name` is no pattern, and the trial has no such tensor.

        Example:
            >>> required = RequiredTensors(trial)
            >>> required.add("^gradient/", steps=[0], should_match_regex=True)
        """
        trial = self._own(trial)
        listed = list(map(operator.index, steps if isinstance(steps, Iterable) else [steps]))
        self._was_asked |= trial is self.base_trial
        for match in trial.tensor_names(regex=[name]) if should_match_regex else [name]:
            self._tensors[trial][match] = trial.tensor(match)
            self._steps[trial].setdefault(match, []).extend(listed)

    def get_tensor_steps(self, name: str, trial: Trial | None = None) -> list[int]:
        """The steps at which a tensor is required.

        Args:
            name: The tensor's name.
            trial: One of the rule's trials; by default the base trial.
        """
        return self._steps[self._own(trial)][name]

    def get_names(self, trial: Trial | None = None) -> KeysView[str]:
        """The names of the required tensors.

        Args:
            trial: One of the rule's trials; by default the base trial.
        """
        return self._steps[self._own(trial)].keys()

    def get(self, trial: Trial | None = None) -> ValuesView[Tensor]:
        """The required tensors.

        Args:
            trial: One of the rule's trials; by default the base trial.
        """
        return self._tensors[self._own(trial)].values()

    def clear(self) -> None:
        """Drops all requirements. A rule does this before each step."""
        for trial in self._trials:
            self._tensors[trial].clear()
            self._steps[trial].clear()
        self._was_asked = False

    def fetch(self, wait: bool = True) -> None:
        """Raises unless each tensor was saved at each of its steps. Its statistics are enough.

        Args:
            wait: Whether to wait for a step that is still to come.

        Raises:
            StepUnavailable: A step was not saved.
            TensorUnavailableForStep: A step was saved without the tensor.
            NoMoreData: The run ended before a step.
            StepNotYetAvailable: A step is still to come, and `wait` is false.

        Example:
            >>> required = RequiredTensors(trial)
            >>> required.add("scalar/loss", steps=[0])
            >>> required.fetch()
        """
        for trial in self._trials:
            for step in self._all_steps(trial):
                if wait:
                    await_step(trial, step)
                elif trial.has_passed_step(step) is StepState.NOT_YET_AVAILABLE:
                    raise StepNotYetAvailable(step, ModeKeys.GLOBAL)
            for name, steps in self._steps[trial].items():
                for step in steps:
                    self._tensors[trial][name].workers(step)  # raises if the step lacks it

    def _own(self, trial: Trial | None) -> Trial:
        if trial is not None and trial not in self._trials:
            raise SMDebugValueError(f"{trial!r} is neither the base trial nor among other_trials")
        return self.base_trial if trial is None else trial

    def _all_steps(self, trial: Trial) -> list[int]:
        return sorted({step for steps in self._steps[trial].values() for step in steps})

    def _refuse_seams(self, step: int) -> None:
        """Raises if a seam lies between `step` and a step that is required of the base trial."""
        run = run_of(self.base_trial)
        for seam in run.seams():
            for other in self._all_steps(self.base_trial):
                if (other < seam) != (step < seam):
                    absence = StepUnavailable(other, ModeKeys.GLOBAL)
                    where = f"across the seam at {run.step_words(seam)}"
                    absence.args = (f"{run.step_words(other)} lies {where}",)
                    raise absence


class RequiredTensorsForTrial(RequiredTensors):
    """`RequiredTensors` for one trial, with the signatures that smdebug gives this class.

    Args:
        trial: The run that must hold the tensors.

    Example:
        >>> required = RequiredTensorsForTrial(trial)
        >>> required.add("scalar/loss", steps=[0, 1])
        >>> required.fetch()
    """

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.trial = trial

    def add(self, name: str, steps: int | Iterable[int], should_match_regex: bool = False) -> None:  # type: ignore[override]
        """Requires a tensor at some steps, as `RequiredTensors.add` does.

        Args:
            name: The tensor's name, or a pattern.
            steps: Global steps.
            should_match_regex: Whether `name` is a pattern.
        """
        super().add(name, steps, self.trial, should_match_regex)
