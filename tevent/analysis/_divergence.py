"""Where two runs first differ."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from tevent._modes import step_words
from tevent.analysis._order import ORDER_COLUMNS, by_worker, earliest
from tevent.analysis._pairs import COMPARED_COLUMNS, differences, have_digests, paired
from tevent.analysis._thinned import unseen
from tevent.exceptions import DamagedRunError, SMDebugValueError, TeventWarning
from tevent.trials import Trial
from tevent.trials._rows import NONFINITE_COUNTS, Mask, Rows
from tevent.trials._run import Patterns, Run, chooser, step_windows
from tevent.trials.trial import run_of

_COLUMNS = (*ORDER_COLUMNS, *COMPARED_COLUMNS)


@dataclass(frozen=True)
class Divergence:
    """The first tensor at which two runs differ. `str()` tells it in words.

    Attributes:
        step: The global step.
        name: The tensor's name.
        worker: The worker that recorded it.
        kind: Its kind, such as `output` or `gradient`.
        column: The column of the events table that differs, such as `mean` or `digest`.
        a: That column's value in the first run.
        b: Its value in the second.
        notes: Sentences on where to look for the cause.
        train_step: The training iterations that were complete when the step began, in the first
            run that recorded them; else None.
    """

    step: int
    name: str
    worker: str
    kind: str
    column: str
    a: object
    b: object
    notes: tuple[str, ...]
    train_step: int | None = None

    @property
    def headline(self) -> str:
        """One sentence that says which tensor differs, where and how."""
        is_value = self.kind == "scalar" and self.column in ("mean", "min")
        how = f"its {'value' if is_value else self.column} is {self.a} against {self.b}"
        if self.column == "digest":
            how = "its bytes differ, though its statistics agree"
        step = step_words(self.step, self.train_step)
        return f"{self.name} first differs at {step} on {self.worker}: {how}."

    def __str__(self) -> str:
        return " ".join([self.headline, *self.notes])


@dataclass
class Comparison:
    """What `compare_runs` found. The counts are of rows, up to the step of the divergence.

    Attributes:
        divergence: The first difference, or None.
        by_digest: How many pairs of rows were compared exactly.
        by_statistics: How many were compared by their statistics.
        only_in_a: How many rows of the first run had nothing to be compared with.
        only_in_b: The same for the second run.
        names_only_in_a: The first run's tensors of which no row could be compared.
        names_only_in_b: The same for the second run.
        lost: A sentence for each thing that either run dropped, or that is missing or unreadable.
        thinned: How many of the rows without a partner the other run's budget left out.
    """

    divergence: Divergence | None = None
    by_digest: int = 0
    by_statistics: int = 0
    only_in_a: int = 0
    only_in_b: int = 0
    names_only_in_a: list[str] = field(default_factory=list)
    names_only_in_b: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    thinned: int = 0


def first_divergence(
    a: Trial,
    b: Trial,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    regex: Patterns = None,
    ignore: Patterns = None,
) -> Divergence | None:
    """The first tensor, in order of execution, that both runs recorded and that differs.

    Without a tolerance, digests are compared, and statistics where there are none. If statistics
    show no difference, a `TeventWarning` says that this proves no equality.

    Args:
        a: One run.
        b: The other.
        rtol: A relative tolerance. With this or `atol`, only statistics are compared.
        atol: An absolute tolerance.
        regex: Patterns of the names to compare. None compares all.
        ignore: Patterns of names to leave out, such as those of scalars that hold times.

    Returns:
        The first difference, or None.

    Raises:
        DamagedRunError: If it finds no difference, and either run has lost rows.
        SMDebugValueError: If the runs have no row in common.

    Example:
        >>> for path, rate in (("runs/fast", 0.5), ("runs/slow", 0.25)):
        ...     with tevent.Hook(path) as hook:
        ...         hook.save_scalar("rate", rate)
        >>> a, b = tevent.create_trial("runs/fast"), tevent.create_trial("runs/slow")
        >>> first_divergence(a, b).headline
        'scalar/rate first differs at step 0 on worker_0: its value is 0.5 against 0.25.'
    """
    found = compare_runs(a, b, rtol=rtol, atol=atol, regex=regex, ignore=ignore)
    if found.divergence is None and found.lost:
        raise DamagedRunError(f"the runs may differ in rows that are lost: {found.lost[0]}")
    if found.divergence is None and found.by_statistics and rtol is None and atol is None:
        warnings.warn(without_digests(found), TeventWarning, stacklevel=2)
    return found.divergence


def without_digests(found: Comparison) -> str:
    return (
        f"{found.by_statistics:,} of the {found.by_statistics + found.by_digest:,} rows compared "
        "lack a digest, and statistics can miss a difference; ReductionConfig(digest=True) makes "
        "the comparison exact."
    )


def compare_runs(
    a: Trial,
    b: Trial,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    regex: Patterns = None,
    ignore: Patterns = None,
) -> Comparison:
    """`first_divergence`, with an account of what was and was not compared. It does not warn.

    Args:
        a: One run.
        b: The other.
        rtol: A relative tolerance. With this or `atol`, only statistics are compared.
        atol: An absolute tolerance.
        regex: Patterns of the names to compare. None compares all.
        ignore: Patterns of names to leave out, such as those of scalars that hold times.

    Raises:
        SMDebugValueError: If the runs have no row in common.

    Example:
        >>> found = compare_runs(trial, trial)
        >>> found.divergence, found.by_digest, found.only_in_a
        (None, 8, 0)
    """
    tolerance = None
    if rtol is not None or atol is not None:
        tolerance = _checked_tolerance("rtol", rtol), _checked_tolerance("atol", atol)
    is_chosen = chooser(regex, ignore)
    runs = run_of(a).refresh(), run_of(b).refresh()
    found = Comparison()
    seen: tuple[set[str], set[str], set[str]] = set(), set(), set()  # in a, in b, and compared
    for window in step_windows(runs):
        of_a, of_b = (run.read(_COLUMNS, steps=window) for run in runs)
        both = of_a.followed_by(of_b.arrow())
        both = both.replacing({"side": both["row"] >= len(of_a)}).without_captures()
        both, left, right = paired(both.take(both.map("name", is_chosen)))
        differing = differences(left, right, tolerance)
        differs = np.logical_or.reduce(list(differing.values()))
        last = left["step"][differs].min() if differs.any() else math.inf

        compared = left.take(left["step"] <= last)
        of_a, of_b = (both.take((both["side"] == side) & (both["step"] <= last)) for side in (0, 1))
        exact = 0 if tolerance else int((have_digests(left, right) & (left["step"] <= last)).sum())
        found.by_digest += exact
        found.by_statistics += len(compared) - exact
        only_a = of_a.take(~np.isin(of_a["row"], left["row"]))
        only_b = of_b.take(~np.isin(of_b["row"], right["row"]))
        found.only_in_a += len(only_a)
        found.only_in_b += len(only_b)
        found.thinned += int(runs[1].thinned_out(only_a).sum() + runs[0].thinned_out(only_b).sum())
        for names, rows in zip(seen, (of_a, of_b, compared), strict=True):
            names.update(rows.distinct("name"))
        if differs.any():
            found.divergence = _first(runs, left, right, differing, differs)
            break

    for trial, run in zip((a, b), runs, strict=True):
        losses = run.lost_rows(thorough=not found.divergence)
        found.lost += [f"{trial.name}: {loss}" for loss in losses]
    if not found.by_digest + found.by_statistics:
        chosen = " chosen" if regex is not None or ignore else ""
        raise SMDebugValueError(
            f"{a.name!r} and {b.name!r} have nothing to compare: no{chosen} tensor was recorded in "
            f"both under one name, step and worker ({_sample(seen[0])} against {_sample(seen[1])})"
        )
    found.names_only_in_a, found.names_only_in_b = (sorted(names - seen[2]) for names in seen[:2])
    return found


def _sample(names: set[str]) -> str:
    return f"names such as {min(names)!r}" if names else "no rows"


def _checked_tolerance(name: str, value: object) -> float:
    if value is None:
        return 0.0
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise SMDebugValueError(f"{name} must be a finite number that is not negative: {value!r}")
    return float(value)


_HINTS = {
    "input": "Compare the order of the data, the loader's seeds, and any code that feeds it.",
    "output": "Look for dropout or another random draw, or a kernel that is not deterministic.",
    "gradient": "Look for a backward kernel that is not deterministic, or the order of a sum.",
    "parameter": "Compare the initialisation or checkpoint, and the optimizer's settings.",
}


def _first(
    runs: Sequence[Run], left: Rows, right: Rows, differing: dict[str, Mask], differs: Mask
) -> Divergence:
    """The pair that differs first, in the order of execution."""
    at = np.flatnonzero(left["step"] == left["step"][differs].min())
    workers = by_worker(left.take(at), (), bool(runs[0].strides()), at=at, differs=differs[at])
    row = earliest(workers, "differs")[0]
    column = next(column for column, rows in differing.items() if rows[row["at"]])
    a, b = (rows.arrow(column)[column][row["at"]].as_py() for rows in (left, right))
    hidden = unseen(runs, row["step"], row["worker"])
    hint = None if hidden else _HINTS.get(row["kind"])
    if column == "mode":
        hint = "Steps are matched by their global number, and the runs change mode at other ones."
    elif column in NONFINITE_COUNTS:
        hint = "`tevent explain` on each run says where its NaN or Inf began."
    elif column in ("dtype", "shape"):
        hint = None
    notes = [hint, *hidden] if hint else hidden
    turn = 1 + max(left["turn"][row["at"]], right["turn"][row["at"]])
    if (turns := max(left["turns"][row["at"]], right["turns"][row["at"]])) > 1:
        notes.insert(0, f"That is in number {turn} of the step's {turns} micro-batches or calls.")
    known = (run.steps.train_step(row["step"]) for run in runs)
    train_step = next((step for step in known if step is not None), None)
    place = row["step"], row["name"], row["worker"], row["kind"]
    return Divergence(*place, column, a, b, tuple(notes), train_step)
