"""Turns clues into findings: one for each fault, with what follows from it as its effects."""

from __future__ import annotations

from collections.abc import Iterable

from tevent.analysis._diagnosis.finding import Clue, Finding
from tevent.analysis._diagnosis.kinds import KINDS, OUTCOMES

_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}
_TOGETHER, _SOON = 2, 50  # steps


def _explains(cause: Clue, effect: Clue) -> bool:
    kind = KINDS[cause.kind]
    if effect.kind not in kind.leads_to or cause.kind == effect.kind:
        return False
    if kind.is_passing and effect.at.earliest > cause.at.step + _SOON:
        return False
    if _RANKS[cause.kind] < _RANKS[effect.kind]:  # harm may lie in the past by the time it shows
        return cause.at.earliest <= effect.at.latest + _TOGETHER or effect.kind == "overfitting"
    return cause.at.latest + _TOGETHER < effect.at.earliest


def _finding(clue: Clue, effects: Iterable[Clue] = ()) -> Finding:
    return Finding(
        *(clue.kind, clue.message, clue.advice or KINDS[clue.kind].advice),
        *(clue.at.step, clue.at.train_step, clue.tensor, clue.module, clue.worker, clue.evidence),
        tuple(map(_finding, sorted(effects, key=lambda effect: effect.at.step))),
    )


def ranked(clues: Iterable[Clue]) -> list[Finding]:
    """First comes what led to a NaN, then the other causes by their steps, then bare harm."""
    left = sorted(clues, key=lambda clue: (_RANKS[clue.kind], clue.at.step))
    found: list[Finding] = []
    while left:
        root = next((c for c in left if not any(_explains(other, c) for other in left)), left[0])
        left.remove(root)
        chain = [root]
        for cause in chain:  # which grows
            chain += [c for c in left if c not in chain and _explains(cause, c)]
        effects = [c for c in chain[1:] if c.is_sure or c.kind in OUTCOMES]
        harm = [effect for effect in effects if effect.kind != "overfitting"]
        if root.is_sure or (harm and root.kind not in OUTCOMES):
            found.append(_finding(root, effects))
            left = [clue for clue in left if clue not in chain]

    def order(finding: Finding) -> tuple[bool, bool, int]:
        kinds = {each.kind for each in (finding, *finding.effects)}
        return "nonfinite" not in kinds, finding.kind in OUTCOMES, finding.step

    return sorted(found, key=order)
