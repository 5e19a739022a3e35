"""The one verdict on a run, which `tevent check`, `tevent explain` and the report all show."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tevent.analysis._names import Patterns, chooser
from tevent.analysis._nonfinite import Examination, examine
from tevent.analysis._refreshing import no_refresh
from tevent.exceptions import SMDebugError
from tevent.rules._builtin.nonfinite import ExplodingTensor
from tevent.rules._run_check import FIRED, HEALTHY, UNCHECKED, Outcome, RunCheck
from tevent.trials import Trial, _descriptions
from tevent.trials._descriptions import counted
from tevent.trials._overview import run_facts
from tevent.trials._run import FAILED, STALLED, Firing
from tevent.trials.trial import run_of

EXIT_CODES = {FIRED: 1, FAILED: 1, UNCHECKED: 2, HEALTHY: 0}
"""The verdicts. Where several apply, the first counts."""
WORDS = {FIRED: "FIRED", FAILED: "JOB FAILED", UNCHECKED: "not checked", HEALTHY: "healthy"}


@dataclass
class Judgement:
    facts: dict[str, Any] = field(default_factory=dict)
    """Those of `run_facts`; none if the run could not be read."""
    outcomes: list[Outcome] = field(default_factory=list)
    named: int = 0
    """How many of the first outcomes are of rules that the user asked for by name."""
    checked_steps: int = 0
    telling_steps: int = 0
    """The steps that hold a loss or a tensor."""
    unwatched_step: int | None = None
    """The job's last step, if it is none of those."""
    found: list[Firing] = field(default_factory=list)
    stored: list[Firing] = field(default_factory=list)
    examination: Examination = field(default_factory=Examination)
    lost: list[str] = field(default_factory=list)
    """A sentence for each thing that was dropped, is missing or cannot be read."""
    error: str | None = None
    """What kept the run from being read to its end."""

    @property
    def is_general(self) -> bool:
        """With the default rules, the question is whether anything at all is wrong. Without them,
        it is only whether the named rules fire."""
        return len(self.outcomes) > self.named

    @property
    def _ended_badly(self) -> bool:
        return self.facts.get("status") in (FAILED, STALLED)

    @property
    def verdict(self) -> str:
        if self.found or self.stored or self.examination.first or self.examination.unrecorded:
            return FIRED
        if self._ended_badly and self.is_general:
            return FAILED
        return UNCHECKED if self.gaps() else HEALTHY

    @property
    def firings(self) -> list[Firing]:
        """Those found now and those stored, by step, and each once."""
        both = {_identity(firing): firing for firing in [*self.found, *self.stored]}
        return sorted(both.values(), key=lambda firing: (firing.step, firing.rule))

    def by_rule(self) -> list[list[Firing]]:
        """In the order of each rule's first firing."""
        groups: dict[tuple[str, str], list[Firing]] = {}
        for firing in self.firings:
            groups.setdefault((firing.rule, firing.parameters), []).append(firing)
        return list(groups.values())

    def other_faults(self) -> list[str]:
        """A sentence for each fault that the outcomes do not show."""
        fired = {firing.rule for firing in self.found}
        firsts = {firing.rule: firing for firing in reversed(self.stored)}
        faults = [
            f"Stored: {_descriptions.firing(vars(firing))}"
            for rule, firing in reversed(firsts.items())
            if rule not in fired
        ]
        if ExplodingTensor.__name__ not in fired:
            first = self.examination.first
            faults += [*self.examination.unrecorded, *([first.headline] if first else [])]
        return faults

    def gaps(self) -> list[str]:
        """A sentence for each thing that keeps the run from being called healthy."""
        return [*self._unread(), *self._unjudged()]

    def _unread(self) -> list[str]:
        errors = [f"The run could not be read: {self.error}"] if self.error else []
        return [*(f"Rows are lost: {loss}" for loss in self.lost), *errors]

    def _unjudged(self) -> Iterator[str]:
        fired = {firing.rule for firing in self.found}
        for at, outcome in enumerate(self.outcomes):
            name = outcome.rule.rule_name
            # Every other verdict rests on there being no NaN.
            is_needed = at < self.named or isinstance(outcome.rule, ExplodingTensor)
            has_found = outcome.firings and (name in fired or self.examination.first)
            if outcome.error or (is_needed and outcome.lack and not has_found):
                yield f"{name} could not judge the run: {outcome.error or outcome.lack}"

    def limits(self, with_rules: bool = True) -> list[str]:
        """The gaps, and the seams. `with_rules=False` leaves out what the outcomes say."""
        limits = self.gaps() if with_rules else self._unread()
        if seams := self.facts.get("seams"):
            limits.append(f"No rule judges across the seam {_descriptions.seams(seams)}.")
        return limits

    def nothing_to_blame(self) -> str:
        """What to say if the examination found no first tensor."""
        which = "with counts of NaN and Inf " if self.examination.uncounted_rows else ""
        return f"No recorded tensor {which}is to blame for {'one' if which else 'a NaN or Inf'}."

    def remarks(self) -> list[str]:
        """On the search for NaN and Inf."""
        remarks = self.examination.remarks()
        if rows := self.examination.uncounted_rows:
            remarks.append(
                f"ExplodingTensor goes by the reductions of {counted(rows, 'imported row')}, "
                "for want of counts of NaN and Inf."
            )
        if self.unwatched_step is not None and not self.examination.first:
            remarks.append(
                f"No loss or tensor is recorded at the job's last step, {self.unwatched_step}, "
                "so a NaN since the last record may not show."
            )
        return remarks

    def headline(self) -> str:
        """The verdict, and how much it rests on."""
        facts, said = self.facts, WORDS[self.verdict]
        if not facts:
            return said
        if self.verdict == HEALTHY and self._ended_badly:
            said = "no rule fired"
        parts = [facts["status"] + (f" with {facts['error']}" if facts["error"] else "")]
        if facts["attempts"] > 1:
            parts.append(counted(facts["attempts"], "attempt"))
        if not facts["steps"]:
            return f"{said} ({', '.join(parts)}, and nothing is recorded)"
        taken = max(facts["steps_taken"], self.checked_steps)
        parts.append(f"{counted(self.checked_steps, 'saved step')} of {taken:,}")
        if self.telling_steps < self.checked_steps:
            parts.append(f"{self.telling_steps:,} with a loss or tensor")
        if len(facts["workers"]) > 1:
            parts.append(counted(len(facts["workers"]), "worker"))
        judged = sum(outcome.verdict != UNCHECKED for outcome in self.outcomes)
        parts.append(f"{judged} of {counted(len(self.outcomes), 'rule')} judged")
        if self.lost:
            parts.append("some rows lost")
        return f"{said} ({', '.join(parts)})"


def _identity(firing: Firing) -> tuple[object, ...]:
    """Without its value, which may be NaN, or a stall's length, which grows."""
    return firing.step, firing.rule, firing.parameters, firing.tensor, firing.worker


def judge(check: RunCheck, named: int = 0, ignore: Patterns = None) -> Judgement:
    """Of a check that has ended, whose first `named` rules were asked for by name."""
    trial, run = check.trial, run_of(check.trial)
    found = Judgement(outcomes=check.outcomes, named=named, error=check.error)
    found.checked_steps, found.telling_steps = check.steps, check.telling_steps
    found.found = [firing for outcome in check.outcomes for firing in outcome.firings]
    try:
        found.facts = run_facts(run, trial.name)
        del found.facts["firings"]
        if found.is_general:
            found.stored, found.examination = trial.firings(), examine(trial, ignore)
        found.lost = run.lost_rows(thorough=True)
        for other in (t for o in check.outcomes for t in o.rule.other_trials or ()):
            found.lost += [f"in {other.name}, {loss}" for loss in run_of(other).lost_rows(True)]
    except (SMDebugError, OSError) as error:
        found.error = found.error or str(error)
    if check.steps and (last := run.last_step()) > check.last_telling_step:
        found.unwatched_step = last
    return found


def explain(trial: Trial, ignore: Patterns = None) -> Judgement:
    """By the default rules, which store nothing. Tensors that match `ignore` are not blamed."""
    run_of(trial).refresh()
    with no_refresh(trial):
        check = RunCheck(trial)
        check.poll()
        found = judge(check, ignore=ignore)
    if not found.facts:
        raise SMDebugError(found.error)
    # The examination says more of NaN and Inf than the rule does, wherever it has the counts.
    spared = () if found.examination.uncounted_rows else (ExplodingTensor.__name__,)
    is_chosen = chooser(ignore=ignore)
    found.found = [f for f in found.found if f.rule not in spared and is_chosen(f.tensor or "")]
    return found
