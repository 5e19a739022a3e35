"""The reports as a table, as JSON and as a plot."""

from __future__ import annotations

import json
import math
import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from matplotlib.figure import Figure as Canvas
from tabulate import tabulate

import tevent
from benchmarks.results import Report, Target, estimate


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _with_margin(value: float, margin: float | None) -> str:
    """Rounds both to the margin's first two digits."""
    if not margin or math.isinf(margin):
        return _number(value)
    decimals = min(max(0, 1 - math.floor(math.log10(margin))), 4)
    return f"{value:,.{decimals}f} ± {margin:,.{decimals}f}"


def _verdict(target: Target) -> list[str]:
    sign, bound = ("≤", target.at_most) if target.at_least is None else ("≥", target.at_least)
    verdict = "met" if target.met else "MISSED"
    if target.margin and abs(target.value - bound) < target.margin:
        verdict += ", within the noise"
    measured = _with_margin(target.value, target.margin)
    return [target.title, measured, f"{sign} {_number(bound)}", verdict]


def table(report: Report) -> str:
    tables = []
    for figure in report.figures:
        columns = {f"{figure.unit}, ± 95%": figure.samples, **figure.beside}
        rows = [
            [
                name,
                *(_with_margin(*estimate(c[name])) if name in c else "" for c in columns.values()),
                len(values),
            ]
            for name, values in figure.samples.items()
        ]
        tables.append((rows, [figure.title, *columns, "samples"]))
    if report.targets:
        tables.append((list(map(_verdict, report.targets)), ["Target", "measured", "bound", ""]))
    return "\n\n".join(tabulate(*parts, "github", disable_numparse=True) for parts in tables)


def machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "instruction_set": tevent.instruction_set(),
        "python": platform.python_version(),
        **{name: version(name) for name in ("tevent", "numpy", "pyarrow", "torch")},
    }


def _known(margin: float | None) -> float | None:
    return None if margin == math.inf else margin


def _estimates(samples: dict[str, list[float]]) -> dict[str, object]:
    found = {name: estimate(values) for name, values in samples.items()}
    return {
        name: {"value": value, "margin": _known(margin), "samples": samples[name]}
        for name, (value, margin) in found.items()
    }


def write_json(reports: dict[str, Report], path: Path) -> None:
    workloads = {
        name: {
            "figures": [
                {
                    "title": figure.title,
                    "unit": figure.unit,
                    "contenders": _estimates(figure.samples),
                    "beside": {column: _estimates(c) for column, c in figure.beside.items()},
                }
                for figure in report.figures
            ],
            "targets": [
                {**asdict(target), "margin": _known(target.margin), "met": bool(target.met)}
                for target in report.targets
            ],
        }
        for name, report in reports.items()
    }
    path.write_text(json.dumps({"machine": machine(), "workloads": workloads}, indent=1))


def write_plot(reports: dict[str, Report], path: Path) -> None:
    figures = [figure for report in reports.values() for figure in report.figures]
    columns = min(3, max(1, len(figures)))
    rows = max(1, -(-len(figures) // columns))
    canvas = Canvas(figsize=(7.5 * columns, 2.6 * rows), layout="constrained")
    for position, figure in enumerate(figures, 1):
        axes = canvas.add_subplot(rows, columns, position)
        names = list(figure.samples)
        values = [figure[name] for name in names]
        margins = [_known(figure.margin(name)) or 0 for name in names]
        side_by_side = any(name.startswith("tevent") for name in names)
        colours = ["#b0b0b0" if side_by_side and "tevent" not in n else "#1f6feb" for n in names]
        bars = axes.barh(names, values, xerr=margins, color=colours)
        axes.bar_label(bars, map(_with_margin, values, margins), padding=3)
        axes.set_title(f"{figure.title} ({figure.unit})", fontsize=10, loc="right")
        axes.set_xticks([])
        axes.margins(x=0.3)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, dpi=90)
