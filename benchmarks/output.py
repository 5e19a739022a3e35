"""The reports as a table, as JSON and as a plot."""

from __future__ import annotations

import json
import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure as Canvas
from tabulate import tabulate

import tevent
from benchmarks.results import Report, Target


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(target: Target) -> list[str]:
    lower = target.at_least is not None
    bound = f"{'≥' if lower else '≤'} {_number(target.at_least if lower else target.at_most)}"
    return [target.title, _number(target.value), bound, "met" if target.met else "MISSED"]


def table(report: Report) -> str:
    tables = []
    for figure in report.figures:
        rows = [
            [
                name,
                _number(figure[name]),
                " to ".join(map(_number, np.percentile(values, [25, 75]))),
            ]
            for name, values in figure.samples.items()
        ]
        tables.append((rows, [figure.title, f"median, {figure.unit}", "middle half"]))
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


def write_json(reports: dict[str, Report], path: Path) -> None:
    workloads = {
        name: {
            "figures": [
                {**asdict(figure), "medians": {name: figure[name] for name in figure.samples}}
                for figure in report.figures
            ],
            "targets": [{**asdict(target), "met": bool(target.met)} for target in report.targets],
        }
        for name, report in reports.items()
    }
    path.write_text(json.dumps({"machine": machine(), "workloads": workloads}, indent=1))


def write_plot(reports: dict[str, Report], path: Path) -> None:
    figures = [figure for report in reports.values() for figure in report.figures]
    columns = min(3, max(1, len(figures)))
    rows = max(1, -(-len(figures) // columns))
    canvas = Canvas(figsize=(5.5 * columns, 2.2 * rows), layout="constrained")
    for position, figure in enumerate(figures, 1):
        axes = canvas.add_subplot(rows, columns, position)
        names = list(figure.samples)
        medians = [figure[name] for name in names]
        side_by_side = any(name.startswith("tevent") for name in names)
        colours = ["#b0b0b0" if side_by_side and "tevent" not in n else "#1f6feb" for n in names]
        axes.bar_label(axes.barh(names, medians, color=colours), map(_number, medians), padding=3)
        axes.set_title(f"{figure.title} ({figure.unit})", fontsize=10, loc="right")
        axes.set_xticks([])
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    canvas.savefig(path, dpi=90)
