"""`tevent check`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from tevent._modes import step_words
from tevent.cli._opening import open_run
from tevent.cli._output import CannotRun, json_option, print_notice, print_result, progress
from tevent.exceptions import SMDebugError

if TYPE_CHECKING:
    from tevent.rules import Firing, Rule
    from tevent.rules._judgement import Judgement

_SECONDS_TO_START = 60
_LISTED = 3


@click.command("check")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--rule",
    "specs",
    multiple=True,
    metavar="NAME[:KEY=VALUE,...]",
    help="A rule to use instead of the diagnosis, or `default` for a set of nine. NAME may also be "
    "module.Class or file.py:Class. Repeatable.",
)
@click.option(
    "--action",
    "actions",
    multiple=True,
    help="What every rule does when it fires: stoptraining, a webhook's URL, or JSON. Repeatable.",
)
@click.option("--follow", is_flag=True, help="Keep checking until the jobs end, and store firings.")
@click.option("--store", is_flag=True, help="Store the firings even in a run that is over.")
@json_option
def command(
    runs: Sequence[str],
    specs: Sequence[str],
    actions: Sequence[str],
    follow: bool,
    store: bool,
    as_json: bool,
) -> None:
    """Diagnose runs, or check them against rules.

    Exits with 1 if there is a finding, a rule fired or, unless only named rules are asked for, the
    job failed; else with 2 if rows are lost, or a run or a named rule could not be checked; else
    with 0.
    """
    from tevent.rules import Actions
    from tevent.rules._driver import keep_polling
    from tevent.rules._judgement import EXIT_CODES, Judgement
    from tevent.rules._run_check import DEFAULT_RULES, RunCheck, diagnosing_rules
    from tevent.rules._specs import check_spec
    from tevent.rules.action import headline

    named = [spec for spec in specs if spec != "default"]
    defaults = DEFAULT_RULES if len(named) < len(specs) else ()

    def announce(run: str, firing: Firing) -> None:
        if follow:
            print_notice(f"{run}: {headline(firing)}")

    checks: list[RunCheck | str] = []
    with _custom_code():
        Actions(list(actions), "--action")
        for spec in named:
            check_spec(spec)
        for run in runs:
            try:
                trial = open_run(run, _SECONDS_TO_START if follow else 0)
            except (SMDebugError, OSError, ImportError, ValueError) as error:
                if len(runs) == 1 and not as_json:
                    raise
                checks.append(str(error))
            else:
                found = functools.partial(announce, run)
                rules = [*named, *defaults] or diagnosing_rules(trial)
                checks.append(RunCheck(trial, rules, actions, follow, store, found))
    with contextlib.redirect_stdout(sys.stderr), progress("Following" if follow else "Checking"):
        keep_polling([(each.trial, each.poll) for each in checks if isinstance(each, RunCheck)])
        judgements = [
            check.judgement(len(named)) if isinstance(check, RunCheck) else Judgement(error=check)
            for check in checks
        ]

    verdict = min((found.verdict for found in judgements), key=list(EXIT_CODES).index)
    document = {"verdict": verdict, "runs": list(map(_document, runs, judgements))}
    print_result(as_json, document, itertools.chain(*map(_lines, runs, judgements)))
    raise SystemExit(EXIT_CODES[verdict])


@contextlib.contextmanager
def _custom_code() -> Iterator[None]:
    """A block in which custom rules are built. It finds their modules in the working directory,
    and sends what they print to standard error. Their errors exit with 2, since 1 means "fired"."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (SMDebugError, OSError, ImportError, ValueError):
        raise
    except Exception as error:
        raise CannotRun(f"a rule could not be built: {type(error).__name__}: {error}") from None


def _rule_document(rule: Rule) -> dict[str, Any]:
    from tevent.rules._judgement import UNCHECKED, verdict_of
    from tevent.trials.trial import run_of

    ledger, verdict = rule._ledger, verdict_of(rule)
    lack = ledger.lack if verdict == UNCHECKED else None
    last = ledger.last_firing_step
    last_train_step = None if last is None else run_of(rule.base_trial).steps.train_step(last)
    return {
        "rule": rule.rule_name,
        "parameters": str(rule.report.get("RuleParameters", "")),
        "verdict": verdict,
        "note": ledger.error or lack or rule._doubt() or rule._caveat(),
        "firing_steps": ledger.firing_steps,
        "last_firing_step": last,
        "last_firing_train_step": last_train_step,
        "firings": list(map(dataclasses.asdict, ledger.kept)),
    }


def _document(run: str, found: Judgement) -> dict[str, Any]:
    return {
        "run": run,
        "verdict": found.verdict,
        "status": found.facts.get("status"),
        "steps": found.checked_steps,
        "steps_taken": found.facts.get("steps_taken"),
        "seams": found.facts.get("seams", []),
        "error": found.error,
        "faults": found.other_faults(),
        "gaps": found.gaps(),
        "not_recorded": found.not_recorded,
        "findings": found.findings,
        "unchecked": found.unchecked or {},
        "rules": list(map(_rule_document, found.rules)),
    }


def _lines(run: str, found: Judgement) -> Iterator[str]:
    from tevent.rules._findings import finding_lines, lack_lines
    from tevent.rules._judgement import WORDS, verdict_of

    yield f"{run}: {found.headline()}"
    yield from (f"  {line}" for line in [*found.other_faults(), *found.limits(with_rules=False)])
    yield from (f"  {line}" for line in finding_lines(found.findings, sys.stdout))
    # A bare check names a rule only for what the findings do not say.
    is_bare = found.diagnoses and not found.named
    rules = []
    for each in found.rules:
        untold, verdict = found.untold(each._ledger.kept), verdict_of(each)
        is_told = verdict == "fired" and not untold and not each._ledger.error
        if not (is_told or (is_bare and verdict == "healthy")):
            rules.append({**_rule_document(each), "firings": list(map(vars, untold))})
    names = [rule["rule"] for rule in rules]
    for rule in sorted(rules, key=lambda rule: rule["verdict"] != "fired"):
        label = rule["rule"] + (f":{rule['parameters']}" if names.count(rule["rule"]) > 1 else "")
        line, firings = f"  {WORDS[rule['verdict']]:<11}  {label}", rule["firings"]
        if (count := rule["firing_steps"]) > 1 and rule["rule"] != "Diagnosis":
            since = step_words(firings[0]["step"], firings[0]["train_step"])
            until = step_words(rule["last_firing_step"], rule["last_firing_train_step"])
            since, until = since.removeprefix("step "), until.removeprefix("step ")
            line += f" at {count} steps, from {since} to {until}"
        yield line + (f": {rule['note']}" if rule["note"] else "")
        for firing in firings[:_LISTED]:
            worker = f", {firing['worker']}" if firing["worker"] else ""
            step = step_words(firing["step"], firing["train_step"])
            yield f"{'':17}{step}{worker}: {firing['message']}"
    yield from (f"  {line}" for line in lack_lines(found))
