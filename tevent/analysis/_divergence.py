"""Where two runs first differ."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
import pyarrow as pa

from tevent.analysis._names import Patterns, chooser
from tevent.analysis._order import ORDER_COLUMNS, by_worker, earliest
from tevent.analysis._pairs import COMPARED_COLUMNS, Tolerance, differences, has_digests, paired
from tevent.analysis._rows import (
    counts,
    lost_rows,
    rows_between,
    snapshot,
    step_windows,
    with_names,
)
from tevent.exceptions import DamagedRunError, SMDebugValueError, TeventWarning
from tevent.trials import Trial
from tevent.trials._imported import NONFINITE_COUNTS, Flags

_COLUMNS = ("step", *ORDER_COLUMNS, *COMPARED_COLUMNS)


@dataclass(frozen=True)
class Divergence:
    """The first tensor at which two runs differ. docs/diagnosis.md describes the fields."""

    step: int
    name: str
    worker: str
    kind: str
    column: str
    a: object
    b: object
    notes: tuple[str, ...]

    @property
    def headline(self) -> str:
        is_value = self.kind == "scalar" and self.column in ("mean", "min")
        how = f"its {'value' if is_value else self.column} is {self.a} against {self.b}"
        if self.column == "digest":
            how = "its bytes differ, though its statistics agree"
        return f"{self.name} first differs at step {self.step} on {self.worker}: {how}."

    def __str__(self) -> str:
        return " ".join([self.headline, *self.notes])


@dataclass
class Comparison:
    """The counts are of rows, up to and including the step of the divergence."""

    divergence: Divergence | None = None
    by_digest: int = 0
    by_statistics: int = 0
    only_in_a: int = 0
    only_in_b: int = 0
    names_only_in_a: list[str] = field(default_factory=list)
    """Those of which no row could be compared."""
    names_only_in_b: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    """A sentence for each thing that either run dropped, or that is missing or unreadable."""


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

    Without a tolerance, digests are compared, and statistics where there are none; if those show
    no difference, a warning says that this proves no equality. With one, only statistics are.
    Raises `DamagedRunError` if it finds no difference and either run has lost rows.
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
    """`first_divergence`, with an account of what was and was not compared."""
    tolerance = None
    if rtol is not None or atol is not None:
        tolerance = Tolerance(_checked_tolerance("rtol", rtol), _checked_tolerance("atol", atol))
    is_chosen = chooser(regex, ignore)
    readers = snapshot(a), snapshot(b)
    found = Comparison()
    seen: tuple[set[str], set[str], set[str]] = set(), set(), set()
    for window in step_windows(readers):
        tables = [rows_between(reader, _COLUMNS, window) for reader in readers]
        left, right = (with_names(table, is_chosen) for table in tables)
        left, right, in_left, in_right = paired(left, right)
        pairs = left.take(in_left), right.take(in_right)
        differing = differences(*pairs, tolerance)
        steps = counts(pairs[0], "step")
        last = min(
            (steps[rows].min() for rows in differing.values() if rows.any()), default=math.inf
        )

        compared = steps <= last
        exact = int((compared & has_digests(*pairs)).sum()) if tolerance is None else 0
        left, right = (table.filter(counts(table, "step") <= last) for table in (left, right))
        found.by_digest += exact
        found.by_statistics += int(compared.sum()) - exact
        found.only_in_a += left.num_rows - int(compared.sum())
        found.only_in_b += right.num_rows - int(compared.sum())
        for names, table in zip(seen, (left, right, pairs[0].filter(compared)), strict=True):
            names.update(table["name"].unique().to_pylist())
        if last < math.inf:
            at_last = steps == last
            columns = {column: rows[at_last] for column, rows in differing.items()}
            found.divergence = _first(pairs[0].filter(at_last), pairs[1].filter(at_last), columns)
            break

    for trial, reader in zip((a, b), readers, strict=True):
        losses = reader.losses if found.divergence else lost_rows(reader)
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


def _first(left: pa.Table, right: pa.Table, differing: dict[str, Flags]) -> Divergence:
    """Of the pairs of one step."""
    marked = left.append_column("differs", [np.logical_or.reduce(list(differing.values()))])
    row = earliest(by_worker(marked.append_column("at", [np.arange(left.num_rows)])), "differs")[0]
    column = next(column for column, rows in differing.items() if rows[row["at"]])
    other = right[column][row["at"]].as_py()
    hint = _HINTS.get(row["kind"])
    if column == "mode":
        hint = "Steps are matched by their global number, and the runs change mode at other ones."
    elif column in NONFINITE_COUNTS:
        hint = "`tevent explain` on each run says where its NaN or Inf began."
    elif column in ("dtype", "shape"):
        hint = None
    place = row["step"], row["name"], row["worker"], row["kind"]
    return Divergence(*place, column, row[column], other, (hint,) if hint else ())
