"""The base of all rules."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, cast

from tevent._logging import get_logger
from tevent.analysis._refreshing import no_refresh
from tevent.exceptions import (
    InsufficientInformationForRuleInvocation,
    NoMoreData,
    RuleEvaluationConditionMet,
    SMDebugValueError,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from tevent.rules._ledger import Ledger, Verdict
from tevent.rules.action import Actions
from tevent.rules.req_tensors import RequiredTensors, await_step
from tevent.trials import Trial
from tevent.trials._run import Firing
from tevent.trials._tensor import GLOBAL
from tevent.trials.trial import run_of

__all__ = ["Rule"]

ABSENCES = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


class Rule(ABC):
    """A subclass implements `invoke_at_step`. A rule without a trial is given one by a hook."""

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

    @property
    def logger(self) -> Any:
        return vars(self).get("logger") or get_logger()

    @logger.setter
    def logger(self, logger: Any) -> None:
        vars(self)["logger"] = logger

    def _bind_trial(self, trial: Trial | None) -> None:
        """Begins anew on this trial."""
        self.base_trial = cast(Trial, trial)
        self.trials = [self.base_trial, *(self.other_trials or ())]
        self.req_tensors = RequiredTensors(self.base_trial, self.other_trials)
        self._actions._bind(trial)
        self._ledger = Ledger()
        self.report.update(RuleTriggered=0, Violations=0, Details={}, Datapoints=0)
        self.report.setdefault("RuleParameters", "")

    def _bound_trial(self) -> Trial:
        if self.base_trial is None:
            raise SMDebugValueError(
                f"{self.rule_name} has no trial; build it with one, or give it to Hook(rules=...)"
            )
        return self.base_trial

    def set_required_tensors(self, step: int) -> None:  # noqa: B027
        """May call `self.req_tensors.add`. The step is skipped if one of those is absent."""

    @abstractmethod
    def invoke_at_step(self, step: int) -> Any:
        """True if the rule fires at this global step. A string or a `Firing` also says why."""

    def invoke(self, step: int) -> None:
        """Waits for the global step, and raises `RuleEvaluationConditionMet` if the rule fires."""
        self._ledger.invocations += 1
        await_step(self._bound_trial(), step)
        with no_refresh(self.trials):
            verdicts = self._verdicts_at(step, wait=True)
        if self._ledger.record(self, verdicts):
            raise RuleEvaluationConditionMet(self.rule_name, step, verdicts[0].end_of_rule)

    def _verdicts_at(self, step: int, wait: bool) -> list[Verdict]:
        try:
            with self._ledger.custom_code(self):
                self.req_tensors.clear()
                self.set_required_tensors(step)
                self._refuse_seams(step)
                self.req_tensors.fetch(wait)
                answer, last = self.invoke_at_step(step), False
        except RuleEvaluationConditionMet as met:
            answer, last = True, met.end_of_rule
        return self._verdicts_from(answer, step, last)

    def _refuse_seams(self, step: int) -> None:
        """A step is skipped if it requires one on the other side of a seam."""
        required = self.req_tensors
        for seam in run_of(self.base_trial).seams():
            for name in required.get_names():
                for other in required.get_tensor_steps(name):
                    if (other < seam) != (step < seam):
                        absence = StepUnavailable(other, GLOBAL)
                        absence.args = (f"step {other} lies across the seam at step {seam}",)
                        raise absence

    def _verdicts_from(
        self, answer: Any, step: int, last: bool, acted: bool = False
    ) -> list[Verdict]:
        self._ledger.checked_steps += 1
        if not self.req_tensors._of(None).matches_nothing():
            self._ledger.looked_at = (self._ledger.looked_at or (step,))[0], step
        self._ledger.count(self, "Datapoints", 1)
        if not answer:
            return []
        if not isinstance(answer, Firing):
            message = answer if isinstance(answer, str) else "its condition was met"
            parameters = str(self.report.get("RuleParameters", ""))
            answer = Firing(self.rule_name, step, None, None, None, None, message, parameters)
        return [Verdict([answer], end_of_rule=last, was_acted_on=acted)]

    def _has_own_invoke(self) -> bool:
        return getattr(self.invoke, "__func__", None) is not Rule.invoke

    def _call_own_invoke(self, step: int) -> RuleEvaluationConditionMet | None:
        """Does for a subclass's `invoke` whatever that leaves undone."""
        ledger, met = self._ledger, None
        invocations, runs = ledger.invocations, self._actions._runs
        try:
            with ledger.custom_code(self):
                self.invoke(step)
        except RuleEvaluationConditionMet as raised:
            met = raised
            ledger.ended |= met.end_of_rule
        if ledger.invocations == invocations:
            acted = self._actions._runs != runs
            ledger.record(self, self._verdicts_from(met is not None, step, ledger.ended, acted))
        return met

    def _check_steps(
        self, steps: list[int], wait: bool = False, until_first: bool = False
    ) -> list[Firing]:
        """Judges ascending global steps that the trial shows, and acts on what it finds.

        `wait` lets a custom rule wait for other steps that it requires. With `until_first`, it
        returns after the first step that fires.
        """
        firings: list[Firing] = []
        for step in steps:
            if self._ledger.ended or (until_first and firings):
                break
            try:
                if self._has_own_invoke():
                    self._call_own_invoke(step)
                    continue
                with no_refresh(self.trials):
                    verdicts = self._verdicts_at(step, wait)
            except (*ABSENCES, StepNotYetAvailable, NoMoreData) as absence:
                self._ledger.skip(self, step, absence)
            else:
                firings += self._ledger.record(self, verdicts)
        return firings

    def _lack(self) -> str | None:
        """What to save, if the rule has not been able to judge anything."""
        if self._ledger.checked_steps:
            return None
        return self._ledger.skip_cause or "no step was saved"

    def _doubt(self) -> str | None:
        """Why the run cannot be called healthy, though the rule has judged something."""
        if self._ledger.looked_at:
            return None
        return "no saved tensor matches the patterns that it requires"

    def _note(self) -> str | None:
        """For the log, once it has judged something."""
        return self._doubt() or self._caveat()

    def _caveat(self) -> str | None:
        """What it had to leave out, if it has judged the rest."""
        skipped, cause = self._ledger.skipped_steps, self._ledger.skip_cause
        return f"{skipped} steps were skipped; at the last, {cause}" if skipped else None

    def _conclude(self) -> list[Firing]:
        """At the end of a run or a range. Returns the firings that only the end could settle."""
        if lack := self._lack():
            raise InsufficientInformationForRuleInvocation(self.rule_name, lack)
        return []
