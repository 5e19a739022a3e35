"""All that a run says of its own health, for `tevent explain` and the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tevent.analysis.names import Patterns
from tevent.analysis.nonfinite import Examination, examine
from tevent.analysis.refreshing import no_refresh
from tevent.analysis.rows import snapshot
from tevent.store.records import FAILED, STALLED
from tevent.store.signals import Firing
from tevent.trials import Trial
from tevent.trials.overview import run_facts


@dataclass(frozen=True)
class Findings:
    facts: dict[str, Any]
    examination: Examination
    firings: list[Firing]
    dropped: list[str]
    """A sentence for each writer that dropped rows."""
    last_ended_step: float

    def remarks(self) -> list[str]:
        remarks, last = [*self.examination.remarks(), *self.dropped], self.facts["last_step"]
        if last is not None and last < self.last_ended_step and not self.examination.first:
            reached = f"The job reached step {self.last_ended_step}"
            remarks.append(f"{reached}, and nothing is recorded after step {last}.")
        return remarks

    @property
    def is_healthy(self) -> bool:
        ended_badly = self.facts["status"] in (FAILED, STALLED)
        return not (
            ended_badly or self.examination.first or self.examination.unrecorded or self.firings
        )

    def by_rule(self) -> list[list[Firing]]:
        """In the order of each rule's first firing."""
        groups: dict[tuple[str, str], list[Firing]] = {}
        for firing in self.firings:
            groups.setdefault((firing.rule, firing.parameters), []).append(firing)
        return list(groups.values())

    def status(self) -> str:
        facts = self.facts
        said = facts["status"] + (f" with {facts['error']}" if facts["error"] else "")
        if facts["status"] == STALLED:
            said += " (a writer died without a word)"
        if not facts["steps"]:
            return f"{said}, and nothing is recorded"
        steps = counted(facts["steps"], "recorded step")
        span = f"{facts['first_step']} to {facts['last_step']}"
        return f"{said}; {steps}, {span}; {counted(len(facts['workers']), 'worker')}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def findings_of(trial: Trial, ignore: Patterns = None) -> Findings:
    reader = snapshot(trial)
    writers = reader.roster.writers.values()
    dropped = [
        f"{w.start.worker} {w.head.describe_losses()}" for w in writers if w.head.rows_dropped
    ]
    with no_refresh(trial):
        facts = run_facts(trial)
        del facts["firings"]
        ended = max((w.head.last_ended_step for w in reader.roster.current() if w), default=-1)
        ended = min(ended, reader.steps[1])
        return Findings(facts, examine(trial, ignore), trial.firings(), dropped, ended)
