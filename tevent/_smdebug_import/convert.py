"""Turns an smdebug folder into a run."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tevent._smdebug_import.collections import Collections
from tevent._smdebug_import.layout import Layout, WorkerFiles
from tevent._smdebug_import.steps import Step
from tevent._store.files.folder import Location, RunFolder
from tevent._store.records import FAILED
from tevent._store.write.imported import ImportedRun, ImportedWorker
from tevent.exceptions import SMDebugValueError


@dataclass
class Outcome:
    has_end_marker: bool
    workers: dict[str, str] = field(default_factory=dict)
    """From each worker's name in smdebug to its name in the run."""
    steps: int = 0
    rows: int = 0
    rows_with_values: int = 0
    problems: list[str] = field(default_factory=list)


def convert(
    source: Location, destination: Location, advance: Callable[[int, int], object] = max
) -> Outcome:
    """Imports all that is sound. Calls `advance(step_bytes, total_bytes)` after each step."""
    layout, folder = Layout(RunFolder(source)), RunFolder(destination)
    if folder.identity == layout.folder.identity:
        raise SMDebugValueError(f"{folder.url} cannot be converted in place; name a new folder")
    with ImportedRun(folder) as run:
        return _Conversion(layout, advance).write(run)


class _Conversion:
    def __init__(self, layout: Layout, advance: Callable[[int, int], object]) -> None:
        self._layout, self._advance = layout, advance
        steps = [files for worker in layout.workers.values() for files in worker.steps.values()]
        self._total_bytes = sum(files.size for files in steps)
        self._outcome = Outcome(layout.has_ended)
        self._outcome.problems += [f"{path} belongs to no finished step" for path in layout.strays]
        self._steps: set[int] = set()

    def write(self, run: ImportedRun) -> Outcome:
        layout, outcome = self._layout, self._outcome
        collections = {
            name: Collections(path or "", layout.folder.read(path) if path else None)
            for name, path in ((name, w.collections) for name, w in layout.workers.items())
        }
        names = _by_rank(list(layout.workers), max(c.workers for c in collections.values()))
        for rank, name in enumerate(names):
            files, own = layout.workers[name], collections.get(name) or Collections("", None)
            problems = list(own.problems)
            if files.collections is None:
                problems.append(f"{name} left no {'collections' if files.steps else 'files'}")
            with contextlib.closing(ImportedWorker(run, rank)) as worker:
                problems += self._write_steps(worker, files, own)
                if problems:  # so that whoever opens the run is warned
                    more = f", and {len(problems) - 1} more problems" * (len(problems) > 1)
                    worker.head.drop_cause = f"in smdebug's output, {problems[0]}{more}"
                documents = [collection.to_json_dict() for collection in own.by_name.values()]
                worker.finish(len(names), documents, {"imported_from": "smdebug", "worker": name})
            outcome.workers[name] = worker.name
            outcome.problems += problems
        outcome.steps = len(self._steps)
        return outcome

    def _write_steps(
        self, worker: ImportedWorker, all_files: WorkerFiles, collections: Collections
    ) -> list[str]:
        problems: list[str] = []
        kind_of, seconds = functools.cache(collections.kind_of), time.time()
        holds_loss = functools.cache(collections.holds_loss)
        last_step = max(all_files.steps, default=None)
        for files, contents in self._layout.fetch(all_files):
            step = Step(files, contents)
            problems += step.problems
            worker.head.rows_dropped += step.lost_records
            was_killed = files.is_unfinished and files.step == last_step
            if was_killed:
                worker.head.status, worker.head.error = FAILED, "smdebug's last step is unfinished"
            if step.position:
                self._steps.add(step.number)
                worker.begin_step(step.number, *step.position)
                for capture in step.captures:
                    seconds = capture.seconds or seconds  # a shape has no time of its own
                    name, kind, micros = capture.name, kind_of(capture.name), round(seconds * 1e6)
                    if capture.value is None:
                        worker.add_summary(name, kind, capture.shape, capture.reductions, micros)
                    else:
                        reductions, loss = [*capture.reductions], holds_loss(name)
                        worker.add_value(name, kind, capture.value, reductions, micros, loss)
                        self._outcome.rows_with_values += 1
                self._outcome.rows += len(step.captures)
                if not was_killed:
                    worker.end_step()
            self._advance(files.size, self._total_bytes)
        return problems


def _by_rank(found: list[str], expected: int) -> list[str]:
    """The workers in rank order. Names other than `worker_<rank>` are ranked by sorting them."""
    ranked = [f"worker_{rank}" for rank in range(max(expected, len(found)))]
    if set(found) <= set(ranked):
        return ranked
    return sorted(found, key=lambda name: (len(name), name))
