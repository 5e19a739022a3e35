"""Builds the hook behind `tevent.watch`, for any framework."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tevent._session.budget import BUDGET, Budget
from tevent._session.counters import counters_at
from tevent._session.listener import Listener
from tevent._session.routine import Routine
from tevent._store.files.folder import Location, RunFolder
from tevent.config import Collection, CollectionKeys, ReductionConfig, SaveConfig, _validators
from tevent.config._collection import WATCHED
from tevent.exceptions import SMDebugValueError
from tevent.hook import _folders, _hook
from tevent.hook._hook import Hook, _inert_copy, checked_settings
from tevent.hook._jobs import Job, current_job, is_first_rank
from tevent.hook._lifecycle import Lifecycle, close_replaced

_H = TypeVar("_H", bound=Hook)
_COLLECTIONS = (
    *(CollectionKeys.WEIGHTS, CollectionKeys.BIASES, CollectionKeys.GRADIENTS),
    *(CollectionKeys.UPDATES, CollectionKeys.BUFFERS),
)
_EDITABLE = (
    *("collection_manager", "include_collections", "save_all"),
    *("save_config", "reduction_config", "config"),
)


@dataclass
class Recipe(Listener):
    """What a copy of a hook lacks to record in another process."""

    budget: float | None
    arguments: dict[str, Any]

    def revive(self, copy: Hook, models: list[Any]) -> None:
        """The same object becomes an open hook, since the script and its models may hold it."""
        edited, out_dir = {name: getattr(copy, name) for name in _EDITABLE}, copy.out_dir
        copy.session.end(None)  # a fork has left its listeners in place
        vars(copy).clear()
        arguments = {**self.arguments, "resume": True}
        watching_hook(type(copy), out_dir, self.budget, arguments, models, in_place_of=copy)
        for name, value in edited.items():
            setattr(copy, name, value)
        copy.watch_models(models, [])


def checked_budget(budget: object) -> float | None:
    share = None if budget is None else _validators.positive_number(budget, "budget")
    if share is not None and share >= 1:
        raise SMDebugValueError(
            f"budget must be a share of the training time below 1, such as 0.02 for 2%, not "
            f"{budget!r}; None records everything"
        )
    return share


def is_disabled() -> bool:
    return _validators.flag(os.environ.get("TEVENT_DISABLE") or False, "TEVENT_DISABLE")


def _follow_job(hook: Hook, job: Job, lifecycle: Lifecycle) -> RunFolder | None:
    """Moves a hook to another default folder, if its job was not the one that it seemed."""
    if (actual := current_job(has_begun=True)).key == job.key:
        return None
    hook.session.attempt.withdraw()
    if job.is_alone:
        _folders.remove_if_empty(hook.out_dir)
    vars(hook)["out_dir"], lifecycle.is_announced = _folders.default_folder(actual), False
    folder = RunFolder(hook.out_dir)
    _folders.used.add(folder.identity)
    return folder


def watching_hook(
    hook_class: type[_H],
    out_dir: Location | None = None,
    budget: float | None = BUDGET,
    arguments: Mapping[str, Any] | None = None,
    models: Sequence[object] = (),
    *,
    is_tentative: bool = False,
    in_place_of: _H | None = None,
) -> _H:
    """A hook with the folder, the collections and the budget of `tevent.watch`, and no model yet.

    Args:
        hook_class: The framework's `Hook`.
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        arguments: The other arguments of `hook_class`.
        models: Those that it is meant for, if they are known. Their earlier hooks are closed.
        is_tentative: Whether it prints nothing, and leaves no run, until its first step.
        in_place_of: A blank instance, which becomes the hook.

    Example:
        >>> watching_hook(Hook, "runs/watching").close()
    """
    share = checked_budget(budget)
    recipe = Recipe(share, {k: v for k, v in (arguments or {}).items() if k not in _EDITABLE})
    defaults = {"reduction_config": ReductionConfig(), "save_config": SaveConfig(save_interval=1)}
    arguments = {**defaults, **(arguments or {})}
    asked = list(_validators.flattened(arguments.get("include_collections")))
    arguments["include_collections"] = [*asked, *_COLLECTIONS, Collection(WATCHED, [".*"])]
    if out_dir is None:
        out_dir = os.environ.get("TEVENT_DIR") or None
    settings = checked_settings(
        hook_class, _folders.RUNS if out_dir is None else out_dir, arguments
    )
    if is_disabled():
        return _inert_copy(hook_class, settings, counters_at(-1, {}), None)

    _hook.before_building()  # which may free a folder
    busy, job = close_replaced(models), current_job()
    first = _folders.default_folder(job) if out_dir is None else os.fspath(out_dir)
    resumes = _validators.flag(arguments.get("resume", False), "resume")
    location = _folders.free_folder(first, arguments.get("storage_options"), resumes, busy)
    hook = in_place_of or hook_class.__new__(hook_class)
    hook_class.__init__(hook, location, **arguments)
    session = hook.session
    session.listen(recipe)
    session.attempt.is_tentative = is_tentative
    _folders.used.add(session.attempt.folder.identity)
    session.planner.excuse(*_COLLECTIONS, WATCHED)
    if share is not None:
        session.budget = session.listen(Budget(session, share))
        session.routine = Routine(session)
    lifecycle = session.listen(Lifecycle(session, share, models))
    if out_dir is None:
        session.attempt.final_folder = functools.partial(_follow_job, hook, job, lifecycle)
    if in_place_of:  # the process that it came from has named the folder
        lifecycle.is_announced = True
    elif is_first_rank() and not is_tentative:
        lifecycle.announce()
    return hook
