"""Checks a run against several rules at once, and keeps each rule's outcome apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller

import numpy as np

from tevent.exceptions import InsufficientInformationForRuleInvocation, SMDebugError
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._coverage import Coverage, are_telling, unwatched
from tevent.rules._driver import Cursor
from tevent.rules._specs import rule_from
from tevent.rules.rule import Rule
from tevent.trials import Trial
from tevent.trials._run import RUNNING, Firing
from tevent.trials.trial import run_of

HEALTHY, FIRED, UNCHECKED = "healthy", "fired", "unchecked"

DEFAULT_RULES = (
    "ExplodingTensor:allow_overflow=true",
    "LossSpike",
    "DivergingLoss",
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

    def __post_init__(self) -> None:
        rule, self._coverage = self.rule, None
        if isinstance(rule, BuiltIn) and rule._COVERS_THE_RUN:
            self._coverage = Coverage(rule._JUDGES_NONFINITE, rule._chosen.takes_all)

    @property
    def verdict(self) -> str:
        if self.rule._ledger.firing_steps:
            return FIRED
        return UNCHECKED if self.error or self.lack else HEALTHY

    @property
    def note(self) -> str | None:
        if self.error or self.verdict == UNCHECKED:
            return self.error or self.lack
        return self.rule._note()

    @property
    def firings(self) -> list[Firing]:
        return self.rule._ledger.kept

    def attempt(self, work: Callable[[Outcome], object]) -> list[Firing]:
        """Returns the firings that it added. A rule that has failed is left alone."""
        before = len(self.firings)
        try:
            if not self.error:
                work(self)
        except InsufficientInformationForRuleInvocation as lack:
            self.lack = lack.message
        except SMDebugError as error:
            self.error = str(error)
        except Exception as error:  # a custom rule's own
            self.error = f"{type(error).__name__}: {error}"
        return self.firings[before:]

    def check(self, steps: list[int], wait: bool) -> None:
        rule = self.rule
        rule._check_steps(steps, wait)
        if self._coverage and steps and isinstance(rule, BuiltIn):
            self._coverage.add(rule._chosen(run_of(rule.base_trial).rows_at(steps)))

    def conclude(self) -> None:
        """A rule that has judged something may still have seen too little to say "healthy"."""
        rule = self.rule
        rule._conclude()
        self.lack = rule._doubt()
        if self.lack:
            return
        if self._coverage:
            self.lack = self._coverage.doubt(rule.base_trial)
        elif rule._ledger.looked_at:
            self.lack = unwatched(rule.base_trial, *rule._ledger.looked_at)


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
        self._cursor = Cursor(trial, follows=follows)
        self.steps = 0
        self.telling_steps, self.last_telling_step = 0, -1
        """Of the steps that hold a loss or a tensor."""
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
            for steps in self._cursor.poll() if self._follows else self._cursor.arrived():
                self.steps += len(steps)
                self._with_each_rule(methodcaller("check", steps, self._follows))
                rows = run_of(self.trial).rows_at(steps)
                if len(telling := np.unique(rows["step"][are_telling(rows)])):
                    self.telling_steps += len(telling)
                    self.last_telling_step = int(telling[-1])
        except (SMDebugError, OSError) as error:
            self.error = str(error)
        if self._follows and not (self._cursor.done or self.error):
            return self.steps > before
        self._with_each_rule(methodcaller("conclude"))
        return None

    def _with_each_rule(self, work: Callable[[Outcome], object]) -> None:
        if firings := [firing for outcome in self.outcomes for firing in outcome.attempt(work)]:
            self._found(sorted(firings, key=lambda firing: firing.step))
