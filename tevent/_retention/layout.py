"""A run's files at one moment, and where a retention cuts them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tevent._retention.contents import Contents, last_steps
from tevent._retention.parts import Parts, joined
from tevent._store.format import ABANDONED, EVENTS, LIVE, EventFile, copy_time, tensor_file_writer
from tevent._store.maintenance.rewriting import may_await_its_rows
from tevent._store.read.catalog import gaps, is_unconfirmed
from tevent._store.read.roster import status_of
from tevent._store.records import RUNNING
from tevent.config._retention import Retention
from tevent.trials._fold import NEVER
from tevent.trials._run import Run

_SHORTEST_WINDOW, _MOST_WINDOWS = 128, 512
_WHOLE_SHARE, _THINNED_SHARE = 1 / 2, 1 / 4  # of the size; the rest is room to grow
_BYTES_PER_WINDOW = 600  # of one name and worker: about a dozen rows
_LEAST_USE, _LEAST_WASTE = 3 / 4, 32 << 10  # a file of tensors/ with less use is copied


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
        self._tensor_paths: dict[str, list[str]] = defaultdict(list)
        for path in tensor_sizes:
            self._tensor_paths[tensor_file_writer(path)].append(path)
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
        files = [file for files in self.files.values() for file in files if self.held[file].rows]
        spans = [np.empty((0, 3))]
        for file in files:
            weighed = np.concatenate(self.held[file].spans)
            spans.append(weighed * [1, 1, self.sizes[file] / weighed[:, 2].sum()])
        for path, own in joined(self.held[file].parts for file in files).items():
            shrinkage = min(1, self.tensor_sizes.get(path, 0) / max(own["bytes"].sum(), 1))
            spans.append(np.stack([own["step"], own["step"], own["bytes"] * shrinkage], axis=1))
        firsts, lasts, sizes = np.concatenate(spans).T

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

    def parts(self, id: str) -> Parts:
        return joined(self.held[file].parts for file in self.files[id])

    def unused_tensor_files(self, id: str, used: Parts) -> list[str]:
        """The writer's files that will not be `used`, and that it can have no more use for."""
        head, before, bound = self.run.writers[id].head, self.parts(id), "~"
        if gaps(self.files[id], head):  # rows that are missing may yet turn up
            return []
        if id in self.unfinished:
            # Its files are numbered in order, and rows still to come point at the latest ones.
            old = (path for path, own in before.items() if own["step"].min() < head.last_ended_step)
            bound = "" if head.drop_cause else max((p for p in old if not copy_time(p)), default="")
        unused = (path for path in self._tensor_paths[id] if path < bound and path not in used)
        return [path for path in unused if path in before or not may_await_its_rows(path)]

    def waste(self, used: Parts) -> dict[str, int]:
        """The files of tensors/ that are worth copying, each with about the bytes that frees."""
        sizes = {path: self.tensor_sizes.get(path, 0) for path in used}
        free = {path: size - int(used[path]["bytes"].sum()) for path, size in sizes.items()}
        return {p: n for p, n in free.items() if n > max(_LEAST_WASTE, (1 - _LEAST_USE) * sizes[p])}

    def may_move(self, id: str, paths: Iterable[str]) -> list[str]:
        """Those of the writer's files of tensors/ whose rows can all be pointed elsewhere."""
        if id in self.unfinished or gaps(self.files[id], self.run.writers[id].head):
            return []
        fixed = {
            p for file in {*self.files[id]} - {*self.settled[id]} for p in self.held[file].parts
        }
        return [path for path in paths if path not in fixed]


def window_for(layout: Layout, retention: Retention, cut: int, least: int) -> int:
    """The first power of two that gives few enough windows."""
    most = float(_MOST_WINDOWS)
    if retention.size:
        series = max(1, len(layout.run.names()) * len(layout.run.workers()))
        most = min(most, retention.size * _THINNED_SHARE / (series * _BYTES_PER_WINDOW))
    began = int(layout.run.saved_steps()[:1].sum())
    wanted = max(math.ceil((cut - began) / max(most, 1)), _SHORTEST_WINDOW, least)
    return 1 << (wanted - 1).bit_length()


def cut_for(layout: Layout, retention: Retention, is_too_large: bool) -> int:
    """The first step that is to stay whole."""
    cuts = [0]
    if retention.age:
        cuts.append(layout.first_step_since(retention.age))
    if retention.size and is_too_large:
        cuts.append(layout.first_step_within(retention.size * _WHOLE_SHARE))
    return int(min(max(cuts), layout.first_unsettled_step()))
