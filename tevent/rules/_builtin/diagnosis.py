"""The rule that runs `tevent.diagnose` as the steps come."""

from __future__ import annotations

import bisect
import time

from tevent.analysis._diagnosis import diagnosis
from tevent.analysis._diagnosis.finding import Finding
from tevent.config._naming import is_loss
from tevent.config._validators import Patterns
from tevent.rules._builtin.base import BuiltIn, chunks
from tevent.rules._builtin.selection import EVERYTHING
from tevent.rules.rule import Verdict
from tevent.trials import Trial
from tevent.trials._rows import Rows
from tevent.trials._run import RUNNING, Firing, chooser
from tevent.trials.trial import run_of

NONFINITE = "nonfinite"
# A live run gets a look once its steps have grown by this share, or after so many seconds.
_GROWTH, _SECONDS = 0.15, 60.0
_FEWEST_STEPS = 10  # between two looks, or the second would confirm nothing
_TIME_SHARE = 0.01  # the most that looking may take


def kind_of(firing: Firing) -> str | None:
    """The kind of finding that a firing of this rule tells of."""
    return firing.message.partition(":")[0] if firing.rule == Diagnosis.__name__ else None


class Diagnosis(BuiltIn):
    """Fires once for each finding of `tevent.diagnose`. A firing's message begins with its kind.

    While the job runs, the rule looks at growing intervals, and fires on what two looks in a row
    have found. A NaN or Inf fires at once, even as the effect of a finding that has fired.

    Args:
        base_trial: The run to judge. A hook gives its own to a rule that has none.
        ignore: Patterns of names to pass over, such as a best score that starts at Inf.
        action_str: What to do when the rule fires; see `Actions`. By default it logs.
        actions: Another name for `action_str`.

    Example:
        >>> invoke_rule(Diagnosis(trial), end_step=100)
    """

    _FROM_OUTSIDE = True
    _ROLE = EVERYTHING
    _NEEDS = ("finiteness",)
    _JUDGES_NONFINITE = True

    ignore: Patterns = None

    def _bind_trial(self, trial: Trial | None) -> None:
        self._told: dict[tuple[str, int], int] = {}
        """The step of each finding that has fired, by its kind and the seams before it."""
        self._sees_the_end = True
        """False if the job may take steps after the last that the rule is given."""
        super()._bind_trial(trial)

    def _begin(self) -> None:
        self._is_chosen = chooser(ignore=self.ignore)
        self._engine: diagnosis.Diagnosis | None = None
        self._findings: list[Finding] | None = None
        """Set by the last look, after which no step has come."""
        self._suspected: set[tuple[str, int]] = set()
        self._has_spoilt_loss = self._is_urgent = False
        self._looked_at, self._looked_when, self._look_took = -1, time.monotonic(), 0.0

    def _cross_seam(self, seam: int) -> None:
        """The engine keeps to the seams by itself."""

    def _verdicts(self, steps: list[int]) -> list[Verdict]:
        if steps and self._seen and steps[0] <= self._seen[1]:  # a restart has replaced them
            self._told = {key: step for key, step in self._told.items() if step < steps[0]}
        return super()._verdicts(steps)

    def _judge(self, rows: Rows) -> None:
        run = run_of(self.base_trial)
        if len(rows):
            self._add(rows)
        if not self._seen:
            return
        saved, last = run.saved_steps(), self._seen[1]
        is_running = run.status == RUNNING
        ended = saved[saved < run.first_open_step()] if is_running else saved
        if last < ended.max(initial=-1) or (len(rows) and rows["step"][-1] < last):
            return  # what held at an earlier step is no news
        if not is_running:
            self._finish()
        elif self._is_urgent or self._is_due(last):
            began = time.thread_time()
            self._look(is_over=False, is_last=False)
            self._looked_at, self._looked_when = last, time.monotonic()
            self._look_took, self._is_urgent = time.thread_time() - began, False

    def _add(self, rows: Rows) -> None:
        if self._engine is None:
            run, first = run_of(self.base_trial), int(rows["step"][0])
            # Without the steps before it, a job that resumes on a plateau would seem stuck.
            self._engine = diagnosis.Diagnosis(self.base_trial, self.ignore, first)
            for earlier in filter(None, chunks(run, 0, first)):
                self._engine.add(run.rows_at(earlier))
        self._engine.add(rows)
        self._findings = None
        self._judged += len(self._chosen(rows))
        if not self._has_spoilt_loss:
            spoilt = rows.take(rows.where(is_loss) & rows.hold_nonfinite())
            self._has_spoilt_loss = any(map(self._is_chosen, spoilt.distinct("name")))
            self._is_urgent = self._has_spoilt_loss

    def _is_due(self, last: int) -> bool:
        steps, seconds = last - self._looked_at, time.monotonic() - self._looked_when
        if seconds * _TIME_SHARE < self._look_took or not steps:
            return False
        return seconds >= _SECONDS or steps >= max(_GROWTH * self._looked_at, _FEWEST_STEPS)

    def _finish(self) -> None:
        if self._engine and self._findings is None:
            is_over = self._sees_the_end or run_of(self.base_trial).status != RUNNING
            self._findings = self._look(is_over, is_last=True)

    def _look(self, is_over: bool, is_last: bool) -> list[Finding]:
        assert self._engine and self._seen
        findings, seams = self._engine.findings(is_over), run_of(self.base_trial).seams()
        suspected, self._suspected = self._suspected, set()
        for cause in findings:
            spoilt = [each for each in (cause, *cause.effects) if each.kind == NONFINITE]
            for finding in (cause, *spoilt):
                self._suspected.add(key := (finding.kind, bisect.bisect(seams, finding.step)))
                is_given = self._seen[0] <= finding.step <= self._seen[1]
                if is_given and key not in self._told and (is_last or spoilt or key in suspected):
                    self._told[key] = finding.step
                    self._tell(finding)
        return findings

    def _tell(self, finding: Finding) -> None:
        """Each finding has a verdict of its own, in the order of likelihood and not of steps."""
        place = finding.step, finding.tensor, finding.worker
        message = f"{finding.kind}: {finding.message}"
        firing = Firing(self.rule_name, *place, None, None, message, self._parameters)
        self._found[len(self._found)] = Verdict([firing])

    def _lack(self) -> str | None:
        if (lack := super()._lack()) or self._findings or self._ledger.firing_steps:
            return lack
        return self._engine.blindness if self._engine else None
