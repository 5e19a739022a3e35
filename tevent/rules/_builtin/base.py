"""The base of the built-in rules, which judge many steps at once from the columns of their rows."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tevent.config._spelling import quoted
from tevent.config._validators import Names, Patterns
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.rules._builtin.selection import ByClass, Role, Selection
from tevent.rules.rule import Rule, Verdict
from tevent.trials import Trial
from tevent.trials._descriptions import some
from tevent.trials._rows import Column, Mask, Rows
from tevent.trials._run import Firing, Run
from tevent.trials.trial import run_of

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # it only informs type checkers, and is not in Python 3.10
    dataclass_transform = lambda: lambda cls: cls  # noqa: E731

BUILT_IN: dict[str, type[BuiltIn]] = {}
"""Every built-in rule, by name."""
KEEP_VALUES = "keep the values with ReductionConfig(save_raw_tensor=True)"
_MOST_PER_STEP = 10  # firings; any more violations are only counted

Finding = tuple[float | None, float | None, str]
"""A value, the threshold that it crossed, and what to say after the tensor's name."""


def crossing(values: Column, threshold: float, words: str) -> Callable[[int], Finding]:
    """Findings for `_fire_where`. `words` has two fields: a row's value, and the threshold."""
    return lambda at: (values[at], threshold, words.format(values[at], threshold))


def _spelt(value: object) -> str:
    """A parameter's value as `--rule` takes it."""
    if isinstance(value, list):
        return ",".join(map(_spelt, value))
    return str(run_of(value).url if isinstance(value, Trial) else getattr(value, "name", value))


def _by_class(value: object) -> list[ByClass]:
    """The default pattern that this is, or that a copy of a rule holds in a list; else nothing."""
    items = value if isinstance(value, list) else [value]
    found = [item for item in items if isinstance(item, ByClass)]
    return found if len(found) == len(items) else []


@dataclass_transform()
@dataclasses.dataclass(eq=False, repr=False)
class BuiltIn(Rule):
    """A subclass lists its parameters as the fields of a dataclass, and implements `_judge`.

    Verdicts must not depend on how the steps are cut into chunks, so a rule carries what it needs
    of earlier steps in a history, which `_begin` sets up.
    """

    _ROLE: ClassVar[Role | None] = None
    """The tensors to judge, unless `collection_names` or `tensor_regex` choose others."""
    _NEEDS: ClassVar[tuple[str, ...]] = ()
    """The reductions that let the rule judge a tensor that was imported without its values."""
    _RECALLS: ClassVar[bool] = False
    """Whether a hook rebuilds the rule's history from the steps before a restart."""
    _JUDGES_NONFINITE: ClassVar[bool] = False
    """Whether a tensor that holds NaN or Inf still gets a verdict from the rule."""
    _COVERS_THE_RUN: ClassVar[bool] = True
    """False for a rule that needs no tensors of the later steps."""

    base_trial: Trial = None  # type: ignore[assignment]
    action_str: object = dataclasses.field(default="", kw_only=True)
    actions: object = dataclasses.field(default=None, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(f"{__package__}."):  # a user's subclass stays a plain class
            dataclasses.dataclass(eq=False, repr=False)(cls)
            if not inspect.isabstract(cls):
                BUILT_IN[cls.__name__] = cls

    def __post_init__(self) -> None:
        name, spelt = type(self).__name__, []
        if not isinstance(self.base_trial, Trial | None):
            raise SMDebugTypeError(
                f"{name} takes a trial first, not {quoted(self.base_trial)}; "
                "give parameters by keyword"
            )
        for key, hint in typing.get_type_hints(type(self), include_extras=True).items():
            if typing.get_origin(hint) is typing.Annotated:
                given, validate = getattr(self, key), hint.__metadata__[0]
                is_none = given is None or (isinstance(given, str) and given == "None")
                if is_none and self.__dataclass_fields__[key].default is None:
                    setattr(self, key, None)
                elif by_class := _by_class(given):  # spelt out, it would choose by name
                    setattr(self, key, by_class)
                else:
                    setattr(self, key, validate(given, f"{name}'s {key}"))
                    spelt.append(f"{key}={_spelt(getattr(self, key))}")
        others = getattr(self, "other_trials", None)
        Rule.__init__(self, self.base_trial, [self.action_str, self.actions], others)
        self.report["RuleParameters"] = self._parameters = ",".join(spelt)

    def __repr__(self) -> str:
        return f"<{self.rule_name}:{self._parameters}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the parameters and the trial, but no history and no findings."""
        return {k: v for k, v in vars(self).items() if k[0] != "_" and k != "report"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def invoke_at_step(self, step: int) -> Any:
        """Judges one step. A subclass may override this to refine the answer.

        Args:
            step: A saved global step.

        Returns:
            The step's first `Firing`, or False.

        Example:
            >>> class LateExplosion(tevent.rules.ExplodingTensor):
            ...     def invoke_at_step(self, step):
            ...         return step >= 100 and super().invoke_at_step(step)
        """
        return next((verdict.firings[0] for verdict in self._verdicts([step])), False)

    # What a rule provides

    def _prepare(self) -> None:
        """Raises if the parameters do not go together. Sets what lasts across seams, such as
        selections other than `_chosen`, and totals."""

    def _begin(self) -> None:
        """Sets up an empty history: at the start, and again at each seam."""

    @abstractmethod
    def _judge(self, rows: Rows) -> None:
        """Fires on what is wrong in the next steps' rows, and adds what it judged to `_judged`."""

    def _finish(self) -> None:
        """Judges what was waiting for more steps: at the end, and at each seam."""

    def _shortfall(self) -> str:
        """What is missing, given that tensors were selected and none could be judged."""
        return f"too few steps have been saved; {self._chosen.more_steps()}"

    def _remedy(self) -> str:
        """What to save, given that the statistics of some tensor were not enough."""
        return KEEP_VALUES

    # What a rule calls

    def _selection(
        self, role: Role | None, patterns: Patterns = None, collections: Names = None
    ) -> Selection:
        return Selection(self.base_trial, role, collections or (), patterns or (), self._NEEDS)

    def _whole(self, rows: Rows) -> Rows:
        """The chosen tensors with their shards merged, but not those that were thinned in part."""
        return run_of(self.base_trial).without_thinned_shards(self._chosen(rows)).whole()

    def _step_words(self, step: int) -> str:
        return run_of(self.base_trial).step_words(step)

    def _value(self, rows: Rows, at: int) -> Column | None:
        """A row's values. If they were not kept, the rule will say that it could not settle it."""
        if (value := rows.value(at)) is None:
            self._valueless[rows.text("name", at)] = None
        return value

    def _fire(self, step: int, tensor: str | None, worker: str | None, finding: Finding) -> None:
        verdict = self._found.setdefault(step, Verdict([], 0))
        verdict.violations += 1
        if len(verdict.firings) < _MOST_PER_STEP:
            value, threshold = (None if n is None else float(n) for n in finding[:2])
            message = f"{tensor} {finding[2]}" if tensor else finding[2]
            fields = step, tensor, worker, value, threshold, message, self._parameters
            verdict.firings.append(Firing(self.rule_name, *fields))

    def _fire_at(self, rows: Rows, at: int, finding: Finding) -> None:
        worker = rows.text("worker", at) or None
        self._fire(int(rows["step"][at]), rows.text("name", at), worker, finding)

    def _fire_where(self, rows: Rows, fires: Mask, finding: Callable[[int], Finding]) -> None:
        """Counts all the rows as judged. `finding` is given the index of a row that fires."""
        self._judged += len(rows)
        if not fires.any():
            return
        indexes = np.flatnonzero(fires)
        for span in rows.take(indexes).by_step():
            listed = indexes[span.start : span.stop][:_MOST_PER_STEP].tolist()
            for at in listed:
                self._fire_at(rows, at, finding(at))
            self._found[int(rows["step"][listed[0]])].violations += len(span) - len(listed)

    # What the driver and `Rule` call

    def _bind_trial(self, trial: Trial | None) -> None:
        super()._bind_trial(trial)
        self._start_over()

    def _start_over(self) -> None:
        names, patterns = (getattr(self, key, None) for key in ("collection_names", "tensor_regex"))
        role = None if names or patterns else self._ROLE
        self._chosen = self._selection(role, patterns, names)
        self._found: dict[int, Verdict] = {}
        self._judged = 0
        self._seam: tuple[int, int] | None = None
        """The last seam that the rule has crossed, and what `_judged` was then."""
        self._seen: tuple[int, int] | None = None
        """The first and the last step that the rule has been given."""
        self._valueless: dict[str, None] = {}
        """The tensors that could not be judged, at some step, without their values."""
        self._prepare()
        self._begin()

    def _is_customised(self) -> bool:
        """Whether a user's subclass must be called step by step."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(BuiltIn, name)
            for name in ("invoke_at_step", "set_required_tensors")
        )

    def _verdicts_at(self, step: int, wait: bool) -> list[Verdict]:
        return super()._verdicts_at(step, wait) if self._is_customised() else self._verdicts([step])

    def _verdicts(self, steps: list[int]) -> list[Verdict]:
        """Judges ascending steps. If they go back, as after a restart, the history is first built
        again from the steps before them."""
        run = run_of(self._bound_trial())
        with np.errstate(all="ignore"):
            if steps and self._seen and steps[0] <= self._seen[1]:
                first = self._seen[0]
                self._start_over()
                for earlier in chunks(run, first, steps[0]):
                    self._judge_between_seams(run, earlier)
            return self._collect(self._judge_between_seams, run, steps)

    def _collect(self, judge: Callable[..., None], *arguments: object) -> list[Verdict]:
        """Calls `judge`, and returns the verdicts that it came to, by step."""
        before, self._found = self._judged, {}
        judge(*arguments)
        self._ledger.count("Datapoints", self._judged - before)
        return [self._found[step] for step in sorted(self._found)]

    def _judge_between_seams(self, run: Run, steps: list[int]) -> None:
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
        self._begin()
        self._seam = seam, self._judged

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
            return f"it could judge nothing since the seam at {self._step_words(self._seam[0])}"
        return self._without_values()

    def _without_values(self) -> str | None:
        if not self._valueless:
            return None
        names = some(list(self._valueless), 1)
        return f"statistics alone cannot settle {names}; {self._remedy()} in that collection"


class Selective(BuiltIn):
    """A rule whose first two parameters choose its tensors."""

    collection_names: Names = None
    tensor_regex: Patterns = None

    def _require_selection(self) -> None:
        if not (self.collection_names or self.tensor_regex):
            raise SMDebugValueError(f"{self.rule_name} needs collection_names or tensor_regex")


_CHUNK_ROWS = 1 << 18


def chunks(run: Run, start: int, end: float) -> Iterator[list[int]]:
    """Cuts the saved global steps from `start` up to `end` into chunks whose rows fit in memory.
    If there are no such steps, there is one empty chunk."""
    saved = run.saved_steps()
    rows_per_step = max(1, run.row_count() // max(1, len(saved)))
    size = max(1, _CHUNK_ROWS // rows_per_step)
    steps = saved[np.searchsorted(saved, start) : np.searchsorted(saved, end)]
    return (steps[at : at + size].tolist() for at in range(0, max(1, len(steps)), size))
