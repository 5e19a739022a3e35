"""The one verdict on a run, which `tevent check`, `tevent explain` and the report all show."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tevent.analysis._diagnosis.finding import Finding
from tevent.analysis._diagnosis.kinds import KINDS
from tevent.analysis._nonfinite import Examination
from tevent.rules._builtin.diagnosis import NONFINITE, Diagnosis, kind_of
from tevent.rules._builtin.nonfinite import ExplodingTensor
from tevent.rules.rule import Rule
from tevent.trials import _descriptions
from tevent.trials._descriptions import counted
from tevent.trials._run import FAILED, STALLED, Firing, Run

HEALTHY, FIRED, UNCHECKED = "healthy", "fired", "unchecked"
EXIT_CODES = {FIRED: 1, FAILED: 1, UNCHECKED: 2, HEALTHY: 0}
"""The verdicts. Where several apply, the first counts."""
WORDS = {FIRED: "FIRED", FAILED: "JOB FAILED", UNCHECKED: "not checked", HEALTHY: "healthy"}
_MOST_LISTED = 5


def verdict_of(rule: Rule) -> str:
    """The verdict of one rule of a check that has ended."""
    if rule._ledger.firing_steps:
        return FIRED
    return UNCHECKED if rule._ledger.error or rule._ledger.lack else HEALTHY


@dataclass
class Judgement:
    """All that a check found in one run, and the sentences that tell it."""

    rules: list[Rule] = field(default_factory=list)
    named: int = 0
    """How many of the first rules the user asked for by name."""
    facts: dict[str, Any] = field(default_factory=dict)
    """What `run_facts` gave, or nothing if the run could not be read."""
    checked_steps: int = 0
    telling_steps: int = 0
    """How many of the checked steps hold a loss or a tensor."""
    thinned_steps: int = 0
    """How many of them lack tensors that the budget left out."""
    unwatched_step: int | None = None
    """The job's last step, if that holds no loss or tensor."""
    findings: list[Finding] = field(default_factory=list)
    unchecked: dict[str, str] | None = None
    """The kinds of finding that were not looked for, and why. None if there was no diagnosis."""
    found: list[Firing] = field(default_factory=list)
    """The firings of this check."""
    stored: list[Firing] = field(default_factory=list)
    """The firings that the run held already."""
    examination: Examination = field(default_factory=Examination)
    lost: list[str] = field(default_factory=list)
    """A sentence for each thing that was dropped, is missing or cannot be read."""
    not_recorded: list[str] = field(default_factory=list)
    """What the hooks said that they could not record. The verdict is on the rest, and says so."""
    run: Run | None = None
    """What words the steps. None if the run could not be opened."""
    error: str | None = None
    """What kept the run from being read to its end."""

    @property
    def is_general(self) -> bool:
        """Whether the check has rules that were not named, and so asks if anything at all is
        wrong. Otherwise it asks only if the named rules fire."""
        return len(self.rules) > self.named

    @property
    def diagnoses(self) -> bool:
        return any(isinstance(rule, Diagnosis) for rule in self.rules)

    @property
    def _ended_badly(self) -> bool:
        return self.facts.get("status") in (FAILED, STALLED)

    @property
    def verdict(self) -> str:
        spoilt = self.examination.first or self.examination.unrecorded
        if self.findings or self.found or self.stored or spoilt:
            return FIRED
        if self._ended_badly and self.is_general:
            return FAILED
        return UNCHECKED if self.gaps() else HEALTHY

    @property
    def firings(self) -> list[Firing]:
        """The firings found now and those stored, by step, and each once."""
        both = [*self.found, *self.stored]
        # The value is no part of the key: it may be NaN, or still growing.
        distinct = {(f.step, f.rule, f.parameters, f.tensor, f.worker): f for f in both}
        return sorted(distinct.values(), key=lambda firing: (firing.step, firing.rule))

    @property
    def kinds(self) -> set[str]:
        """Those of the findings and of their effects."""
        return {each.kind for cause in self.findings for each in (cause, *cause.effects)}

    def untold(self, firings: list[Firing]) -> list[Firing]:
        """Leaves out the firings that tell of a finding which still holds."""
        kinds = self.kinds
        return [firing for firing in firings if kind_of(firing) not in kinds]

    def by_rule(self) -> list[list[Firing]]:
        """The untold firings grouped by rule, in the order of each rule's first."""
        groups: dict[tuple[str, str], list[Firing]] = {}
        for firing in self.untold(self.firings):
            groups.setdefault((firing.rule, firing.parameters), []).append(firing)
        return list(groups.values())

    def other_faults(self) -> list[str]:
        """A sentence for each fault that this check's rules do not show."""
        fired = {firing.rule for firing in self.untold(self.found)}
        firsts = {firing.rule: firing for firing in reversed(self.untold(self.stored))}
        untold = [firing for rule, firing in reversed(firsts.items()) if rule not in fired]
        faults = [f"Stored: {_descriptions.firing(vars(firing))}" for firing in untold]
        if ExplodingTensor.__name__ not in fired and NONFINITE not in self.kinds:
            first = self.examination.first
            faults += [*self.examination.unrecorded, *([first.headline] if first else [])]
        return faults

    def gaps(self, with_rules: bool = True) -> list[str]:
        """A sentence for each thing that keeps the run from being called healthy.
        `with_rules=False` leaves out the rules that could not judge."""
        gaps = [f"Rows are lost: {loss}" for loss in self.lost]
        if self.error:
            gaps.append(f"The run could not be read: {self.error}")
        fired = {firing.rule for firing in self.found}
        for at, rule in enumerate(self.rules if with_rules else ()):
            ledger = rule._ledger
            # These are always needed: every other verdict rests on there being no NaN.
            is_needed = at < self.named or isinstance(rule, Diagnosis | ExplodingTensor)
            has_found = ledger.kept and (rule.rule_name in fired or self.examination.first)
            if cause := ledger.error or (is_needed and not has_found and ledger.lack):
                gaps.append(f"{rule.rule_name} could not judge the run: {cause}")
        return gaps

    def limits(self, with_rules: bool = True) -> list[str]:
        """The gaps, what was not recorded or was thinned, the seams, and what the search for NaN
        and Inf could not settle."""
        limits = self.gaps(with_rules)
        limits += [f"Gap in the record: {gap}" for gap in self.not_recorded[:_MOST_LISTED]]
        if rest := self.not_recorded[_MOST_LISTED:]:
            limits.append(f"Trial.gaps lists {len(rest):,} more.")
        if self.facts.get("strides"):
            limits.append(
                f"The budget's strides were {_descriptions.strides(self.facts['strides'])}. A "
                "fault that came and went between two records shows only in the loss."
            )
        if (compaction := self.facts.get("compaction")) and compaction["thinned_before"]:
            limits.append(f"Retention has thinned the run: {_descriptions.compaction(compaction)}.")
        if self.run and (seams := self.facts.get("seams")):
            where = f"{self.run.steps_words(seams)}, where a restart was not told its step"
            limits.append(f"No rule judges across the seam at {where}.")
        return [*limits, *self.examination.unsettled]

    def lacks(self) -> dict[str, list[str]]:
        """The kinds that were not looked for, by reason. What costs the most kinds comes first."""
        kinds: dict[str, list[str]] = {}
        for kind, reason in (self.unchecked or {}).items():
            kinds.setdefault(reason, []).append(kind)
        return dict(sorted(kinds.items(), key=lambda item: -len(item[1])))

    def nothing_to_blame(self) -> str:
        """What to say if the examination found no first tensor."""
        which = "with counts of NaN and Inf " if self.examination.uncounted_rows else ""
        return f"No recorded tensor {which}is to blame for {'one' if which else 'a NaN or Inf'}."

    def remarks(self) -> list[str]:
        """Sentences on the limits of the search for NaN and Inf."""
        if self.run is None:
            return []
        remarks = self.examination.remarks(self.run)
        if rows := self.examination.uncounted_rows:
            remarks.append(
                f"ExplodingTensor goes by the reductions of {counted(rows, 'imported row')}, "
                "for want of counts of NaN and Inf."
            )
        if self.unwatched_step is not None and not self.examination.first:
            step = self.run.step_words(self.unwatched_step).removeprefix("step ")
            remarks.append(
                f"No loss or tensor is recorded at the job's last step, {step}, "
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
        elif self.verdict == HEALTHY and self.not_recorded:
            said = "no fault in what was recorded"
        parts = [facts["status"] + (f" with {facts['error']}" if facts["error"] else "")]
        if facts["attempts"] > 1:
            parts.append(counted(facts["attempts"], "attempt"))
        if not facts["steps"]:
            return f"{said} ({', '.join(parts)}, and nothing is recorded)"
        taken = max(facts["steps_taken"], self.checked_steps)
        parts.append(f"{counted(self.checked_steps, 'saved step')} of {taken:,}")
        if self.telling_steps < self.checked_steps:
            parts.append(f"{self.telling_steps:,} with a loss or tensor")
        if self.thinned_steps:
            parts.append(f"{max(self.checked_steps - self.thinned_steps, 0):,} in full")
        if len(facts["workers"]) > 1:
            parts.append(counted(len(facts["workers"]), "worker"))
        if self.unchecked is not None:
            parts.append(
                f"{len(KINDS) - len(self.unchecked)} of {len(KINDS)} kinds of fault checked"
            )
        if self.named or not self.diagnoses:
            judged = sum(verdict_of(rule) != UNCHECKED for rule in self.rules)
            parts.append(f"{judged} of {counted(len(self.rules), 'rule')} judged")
        if self.lost:
            parts.append("some rows lost")
        if self.not_recorded:
            parts.append(f"{counted(len(self.not_recorded), 'gap')} in the record")
        return f"{said} ({', '.join(parts)})"
