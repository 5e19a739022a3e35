"""Turns a retention into what to do to each file."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._retention import contents, selection
from tevent._retention.contents import Contents, have_values, last_steps, tensor_files
from tevent._retention.selection import Selection
from tevent._store.format import ABANDONED, EVENTS, LIVE, EventFile
from tevent._store.parquet.event_files import read_pieces
from tevent._store.read.catalog import gaps, is_unconfirmed
from tevent._store.read.compactions import Ranges
from tevent._store.read.roster import status_of
from tevent._store.records import RUNNING, CompactionRecord
from tevent._store.write.merger import MERGE_ROWS
from tevent.config._retention import Retention
from tevent.trials._fold import NEVER
from tevent.trials._rows import Mask, Rows
from tevent.trials._run import Run

SHORTEST_WINDOW, _MOST_WINDOWS = 128, 512
_WHOLE_SHARE, _THINNED_SHARE = 1 / 2, 1 / 4  # of the size; the rest is room to grow
_BYTES_PER_WINDOW = 600  # of one name and worker: about a dozen rows
_FOOTER_BYTES = 7000
_LARGEST_FILE_BYTES = 128 << 20
_VALUE_COLUMNS = ("data", "blob", "blob_parts")


@dataclass
class Change:
    """What becomes of one event file."""

    rows: int
    size: float
    """About what its rows will take, without a footer."""
    tensor_files: Mapping[str, int]
    rows_removed: int = 0
    values_removed: int = 0

    @property
    def is_needed(self) -> bool:
        return bool(self.rows_removed or self.values_removed)


class Layout:
    """A run's files at one moment, with what each holds.

    `ended` and `given_up` are the writers that were so before the files were listed. One that has
    ended since may have stored more. A `dry_run` takes the former as settled, as a real one would
    find them.
    """

    def __init__(
        self,
        run: Run,
        held: dict[EventFile, Contents],
        tensor_sizes: dict[str, int],
        ended: set[str],
        given_up: set[str],
        dry_run: bool,
    ) -> None:
        self.run, self.held, self.tensor_sizes = run, held, tensor_sizes
        self.sizes = dict(run.reader.sizes)
        self.files = {id: run.reader.files_of(id) for id in run.writers}
        self.running = {
            id for id, w in run.writers.items() if id not in ended or status_of(w.head) == RUNNING
        }
        self.unfinished = run.writers.keys() - given_up
        """The writers that may yet store rows, if only after a pause."""
        self.settled = {
            id: self._settled(id)
            if id in self.running or not dry_run
            else [file for file in files if file.folder != ABANDONED]
            for id, files in self.files.items()
        }
        """Each writer's first files, which nobody else has cause to move."""

    def _settled(self, id: str) -> list[EventFile]:
        writer = self.run.writers[id]
        live = (f.first_seq for f in self.sizes if f.writer == id and f.folder == LIVE)
        end = min(live, default=math.inf)

        def is_settled(file: EventFile) -> bool:
            is_shown = self.held[file].last_step < writer.hidden_from
            # A listing can miss a file that is being replaced. Only the head then shows a gap.
            is_known = file.first_seq <= writer.head.last_seq or not is_unconfirmed(
                file, writer.head
            )
            return file.folder == EVENTS and file.last_seq < end and is_shown and is_known

        return list(itertools.takewhile(is_settled, self.files[id]))

    def first_unsettled_step(self) -> float:
        """Thinning stops there, so that all workers' rows of a step are thinned at once."""
        steps = [self.run.first_open_step() if self.running else math.inf]
        steps += self.run.saved_steps()[-1:].tolist()  # a paused writer's files may go further
        for id in self.running:
            steps += (self.held[f].first_step for f in self.files[id][len(self.settled[id]) :])
        return min(steps)

    def first_step_within(self, size: float) -> int:
        """The earliest step from which on the run takes no more than so many bytes."""
        last_uses: dict[str, int] = defaultdict(int)
        spans = []
        for file in (file for files in self.files.values() for file in files):
            if (held := self.held[file]).rows:
                spans.append((held.first_step, held.last_step, self.sizes[file]))
            for path, step in held.tensor_files.items():
                last_uses[path] = max(last_uses[path], step)
        spans += [(step, step, self.tensor_sizes.get(path, 0)) for path, step in last_uses.items()]
        firsts, lasts, sizes = np.array(spans, float).reshape(-1, 3).T

        def fits(step: int) -> bool:
            return bool(sizes @ np.clip((lasts + 1 - step) / (lasts + 1 - firsts), 0, 1) <= size)

        return bisect.bisect_left(range(int(lasts.max(initial=0))), True, key=fits)

    def first_step_since(self, age: float) -> int:
        """The first saved step that is within so many seconds of the last."""

        def time_of(step: int) -> float:
            return float(self.run.read(["time"], steps=(step, step))["time"].max(initial=0))

        if not len(saved := self.run.saved_steps()):
            return 0
        return int(saved[bisect.bisect_left(saved, time_of(saved[-1]) - age, key=time_of)])

    def value_cuts(self, cut: int, most_steps: int | None) -> dict[str, int]:
        """For each name, the step before which its values go."""
        found: dict[str, list[np.ndarray]] = defaultdict(list)
        pins: dict[str, int] = {}
        for id, files in self.files.items():
            own, writer = defaultdict(list), self.run.writers[id]
            # Steps that are still open, or abandoned, do not count among the last.
            end = min(
                writer.hidden_from, writer.last_ended_step + 1 if id in self.unfinished else NEVER
            )
            for name, steps in (item for f in files for item in self.held[f].value_steps.items()):
                own[name].append(steps[steps < end])
            for name, parts in own.items():
                found[name].append(steps := last_steps(parts, most_steps or 1))
                if id in self.unfinished:  # it may yet point new rows at a name's latest values
                    pins[name] = min(pins.get(name, NEVER), int(steps[-1]) if len(steps) else 0)
        cuts = {}
        for name, parts in found.items():
            steps = last_steps(parts, most_steps or 1)
            by_count = int(steps[0]) if most_steps and len(steps) else 0
            cuts[name] = min(max(cut, by_count), pins.get(name, NEVER))
        return cuts


def window_for(layout: Layout, retention: Retention, cut: int, least: int) -> int:
    """The first power of two that gives few enough windows."""
    most = float(_MOST_WINDOWS)
    if retention.size:
        series = max(1, len(layout.run.names()) * len(layout.run.workers()))
        most = min(most, retention.size * _THINNED_SHARE / (series * _BYTES_PER_WINDOW))
    began = int(layout.run.saved_steps()[:1].sum())
    wanted = max(math.ceil((cut - began) / max(most, 1)), SHORTEST_WINDOW, least)
    return 1 << (wanted - 1).bit_length()


def cut_for(layout: Layout, retention: Retention, is_too_large: bool) -> int:
    """The first step that is to stay whole."""
    cuts = [0]
    if retention.age:
        cuts.append(layout.first_step_since(retention.age))
    if retention.size and is_too_large:
        cuts.append(layout.first_step_within(retention.size * _WHOLE_SHARE))
    return int(min(max(cuts), layout.first_unsettled_step()))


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
        # What was thinned with this window need not be read again, unless a restart has redone it.
        starts = (writer.start for writer in layout.run.writers.values())
        done = min(
            [earlier.done_before, *(s.first_step for s in starts if s.attempt > earlier.attempt)]
        )
        is_finished = window == earlier.window and cut <= done
        self.first = (
            cut if is_finished else done // window * window if window == earlier.window else 0
        )
        self._selection = Selection(layout.run, self.first, cut, window, whole)
        self._selection.choose(check)
        self.changes: dict[EventFile, Change] = {}
        for id, files in layout.files.items():
            for at, file in enumerate(files):
                check()
                self.changes[file] = self._change(file, at < len(layout.settled[id]))

    def _change(self, file: EventFile, may_change: bool) -> Change:
        held, size = self._layout.held[file], self._layout.sizes[file]
        has_old_rows = max(held.first_step, self.first) < min(held.last_step + 1, self.cut)
        firsts = held.first_value_steps.items()
        has_old_values = any(step < self._value_cuts.get(name, 0) for name, step in firsts)
        if not (may_change and (has_old_rows or has_old_values)):
            return Change(held.rows, max(size - _FOOTER_BYTES, 0), held.tensor_files)
        rows = values = inline_bytes = 0
        used: dict[str, int] = {}
        columns = list(dict.fromkeys([*contents.COLUMNS, *selection.COLUMNS]))
        for table in read_pieces(self._layout.run.reader.folder, file, size, columns):
            left = self.apply(table)
            rows, values = (
                rows + len(left),
                values + int(have_values(table).sum() - have_values(left).sum()),
            )
            inline_bytes += pc.sum(pc.binary_length(left["data"])).as_py() or 0
            used |= {
                path: max(step, used.get(path, 0)) for path, step in tensor_files(left).items()
            }
        row_bytes = max(size - held.inline_bytes - _FOOTER_BYTES, 0) / held.rows
        return Change(rows, rows * row_bytes + inline_bytes, used, held.rows - rows, values)

    def apply(self, table: pa.Table) -> pa.Table:
        """What stays of some rows."""
        rows = self._selection.source.rows_of(table)
        loses_values = have_values(table) & self._have_old_values(rows)
        stays = self._selection.stays(rows) | (have_values(table) & ~loses_values)
        for name in filter(
            table.column_names.__contains__, _VALUE_COLUMNS * bool(loses_values.any())
        ):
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

    def unused_tensor_files(self) -> list[str]:
        """Those that no row will point at, and no writer can have more use for."""
        layout, unused = self._layout, []
        by_writer = defaultdict(list)
        for path in layout.tensor_sizes:
            by_writer[path.partition("/")[2].partition("-")[0]].append(path)
        for id, files in layout.files.items():
            head = layout.run.writers[id].head
            if gaps(files, head):  # rows that are missing may yet turn up
                continue
            used = {path for file in files for path in self.changes[file].tensor_files}
            bound = "~"
            if id in layout.unfinished:
                # Files are numbered in order, and rows still to come point at the latest ones.
                uses = (item for file in files for item in layout.held[file].tensor_files.items())
                bound = max(
                    (path for path, step in uses if step < head.last_ended_step), default=""
                )
                bound = "" if head.drop_cause else bound
            unused += [path for path in by_writer[id] if path < bound and path not in used]
        return unused

    def saving(self, joins_all: bool) -> int:
        """About how many bytes it frees."""
        layout, stretches = self._layout, list(self.stretches(joins_all))
        saved = sum(layout.sizes[f] - self.changes[f].size for files in stretches for f in files)
        freed = sum(map(layout.tensor_sizes.__getitem__, self.unused_tensor_files()))
        return int(saved + freed - _FOOTER_BYTES * len(stretches))
