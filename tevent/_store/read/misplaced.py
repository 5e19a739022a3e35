"""Finds the event files that settling has yet to move or rewrite."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence

from tevent._store.format import EVENTS, EVENTS_SCHEMA, FORMAT_VERSION, LIVE, EventFile
from tevent._store.read.catalog import in_order
from tevent._store.read.roster import Writer
from tevent._store.read.row_groups import RowGroups
from tevent.exceptions import DamagedRunError

_COLUMNS = set(EVENTS_SCHEMA.names)


def _last_files(
    files: Sequence[EventFile], holds: Callable[[EventFile], bool | None]
) -> list[EventFile]:
    """The longest run of files at the end of events/ for which `holds`. Damaged ones stay put, and
    so do those for which it gives None."""
    found = []
    for file in sorted((f for f in files if f.folder == EVENTS), key=lambda f: -f.last_seq):
        with contextlib.suppress(DamagedRunError):
            if (answer := holds(file)) is False:
                break
            found += [file] if answer else []
    return found


def narrow_files(files: Sequence[EventFile], groups: RowGroups) -> list[EventFile]:
    """Those of one writer's files in events/ that lack some of today's columns.

    Settling widens a writer's files from first to last, so a sound run costs one footer.
    """

    def is_narrow(file: EventFile) -> bool:
        return file.widened_to < len(EVENTS_SCHEMA) and not {*groups.schema(file).names} >= _COLUMNS

    return _last_files(files, is_narrow)


def misplaced_files(
    writer: Writer, files: Sequence[EventFile], groups: RowGroups, also: Iterable[EventFile] = ()
) -> list[EventFile]:
    """Those of one writer's files that are in live/ or in format 1, hold abandoned rows in
    events/, repeat another file's rows, or are in `also`. Those of live/ come last."""

    def has_abandoned_rows(file: EventFile) -> bool | None:
        steps = [zone.step[1] if zone.step else math.inf for zone in groups.zones(file)]
        return max(steps) >= writer.hidden_from if steps else None

    misplaced = set(also) | {
        file
        for file in files
        if file.folder == EVENTS
        and max(writer.start.format_version, file.rewritten_as) < FORMAT_VERSION
    }
    if writer.hidden_from < math.inf:  # a writer's steps only move forward
        misplaced.update(_last_files(files, has_abandoned_rows))
    reached = -1
    for file in in_order(files):
        if file.folder != LIVE and file not in misplaced:
            if file.first_seq <= reached:
                misplaced.add(file)
            else:
                reached = file.last_seq
    return [*in_order(misplaced), *in_order(file for file in files if file.folder == LIVE)]
