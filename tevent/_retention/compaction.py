"""Applies a retention to a run: once for `compact`, or again and again for a hook."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tevent._retention import parts
from tevent._retention.contents import COLUMNS, Contents
from tevent._retention.layout import Layout, cut_for, window_for
from tevent._retention.plan import Plan
from tevent._store.files.content import Overtaken
from tevent._store.files.folder import Location
from tevent._store.files.retries import jittered
from tevent._store.format import EVENTS, LIVE, TENSOR_FILE_PATH, TENSORS, EventFile
from tevent._store.maintenance.repair import is_given_up
from tevent._store.maintenance.rewriting import Rewriting
from tevent._store.parquet.event_files import read_pieces
from tevent._store.read.catalog import uncovered
from tevent._store.read.compactions import Ranges, read_compactions, union
from tevent._store.read.roster import status_of
from tevent._store.records import RUNNING, CompactionRecord
from tevent._store.write.settling import Settling
from tevent._store.write.summarising import summarise
from tevent.analysis._diagnosis.diagnosis import Diagnosis
from tevent.analysis._diagnosis.finding import Finding
from tevent.config._retention import Retention, checked_retention
from tevent.exceptions import DamagedRunError, StoreUnavailable
from tevent.trials import Trial, _descriptions, create_trial
from tevent.trials._rows import Source
from tevent.trials.trial import run_of

_AROUND = 16
"""So many saved steps stay whole on each side of a finding or a firing."""
_MOST_TRIES = 10
_CROWDED = 7 / 8  # of the size; a hook begins there, so that the run stays within it
_OVERDUE = 5 / 4  # of the age; a hook lets steps grow that old, so that it rewrites few files


@dataclass
class Compaction:
    """What `compact` did, or would do.

    Attributes:
        bytes_before: The size of the run's files.
        bytes_after: The same afterwards. A dry run estimates it.
        rows_removed: The number of rows that went.
        values_removed: The number of rows whose kept values went, with the row or alone.
        thinned_before: The first global step that is whole, with all after it.
        window: The number of steps in which each name keeps its extremes.
        whole: The earlier ranges of steps that stay whole, each with both ends included.
        replaced: The event files that were settled, rewritten or joined, relative to the run.
        removed: The files of tensors/ that went. What rows still need of them has been copied.
        left: Why the run is still above its size, if it is.
    """

    bytes_before: int
    bytes_after: int
    rows_removed: int = 0
    values_removed: int = 0
    thinned_before: int = 0
    window: int = 1
    whole: list[tuple[int, int]] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)


class Compactor:
    """Remembers what it has read, so that a later round costs little more than the new rows.

    `check` is called between pieces of work, and may raise to end a round. The run is whole then.
    """

    def __init__(
        self,
        trial: Trial,
        retention: Retention,
        compression: str | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        trial.dynamic_refresh = False
        self._trial, self._run, self._retention = trial, run_of(trial), retention
        self._reader, self._folder, self._check = self._run.reader, self._run.reader.folder, check
        self._rewriting = Rewriting(self._folder, self._reader.groups, compression)
        self._held: dict[EventFile, Contents] = {}
        self._diagnosis: tuple[int, Diagnosis] | None = None

    def compact(
        self, dry_run: bool = False, is_last: bool = True, joins: bool = False
    ) -> Compaction:
        """One round. Unless it `is_last`, it may begin before the size is reached, and may leave
        steps a little over the age. With `joins` it also joins files that lose nothing."""
        done: Compaction | None = None
        for tries in range(_MOST_TRIES):
            if not dry_run:
                self._rewriting.finish_earlier()
            self._look()
            size = self._reader.stored_bytes()
            done = done or Compaction(size, size)
            try:
                lasting = self._round(done, size, dry_run, is_last, joins)
            except (FileNotFoundError, Overtaken):  # a merge, a restart or another compaction
                time.sleep(jittered(0.05 * tries))
                continue
            if lasting > (self._retention.size or math.inf):
                done.left.append(self._excess(done))
            return done
        raise StoreUnavailable(f"the files of {self._folder.url} keep changing")

    @property
    def has_ended(self) -> bool:
        """Whether the run had, at the last round."""
        return self._run.status != RUNNING

    def _look(self) -> None:
        self._reader.refresh()
        writers, roster = self._run.writers, self._reader.roster
        self._ended = {id for id, writer in writers.items() if status_of(writer.head) != RUNNING}
        self._given_up = {id for id in writers if is_given_up(roster, id)}
        self._reader.refresh()
        self._reader.relist()

    def _round(self, done: Compaction, size: int, dry_run: bool, is_last: bool, joins: bool) -> int:
        """Returns the run's size, without what goes or shrinks once its job has moved on."""
        retention = self._retention
        is_too_large = size > (retention.size or math.inf) * (1 if is_last else _CROWDED)
        has_last_word = is_last and self._diagnosis  # earlier rounds' findings may have passed
        if not (is_too_large or retention.age or retention.value_steps or joins or has_last_word):
            return size
        earlier, paths = read_compactions(self._reader.roster)
        layout = self._layout(dry_run)
        cut = cut_for(layout, retention, is_too_large)
        if retention.age and not (is_last or is_too_large):
            is_due = layout.first_step_since(retention.age * _OVERDUE) > earlier.done_before
            cut = cut if is_due else 0
        merged = size - sum(n for file, n in layout.sizes.items() if file.folder == LIVE)
        plan, record = self._plan(layout, earlier, cut, merged, joins)

        done.thinned_before, done.window = record.thinned_before, record.window
        done.whole = [span for span in record.whole if span[0] < record.thinned_before]
        if record != earlier and not dry_run:
            paths = [self._rewriting.store_record(record, paths)]
        stretches = list(plan.stretches(joins))
        for files in stretches:
            self._check()
            if not dry_run:
                self._rewriting.replace(files, plan.apply)
            done.replaced += [file.path for file in files]
            done.rows_removed += sum(plan.changes[file].rows_removed for file in files)
            done.values_removed += sum(plan.changes[file].values_removed for file in files)
        unused, wasteful = (plan.unused, list(plan.waste)) if retention else ([], [])
        if dry_run:
            done.removed += unused + wasteful
            done.bytes_after = size - plan.saving(joins)
            return done.bytes_after

        self._remove(unused, done)
        if wasteful:
            self._remove(self._copy_values(wasteful), done)
        if record != earlier and plan.cut:
            self._rewriting.store_record(dataclasses.replace(record, done_before=plan.cut), paths)
        if not self._run.was_imported():  # its rows may lack the columns that a summary goes by
            for id in layout.files if joins or wasteful else {own[0].writer for own in stretches}:
                self._folder.writing(functools.partial(self._summarise, id))
        self._look()
        done.bytes_after = self._reader.stored_bytes()
        lasting = merged - plan.saving(joins) - plan.fixed_waste if layout.running else math.inf
        return int(min(done.bytes_after, lasting))

    def _plan(
        self, layout: Layout, earlier: CompactionRecord, cut: int, size: int, joins: bool
    ) -> tuple[Plan, CompactionRecord]:
        """Also returns the record of all that will then be missing."""
        retention, limit = self._retention, self._retention.size or math.inf
        cut = cut if cut > self._run.saved_steps()[:1].sum() else 0
        value_cuts = layout.value_cuts(cut, retention.value_steps)
        values_before = max([0, *value_cuts.values()])
        findings = self._findings() if cut or values_before or self._diagnosis else None
        whole = union([*earlier.whole, *self._around(findings or [])])

        window = window_for(layout, retention, cut, earlier.window) if cut else earlier.window
        plan = Plan(layout, earlier, cut, window, whole, value_cuts, self._check)
        # Wider windows, for as long as the run would still be crowded and they make a difference.
        while window < cut and size - plan.saving(joins) - plan.fixed_waste > limit * _CROWDED:
            wider = Plan(layout, earlier, cut, window := window * 4, whole, value_cuts, self._check)
            if wider.saving(joins) - plan.saving(joins) < limit / 32:
                break
            plan = wider

        record = earlier
        if any(change.is_needed for change in plan.changes.values()):
            record = CompactionRecord(
                thinned=union([*earlier.thinned, *uncovered((0, cut - 1), whole)]),
                window=plan.window,
                whole=whole,
                values_before=max(earlier.values_before, values_before),
                findings=earlier.findings,
                done_before=plan.first if cut else earlier.done_before,
            )
        if findings is not None:  # only those whose evidence goes
            end = max(cut, record.thinned_before) if record.thinned else 0
            stored = [dataclasses.asdict(finding) for finding in findings if finding.step < end]
            record = dataclasses.replace(record, findings=json.loads(json.dumps(stored)))
        if record != earlier:
            record = dataclasses.replace(record, attempt=self._run.newest_attempt)
        return plan, record

    def _copy_values(self, paths: list[str]) -> list[str]:
        """Copies what is still used of these files of tensors/, and points the rows at the copies.
        Returns the files that it has copied."""
        self._look()
        layout = self._layout(dry_run=False)
        copied: list[str] = []
        for id, files in layout.settled.items():
            used, moves = layout.parts(id), {}
            for path in layout.may_move(id, filter(used.__contains__, paths)):
                self._check()
                if copy := self._rewriting.copy_values(path, parts.places(used[path])):
                    moves[path] = copy
            for file in files:
                if moves.keys() & layout.held[file].parts.keys():
                    change = functools.partial(parts.moved, moves=moves)
                    self._rewriting.replace([file], change, moves_values=True)
            copied += moves
        return copied

    def _summarise(self, writer: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # whoever moved a file writes another summary
            summarise(self._folder, writer)

    def _layout(self, dry_run: bool) -> Layout:
        """Reads the files that are new. It raises if any is damaged: its rows may hold extremes, or
        point at any file of tensors/."""
        listed = {f"{TENSORS}/{name}": e.size for name, e in self._folder.list(TENSORS).items()}
        files = self._files()
        self._held = {file: self._held[file] for file in files if file in self._held}
        # Those of live/ first, since they vanish.
        for file in sorted(set(files) - self._held.keys(), key=lambda f: f.folder == EVENTS):
            self._read(file)
        sizes = {path: size for path, size in listed.items() if TENSOR_FILE_PATH.fullmatch(path)}
        return Layout(self._run, dict(self._held), sizes, self._ended, self._given_up, dry_run)

    def _files(self) -> list[EventFile]:
        return [file for id in self._run.writers for file in self._reader.files_of(id)]

    def _read(self, file: EventFile) -> None:
        self._check()
        held, source = Contents((self._retention.value_steps or 1) + 2), Source(self._reader)
        for table in read_pieces(self._folder, file, self._reader.sizes[file], COLUMNS):
            held.add(source.rows_of(table), table)
        self._held[file] = held

    def _remove(self, paths: list[str], done: Compaction) -> None:
        """Removes files of tensors/, unless a rival's replacement has won that points at them."""
        if not paths:
            return
        self._look()
        files = self._files()
        for file in files:
            if file.rewritten_as and file not in self._held:  # a writer's own need no old values
                self._read(file)
        used = {path for file in self._held.keys() & files for path in self._held[file].parts}
        self._folder.remove(unused := [path for path in paths if path not in used])
        done.removed += unused

    def _findings(self) -> list[Finding]:
        if not self._diagnosis or self._diagnosis[0] != self._run.generation:
            self._diagnosis = self._run.generation, Diagnosis(self._trial)
        self._diagnosis[1].read(self._check)
        return self._diagnosis[1].findings(is_over=self.has_ended)

    def _around(self, findings: list[Finding]) -> Ranges:
        steps = [each.step for cause in findings for each in (cause, *cause.effects)]
        steps += [firing.step for firing in self._run.firings()]
        if self._reader.firings.damage:
            raise DamagedRunError(self._reader.firings.damage[0])
        if not (steps and len(saved := self._run.saved_steps())):
            return []
        at = np.searchsorted(saved, steps)
        firsts, lasts = (saved.take(at + offset, mode="clip") for offset in (-_AROUND, _AROUND))
        return list(zip(firsts.tolist(), lasts.tolist(), strict=True))

    def _excess(self, done: Compaction) -> str:
        sizes = map(_descriptions.size, (done.bytes_after, self._retention.size or 0))
        excess = "the run takes {}, which is above the limit of {}".format(*sizes)
        going = (w for id, w in self._run.writers.items() if id not in self._ended)
        workers = _descriptions.some(sorted({writer.start.worker for writer in going}))
        return (
            f"{excess}: the newest steps, scalars, extremes, NaN and Inf, the steps around "
            "findings and firings, and abandoned steps all stay"
        ) + (f"; so does what {workers} may yet add or merge" if workers else "")


def compact(
    path: Location,
    retention: object = None,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Compaction:
    """Joins a run's small files, and bounds the run by size or age if `retention` asks for that.

    The recent past stays whole. Of older steps, each name keeps the rows with its extremes and with
    NaN or Inf. Scalars, and the steps around findings and firings, stay whole. The job may still be
    running, and this may be interrupted and repeated.

    Args:
        path: The run's path or URL.
        retention: A size such as `"10GB"`, an age such as `"7d"`, or a dict with any of `size`,
            `age` and `value_steps`. The last is the number of steps for which each tensor's
            values are kept. With None, no row and no value is removed.
        dry_run: Changes nothing, and only says what would go.
        storage_options: Options for fsspec, such as an S3 endpoint.

    Returns:
        `bytes_before` and `bytes_after`, the counts `rows_removed` and `values_removed`, the step
        `thinned_before`, and in `left` why the size could not be met.

    Raises:
        RunNotFound: There is no run at `path`.
        DamagedRunError: Some of its rows cannot be read, so nothing can safely be removed.

    Example:
        >>> every_step = tevent.SaveConfig(save_interval=1)
        >>> with tevent.Hook("runs/compacted", save_config=every_step) as hook:
        ...     for step in range(10):
        ...         hook.begin_step()
        ...         hook.save_tensor("w", np.full(8, step))
        >>> tevent.compact("runs/compacted", {"value_steps": 3}).values_removed
        7
    """
    limits = checked_retention(retention)
    trial = create_trial(path, storage_options=storage_options, timeout=0)
    roster, size = run_of(trial).reader.roster, run_of(trial).reader.stored_bytes()
    ended = {id for id, head in roster.heads.items() if status_of(head) != RUNNING}
    settling = Settling(roster, roster.folder.add, dry_run=dry_run)
    settling.settle(lambda writer: writer.start.writer in ended)
    done = Compactor(trial, limits).compact(dry_run, joins=True)
    replaced = [
        *settling.removed,
        *(path for path in done.replaced if path not in settling.published),
    ]
    return dataclasses.replace(done, bytes_before=size, replaced=list(dict.fromkeys(replaced)))
