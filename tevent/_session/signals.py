"""Notices the signals that tell a job to end, and leaves the program's handlers working."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import signal
import threading
import time
from collections.abc import Callable
from signal import SIG_DFL, SIGTERM
from types import FrameType
from typing import Any

from tevent._session import sigactions
from tevent._session.sigactions import Action, arrivals

# What schedulers send before they take the machine away, and Ctrl-C.
_NOTICES = SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
_LONGEST_NOTICE_SECONDS = 3600
_set_handler = _signal.signal


class Notice:
    """Whether a job that ends now does so because of a signal that it has handled."""

    def __init__(self) -> None:
        self._arrivals, self._steps = arrivals(), 0
        self._name: str | None = None
        self._time = 0.0
        self._steps_to_outlive: float = 0
        self._end_is_announced = False
        self.interruption: str | None = None
        """The error that ended training in a process that outlived it, as a notebook does."""

    def _look(self) -> None:
        if self._arrivals != arrivals():
            self._arrivals, self._time = arrivals(), time.monotonic()
            self._name = signal.Signals(sigactions.last_arrival()).name
            # A loop that obeys may finish its epoch first, so allow half as many steps again.
            self._steps_to_outlive = self._steps + max(2, self._steps / 2)
            if self._name == "SIGTERM" and not callable(_programs_handler()):
                # A native handler, such as JAX's, may end the job any number of steps later.
                self._steps_to_outlive = float("inf")

    def training_steps_begin(self, count: int = 1) -> None:
        if self._arrivals != arrivals():
            self._look()
        self._steps += count

    def trainer_began(self) -> None:
        """The trainer will say if it reaches its end, so its steps need not be counted."""
        self._end_is_announced = True

    def trainer_reached_its_end(self) -> None:
        self._arrivals, self._name, self._end_is_announced = arrivals(), None, False

    def cause(self) -> str | None:
        """The signal's name, unless the job has outlived it."""
        self._look()
        trained_on = not self._end_is_announced and self._steps >= self._steps_to_outlive
        is_old = time.monotonic() - self._time > _LONGEST_NOTICE_SECONDS
        return self.interruption or (None if trained_on or is_old else self._name)


class _OnSigterm:
    """Saves what was recorded, then does what the signal would have done without tevent."""

    def __init__(self, flush: Callable[[], None], end: Callable[[], None]) -> None:
        self.previous: Any = signal.getsignal(SIGTERM)
        self._flush, self._end = flush, end
        _replace_in_python(self)
        self.address = Action(SIGTERM).address

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A later handler that calls the one it found would have found none without tevent.
        is_passed_on = signal.getsignal(number) is not self or sigactions.was_passed_on(number)
        if callable(self.previous) or is_passed_on:
            self._flush()  # the program may go on, so its hooks stay open
            if callable(self.previous):
                self.previous(number, frame)
            return
        signal.signal(number, SIG_DFL)  # so that a second one ends the wait
        try:
            self._end()
        finally:
            signal.raise_signal(number)
            os._exit(128 + number)  # a container's first process outlives its own signals


def _programs_handler() -> Any:
    handler = signal.getsignal(SIGTERM)
    return handler.previous if isinstance(handler, _OnSigterm) else handler


def _replace_in_python(handler: Any) -> None:
    """A native handler stays in place. It may be passing the signal on to Python's."""
    action = Action(SIGTERM)
    _set_handler(SIGTERM, handler)
    if action.address != SIG_DFL:
        action.restore()


def _may_set_handlers() -> bool:
    return threading.current_thread() is threading.main_thread()


def _tap(number: int) -> None:
    # Native handlers of the others serve other ends, such as to print the stack.
    if number == SIGTERM or (number in _NOTICES and callable(signal.getsignal(number))):
        sigactions.tap(number)


def _set_handler_and_tap(number: int, handler: Any) -> Any:
    previous = _set_handler(number, handler)
    _tap(number)
    return previous


def watch(flush: Callable[[], None], end: Callable[[], None]) -> None:
    """SIGTERM calls `flush` before the program's Python handler, or `end` if it has none."""
    current = signal.getsignal(SIGTERM)
    is_unhandled = current == SIG_DFL and Action(SIGTERM).address == SIG_DFL
    if (
        _may_set_handlers()
        and not isinstance(current, _OnSigterm)
        and (is_unhandled or callable(current))
    ):
        _OnSigterm(flush, end)
    for number in _NOTICES:
        _tap(number)
    if _signal.signal is _set_handler:  # which signal.signal calls, and which removes a tap
        _signal.signal = _set_handler_and_tap


def release() -> None:
    if _signal.signal is _set_handler_and_tap:
        _signal.signal = _set_handler
    for number in _NOTICES:
        sigactions.untap(number)
    current = signal.getsignal(SIGTERM)
    if _may_set_handlers() and isinstance(current, _OnSigterm):
        if callable(current.previous):
            _replace_in_python(current.previous)
        elif Action(SIGTERM).address == current.address:  # else a native one may still call it
            _set_handler(SIGTERM, _signal.SIG_DFL)
