"""Runs a rule over a range of steps."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings

from tevent.exceptions import (
    InsufficientInformationForRuleInvocation,
    NoMoreData,
    RuleEvaluationConditionMet,
    TeventWarning,
)
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._driver import Cursor, keep_polling
from tevent.rules.rule import ABSENCES, Rule
from tevent.trials import Trial
from tevent.trials._run import RUNNING
from tevent.trials._tensor import GLOBAL
from tevent.trials.trial import run_of

__all__ = ["invoke_rule"]


def invoke_rule(
    rule_obj: Rule,
    start_step: int | None = 0,
    end_step: int | None = None,
    raise_eval_cond: bool = False,
) -> None:
    """Judges the saved global steps from `start_step` up to `end_step`, waiting if need be.

    Raises `NoMoreData` if the run ends first, as it always does without an `end_step`. The outcome
    is in `rule_obj.report`, and `raise_eval_cond` makes the first firing an exception.
    """
    start, end = start_step or 0, math.inf if end_step is None else end_step
    run = _invoke_at_every_step if rule_obj._has_own_invoke() else _check_saved_steps
    stored = run_of(rule_obj.base_trial) if isinstance(rule_obj.base_trial, Trial) else None
    follows = stored is not None and stored.status == RUNNING
    with stored.patience() if stored and follows else contextlib.nullcontext():
        run(rule_obj, start, end, raise_eval_cond)


def _check_saved_steps(rule: Rule, start: int, end: float, raises: bool) -> None:
    if start >= end:
        return
    cursor = Cursor(rule._bound_trial(), start, end)

    def poll() -> bool | None:
        news = False
        for steps in cursor.poll():
            news |= bool(steps)
            if (found := rule._check_steps(steps, wait=True, until_first=raises)) and raises:
                raise RuleEvaluationConditionMet(rule.rule_name, found[0].step, rule._ledger.ended)
        return None if cursor.done or rule._ledger.ended else news

    keep_polling([poll])
    if rule._ledger.ended:
        return
    try:
        firings = rule._conclude()
    except InsufficientInformationForRuleInvocation as lack:
        if isinstance(rule, BuiltIn):
            raise
        warnings.warn(str(lack), TeventWarning, stacklevel=3)  # smdebug's callers expect no error
    else:
        if caveat := rule._note():
            rule.logger.warning("%s: %s", rule.rule_name, caveat)
        if firings and raises:
            raise RuleEvaluationConditionMet(rule.rule_name, firings[0].step)
    if not cursor.reached_end:
        raise NoMoreData(max(start, cursor.last_saved + 1), GLOBAL, cursor.last_saved)


def _invoke_at_every_step(rule: Rule, start: int, end: float, raises: bool) -> None:
    """For a rule with an `invoke` of its own, which may not go by saved steps at all."""
    for step in itertools.takewhile(lambda step: step < end, itertools.count(start)):
        try:
            met = rule._call_own_invoke(step)
        except ABSENCES as absence:
            rule._ledger.skip(rule, step, absence)
            continue
        if met and raises:
            raise met
        if met and met.end_of_rule:
            return
