"""How a `Trial` and a `Tensor` look in a notebook: plain HTML and SVG, without scripts."""

from __future__ import annotations

import html
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tevent.trials import _descriptions
from tevent.trials._overview import TensorOverview, history, run_facts, survey, tensors_line
from tevent.trials._run import Run, Subset
from tevent.trials._trends import Trend, heights

_MOST_TENSORS = 25
_LATEST_STEPS = 5
_LEFT = 'style="text-align:left"'


def trial_html(run: Run, run_name: str) -> str:
    facts = _descriptions.run_lines(run_facts(run, run_name))
    tensors = survey(run, Subset(), cells=60)
    facts["tensors"] = tensors_line(tensors)
    if len(tensors) > _MOST_TENSORS:
        facts["tensors"] += f"; {_MOST_TENSORS} are shown, and tensor_names() lists all"
    columns = _descriptions.listing_columns([tensor.latest for tensor in tensors])
    rows = (
        [*(_text(_descriptions.CELLS[c](t.latest)) for c in columns), _chart(t.trend, 120, 18)]
        for t in sorted(tensors, key=_interest)[:_MOST_TENSORS]
    )
    table = _table([*columns, "trend"], rows) if tensors else ""
    return f"<div><b>Trial {_text(run_name)}</b>{_facts(facts)}{table}</div>"


def tensor_html(run: Run, run_name: str, name: str) -> str:
    subset = Subset([name])
    title = f"<b>Tensor {_text(name)}</b> of {_text(run_name)}"
    if not (steps := run.positions(name).steps(subset.mode)[0].tolist()):
        return f"<div>{title}: a restart has abandoned all of its steps</div>"
    (overview,) = survey(run, subset, cells=240)
    latest, trend = overview.latest, overview.trend
    ends = steps[0], steps[-1]
    train_steps = list(map(run.steps.train_step, ends))
    facts = {
        "kind": _descriptions.identity(latest),
        "steps": _descriptions.saved_steps(f"{len(steps):,} saved", ends, train_steps),
    }
    if overview.first_nonfinite_step is not None:
        facts["non-finite"] = f"first at {overview.first_nonfinite()}"
    if np.isfinite(trend.low).any():
        low, high = (_descriptions.number(x) for x in (np.nanmin(trend.low), np.nanmax(trend.high)))
        facts["value" if latest["numel"] == latest["batches"] else "abs_mean"] = (
            f"between {low} and {high}"
        )
    rows = deque(history(run, subset, (steps[-_LATEST_STEPS:][0], steps[-1])), _MOST_TENSORS)
    columns = _descriptions.history_columns(rows)
    table = _table(columns, ([_text(_descriptions.CELLS[c](row)) for c in columns] for row in rows))
    return f"<div>{title}{_facts(facts)}{_chart(trend, 480, 80)}{table}</div>"


def _interest(tensor: TensorOverview) -> tuple[bool, float]:
    """A sort key: losses first, then the tensors that turned non-finite earliest."""
    first = tensor.first_nonfinite_step
    return tensor.latest["kind"] != "loss", np.inf if first is None else first


def _text(text: str) -> str:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    # A notebook would typeset what lies between two dollar signs of one element.
    return html.escape(text).replace("$", "<span>$</span>")


def _facts(facts: Mapping[str, str]) -> str:
    rows = (f"<tr><th {_LEFT}>{k}</th><td {_LEFT}>{_text(v)}</td></tr>" for k, v in facts.items())
    return f"<table>{''.join(rows)}</table>"


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""

    def line(tag: str, cells: Sequence[str]) -> str:
        first, rest = f"<{tag} {_LEFT}>{cells[0]}</{tag}>", cells[1:]
        return f"<tr>{first}{''.join(f'<{tag}>{cell}</{tag}>' for cell in rest)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', titles)}</thead><tbody>{body}</tbody></table>"


def _chart(trend: Trend, width: int, height: int) -> str:
    """A line through each cell's least and greatest value, and a red bar where it is not finite."""
    cell = width / len(trend.low)
    levels = 1 + (height - 2) * (1 - heights(np.stack([trend.low, trend.high], axis=1)))
    points = " ".join(
        f"{(at + 0.5) * cell:.1f},{y:.1f}"
        for at in np.flatnonzero(np.isfinite(trend.low))
        for y in levels[at]
    )
    bars = "".join(
        f'<rect x="{at * cell:.1f}" width="{cell:.1f}" height="{height}" fill="#d62728"/>'
        for at in np.flatnonzero(trend.nonfinite)
    )
    style = 'fill="none" stroke="#1f77b4" stroke-width="1.5" stroke-linecap="round"'
    return (
        f'<svg width="{width}" height="{height}">{bars}<polyline points="{points}" {style}/></svg>'
    )
