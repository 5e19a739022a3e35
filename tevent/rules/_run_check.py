"""Checks a run against several rules at once, for `tevent check`, `explain` and the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tevent.analysis._names import Patterns, chooser
from tevent.analysis._nonfinite import examine
from tevent.analysis._refreshing import no_refresh
from tevent.exceptions import InsufficientInformationForRuleInvocation, SMDebugError
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._builtin.nonfinite import ExplodingTensor
from tevent.rules._coverage import Coverage, are_telling, unwatched
from tevent.rules._driver import Driver
from tevent.rules._judgement import Judgement
from tevent.rules._specs import rule_from
from tevent.rules.rule import Rule
from tevent.trials import Trial
from tevent.trials._overview import run_facts
from tevent.trials._run import RUNNING, Firing
from tevent.trials.trial import run_of

DEFAULT_RULES = (
    "ExplodingTensor:allow_overflow=true",
    "LossSpike",
    "DivergingLoss",
    "GradientSpike",
    "VanishingGradient:relative_threshold=1e-5",
    r"DeadRelu:tensor_regex=(?i)relu\d*_output,threshold_layer=95",
    r"SaturatedActivation:tensor_regex=(?i)(tanh|sigmoid)\d*_input,threshold_inactivity=50",
    "ReplicaMismatch",
    "StalledTrainingRule:threshold=21600",
)


def _note_failure(rule: Rule, error: Exception) -> None:
    """A rule that raises, other than for lack of data, is given no more steps."""
    if isinstance(error, InsufficientInformationForRuleInvocation):
        rule._ledger.lack = error.message
    else:
        kind = "" if isinstance(error, SMDebugError) else f"{type(error).__name__}: "
        rule._ledger.error, rule._ledger.ended = f"{kind}{error}", True


class RunCheck(Driver):
    """A driver that also notes how much of the run each rule saw. Call `poll` until it returns
    None, and then `judgement`.

    With `follows`, it waits for a run that is still going, and stores what fires in it. `announce`
    is given each rule's first firing at a step, as it comes.
    """

    def __init__(
        self,
        trial: Trial,
        specs: Sequence[object] = DEFAULT_RULES,
        actions: Sequence[str] = (),
        follows: bool = False,
        stores: bool = False,
        announce: Callable[[Firing], object] = lambda firing: None,
    ) -> None:
        trial.dynamic_refresh = False
        rules = [rule_from(spec, trial) for spec in specs]
        super().__init__(trial, rules, waits=follows, on_error=_note_failure)
        self._found, self._last_telling_step = Judgement(rules), -1
        self._coverage: dict[int, Coverage] = {}
        for rule in rules:
            rule._actions._add(list(actions))
            rule._ledger.stores = stores or (follows and trial.status == RUNNING)
            rule._ledger.announce = announce
            if isinstance(rule, BuiltIn) and rule._COVERS_THE_RUN:
                self._coverage[id(rule)] = Coverage(rule._JUDGES_NONFINITE, rule._chosen.takes_all)

    def poll(self) -> bool | None:
        """Finishes the rules before it returns None. Without `follows`, one call does it all."""
        try:
            if not self.waits:
                self.catch_up()
            elif (news := super().poll()) is not None:
                return news
        except (SMDebugError, OSError) as error:
            self._found.error = str(error)
        self.finish()
        return None

    def feed(self, steps: list[int]) -> None:
        self._found.checked_steps += len(steps)
        super().feed(steps)
        rows = run_of(self.trial).rows_at(steps)
        if len(telling := np.unique(rows["step"][are_telling(rows)])):
            self._found.telling_steps += len(telling)
            self._last_telling_step = int(telling[-1])

    def _judge(self, rule: Rule, steps: list[int]) -> None:
        super()._judge(rule, steps)
        if steps and isinstance(rule, BuiltIn) and (coverage := self._coverage.get(id(rule))):
            coverage.add(rule._chosen(run_of(self.trial).rows_at(steps)))

    def _conclude(self, rule: Rule) -> None:
        """A rule that has judged something may still have seen too little to say "healthy"."""
        super()._conclude(rule)
        ledger = rule._ledger
        ledger.lack = ledger.lack or rule._doubt()
        if coverage := self._coverage.get(id(rule)):
            ledger.lack = ledger.lack or coverage.doubt(self.trial)
        elif ledger.looked_at:
            ledger.lack = ledger.lack or unwatched(self.trial, *ledger.looked_at)

    def judgement(self, named: int = 0, ignore: Patterns = None) -> Judgement:
        """The first `named` rules were asked for by name. Tensors that match `ignore` are not
        blamed for a NaN or Inf."""
        found, run = self._found, run_of(self.trial)
        found.named = named
        found.found = [firing for rule in self.rules for firing in rule._ledger.kept]
        try:
            found.facts = run_facts(run, self.trial.name)
            del found.facts["firings"]
            if found.is_general:
                found.stored, found.examination = run.firings(), examine(self.trial, ignore)
            found.lost = run.lost_rows(thorough=True)
            for other in (trial for rule in self.rules for trial in rule.other_trials or ()):
                found.lost += [f"in {other.name}, {loss}" for loss in run_of(other).lost_rows(True)]
        except (SMDebugError, OSError) as error:
            found.error = found.error or str(error)
        if found.checked_steps and run.last_step() > self._last_telling_step:
            found.unwatched_step = run.last_step()
        return found


def explain(trial: Trial, ignore: Patterns = None) -> Judgement:
    """Judges by the default rules, and stores nothing. Tensors that match `ignore` are not
    blamed."""
    run_of(trial).refresh()
    with no_refresh(trial):
        check = RunCheck(trial)
        check.poll()
        found = check.judgement(ignore=ignore)
    if not found.facts:
        raise SMDebugError(found.error)
    # The examination says more of NaN and Inf than the rule does, wherever it has the counts.
    spared = () if found.examination.uncounted_rows else (ExplodingTensor.__name__,)
    is_chosen = chooser(ignore=ignore)
    found.found = [f for f in found.found if f.rule not in spared and is_chosen(f.tensor or "")]
    return found
