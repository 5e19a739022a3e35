"""The base of all rules."""

from __future__ import annotations

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, cast

from tevent._logging import get_logger
from tevent.analysis._refreshing import no_refresh
from tevent.exceptions import RuleEvaluationConditionMet, SMDebugValueError
from tevent.rules._ledger import Ledger, Verdict
from tevent.rules.action import Actions
from tevent.rules.req_tensors import RequiredTensors, await_step
from tevent.trials import Trial
from tevent.trials._run import Firing

__all__ = ["Rule"]


class Rule(ABC):
    """Judges a run step by step, and fires when something is wrong.

    A subclass implements `invoke_at_step`, and may implement `set_required_tensors`.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        other_trials: Runs to compare with.

    Attributes:
        rule_name: The class's name.
        trials: The base trial, and then the others.
        req_tensors: The `RequiredTensors` of the step that is being judged.
        report: The counts "RuleTriggered", "Violations" and "Datapoints", with "Details" and
            "RuleParameters". A counter that the subclass changes itself is left to it.

    Example:
        >>> class LossAbove5(Rule):
        ...     def invoke_at_step(self, step):
        ...         return self.base_trial.tensor("scalar/loss").reduction_value(step, "max") > 5
        >>> invoke_rule(LossAbove5(trial), end_step=100)
    """

    _FROM_OUTSIDE: ClassVar[bool] = False
    """Whether it needs more than one worker's rows, or must run while training stands still."""

    def __init__(
        self,
        base_trial: Trial | None = None,
        action_str: object = "",
        other_trials: Iterable[Trial] | None = None,
    ) -> None:
        self.rule_name = type(self).__name__
        self.other_trials = None if other_trials is None else list(other_trials)
        self._actions = Actions(action_str, self.rule_name)
        self.report: dict[str, Any] = {}
        self._bind_trial(base_trial)

    @functools.cached_property
    def logger(self) -> logging.Logger:
        """tevent's logger, which prints to standard output. A subclass may assign its own."""
        return get_logger()

    def set_required_tensors(self, step: int) -> None:  # noqa: B027
        """Says what `invoke_at_step` will read. The step is skipped if any of it is absent.

        Args:
            step: The global step that is about to be judged.

        Example:
            >>> def set_required_tensors(self, step):
            ...     self.req_tensors.add("scalar/loss", steps=[step])
        """

    @abstractmethod
    def invoke_at_step(self, step: int) -> Any:
        """Judges one step. The trials do not refresh meanwhile.

        Args:
            step: A saved global step.

        Returns:
            Anything true to fire. A string or a `Firing` also says why.

        Example:
            >>> def invoke_at_step(self, step):
            ...     loss = self.base_trial.tensor("scalar/loss").reduction_value(step, "max")
            ...     return loss > 5 and f"the loss is {loss}"
        """

    def invoke(self, step: int) -> None:
        """Waits for one step and judges it. If the rule fires, runs its actions and raises.

        Args:
            step: A global step.

        Raises:
            RuleEvaluationConditionMet: The rule fired.
            StepUnavailable: The step was not saved.
            NoMoreData: The run ended before the step.

        Example:
            >>> ExplodingTensor(trial).invoke(0)
        """
        self._ledger.invocations += 1
        await_step(self._bound_trial(), step)
        if verdicts := self._verdicts_at(step, wait=True):
            self._ledger.record(verdicts)
            raise RuleEvaluationConditionMet(self.rule_name, step, self._ledger.ended)

    def _bind_trial(self, trial: Trial | None) -> None:
        """Forgets all earlier findings, and begins on this trial."""
        self.base_trial = cast(Trial, trial)
        self.trials = [self.base_trial, *(self.other_trials or ())]
        self.req_tensors = RequiredTensors(self.base_trial, self.other_trials)
        self._actions._bind(trial)
        self._ledger = Ledger(self)
        self.report.update(RuleTriggered=0, Violations=0, Details={}, Datapoints=0)
        self.report.setdefault("RuleParameters", "")

    def _bound_trial(self) -> Trial:
        if self.base_trial is None:
            raise SMDebugValueError(
                f"{self.rule_name} has no trial; build it with one, or give it to Hook(rules=...)"
            )
        return self.base_trial

    def _verdicts_at(self, step: int, wait: bool) -> list[Verdict]:
        """Runs the subclass's code on one step. Returns one verdict if it fired, and else none."""
        try:
            with no_refresh(self.trials), self._ledger.custom_code():
                self.req_tensors.clear()
                self.set_required_tensors(step)
                self.req_tensors._of(None)._refuse_seams(step)
                self.req_tensors.fetch(wait)
                answer = self.invoke_at_step(step)
        except RuleEvaluationConditionMet as met:
            answer = True
            self._ledger.ended |= met.end_of_rule
        return self._verdicts_from(answer, step)

    def _verdicts_from(self, answer: Any, step: int) -> list[Verdict]:
        """Counts the step as judged, and turns what the subclass answered into a verdict."""
        self._ledger.checked_steps += 1
        if not self.req_tensors._of(None)._matches_nothing():
            self._ledger.looked_at = (self._ledger.looked_at or (step,))[0], step
        self._ledger.count("Datapoints", 1)
        if not answer:
            return []
        if not isinstance(answer, Firing):
            message = answer if isinstance(answer, str) else "its condition was met"
            parameters = str(self.report.get("RuleParameters", ""))
            answer = Firing(self.rule_name, step, None, None, None, None, message, parameters)
        return [Verdict([answer])]

    # Three degrees of not having seen everything, from the worst. Each is None if it does not hold.

    def _lack(self) -> str | None:
        """Why the rule has judged nothing, and what to save."""
        if self._ledger.checked_steps:
            return None
        return self._ledger.skip_cause or "no step was saved"

    def _doubt(self) -> str | None:
        """Why the run cannot be called healthy, though the rule has judged something."""
        if self._ledger.looked_at:
            return None
        return "no saved tensor matches the patterns that it requires"

    def _caveat(self) -> str | None:
        """What the rule left out, though its verdict on the rest stands."""
        skipped, cause = self._ledger.skipped_steps, self._ledger.skip_cause
        return f"{skipped} steps were skipped; at the last, {cause}" if skipped else None
