"""Turns an smdebug folder into a run."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from tevent._smdebug_import.collections import Collections
from tevent._smdebug_import.layout import Layout
from tevent._smdebug_import.steps import Step
from tevent._smdebug_import.train_steps import TrainSteps
from tevent._store.files.folder import Location, RunFolder
from tevent._store.records import FAILED
from tevent._store.write.imported import ImportedRun, ImportedWorker
from tevent.exceptions import SMDebugValueError
from tevent.trials._rows import rank_order


@dataclass
class Outcome:
    """What an import did."""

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
    outcome = Outcome(layout.has_ended)
    outcome.problems += [f"{path} belongs to no finished step" for path in layout.strays]
    total_bytes = sum(files.size for steps in layout.steps.values() for files in steps.values())
    # Cached by name, since the workers that left no files are known only from the others' counts.
    collections = functools.cache(functools.partial(Collections, layout))
    names = _by_rank(layout.workers, max(collections(name).workers for name in layout.workers))
    saved_steps: set[int] = set()
    with ImportedRun(folder) as run:
        for rank, name in enumerate(names):
            problems = list(collections(name).problems)
            with contextlib.closing(ImportedWorker(run, rank)) as worker:
                for step in _write_steps(worker, layout, name, collections(name)):
                    problems += step.problems
                    if step.position:
                        saved_steps.add(step.files.step)
                    outcome.rows += len(step.captures)
                    outcome.rows_with_values += sum(c.value is not None for c in step.captures)
                    advance(step.files.size, total_bytes)
                if problems:  # so that whoever opens the run is warned
                    more = f", and {len(problems) - 1} more problems" * (len(problems) > 1)
                    worker.head.drop_cause = f"in smdebug's output, {problems[0]}{more}"
                documents = [own.to_json_dict() for own in collections(name).by_name.values()]
                worker.finish(len(names), documents, {"imported_from": "smdebug", "worker": name})
            outcome.workers[name] = worker.name
            outcome.problems += problems
    outcome.steps = len(saved_steps)
    return outcome


def _write_steps(
    worker: ImportedWorker, layout: Layout, old_name: str, collections: Collections
) -> Iterator[Step]:
    """Writes the steps of the worker that smdebug called `old_name`, and yields each."""
    classify, seconds = functools.cache(collections.classify), time.time()
    last_step, train_steps = max(layout.steps[old_name], default=None), TrainSteps()
    for files, contents in layout.fetch(old_name):
        step = Step(files, contents)
        worker.head.rows_dropped += step.lost_records
        was_killed = files.is_unfinished and files.step == last_step
        if was_killed:
            worker.head.status, worker.head.error = FAILED, "smdebug's last step is unfinished"
        if step.position:
            place = files.step, *step.position
            worker.begin_step(*place, train_steps.at(*place))
            for capture in step.captures:
                seconds = capture.seconds or seconds  # a shape has no time of its own
                name, reductions, micros = capture.name, capture.reductions, round(seconds * 1e6)
                kind, is_loss = classify(name)
                if capture.value is None:
                    worker.add_summary(name, kind, capture.shape, reductions, micros)
                else:
                    worker.add_value(name, kind, capture.value, [*reductions], micros, is_loss)
            if not was_killed:
                worker.end_step()
        yield step


def _by_rank(found: set[str], expected: int) -> list[str]:
    """The workers in rank order. Names other than `worker_<rank>` are ranked by sorting them."""
    ranked = [f"worker_{rank}" for rank in range(max(expected, len(found)))]
    return ranked if found <= set(ranked) else sorted(found, key=rank_order)
