"""Whether a job has been asked to stop, and whether its hook may raise for that."""

from __future__ import annotations

import contextlib
import threading
import time

from tevent._session.attempt import Attempt
from tevent._session.signals import Notice
from tevent._store.files.folder import RunFolder
from tevent._store.firings import requested_stop
from tevent._store.format import STOPS
from tevent._store.liveness import HEARTBEAT_SECONDS
from tevent._store.read.roster import Roster
from tevent.exceptions import SMDebugError
from tevent.hook._stop_vote import Agreement


class Stop:
    def __init__(self, attempt: Attempt, synchronised: bool) -> None:
        self._attempt, self._synchronised = attempt, synchronised
        self._agreement: Agreement | None = None
        self._listener: _Listener | None = None
        self.notice = Notice()
        self.forget()

    def forget(self) -> None:
        """A request applies to one attempt."""
        self.close()
        self._own: str | None = None
        self._agreed: str | None = None
        self._listener, self._since = None, time.time()
        self._is_open = True

    def close(self) -> None:
        self._is_open = False
        if self._listener:
            self._listener.closed.set()

    def request(self, reason: str) -> None:
        if self._own is None:
            self._own = reason
            if writer := self._attempt.writer:
                writer.request_stop(reason)

    def _wanted(self) -> str | None:
        writer = self._attempt.writer
        return self._own or (writer.requested_stop if writer else None)

    @property
    def is_due(self) -> bool:
        attempt = self._attempt
        if self._synchronised and attempt.rank.world_size > 1:
            return self._agreed is not None
        # Only a rank that asks is made to list the run: there may be thousands.
        if self._is_open and not (attempt.writer or self._listener):
            self._listener = _Listener(attempt.folder, attempt.flush_seconds, self._since)
        return bool(self._wanted() or (self._listener and self._listener.reason))

    def at_boundary(self, is_training: bool) -> str | None:
        """The reason to raise for, once. Only a training step is sure to have all ranks."""
        if is_training:
            self.notice.training_step_begins()
        if self._agreed is not None:
            return None
        if self._attempt.rank.world_size == 1:
            self._agreed = self._wanted()
        elif self._synchronised and is_training:
            self._agreement = self._agreement or Agreement()
            wanted = self._wanted()
            if (rank := self._agreement.asking_rank(wanted is not None)) is not None:
                self._agreed = wanted or f"worker_{rank} asked for it"
        return self._agreed


class _Listener:
    """Looks for requests on a rank that has no writer to do so."""

    def __init__(self, folder: RunFolder, seconds: float, since: float) -> None:
        self.reason: str | None = None
        self.closed = threading.Event()
        arguments = folder, min(seconds, HEARTBEAT_SECONDS), since
        threading.Thread(
            target=self._listen, args=arguments, name="tevent-stops", daemon=True
        ).start()

    def _listen(self, folder: RunFolder, seconds: float, since: float) -> None:
        roster = Roster(folder)
        while self.reason is None and not self.closed.wait(seconds):
            with contextlib.suppress(SMDebugError, OSError):  # the writers report an outage
                if folder.list(STOPS):
                    roster.refresh()
                    # Until rank 0 begins, the newest attempt is still the one before this.
                    self.reason = requested_stop(folder, roster.newest_attempt, since)
