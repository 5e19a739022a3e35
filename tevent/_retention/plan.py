"""Turns a retention into what to do to each file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._retention import contents, selection
from tevent._retention.contents import have_values
from tevent._retention.layout import Layout
from tevent._retention.parts import Parts, joined, parts_of
from tevent._retention.selection import Selection
from tevent._store.format import EventFile
from tevent._store.parquet.event_files import read_pieces
from tevent._store.read.compactions import Ranges
from tevent._store.records import CompactionRecord
from tevent._store.write.merger import MERGE_ROWS
from tevent.trials._rows import Mask, Rows

_FOOTER_BYTES = 7000
_LARGEST_FILE_BYTES = 128 << 20
_VALUE_COLUMNS = {"data", "blob", "blob_parts"}


@dataclass
class Change:
    """What becomes of one event file."""

    rows: int
    size: float
    """About what its rows will take, without a footer."""
    parts: Parts
    rows_removed: int = 0
    values_removed: int = 0

    @property
    def is_needed(self) -> bool:
        return bool(self.rows_removed or self.values_removed)


class Plan:
    """What is to become of each file, if the steps before `cut` are thinned. It changes nothing."""

    def __init__(
        self,
        layout: Layout,
        earlier: CompactionRecord,
        cut: int,
        window: int,
        whole: Ranges,
        value_cuts: dict[str, int],
        check: Callable[[], None],
    ) -> None:
        self._layout, self._whole, self._value_cuts = layout, whole, value_cuts
        self.cut, self.window = cut, window
        self.first = 0
        """The steps before this have been thinned with this window, and are not read again."""
        if window == earlier.window:
            done = earlier.done_before
            self.first = cut if cut <= done else done - done % window
        self._selection = Selection(layout.run, self.first, cut, window, whole)
        self._selection.choose(check)
        self.changes: dict[EventFile, Change] = {}
        for id, files in layout.files.items():
            for at, file in enumerate(files):
                check()
                self.changes[file] = self._change(file, at < len(layout.settled[id]))
        self.unused: list[str] = []
        """The files of tensors/ that no row will point at."""
        self.waste: dict[str, int] = {}
        """Those that will be mostly unused, and can be copied, each with the bytes that frees."""
        self.fixed_waste = 0
        """The unused bytes of those that cannot."""
        for id, files in layout.files.items():
            used = joined(self.changes[file].parts for file in files)
            self.unused += layout.unused_tensor_files(id, used)
            waste = layout.waste(used)
            self.waste |= {path: waste.pop(path) for path in layout.may_move(id, list(waste))}
            self.fixed_waste += sum(waste.values())

    def _change(self, file: EventFile, may_change: bool) -> Change:
        held, size = self._layout.held[file], self._layout.sizes[file]
        has_old_rows = max(held.first_step, self.first) < min(held.last_step + 1, self.cut)
        firsts = held.first_value_steps.items()
        has_old_values = any(step < self._value_cuts.get(name, 0) for name, step in firsts)
        if not (may_change and (has_old_rows or has_old_values)):
            return Change(held.rows, max(size - _FOOTER_BYTES, 0), held.parts)
        rows = values = inline_bytes = 0
        used: Parts = {}
        columns = list(dict.fromkeys([*contents.COLUMNS, *selection.COLUMNS]))
        for table in read_pieces(self._layout.run.reader.folder, file, size, columns):
            left = self.apply(table)
            rows += len(left)
            values += int(have_values(table).sum() - have_values(left).sum())
            inline_bytes += pc.sum(pc.binary_length(left["data"])).as_py() or 0
            used = joined([used, parts_of(left)])
        row_bytes = max(size - held.inline_bytes - _FOOTER_BYTES, 0) / held.rows
        return Change(rows, rows * row_bytes + inline_bytes, used, held.rows - rows, values)

    def apply(self, table: pa.Table) -> pa.Table:
        """What stays of some rows."""
        rows = self._selection.source.rows_of(table)
        loses_values = have_values(table) & self._have_old_values(rows)
        stays = self._selection.stays(rows) | (have_values(table) & ~loses_values)
        for name in _VALUE_COLUMNS.intersection(table.column_names) if loses_values.any() else ():
            column = table[name].take(pa.array(np.arange(len(table)), mask=loses_values))
            table = table.set_column(table.schema.get_field_index(name), table.field(name), column)
        return table.filter(stays)

    def _have_old_values(self, rows: Rows) -> Mask:
        cuts = rows.map("name", lambda name: self._value_cuts.get(name, 0), int)
        return np.asarray((rows["step"] < cuts) & ~self._selection.is_protected(rows))

    def stretches(self, joins_all: bool) -> Iterator[list[EventFile]]:
        """The neighbouring files that become one. `joins_all` adds those that lose nothing."""
        for files in self._layout.settled.values():
            found: list[list[EventFile]] = []
            rows = size = math.inf
            for file in (file for file in files if joins_all or self.changes[file].is_needed):
                change = self.changes[file]
                rows, size = rows + change.rows, size + change.size
                is_full = rows > MERGE_ROWS or size > _LARGEST_FILE_BYTES
                if is_full or file.first_seq != found[-1][-1].last_seq + 1:
                    found.append([])
                    rows, size = change.rows, change.size
                found[-1].append(file)
            yield from (own for own in found if len(own) > 1 or self.changes[own[0]].is_needed)

    def saving(self, joins_all: bool) -> int:
        """About how many bytes it frees."""
        layout, stretches = self._layout, list(self.stretches(joins_all))
        saved = sum(layout.sizes[f] - self.changes[f].size for files in stretches for f in files)
        freed = sum(map(layout.tensor_sizes.__getitem__, self.unused)) + sum(self.waste.values())
        return int(saved + freed - _FOOTER_BYTES * len(stretches))
