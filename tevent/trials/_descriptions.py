"""Facts about runs and rows in words, for the terminal and for notebooks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tevent._modes import step_words

Row = Mapping[str, Any]


def number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def size(byte_count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if byte_count < 1024 or unit == "TiB":
            break
        byte_count /= 1024
    return f"{byte_count:.{0 if unit == 'B' else 1}f} {unit}"


def shape(row: Row) -> str:
    if row["shape"] is None:
        return "?"
    shapes = [row["shape"], *([row["shard"]["global_shape"]] if row["shard"] else [])]
    return " of ".join("x".join(map(str, axes)) or "()" for axes in shapes)


def nonfinite(row: Row) -> str:
    counts = {"NaN": row["nan_count"], "+Inf": row["posinf_count"], "-Inf": row["neginf_count"]}
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count)


def _label(name: str) -> Callable[[Row], str]:
    return lambda row: str(row[name])


def _statistic(name: str) -> Callable[[Row], str]:
    return lambda row: number(row[name])


CELLS: dict[str, Callable[[Row], str]] = {
    **{name: _label(name) for name in ("name", "worker", "step", "mode", "mode_step", "dtype")},
    "shape": shape,
    **{name: _statistic(name) for name in ("mean", "std", "min", "max", "abs_mean", "l2")},
    "value": lambda row: number(row["mean"], 7),
    "zeros": lambda row: "-" if row["zero_count"] is None else str(row["zero_count"]),
    "non-finite": nonfinite,
}
"""How each column of a listing reads, from a row as `described` gives it."""


def _is_its_mean(row: Row) -> bool:
    return row["numel"] == 1 and row["mean"] is not None and not row["dtype"].startswith("complex")


def history_columns(rows: Sequence[Row]) -> list[str]:
    """The columns to list for these rows: not those that would be the same on every line."""
    varying = [c for c in ("worker", "dtype", "shape") if any(r[c] != rows[0][c] for r in rows)]
    modes = ["mode", "mode_step"] if any(row["mode"] != "GLOBAL" for row in rows) else []
    if all(map(_is_its_mean, rows)):
        return ["step", *modes, *varying, "value"]
    statistics = ["mean", "std", "min", "max", "abs_mean", "l2", "zeros"]
    return ["step", *modes, *varying, *statistics, *["non-finite"] * any(map(nonfinite, rows))]


def firing(found: Row) -> str:
    step = step_words(found["step"], found.get("train_step"))
    return f"{found['rule']} fired at {step}: {found['message']}"


def steps(numbers: Sequence[int]) -> str:
    return f"{'step' if len(numbers) == 1 else 'steps'} {some(list(map(str, numbers)))}"


def seams(numbers: Sequence[int]) -> str:
    return f"at {steps(numbers)}, where a restart was not told its step"


def run_lines(facts: Row) -> dict[str, str]:
    """The lines that head `tevent ls`, by their labels, from what `run_facts` gave."""
    status = facts["status"] + (f" ({facts['error']})" if facts["error"] else "")
    if facts["attempts"] > 1:
        status += f", {facts['attempts']} attempts"
    steps = "none saved"
    if facts["steps"]:
        steps = f"{facts['steps']:,} saved"
        if facts["steps_taken"] > facts["steps"]:
            steps += f" of {facts['steps_taken']:,}"
        steps += f", from {facts['first_step']} to {facts['last_step']}"
    if facts["modes"]:
        steps += f" ({', '.join(f'{mode} {n:,}' for mode, n in facts['modes'].items())})"
    lines = {
        "run": facts["path"],
        "status": status,
        "workers": some(facts["workers"]) or "none yet",
        "steps": steps,
        "size": size(facts["bytes"]),
    }
    if facts["seams"]:
        lines["seams"] = seams(facts["seams"])
    if firings := facts["firings"]:
        later = f" (and {len(firings) - 1:,} more)" if len(firings) > 1 else ""
        lines["rules"] = firing(firings[0]) + later
    return lines
