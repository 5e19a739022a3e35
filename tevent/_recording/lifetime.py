"""Closes the open hooks when the process ends or is told to, and silences them after a fork."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any, Protocol

SIGTERM_FLUSH_SECONDS = 10.0  # the program's own handler needs the rest of the notice


class Closable(Protocol):
    def _end(self, error: str | None) -> None: ...
    def _flush_within(self, seconds: float) -> None: ...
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
    catch_sigterm()


def release(hook: Closable) -> None:
    _open_hooks.pop(hook, None)
    if not _open_hooks:
        _restore_sigterm()


class _OnSigterm:
    """Saves what was recorded, then does what the signal would have done without tevent."""

    received = False

    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _OnSigterm.received = bool(_open_hooks)
        # A later handler that calls the one it found would have found none without tevent.
        if callable(self.previous) or signal.getsignal(number) is not self:
            # The program may go on, so its hooks stay open.
            for hook in list(_open_hooks):
                hook._flush_within(SIGTERM_FLUSH_SECONDS)
            if callable(self.previous):
                self.previous(number, frame)
            return
        signal.signal(number, signal.SIG_DFL)  # so that a second one ends the wait
        try:
            for hook in list(_open_hooks):
                hook._end("SIGTERM")
        finally:
            signal.raise_signal(number)
            os._exit(128 + number)  # a container's first process outlives its own signals


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def catch_sigterm() -> None:
    current = signal.getsignal(signal.SIGTERM)
    # None is a handler that was not set from Python, and so cannot be called from it.
    if (
        _may_set_handlers()
        and not isinstance(current, _OnSigterm)
        and current not in (None, signal.SIG_IGN)
    ):
        signal.signal(signal.SIGTERM, _OnSigterm(current))


def _restore_sigterm() -> None:
    _OnSigterm.received = False
    current = signal.getsignal(signal.SIGTERM)
    if _may_set_handlers() and isinstance(current, _OnSigterm):
        signal.signal(signal.SIGTERM, current.previous)


def describe(error: BaseException | None) -> str | None:
    """None for an ending that is no failure. Only the type: a message may hold a secret."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        # A job that leaves because it was told to has not finished, and may be started again.
        return "SIGTERM" if _OnSigterm.received else None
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
    _restore_sigterm()


os.register_at_fork(after_in_child=_disown_all)
