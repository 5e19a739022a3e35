"""Which of some rows of one step came first, on any worker."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pyarrow as pa

from tevent.analysis._names import LAYER_KINDS
from tevent.config._naming import GRADIENT_KINDS, is_loss

Row = dict[str, Any]
ORDER_COLUMNS = ("worker", "attempt", "seq", "time", "name")

# What one worker does in a phase reaches the others in a later one, as averaged gradients do.
_KINDS_BY_PHASE = (
    ("parameter", "buffer"),
    LAYER_KINDS,
    ("activation_gradient",),
    ("gradient",),
    ("update", "optimizer_state"),
)
_PHASES = {kind: phase for phase, kinds in enumerate(_KINDS_BY_PHASE) for kind in kinds}


def rank_order(worker: str) -> tuple[int, str]:
    """Puts worker_2 before worker_10."""
    return len(worker), worker


def by_worker(table: pa.Table) -> dict[str, list[Row]]:
    """Each worker's rows of one step in the order of execution, with their `phase` added."""
    times = table["time"].cast(pa.int64())  # which needs no database of time zones
    rows = table.drop_columns("time").append_column("time", times).to_pylist()
    grouped = defaultdict(list)
    for row in sorted(
        rows, key=lambda row: (rank_order(row["worker"]), row["attempt"], row["seq"])
    ):
        grouped[row["worker"]].append(row)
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
