"""Gives a trainer's callback its hook."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from tevent._session import lifetime
from tevent._session.budget import BUDGET
from tevent.adapter._trainer import TrainerLink
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.hook import Hook
from tevent.hook._hook import checked_settings
from tevent.hook._watching import checked_budget, watching_hook

_H = TypeVar("_H", bound=Hook)
_built: weakref.WeakSet[Hook] = weakref.WeakSet()


class HookSource(Generic[_H]):
    """Holds a callback's arguments until the trainer shows its model, in the process that trains.

    Args:
        hook_class: The framework's `Hook`.
        hook: One that the script has built, or None.
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        arguments: The other arguments of `hook_class`.

    Example:
        >>> import torch, tevent.pytorch
        >>> source = HookSource(tevent.pytorch.Hook, None, "runs/source", None, {})
        >>> source.hook_for(torch.nn.Linear(2, 1)).close()
    """

    def __init__(
        self,
        hook_class: type[_H],
        hook: _H | None,
        out_dir: str | os.PathLike[str] | None,
        budget: float | None,
        arguments: Mapping[str, Any],
    ) -> None:
        if not (hook is None or isinstance(hook, hook_class)):
            name = f"{hook_class.__module__.removesuffix('.hook')}.Hook"
            raise SMDebugTypeError(f"expected a {name}, not {hook!r}; a folder goes in out_dir=")
        self._has_arguments = checked_budget(budget) != BUDGET or bool(out_dir or arguments)
        if hook and self._has_arguments:
            raise SMDebugValueError("give either a hook or the arguments for one, not both")
        checked_settings(hook_class, out_dir or "unnamed", dict(arguments))
        self._hook, self._class, self._arguments = hook, hook_class, (out_dir, budget, arguments)

    def hook_for(self, *models: Any) -> _H:
        """The script's hook, or the one of `tevent.watch` for these models, or else a new one.

        Args:
            *models: The trainer's.
        """
        if self._hook:
            return self._hook
        for session in lifetime.open_sessions():
            hook = session.planner.settings
            if session.attempt.is_tentative or (self._has_arguments and hook in _built):
                continue  # that of `tevent run`, or of an earlier callback, gives way to a new one
            if isinstance(hook, self._class) and any(map(TrainerLink(hook).watches, models)):
                if self._has_arguments:
                    message = f"the callback's arguments give way to watch's, in {hook.out_dir}"
                    session.warn_once("callback", message)
                return hook
        self._class.check_models(list(models), [])
        _built.add(hook := watching_hook(self._class, *self._arguments, models))
        hook.watch_models(list(models), [])
        return hook
