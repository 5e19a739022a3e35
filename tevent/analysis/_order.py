"""Which of some rows of one step came first, on any worker."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tevent.analysis._names import LAYER_KINDS
from tevent.config._naming import FINAL, GRADIENT_KINDS, is_loss
from tevent.trials._rows import Column, Rows, rank_order

Row = dict[str, Any]
ORDER_COLUMNS = ("step", "worker", "attempt", "seq", "time", "name", "kind")

# What one worker does in a phase reaches the others in a later one, as averaged gradients do.
_KINDS_BY_PHASE = (
    ("parameter", "buffer"),
    LAYER_KINDS,
    ("activation_gradient",),
    ("gradient",),
    ("update", "optimizer_state"),
)
_PHASES = {kind: phase for phase, kinds in enumerate(_KINDS_BY_PHASE) for kind in kinds}


def by_worker(
    rows: Rows, columns: Sequence[str], has_budget: bool, **more: Column
) -> dict[str, list[Row]]:
    """Each worker's rows of one step as dicts, in the order of execution.

    A dict has those `columns`, the `ORDER_COLUMNS`, its share of `more`, and its `phase`.
    """
    # `time` is taken as a number, which needs no database of time zones.
    stored = rows.arrow(*{*columns, *ORDER_COLUMNS} - {"time"}).to_pylist()
    added = {key: column.tolist() for key, column in {**more, "time": rows["time"]}.items()}
    grouped = defaultdict(list)
    for at in np.lexsort((rows["seq"], rows["attempt"], rows.ranks("worker", rank_order))).tolist():
        row = stored[at] | {key: column[at] for key, column in added.items()}
        grouped[row["worker"]].append(row)
    # A budget records a step's parameters late, though as they were, once its loss has gone wrong.
    for own in grouped.values() if has_budget else ():
        own.sort(key=lambda row: row["kind"] != "parameter" or row["name"].startswith(FINAL))
    return {worker: _executed(captured) for worker, captured in grouped.items()}


def _executed(rows: list[Row]) -> list[Row]:
    kinds = [row["kind"] for row in rows]
    backward = next((at for at, kind in enumerate(kinds) if kind in GRADIENT_KINDS), len(rows))
    if not {"input", "output"}.intersection(kinds[backward:]):
        # A script often logs its loss after the backward pass that began with it.
        later = sorted(rows[backward:], key=lambda row: not is_loss(row["name"], row["kind"]))
        rows = rows[:backward] + later
    phase = 0
    for row in rows:
        phase = row["phase"] = _PHASES.get(row["kind"], phase)
    return rows


def earliest(workers: dict[str, list[Row]], flag: str) -> list[Row]:
    """Of the rows whose `flag` is true, the first; then the same tensor on each other worker on
    which it is also the first, by rank.

    Clocks say little about workers that run side by side, so these are compared by how far into
    the step they had come. Time decides only between different tensors, as in a pipeline.
    """
    flagged = [rows for rows in workers.values() if any(row[flag] for row in rows)]
    shared = set.intersection(*({row["name"] for row in rows} for rows in flagged))
    firsts = []
    for rows in flagged:
        at = next(at for at, row in enumerate(rows) if row[flag])
        firsts.append(
            (rows[at]["phase"], sum(row["name"] in shared for row in rows[:at]), rows[at])
        )
    *place, first = min(firsts, key=lambda entry: (*entry[:2], entry[2]["time"]))
    return [row for *other, row in firsts if other == place and row["name"] == first["name"]]
