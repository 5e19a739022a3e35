"""`tevent diff`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from tevent.cli._opening import open_snapshot
from tevent.cli._output import json_option, print_result, progress

if TYPE_CHECKING:
    from tevent.analysis import Comparison


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--rtol", type=float, help="Compare statistics, within this relative tolerance.")
@click.option("--atol", type=float, help="Compare statistics, within this absolute tolerance.")
@click.option("-r", "--regex", multiple=True, help="Only the tensors that match. Repeatable.")
@click.option("--ignore", multiple=True, help="Leave out the tensors that match. Repeatable.")
@json_option
def command(
    a: str,
    b: str,
    rtol: float | None,
    atol: float | None,
    regex: tuple[str, ...],
    ignore: tuple[str, ...],
    as_json: bool,
) -> None:
    """Find the first step and tensor at which the runs A and B differ.

    Without a tolerance, digests are compared where both runs have them. Exits with 0 if no
    difference was found, 1 if one was, and 2 if the runs could not be compared or have lost rows.
    """
    from tevent.analysis import compare_runs
    from tevent.trials._descriptions import strides
    from tevent.trials.trial import run_of

    trials = open_snapshot(a), open_snapshot(b)
    with progress("Comparing"):
        found = compare_runs(*trials, rtol=rtol, atol=atol, regex=regex or None, ignore=ignore)
    changes = {
        "config": _changes(*(trial.config for trial in trials)),
        "environment": _changes(*(_flat(trial.environment) for trial in trials)),
    }
    exact = not (found.by_statistics or found.lost)
    is_compacted = any(run_of(trial).reader.compaction().thinned for trial in trials)
    thinner = "budget or retention" if is_compacted else "budget"
    lines = [*_lines(found, rtol is not None or atol is not None, thinner)]
    for side, trial in zip("AB", trials, strict=True):
        if longest := run_of(trial).budget_strides():
            lines.append(f"The strides of {side} were {strides(longest)}.")
    for prefix, changed in zip(("config ", ""), changes.values(), strict=True):
        lines += [f"{prefix}{key}: {one} against {other}" for key, (one, other) in changed.items()]
    print_result(as_json, {**asdict(found), "exact": exact, **changes}, lines)
    raise SystemExit(1 if found.divergence else 2 if found.lost else 0)


def _changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, list[Any]]:
    pairs = {key: [a.get(key), b.get(key)] for key in sorted(a.keys() | b.keys())}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _flat(environment: Mapping[str, Any]) -> dict[str, Any]:
    """A run's environment with a key for each library, and the command as one string."""
    flat = {**environment, **environment.get("libraries", {})}
    flat.pop("libraries", None)
    if isinstance(flat.get("command"), list):
        flat["command"] = " ".join(map(str, flat["command"]))
    return flat


def _lines(found: Comparison, tolerant: bool, thinner: str) -> Iterator[str]:
    from tevent.analysis._divergence import without_digests
    from tevent.trials._descriptions import counted

    rows = counted(found.by_digest + found.by_statistics, "row")
    if divergence := found.divergence:
        yield divergence.headline
        yield from (f"  {note}" for note in divergence.notes)
        yield f"Compared {rows}, up to that step."
    elif found.lost:
        yield f"Not settled: the {rows} compared show no difference, but other rows are lost."
    elif tolerant:
        yield f"The runs agree within the tolerance in the {rows} compared."
    elif found.by_statistics:
        yield f"No difference was found in the {rows} compared."
    else:
        yield f"The runs are equal, bit for bit, in the {rows} compared."
    yield from (f"Lost in {loss}" for loss in found.lost)
    if found.by_statistics and not tolerant:
        yield without_digests(found)
    for side, number, names in (
        ("A", found.only_in_a, found.names_only_in_a),
        ("B", found.only_in_b, found.names_only_in_b),
    ):
        if number:
            never = f", with all those of {counted(len(names), 'tensor')} such as " if names else ""
            yield f"Not compared: {counted(number, 'row')} of {side}{never}{''.join(names[:1])}."
    if found.thinned:
        yield f"Of those, the other run's {thinner} left out {found.thinned:,}."
