"""What follows from a rule's verdicts: its report, the stored firings and the actions."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from tevent.exceptions import TeventWarning
from tevent.rules.action import Actions, headline, log
from tevent.trials import Trial
from tevent.trials._run import Firing
from tevent.trials.trial import run_of

_ALL_KEPT_UNTIL = 32
_COUNTERS = ("RuleTriggered", "Violations", "Datapoints")


@dataclass
class Verdict:
    """A step at which a rule fired. `firings` describes the first few of its violations."""

    firings: list[Firing]
    violations: int = 1


class _Rule(Protocol):
    """What a ledger reads of its rule each time, since a subclass may replace any of it."""

    rule_name: str
    base_trial: Trial
    report: dict[str, Any]
    _actions: Actions


@dataclass
class Ledger:
    """The account of one rule on one trial."""

    rule: _Rule
    stores: bool = True
    """Whether firings are stored with the run."""
    announce: Callable[[Firing], object] | None = None
    """Takes the place of the log. It is given the first firing of each step that is kept."""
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
        """Leaves to the rule the counters that this block changes, other than by `Rule.invoke`."""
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
        """Counts and stores the verdicts, and then logs them or, if `acts`, runs the actions."""
        if not verdicts:
            return
        before, actions = len(self.kept), self.rule._actions
        are_kept = list(map(self._add, verdicts))
        unstored = self._store(self.kept[before:])
        for verdict, is_kept in zip(verdicts, are_kept, strict=True):
            if is_kept and (self.announce or not actions._actions):
                (self.announce or log)(verdict.firings[0])
            if acts:
                actions._run(verdict.firings[0], is_kept)
        if actions._failed:
            self._detail("failed_actions", dict(actions._failed))
        if unstored:  # last, since a filter may make the warning an error
            warnings.warn(unstored, TeventWarning, stacklevel=2)

    def _add(self, verdict: Verdict) -> bool:
        """Returns whether its firings are kept."""
        self.firing_steps += 1
        self.last_firing_step = verdict.firings[0].step
        self.count("RuleTriggered", 1)
        self.count("Violations", verdict.violations)
        if is_kept := self.firing_steps <= _ALL_KEPT_UNTIL or self.firing_steps.bit_count() == 1:
            self.kept += verdict.firings
            self._detail(f"step_{self.last_firing_step}", headline(verdict.firings[0]))
        return is_kept

    def _store(self, firings: list[Firing]) -> str | None:
        """Returns a warning's text the first time that storing fails."""
        try:
            if self.stores and firings:
                run_of(self.rule.base_trial).store_firings(firings)
        except OSError as error:
            is_first = "unstored" not in self.rule.report.get("Details", ())
            self._detail("unstored", str(error))
            if is_first:
                return f"firings of {self.rule.rule_name} could not be stored: {error}"
        return None

    def _detail(self, key: str, value: object) -> None:
        if isinstance(details := self.rule.report.setdefault("Details", {}), dict):
            details[key] = value
