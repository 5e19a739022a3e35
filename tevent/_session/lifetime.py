"""Closes the open sessions when the process ends or is told to, and silences them after a fork."""

from __future__ import annotations

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from types import FrameType
from typing import Any, Protocol

from tevent._session import exit_status, signals
from tevent._session.unwinding import exception_on_its_way

SIGTERM_FLUSH_SECONDS = 10.0  # the program's own handler needs the rest of the notice


class Closable(Protocol):
    def end(self, error: str | None) -> None: ...
    def flush(self, seconds: float) -> None: ...
    def disown(self) -> None: ...


# Each session, with the last uncaught exception from before it was built.
_open_sessions: dict[Closable, BaseException | None] = {}


def _last_uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)


def watch(session: Closable) -> None:
    _open_sessions[session] = _last_uncaught()
    # Registered anew, so that it runs before the exit handlers of libraries imported meanwhile.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    if multiprocessing.parent_process():  # such a child may leave without running atexit
        multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)
    exit_status.watch()
    catch_sigterm()


def open_sessions() -> list[Any]:
    return list(_open_sessions)


def release(session: Closable) -> None:
    _open_sessions.pop(session, None)
    if not _open_sessions:
        signals.release()


def catch_sigterm() -> None:
    signals.watch(_flush_all, _end_all)


def _flush_all() -> None:
    for session in list(_open_sessions):
        session.flush(SIGTERM_FLUSH_SECONDS)


def _end_all() -> None:
    for session in list(_open_sessions):
        session.end("SIGTERM")


def describe(error: BaseException | None) -> str | None:
    """None for an ending that is no failure. Only the type: a message may hold a secret."""
    if isinstance(error, SystemExit):
        code = error.code
        if code is None or (isinstance(code, int) and code == 0):
            return None
    return None if error is None else type(error).__name__


def failure_under_way(session: Closable) -> str | None:
    """For a hook that the script closes, perhaps in a `finally` block or an exit handler."""
    main = threading.main_thread()
    if main.ident == threading.get_ident() and not main.is_alive():
        return _failure_at_exit(session)
    return describe(exception_on_its_way())


def _forked_child_has_failed() -> bool:
    """Newer Pythons run such a child's exit handlers once its exception has become a status."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_bootstrap":  # there the status is not yet known
        if frame.f_globals.get("__package__") == "multiprocessing" and "code" in frame.f_locals:
            return bool(frame.f_locals["code"])
        frame = frame.f_back
    return False


def _failure_at_exit(session: Closable) -> str | None:
    if exit_status.is_failure() or _forked_child_has_failed():
        return "SystemExit"
    uncaught = None if _last_uncaught() is _open_sessions.get(session) else _last_uncaught()
    # multiprocessing runs its finalizers while the child's exception is still on its way.
    error = sys.exc_info()[1] or uncaught
    return None if hasattr(sys, "ps1") else describe(error)  # a prompt outlives its errors


def _close_at_exit() -> None:
    for session in list(_open_sessions):
        session.end(_failure_at_exit(session))


def _disown_all() -> None:
    for session in _open_sessions:
        session.disown()
    _open_sessions.clear()
    signals.release()


os.register_at_fork(after_in_child=_disown_all)
