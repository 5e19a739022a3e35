"""What compactions have removed from a run. Each stores its record before it removes anything."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevent._store import records
from tevent._store.files.folder import RunFolder
from tevent._store.format import COMPACTIONS
from tevent._store.read.roster import Roster
from tevent._store.records import CompactionRecord
from tevent.exceptions import DamagedRunError

_NAME = re.compile(r"\d{13,}-[0-9a-f]+\.json")
BLANK_RECORD = f"{COMPACTIONS}/{0:013d}-0.json"
"""An empty file that goes before a run's first record, and says that nothing has been removed."""
Ranges = list[tuple[int, int]]
"""Ranges of steps, with both ends included. They are in order, and do not touch."""


def union(ranges: Iterable[tuple[int, int]]) -> Ranges:
    joined: Ranges = []
    for first, last in sorted(ranges):
        if joined and first <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(joined[-1][1], last)
        else:
            joined.append((first, last))
    return joined


def covers(ranges: Sequence[tuple[int, int]], steps: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each step is in one of the `Ranges`."""
    edges = np.array(ranges, np.int64).reshape(-1, 2) + np.array([0, 1])
    return np.asarray(np.searchsorted(edges.ravel(), steps, "right") % 2 == 1)


def compaction_paths(folder: RunFolder) -> list[str]:
    """Oldest first."""
    return sorted(f"{COMPACTIONS}/{name}" for name in folder.list(COMPACTIONS) if _NAME.match(name))


def _until(record: CompactionRecord, end: int) -> CompactionRecord:
    """Without what it says of the steps from `end` on, which a restart has done anew."""

    def cut(ranges: Ranges) -> Ranges:
        return [(first, min(last, end - 1)) for first, last in ranges if first < end]

    def before(findings: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{**f, "effects": before(f["effects"])} for f in findings if f["step"] < end]

    return dataclasses.replace(
        record,
        thinned=cut(record.thinned),
        whole=cut(record.whole),
        values_before=min(record.values_before, end),
        findings=before(record.findings),
        done_before=min(record.done_before, end),
    )


def read_compactions(roster: Roster) -> tuple[CompactionRecord, list[str]]:
    """All the run's records as one, and their paths. Raises if they are there and none is sound.

    A record repeats the earlier ones, unless two compactions ran at once. On a store without a
    rename a kill may cut one short. That has removed nothing, not even the record before it.
    """
    folder, starts = roster.folder, [writer.start for writer in roster.writers.values()]
    while True:
        # A listing may miss both a record that goes and its successor.
        paths = compaction_paths(folder) or compaction_paths(folder)
        contents = folder.read_many(paths)
        if len(contents) == len(paths) or paths == compaction_paths(folder):
            break
    found: list[CompactionRecord] = []
    damage: list[DamagedRunError] = []
    for path in sorted(contents.keys() - {BLANK_RECORD}):
        try:
            record = records.decode(CompactionRecord, contents[path], f"{folder.url}/{path}")
        except DamagedRunError as error:
            damage.append(error)
        else:
            restarts = [start.first_step for start in starts if start.attempt > record.attempt]
            found.append(_until(record, min(restarts)) if restarts else record)
    if damage and not found and BLANK_RECORD not in contents:
        raise damage[0]
    if len(found) < 2:
        return found[0] if found else CompactionRecord(), paths
    return CompactionRecord(
        thinned=union(span for record in found for span in record.thinned),
        window=max(record.window for record in found),
        whole=union(span for record in found for span in record.whole),
        values_before=max(record.values_before for record in found),
        findings=list({(f["kind"], f["step"]): f for r in found for f in r.findings}.values()),
        done_before=found[-1].done_before,
        attempt=found[-1].attempt,
    ), paths
