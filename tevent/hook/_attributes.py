"""Keeps a script's calls, overrides and assignments from being lost without a word."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from tevent._session.listener import Listener
from tevent._session.session import Session
from tevent._warnings import warn_safely
from tevent.config._hyperparameters import storable_config

_T = TypeVar("_T")

# The members of smdebug's hooks that scripts call, override or set, with what to do instead.
_OF_SMDEBUG = {
    "forward_hook forward_pre_hook fhook module_maps _write_inputs _write_outputs _write "
    "_recursive_apply _closure_for_registering_forward_hook": (
        "choose layers with collections, and to record more of one, call save_tensor() from a "
        "forward hook of your own on it"
    ),
    "backward_hook bhook _backward_apply": (
        "the collection 'gradients' records those of parameters; give any other to save_tensor() "
        "as 'gradient/<name>'"
    ),
    "_save_for_tensor _write_for_tensor _write_raw_tensor _write_raw_tensor_simple _log_params "
    "_log_param _make_numpy_array _save_custom_tensors_post_step": "save_tensor() records a value",
    "should_save_tensor_or_collection _get_collections_to_save_for_step": (
        "save_tensor() itself skips what is not due, and a SaveConfig says when that is"
    ),
    "_prepare_collections has_default_configuration has_default_hook_configuration": (
        "get_collections() gives the collections, which may be edited at any time"
    ),
    "_get_reduction_of_data": "a ReductionConfig chooses the reductions",
    "_increment_step": "begin_step() begins a step",
    "export_collections _initialize_writers _close_writers": "flush() stores all that is waiting",
    "last_saved_step": "a trial's steps() lists those that are saved",
    "logger": "tevent.core.logger.get_logger() gives one",
    "_cleanup": "close() ends the run",
    "_get_worker_name _get_num_workers": "workers are named by their rank in the job",
    "save_all_workers chief_worker": "pass include_workers to the constructor",
    "record_trace_events log_trace_event log_outstanding_timeline_metrics _export_model": (
        "there is no profiler, and no export of a model's graph"
    ),
}
_NOT_READ_AGAIN = {
    "export_tensorboard resume on_error flush_seconds max_buffer_bytes compression fsync "
    "retention storage_options rules sync_stop capture_on_nonfinite": "pass it to the constructor",
    "save_interval save_steps start_step end_step": "it belongs to hook.save_config",
}


_SMDEBUG_NAMES = " ".join(_OF_SMDEBUG).split()


def _is_ours(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "tevent"


class _Unused:
    """A name that the hook makes no use of. Reading it raises, and assigning to it warns."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self.advice = name, advice

    def __get__(self, hook: object, owner: type | None = None) -> Any:
        if hook is None:
            return self
        if self._name not in vars(hook):
            raise AttributeError(f"tevent's hooks have no {self._name}; {self.advice}")
        return vars(hook)[self._name]

    def __set__(self, hook: Any, value: object) -> None:
        vars(hook)[self._name] = value
        # A subclass may keep data of its own under such a name.
        if _is_ours(type(hook)) or (callable(value) and self._name in _SMDEBUG_NAMES):
            warn_safely(f"assigning to a hook's {self._name} has no effect; {self.advice}")


_UNUSED = {
    name: _Unused(name, advice)
    for names, advice in (_OF_SMDEBUG | _NOT_READ_AGAIN).items()
    for name in names.split()
}


def explain_unused_names(hook_class: type) -> None:
    for name, unused in _UNUSED.items():
        setattr(hook_class, name, unused)


def report_overrides(hook: object, session: Session) -> None:
    """Tells of each method of a subclass that smdebug would call, and that is never called here."""
    for name in _SMDEBUG_NAMES:
        owner = next(kind for kind in type(hook).__mro__ if name in vars(kind))
        if not _is_ours(owner) and callable(getattr(owner, name)):
            session.report_gap(
                ("override", name),
                f"{type(hook).__name__}.{name} is never called by tevent, so what it would record "
                f"is missing; {_UNUSED[name].advice}",
            )


class Fixed(Generic[_T]):
    """An attribute that the constructor sets, once."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, hook: object, value: object) -> None:
        # A subclass may well store the argument again, or before it calls the constructor.
        earlier = vars(hook).get(self._name)
        if "session" not in vars(hook):
            vars(hook)[self._name] = value
        elif value != earlier and os.path.expanduser(str(value)) != earlier:
            raise AttributeError(
                f"{self._name} cannot change once a hook is built; pass it to the constructor"
            )

    if TYPE_CHECKING:  # without __get__, Python reads the hook's dict directly

        def __get__(self, hook: object, owner: type | None = None) -> _T: ...


def refuse_counter(*_: object, **__: object) -> NoReturn:
    raise AttributeError(
        "a hook's step counters cannot be edited; begin_step(step) names a step, and "
        "load_state_dict() goes on from a checkpoint"
    )


class Counters(dict[Any, int]):
    """A copy of the clock's, on which an edit would be lost."""

    __setitem__ = __delitem__ = __ior__ = update = refuse_counter

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class LateConfig(Listener):
    """Tells of an edit to `hook.config` that came after the run had stored it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._stored: dict[str, Any] | None = None

    def _config(self) -> dict[str, Any]:
        return storable_config(self._session.planner.settings.config, lambda key, message: None)

    def attempt_began(self) -> None:
        self._stored = self._config() if self._session.attempt.writer else None

    def finishing(self) -> None:
        if (stored := self._stored) is not None and (now := self._config()) != stored:
            keys = [key for key in stored | now if stored.get(key, ...) != now.get(key, ...)]
            warn_safely(
                f"the run holds its config as it was at the first step, without the later edits "
                f"to {keys}; save_scalar() records a number that changes"
            )
