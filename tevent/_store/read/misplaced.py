"""Finds the event files that settling has yet to move or rewrite."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tevent._store.format import EVENTS, FORMAT_VERSION, LIVE, EventFile
from tevent._store.read.catalog import in_order
from tevent._store.read.roster import Writer
from tevent._store.read.row_groups import RowGroups
from tevent.exceptions import DamagedRunError


def misplaced_files(
    writer: Writer, files: Sequence[EventFile], groups: RowGroups
) -> list[EventFile]:
    """Those of one writer's files whose rows are yet to be moved, with those of live/ last."""
    misplaced = {
        file
        for file in files
        if file.folder == EVENTS
        and max(writer.start.format_version, file.rewritten_as) < FORMAT_VERSION
    }
    for file in sorted(files, key=lambda file: -file.last_seq):
        if file.folder == EVENTS and writer.hidden_from < math.inf:
            try:
                steps = [zone.step[1] if zone.step else math.inf for zone in groups.zones(file)]
            except DamagedRunError:
                continue
            if max(steps, default=-1) < writer.hidden_from:
                break  # a writer's steps only move forward
            misplaced.add(file)
    reached = -1
    for file in in_order(files):
        if file.folder != LIVE and file not in misplaced:
            if file.first_seq <= reached:
                misplaced.add(file)
            else:
                reached = file.last_seq
    return [*in_order(misplaced), *in_order(file for file in files if file.folder == LIVE)]
