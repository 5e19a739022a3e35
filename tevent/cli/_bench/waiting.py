"""Waits that end on a signal or at a deadline, whatever the store is doing."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

POLL_SECONDS = 0.1
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class TooSlow(TimeoutError):
    """The deadline has passed."""


class Waiter:
    """The main thread only waits, and only here. Threads and processes do all that may hang."""

    def __init__(self, deadline: float, tick: Callable[[], object] = lambda: None) -> None:
        self.deadline, self._tick = deadline, tick
        self._signal = 0

    def until(self, is_done: Callable[[float], object]) -> None:
        """`is_done` may block for the seconds that it is given."""
        while not is_done(POLL_SECONDS):
            self._exit_if_signalled()
            if time.monotonic() > self.deadline:
                raise TooSlow("it did not answer in time")
            self._tick()
        self._exit_if_signalled()
        self._tick()

    def _exit_if_signalled(self) -> None:
        if self._signal:
            raise SystemExit(128 + self._signal)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Makes a signal end the next wait, or else the block. It can thus never cut a clean-up
        short. One that is ignored, as under nohup, stays so."""

        def note(number: int, _: object) -> None:
            self._signal = self._signal or number

        is_main = threading.current_thread() is threading.main_thread()
        found = {
            number: signal.signal(number, note)
            for number in _ENDING_SIGNALS
            if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)
        }
        try:
            yield
        finally:
            for number, handler in found.items():
                signal.signal(number, handler)
            self._exit_if_signalled()
