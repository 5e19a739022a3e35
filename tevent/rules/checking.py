"""Checks a run against several rules at once, and keeps each rule's outcome apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller

from tevent.exceptions import InsufficientInformationForRuleInvocation, SMDebugError
from tevent.rules.built_in import BuiltIn
from tevent.rules.following import Cursor
from tevent.rules.rule import Rule
from tevent.rules.specs import rule_from
from tevent.store.records import RUNNING
from tevent.store.signals import Firing
from tevent.trials import Trial

DEFAULT_RULES = (
    "ExplodingTensor:allow_overflow=true",
    "LossSpike",
    "GradientSpike",
    "VanishingGradient:relative_threshold=1e-5",
    r"DeadRelu:tensor_regex=(?i)relu\d*_output,threshold_layer=95",
    r"SaturatedActivation:tensor_regex=(?i)(tanh|sigmoid)\d*_input,threshold_inactivity=50",
    "ReplicaMismatch",
    "StalledTrainingRule:threshold=21600",
)


@dataclass
class Outcome:
    """Of one rule on one run."""

    rule: Rule
    lack: str | None = None
    error: str | None = None

    @property
    def firings(self) -> list[Firing]:
        return self.rule._ledger.kept

    def attempt(self, work: Callable[[Rule], object]) -> list[Firing]:
        """Returns the firings that it added. A rule that has failed is left alone."""
        before = len(self.firings)
        try:
            if not self.error:
                work(self.rule)
        except InsufficientInformationForRuleInvocation as lack:
            self.lack = lack.message
        except SMDebugError as error:
            self.error = str(error)
        except Exception as error:  # a custom rule's own
            self.error = f"{type(error).__name__}: {error}"
        return self.firings[before:]


class RunCheck:
    """With `follows`, it waits for a run that is still going, and stores what fires in it.
    `found` is given the firings as they come."""

    def __init__(
        self,
        trial: Trial,
        specs: Sequence[object] = DEFAULT_RULES,
        actions: Sequence[str] = (),
        follows: bool = False,
        stores: bool = False,
        found: Callable[[list[Firing]], None] = lambda firings: None,
    ) -> None:
        trial.dynamic_refresh = False
        self.trial, self._follows, self._found = trial, follows, found
        self._cursor = Cursor(trial)
        self.steps = 0
        self.error: str | None = None
        """What kept the run from being read to its end."""
        self.outcomes = [Outcome(rule_from(spec, trial)) for spec in specs]
        stores = stores or (follows and trial.status == RUNNING)
        for outcome in self.outcomes:
            outcome.rule._actions._add(list(actions))
            outcome.rule._ledger.stores, outcome.rule._ledger.logs = stores, False

    def poll(self) -> bool | None:
        """For `keep_polling`."""
        before = self.steps
        try:
            for steps in self._cursor.poll():
                self.steps += len(steps)
                self._with_each_rule(methodcaller("_check_steps", steps, self._follows))
        except (SMDebugError, OSError) as error:
            self.error = str(error)
        if self._follows and not (self._cursor.done or self.error):
            return self.steps > before
        self._with_each_rule(methodcaller("_conclude"))
        for outcome in self.outcomes:
            if isinstance(outcome.rule, BuiltIn):  # what statistics leave open is the suspect part
                outcome.lack = outcome.lack or outcome.rule._without_values()
        return None

    def _with_each_rule(self, work: Callable[[Rule], object]) -> None:
        if firings := [firing for outcome in self.outcomes for firing in outcome.attempt(work)]:
            self._found(sorted(firings, key=lambda firing: firing.step))
