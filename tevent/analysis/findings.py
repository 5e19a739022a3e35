"""All that a run says of its own health, for `tevent explain` and the report."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from tevent.analysis.names import Patterns
from tevent.analysis.nonfinite import Examination, examine
from tevent.analysis.refreshing import no_refresh
from tevent.analysis.rows import snapshot
from tevent.store.format import CAPTURE
from tevent.store.reader import RunReader
from tevent.store.records import FAILED, STALLED
from tevent.store.signals import Firing
from tevent.trials import Trial
from tevent.trials.overview import run_facts

_CALL = re.compile(rf"{CAPTURE}/[^/]+/call")


@dataclass(frozen=True)
class Capture:
    step: int
    worker: str
    replayable: bool

    def __str__(self) -> str:
        made = f"{self.worker} captured step {self.step}"
        if self.replayable:
            return f"{made}; tevent.pytorch.replay(trial, model) repeats its forward pass."
        return f"{made}, without a model's call to replay; its rows are named {CAPTURE}/..."


@dataclass(frozen=True)
class Findings:
    facts: dict[str, Any]
    examination: Examination
    firings: list[Firing]
    captures: list[Capture]
    dropped: list[str]
    """A sentence for each writer that dropped rows."""

    def remarks(self) -> list[str]:
        return [*self.examination.remarks(), *self.dropped]

    @property
    def is_healthy(self) -> bool:
        ended_badly = self.facts["status"] in (FAILED, STALLED)
        return not (ended_badly or self.examination.first or self.firings)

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
        return Findings(facts, examine(trial, ignore), trial.firings(), _captures(reader), dropped)


def _captures(reader: RunReader) -> list[Capture]:
    captures = []
    for cause in reader.table(["step", "worker", "writer"], [f"{CAPTURE}/cause"]).to_pylist():
        rows = reader.table(["name", "writer"], steps=(cause["step"], cause["step"])).to_pylist()
        called = any(r["writer"] == cause["writer"] and _CALL.fullmatch(r["name"]) for r in rows)
        captures.append(Capture(cause["step"], cause["worker"], called))
    return sorted(captures, key=lambda capture: (capture.step, capture.worker))
