"""A run, opened for reading."""

from __future__ import annotations

import copy
import functools
import math
import operator
import os
import re
import warnings
from collections.abc import Iterable, KeysView, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tevent._store.files.folder import Location, RunFolder
from tevent._store.firings import Firing
from tevent._store.format import EVENTS_SCHEMA
from tevent._store.read.reader import ALL_STEPS, RunReader
from tevent._store.records import FAILED, FINISHED, RUNNING
from tevent.config._collection import Collection
from tevent.config._command_line import without_values
from tevent.config._modes import ModeKeys, checked_mode
from tevent.config._patterns import checked_patterns
from tevent.config._spelling import did_you_mean
from tevent.exceptions import (
    NoMoreData,
    SMDebugNotImplementedError,
    SMDebugTypeError,
    SMDebugValueError,
    StepUnavailable,
    TensorUnavailable,
    TeventWarning,
    WaitTimeout,
)
from tevent.trials._index import Integers, NameIndex
from tevent.trials._opening import OPEN_TIMEOUT, wait_for_run
from tevent.trials._polling import Patience
from tevent.trials._run import Run
from tevent.trials._tensor import GLOBAL, StepState, Tensor

_EVENT_ORDER = ("step", "worker", "attempt", "writer", "seq")


def step_list(steps: int | Iterable[int]) -> list[int]:
    try:
        return [
            operator.index(step) for step in (steps if isinstance(steps, Iterable) else [steps])
        ]
    except TypeError:
        raise SMDebugTypeError(f"steps are whole numbers, not {steps!r}") from None


def _name_hint(wanted: str, names: list[str]) -> str:
    """A name is more often given without its prefix, such as `scalar/`, than misspelt."""
    if longer := [name for name in names if name.casefold().endswith(wanted.casefold())]:
        return f"; did you mean {min(longer, key=len)!r}?"
    return did_you_mean(wanted, names)


class Trial:
    """Queries pick up new data by themselves until the run has finished. For one thread at a time.

    Step numbers are the mode's own; GLOBAL means any mode, by global step. `range_steps` is a
    half-open range of global steps, outside which nothing is seen. `timeout` is how many seconds
    to wait for a run to appear; None waits for good. The other options are smdebug's, and have no
    effect.
    """

    def __init__(
        self,
        name: str | None,
        dirname: Location,
        range_steps: tuple[int | None, int | None] | None = None,
        parallel: bool = True,
        check: bool = False,
        index_mode: bool = True,
        cache: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = OPEN_TIMEOUT,
    ) -> None:
        folder = RunFolder(dirname, storage_options)
        self._name_after(folder, name, dirname)
        self._options: dict[str, Any] = {
            "range_steps": range_steps,
            "storage_options": storage_options,
        }
        begin, end = range_steps or (None, None)
        reader = RunReader(folder, (begin or 0, math.inf if end is None else end - 1))
        with folder.patience(timeout):
            wait_for_run(reader, timeout)
        self._show(Run(reader))

    def _name_after(self, folder: RunFolder, name: str | None, path: Location) -> None:
        self.path = os.fspath(path)
        self.name = folder.root.rpartition("/")[2] if name is None else name

    def _show(self, run: Run) -> None:
        self._run, self._reader = run, run.reader
        self._names = NameIndex(self._reader)
        self._tensors: dict[str, Tensor] = {}
        self._found: dict[str, int] = {}  # the reader's generation in which each name was seen

    def __repr__(self) -> str:
        return f"<Trial {self.name!r} at {self._reader.folder.url!r}: {self._reader.status}>"

    def _repr_html_(self) -> str:
        from tevent.trials._notebook import trial_html

        return trial_html(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and (self.name, self.path) == (other.name, other.path)

    def __hash__(self) -> int:
        return hash((self.name, self.path))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Trial, **self._options), (self.name, self.path)

    @property
    def dynamic_refresh(self) -> bool:
        return self._run.follows

    @dynamic_refresh.setter
    def dynamic_refresh(self, follows: bool) -> None:
        self._run.follows = follows

    def _refresh(self, force: bool = False) -> None:
        self._run.refresh(force)

    @property
    def status(self) -> str:
        """`running`, `finished`, `failed`, or `stalled` if a writer died without a word."""
        self._refresh()
        return self._reader.status

    @property
    def loaded_all_steps(self) -> bool:
        return self.status in (FINISHED, FAILED)

    @property
    def num_workers(self) -> int:
        """How many workers are expected to write."""
        self._refresh()
        return len(self._reader.roster.current())

    def workers(self) -> list[str]:
        self._refresh()
        return sorted({writer.start.worker for writer in self._reader.roster.writers.values()})

    @property
    def environment(self) -> dict[str, Any]:
        """The seed, versions, command line and so on of the newest attempt's first worker."""
        self._refresh()
        newest = next(filter(None, self._reader.roster.current()), None)
        environment = copy.deepcopy(newest.start.environment) if newest else {}
        if isinstance(command := environment.get("command"), list):  # format 1 stored the values
            environment["command"] = without_values(command)
        return environment

    def seams(self) -> list[int]:
        """The global steps at which a restart began without being told its step.

        What follows such a step may not continue what precedes it, so no rule compares the two.

        >>> create_trial("runs/interrupted-and-run-again").seams()
        [30]
        """
        self._refresh()
        return self._reader.roster.seams()

    # Rules

    def firings(self) -> list[Firing]:
        """What rules have found and stored, by step."""
        return self._run.refresh().firings()

    # Tensors and collections

    def tensor(self, tname: str) -> Tensor:
        if not self.has_tensor(tname):
            raise TensorUnavailable(tname, _name_hint(tname, sorted(self._names.names())))
        if tname not in self._tensors:
            self._tensors[tname] = Tensor(tname, self)
        return self._tensors[tname]

    def has_tensor(self, tname: str) -> bool:
        if not isinstance(tname, str):
            raise SMDebugTypeError(f"a tensor's name must be a string, not {tname!r}")
        self._refresh()
        if self._found.get(tname) != self._reader.generation and self._reader.holds(tname):
            self._found[tname] = self._reader.generation
        return self._found.get(tname) == self._reader.generation

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: str | Iterable[str] | None = None,
        collection: str | Collection | None = None,
    ) -> list[str]:
        self._refresh()
        if step is not None:
            saved = self._global_step(checked_mode(mode), step)
            names = set() if saved is None else self._names_at((saved, saved), GLOBAL)
        elif checked_mode(mode) is not GLOBAL:
            names = self._names_at(ALL_STEPS, mode)
        else:
            names = self._names.names()
        return self._matching(names, regex, collection)

    def _names_at(self, steps: tuple[float, float], mode: ModeKeys) -> set[str]:
        names: set[str] = set()
        for table in self._reader.scan(["name", "mode"], steps=steps):
            rows = table if mode is GLOBAL else table.filter(pc.equal(table["mode"], mode.name))
            names.update(rows["name"].unique().to_pylist())
        return names

    def _matching(
        self,
        names: Iterable[str],
        regex: str | Iterable[str] | None,
        collection: str | Collection | None,
    ) -> list[str]:
        if regex is not None and collection is not None:
            raise SMDebugValueError("give either regex or collection, not both")
        if regex is not None:
            patterns = [re.compile(pattern) for pattern in checked_patterns(regex)]
            names = (name for name in names if any(p.search(name) for p in patterns))
        elif collection is not None:
            chosen = collection if isinstance(collection, Collection) else self._stored(collection)
            names = filter(chosen.matches, names)
        return sorted(names)

    def _stored(self, name: str) -> Collection:
        collections = self._run.collections()
        if name in collections:
            return collections[name]
        if collections:
            hint = did_you_mean(name, collections)
            warnings.warn(f"the run has no collection {name!r}{hint}", TeventWarning, stacklevel=4)
        return Collection(name)

    def collections(self) -> dict[str, Collection]:
        """Copies, whose `tensor_names` include every stored name that they select."""
        self._refresh()
        collections = self._run.collections()
        for collection in collections.values():
            collection.tensor_names.update(self._matching(self._names.names(), None, collection))
        return collections

    def collection(self, coll_name: str) -> Collection:
        collections = self.collections()
        if coll_name not in collections:
            hint = did_you_mean(coll_name, collections)
            raise SMDebugValueError(f"the run has no collection {coll_name!r}{hint}")
        return collections[coll_name]

    def events(
        self,
        regex: str | Iterable[str] | None = None,
        collection: str | Collection | None = None,
        steps: int | Iterable[int] | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> pa.Table:
        """Rows of the events table, by step, worker and order of capture. `steps` are global."""
        self._refresh()
        wanted = [columns] if isinstance(columns, str) else list(columns or EVENTS_SCHEMA.names)
        for column in wanted:
            if column not in EVENTS_SCHEMA.names:
                hint = did_you_mean(column, EVENTS_SCHEMA.names)
                raise SMDebugValueError(f"the events table has no column {column!r}{hint}")
        names = None
        if regex is not None or collection is not None:
            names = self._matching(self._names.names(), regex, collection)

        bounds, listed = ALL_STEPS, None
        if isinstance(steps, range) and steps.step == 1:
            bounds = steps.start, steps.stop - 1
        elif steps is not None:
            listed = step_list(steps)
            bounds = min(listed, default=0), max(listed, default=-1)
        table = self._reader.table(list(dict.fromkeys([*wanted, *_EVENT_ORDER])), names, bounds)
        if listed is not None:
            table = table.filter(pc.is_in(table["step"], pa.array(listed, pa.int64())))
        order = pc.sort_indices(table, [(column, "ascending") for column in _EVENT_ORDER])
        return table.select(wanted).take(order)

    def inputs(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._values_named("model_input", step, mode)

    def labels(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._values_named("labels", step, mode)

    def predictions(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        return self._values_named("predictions", step, mode)

    def _values_named(self, stem: str, step: int, mode: ModeKeys) -> list[NDArray[Any]]:
        names = self.tensor_names(step=step, mode=mode, regex=rf"^{stem}(_\d+)?$")
        return [self.tensor(name).value(step, mode) for name in sorted(names, key=len)]

    # Steps

    def steps(self, mode: ModeKeys = GLOBAL, show_incomplete_steps: bool = False) -> list[int]:
        self._refresh()
        steps, global_steps = self._run.steps.of_mode(checked_mode(mode))
        complete = slice(None) if show_incomplete_steps else self._run.are_complete(global_steps)
        return list(np.unique(steps[complete]).tolist())

    def modes(self) -> KeysView[ModeKeys]:
        """Those that hold data; never GLOBAL."""
        self._refresh()
        return dict.fromkeys(self._run.steps.modes()).keys()

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        self._refresh()
        return self._run.steps.position(global_step) or (None, None)

    def mode(self, global_step: int) -> ModeKeys | None:
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        self._refresh()
        return self._global_step(checked_mode(mode), mode_step)

    def _global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        if mode is GLOBAL:
            return mode_step
        steps, global_steps = self._run.steps.of_mode(mode)
        matching = global_steps[steps == mode_step]
        return int(matching[-1]) if len(matching) else None

    def _complete_steps(self, mode: ModeKeys) -> Integers:
        steps, global_steps = self._run.steps.of_mode(mode)
        return steps[self._run.are_complete(global_steps)]

    def has_passed_step(self, step: int, mode: ModeKeys = GLOBAL) -> StepState:
        self._refresh()
        return self._state_of(step, checked_mode(mode))

    def _state_of(self, step: int, mode: ModeKeys) -> StepState:
        complete = self._complete_steps(mode)
        if step in complete:
            return StepState.AVAILABLE
        if self._reader.status != RUNNING or (complete > step).any():
            return StepState.UNAVAILABLE
        return StepState.NOT_YET_AVAILABLE

    def wait_for_steps(
        self,
        required_steps: int | Iterable[int],
        mode: ModeKeys = GLOBAL,
        timeout: float | None = None,
    ) -> None:
        """Raises `StepUnavailable` for a step that was skipped, `NoMoreData` for one that a run
        which has ended or stalled never reached, and `WaitTimeout` after `timeout` seconds."""
        with self._reader.folder.patience(timeout if self._reader.status == RUNNING else 0):
            self._wait_for(step_list(required_steps), mode, timeout)

    def _wait_for(self, steps: list[int], mode: ModeKeys, timeout: float | None) -> None:
        patience = Patience(timeout)
        for step in steps:
            state = self.has_passed_step(step, mode)
            while state is StepState.NOT_YET_AVAILABLE:
                if not patience.pause():
                    raise WaitTimeout(
                        f"{mode.name} step {step} has not arrived after {timeout:g} s"
                    )
                self._refresh(force=True)
                state = self._state_of(step, mode)
            if state is StepState.UNAVAILABLE:
                last = int(self._complete_steps(mode).max(initial=-1))
                raise NoMoreData(step, mode, last) if step > last else StepUnavailable(step, mode)


def run_of(trial: Trial) -> Run:
    """The trial's run as it was last refreshed: the way in for the rest of tevent."""
    if not isinstance(trial, Trial):
        raise SMDebugTypeError(f"expected a Trial, not {trial!r}; tevent.create_trial() opens one")
    return trial._run


def create_trial(
    path: Location,
    name: str | None = None,
    profiler: bool = False,
    output_dir: object = None,
    **options: Any,
) -> Trial:
    """Opens the run at `path`. `options` are those of `Trial`."""
    if profiler:
        raise SMDebugNotImplementedError("tevent has no profiler")
    return Trial(name, path, **options)
