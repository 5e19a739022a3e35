"""The one way in to a trial's run, for the packages that build on `trials`.

`run_of(trial)` gives a `Run`. Unlike a `Trial`, it checks no arguments and never refreshes by
itself, so its answers agree with one another until `refresh` is called.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar, cast

import numpy as np

from tevent._modes import step_words
from tevent._store.files.folder import Location
from tevent._store.firings import Firing, firings_file, stop_file
from tevent._store.format import CAPTURE, EVENTS_SCHEMA, FROZEN, HEADS
from tevent._store.read.compactions import covers
from tevent._store.read.reader import ALL_STEPS, RunReader
from tevent._store.read.roster import Writer, status_of
from tevent._store.read.values import has_value
from tevent._store.records import FAILED, FINISHED, RUNNING, STALLED, Cost
from tevent.config import _patterns
from tevent.config._collection import Collection
from tevent.config._modes import ModeKeys
from tevent.config._patterns import checked_patterns
from tevent.exceptions import RunNotFound
from tevent.trials import _descriptions
from tevent.trials._data_sets import PointIndex
from tevent.trials._index import (
    Index,
    LayerIndex,
    NameIndex,
    Positions,
    StateIndex,
    StateRanges,
    StepIndex,
)
from tevent.trials._rows import Integers, Mask, Rows, Source, rank_order
from tevent.trials._shards import MERGED_COLUMNS

__all__ = [
    "ALL_STEPS",
    "CAPTURE",
    "FAILED",
    "FINISHED",
    "FROZEN",
    "RUNNING",
    "STALLED",
    "Firing",
    "Location",
    "Run",
    "has_value",
]

Steps = tuple[float, float]
"""A range of global steps, with both ends included."""

Patterns = str | Iterable[str] | None
_I = TypeVar("_I", bound=Index)

THINNED_KINDS = (
    *("parameter", "buffer", "input", "output"),
    *("activation_gradient", "gradient", "update", "optimizer_state"),
)
"""The kinds that a budget may record at only some steps, in the order of execution."""
_UNTHINNED_KINDS = {"scalar", "loss", CAPTURE, ""}
STRIDES = tuple(f"stride/{kind}" for kind in (*THINNED_KINDS, FROZEN))

WINDOW_ROWS = 1 << 18
_BLOCK_STEPS = 256
_RULES_COLUMNS = (
    *("step", "mode", "mode_step", "worker", "writer", "seq", "time", "name", "kind"),
    *("train_step", "layer", "layer_type", "digest", "shard", "extra", *MERGED_COLUMNS),
)


class StepState(Enum):
    """Whether a step can be read, as `Trial.has_passed_step` tells it.

    Attributes:
        UNAVAILABLE: The step was not saved, or the job ended before it.
        AVAILABLE: It was saved, and every worker has ended it.
        NOT_YET_AVAILABLE: It may still come.
    """

    UNAVAILABLE = 0
    AVAILABLE = 1
    NOT_YET_AVAILABLE = 2


class Run:
    """A snapshot of a run: its writers, steps, rows and firings. All steps are global."""

    can_wait = True
    """Whether a step may arrive while the caller sleeps."""

    def __init__(self, reader: RunReader) -> None:
        self.reader, self.url = reader, reader.folder.url
        self.follows = True
        """Whether `refresh` picks up new data. Users set it as `Trial.dynamic_refresh`."""
        self.patience = reader.folder.patience
        """A context in which reads sit out the store's outages for that many seconds."""
        self.seams = reader.roster.seams
        self.source = Source(reader)
        """Numbers the names of the rows that `rows_at` gives."""
        self.value = reader.value
        """Reads the kept values of a row that has the `VALUE_COLUMNS`."""
        self._indexes: dict[tuple[object, ...], Index] = {}
        self._indexed_for: object = None
        self._blocks: dict[str, Steps] = {}  # of each name, the steps whose positions are indexed
        self._held: set[tuple[str, int]] = set()  # names that were found, and in which generation
        self._last_rows: tuple[object, Rows] | None = None

    def refresh(self, force: bool = False) -> Run:
        """Moves the snapshot on, if the trial follows its run or `force` is given."""
        if (force or self.follows) and self.status != FINISHED:
            self.reader.refresh()
            if not self.reader.roster.heads:
                raise RunNotFound(f"the run at {self.url} has been deleted")
        return self

    def _index(self, kind: type[_I], *arguments: object) -> _I:
        """The index of that class and those arguments, brought up to the snapshot."""
        if (
            version := (self.generation, self.reader.revision, len(self.writers))
        ) != self._indexed_for:
            self._indexes, self._indexed_for = {}, version
        if (key := (kind, *arguments)) not in self._indexes:
            self._indexes[key] = kind(self.reader, *arguments)
        self._indexes[key].update()
        return cast(_I, self._indexes[key])

    # Writers

    @property
    def status(self) -> str:
        return self.reader.status

    @property
    def generation(self) -> int:
        """Goes up when a restart may have hidden rows that were visible."""
        return self.reader.generation

    @property
    def writers(self) -> dict[str, Writer]:
        """The writers by their ids, oldest attempt first."""
        return self.reader.roster.writers

    @property
    def newest_attempt(self) -> int:
        return self.reader.roster.newest_attempt

    def current_writers(self) -> list[Writer]:
        """The last writer of each rank that the newest attempt expects."""
        return [writer for writer in self.reader.roster.current() if writer]

    def dead_writers(self) -> list[Writer]:
        """The current writers that died without closing."""
        return [writer for writer in self.current_writers() if status_of(writer.head) == STALLED]

    def workers(self) -> list[str]:
        return sorted({writer.start.worker for writer in self.writers.values()})

    def error(self) -> str | None:
        """What ended a failed run."""
        return next((w.head.error for w in self.current_writers() if w.head.error), None)

    def config(self) -> dict[str, Any]:
        """The hyperparameters of the newest attempt that has any, from its first worker."""
        starts = sorted(
            (w.start for w in self.writers.values()), key=lambda s: (-s.attempt, s.rank)
        )
        return next((start.config for start in starts if start.config), {})

    def gaps(self) -> list[str]:
        """What any hook said that it could not record, each sentence once."""
        return list(dict.fromkeys(gap for w in self.writers.values() for gap in w.head.gaps))

    def costs(self) -> dict[str, dict[str, float | None]]:
        """Each worker's `Cost`, added up over those of its attempts that have one."""
        measured: dict[str, list[Cost]] = {}
        for writer in sorted(self.writers.values(), key=lambda writer: writer.start.rank):
            if writer.head.cost:
                measured.setdefault(writer.start.worker, []).append(writer.head.cost)
        return {
            worker: {name: _total([vars(cost)[name] for cost in own]) for name in vars(own[0])}
            for worker, own in measured.items()
        }

    def may_be_sharded(self) -> bool:
        """A run of one worker has no shards, so its `shard` column need not be read."""
        return any(writer.start.world_size > 1 for writer in self.writers.values())

    def was_imported(self) -> bool:
        return any("imported_from" in w.start.environment for w in self.writers.values())

    def collections(self) -> dict[str, Collection]:
        """The collections as last configured. Each selects what it did on any worker or attempt."""
        merged: dict[str, Collection] = {}
        for collection in map(Collection.from_dict, self.reader.collections()):
            if earlier := merged.get(collection.name):
                collection.include(earlier.include_regex)
                collection.tensor_names.update(earlier.tensor_names)
            merged[collection.name] = collection
        return merged

    def includes(self, *collections: str | None) -> bool:
        """Whether the job was told to save one of these collections."""
        return any(c["name"] in collections and c.get("active") for c in self.reader.collections())

    # Steps

    @property
    def steps(self) -> StepIndex:
        return self._index(StepIndex)

    @property
    def points(self) -> PointIndex:
        return self._index(PointIndex, self.steps)

    def saved_steps(self, mode: ModeKeys = ModeKeys.GLOBAL) -> Integers:
        """The steps of that mode that hold a row, whether they have ended or not."""
        return self.steps.of_mode(mode)[1]

    def step_words(self, step: int) -> str:
        """`step 12`, or `train step 12 (global step 30)` where the two differ."""
        train_step = self.steps.train_step(step)
        return self.steps_words([step]) if train_step is None else step_words(step, train_step)

    def steps_words(self, steps: Sequence[int]) -> str:
        """As `step_words`, for the first few of several steps. Unsaved ones have no train step."""
        listed, trained = _descriptions.steps(steps), self.steps.train_steps(np.array(steps))
        if not self.steps.has_train_steps or trained.tolist() == list(steps):
            return listed
        if (trained < 0).any():
            return f"global {listed}" if self._counts_differ() else listed
        return f"train {_descriptions.steps(trained.tolist())} (global {listed})"

    def _counts_differ(self) -> bool:
        """Whether the job has taken other steps than one for each training iteration."""
        writers = self.current_writers()
        return any(w.mode_steps.get("train_step") != w.last_ended_step + 1 for w in writers)

    def are_complete(self, steps: Integers) -> Mask:
        """Whether every worker has ended each of these steps."""
        complete = np.ones(len(steps), bool)
        for begin, end in self.reader.roster.incomplete_ranges():
            complete &= (steps < begin) | (steps >= end)
        return complete

    def complete_steps(self, mode: ModeKeys) -> Integers:
        """The saved steps that every worker has ended, by the mode's own numbers."""
        steps, global_steps = self.steps.of_mode(mode)
        return steps[self.are_complete(global_steps)]

    def global_steps(self, step: int, mode: ModeKeys) -> Integers:
        """The saved steps that the mode gives this number, in order. A restart may repeat one."""
        own, saved = self.steps.of_mode(mode)
        if mode is ModeKeys.GLOBAL:  # a custom rule asks at every step
            return saved[np.searchsorted(saved, step) : np.searchsorted(saved, step, "right")]
        return np.asarray(saved[own == step])

    def state_of(self, step: int, mode: ModeKeys) -> StepState:
        """Whether a step, as the mode counts it, can be read now, never, or perhaps later."""
        if self.are_complete(self.global_steps(step, mode)).any():
            return StepState.AVAILABLE
        if self.status != RUNNING or (self.complete_steps(mode) > step).any():
            return StepState.UNAVAILABLE
        return StepState.NOT_YET_AVAILABLE

    def first_open_step(self) -> float:
        """The first step that some current worker has yet to end."""
        return self.reader.roster.incomplete_ranges()[0][0]

    def last_step(self) -> int:
        """The last step that the job is known to have ended, saved or not; or -1."""
        ended = max((writer.last_ended_step for writer in self.current_writers()), default=-1)
        return int(min(ended, self.reader.steps[1]))

    # States, and what a budget or a compaction left out

    def states(self, names: tuple[str, ...] | None = None) -> StateIndex:
        return self._index(StateIndex, names)

    def was_frozen(self, name: str | None = None) -> bool:
        """Whether this parameter, or any, was not trainable at some step."""
        ranges = self._index(StateRanges).ranges
        keys = [f"trainable/{name}"] if name else (k for k in ranges if k.startswith("trainable/"))
        return any(ranges.get(key, (1, 1))[0] == 0 for key in keys)

    def strides(self) -> dict[str, int]:
        """As `budget_strides`, where a compaction's window counts as a stride too."""
        found = self.budget_strides()
        if (record := self.reader.compaction()).thinned:
            for kind in sorted(self._index(NameIndex).kinds - _UNTHINNED_KINDS):
                found[kind] = max(found.get(kind, 1), record.window)
        return found

    def budget_strides(self) -> dict[str, int]:
        """The longest stride of each kind that the run holds, and that was ever thinned."""
        ranges, found = self._index(StateRanges).ranges, {}
        for kind in (*THINNED_KINDS, FROZEN):
            if (longest := int(ranges.get(f"stride/{kind}", (1, 1))[1])) > 1 and (
                self.was_frozen() if kind == FROZEN else kind in self._index(NameIndex).kinds
            ):
                found[kind] = longest
        return found

    def thinned(self, kinds: Iterable[str], steps: Integers, worker: str | None = None) -> Mask:
        """Whether the budget, or a compaction, left any of these kinds out of each saved step, on
        that worker or any.

        Strides are powers of two, so the longest decides. A row that is there counts regardless.
        """
        kinds = set(kinds)
        found = self.compacted(steps) & bool(kinds - _UNTHINNED_KINDS)
        if self.budget_strides():
            states = self.states(STRIDES)
            modes, mode_steps, _ = self.steps.places(steps)
            for kind in kinds:
                strides = np.fmax(states.at(f"stride/{kind}", steps, modes, worker), 1)
                found |= mode_steps % strides > 0
        return found

    def compacted(self, steps: Integers) -> Mask:
        """Whether a compaction has thinned each step. It spares the multiples of its window."""
        found = covers((record := self.reader.compaction()).thinned, steps)
        if found.any():
            found[found] = self.steps.places(steps[found])[1] % record.window > 0
        return found

    def compacted_findings(self) -> list[dict[str, Any]]:
        """What the diagnosis found before a compaction thinned the steps that showed it."""
        first, last = self.reader.steps
        return [f for f in self.reader.compaction().findings if first <= f["step"] <= last]

    def thinner(self) -> str:
        """What has left rows out, for messages."""
        causes = (
            "the budget" * bool(self.budget_strides()),
            "retention" * bool(self.reader.compaction().thinned),
        )
        return " or ".join(filter(None, causes)) or "the budget"

    def thinned_out(self, rows: Rows) -> Mask:
        """For rows that this run lacks, wholly or in part: whether its budget explains that."""
        found = np.zeros(len(rows), bool)
        for kind in self.strides():
            own = rows.of_kind("parameter" if kind == FROZEN else kind)
            if kind == FROZEN:
                own &= rows.map("name", self.was_frozen)
            found[own] |= self.thinned([kind], rows["step"][own])
        return found

    def without_thinned_shards(self, rows: Rows) -> Rows:
        """Leaves out the shards of a tensor whose other shards a longer stride passed over."""
        if len(self.workers()) < 2 or not rows["part"].any() or not self.strides():
            return rows
        partial, count = rows.lacking_shards(), len(rows.source.names)
        partial = partial.take(self.thinned_out(partial))
        own, unknown = (some["step"] * count + some["name"] for some in (rows, partial))
        return rows.take(~np.isin(own, unknown))

    # Rows

    def row_count(self) -> int:
        """How many rows were written, hidden ones included."""
        return sum(last_seq + 1 for last_seq in self.reader.visible.values())

    def scan(
        self,
        columns: Sequence[str],
        names: Sequence[str] | None = None,
        steps: Steps = ALL_STEPS,
        source: Source | None = None,
        after: Mapping[str, int] | None = None,
    ) -> Iterator[Rows]:
        """The matching rows, in pieces of bounded size and in no set order.

        Give two scans one `source` if their strings must have the same numbers.
        """
        tables = self.reader.scan(list(dict.fromkeys(columns)), names, steps, after)
        return map((source or Source(self.reader)).rows_of, tables)

    def read(
        self,
        columns: Sequence[str],
        names: Sequence[str] | None = None,
        steps: Steps = ALL_STEPS,
        after: Mapping[str, int] | None = None,
    ) -> Rows:
        """What `scan` gives, in one piece.

        If `after` is an earlier `reader.visible`, only the rows that have come since are read.
        """
        table = self.reader.table(list(dict.fromkeys(columns)), names, steps, after)
        return Source(self.reader).rows_of(table)

    def rows_at(self, steps: list[int]) -> Rows:
        """All rows of these ascending steps, by step, worker and order of capture.

        The last answer is kept, so that all the rules on a trial share one read.
        """
        key = list(steps), self.generation, dict(self.reader.visible)
        if self._last_rows is None or self._last_rows[0] != key:
            self._last_rows = None  # so that two chunks are never held
            self._last_rows = key, self._read_in_order(steps)
        return self._last_rows[1]

    def _read_in_order(self, steps: list[int]) -> Rows:
        bounds = (steps[0], steps[-1]) if steps else (0, -1)
        rows = self.source.rows_of(self.reader.table(_RULES_COLUMNS, steps=bounds))
        seqs, ranks = rows["seq"], []
        if len(self.writers) > 1:
            ranks.append(rows.ranks("worker", rank_order))
        elif len(steps) == 1 and (seqs[1:] > seqs[:-1]).all():  # as inside training
            return rows
        rows = rows.sorted(rows["step"], *ranks, seqs)
        return rows.take(np.isin(rows["step"], steps))

    def names(self) -> set[str]:
        return self._index(NameIndex).names

    def layers(self) -> dict[str, tuple[str | None, str]]:
        """The `layer` and `layer_type` of each name that has them."""
        return self._index(LayerIndex).layers

    def holds(self, name: str) -> bool:
        """Whether a row has this name. Unlike `names`, it reads no further than the first."""
        if (name, self.generation) not in self._held and self.reader.holds(name):
            self._held.add((name, self.generation))
        return (name, self.generation) in self._held

    def positions(self, name: str) -> Positions:
        """An index for looking up single rows of one tensor."""
        return self._index(Positions, name, ALL_STEPS)

    def positions_near(self, name: str, step: int, mode: ModeKeys) -> Positions:
        """As `positions`, for one step. In a long run it covers only a block of steps."""
        # Workers may give one mode's step different global steps.
        is_plain = mode is ModeKeys.GLOBAL or len(self.workers()) == 1
        if (
            is_plain
            and self.reader.summaries()
            and (Positions, name, ALL_STEPS) not in self._indexes
        ):
            saved = [step] if mode is ModeKeys.GLOBAL else self.global_steps(step, mode).tolist()
            if len(saved) == 1:
                block = (first := saved[0] - saved[0] % _BLOCK_STEPS), first + _BLOCK_STEPS - 1
                if (earlier := self._blocks.get(name)) != block:
                    self._indexes.pop((Positions, name, earlier), None)
                self._blocks[name] = block
                return self._index(Positions, name, block)
        return self.positions(name)

    def lost_rows(self, thorough: bool = False) -> list[str]:
        """A sentence for each thing that was dropped, is missing or could not be read.

        Damage inside a file shows only once it is read, so `thorough` first reads every column.
        """
        for _ in self.reader.scan(EVENTS_SCHEMA.names) if thorough else ():
            pass
        return self.reader.losses

    # What rules leave in a run

    def firings(self) -> list[Firing]:
        first, last = self.reader.steps
        return [f for f in self.reader.firings.visible() if first <= max(f.step, 0) <= last]

    def store_firings(self, firings: Sequence[Firing]) -> None:
        if firings:
            self._add_file(*firings_file(self.newest_attempt, firings))

    def request_stop(self, reason: str) -> None:
        """Asks the attempt of this snapshot to stop, so that the request cannot hit a restart."""
        if self.status not in (FINISHED, FAILED):
            self._add_file(*stop_file(self.reader.folder, self.newest_attempt, reason))

    def _add_file(self, path: str, content: bytes) -> None:
        if not self.reader.folder.list(HEADS):
            raise RunNotFound(f"the run at {self.url} has been deleted")
        self.reader.folder.add(path, content)


def _total(seconds: list[Any]) -> float | None:
    return None if None in seconds else round(sum(seconds), 6)


def chooser(regex: Patterns = None, ignore: Patterns = None) -> Callable[[str], bool]:
    """A test of whether a name matches one of `regex`, if that is given, and none of `ignore`."""
    wanted = _patterns.Patterns(checked_patterns("" if regex is None else regex))
    unwanted = _patterns.Patterns(checked_patterns([] if ignore is None else ignore))
    return functools.cache(lambda name: wanted.match(name) and not unwanted.match(name))


@dataclass(frozen=True)
class Subset:
    """A choice among a run's rows. None and GLOBAL mean all."""

    names: Sequence[str] | None = None
    mode: ModeKeys = ModeKeys.GLOBAL
    worker: str | None = None

    @property
    def step_column(self) -> str:
        """The column that counts steps as the mode does."""
        return "step" if self.mode is ModeKeys.GLOBAL else "mode_step"

    def scan(
        self, run: Run, columns: Sequence[str], steps: Steps = ALL_STEPS, **options: Any
    ) -> Iterator[Rows]:
        """`options` are those of `Run.scan`."""
        needed = [*columns, *self._required()]
        return map(self._chosen, run.scan(needed, self.names, steps, **options))

    def read(self, run: Run, columns: Sequence[str], steps: Steps = ALL_STEPS) -> Rows:
        return self._chosen(run.read([*columns, *self._required()], self.names, steps))

    def _required(self) -> dict[str, str]:
        mode = None if self.mode is ModeKeys.GLOBAL else self.mode.name
        return {column: text for column, text in (("mode", mode), ("worker", self.worker)) if text}

    def _chosen(self, rows: Rows) -> Rows:
        for column, text in self._required().items():
            rows = rows.take(rows.map(column, text.__eq__))
        return rows


def step_windows(
    runs: Sequence[Run], names: Sequence[str] | None = None, steps: Steps = ALL_STEPS
) -> Iterator[Steps]:
    """Ranges of whole steps, in order, in which the runs together hold about WINDOW_ROWS rows."""
    sizes: Counter[int] = Counter()
    for rows in (rows for run in runs for rows in run.scan(["step"], names, steps)):
        distinct, counts = np.unique(rows["step"], return_counts=True)
        sizes.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
    first, held = steps[0], 0
    for step in sorted(sizes):
        held += sizes[step]
        if held >= WINDOW_ROWS:
            yield first, step
            first, held = step + 1, 0
    if held:
        yield first, max(sizes)
