"""Feeds a trial's steps to rules. `invoke_rule`, `tevent check` and the hook all go through it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tevent.exceptions import (
    InsufficientInformationForRuleInvocation,
    NoMoreData,
    RuleEvaluationConditionMet,
    StepNotYetAvailable,
    StepUnavailable,
    TensorUnavailable,
    TensorUnavailableForStep,
)
from tevent.rules._builtin.base import BuiltIn, chunks
from tevent.rules.rule import Rule, Verdict
from tevent.trials import Trial
from tevent.trials._polling import Patience
from tevent.trials._run import RUNNING
from tevent.trials.trial import run_of

ABSENCES = (StepUnavailable, TensorUnavailable, TensorUnavailableForStep)


@dataclass(eq=False)
class Driver:
    """Gives rules each saved global step from `start` up to `end`, once and in order.

    A caller that knows the steps calls `feed`, and any other `poll`; both end with `finish`.
    What the rules find is in their ledgers.
    """

    trial: Trial
    rules: Sequence[Rule]
    start: int = 0
    end: float = math.inf
    waits: bool = False
    """Whether a custom rule may wait for a later step that it requires."""
    raises: bool = False
    """Whether the first firing raises `RuleEvaluationConditionMet`."""
    on_error: Callable[[Rule, Exception], None] | None = None
    """Takes a rule's error, so that the other rules go on. Without it, the error is raised."""

    def __post_init__(self) -> None:
        self.last_saved = -1
        """The last step that the trial was seen to hold, even if it lies past `end`."""
        self._next, self._generation = self.start, -1
        self._writers: set[str] = set()

    def poll(self) -> bool | None:
        """Refreshes the trial, and then does as `catch_up`. While the job runs, reads wait out
        the store's outages."""
        run = run_of(self.trial)
        with run.patience(None if run.status == RUNNING else 0):
            run.refresh(force=True)
            return self.catch_up()

    def catch_up(self) -> bool | None:
        """Feeds the steps that the trial newly shows, and returns whether there were any. Returns
        None once no more can come.

        A step that a crash cut short is fed when the run is over. Steps that a restart replaced
        are fed again.
        """
        run = run_of(self.trial)
        if run.generation != self._generation:
            new = (run.writers[id].start.first_step for id in run.writers.keys() - self._writers)
            self._next = max(self.start, min([self._next, *new]))
        self._writers, self._generation = set(run.writers), run.generation

        is_over, saved, first = run.status != RUNNING, run.saved_steps(), self._next
        first_open = math.inf if is_over else run.first_open_step()
        self.last_saved = int(saved[saved < first_open].max(initial=-1))
        for steps in chunks(run, first, min(self.end, first_open)):
            self._next = steps[-1] + 1 if steps else first
            self.feed(steps)
        return None if is_over or self.last_saved >= self.end - 1 else self._next > first

    def feed(self, steps: list[int]) -> None:
        """Has each rule judge these ascending steps. An empty list says that nothing has come."""
        self._for_each_rule(self._judge, steps)

    def finish(self) -> None:
        """Has each rule judge what it held back for more steps, and logs what it left out.

        A rule that has judged nothing fails with `InsufficientInformationForRuleInvocation`.
        """
        self._for_each_rule(self._conclude)

    def _for_each_rule(self, work: Callable[..., None], *arguments: list[int]) -> None:
        for rule in self.rules:
            try:
                if not rule._ledger.ended:
                    work(rule, *arguments)
            except Exception as error:
                if self.on_error is None:
                    raise
                self.on_error(rule, error)

    def _judge(self, rule: Rule, steps: list[int]) -> None:
        own_invoke = has_own_invoke(rule)
        if isinstance(rule, BuiltIn) and not (own_invoke or rule._is_customised()):
            self._record(rule, rule._verdicts(steps)[: 1 if self.raises else None])
            return
        for step in steps:
            try:
                if own_invoke:
                    call_own_invoke(rule, step)
                else:
                    self._record(rule, rule._verdicts_at(step, self.waits))
            except (*ABSENCES, StepNotYetAvailable, NoMoreData) as absence:
                rule._ledger.skip(step, absence)
            if rule._ledger.ended:
                break

    def _conclude(self, rule: Rule) -> None:
        if isinstance(rule, BuiltIn):
            self._record(rule, rule._collect(rule._finish))
        if lack := rule._lack():
            raise InsufficientInformationForRuleInvocation(rule.rule_name, lack)
        if not rule._ledger.announce and (note := rule._doubt() or rule._caveat()):
            rule.logger.warning("rule %s: %s", rule.rule_name, note)

    def _record(self, rule: Rule, verdicts: list[Verdict]) -> None:
        rule._ledger.record(verdicts)
        if verdicts and self.raises:
            raise rule._ledger.condition_met(verdicts[0])


def has_own_invoke(rule: Rule) -> bool:
    return getattr(rule.invoke, "__func__", None) is not Rule.invoke


def call_own_invoke(rule: Rule, step: int) -> RuleEvaluationConditionMet | None:
    """Calls a rule's own `invoke`, and returns the exception with which it fired, if it did.

    Such a method may or may not call `Rule.invoke`, count, and run the actions. Whatever it leaves
    undone is done here.
    """
    ledger, met = rule._ledger, None
    invocations, action_runs = ledger.invocations, rule._actions._runs
    try:
        with ledger.custom_code():
            rule.invoke(step)
    except RuleEvaluationConditionMet as raised:
        met = raised
        ledger.ended |= met.end_of_rule
    if ledger.invocations == invocations:
        verdicts = rule._verdicts_from(met is not None, step)
        ledger.record(verdicts, acts=rule._actions._runs == action_runs)
    return met


def keep_polling(polls: Sequence[tuple[Trial, Callable[[], bool | None]]]) -> None:
    """Calls each trial's function in turn until it returns None. The pauses between rounds grow
    while none returns True."""
    is_remote = any(run_of(trial).reader.folder.is_remote for trial, _ in polls)
    patience, waiting = Patience(None, is_remote), [poll for _, poll in polls]
    while waiting:
        answers = [poll() for poll in waiting]
        waiting = [poll for poll, news in zip(waiting, answers, strict=True) if news is not None]
        patience = Patience(None, is_remote) if any(answers) else patience
        if waiting:
            patience.pause()
