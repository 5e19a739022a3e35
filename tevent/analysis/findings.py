"""All that a run says of its own health, for `tevent explain` and the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tevent.analysis.names import Patterns
from tevent.analysis.nonfinite import Examination, examine
from tevent.analysis.refreshing import no_refresh
from tevent.analysis.rows import rows_between, snapshot
from tevent.config.naming import is_loss
from tevent.store.reader import RunReader
from tevent.store.records import FAILED, STALLED
from tevent.store.signals import Firing
from tevent.trials import Trial
from tevent.trials.overview import run_facts
from tevent.trials.wording import counted


@dataclass(frozen=True)
class Findings:
    facts: dict[str, Any]
    examination: Examination
    firings: list[Firing]
    dropped: list[str]
    """A sentence for each writer that dropped rows."""
    unwatched_step: int | None
    """The job's last step, if it has neither a loss nor a tensor."""

    def remarks(self) -> list[str]:
        remarks = [*self.examination.remarks(), *self.dropped]
        if self.unwatched_step is not None and not self.examination.first:
            remarks.append(
                f"No loss or tensor is recorded at the job's last step, {self.unwatched_step}, "
                "so a NaN since the last record would not show."
            )
        return remarks

    @property
    def is_complete(self) -> bool:
        """Whether there are rows, and all of them could be examined."""
        return bool(self.facts["steps"]) and not (self.examination.uncounted_rows or self.dropped)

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
        if facts["attempts"] > 1:
            said += f"; {facts['attempts']} attempts, without the steps that were redone"
        if not facts["steps"]:
            return f"{said}, and nothing is recorded"
        steps = counted(facts["steps"], "recorded step")
        span = f"{facts['first_step']} to {facts['last_step']}"
        return f"{said}; {steps}, {span}; {counted(len(facts['workers']), 'worker')}"


def findings_of(trial: Trial, ignore: Patterns = None) -> Findings:
    reader = snapshot(trial)
    writers = reader.roster.writers.values()
    dropped = [
        f"{w.start.worker} {w.head.describe_losses()}" for w in writers if w.head.rows_dropped
    ]
    with no_refresh(trial):
        facts = run_facts(trial)
        del facts["firings"]
        unwatched = _unwatched_step(reader, facts["last_step"]) if facts["steps"] else None
        return Findings(facts, examine(trial, ignore), trial.firings(), dropped, unwatched)


def _unwatched_step(reader: RunReader, last_recorded: int) -> int | None:
    ended = max((w.head.last_ended_step for w in reader.roster.current() if w), default=-1)
    last = int(min(max(ended, last_recorded), reader.steps[1]))
    rows = rows_between(reader, ["name"], (last, last)).to_pylist()
    watched = any(row["kind"] != "scalar" or is_loss(row["name"], "scalar") for row in rows)
    return None if watched else last
