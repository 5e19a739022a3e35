"""What a trial keeps in memory of a run. Each index reads only the rows that are new to it.

An index is valid until a writer joins the run, a restart hides rows or a compaction removes some.
`Run` then builds a new one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tevent._store.format import STATE
from tevent._store.read.reader import RunReader
from tevent._store.read.summaries import Summary, greatest_of_each, seqs_after
from tevent.config._modes import ModeKeys
from tevent.trials._fold import Fold
from tevent.trials._rows import MODES, Column, Integers, Source

_MODE_NAMES = [mode.name for mode in MODES]


def _codes(column: pa.ChunkedArray, labels: Sequence[str]) -> Integers:
    codes = pc.index_in(column, pa.array(labels, pa.string()))
    return np.asarray(codes.fill_null(0).to_numpy(), np.int64)


class _OnePerStep:
    """Columns of integers, of which the first is the step. They hold one row for each step."""

    def __init__(self, width: int) -> None:
        self.columns = self._room = np.empty((width, 0), np.int64)

    def merge(self, pieces: Iterable[Integers]) -> None:
        """Keeps the greatest row of each step, in order of the steps.

        Spare room makes appending cheap. Any other change is made in a copy, since callers may
        hold views of the columns.
        """
        known, new = self.columns, [greatest_of_each(piece) for piece in pieces if piece.size]
        if not new:
            return
        start = np.searchsorted(known[0], min(piece[0, 0] for piece in new))
        tail = greatest_of_each(np.hstack([known[:, start:], *new]))
        end = start + tail.shape[1]
        if start < known.shape[1] or end > self._room.shape[1]:
            self._room = np.empty((len(known), end + start // 2), np.int64)
            self._room[:, :start] = known[:, :start]
        self._room[:, start:end] = tail
        self.columns = self._room[:, :end]

    def row_at(self, step: int) -> list[int] | None:
        at = np.searchsorted(steps := self.columns[0], step)
        return self.columns[:, at].tolist() if at < len(steps) and steps[at] == step else None


class Index:
    """Follows a reader, and hands each visible row to `_add_rows` once."""

    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._seen: dict[str, int] = {}

    def update(self) -> None:
        if (visible := self._reader.visible) is not self._seen:
            self._add_rows(after=self._seen or seqs_after(self._add_summaries()))
            self._seen = visible

    def _add_summaries(self) -> Mapping[str, Summary]:
        """Takes what it can from summaries, in place of their rows, and returns those."""
        return {}

    def _add_rows(self, after: Mapping[str, int]) -> None:
        raise NotImplementedError


class NameIndex(Index):
    """The names and the kinds that hold any row."""

    def __init__(self, reader: RunReader) -> None:
        super().__init__(reader)
        self.names: set[str] = set()
        self.kinds: set[str] = set()

    def _add_summaries(self) -> Mapping[str, Summary]:
        for summary in (summaries := self._reader.labelled()).values():
            for name, kind, _ in summary.labels or ():
                if kind != STATE:
                    self.names.add(name)
                    self.kinds.add(kind)
        return summaries

    def _add_rows(self, after: Mapping[str, int]) -> None:
        for table in self._reader.scan(["name", "kind"], after=after):
            self.names.update(table["name"].unique().to_pylist())
            self.kinds.update(table["kind"].unique().to_pylist())


class StateIndex(Index):
    """The state rows of these names, or of all."""

    def __init__(self, reader: RunReader, names: Sequence[str] | None) -> None:
        super().__init__(reader)
        self._names = names
        self.histories: dict[str, dict[tuple[str, int], Column]] = {}
        """By name, then by writer and mode: the global steps in order, above their values."""

    def _add_rows(self, after: Mapping[str, int]) -> None:
        columns = "name", "writer", "mode", "step", "max"
        for table in self._reader.scan(columns, self._names, after=after, states=True):
            rows = Source(self._reader).rows_of(table)
            group, last = rows.groups("name", "writer", "mode")
            order, ends = np.argsort(group), np.cumsum(np.bincount(group))
            parts = np.hsplit(np.stack([rows["step"], rows["max"]])[:, order], ends)
            for at, new in zip(last.tolist(), parts, strict=False):
                own = self.histories.setdefault(rows.text("name", at), {})
                key = rows.text("writer", at), int(rows["mode"][at])
                both = np.hstack([own.get(key, new[:, :0]), new])
                own[key] = both[:, np.argsort(both[0])]

    def at(self, name: str, steps: Integers, modes: Integers, worker: str | None) -> Column:
        """The value that holds at each global step, the greatest of any worker's; or NaN."""
        found = np.full(len(steps), np.nan)
        for (id, mode), (since, values) in self.histories.get(name, {}).items():
            writer = self._reader.roster.writers[id]
            if worker in (None, writer.start.worker):
                at = np.searchsorted(since, steps, "right") - 1
                holds = (at >= 0) & (modes == mode) & (steps < writer.hidden_from)
                np.fmax(found, values[at], out=found, where=holds)
        return found


class StateRanges(Index):
    """The least and greatest value that each state has had."""

    def __init__(self, reader: RunReader) -> None:
        super().__init__(reader)
        self.ranges: dict[str, tuple[float, float]] = {}

    def _add(self, names: Sequence[str], codes: Integers, lows: Column, highs: Column) -> None:
        low, high = Fold(np.fmin, np.nan), Fold(np.fmax, np.nan)
        low.add(codes, lows)
        high.add(codes, highs)
        for code in np.flatnonzero(~np.isnan(low.results)).tolist():
            least, greatest = self.ranges.get(names[code], (math.inf, -math.inf))
            self.ranges[names[code]] = (
                min(least, low.results[code]),
                max(greatest, high.results[code]),
            )

    def _add_summaries(self) -> Mapping[str, Summary]:
        for summary in (summaries := self._reader.labelled()).values():
            names, kinds, _ = zip(*summary.labels or (), strict=True)
            if STATE in kinds:
                cells = (cells := summary.unpacked_cells())[
                    (np.array(kinds) == STATE)[cells["label"]]
                ]
                self._add(names, cells["label"], cells["low"], cells["high"])
        return summaries

    def _add_rows(self, after: Mapping[str, int]) -> None:
        for table in self._reader.scan(["name", "max"], after=after, states=True):
            codes = (rows := Source(self._reader).rows_of(table))["name"]
            self._add(rows.source.names, codes, rows["max"], rows["max"])


class LayerIndex(Index):
    """Each name's layer and that layer's class, from the last of its rows that has a class."""

    def __init__(self, reader: RunReader) -> None:
        super().__init__(reader)
        self.layers: dict[str, tuple[str | None, str]] = {}
        self._steps: dict[str, int] = {}

    def _add_rows(self, after: Mapping[str, int]) -> None:
        for table in self._reader.scan(["name", "step", "layer", "layer_type"], after=after):
            rows = Source(self._reader).rows_of(table.filter(table["layer_type"].is_valid()))
            for row in rows.sorted(rows["step"]).last_of_each("name").arrow().to_pylist():
                if row["step"] >= self._steps.get(name := row["name"], 0):
                    self._steps[name] = row["step"]
                    self.layers[name] = row["layer"], row["layer_type"]


class StepIndex(Index):
    """The global steps that hold any row, each with its mode, its number in that mode, and its
    `train_step`."""

    def __init__(self, reader: RunReader) -> None:
        super().__init__(reader)
        self._known = _OnePerStep(width=4)
        self._of_mode: dict[ModeKeys, tuple[Integers, Integers]] = {}

    def _add_summaries(self) -> Mapping[str, Summary]:
        first, last = self._reader.steps
        for summary in (summaries := self._reader.summaries()).values():
            places = greatest_of_each(summary.places())
            self._known.merge([places[:, slice(*np.searchsorted(places[0], [first, last + 1]))]])
        return summaries

    def _add_rows(self, after: Mapping[str, int]) -> None:
        self._of_mode = {}
        columns = "step", "mode", "mode_step", "train_step"
        pieces = map(Source(self._reader).rows_of, self._reader.scan(columns, after=after))
        self._known.merge(np.stack([rows[column] for column in columns]) for rows in pieces)

    def of_mode(self, mode: ModeKeys) -> tuple[Integers, Integers]:
        """The mode's own step numbers, and the global ones beside them."""
        steps, modes, mode_steps, _ = self._known.columns
        if mode is ModeKeys.GLOBAL:
            return steps, steps
        if mode not in self._of_mode:
            chosen = modes == MODES.index(mode)
            self._of_mode[mode] = mode_steps[chosen], steps[chosen]
        return self._of_mode[mode]

    def modes(self) -> list[ModeKeys]:
        return [MODES[code] for code in np.flatnonzero(np.bincount(self._known.columns[1])) if code]

    def mode_and_step(self, step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        row = self._known.row_at(step)
        return (MODES[row[1]], row[2]) if row else (None, None)

    @property
    def has_train_steps(self) -> bool:
        """Whether every step has one. Those of format 1, and of smdebug, have none."""
        return bool((self._known.columns[3] >= 0).all())

    def train_step(self, step: int) -> int | None:
        row = self._known.row_at(step)
        return row[3] if row and row[3] >= 0 else None

    def train_steps(self, steps: Integers) -> Integers:
        """That of each global step, or -1 if it was not saved or has none."""
        return np.asarray(self.places(steps)[2])

    def places(self, steps: Integers) -> Integers:
        """The modes, mode steps and train steps of global steps; -1 for those not saved."""
        if not (known := self._known.columns).size:
            return np.full((3, len(steps)), -1)
        found = known[:, np.minimum(np.searchsorted(known[0], steps), known.shape[1] - 1)]
        return np.where(found[0] == steps, found[1:], -1)

    def stretches(self) -> tuple[Integers, Integers]:
        """Cuts the saved steps wherever the mode or `train_step` changes.

        For each stretch it gives the latest global step that surely came before it, saved or not,
        and its own last saved step.
        """
        saved, modes, mode_steps, train_steps = self._known.columns
        is_last = np.diff([modes, train_steps], append=-2).any(axis=0) | (train_steps < 0)
        before = saved.copy()
        for mode in np.unique(modes):  # unsaved steps of the mode may belong to the stretch
            before[modes == mode] -= np.diff(mode_steps[modes == mode], prepend=-1)
        return before[np.roll(is_last, 1)], saved[is_last]


class Position(NamedTuple):
    """Where one row lies. `step` is global."""

    writer: str
    seq: int
    step: int


class Positions(Index):
    """Which row of one tensor answers at each step of a mode.

    That is the worker's last row. Without a worker, it is the last row of the first worker in
    alphabetical order that has one. It covers only the global `steps`.
    """

    def __init__(self, reader: RunReader, name: str, steps: tuple[float, float]) -> None:
        super().__init__(reader)
        self._name, self._steps = name, steps
        # A later writer in this list wins. One worker's writers stay in the order of attempts.
        writers = reader.roster.writers
        self._writers = sorted(writers, key=lambda id: writers[id].start.worker, reverse=True)
        self._workers = np.array([writers[id].start.worker for id in self._writers], object)
        self._pieces = [np.empty((5, 0), np.int64)]
        self._answers: dict[tuple[ModeKeys, str | None], _OnePerStep] = {}
        self._firsts = _OnePerStep(width=2)
        """For each step and writer, as one number, the negated `seq` of the first row."""

    def _add_rows(self, after: Mapping[str, int]) -> None:
        columns = "step", "mode_step", "seq", "mode", "writer"
        tables = self._reader.scan(columns, [self._name], self._steps, after)
        pieces = list(map(self._numbers, tables))
        self._pieces += pieces
        self._firsts.merge(np.stack([p[0] * len(self._writers) + p[4], -p[2]]) for p in pieces)
        for key, answers in self._answers.items():
            answers.merge(self._chosen(piece, *key) for piece in pieces)

    def _numbers(self, table: pa.Table) -> Integers:
        codes = _codes(table["mode"], _MODE_NAMES), _codes(table["writer"], self._writers)
        return np.stack([table["step"], table["mode_step"], table["seq"], *codes])

    def _chosen(self, piece: Integers, mode: ModeKeys, worker: str | None) -> Integers:
        """The rows of that mode and worker, as the mode's step and the fields of `Position`."""
        if worker is not None:
            piece = piece[:, (self._workers == worker)[piece[4]]]
        steps, mode_steps, seqs, modes, writers = piece
        if mode is ModeKeys.GLOBAL:
            return np.stack([steps, writers, seqs, steps])
        return np.stack([mode_steps, writers, seqs, steps])[:, modes == MODES.index(mode)]

    def _answers_of(self, mode: ModeKeys, worker: str | None) -> _OnePerStep:
        if (mode, worker) not in self._answers:
            answers = self._answers[mode, worker] = _OnePerStep(width=4)
            answers.merge([self._chosen(np.hstack(self._pieces), mode, worker)])
        return self._answers[mode, worker]

    def steps(self, mode: ModeKeys, worker: str | None = None) -> tuple[Integers, Integers]:
        """The mode's own step numbers, and the global ones beside them."""
        columns = self._answers_of(mode, worker).columns
        return columns[0], columns[3]

    def find(self, step: int, mode: ModeKeys, worker: str | None = None) -> Position | None:
        row = self._answers_of(mode, worker).row_at(step)
        return Position(self._writers[row[1]], row[2], row[3]) if row else None

    def is_repeat(self, position: Position) -> bool:
        """Whether the same writer has an earlier row at that step."""
        key = position.step * len(self._writers) + self._writers.index(position.writer)
        return self._firsts.row_at(key) != [key, -position.seq]

    def peers(self, position: Position) -> dict[str, Position]:
        """The last row of each worker at the step of this row, in alphabetical order."""
        found = {w: self.find(position.step, ModeKeys.GLOBAL, w) for w in self._workers[::-1]}
        return {worker: peer for worker, peer in found.items() if peer}
