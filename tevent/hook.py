"""The framework-neutral hook."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, TypeVar

from tevent._core.recorder import Request
from tevent._core.view import View, view_of
from tevent._devices.device import DeviceTensor, GraphCapture
from tevent._session import lifetime
from tevent._session.nested import named_leaves
from tevent._session.session import Capture
from tevent._session.singleton import set_hook
from tevent._session.sources import Strings, is_tensor_of_one
from tevent._session.steps import GLOBAL, counters_of_state, whole_number
from tevent._store.files.folder import Location, RunFolder
from tevent._store.write.options import StoreOptions
from tevent._tensorboard import destination, sagemaker_arguments
from tevent.config import _validators
from tevent.config._collection import Collection, CollectionKeys, CollectionManager, collection_name
from tevent.config._document import ConfigSource, read_config
from tevent.config._modes import ModeKeys, checked_mode
from tevent.config._options import HookSettings, checked_options
from tevent.config._reductions import ReductionConfig
from tevent.config._sagemaker import read_hook_settings
from tevent.exceptions import (
    SMDebugRuntimeError,
    SMDebugTypeError,
    SMDebugValueError,
)

__all__ = ["Hook"]

_H = TypeVar("_H", bound="Hook")


class Hook(Capture):
    """Records tensors into the run at `out_dir`. docs/api.md describes each argument.

    It closes by itself when the process exits.
    """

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
        self.include_workers = options["include_workers"]

        self.collection_manager = CollectionManager(loss_regex=self._LOSS_REGEX)
        included = [*_validators.flattened(include_collections), CollectionKeys.LOSSES]
        if include_regex:
            self.get_collection(CollectionKeys.DEFAULT).include(include_regex)
            included.append(CollectionKeys.DEFAULT)
        self.include_collections = included
        for collection in included:
            self.collection_manager.add(collection)

        self.tensorboard_dir = destination(out_dir, export_tensorboard, tensorboard_dir)
        self._open(
            folder,
            StoreOptions(**store_options),
            all_workers=self.include_workers == "all",
            resume=options["resume"],
            strict=options["on_error"] == "raise",
            rules=_rule_specs(rules),
            sync_stop=options["sync_stop"],
            capture_on_nonfinite=options["capture_on_nonfinite"],
        )
        set_hook(self)

    @classmethod
    def create_from_json_file(cls: type[_H], json_file_path: Location | None = None) -> _H:
        """Reads SageMaker's JSON from the path, else from the one that `TEVENT_CONFIG_FILE_PATH`
        or `SMDEBUG_CONFIG_FILE_PATH` names."""
        return create_hook_from_json_config(cls, json_file_path)

    @classmethod
    def from_config(cls: type[_H], source: ConfigSource, /, **overrides: Any) -> _H:
        """From a JSON or YAML file, or a dict, that uses the constructor's own names."""
        return _built(cls, read_config(source, overrides))

    @property
    def should_stop(self) -> bool:
        """Whether a rule, in this process or another, has asked the job to stop."""
        return self._stop.is_due

    @property
    def step(self) -> int:
        """The global step: -1 before the first."""
        return self._counters[GLOBAL]

    @property
    def mode(self) -> ModeKeys:
        return ModeKeys[self._mode_name]

    @property
    def mode_steps(self) -> dict[ModeKeys, int]:
        """The latest step of each mode: -1 before its first."""
        return {ModeKeys[name]: count for name, count in self._counters.items()}

    @property
    def worker(self) -> str:
        return self._attempt.rank.worker

    def set_mode(self, mode: ModeKeys) -> None:
        """Applies from the next step on."""
        self._mode_name = checked_mode(mode).name

    def get_collection(self, name: str, create: bool = True) -> Collection:
        return self.collection_manager.get(name, create)

    def get_collections(self) -> dict[str, Collection]:
        return self.collection_manager.get_collections()

    def add_collection(self, collection: Collection | str) -> None:
        self.collection_manager.add(collection)

    def begin_step(self, step: int | None = None) -> None:
        """Ends the open step and begins the next, or the later one given. From now on, forward
        calls do not count steps."""
        if self._closed:
            self._warn_closed()
            return
        self._explicit_steps = True
        self._next_step(None if step is None else whole_number(step, "step", 0))

    def save_tensor(
        self,
        tensor_name: str,
        tensor_value: Any,
        collections_to_write: str | Iterable[str] = CollectionKeys.DEFAULT,
    ) -> None:
        """Records the value as it is now, if one of its collections is due at this step, or if it
        is a loss and non-finite for the first time."""
        name = _validators.tensor_name(tensor_name)
        if type(collections_to_write) is str:
            collections: tuple[str, ...] = (collections_to_write,)
        else:
            given = _validators.flattened(collections_to_write)
            collections = tuple(map(collection_name, given)) or (CollectionKeys.DEFAULT,)
        if tensor_value is None:
            self._warn_once(("skipped", name), f"{name!r} is not recorded: its value is None")
            return
        self._enrol(name, collections)
        plan = self._plan_for_saving()
        if plan and (request := plan.request(name, "custom", collections)):
            self._record(request, tensor_value)

    def save_tensors(
        self, nested: Any, collections_to_write: str | Iterable[str] = CollectionKeys.DEFAULT
    ) -> None:
        """Saves each leaf of nested dicts, lists and dataclasses, under a name like `a.b.0`."""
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
        """Records one number as `scalar/<name>`, whatever the schedules say. `timestamp` is in
        seconds since 1970. `sm_metric` has no effect."""
        try:
            request = self._scalar_requests[name]
        except (KeyError, TypeError):
            full_name = f"scalar/{_validators.tensor_name(name)}"
            request = self._scalar_requests[name] = Request(full_name, "scalar", keep=True)
        try:
            if type(value) is not float:
                value = self._scalar_source(name, value)
        except Exception as error:
            if not (isinstance(error, GraphCapture) or is_tensor_of_one(value)):
                raise
            self._skip(request.name, error)  # it was one number, but cannot be read
            return
        if (self._in_step or self._plan_for_saving()) and (recorder := self._recorder):
            microseconds = None if timestamp is None else round(timestamp * 1e6)
            if type(value) is not DeviceTensor:
                recorder.record(request, value, microseconds)
                return
            try:
                self._scheduled(recorder).record(request, value, microseconds)
            except Exception as error:
                self._skip(request.name, error)

    def _scalar_source(self, name: str, value: Any) -> object:
        try:
            source = self._source(value)
            if isinstance(source, DeviceTensor):
                view: DeviceTensor | View | None = source
            else:
                view = None if isinstance(source, Strings) else view_of(source)
        except (SMDebugTypeError, SMDebugValueError) as error:
            raise SMDebugTypeError(f"scalar {name!r} must be one number: {error}") from error
        if view is None or view.numel != 1:
            found = repr(value) if view is None else f"{view.numel} elements"
            raise SMDebugTypeError(f"scalar {name!r} must be one number, not {found}")
        return view

    def state_dict(self) -> dict[str, Any]:
        """The step counters, to keep with a checkpoint."""
        return {"step": self.step, "mode_steps": dict(self._counters)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from the step after the one in `state`. What the run holds from there on is
        hidden from readers once that step begins."""
        if self._closed:
            self._warn_closed()
        else:
            self._load_counters(counters_of_state(state))

    def flush(self) -> None:
        """Returns when all that was recorded is stored. Raises `DataLossError` if any is lost."""
        self._flush_within(math.inf)
        if writer := self._attempt.writer:
            writer.raise_losses()

    def close(self) -> None:
        """Ends the open step and the run, then does as `flush`. Calling it again does nothing."""
        if not self._closed:
            self._end(lifetime.failure_under_way(self))
            if writer := self._attempt.writer:
                writer.raise_losses(self._raises)

    def remove(self) -> None:
        """`close` by the name that frameworks use: it leaves no trace on their objects."""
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
            self._end(lifetime.describe(error))


def create_hook_from_json_config(
    hook_cls: type[_H],
    json_config_path: Location | None,
    default_values: Mapping[str, Any] | None = None,
) -> _H:
    return _built(
        hook_cls, read_hook_settings(json_config_path, default_values), **sagemaker_arguments()
    )


def _rule_specs(value: object) -> list[object]:
    """One rule, or several. Their faults show now, though they are bound at the first step."""
    specs = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    if specs:
        from tevent.rules._specs import check_spec

        for spec in specs:
            check_spec(spec)
    return specs


def _built(hook_cls: type[_H], settings: HookSettings, **overrides: Any) -> _H:
    hook = hook_cls(**{**settings.arguments, **overrides})
    settings.apply_to(hook.collection_manager)
    return hook
