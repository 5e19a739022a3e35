"""Findings as lines for a terminal: for `check`, `explain` and the end of `watch`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tevent.analysis._diagnosis.finding import Finding
from tevent.rules._judgement import Judgement
from tevent.trials._descriptions import some
from tevent.trials._trends import ASCII_BLOCKS, BLOCKS, Trends

_CELLS = 40
_ONSET = "|"
_DECADES = 100  # a series that spans a larger factor gets a logarithmic scale


def finding_lines(findings: Iterable[Finding], stream: Any) -> Iterator[str]:
    """Each finding's sentence, evidence, advice and effects, in characters that `stream` has."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    blocks = (
        BLOCKS if BLOCKS.encode(encoding, "replace").decode(encoding) == BLOCKS else ASCII_BLOCKS
    )
    for finding in findings:
        yield f"{finding.kind}: {finding.message}"
        if len(finding.evidence["values"]) > 1:
            yield f"  {_plot(finding, blocks)}"
        yield f"  Try: {finding.advice}"
        yield from (f"    Led to {each.kind}: {each.message}" for each in finding.effects)


def is_logarithmic(values: list[float]) -> bool:
    return bool(values) and min(values) > 0 and max(values) > _DECADES * min(values)


def _plot(finding: Finding, blocks: str) -> str:
    """A sparkline with a bar before the finding's step, and then what it shows."""
    evidence = finding.evidence
    steps, values = np.array(evidence["steps"]), np.array(evidence["values"])
    is_log, distinct = is_logarithmic(evidence["values"]), np.unique(steps)
    trends = Trends(distinct, _CELLS)
    trends.add(0 * steps, steps, np.log(values) if is_log else values, np.ones(len(steps), bool))
    line = trends.of(0).sparkline(blocks)
    onset = int(np.searchsorted(distinct, finding.step)) * len(line) // len(distinct)
    noun, counted = "train steps", evidence["train_steps"]
    if not counted or None in counted or counted == evidence["steps"]:
        noun, counted = "steps", evidence["steps"]
    span = f"{values.min():.3g} to {values.max():.3g}{', log scale' * is_log}"
    where = f"{noun} {counted[0]} to {counted[-1]}"
    return f"{line[:onset]}{_ONSET}{line[onset:]}  {evidence['label']}: {span}, {where}"


def lack_sentences(found: Judgement) -> list[str]:
    return [f"{some(kinds)}: {reason}" for reason, kinds in found.lacks().items()]


def lack_lines(found: Judgement) -> list[str]:
    """What the diagnosis could not look for, and why."""
    return ["Not checked:"] * bool(found.unchecked) + [f"  {s}" for s in lack_sentences(found)]
