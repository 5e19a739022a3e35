"""What follows from a rule's verdicts: its report, the stored firings and the actions."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tevent._logging import get_logger
from tevent.exceptions import TeventWarning
from tevent.rules.action._local import headline
from tevent.trials._run import Firing
from tevent.trials.trial import run_of

if TYPE_CHECKING:
    from tevent.rules.rule import Rule

MOST_PER_STEP = 10
_ALL_NOTABLE_UNTIL = 32
_COUNTERS = ("RuleTriggered", "Violations", "Datapoints")


@dataclass
class Verdict:
    """A step at which a rule fired. `firings` holds the first `MOST_PER_STEP` of its violations."""

    firings: list[Firing]
    violations: int = 1
    end_of_rule: bool = False
    was_acted_on: bool = False


@dataclass
class Ledger:
    stores: bool = True
    logs: bool = True
    """Whether a rule without actions logs its firings."""
    firing_steps: int = 0
    last_firing_step: int | None = None
    kept: list[Firing] = field(default_factory=list)
    ended: bool = False
    checked_steps: int = 0
    looked_at: tuple[int, int] | None = None
    """The first and the last step at which a custom rule had what it requires."""
    invocations: int = 0
    """Calls of `Rule.invoke` itself, which a subclass's own `invoke` may not make."""
    skipped_steps: int = 0
    skip_cause: str = ""
    self_counted: set[str] = field(default_factory=set)
    """The keys of the report that a custom rule keeps up to date itself."""

    @contextlib.contextmanager
    def custom_code(self, rule: Rule) -> Iterator[None]:
        """Notes which counters the block changes, unless `Rule.invoke` does that inside it."""
        before, invocations = {key: rule.report.get(key) for key in _COUNTERS}, self.invocations
        try:
            yield
        finally:
            if self.invocations == invocations:
                self.self_counted.update(k for k in _COUNTERS if rule.report.get(k) != before[k])

    def count(self, rule: Rule, key: str, amount: int) -> None:
        if key not in self.self_counted:
            rule.report[key] = rule.report.get(key, 0) + amount

    def detail(self, rule: Rule, key: str, value: object) -> None:
        details = rule.report.setdefault("Details", {})
        if isinstance(details, dict):
            details[key] = value

    def skip(self, rule: Rule, step: int, cause: Exception) -> None:
        self.skipped_steps += 1
        self.skip_cause = str(cause)
        self.detail(rule, "skipped", {"steps": self.skipped_steps, "last": step, "why": str(cause)})

    def record(self, rule: Rule, verdicts: list[Verdict]) -> list[Firing]:
        """After the first steps that fire, only the 64th, 128th and so on are stored and logged."""
        if not verdicts:
            return []
        notable, before = [], len(self.kept)
        for verdict in verdicts:
            self.firing_steps = nth = self.firing_steps + 1
            self.last_firing_step = verdict.firings[0].step
            self.ended |= verdict.end_of_rule
            self.count(rule, "RuleTriggered", 1)
            self.count(rule, "Violations", verdict.violations)
            notable.append(nth <= _ALL_NOTABLE_UNTIL or nth.bit_count() == 1)
            if notable[-1]:
                self.kept += verdict.firings
                self.detail(rule, f"step_{self.last_firing_step}", headline(verdict.firings[0]))
        unstored = self._store(rule, self.kept[before:])
        for verdict, is_notable in zip(verdicts, notable, strict=True):
            if is_notable and self.logs and not rule._actions._actions:
                get_logger().warning("%s", headline(verdict.firings[0]))
            if not verdict.was_acted_on:
                rule._actions._run(verdict.firings[0], is_notable)
        if rule._actions._failed:
            self.detail(rule, "failed_actions", dict(rule._actions._failed))
        if unstored:
            warnings.warn(unstored, TeventWarning, stacklevel=2)
        return [firing for verdict in verdicts for firing in verdict.firings]

    def _store(self, rule: Rule, firings: list[Firing]) -> str | None:
        """What went wrong, the first time that something does."""
        if not (self.stores and firings):
            return None
        try:
            run_of(rule.base_trial).store_firings(firings)
        except OSError as error:
            first = "unstored" not in rule.report.get("Details", ())
            self.detail(rule, "unstored", str(error))
            return f"firings of {rule.rule_name} could not be stored: {error}" if first else None
        return None
