"""Turns clues into findings: one for each fault, with what follows from it as its effects."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterable, Iterator

from tevent.analysis._diagnosis.finding import Clue, Finding
from tevent.analysis._diagnosis.kinds import KINDS, OUTCOMES

_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}
_EXACT = {"nonfinite", "loss_spike"}  # they are dated by the loss, which is never thinned
_OF_THE_LOSS = {"divergence", "loss_spike", "no_progress", "overfitting"}
_TOGETHER, _SOON = 2, 50  # steps


def _explains(cause: Clue, effect: Clue) -> bool:
    kind = KINDS[cause.kind]
    if effect.kind not in kind.leads_to or cause.kind == effect.kind:
        return False
    if effect.kind == "overfitting":  # which is dated to the last step before it
        return cause.is_sure
    if effect.kind == "no_progress":
        return cause.at.earliest <= (effect.at.step + effect.until) / 2
    # Only what is surely a fault is taken to have begun before the record shows it.
    began = cause.at.earliest if cause.is_sure else cause.at.step
    ended = max(cause.at.step, cause.until)
    if (kind.is_passing or not cause.is_sure) and effect.at.earliest > ended + _SOON:
        return False
    slack = 0 if {cause.kind, effect.kind} & _EXACT else _TOGETHER
    if _RANKS[cause.kind] < _RANKS[effect.kind] or cause.kind not in KINDS[effect.kind].leads_to:
        return began <= effect.at.step + slack
    return cause.at.step + slack < (effect.at.earliest if effect.is_sure else effect.at.step)


def _finding(clue: Clue, effects: Iterable[Clue] = (), shown_as: str | None = None) -> Finding:
    kind, at, message = shown_as or clue.kind, clue.at, clue.message
    effects = sorted(effects, key=lambda effect: effect.at.step)
    # A cause that a thinned record shows late had begun by the time of its effects.
    for effect in effects:
        if at.earliest <= effect.at.step < at.step and message.startswith(f"From {at} on"):
            at, message = effect.at, message.replace(str(at), str(effect.at), 1)
    return Finding(
        kind=kind,
        message=message,
        advice=KINDS[kind].advice,
        step=at.step,
        train_step=at.train_step,
        tensor=clue.tensor,
        module=clue.module,
        worker=clue.worker,
        evidence=clue.evidence,
        effects=tuple(map(_finding, effects)),
    )


def ranked(clues: Iterable[Clue]) -> list[Finding]:
    """First comes what led to a NaN, then the other causes by their steps, then bare harm."""
    left = sorted(clues, key=lambda clue: (not clue.is_sure, clue.at.step, _RANKS[clue.kind]))
    found: list[Finding] = []
    while left:
        root = next((c for c in left if not any(_explains(other, c) for other in left)), left[0])
        left.remove(root)
        chain = [root]
        for cause in chain:  # which grows
            chain += [c for c in left if c not in chain and _explains(cause, c)]
        harms = [c for c in chain if c.kind != root.kind and (c.is_sure or c.kind in OUTCOMES)]
        harms.sort(key=lambda c: (c.is_sure, -c.at.step))  # of each kind, the last one stays
        effects = {clue.kind: clue for clue in harms}.values()
        if root.is_sure or (effects and root.kind not in OUTCOMES):
            found.append(_finding(root, effects, root.shown_as))
            left = [clue for clue in left if clue not in chain and clue.kind != root.kind]

    def order(finding: Finding) -> tuple[bool, bool, int]:
        kinds = {each.kind for each in (finding, *finding.effects)}
        return "nonfinite" not in kinds, finding.kind in OUTCOMES, finding.step

    return sorted(found, key=order)


def with_stored(found: list[Finding], stored: list[Finding], seams: list[int]) -> list[Finding]:
    """Adds the findings that a compaction stored, where the thinned steps no longer show them.

    Losses are never thinned. So a finding on those alone that is not found again has passed.
    """

    def key(finding: Finding) -> tuple[str, int]:
        return finding.kind, bisect.bisect(seams, finding.step)

    def is_lost(finding: Finding) -> bool:
        return key(finding) not in fresh and finding.kind not in _OF_THE_LOSS

    def untold(findings: Iterable[Finding]) -> Iterator[Finding]:
        for finding in findings:
            yield from untold(finding.effects) if key(finding) in told else [finding]

    fresh = {key(each) for cause in found for each in (cause, *cause.effects)}
    lost = []
    for cause in stored:
        if is_lost(cause):
            effects = (each for each in cause.effects if is_lost(each) or key(each) in fresh)
            lost.append(dataclasses.replace(cause, effects=tuple(effects)))
        else:
            lost += filter(is_lost, cause.effects) if key(cause) not in fresh else ()
    told = {key(each) for cause in lost for each in cause.effects}
    return [*lost, *untold(found)]
