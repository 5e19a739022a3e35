"""Runs a rule over a range of steps."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from typing import Any

from tevent.config._modes import ModeKeys
from tevent.exceptions import (
    InsufficientInformationForRuleInvocation,
    NoMoreData,
    NoMoreProfilerData,
    SMDebugTypeError,
    TeventWarning,
)
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._driver import ABSENCES, Driver, call_own_invoke, has_own_invoke, keep_polling
from tevent.rules.rule import Rule
from tevent.trials import Trial
from tevent.trials._run import RUNNING
from tevent.trials.trial import run_of

__all__ = ["invoke_rule"]


def invoke_rule(
    rule_obj: Any,
    start_step: int | None = 0,
    end_step: int | None = None,
    raise_eval_cond: bool = False,
) -> None:
    """Has a rule judge its trial's saved steps, and waits for those that are still to come.

    Firings are stored with the run, set off the rule's actions, and count in `rule_obj.report`.

    Args:
        rule_obj: A rule that was built with a trial, or any object with a method `invoke(step)`.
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
    if isinstance(rule_obj, type) or not callable(getattr(rule_obj, "invoke", None)):
        raise SMDebugTypeError(f"a rule is an object with a method invoke(step), not {rule_obj!r}")
    rule = rule_obj if hasattr(rule_obj, "_ledger") else _Foreign(rule_obj)
    run = run_of(rule.base_trial) if isinstance(rule.base_trial, Trial) else None
    patience = run.patience() if run and run.status == RUNNING else contextlib.nullcontext()
    with patience, contextlib.suppress(NoMoreProfilerData):
        if has_own_invoke(rule):
            _invoke_at_every_step(rule, start, end, raise_eval_cond)
        elif start < end:
            _judge_saved_steps(rule, start, end, raise_eval_cond)


class _Foreign(Rule):
    """Stands for an object that has `invoke` and was not built as a `Rule`."""

    def __init__(self, rule: Any) -> None:
        if getattr(rule.invoke, "__func__", None) is Rule.invoke:
            raise SMDebugTypeError(f"{type(rule).__name__}.__init__ must call Rule.__init__")
        trial = getattr(rule, "base_trial", None)
        super().__init__(trial if isinstance(trial, Trial) else None)
        self.rule_name = str(getattr(rule, "rule_name", type(rule).__name__))
        self._rule = rule

    def invoke(self, step: int) -> None:
        self._rule.invoke(step)

    invoke_at_step = invoke


def _judge_saved_steps(rule: Rule, start: int, end: float, raises: bool) -> None:
    driver = Driver(rule._bound_trial(), [rule], start, end, waits=True, raises=raises)
    keep_polling([(driver.trial, lambda: None if rule._ledger.ended else driver.poll())])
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
    if rule._ledger.skipped_steps and not (rule._ledger.checked_steps or rule._ledger.firing_steps):
        lack = InsufficientInformationForRuleInvocation(rule.rule_name, rule._ledger.skip_cause)
        warnings.warn(str(lack), TeventWarning, stacklevel=3)
