"""A run, opened for reading."""

from __future__ import annotations

import copy
import functools
import math
import operator
import os
import warnings
from collections.abc import Iterable, KeysView, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tevent._store.files.folder import Location, RunFolder
from tevent._store.firings import Firing
from tevent._store.format import EVENTS_SCHEMA
from tevent._store.read.reader import ALL_STEPS, RunReader
from tevent._store.records import FAILED, FINISHED, RUNNING
from tevent.config._collection import Collection
from tevent.config._command_line import without_values
from tevent.config._membership import Membership
from tevent.config._modes import ModeKeys, checked_mode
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
from tevent.trials._notebook import trial_html
from tevent.trials._polling import Patience, wait_for_run
from tevent.trials._reductions import stored_name
from tevent.trials._run import Patterns, Run, Steps, StepState, Subset, chooser
from tevent.trials._series import Statistics, counts_train_steps, statistics
from tevent.trials._smdebug_api import SmdebugMembers, also_by_bucket, s3_url
from tevent.trials._tensor import GLOBAL, Tensor, check_worker

Texts = str | Iterable[str] | None


def step_list(steps: int | Iterable[int]) -> list[int]:
    """`steps`, which may be one step or several, as a list of Python's integers."""
    try:
        return list(map(operator.index, steps if isinstance(steps, Iterable) else [steps]))
    except TypeError:
        raise SMDebugTypeError(f"steps are whole numbers, not {steps!r}") from None


def _among(numbers: NDArray[np.int64], steps: int | Iterable[int]) -> NDArray[np.bool_]:
    wanted = steps if isinstance(steps, range) else set(step_list(steps))
    return np.array([number in wanted for number in numbers.tolist()], bool)


def _trimmed(path: Location) -> Location:
    """Without the spaces that pasting leaves, unless a folder really has that name."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or os.path.isdir(os.path.expanduser(text)):
        return path
    return text.strip() or path


def _bounds(range_steps: Any) -> tuple[float, float]:
    """The first and the last step of a half-open range."""
    try:
        begin, end = range_steps or (None, None)
        first, last = (begin or 0) + 0, math.inf if end is None else end - 1
    except (TypeError, ValueError):
        pair = "a pair (begin, end) of steps or None"
        raise SMDebugTypeError(f"range_steps is {pair}, not {range_steps!r}") from None
    if last + 1 < max(first, 0):
        raise SMDebugValueError(f"range_steps ends before it begins: {range_steps!r}")
    return first, last


def _name_hint(wanted: str, names: list[str]) -> str:
    """A name is more often given without its prefix, such as `scalar/`, than misspelt."""
    if longer := [name for name in names if name.casefold().endswith(wanted.casefold())]:
        return f"; did you mean {min(longer, key=len)!r}?"
    return did_you_mean(wanted, names)


class Trial(SmdebugMembers):
    """A run, opened for reading. `create_trial` is the usual way to get one.

    Queries pick up new data by themselves until the run has finished. Step numbers are those of
    `mode`; GLOBAL, the default, means any mode, by global step. A trial serves one thread at a
    time, and can be pickled.

    Args:
        name: What messages call the run. None takes the folder's name.
        dirname: The run's folder: a path or an fsspec URL. Spaces around it are dropped.
        range_steps: A half-open range of global steps, outside which nothing is seen.
        parallel: smdebug's, and without effect, as are the next three.
        check: Without effect.
        index_mode: Without effect.
        cache: Without effect.
        storage_options: Passed to fsspec.
        timeout: How many seconds to wait for a run to appear. None waits for good.
        bucket_name: With `prefix_name`, it stands for `dirname`. smdebug's
            `S3Trial(name, bucket_name, prefix_name, range_steps)` takes them by position too.
        prefix_name: The run's folder in that bucket.

    Attributes:
        name: The name.
        path: `dirname`, as a string.

    Raises:
        RunNotFound: If there is no run in time.

    Example:
        The examples of the methods read this run, of four TRAIN steps and one EVAL step.

        >>> import numpy as np
        >>> import tevent
        >>> with tevent.Hook("runs/demo", save_config=tevent.SaveConfig(save_interval=2)) as hook:
        ...     for step in range(5):
        ...         hook.set_mode(tevent.modes.TRAIN if step < 4 else tevent.modes.EVAL)
        ...         hook.begin_step()
        ...         hook.save_tensor("weight", np.array([step, -2.0 * step]))
        ...         hook.save_scalar("loss", 8 - step)
        >>> trial = tevent.create_trial("runs/demo")
        >>> trial.status
        'finished'
    """

    @also_by_bucket
    def __init__(
        self,
        name: str | None,
        dirname: Location | None = None,
        range_steps: tuple[int | None, int | None] | None = None,
        parallel: bool = True,
        check: bool = False,
        index_mode: bool = True,
        cache: bool = False,
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = 10.0,
        bucket_name: str | None = None,
        prefix_name: str | None = None,
    ) -> None:
        if dirname is None or bucket_name is not None or prefix_name is not None:
            buckets = [given for given in (dirname, bucket_name) if given is not None]
            dirname = s3_url(buckets[0] if len(buckets) == 1 else None, prefix_name)
        dirname = _trimmed(dirname)
        folder = RunFolder(dirname, storage_options)
        reader = RunReader(folder, _bounds(range_steps))
        with folder.patience(timeout):
            wait_for_run(reader, timeout)
        options = {"range_steps": range_steps, "storage_options": storage_options}
        self._attach(Run(reader), name, dirname, options)

    def _attach(self, run: Run, name: str | None, path: Location, options: dict[str, Any]) -> None:
        """`options` are those that open the same trial again."""
        self.path = os.fspath(path)
        self.name = run.reader.folder.root.rpartition("/")[2] if name is None else name
        self._run, self._options = run, options
        self._tensors: dict[str, Tensor] = {}

    def __repr__(self) -> str:
        return f"<Trial {self.name!r} at {self._run.url!r}: {self._run.status}>"

    def _repr_html_(self) -> str:
        return trial_html(self._run.refresh(), self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and (self.name, self.path) == (other.name, other.path)

    def __hash__(self) -> int:
        return hash((self.name, self.path))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Trial, **self._options), (self.name, self.path)

    @property
    def dynamic_refresh(self) -> bool:
        """Whether queries pick up new data. It can be set; `no_refresh` does so for a block."""
        return self._run.follows

    @dynamic_refresh.setter
    def dynamic_refresh(self, follows: bool) -> None:
        self._run.follows = follows

    @property
    def status(self) -> str:
        """`running`, `finished`, `failed`, or `stalled` if a writer died without closing."""
        return self._run.refresh().status

    @property
    def loaded_all_steps(self) -> bool:
        """Whether the job has finished or failed, so that no more steps will come."""
        return self.status in (FINISHED, FAILED)

    @property
    def num_workers(self) -> int:
        """How many workers are expected to write."""
        return len(self._run.refresh().reader.roster.current())

    def workers(self) -> list[str]:
        """The names of the workers that have written, in alphabetical order.

        Example:
            >>> trial.workers()
            ['worker_0']
        """
        return self._run.refresh().workers()

    @property
    def environment(self) -> dict[str, Any]:
        """The seed, versions, command line and so on of the newest attempt's first worker."""
        writers = self._run.refresh().current_writers()
        environment = copy.deepcopy(writers[0].start.environment) if writers else {}
        if isinstance(command := environment.get("command"), list):  # format 1 stored the values
            environment["command"] = without_values(command)
        return environment

    @property
    def config(self) -> dict[str, Any]:
        """The hyperparameters that the hook was given as `config`, in the newest attempt."""
        return copy.deepcopy(self._run.refresh().config())

    @property
    def gaps(self) -> list[str]:
        """A sentence for each thing that a hook was asked for and could not record."""
        return self._run.refresh().gaps()

    @property
    def costs(self) -> dict[str, dict[str, float | None]]:
        """What recording has cost each worker, in seconds, over all its attempts.

        `elapsed` runs from the first step to the last flush. Of that, the script spent `recording`
        in the hook, and `waiting` for the store. `background` is the CPU time of the hook's own
        threads, or None if it was not run on Linux. An older or imported run has no costs.

        Example:
            >>> cost = trial.costs["worker_0"]
            >>> 0 < (cost["recording"] + cost["waiting"]) / cost["elapsed"] <= 1
            True
        """
        return self._run.refresh().costs()

    def seams(self) -> list[int]:
        """The global steps at which a restart began without being told its step.

        What follows such a step may not continue what precedes it, so no rule compares the two.

        Example:
            >>> trial.seams()  # this run was never restarted
            []
        """
        return self._run.refresh().seams()

    def firings(self) -> list[Firing]:
        """What rules have found and stored in the run, by step.

        Example:
            >>> [(firing.step, firing.rule) for firing in trial.firings()]  # this run had no rules
            []
        """
        return self._run.refresh().firings()

    # Tensors and collections

    def tensor(self, tname: str) -> Tensor:
        """One tensor's history.

        Args:
            tname: Its name.

        Raises:
            TensorUnavailable: If nothing has been saved under that name.

        Example:
            >>> trial.tensor("weight")
            <Tensor 'weight' of 'demo'>
        """
        if not self.has_tensor(tname):
            raise TensorUnavailable(tname, _name_hint(tname, sorted(self._run.names())))
        return self._tensors.setdefault(tname, Tensor(tname, self))

    def has_tensor(self, tname: str) -> bool:
        """Whether anything has been saved under a name.

        Args:
            tname: The name.

        Example:
            >>> trial.has_tensor("loss"), trial.has_tensor("scalar/loss")
            (False, True)
        """
        if not isinstance(tname, str):
            raise SMDebugTypeError(f"a tensor's name must be a string, not {tname!r}")
        return self._run.refresh().holds(tname)

    def tensor_names(
        self,
        show_prefixed_tensors: bool = False,
        *,
        step: int | None = None,
        mode: ModeKeys = GLOBAL,
        regex: Patterns = None,
        collection: str | Collection | None = None,
        layer: Texts = None,
        layer_type: Texts = None,
    ) -> list[str]:
        """The names of the saved tensors, sorted.

        Args:
            show_prefixed_tensors: smdebug's, and without effect.
            step: Only those saved at this step of `mode`.
            mode: Only those saved in this mode.
            regex: Only those in which one of these patterns is found.
            collection: Only those of this collection. It cannot be given with `regex`.
            layer: Only those of the module with this path, or with one of these.
            layer_type: Only those of modules of this class, such as `"ReLU"`, or of one of these.

        Example:
            >>> trial.tensor_names()
            ['scalar/loss', 'weight']
            >>> trial.tensor_names(step=1)
            ['scalar/loss']
        """
        if not isinstance(show_prefixed_tensors, bool | None):
            ignored = (
                f"tensor_names ignores {show_prefixed_tensors!r}; give step= or regex= by name"
            )
            warnings.warn(ignored, TeventWarning, stacklevel=2)
        run, mode = self._run.refresh(), checked_mode(mode)
        if step is None and mode is GLOBAL:
            return self._of_layers(
                self._matching(run.names(), regex, collection), layer, layer_type
            )
        if step is None:
            pieces = Subset(mode=mode).scan(run, ["name"])
        else:
            saved = self.global_step(mode, step)
            pieces = run.scan(["name"], steps=(0, -1) if saved is None else (saved, saved))
        names = {name for rows in pieces for name in rows.distinct("name")}
        return self._of_layers(self._matching(names, regex, collection), layer, layer_type)

    tensors = tensor_names  # as the sample rule of smdebug's manual calls it

    def _of_layers(self, names: list[str], layer: Texts, layer_type: Texts) -> list[str]:
        for at, (argument, given) in enumerate([("layer", layer), ("layer_type", layer_type)]):
            if given is None:
                continue
            wanted = list(given) if isinstance(given, Iterable) else [given]
            if not all(isinstance(text, str) for text in wanted):
                raise SMDebugTypeError(f"{argument} is a string, or several, not {given!r}")
            layers, wanted = self._run.layers(), [given] if isinstance(given, str) else wanted
            if names and not layers:
                lack = f"no tensor of {self.name!r} has a {argument}; choose by regex instead"
                warnings.warn(lack, TeventWarning, stacklevel=3)
            names = [name for name in names if name in layers and layers[name][at] in wanted]
        return names

    def _matching(
        self, names: Iterable[str], regex: Patterns, collection: str | Collection | None
    ) -> list[str]:
        if collection is None:
            return sorted(names if regex is None else filter(chooser(regex), names))
        if regex is not None:
            raise SMDebugValueError("give either regex or collection, not both")
        chosen = collection if isinstance(collection, Collection) else self._stored(collection)
        return sorted(filter(chosen.matches, names))

    def _stored(self, name: str) -> Collection:
        collections = self._run.collections()
        if name in collections:
            return collections[name]
        if collections:
            hint = did_you_mean(name, collections)
            warnings.warn(f"the run has no collection {name!r}{hint}", TeventWarning, stacklevel=4)
        return Collection(name)

    def collections(self) -> dict[str, Collection]:
        """Copies of the run's collections, by name.

        The `tensor_names` of each include every stored name that it selects.

        Example:
            >>> "losses" in trial.collections()
            True
        """
        collections = self._run.refresh().collections()
        membership = Membership(collections.values())
        for name in self._run.names():
            for holder in membership.holders(name):
                collections[holder].tensor_names.add(name)
        return collections

    def collection(self, coll_name: str) -> Collection:
        """One of `collections()`.

        Args:
            coll_name: Its name.

        Raises:
            SMDebugValueError: If the run has no such collection.

        Example:
            >>> "weight" in trial.collection("default").tensor_names
            True
        """
        collections = self.collections()
        if coll_name not in collections:
            hint = did_you_mean(coll_name, collections)
            raise SMDebugValueError(f"the run has no collection {coll_name!r}{hint}")
        return collections[coll_name]

    def statistics(
        self,
        reduction_name: str = "mean",
        *,
        regex: Patterns = None,
        collection: str | Collection | None = None,
        steps: int | Iterable[int] | None = None,
        mode: ModeKeys = GLOBAL,
        worker: str | None = None,
        layer: Texts = None,
        layer_type: Texts = None,
        axis: str = "step",
    ) -> Statistics:
        """One statistic of many tensors over many steps, as an array of steps by names.

        Each column holds what `Tensor.series` gives for that name. The run is read in pieces, so
        memory grows only with the result. Kept values are never read, so `prod`, `median`,
        `abs_std` and `abs_variance` are known only where a `ReductionConfig` named them.

        Args:
            reduction_name: A reduction or count that `Tensor.series` takes.
            regex: Only the tensors in whose name one of these patterns is found.
            collection: Only this collection's tensors. It cannot be given with `regex`.
            steps: Only these steps of `mode`, or these train steps if those are the `axis`.
            mode: The mode whose steps are read, by its own numbers.
            worker: The worker whose tensors, or shards, are reduced.
            layer: Only the tensors of these modules, as for `tensor_names`.
            layer_type: Only the tensors of modules of these classes.
            axis: `"step"` or `"train_step"`, as for `Tensor.series`.

        Raises:
            ShardsMissing: If only some shards of a chosen tensor were saved.
            InvalidWorker: If the run has no such worker.

        Example:
            >>> values, steps, names, known = trial.statistics("abs_max", steps=[1, 2])
            >>> steps.tolist(), names
            ([1, 2], ['scalar/loss', 'weight'])
            >>> values.tolist()  # the weight was not saved at step 1
            [[7.0, nan], [6.0, 4.0]]
        """
        run, reduction = self._run.refresh(), stored_name(reduction_name, counts=True)
        check_worker(run, worker)
        names = self._of_layers(self._matching(run.names(), regex, collection), layer, layer_type)
        subset = Subset(names, checked_mode(mode), worker)
        numbers, global_steps = run.steps.of_mode(mode)
        if by_train_step := counts_train_steps(run, axis):
            numbers = run.steps.train_steps(global_steps)
        elif axis != "step":
            numbers, subset = global_steps, Subset(names, GLOBAL, worker)
        if steps is not None:
            global_steps = global_steps[_among(numbers, steps)]
        return statistics(run, subset, reduction, global_steps, by_train_step)

    def events(
        self,
        regex: Patterns = None,
        collection: str | Collection | None = None,
        steps: int | Iterable[int] | None = None,
        columns: str | Sequence[str] | None = None,
    ) -> pa.Table:
        """Rows of the events table as they are stored, by step, worker and order of capture.

        Every worker, shard, repeat and change of a state has its own row, and the statistics cover
        the finite elements only.

        Args:
            regex: Only the tensors in whose name one of these patterns is found.
            collection: Only this collection's tensors. It cannot be given with `regex`.
            steps: Only these global steps.
            columns: Only these columns.

        Example:
            >>> trial.events(steps=2, columns=["name", "max"]).to_pylist()
            [{'name': 'weight', 'max': 2.0}, {'name': 'scalar/loss', 'max': 6.0}]
        """
        run = self._run.refresh()
        wanted = [columns] if isinstance(columns, str) else list(columns or EVENTS_SCHEMA.names)
        for column in wanted:
            if column not in EVENTS_SCHEMA.names:
                hint = did_you_mean(column, EVENTS_SCHEMA.names)
                raise SMDebugValueError(f"the events table has no column {column!r}{hint}")
        names = None
        if regex is not None or collection is not None:
            states = run.states().histories if collection is None else ()
            names = self._matching({*run.names(), *states}, regex, collection)

        bounds: Steps = ALL_STEPS
        listed = None
        if isinstance(steps, range) and steps.step == 1:
            bounds = steps.start, steps.stop - 1
        elif steps is not None:
            listed = step_list(steps)
            bounds = min(listed, default=0), max(listed, default=-1)
        needed = list(dict.fromkeys([*wanted, "step", "worker", "attempt", "writer", "seq"]))
        bounds = max(bounds[0], run.reader.steps[0]), bounds[1]
        rows = run.read(needed, names, bounds)
        rows = rows.followed_by(*run.reader.scan(needed, names, bounds, states=True))
        if listed is not None:
            rows = rows.take(np.isin(rows["step"], listed))
        writer = rows.ranks("worker"), rows["attempt"], rows.ranks("writer")
        return rows.sorted(rows["step"], *writer, rows["seq"]).arrow(*wanted)

    def states(
        self, step: int, mode: ModeKeys = GLOBAL, worker: str | None = None
    ) -> dict[str, float]:
        """What `watch` had noted of the job at a step, such as `stride/output`, by name.

        Args:
            step: The step.
            mode: The mode that counts it.
            worker: The worker whose states are wanted. None takes the greatest of each.

        Raises:
            StepUnavailable: If the step was not saved.
            InvalidWorker: If the run has no such worker.

        Example:
            >>> trial.states(2).get("stride/output", 1)  # this run had no budget
            1
        """
        run = self._run.refresh()
        check_worker(run, worker)
        if not len(saved := run.global_steps(step_list([step])[0], checked_mode(mode))[-1:]):
            raise StepUnavailable(step, mode)
        states, modes = run.states(), run.steps.places(saved)[0]
        found = {name: states.at(name, saved, modes, worker)[0] for name in states.histories}
        return {name: float(found[name]) for name in sorted(found) if not np.isnan(found[name])}

    def inputs(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        """The values saved at a step as `model_input`, or as `model_input_0` and so on.

        Failing those, they are the values of the collection `inputs`.

        Args:
            step: The step.
            mode: The mode that counts it.
        """
        return self._values_named("model_input", self._run.collections().get("inputs"), step, mode)

    def labels(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        """The values saved at a step as `labels`, or as `labels_0` and so on.

        Failing those, they are all that have `label` in their names.

        Args:
            step: The step.
            mode: The mode that counts it.
        """
        return self._values_named("labels", Collection("labels", "label"), step, mode)

    def predictions(self, step: int, mode: ModeKeys = GLOBAL) -> list[NDArray[Any]]:
        """The values saved at a step as `predictions`, or as `predictions_0` and so on.

        Failing those, they are all that have `prediction` in their names.

        Args:
            step: The step.
            mode: The mode that counts it.
        """
        return self._values_named(
            "predictions", Collection("predictions", "prediction"), step, mode
        )

    def _values_named(
        self, stem: str, others: Collection | None, step: int, mode: ModeKeys
    ) -> list[NDArray[Any]]:
        names = self.tensor_names(step=step, mode=mode, regex=rf"^{stem}(_\d+)?$")
        if not names and others is not None:
            names = self.tensor_names(step=step, mode=mode, collection=others)
        return [self.tensor(name).value(step, mode) for name in sorted(names, key=len)]

    # Steps

    def steps(
        self, mode: ModeKeys | None = GLOBAL, show_incomplete_steps: bool = False
    ) -> list[int]:
        """The steps at which anything was saved, in order.

        Args:
            mode: The mode whose steps are listed, by its own numbers.
            show_incomplete_steps: Whether to list steps that some worker has not ended.

        Example:
            >>> trial.steps(), trial.steps(tevent.modes.EVAL)
            ([0, 1, 2, 3, 4], [0])
        """
        run, mode = self._run.refresh(), checked_mode(GLOBAL if mode is None else mode)
        steps = run.steps.of_mode(mode)[0] if show_incomplete_steps else run.complete_steps(mode)
        return list(np.unique(steps).tolist())

    def modes(self) -> KeysView[ModeKeys]:
        """The modes that hold data. GLOBAL is never among them.

        Example:
            >>> [mode.name for mode in trial.modes()]
            ['TRAIN', 'EVAL']
        """
        return dict.fromkeys(self._run.refresh().steps.modes()).keys()

    def mode_modestep(self, global_step: int) -> tuple[ModeKeys, int] | tuple[None, None]:
        """The mode of a step and its number in that mode; or `(None, None)` if it was not saved.

        Args:
            global_step: The step.

        Example:
            >>> trial.mode_modestep(4) == (tevent.modes.EVAL, 0)
            True
        """
        return self._run.refresh().steps.mode_and_step(global_step)

    def mode(self, global_step: int) -> ModeKeys | None:
        """The mode of a step, or None if it was not saved.

        Args:
            global_step: The step.

        Example:
            >>> trial.mode(4).name
            'EVAL'
        """
        return self.mode_modestep(global_step)[0]

    def mode_step(self, global_step: int) -> int | None:
        """The number of a step in its own mode, or None if it was not saved.

        Args:
            global_step: The step.

        Example:
            >>> trial.mode_step(4)
            0
        """
        return self.mode_modestep(global_step)[1]

    def global_step(self, mode: ModeKeys, mode_step: int) -> int | None:
        """The global number of a mode's step, or None if it was not saved.

        Args:
            mode: The mode. For GLOBAL, `mode_step` is returned as it is.
            mode_step: The step, as that mode counts.

        Example:
            >>> trial.global_step(tevent.modes.EVAL, 0)
            4
        """
        if checked_mode(mode) is GLOBAL:
            return mode_step
        return max(self._run.refresh().global_steps(mode_step, mode).tolist(), default=None)

    def train_steps(
        self, steps: int | Iterable[int] | None = None, mode: ModeKeys = GLOBAL
    ) -> list[int | None]:
        """For each step, how many training iterations were complete when it began.

        That is the number that a training loop prints. It is None for a step that was not saved,
        and in runs from before it was recorded.

        Args:
            steps: One step, or several. None means those that `steps(mode)` lists.
            mode: The mode that counts them.

        Example:
            >>> trial.train_steps(), trial.train_steps(0, tevent.modes.EVAL)
            ([0, 1, 2, 3, 4], [4])
        """
        steps = self.steps(mode) if steps is None else step_list(steps)
        index = self._run.refresh().steps
        own, saved = index.of_mode(checked_mode(mode))
        known = dict(zip(own.tolist(), index.train_steps(saved).tolist(), strict=True))
        return [None if known.get(step, -1) < 0 else known[step] for step in steps]

    def global_steps(self, train_steps: int | Iterable[int], mode: ModeKeys = GLOBAL) -> list[int]:
        """The saved global steps that began when so many training iterations were complete.

        In a run from before that was recorded, it warns and takes the numbers as global steps.

        Args:
            train_steps: One number of iterations, or several.
            mode: Only the steps of this mode.

        Example:
            >>> trial.global_steps(range(3, 5)), trial.global_steps(4, tevent.modes.TRAIN)
            ([3, 4], [])
        """
        run = self._run.refresh()
        steps = numbers = run.saved_steps(checked_mode(mode))
        if counts_train_steps(run, "train_step"):
            numbers = run.steps.train_steps(steps)
        return list(steps[_among(numbers, train_steps)].tolist())

    def has_passed_step(self, step: int, mode: ModeKeys = GLOBAL) -> StepState:
        """Whether a step can be read now, never, or perhaps later.

        Args:
            step: The step.
            mode: The mode that counts it.

        Example:
            >>> trial.has_passed_step(2).name, trial.has_passed_step(9).name
            ('AVAILABLE', 'UNAVAILABLE')
        """
        return self._run.refresh().state_of(step, checked_mode(mode))

    def wait_for_steps(
        self,
        required_steps: int | Iterable[int],
        mode: ModeKeys = GLOBAL,
        timeout: float | None = None,
    ) -> None:
        """Returns once every worker has ended these steps.

        Args:
            required_steps: One step, or several.
            mode: The mode that counts them.
            timeout: How many seconds to wait in all. None waits for good.

        Raises:
            StepUnavailable: If a step was skipped.
            NoMoreData: If the job ended or stalled before a step.
            WaitTimeout: If the time is up.

        Example:
            >>> trial.wait_for_steps([0, 4], timeout=60)
        """
        timeout = timeout if self._run.can_wait else 0
        run, patience = self._run, Patience(timeout, self._run.reader.folder.is_remote)
        with run.patience(timeout if run.status == RUNNING else 0):
            for step in step_list(required_steps):
                state = self.has_passed_step(step, mode)
                while state is StepState.NOT_YET_AVAILABLE:
                    if not patience.pause():
                        late = f"{mode.name} step {step} has not arrived after {timeout:g} s"
                        raise WaitTimeout(late)
                    state = run.refresh(force=True).state_of(step, mode)
                if state is StepState.UNAVAILABLE:
                    if step > (last := int(run.complete_steps(mode).max(initial=-1))):
                        raise NoMoreData(step, mode, last)
                    raise StepUnavailable(step, mode)


def run_of(trial: Trial) -> Run:
    """The trial's run as it was last refreshed. It is for the rest of tevent, and not for users."""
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
    """Opens a run, finished or running. In the training process, it first flushes that run's hook.

    Args:
        path: The run's folder: a path or an fsspec URL.
        name: What messages call the run. None takes the folder's name.
        profiler: smdebug's. True raises `SMDebugNotImplementedError`.
        output_dir: smdebug's, and without effect.
        **options: `range_steps`, `storage_options` and `timeout`, as for `Trial`.

    Raises:
        RunNotFound: If there is no run at `path` within `timeout`, which is 10 seconds by default.

    Example:
        >>> tevent.create_trial("runs/demo", range_steps=(1, 3)).steps()
        [1, 2]
    """
    if profiler:
        raise SMDebugNotImplementedError("tevent has no profiler")
    return Trial(name, path, **options)
