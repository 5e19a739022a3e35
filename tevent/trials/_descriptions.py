"""Facts about runs and rows in words, for the terminal and for notebooks."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tevent._modes import step_words

Row = Mapping[str, Any]

_KIND_WORDS = {"frozen": "frozen parameter", "custom": "hand-saved tensor"}
_MOST_SETTINGS, _SETTING_CHARACTERS = 20, 60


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


def identity(row: Row) -> str:
    """What a tensor is: `output of layer fc1 (Linear), float32, shape 8x4`."""
    owner = ""
    if row["layer_type"]:
        layer = {None: "", "": "the model "}.get(row["layer"], f"layer {row['layer']} ")
        owner = f" of {layer}({row['layer_type']})" if layer else f" of {row['layer_type']}"
    return f"{row['kind']}{owner}, {row['dtype']}, shape {shape(row)}"


def _label(name: str) -> Callable[[Row], str]:
    return lambda row: "-" if row[name] is None else str(row[name])


def _statistic(name: str) -> Callable[[Row], str]:
    return lambda row: number(row[name])


CELLS: dict[str, Callable[[Row], str]] = {
    **{name: _label(name) for name in ("name", "worker", "dtype", "layer_type", "batches")},
    **{name: _label(name) for name in ("train_step", "step", "mode", "mode_step")},
    "shape": shape,
    **{name: _statistic(name) for name in ("mean", "std", "min", "max", "abs_mean", "l2")},
    "value": lambda row: number(row["mean"], 7),
    "zeros": lambda row: "-" if row["zero_count"] is None else str(row["zero_count"]),
    "non-finite": nonfinite,
}
"""How each column of a listing reads, from a row as `described` gives it."""


def _is_its_mean(row: Row) -> bool:
    return row["numel"] == 1 and row["mean"] is not None and not row["dtype"].startswith("complex")


def step_columns(rows: Sequence[Row]) -> list[str]:
    """`train_step` leads, unless it is unknown or only repeats the global step."""
    differs = any(row["train_step"] not in (None, row["step"]) for row in rows)
    return [*["train_step"] * differs, "step"]


def listing_columns(rows: Sequence[Row]) -> list[str]:
    """The columns for a list of tensors, each with its latest row."""
    types = ["layer_type"] * any(row["layer_type"] for row in rows)
    return ["name", *types, "shape", "dtype", *step_columns(rows), "mean", "std", "min", "max"]


def history_columns(rows: Sequence[Row]) -> list[str]:
    """The columns to list for these rows: not those that would be the same on every line."""
    varying = [c for c in ("worker", "dtype", "shape") if any(r[c] != rows[0][c] for r in rows)]
    modes = ["mode", "mode_step"] if any(row["mode"] != "GLOBAL" for row in rows) else []
    batches = ["batches"] * any(row["batches"] != 1 for row in rows)
    labels = [*step_columns(rows), *modes, *varying, *batches]
    if all(map(_is_its_mean, rows)):
        return [*labels, "value"]
    statistics = ["mean", "std", "min", "max", "abs_mean", "l2", "zeros"]
    return [*labels, *statistics, *["non-finite"] * any(map(nonfinite, rows))]


def firing(found: Row) -> str:
    step = step_words(found["step"], found.get("train_step"))
    return f"{found['rule']} fired at {step}: {found['message']}"


def steps(numbers: Sequence[int]) -> str:
    return f"{'step' if len(numbers) == 1 else 'steps'} {some(list(map(str, numbers)))}"


def saved_steps(count: str, steps: Sequence[int], train_steps: Sequence[int | None]) -> str:
    """How many steps were saved, and the first and last. Train steps lead where they differ."""
    words = f"{count}, from {steps[0]} to {steps[-1]}"
    if None in train_steps or list(train_steps) == list(steps):
        return words
    return f"train steps {train_steps[0]} to {train_steps[-1]}; global steps: {words}"


def setting(value: object, most: int = _SETTING_CHARACTERS) -> str:
    """A value of a run's `config`, cut short if it is long."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else f"{text[: most - 3]}..."


def setup_lines(facts: Row) -> dict[str, str]:
    """A run's `config` and `gaps`, by their labels."""
    settings = [f"{key}={setting(value)}" for key, value in facts["config"].items()]
    lines = {"config": some(settings, _MOST_SETTINGS)} if settings else {}
    for at, gap in enumerate(facts["gaps"], 1):
        lines[f"gap {at}" if len(facts["gaps"]) > 1 else "gap"] = gap
    return lines


def cost_lines(costs: Mapping[str, Row]) -> dict[str, str]:
    """The line on `Trial.costs`. It is about the worker that lost most, for which others wait."""
    shares = {w: (c["recording"] + c["waiting"]) / (c["elapsed"] or 1) for w, c in costs.items()}
    if not shares:
        return {}
    worker = max(shares, key=shares.__getitem__)
    seconds = {
        name: f"{value:,.{2 if value < 10 else 0}f} s"
        for name, value in costs[worker].items()
        if value is not None
    }
    line = (
        f"{shares[worker]:.1%} of {seconds['elapsed']}"
        + (f" on {worker}, the most of any" if len(costs) > 1 else "")
        + f": {seconds['recording']} recording, {seconds['waiting']} waiting for the store"
    )
    if "background" in seconds:
        line += f"; also {seconds['background']} in the background"
    return {"cost": line}


def kinds(names: Iterable[str]) -> str:
    """`outputs, gradients and frozen parameters`."""
    *most, last = (f"{_KIND_WORDS.get(name) or name.replace('_', ' ')}s" for name in names)
    return f"{', '.join(most)} and {last}" if most else last


def strides(longest: Mapping[str, int]) -> str:
    """`up to 64 for gradients; 256 for inputs and outputs`, from `Run.strides`."""
    groups = {n: [kind for kind in longest if longest[kind] == n] for n in sorted(longest.values())}
    return "up to " + "; ".join(f"{n:,} for {kinds(group)}" for n, group in groups.items())


def compaction(facts: Row) -> str:
    """From the "compaction" of `run_facts`."""
    parts = []
    if facts["thinned_before"]:
        extremes = f"each name keeps its extremes in every {facts['window']:,} steps"
        parts.append(f"before global step {facts['thinned_before']:,}, {extremes}")
    if facts["values_before"]:
        parts.append(f"kept values are gone from before global step {facts['values_before']:,}")
    return "; ".join(parts)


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
        train_steps = facts["first_train_step"], facts["last_train_step"]
        steps = saved_steps(steps, (facts["first_step"], facts["last_step"]), train_steps)
    if facts["modes"]:
        steps += f" ({', '.join(f'{mode} {n:,}' for mode, n in facts['modes'].items())})"
    lines = {
        "run": facts["path"],
        "status": status,
        "workers": some(facts["workers"]) or "none yet",
        "steps": steps,
        "size": size(facts["bytes"]),
        **cost_lines(facts.get("costs", {})),
        **({"strides": strides(facts["strides"])} if facts["strides"] else {}),
        **({"retention": compaction(facts["compaction"])} if facts["compaction"] else {}),
        **setup_lines(facts),
    }
    if facts["seams"]:
        where = some(list(map(step_words, facts["seams"], facts["seam_train_steps"])))
        lines["seams"] = f"at {where}, where a restart was not told its step"
    if firings := facts["firings"]:
        later = f" (and {len(firings) - 1:,} more)" if len(firings) > 1 else ""
        lines["rules"] = firing(firings[0]) + later
    return lines
