"""The base of all rules, and the ledger of what each has found."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

from tevent._logging import get_logger
from tevent.analysis._refreshing import no_refresh
from tevent.exceptions import RuleEvaluationConditionMet, SMDebugValueError, TeventWarning
from tevent.rules.action import Actions, headline, log
from tevent.rules.req_tensors import RequiredTensors, await_step
from tevent.trials import Trial
from tevent.trials._run import Firing
from tevent.trials.trial import run_of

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
    """Whether the rule needs several workers' rows, or must run while training stands still."""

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
            raise self._ledger.condition_met(verdicts[0])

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
                self.req_tensors._refuse_seams(step)
                self.req_tensors.fetch(wait)
                answer = self.invoke_at_step(step)
        except RuleEvaluationConditionMet as met:
            answer = True
            self._ledger.ended |= met.end_of_rule
        return self._verdicts_from(answer, step)

    def _verdicts_from(self, answer: Any, step: int) -> list[Verdict]:
        """Counts the step as judged, and turns what the subclass answered into a verdict."""
        self._ledger.checked_steps += 1
        if self.req_tensors.get_names() or not self.req_tensors._was_asked:
            self._ledger.looked_at = (self._ledger.looked_at or (step,))[0], step
        self._ledger.count("Datapoints", 1)
        if not answer:
            return []
        if not isinstance(answer, Firing):
            message = answer if isinstance(answer, str) else "its condition was met"
            parameters = str(self.report.get("RuleParameters", ""))
            answer = Firing(self.rule_name, step, None, None, None, None, message, parameters)
        return [Verdict([answer])]

    # The next three methods tell how much the rule has missed, from most to least. Each returns
    # None if its case does not apply.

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


_ALL_KEPT_UNTIL = 32
_COUNTERS = ("RuleTriggered", "Violations", "Datapoints")


@dataclass
class Verdict:
    """A step at which a rule fired. `firings` describes the first few of its violations."""

    firings: list[Firing]
    violations: int = 1


@dataclass
class Ledger:
    """What one rule has found in one trial. The ledger updates the rule's report, stores its
    firings and runs its actions. This state is kept off the rule, whose names are the user's."""

    rule: Rule
    stores: bool = True
    """Whether firings are stored with the run."""
    announce: Callable[[Firing], object] | None = None
    """Called instead of logging, with the first firing of each step that is kept."""
    firing_steps: int = 0
    last_firing_step: int | None = None
    kept: list[Firing] = field(default_factory=list)
    """The firings of the first 32 steps that fired, and then of the 64th, the 128th and so on."""
    ended: bool = False
    """Whether the rule takes no more steps."""
    error: str | None = None
    """What the rule raised, if its driver's caller caught that."""
    lack: str | None = None
    """Why the rule could not judge the run, once its driver's caller has found that."""

    # For custom rules only.
    checked_steps: int = 0
    looked_at: tuple[int, int] | None = None
    """The first and the last step at which the rule had what it requires."""
    invocations: int = 0
    """Calls of `Rule.invoke` itself, which a subclass's own `invoke` may not make."""
    skipped_steps: int = 0
    skip_cause: str = ""
    self_counted: set[str] = field(default_factory=set)
    """The counters of the report that the rule keeps up to date itself."""

    @contextlib.contextmanager
    def custom_code(self) -> Iterator[None]:
        """A block that runs the user's code. If that code changes a counter of the report itself,
        and not through `Rule.invoke`, the ledger leaves that counter alone from then on."""
        before, invocations = dict(self.rule.report), self.invocations
        try:
            yield
        finally:
            if self.invocations == invocations:
                changed = (key for key in _COUNTERS if self.rule.report.get(key) != before.get(key))
                self.self_counted.update(changed)

    def count(self, key: str, amount: int) -> None:
        if key not in self.self_counted:
            self.rule.report[key] = self.rule.report.get(key, 0) + amount

    def skip(self, step: int, cause: Exception) -> None:
        self.skipped_steps += 1
        self.skip_cause = str(cause)
        self._detail("skipped", {"steps": self.skipped_steps, "last": step, "why": str(cause)})

    def record(self, verdicts: list[Verdict], acts: bool = True) -> None:
        """Counts, stores and logs the verdicts. With `acts`, it also runs the actions."""
        if not verdicts:
            return
        if isinstance(self.rule.base_trial, Trial):
            train_step = run_of(self.rule.base_trial).steps.train_step
            for verdict in verdicts:
                verdict.firings = [
                    replace(f, train_step=train_step(f.step)) for f in verdict.firings
                ]
        before, actions = len(self.kept), self.rule._actions
        are_kept, warning = list(map(self._add, verdicts)), None
        try:
            if self.stores and isinstance(self.rule.base_trial, Trial):
                run_of(self.rule.base_trial).store_firings(self.kept[before:])
        except OSError as error:
            if "unstored" not in self.rule.report.get("Details", ()):
                warning = f"firings of {self.rule.rule_name} could not be stored: {error}"
            self._detail("unstored", str(error))
        for verdict, is_kept in zip(verdicts, are_kept, strict=True):
            if is_kept and (self.announce or not actions._actions):
                (self.announce or log)(verdict.firings[0])
            if acts:
                actions._run(verdict.firings[0], is_kept)
        if actions._failed:
            self._detail("failed_actions", dict(actions._failed))
        if warning:  # last, since a filter may make the warning an error
            warnings.warn(warning, TeventWarning, stacklevel=2)

    def condition_met(self, verdict: Verdict) -> RuleEvaluationConditionMet:
        """The exception for a verdict that has been recorded."""
        first, name = verdict.firings[0], self.rule.rule_name
        return RuleEvaluationConditionMet(name, first.step, self.ended, first.train_step)

    def _add(self, verdict: Verdict) -> bool:
        """Counts a verdict, and returns whether its firings are kept."""
        self.firing_steps += 1
        self.last_firing_step = verdict.firings[0].step
        self.count("RuleTriggered", 1)
        self.count("Violations", verdict.violations)
        if is_kept := self.firing_steps <= _ALL_KEPT_UNTIL or self.firing_steps.bit_count() == 1:
            self.kept += verdict.firings
            self._detail(f"step_{self.last_firing_step}", headline(verdict.firings[0]))
        return is_kept

    def _detail(self, key: str, value: object) -> None:
        if isinstance(details := self.rule.report.setdefault("Details", {}), dict):
            details[key] = value
