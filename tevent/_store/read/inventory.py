"""Where a run's rows lie at one moment, for an engine that reads them later and elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from tevent._store.files.folder import RunFolder
from tevent._store.format import EVENTS_SCHEMA, EventFile
from tevent._store.parquet.event_files import read_whole
from tevent._store.read.catalog import Catalog
from tevent._store.read.misplaced import misplaced_files, narrow_files
from tevent._store.read.roster import Roster, status_of
from tevent._store.records import RUNNING
from tevent.exceptions import DamagedRunError

_SPAN_BYTES = 32 << 20
_LISTINGS = 3  # a listing that overlaps a merge may miss a file in both folders


@dataclass
class Span:
    """Rows of one writer, in whichever files hold them. Both ends are included."""

    writer: str
    first_seq: int
    last_seq: int
    size: int
    revision: int = 0
    """That of the files which held the rows. A later one may lack some of them."""


@dataclass
class Inventory:
    """A run's rows at one moment. Each row is in one of `files` or in one of `spans`."""

    files: dict[EventFile, int] = field(default_factory=dict)
    """Files to read whole, with their sizes. Only a repair, a compaction or a later restart
    removes any of them."""
    spans: list[Span] = field(default_factory=list)
    """Rows that a merge may move at any moment, or that fill only a part of a file."""
    hidden_from: dict[str, int | None] = field(default_factory=dict)
    """For every writer, the step from which a later attempt replaces it, if one does."""

    def _add_span(self, span: Span) -> None:
        last = self.spans[-1] if self.spans else None
        adjoins = last and (last.writer, last.last_seq + 1) == (span.writer, span.first_seq)
        if last and adjoins and last.revision == span.revision and last.size < _SPAN_BYTES:
            last.last_seq, last.size = span.last_seq, last.size + span.size
        else:
            self.spans.append(span)


def take_inventory(roster: Roster) -> Inventory:
    # Judged before the listing, so that a writer found dead has moved its last file.
    running = any(status_of(head) == RUNNING for head in roster.heads.values())
    inventory, catalog = Inventory(), roster.catalog()
    for id, writer in roster.writers.items():
        files = catalog.files.get(id, [])
        try:
            narrow = narrow_files(files, catalog.groups) if running else []
            moving = set(misplaced_files(writer, files, catalog.groups, narrow) if running else ())
        except FileNotFoundError:
            moving = set(files)
        inventory.hidden_from[id] = int(step) if (step := writer.hidden_from) < math.inf else None
        next_seq = 0
        for file in files:
            if not (size := catalog.sizes[file]):  # Spark would skip an empty file
                raise DamagedRunError(f"{roster.folder.url}/{file.path} is damaged: it is empty")
            if file.first_seq < next_seq or file in moving:
                first_seq = max(file.first_seq, next_seq)
                inventory._add_span(Span(id, first_seq, file.last_seq, size, file.revision))
            else:
                inventory.files[file] = size
            next_seq = file.last_seq + 1
    return inventory


def read_span(folder: RunFolder, span: Span) -> Iterator[pa.Table]:
    """Yields each row of the span once, from whichever files hold it now."""
    catalog, next_seq, listings = Catalog(folder), span.first_seq, 0
    while next_seq <= span.last_seq:
        files = catalog.files.get(span.writer, [])
        if file := next((f for f in files if f.first_seq <= next_seq <= f.last_seq), None):
            if file.revision > span.revision:
                raise DamagedRunError(
                    f"{folder.url} has been compacted since the frame was made; make it again"
                )
            wanted = (pc.field("seq") >= next_seq) & (pc.field("seq") <= span.last_seq)
            try:
                # A file is fetched whole, so it cannot vanish after its first rows.
                for table in read_whole(folder, file):
                    yield table.select(EVENTS_SCHEMA.names).filter(wanted)
            except FileNotFoundError:
                pass
            else:
                next_seq, listings = file.last_seq + 1, 0
                continue
        if listings == _LISTINGS:
            raise DamagedRunError(
                f"no file of {folder.url} holds row {next_seq} of writer {span.writer} any more"
            )
        catalog.relist()
        listings += 1
