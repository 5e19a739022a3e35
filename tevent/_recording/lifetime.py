"""Closes the open hooks when the process ends, and silences them in a forked child."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from typing import Protocol


class Closable(Protocol):
    def _end(self, error: str | None) -> None: ...
    def _disown(self) -> None: ...


# Each hook, with the last uncaught exception from before it was built.
_open_hooks: dict[Closable, BaseException | None] = {}


def _last_uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def watch(hook: Closable) -> None:
    _open_hooks[hook] = _last_uncaught()
    # Registered anew, so that it runs before the exit handlers of libraries imported meanwhile.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    if multiprocessing.parent_process():  # such a child may leave without running atexit
        multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)


def release(hook: Closable) -> None:
    _open_hooks.pop(hook, None)


def describe(error: BaseException | None) -> str | None:
    """None for an ending that is no failure. Only the type: a message may hold a secret."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    return type(error).__name__


def _close_at_exit() -> None:
    interactive = hasattr(sys, "ps1")
    for hook, earlier in list(_open_hooks.items()):
        # multiprocessing runs its finalizers while the child's exception is still on its way.
        error = sys.exc_info()[1] or (None if _last_uncaught() is earlier else _last_uncaught())
        hook._end(None if interactive else describe(error))


def _disown_all() -> None:
    for hook in _open_hooks:
        hook._disown()
    _open_hooks.clear()


os.register_at_fork(after_in_child=_disown_all)
