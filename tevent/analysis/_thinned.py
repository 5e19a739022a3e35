"""What a budget hid of a fault, and what the rows that it left still show."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tevent.analysis._order import ORDER_COLUMNS, Row, by_worker
from tevent.analysis._survey import SURVEYED_COLUMNS, Signs, Survey
from tevent.config._naming import is_loss
from tevent.trials import _descriptions
from tevent.trials._rows import Mask
from tevent.trials._run import FROZEN, Run


def unseen(runs: Sequence[Run], step: int, worker: str) -> list[str]:
    """A sentence on what the budgets left out of a step and of those just before it, if any."""
    saved = runs[0].saved_steps()
    saved = saved[(saved <= step) & (saved >= max([0, *(s for s in runs[0].seams() if s <= step)]))]
    thinned: dict[str, Mask] = {}
    for run in runs:
        for kind in (kind for kind in run.strides() if kind != FROZEN):
            thinned[kind] = run.thinned([kind], saved, worker) | thinned.get(kind, False)
    if not thinned or not len(saved):
        return []
    parts, words = [], runs[0].step_words
    if now := [kind for kind, mask in thinned.items() if mask[-1] and saved[-1] == step]:
        parts.append(f"this step's {_descriptions.kinds(now)}")
    earlier = np.logical_or.reduce(list(thinned.values()))[saved < step]
    if earlier[-1:].any():
        since = saved[np.flatnonzero(~earlier).max(initial=-1) + 1]
        parts.append(f"tensors of every earlier step from {words(int(since))} on")
    left_out = f"{runs[0].thinner().capitalize()} left out {', and '.join(parts)}"
    return [f"{left_out}, so it may have begun there."] * bool(parts)


def reblame_parameters(survey: Survey, rows: list[Row], first: Row) -> tuple[Row, str] | None:
    """If unrecorded gradients may have spoilt the parameter `first`: the row to name, and why.

    A backward pass carries a NaN to every layer that it reaches later, and clipping to all.
    """
    run, step, worker = survey.run, first["step"], first["worker"]
    if first["kind"] != "parameter" or "gradient" not in run.strides():
        return None
    names = [f"gradient/{row['name']}" for row in rows if row["kind"] == "parameter"]
    past = run.read(
        ["step", "seq", "name", "worker"], [first["name"], *names], (survey.start, step - 1)
    )
    past = past.take(past.map("worker", worker.__eq__))
    saved, finite_at = run.saved_steps(), past.named(first["name"])["step"].max(initial=-1)
    if (
        finite_at < 0
        or not run.thinned(["gradient"], saved[(saved >= finite_at) & (saved < step)], worker).any()
    ):
        return None
    past = past.sorted(past["step"], past["seq"]).last_of_each("name")
    parameters = {f"gradient/{row['name']}": row for row in rows if row["kind"] == "parameter"}
    computed = (past.text("name", at) for at in range(len(past)))
    backward = [parameters[name] for name in computed if name in parameters]
    if not (spoilt := [row for row in backward if row["blamed"]]):
        return None
    began = "non-finite as the step began, so an earlier backward pass or update is the cause"
    if len(spoilt) == len(backward) > 1:
        losses = (row for row in rows if row["blamed"] and is_loss(row["name"], row["kind"]))
        (named := next(losses, first))["of_no_layer"] = True
        return named, (
            f"All {len(spoilt)} trained parameters were {began}. No layer is to blame: a NaN from "
            "the loss, from clipping or from another worker reaches them all."
        )
    note = f"{len(spoilt)} of {len(backward)} trained parameters were {began}."
    note += " Of those, the backward pass reaches this one first"
    at = backward.index(spoilt[0])
    return spoilt[0], note + (
        f", after {backward[at - 1]['name']}, which was finite." if at else "."
    )


def sequel(survey: Survey, step: int, worker: str) -> list[str]:
    """What the next step that has outputs shows of a loss that went wrong without them."""
    run, saved = survey.run, survey.run.saved_steps()
    later = saved[(saved > step) & (saved <= survey.last)]
    if not len(full := later[~run.thinned(["parameter", "output"], later, worker)]):
        return []
    table = run.read([*ORDER_COLUMNS, *SURVEYED_COLUMNS], steps=(full[0], full[0]))
    table = table.take(table.map("name", survey.is_chosen))
    signs = Signs(table)
    rows = by_worker(table, (), True, bad=signs.nonfinite & ~signs.maybe_mask).get(worker, [])
    at = f"At {run.step_words(int(full[0]))}, the next with outputs,"

    def first_bad(*kinds: str) -> str | None:
        return next((row["name"] for row in rows if row["bad"] and row["kind"] in kinds), None)

    notes = []
    if full[0] == step + 1 and (buffer := first_bad("buffer")):
        notes.append(
            f"The first buffer that this step left non-finite is {buffer}; if the forward pass "
            "writes it, the fault lies no later than its layer."
        )
    if first_bad("parameter"):
        notes.append(f"{at} it had spread to the parameters, so no output there is to blame.")
    elif (name := first_bad("input", "output")) and any(r["kind"] == "parameter" for r in rows):
        notes.append(f"{at} the parameters were finite, and it came again, first in {name}.")
    return notes
