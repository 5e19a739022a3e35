"""Puts the findings, the cells and the scripts into one file."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import string
from collections.abc import Iterable
from importlib import resources
from pathlib import Path
from typing import Any

from tevent._default_names import default_file, stamp_of
from tevent._extras import require
from tevent._modes import step_words
from tevent.analysis._diagnosis.finding import Finding
from tevent.analysis._refreshing import no_refresh
from tevent.config._validators import flattened
from tevent.exceptions import SMDebugValueError
from tevent.report._catalog import Catalog
from tevent.report._thinning import Cells, spans_within
from tevent.rules._findings import is_logarithmic, lack_sentences
from tevent.rules._judgement import Judgement
from tevent.rules._run_check import explain
from tevent.trials import Trial
from tevent.trials._descriptions import setting
from tevent.trials._run import Firing, Patterns, Run, chooser
from tevent.trials.trial import run_of

PAGE_BYTES = 14_500_000
_RULES, _FIRINGS_OF_A_RULE, _MESSAGE_CHARACTERS = 50, 20, 500
_SETTINGS = 500
_SCRIPTS = ("data.js", "charts.js", "heatmap.js", "findings.js", "page.js")


def write_report(
    trials: Trial | Iterable[Trial],
    path: str | os.PathLike[str] | None = None,
    *,
    regex: Patterns = None,
    axis: str | None = None,
) -> Path:
    """Writes one HTML file that works offline: findings, losses, heat maps and every tensor.

    Args:
        trials: One run, or several to overlay.
        path: The local file to write or replace. None writes report.html, or report-2.html and so
            on if that is another run's.
        regex: Patterns of the names that are drawn beside the losses. Findings cover all names.
        axis: What the charts count: `"train_step"`, or `"step"` for global steps. None takes train
            steps, unless a run lacks them or has only one.

    Returns:
        The file's path.

    Raises:
        SMDebugValueError: If `path` is a folder or a URL, no name matches `regex`, or a run lacks
            the `axis`.
        ModuleNotFoundError: If the `report` extra is not installed.

    Example:
        >>> write_report(trial, "demo.html").name
        'demo.html'
    """
    require("plotly", "report")
    from plotly.offline import get_plotlyjs

    trials = list(flattened(trials))
    stored, is_chosen = [run_of(trial).refresh() for trial in trials], chooser(regex)
    if not trials:
        raise SMDebugValueError("a report needs at least one run")
    if path is None:
        with default_file("report", ".html", stamp_of(trials)) as name:
            return write_report(trials, name, regex=regex, axis=axis)
    axis, target = _checked_axis(axis, stored), _checked_target(path)

    catalogs = [Catalog(run, is_chosen, axis) for run in stored]
    names = (series.name for catalog in catalogs for series in catalog.series)
    if regex is not None and not any(map(is_chosen, names)):
        raise SMDebugValueError(f"no tensor matches {regex!r}")
    with no_refresh(trials):
        findings = list(map(explain, trials))
    runs = [_described(*each, findings, axis) for each in zip(stored, findings, strict=True)]

    scripts = [get_plotlyjs(), "\n".join(map(_asset, _SCRIPTS))]
    spans = spans_within(catalogs, budget=PAGE_BYTES - len(_page(scripts, runs)))
    for run, catalog in zip(runs, catalogs, strict=True):
        run.update(Cells(catalog, spans, set(run["masks"])).document())
    target.write_bytes(_page(scripts, runs))
    return target


def _checked_axis(axis: str | None, runs: list[Run]) -> str:
    if axis not in (None, "train_step", "step"):
        raise SMDebugValueError(f"axis must be 'train_step' or 'step', not {axis!r}")
    lacking = [run.url for run in runs if not run.steps.has_train_steps]
    if axis == "train_step" and lacking:
        raise SMDebugValueError(f"{lacking[0]} has steps without a train step, so use axis 'step'")
    # All the steps of a job that only predicts would fall on one point.
    numbers = (run.steps.train_steps(run.saved_steps()) for run in runs)
    is_one_point = any(len(each) > 1 and each.min() == each.max() for each in numbers)
    return axis or ("step" if lacking or is_one_point else "train_step")


def _checked_target(path: str | os.PathLike[str]) -> Path:
    """Refuses a path that cannot be written, before the long work begins."""
    if "://" in os.fspath(path):
        raise SMDebugValueError(f"a report is written to a local file, and {path} is a URL")
    target = Path(path).expanduser()
    if target.is_dir():
        raise SMDebugValueError(f"{target} is a folder; name a file, such as report.html")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _described(run: Run, found: Judgement, everyone: list[Judgement], axis: str) -> dict[str, Any]:
    def place(step: int | None, train_step: int | None) -> int | None:
        return step if axis == "step" else train_step

    def firing(f: Firing) -> dict[str, Any]:
        where = {"place": place(f.step, f.train_step), "when": step_words(f.step, f.train_step)}
        return {**where, "tensor": f.tensor, "message": f.message[:_MESSAGE_CHARACTERS]}

    def finding(f: Finding) -> dict[str, Any]:
        return {
            **{key: getattr(f, key) for key in ("kind", "message", "advice", "tensor")},
            **{key: f.evidence[key] for key in ("label", "values")},
            "place": place(f.step, f.train_step),
            "places": f.evidence[f"{axis}s"],
            "isLogarithmic": is_logarithmic(f.evidence["values"]),
            "effects": list(map(finding, f.effects)),
        }

    facts, first = found.facts, found.examination.first
    namesakes = [other for other in everyone if other.facts["name"] == facts["name"]]
    rules = found.by_rule()
    config = list(run.config().items())
    is_open = (
        found.gaps()
        or found.not_recorded
        or found.examination.uncounted_rows
        or found.examination.unsettled
    )
    return {
        "name": facts["name" if len(namesakes) == 1 else "path"],
        "status": facts["status"],
        "summary": found.headline(),
        "verdict": found.verdict,
        "limits": found.limits(),
        "hasGaps": bool(found.not_recorded),
        "config": [[setting(key), setting(value, 200)] for key, value in config[:_SETTINGS]],
        "unlistedSettings": len(config[_SETTINGS:]),
        "axis": axis,
        "strides": run.strides(),
        "seams": list(map(place, facts["seams"], facts["seam_train_steps"])),
        "firstStep": place(facts["first_step"], facts["first_train_step"]),
        "lastStep": place(facts["last_step"], facts["last_train_step"]),
        "findings": list(map(finding, found.findings)),
        "unchecked": lack_sentences(found),
        "nonfinite": first
        and {
            "headline": first.headline,
            "place": place(first.step, first.train_step),
            **vars(first),
        },
        "nothingToBlame": found.nothing_to_blame(),
        "remarks": [*found.remarks(), *map(str, found.examination.captures)],
        "tone": "bad" if found.examination.unrecorded else "" if is_open else "good",
        "masks": found.examination.masks,
        "unlistedRules": len(rules[_RULES:]),
        "rules": [
            {
                "rule": firings[0].rule,
                "count": len(firings),
                "until": firing(firings[-1])["when"],
                "firings": list(map(firing, firings[:_FIRINGS_OF_A_RULE])),
            }
            for firings in rules[:_RULES]
        ],
    }


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _page(scripts: list[str], runs: list[dict[str, Any]]) -> bytes:
    """Names reach the page only as JSON without a `<`, and the scripts set them as text. The
    page's policy lets no other script run, and nothing be fetched."""
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    page = string.Template(_asset("page.html")).substitute(
        hashes=" ".join(f"'sha256-{digest}'" for digest in hashes),
        style=_asset("page.css"),
        runs=json.dumps(runs, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )
    return page.encode()
