"""The base of the built-in rules, which judge many steps at once from the columns of their rows."""

from __future__ import annotations

import dataclasses
import functools
import typing
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from tevent.analysis._refreshing import no_refresh
from tevent.config._spelling import quoted
from tevent.config._validators import Names, Patterns
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.rules._builtin.selection import Role, Selection
from tevent.rules._chunks import chunks
from tevent.rules._ledger import Verdict
from tevent.rules.rule import Rule
from tevent.trials import Trial
from tevent.trials._descriptions import some
from tevent.trials._rows import Mask, Rows
from tevent.trials._run import Firing, Run
from tevent.trials.trial import run_of

MOST_PER_STEP = 10
KEEP_VALUES = "keep the values with ReductionConfig(save_raw_tensor=True)"

Finding = tuple[float | None, float | None, str]
"""A value, the threshold that it crossed, and what to say after the tensor's name."""


@functools.cache
def _readers(kind: type) -> dict[str, Callable[[Any, str], Any]]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {name: h.__metadata__[0] for name, h in hints.items() if hasattr(h, "__metadata__")}


def _spelt(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_spelt, value))
    return str(run_of(value).url if isinstance(value, Trial) else getattr(value, "name", value))


@dataclasses.dataclass(eq=False, repr=False)
class BuiltIn(Rule):
    """A subclass is a dataclass whose fields are its parameters. Its verdicts must not depend on
    how the steps are cut into chunks, so whatever it remembers is running state from `_begin`."""

    _RECALLS: ClassVar[bool] = False
    """Whether its history is cheap and long enough to be read again when a job restarts."""
    _NEEDS: ClassVar[tuple[str, ...]] = ()
    """The reductions that let it judge a tensor that was imported without its values."""
    _JUDGES_NONFINITE: ClassVar[bool] = False
    """Whether a tensor that holds NaN or Inf still gets a verdict from it."""
    _COVERS_THE_RUN: ClassVar[bool] = True
    """False for a rule that needs no tensors of the later steps."""

    base_trial: Trial = None  # type: ignore[assignment]
    action_str: object = dataclasses.field(default="", kw_only=True)
    actions: object = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        name, spelt = type(self).__name__, []
        if not isinstance(self.base_trial, Trial | None):
            raise SMDebugTypeError(
                f"{name} takes a trial first, not {quoted(self.base_trial)}; "
                "give parameters by keyword"
            )
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for key, read in _readers(type(self)).items():
            given = getattr(self, key)
            if defaults[key] is None and (
                given is None or (isinstance(given, str) and given == "None")
            ):
                setattr(self, key, None)
                continue
            setattr(self, key, read(given, f"{name}'s {key}"))
            spelt.append(f"{key}={_spelt(getattr(self, key))}")
        self._parameters = ",".join(spelt)
        self._validate()
        others = getattr(self, "other_trials", None)
        Rule.__init__(self, self.base_trial, [self.action_str, self.actions], others)
        self.report["RuleParameters"] = self._parameters

    def __repr__(self) -> str:
        return f"<{self.rule_name}:{self._parameters}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the parameters and the trial, and begins anew."""
        return {
            key: value for key, value in vars(self).items() if key[0] != "_" and key != "report"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def _validate(self) -> None:
        """Raises if the parameters do not go together."""

    @abstractmethod
    def _begin(self) -> None:
        """Sets the running state, which includes `self._chosen`."""

    @abstractmethod
    def _judge(self, rows: Rows) -> None:
        """Calls `_fire` or `_fire_where`, and adds what it judged to `self._judged`."""

    def _finish(self) -> None:
        """Judges what was waiting for more steps."""

    def _shortfall(self) -> str:
        """What is missing, given that tensors were selected and none could be judged."""
        return f"too few steps have been saved; {self._chosen.more_steps()}"

    def _bind_trial(self, trial: Trial | None) -> None:
        super()._bind_trial(trial)
        self._start_over()

    def _start_over(self) -> None:
        self._chosen: Selection
        self._found: dict[int, Verdict] = {}
        self._judged = 0
        self._seam: tuple[int, int] | None = None
        """The last seam that it has crossed, and what `_judged` was then."""
        self._seen: tuple[int, int] | None = None
        """The first and the last step that the running state covers."""
        self._valueless: dict[str, None] = {}
        """The tensors that could not be judged, at some step, without their values."""
        self._begin()

    def _selection(
        self,
        default: Role | None,
        collections: Sequence[str] | None = None,
        patterns: Sequence[str] | None = None,
    ) -> Selection:
        role = None if collections or patterns else default
        return Selection(self.base_trial, role, collections, patterns, self._NEEDS)

    def _fire(self, step: int, tensor: str | None, worker: str | None, finding: Finding) -> None:
        verdict = self._found.setdefault(step, Verdict([], 0))
        verdict.violations += 1
        if len(verdict.firings) < MOST_PER_STEP:
            value, threshold = (None if n is None else float(n) for n in finding[:2])
            message = f"{tensor} {finding[2]}" if tensor else finding[2]
            fields = step, tensor, worker, value, threshold, message, self._parameters
            verdict.firings.append(Firing(self.rule_name, *fields))

    def _fire_at(self, rows: Rows, at: int, finding: Finding) -> None:
        worker = rows.text("worker", at) or None
        self._fire(int(rows["step"][at]), rows.text("name", at), worker, finding)

    def _fire_where(self, rows: Rows, fires: Mask, finding: Callable[[int], Finding]) -> None:
        self._judged += len(rows)
        if not fires.any():
            return
        indexes = np.flatnonzero(fires)
        for span in rows.take(indexes).by_step():
            listed = indexes[span.start : span.stop][:MOST_PER_STEP].tolist()
            for at in listed:
                self._fire_at(rows, at, finding(at))
            self._found[int(rows["step"][listed[0]])].violations += len(span) - len(listed)

    def _verdicts(self, steps: list[int]) -> list[Verdict]:
        run = run_of(self._bound_trial())
        with no_refresh(self.trials), np.errstate(all="ignore"):
            if steps and self._seen and steps[0] <= self._seen[1]:  # a restart, or a step back
                first = self._seen[0]
                self._start_over()
                for earlier in chunks(run, first, steps[0]):
                    self._judge_by_stretch(run, earlier)
            return self._collect(lambda: self._judge_by_stretch(run, steps))

    def _judge_by_stretch(self, run: Run, steps: list[int]) -> None:
        """At each seam the rule settles what it holds, as at the end of a run, and begins anew."""
        rows = run.rows_at(steps)
        if steps:
            first, last = self._seen or (steps[0], steps[0])
            self._seen = first, steps[-1]
            for seam in run.seams():
                if last < seam <= steps[-1]:
                    if (before := rows["step"] < seam).any():
                        self._judge(rows.take(before))
                    self._cross_seam(seam)
                    rows = rows.take(~before)
        self._judge(rows)

    def _cross_seam(self, seam: int) -> None:
        self._finish()
        # A selection holds no history, and remembers what it has matched.
        selections = {key: s for key, s in vars(self).items() if isinstance(s, Selection)}
        self._begin()
        vars(self).update(selections)
        self._seam = seam, self._judged

    def _collect(self, judge: Callable[[], None]) -> list[Verdict]:
        before, self._found = self._judged, {}
        judge()
        self._ledger.count("Datapoints", self._judged - before)
        return [self._found[step] for step in sorted(self._found)]

    def _is_customised(self) -> bool:
        return type(self).invoke_at_step is not BuiltIn.invoke_at_step

    def invoke_at_step(self, step: int) -> Any:
        return next((verdict.firings[0] for verdict in self._verdicts([step])), False)

    def _verdicts_at(self, step: int, wait: bool) -> list[Verdict]:
        return super()._verdicts_at(step, wait) if self._is_customised() else self._verdicts([step])

    def _lack(self) -> str | None:
        if self._judged or self._ledger.firing_steps:
            return None
        if not self._chosen.matched:
            return self._chosen.advice()
        return self._without_values() or self._shortfall()

    def _doubt(self) -> str | None:
        if self._chosen.left_out:
            return self._chosen.imported_lack()
        if self._seam and self._seam[1] == self._judged and not self._ledger.firing_steps:
            return f"it could judge nothing since the seam at step {self._seam[0]}"
        return self._without_values()

    def _caveat(self) -> str | None:
        return None

    def _without_values(self) -> str | None:
        if not self._valueless:
            return None
        names = some(list(self._valueless), 1)
        return f"statistics alone cannot settle {names}; {KEEP_VALUES} in that collection"

    def _last_verdicts(self) -> list[Verdict]:
        return self._collect(self._finish)


@dataclasses.dataclass(eq=False, repr=False)
class Selective(BuiltIn):
    """A rule whose first two parameters choose its tensors."""

    collection_names: Names = None
    tensor_regex: Patterns = None

    def _select(self, default: Role | None = None) -> Selection:
        return self._selection(default, self.collection_names, self.tensor_regex)

    def _require_selection(self) -> None:
        if not (self.collection_names or self.tensor_regex):
            raise SMDebugValueError(f"{type(self).__name__} needs collection_names or tensor_regex")
