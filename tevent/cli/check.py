"""`tevent check`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from tevent.cli.opening import open_run
from tevent.cli.output import (
    CannotRun,
    json_option,
    print_json,
    print_lines,
    print_notice,
    progress,
)
from tevent.exceptions import SMDebugError

if TYPE_CHECKING:
    from tevent.rules import Firing
    from tevent.rules.checking import Outcome, RunCheck

_EXIT_CODES = {"healthy": 0, "fired": 1, "unchecked": 2}
_SECONDS_TO_START = 60
_LISTED = 3


@click.command("check")
@click.argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option(
    "--rule",
    "specs",
    multiple=True,
    metavar="NAME[:KEY=VALUE,...]",
    help="A rule to use instead of the default set, which is called `default`. NAME may also be "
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
    """Check runs against rules.

    Exits with 1 if a rule fired; else with 2 if a run, or a rule asked for by name, could not be
    checked; else with 0.
    """
    from tevent.rules import Actions
    from tevent.rules.action.local import headline
    from tevent.rules.checking import DEFAULT_RULES, RunCheck
    from tevent.rules.following import keep_polling
    from tevent.rules.specs import check_spec

    named = [spec for spec in specs if spec != "default"]
    defaults = DEFAULT_RULES if len(named) < len(specs) or not specs else ()

    def announce(run: str, firings: list[Firing]) -> None:
        firsts = {(firing.rule, firing.step): firing for firing in reversed(firings)}
        for firing in reversed(firsts.values()) if follow else ():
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
                checks.append(RunCheck(trial, [*named, *defaults], actions, follow, store, found))
    with contextlib.redirect_stdout(sys.stderr), progress("Following" if follow else "Checking"):
        keep_polling([check.poll for check in checks if isinstance(check, RunCheck)])

    results = [_result(run, check, len(named)) for run, check in zip(runs, checks, strict=True)]
    verdicts = {result["verdict"] for result in results}
    verdict = next(word for word in ("fired", "unchecked", "healthy") if word in verdicts)
    if as_json:
        print_json({"verdict": verdict, "runs": results})
    else:
        print_lines(line for result in results for line in _lines(result))
    raise SystemExit(_EXIT_CODES[verdict])


@contextlib.contextmanager
def _custom_code() -> Iterator[None]:
    """A custom rule's printing is no part of the result, and its error must not exit with 1."""
    if "" not in sys.path:
        sys.path.append("")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (SMDebugError, OSError, ImportError, ValueError):
        raise
    except Exception as error:
        raise CannotRun(f"a rule could not be built: {type(error).__name__}: {error}") from None


def _rule_result(outcome: Outcome) -> dict[str, Any]:
    rule, ledger = outcome.rule, outcome.rule._ledger
    reason = outcome.error or outcome.lack
    return {
        "rule": rule.rule_name,
        "parameters": str(rule.report.get("RuleParameters", "")),
        "verdict": "fired" if ledger.firing_steps else "unchecked" if reason else "healthy",
        "note": reason or rule._caveat(),
        "firing_steps": ledger.firing_steps,
        "last_firing_step": ledger.last_firing_step,
        "firings": list(map(dataclasses.asdict, outcome.firings)),
    }


def _result(run: str, check: RunCheck | str, named: int) -> dict[str, Any]:
    """The first `named` rules were asked for by name."""
    error: str | None
    if isinstance(check, str):
        status, steps, error, outcomes = None, 0, check, []
    else:
        status, steps, error, outcomes = (
            check.trial.status,
            check.steps,
            check.error,
            check.outcomes,
        )
    rules = list(map(_rule_result, outcomes))
    verdicts = [rule["verdict"] for rule in rules]
    # That the job keeps writing says nothing of what it wrote.
    judged = [r["verdict"] for r in rules[named:] if r["rule"] != "StalledTrainingRule"]
    failed = error or any(outcome.error for outcome in outcomes) or "unchecked" in verdicts[:named]
    is_checked = not failed and "healthy" in verdicts[:named] + judged
    verdict = "fired" if "fired" in verdicts else "healthy" if is_checked else "unchecked"
    return {
        "run": run,
        "verdict": verdict,
        "status": status,
        "steps": steps,
        "error": error,
        "rules": rules,
    }


def _lines(result: dict[str, Any]) -> Iterator[str]:
    words = {"healthy": "healthy", "fired": "FIRED", "unchecked": "not checked"}
    about = f" ({result['status']}, {result['steps']} saved steps)" if result["status"] else ""
    error = f": {result['error']}" if result["error"] else ""
    yield f"{result['run']}: {words[result['verdict']]}{about}{error}"
    rules = result["rules"]
    names = [rule["rule"] for rule in rules]
    for rule in sorted(rules, key=lambda rule: rule["verdict"] != "fired"):
        label = rule["rule"] + (f":{rule['parameters']}" if names.count(rule["rule"]) > 1 else "")
        line, firings = f"  {words[rule['verdict']]:<11}  {label}", rule["firings"]
        if (count := rule["firing_steps"]) > 1:
            line += f" at {count} steps, from {firings[0]['step']} to {rule['last_firing_step']}"
        yield line + (f": {rule['note']}" if rule["note"] else "")
        for firing in firings[:_LISTED]:
            worker = f", {firing['worker']}" if firing["worker"] else ""
            yield f"{'':17}step {firing['step']}{worker}: {firing['message']}"
