"""Runs a rule over a range of steps."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings

from tevent.config._modes import ModeKeys
from tevent.exceptions import InsufficientInformationForRuleInvocation, NoMoreData, TeventWarning
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._driver import ABSENCES, Driver, call_own_invoke, has_own_invoke, keep_polling
from tevent.rules.rule import Rule
from tevent.trials import Trial
from tevent.trials._run import RUNNING
from tevent.trials.trial import run_of

__all__ = ["invoke_rule"]


def invoke_rule(
    rule_obj: Rule,
    start_step: int | None = 0,
    end_step: int | None = None,
    raise_eval_cond: bool = False,
) -> None:
    """Has a rule judge its trial's saved steps, and waits for those that are still to come.

    Firings are stored with the run, set off the rule's actions, and count in `rule_obj.report`.

    Args:
        rule_obj: A rule that was built with a trial.
        start_step: The first global step to judge.
        end_step: The global step to stop before. None goes on until the run ends.
        raise_eval_cond: Whether to raise at the first firing.

    Raises:
        NoMoreData: The run ended before `end_step`. A call without `end_step` ends this way.
        RuleEvaluationConditionMet: The rule fired, and `raise_eval_cond` is set.
        InsufficientInformationForRuleInvocation: A built-in rule could judge nothing. A custom
            rule that skipped every step gives a `TeventWarning` instead.

    Example:
        >>> rule = ExplodingTensor(trial)
        >>> invoke_rule(rule, end_step=100)
        >>> rule.report["RuleTriggered"]
        0
    """
    start, end = start_step or 0, math.inf if end_step is None else end_step
    run = run_of(rule_obj.base_trial) if isinstance(rule_obj.base_trial, Trial) else None
    with run.patience() if run and run.status == RUNNING else contextlib.nullcontext():
        if has_own_invoke(rule_obj):
            _invoke_at_every_step(rule_obj, start, end, raise_eval_cond)
        elif start < end:
            _judge_saved_steps(rule_obj, start, end, raise_eval_cond)


def _judge_saved_steps(rule: Rule, start: int, end: float, raises: bool) -> None:
    driver = Driver(rule._bound_trial(), [rule], start, end, waits=True, raises=raises)
    keep_polling([lambda: None if rule._ledger.ended else driver.poll()])
    try:
        driver.finish()
    except InsufficientInformationForRuleInvocation as lack:
        if isinstance(rule, BuiltIn):
            raise
        warnings.warn(str(lack), TeventWarning, stacklevel=3)  # smdebug's callers expect no error
    if driver.last_saved < end - 1 and not rule._ledger.ended:
        raise NoMoreData(max(start, driver.last_saved + 1), ModeKeys.GLOBAL, driver.last_saved)


def _invoke_at_every_step(rule: Rule, start: int, end: float, raises: bool) -> None:
    """A rule with its own `invoke` may not go by saved steps, so it is given every number."""
    for step in itertools.takewhile(lambda step: step < end, itertools.count(start)):
        try:
            met = call_own_invoke(rule, step)
        except ABSENCES as absence:
            rule._ledger.skip(step, absence)
            continue
        if met and raises:
            raise met
        if met and met.end_of_rule:
            return
