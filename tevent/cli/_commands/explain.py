"""`tevent explain`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tevent._modes import step_words
from tevent.cli._opening import open_snapshot
from tevent.cli._output import CannotRun, json_option, print_result, progress
from tevent.cli._tables import fact_lines

if TYPE_CHECKING:
    from tevent.rules._judgement import Judgement
    from tevent.trials._run import Run


@click.command("explain")
@click.argument("run")
@click.option("--ignore", multiple=True, help="Do not blame the tensors that match. Repeatable.")
@json_option
def command(run: str, ignore: tuple[str, ...], as_json: bool) -> None:
    """Say what went wrong in a run, and what to try: its findings, its end and its stored firings.

    Exits with 0 if none of these shows a fault, 1 if one does, and 2 if it could not tell.
    """
    from tevent.rules._judgement import EXIT_CODES
    from tevent.rules._run_check import explain
    from tevent.trials.trial import run_of

    with progress("Reading"):
        found = explain(trial := open_snapshot(run), ignore)
    if found.verdict == "unchecked" and not (found.facts["steps"] or found.lost):
        raise CannotRun(f"{found.facts['path']} holds no rows to explain")
    examination = asdict(found.examination)
    document = {
        **found.facts,
        "verdict": found.verdict,
        "healthy": found.verdict == "healthy",
        "findings": found.findings,
        "unchecked": found.unchecked or {},
        "first_nonfinite": examination.pop("first"),
        **examination,
        "firings": list(map(asdict, found.firings)),
        "dropped": found.lost,
        "gaps": found.gaps(),
        "not_recorded": found.not_recorded,
    }
    print_result(as_json, document, _lines(found, run_of(trial)))
    raise SystemExit(EXIT_CODES[found.verdict])


def _lines(found: Judgement, run: Run) -> Iterator[str]:
    from tevent.rules._findings import finding_lines, lack_lines
    from tevent.trials._descriptions import counted

    yield f"{found.facts['name']}: {found.headline()}"
    yield from (f"  {line}" for line in found.limits())
    yield ""
    for finding in found.findings:
        yield from [*finding_lines([finding], sys.stdout), ""]
    if first := found.examination.first:
        which = first.name if "nonfinite" in found.kinds else first.headline
        yield f"First non-finite tensor: {which}"
        yield from (f"  {note}" for note in first.notes)
        if first.history:
            yield "  Largest magnitude before:"
            sizes = {run.step_words(step): f"{size:.4g}" for step, size in first.history}
            yield from (f"    {line}" for line in fact_lines(sizes))
    else:
        yield found.nothing_to_blame()
    yield from (f"  {remark}" for remark in found.remarks())

    yield from map(str, found.examination.captures)
    if first and not found.examination.captures:
        yield "There is no capture to replay; capture_on_nonfinite=True keeps one."

    yield from [""] * bool(found.by_rule() or found.unchecked)
    for firings in found.by_rule():
        since, until = (step_words(f.step, f.train_step) for f in (firings[0], firings[-1]))
        later = f" ({counted(len(firings), 'firing')}, up to {until})" if len(firings) > 1 else ""
        yield f"{firings[0].rule} fired at {since}{later}: {firings[0].message}"
    yield from lack_lines(found)
