"""Checks a run against several rules at once, for `tevent check`, `explain` and the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tevent.analysis._loss_scaler import PERSISTENT
from tevent.analysis._names import is_setting
from tevent.analysis._nonfinite import Examination, examine
from tevent.analysis._refreshing import no_refresh
from tevent.config._modes import ModeKeys
from tevent.config._naming import is_loss
from tevent.exceptions import InsufficientInformationForRuleInvocation, SMDebugError
from tevent.rules._builtin.base import BuiltIn
from tevent.rules._builtin.diagnosis import Diagnosis
from tevent.rules._builtin.nonfinite import ExplodingTensor
from tevent.rules._builtin.selection import EVERYTHING, RELU_OUTPUTS, SQUASHED_INPUTS
from tevent.rules._driver import Driver
from tevent.rules._judgement import Judgement
from tevent.rules._specs import rule_from
from tevent.rules.rule import Rule
from tevent.trials import Trial
from tevent.trials._overview import run_facts
from tevent.trials._rows import Mask, Rows
from tevent.trials._run import FROZEN, RUNNING, Firing, Patterns, chooser
from tevent.trials.trial import run_of

_ANY_RELU = RELU_OUTPUTS.or_named(r"(?i)relu\d*_output")
_ANY_SQUASHER = SQUASHED_INPUTS.or_named(r"(?i)(tanh|sigmoid)\d*_input")
_EXPLODING, _STALLED = "ExplodingTensor:allow_overflow=true", "StalledTrainingRule:threshold=21600"
DEFAULT_RULES = (
    _EXPLODING,
    "LossSpike",
    "DivergingLoss",
    "GradientSpike",
    "VanishingGradient:relative_threshold=1e-5",
    {"name": "DeadRelu", "tensor_regex": _ANY_RELU, "threshold_layer": 95},
    {"name": "SaturatedActivation", "tensor_regex": _ANY_SQUASHER, "threshold_inactivity": 50},
    "ReplicaMismatch",
    _STALLED,
)


def diagnosing_rules(trial: Trial, ignore: Patterns = None) -> list[object]:
    """What judges a run if no rule is named. The diagnosis does not watch the clock, nor read the
    reductions that stand for counts of NaN and Inf in an imported run."""
    imported = [_EXPLODING] * run_of(trial).was_imported()
    return [{"name": Diagnosis.__name__, "ignore": ignore or None}, *imported, _STALLED]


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
        specs: Sequence[object],
        actions: Sequence[str] = (),
        follows: bool = False,
        stores: bool = False,
        announce: Callable[[Firing], object] = lambda firing: None,
    ) -> None:
        trial.dynamic_refresh = False
        rules = [rule_from(spec, trial) for spec in specs]
        super().__init__(trial, rules, waits=follows, on_error=_note_failure)
        self._found, self._last_telling_step = Judgement(rules, run=run_of(trial)), -1
        self._coverage: dict[int, _Coverage] = {}
        self._lack_of_shards: list[str] = []
        for rule in rules:
            rule._actions._add(list(actions))
            rule._ledger.stores = stores or (follows and trial.status == RUNNING)
            rule._ledger.announce = announce
            if isinstance(rule, BuiltIn) and rule._COVERS_THE_RUN:
                self._coverage[id(rule)] = _Coverage(rule)
            if isinstance(rule, Diagnosis):
                rule._sees_the_end = False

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
        run = run_of(self.trial)
        rows = run.rows_at(steps)
        tensors = run.without_thinned_shards(rows.without_captures())
        if not self._lack_of_shards and len(partial := tensors.lacking_shards()):
            name, step = partial.text("name", 0), run.step_words(int(partial["step"][0]))
            self._lack_of_shards = [f"{name} lacks the shards of some ranks at {step}"]
        if len(telling := np.unique(rows["step"][_are_telling(rows)])):
            self._found.telling_steps += len(telling)
            self._last_telling_step = int(telling[-1])
        for coverage in self._coverage.values():
            if not coverage.rule._ledger.ended:
                coverage.add(rows)

    def _conclude(self, rule: Rule) -> None:
        """A rule that has judged something may still have seen too little to say "healthy"."""
        super()._conclude(rule)
        ledger = rule._ledger
        ledger.lack = ledger.lack or rule._doubt()
        if coverage := self._coverage.get(id(rule)):
            ledger.lack = ledger.lack or coverage.doubt(self.trial)
        elif ledger.looked_at:
            ledger.lack = ledger.lack or _unwatched(self.trial, *ledger.looked_at)

    def judgement(self, named: int = 0, ignore: Patterns = None) -> Judgement:
        """The first `named` rules were asked for by name. Tensors that match `ignore` are not
        blamed for a NaN or Inf."""
        found, run = self._found, run_of(self.trial)
        found.named = named
        found.found = [firing for rule in self.rules for firing in rule._ledger.kept]
        examination = None
        for rule in reversed(self.rules):
            if isinstance(rule, Diagnosis) and rule._engine and rule._findings is not None:
                found.findings, found.unchecked = rule._findings, rule._engine.unchecked
                # The engine may have skipped the search, or made it before the latest rows came.
                if not self.waits and rule._engine.examination != Examination():
                    examination = rule._engine.examination
        try:
            found.facts = run_facts(run, self.trial.name)
            del found.facts["firings"]
            found.not_recorded = run.gaps()
            kinds = run.strides().keys() - {FROZEN}
            found.thinned_steps = int(run.thinned(kinds, run.saved_steps()).sum())
            if found.is_general:
                found.stored = run.firings()
                found.examination = examination or examine(self.trial, ignore)
            found.lost = run.lost_rows(thorough=True) + self._lack_of_shards
            for other in (trial for rule in self.rules for trial in rule.other_trials or ()):
                found.lost += [f"in {other.name}, {loss}" for loss in run_of(other).lost_rows(True)]
        except (SMDebugError, OSError) as error:
            found.error = found.error or str(error)
        if found.checked_steps and run.last_step() > self._last_telling_step:
            found.unwatched_step = run.last_step()
        return found


def explain(trial: Trial, ignore: Patterns = None) -> Judgement:
    """Diagnoses a run, and stores nothing. Tensors that match `ignore` are not blamed."""
    run_of(trial).refresh()
    with no_refresh(trial):
        check = RunCheck(trial, diagnosing_rules(trial, ignore))
        check.poll()
        found = check.judgement(ignore=ignore)
    if not found.facts:
        raise SMDebugError(found.error)
    # The examination says more of NaN and Inf than the rule does, wherever it has the counts.
    spared = () if found.examination.uncounted_rows else (ExplodingTensor.__name__,)
    is_chosen = chooser(ignore=ignore)
    found.found = [f for f in found.found if f.rule not in spared and is_chosen(f.tensor or "")]
    return found


def _are_telling(rows: Rows) -> Mask:
    """Marks the losses and tensors. Other scalars, such as a learning rate, are saved at every
    step and say nothing of the model."""
    return ~rows.of_kind("scalar") | rows.where(is_loss)


def _unwatched(trial: Trial, first: int, last: int) -> str | None:
    """A rule looked at the steps from `first` to `last`. If the job then took more steps than
    those span, returns a sentence that says so. Only the steps since the last seam count."""
    run = run_of(trial)
    end = run.last_step()
    first = max([first, *(seam for seam in run.seams() if seam <= end)])
    if last < first:
        return f"none of its tensors was saved since the seam at {run.step_words(first)}"
    after = end - last
    mode, mode_step = trial.mode_modestep(last)
    if mode is ModeKeys.TRAIN:  # a long evaluation at the end has no gradients to miss
        ends = (w.mode_steps.get(mode.name, -1) for w in run.current_writers())
        after = min(after, max(ends, default=-1) - (mode_step or 0))
    if after <= last - first + 1:
        return None
    since, until, went = map(run.step_words, (first, last, end))
    saved = f"at {since}" if first == last else f"from {since} to {until.removeprefix('step ')}"
    advice = "raise the budget" if run.budget_strides() else "save more steps"
    return f"it had tensors to judge only {saved}, and the job went on to {went}; {advice}"


class _Coverage:
    """Follows the rows that a built-in rule selects, to tell whether "healthy" would be earned."""

    def __init__(self, rule: BuiltIn) -> None:
        self.rule, self._takes_all = rule, rule._chosen.role is EVERYTHING
        self._spans: dict[tuple[bool, bool], tuple[int, int]] = {}
        """The first and last step seen, by whether the rows are telling, and are of training."""
        self._spoilt: dict[tuple[int, int], int] = {}
        """By name and mode: the step since which the tensor has held NaN or +Inf."""

    def add(self, rows: Rows) -> None:
        rows = self.rule._chosen(rows)
        telling = rows.take(_are_telling(rows))
        others = rows.take(~rows.where(is_setting)) if self._takes_all else rows
        for is_telling, some in ((True, telling), (False, others)):
            for trains, steps in ((True, some.training()["step"]), (False, some["step"])):
                if len(steps):
                    first = self._spans.get((is_telling, trains), (int(steps[0]),))[0]
                    self._spans[is_telling, trains] = first, int(steps[-1])
        if not self.rule._JUDGES_NONFINITE:
            self._follow_spoilt(rows)

    def _follow_spoilt(self, rows: Rows) -> None:
        bad = set(rows.take(rows["nan_count"] + rows["posinf_count"] > 0).tuples("name", "step"))
        rows = rows.take(np.isin(rows["name"], [name for name, _ in (*bad, *self._spoilt)]))
        for step, name, mode in sorted(rows.tuples("step", "name", "mode")):
            since = self._spoilt.pop((name, mode), step)
            if (name, step) in bad:
                self._spoilt[name, mode] = since

    def doubt(self, trial: Trial) -> str | None:
        """Why the rule saw too little to speak for the run, if it did."""
        if not self._spans:
            return "only the learning rate or the loss scale was saved" if self._takes_all else None
        run, (first, last) = run_of(trial), self._spans[max(self._spans)]
        for (code, _), since in self._spoilt.items():
            # A loss scaler's overflow may happen to fall on the last steps.
            if since == first or run.last_step() - since + 1 >= PERSISTENT:
                name, step = run.source.names[code], run.step_words(since)
                return f"{name} holds NaN or Inf from {step} on, which it cannot judge"
        return _unwatched(trial, first, last)
