"""The framework-neutral hook."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any, ClassVar, TypeVar

from tevent._devices.paths import wanted_path
from tevent._session import lifetime
from tevent._session.attempt import Attempt
from tevent._session.counters import TRAIN_STEP, counters_of_state
from tevent._session.nested import named_leaves
from tevent._session.session import Session
from tevent._session.sink import Sink
from tevent._store.files.folder import Location, RunFolder
from tevent._store.write.options import StoreOptions
from tevent._tensorboard import destination, sagemaker_arguments
from tevent.config import (
    Collection,
    CollectionKeys,
    CollectionManager,
    ModeKeys,
    ReductionConfig,
    _validators,
)
from tevent.config._collection import (
    LOSS_REGEX,
    checked_reduction_config,
    collection_name,
    collection_names,
)
from tevent.config._document import ConfigSource, read_config
from tevent.config._hyperparameters import checked_config, storable_config
from tevent.config._modes import checked_mode
from tevent.config._options import HookSettings, checked_options
from tevent.config._sagemaker import config_file_path, read_hook_settings
from tevent.config._schedule import as_save_config
from tevent.config._snapshot import Setting
from tevent.config._spelling import did_you_mean
from tevent.exceptions import SMDebugRuntimeError, SMDebugTypeError
from tevent.hook import _attributes
from tevent.hook._capture import NonfiniteCapture
from tevent.hook._export import Export
from tevent.hook._rules import Rules, checked_specs
from tevent.hook._sagemaker import find_checkpoints
from tevent.hook._stops import Stop

_H = TypeVar("_H", bound="Hook")
_ON_SAGEMAKER = "TRAINING_JOB_NAME"  # without this variable, smdebug sends no metrics either
before_building: Callable[[], object] = bool
"""Called once a new hook's arguments are known to be right, so that `tevent run` can give way."""


class Hook:
    """Records the tensors that it is handed. Each framework's hook also finds a model's tensors.

    It closes at the end of a `with` block, or else when the process exits.

    Args:
        out_dir: The run's folder: a path or an fsspec URL.
        export_tensorboard: Whether to write TensorBoard's files too, into `out_dir/tensorboard`.
        tensorboard_dir: Another folder for those files. It turns the export on.
        dry_run: Stores the collections and no tensors.
        reduction_config: None keeps the values; `ReductionConfig()` keeps the statistics alone.
        save_config: A `SaveConfig`, or a dict of them by mode. By default every 500th step.
        include_regex: Patterns of further tensors to save, as the collection `default`.
        include_collections: The collections to save. `losses` is always saved.
        save_all: Whether to save every tensor.
        include_workers: `"one"`: rank 0 writes, and other ranks only their shards. `"all"`: every
            rank writes everything.
        resume: Whether a finished run may be added to.
        on_error: `"warn"` skips a tensor that cannot be read; `"raise"` raises.
        flush_seconds: How often new rows become readable.
        max_buffer_bytes: The most that may wait to be written. Then training waits.
        compression: `"zstd"`, `"lz4"`, `"snappy"`, `"gzip"` or None.
        fsync: Whether to sync each file to a local disk, so that it survives a power cut.
        retention: Bounds the run by a size such as `"10GB"` or an age such as `"7d"`, by thinning
            its older steps; see `tevent.compact`. By default nothing is ever removed.
        storage_options: Passed to fsspec.
        rules: Rules, or their names, to run inside training.
        sync_stop: Whether ranks wait for each other at each iteration, to stop one sooner.
        capture_on_nonfinite: Whether to keep what repeats the first non-finite step.
        config: Hyperparameters, in a dict, a Namespace, a dataclass or the like. They are copied
            into `hook.config`, which the run keeps as it is at the first step.

    Attributes:
        sink_class: For adapters: the kind of `Sink` that reads the framework's tensors.
        loss_regex: For adapters: the pattern of the collection `losses`.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/hook") as hook:
        ...     for step in range(3):
        ...         hook.begin_step()
        ...         hook.save_scalar("loss", 1 / (step + 1))
        >>> tevent.create_trial("runs/hook").tensor("scalar/loss").steps()
        [0, 1, 2]
    """

    sink_class: ClassVar[type[Sink]] = Sink
    loss_regex: ClassVar[str] = LOSS_REGEX

    save_config = Setting(as_save_config)
    reduction_config = Setting(checked_reduction_config)
    include_collections = Setting(collection_names)
    save_all = Setting(_validators.flag)
    collection_manager = Setting[CollectionManager](lambda manager, name: manager)

    out_dir = _attributes.Fixed[str]()
    tensorboard_dir = _attributes.Fixed[str | None]()
    dry_run = _attributes.Fixed[bool]()
    include_workers = _attributes.Fixed[str]()
    _only_checks = False

    def __init__(
        self,
        out_dir: Location | None = None,
        export_tensorboard: bool = False,
        tensorboard_dir: Location | None = None,
        dry_run: bool = False,
        reduction_config: ReductionConfig | None = None,
        save_config: object = None,
        include_regex: str | Iterable[str] | None = None,
        include_collections: str | Iterable[Any] | None = None,
        save_all: bool = False,
        include_workers: str = "one",
        *,
        resume: bool = False,
        on_error: str = "warn",
        flush_seconds: float = 2.0,
        max_buffer_bytes: int = 512 << 20,
        compression: str | None = None,
        fsync: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        rules: Any = (),
        sync_stop: bool = False,
        capture_on_nonfinite: bool = False,
        config: Any = None,
        retention: object = None,
    ) -> None:
        if out_dir is None:
            raise SMDebugRuntimeError("a hook needs out_dir, the folder or URL to record into")
        folder = RunFolder(out_dir, storage_options)
        self.out_dir = os.path.expanduser(os.fspath(out_dir))
        options = checked_options(
            dry_run=dry_run,
            include_workers=include_workers,
            resume=resume,
            on_error=on_error,
            sync_stop=sync_stop,
            capture_on_nonfinite=capture_on_nonfinite,
            retention=retention,
        )
        store_options = checked_options(
            flush_seconds=flush_seconds,
            max_buffer_bytes=max_buffer_bytes,
            compression=compression,
            fsync=fsync,
        )
        self.dry_run = options["dry_run"]
        self.save_config = save_config
        self.reduction_config = reduction_config
        self.save_all = save_all
        self.config = config
        self.include_workers = options["include_workers"]

        self.collection_manager = CollectionManager(loss_regex=self.loss_regex)
        included = [*_validators.flattened(include_collections), CollectionKeys.LOSSES]
        self.include_collections = included
        if include_regex:
            self.include_regex = include_regex
        for collection in included:
            self.collection_manager.add(collection)

        self.tensorboard_dir = destination(out_dir, export_tensorboard, tensorboard_dir)
        rules = checked_specs(rules)
        wanted_path()  # a wrong setting raises now, and not at each tensor
        exported_to = None if self.dry_run else self.tensorboard_dir
        checkpoints = find_checkpoints(folder.root, exported_to)
        all_workers, strict = self.include_workers == "all", options["on_error"] == "raise"
        if self._only_checks:
            return
        before_building()

        # Nothing touches the store before this, so a wrong argument leaves no run behind.
        attempt = Attempt(folder, StoreOptions(**store_options), all_workers, options["resume"])
        session = self.session = Session(self, attempt, self.sink_class, strict)
        _time_calls(session)
        self._stop = Stop(session, options["sync_stop"])
        if options["capture_on_nonfinite"]:  # before the rules, which judge its rows too
            session.listen(NonfiniteCapture(session))
        if rules:  # before the stop, so that a rule's stop applies at once
            session.listen(Rules(session, rules, self._stop.request))
        session.listen(self._stop)
        if exported_to:
            session.listen(Export(attempt, exported_to))
        if options["retention"]:
            from tevent.hook._retention import Keeper  # only now, since it loads the reading side

            session.listen(Keeper(attempt, options["retention"], store_options["compression"]))
        if checkpoints:
            checkpoints.attach(session)
        session.listen(_attributes.LateConfig(session))
        self.add_listeners(session)
        lifetime.watch(session)
        set_hook(self)
        _attributes.report_overrides(self, session)

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in _COPIED and "session" in vars(self):
            self.session.require_open()

    def add_listeners(self, session: Session) -> None:
        """For adapters, which attach their listeners here and so need no constructor.

        Args:
            session: The hook's new session.
        """

    @classmethod
    def check_models(cls, models: list[Any], optimizers: list[Any]) -> None:
        """For adapters, which raise here for what `tevent.watch` cannot handle. No run exists yet.

        Args:
            models: The framework's models.
            optimizers: Those that the script has given, if any.
        """

    def watch_models(self, models: list[Any], optimizers: list[Any]) -> None:
        """For adapters, which register these here, and find the losses and any other optimizers.

        Args:
            models: As for `check_models`.
            optimizers: Likewise.
        """
        raise NotImplementedError

    @classmethod
    def create_from_json_file(cls: type[_H], json_file_path: Location | None = None) -> _H:
        """Builds a hook from SageMaker's JSON configuration.

        Args:
            json_file_path: By default the file that `TEVENT_CONFIG_FILE_PATH` or
                `SMDEBUG_CONFIG_FILE_PATH` names.

        Example:
            >>> import pathlib
            >>> _ = pathlib.Path("hook.json").write_text('{"LocalPath": "runs/json"}')
            >>> Hook.create_from_json_file("hook.json").close()
        """
        return create_hook_from_json_config(cls, json_file_path)

    @classmethod
    def from_config(cls: type[_H], source: ConfigSource, /, **overrides: Any) -> _H:
        """Builds a hook from settings that use the constructor's own names.

        Args:
            source: A JSON or YAML file, or a dict.
            **overrides: Arguments that win over those of `source`.

        Example:
            >>> Hook.from_config({"save_all": True}, out_dir="runs/config").close()
        """
        return _built(cls, read_config(source, overrides))

    @property
    def session(self) -> Session:
        """For adapters; see `tevent.adapter`."""
        try:
            session: Session = vars(self)["session"]
        except KeyError:
            raise AttributeError("this hook's constructor has not run") from None
        if session.stopwatch.catch_up:
            session.catch_up()
        return session

    @session.setter
    def session(self, session: Session) -> None:
        vars(self)["session"] = session

    @property
    def config(self) -> dict[str, Any]:
        """The hyperparameters. They may be edited or replaced until the first step."""
        config: dict[str, Any] = vars(self)["config"]
        return config

    @config.setter
    def config(self, config: Any) -> None:
        vars(self)["config"] = checked_config(config, "config")

    @property
    def include_regex(self) -> list[str] | None:
        """The patterns of the collection `default`, if it is included. Setting them includes it."""
        is_included = CollectionKeys.DEFAULT in self.include_collections
        return self.get_collection(CollectionKeys.DEFAULT).include_regex if is_included else None

    @include_regex.setter
    def include_regex(self, patterns: str | Iterable[str] | None) -> None:
        self.get_collection(CollectionKeys.DEFAULT).include_regex = patterns
        if patterns:
            self.include_collections = [*self.include_collections, CollectionKeys.DEFAULT]

    @property
    def should_stop(self) -> bool:
        """Whether a rule, in this process or another, has asked the job to stop."""
        return self._stop.is_due

    @property
    def step(self) -> int:
        """The global step: -1 before the first."""
        return self.session.clock.step

    @step.setter
    def step(self, step: int) -> None:
        _attributes.refuse_counter()

    @property
    def mode(self) -> ModeKeys:
        """The mode that `set_mode` was last given. Assigning to it calls `set_mode`."""
        return ModeKeys[self.session.clock.named_mode or "GLOBAL"]

    @mode.setter
    def mode(self, mode: ModeKeys) -> None:
        self.set_mode(mode)

    @property
    def train_step(self) -> int:
        """The training iterations that were complete when the latest step began."""
        return self.session.clock.train_step

    @property
    def mode_steps(self) -> dict[ModeKeys, int]:
        """The latest step of each mode: -1 before its first."""
        counters = self.session.clock.counters
        return _attributes.Counters({mode: counters[mode.name] for mode in ModeKeys})

    @property
    def worker(self) -> str:
        """This process's name in the run, such as `worker_0`."""
        return self.session.attempt.rank.worker

    def set_mode(self, mode: ModeKeys) -> None:
        """Sets the mode of the steps that begin from now on.

        Args:
            mode: `tevent.modes.TRAIN`, `EVAL`, `PREDICT` or `GLOBAL`.
        """
        self.session.clock.mode_named(checked_mode(mode).name)
        self.session.require_open()

    def get_collection(self, name: str, create: bool = True) -> Collection:
        """One of the hook's collections. Edits to it apply from then on.

        Args:
            name: Such as `"weights"`, or a name of your own.
            create: Whether to make the collection if there is none, instead of raising.

        Example:
            >>> with Hook("runs/collection", include_collections=["attention"]) as hook:
            ...     hook.get_collection("attention").include("attn")
        """
        return self.collection_manager.get(name, create)

    def get_collections(self) -> dict[str, Collection]:
        """All of the hook's collections, by name."""
        return self.collection_manager.get_collections()

    def add_collection(self, collection: Collection | str) -> None:
        """Adds a collection, which is saved if `include_collections` names it.

        Args:
            collection: A `Collection`, or the name of a new one.
        """
        self.collection_manager.add(collection)
        self.session.require_open()

    def begin_step(self, step: int | None = None) -> None:
        """Ends the open step and begins another. From now on, forward calls count no steps.

        Args:
            step: Its global number, which must be later than the last. By default the next.

        Raises:
            StopTraining: A rule has asked the job to stop.

        Example:
            >>> with Hook("runs/steps") as hook:
            ...     hook.begin_step(100)
            ...     hook.save_scalar("loss", 0.5)
            >>> hook.step
            100
        """
        if self.session.require_open():
            self.session.begin_step(
                None if step is None else _validators.step_number(step, "step", 0)
            )

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] = CollectionKeys.DEFAULT,
    ) -> None:
        """Records a value as it is now, if one of its collections is due at this step.

        A loss is also recorded at the first step at which it is not finite.

        Args:
            tensor_name: The name that it is stored under.
            tensor_value: An array, a framework's tensor, a number, a string, or lists of them.
            collections_to_write: The collections that it belongs to, active or not.

        Example:
            >>> with Hook("runs/tensor") as hook:
            ...     hook.save_tensor("labels", [3, 1, 4])
        """
        session, name = self.session, _validators.tensor_name(tensor_name)
        if type(collections_to_write) is str:
            collections: tuple[str, ...] = (collections_to_write,)
        else:
            given = _validators.flattened(collections_to_write)
            collections = tuple(map(collection_name, given)) or (CollectionKeys.DEFAULT,)
        if tensor_value is None:
            session.warn_once(("skipped", name), f"{name!r} is not recorded: its value is None")
            return
        session.save_tensor(name, tensor_value, collections)

    def save_tensors(
        self, nested: Any, collections_to_write: str | Iterable[str] = CollectionKeys.DEFAULT
    ) -> None:
        """Calls `save_tensor` for each leaf, under its keys joined with dots.

        Args:
            nested: Dicts, lists, tuples, dataclasses and pytree nodes, nested to any depth.
            collections_to_write: As for `save_tensor`.

        Example:
            >>> with Hook("runs/tensors") as hook:
            ...     hook.save_tensors({"dense": {"kernel": 0.5}})  # saved as dense.kernel
        """
        collections = list(_validators.flattened(collections_to_write))
        for name, value in named_leaves(nested):
            if value is nested:
                raise SMDebugTypeError(
                    f"save_tensors takes a dict, list or dataclass, not a {type(nested).__name__}; "
                    "save_tensor takes one tensor"
                )
            self.save_tensor(name, value, collections)

    def save_scalar(
        self, name: str, value: Any, sm_metric: bool = False, timestamp: float | None = None
    ) -> None:
        """Records one number at every call, whatever the schedules say.

        Args:
            name: It is stored as `scalar/<name>`.
            value: A number, or a tensor of one element.
            sm_metric: smdebug's scripts pass it. Nothing is sent to SageMaker Metrics.
            timestamp: Seconds since 1970; by default now.

        Example:
            >>> with Hook("runs/scalar") as hook:
            ...     hook.save_scalar("accuracy", 0.9)
        """
        self.session.save_scalar(name, value, timestamp)
        if sm_metric and _ON_SAGEMAKER in os.environ:
            self.session.warn_once(
                "sm_metric", "sm_metric=True is stored in the run, but not in SageMaker Metrics"
            )

    def state_dict(self) -> dict[str, Any]:
        """The step counters, to keep with a checkpoint."""
        self.session.tell("counting")
        mode_steps = dict(self.session.clock.counters)
        train_step = mode_steps.pop(TRAIN_STEP)
        return {"step": self.step, "mode_steps": mode_steps, TRAIN_STEP: train_step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on after a checkpoint. The run's later steps are hidden once the next step begins.

        Args:
            state: What `state_dict` returned.

        Example:
            >>> with Hook("runs/resumed") as hook:
            ...     hook.load_state_dict({"step": 99, "mode_steps": {}})
            ...     hook.begin_step()
            ...     hook.save_scalar("loss", 0.5)
            >>> hook.step
            100
        """
        if self.session.require_open():
            self.session.load_counters(counters_of_state(state))

    def flush(self) -> None:
        """Returns when all that was recorded is stored. It does not end the step.

        Raises:
            DataLossError: Some rows or values could not be stored.
        """
        self.session.flush()
        if writer := self.session.attempt.writer:
            writer.raise_losses()

    def close(self) -> None:
        """Ends the step and the run, and takes the hook off the model. A second call does nothing.

        Raises:
            DataLossError: Some rows or values could not be stored.
        """
        session = self.session
        if not session.clock.is_stopped:
            session.end(lifetime.failure_under_way(session))
            if writer := session.attempt.writer:
                writer.raise_losses(session.sink.strict)

    def remove(self) -> None:
        """`close`, by the name that frameworks give to taking a hook off."""
        self.close()

    def __enter__(self: _H) -> _H:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self.session.end(lifetime.describe(error))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned DataLoader worker gets with its dataset, records nothing."""
        settings = {name: value for name, value in vars(self).items() if name in _COPIED}
        clock = self.session.clock
        settings["config"] = storable_config(self.config, lambda key, message: None)
        return _inert_copy, (type(self), settings, clock.counters, clock.named_mode)


_attributes.explain_unused_names(Hook)

_COPIED = {
    *("out_dir", "tensorboard_dir", "dry_run", "include_workers", "save_all", "config"),
    *("include_collections", "save_config", "reduction_config", "collection_manager"),
}


def _time_calls(session: Session) -> None:
    """Counts the calls that a script makes itself into the run's cost, as callbacks are counted."""
    stopwatch = session.stopwatch
    session.attempt.seconds_in_hook = lambda: stopwatch.seconds
    for name in ("begin_step", "save_tensor", "save_scalar", "record_result", "flush", "end"):
        setattr(session, name, stopwatch.timed(getattr(session, name)))


def _inert_copy(
    kind: type[_H], settings: dict[str, Any], counters: dict[str, int], mode: str | None
) -> _H:
    copy = kind.__new__(kind)
    vars(copy).update(settings)
    session = copy.session = Session(copy, Attempt.absent(), kind.sink_class, strict=False)
    session.clock.counters, session.clock.named_mode = counters, mode
    copy._stop = Stop(session, synchronised=False)
    copy.add_listeners(session)
    session.disown()
    return copy


def checked_settings(
    kind: type[Hook], out_dir: Location, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Raises for wrong arguments as the constructor does, but touches neither store nor process."""
    known = [*inspect.signature(Hook).parameters, *inspect.signature(kind).parameters]
    for name in arguments.keys() - set(known):
        hint = did_you_mean(name, [*known, "optimizer", "budget"])
        raise SMDebugTypeError(f"there is no argument {name!r}{hint}")
    hook = kind.__new__(kind)
    hook._only_checks = True
    kind.__init__(hook, out_dir, **arguments)
    return {name: value for name, value in vars(hook).items() if name in _COPIED}


def create_hook_from_json_config(
    hook_cls: type[_H],
    json_config_path: Location | None,
    default_values: Mapping[str, Any] | None = None,
) -> _H:
    """Builds a hook from SageMaker's JSON configuration, as smdebug's function of this name does.

    Args:
        hook_cls: The framework's `Hook`.
        json_config_path: As for `Hook.create_from_json_file`.
        default_values: Values for the hook parameters that the file leaves out.
    """
    return _built(
        hook_cls, read_hook_settings(json_config_path, default_values), **sagemaker_arguments()
    )


def _built(hook_cls: type[_H], settings: HookSettings, **overrides: Any) -> _H:
    hook = hook_cls(**{**settings.arguments, **overrides})
    settings.apply_to(hook.collection_manager)
    return hook


_current: Hook | None = None


def set_hook(custom_hook: Hook) -> None:
    """Makes a hook the one that `get_hook` returns. Building a hook does that too.

    Args:
        custom_hook: Any hook.
    """
    global _current
    if not isinstance(custom_hook, Hook):
        raise SMDebugTypeError(f"expected a Hook, not {custom_hook!r}")
    _current = custom_hook


def del_hook() -> None:
    """Makes `get_hook` forget its hook, which stays open."""
    global _current
    _current = None


def current_hook(
    hook_class: type[Hook], json_config_path: Location | None, create: bool
) -> Hook | None:
    """The last hook that was built or set, if any. A framework's `get_hook` calls this.

    Args:
        hook_class: The framework's `Hook`.
        json_config_path: As for `Hook.create_from_json_file`.
        create: Whether to build one from that file, if the file exists and no hook does.
    """
    if _current is None and create and os.path.exists(config_file_path(json_config_path)):
        hook_class.create_from_json_file(json_config_path)
    return _current
