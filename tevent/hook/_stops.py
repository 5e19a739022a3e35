"""Whether a job has been asked to stop, and whether its hook may raise for that."""

from __future__ import annotations

import contextlib
import threading
import time

from tevent._session.listener import Listener
from tevent._session.session import Session
from tevent._store.files.folder import RunFolder
from tevent._store.firings import requested_stop
from tevent._store.format import STOPS
from tevent._store.liveness import HEARTBEAT_SECONDS
from tevent._store.read.roster import Roster
from tevent.exceptions import SMDebugError, StopTraining
from tevent.hook._stop_vote import StopVote


class Stop(Listener):
    def __init__(self, session: Session, synchronised: bool) -> None:
        self._session, self._attempt = session, session.attempt
        self.synchronised = synchronised
        self.raises = True
        """False where a trainer reads `should_stop` and ends its loop in its own way."""
        self._vote: StopVote | None = None
        self._poller: _Poller | None = None
        self.went_back()

    def went_back(self) -> None:
        """A request applies to one attempt."""
        self.detach()
        self._own: str | None = None
        self._agreed: str | None = None
        self._poller, self._since = None, time.time()

    def detach(self) -> None:
        if self._poller:
            self._poller.closed.set()

    def request(self, reason: str) -> None:
        if self._own is None:
            self._own = reason
            if writer := self._attempt.writer:
                writer.request_stop(reason)

    def _wanted(self) -> str | None:
        # After going back, the writer is still the old attempt's until the next step.
        writer = self._attempt.writer if self._attempt.begun else None
        return self._own or (writer.requested_stop if writer else None)

    @property
    def is_due(self) -> bool:
        attempt = self._attempt
        if self.synchronised and attempt.rank.world_size > 1:
            return self._agreed is not None
        # Only a rank that asks is made to list the run: there may be thousands.
        if not (attempt.writer or self._poller or self._session.clock.is_stopped):
            self._poller = _Poller(attempt.folder, attempt.flush_seconds, self._since)
        return bool(self._wanted() or (self._poller and self._poller.reason))

    def between_steps(self) -> None:
        """Raises `StopTraining`, once. An evaluation may run on one rank alone, so ranks vote only
        before a training step."""
        is_training = self._session.clock.mode in ("GLOBAL", "TRAIN")
        if is_training:
            self._session.notice.training_step_begins()
        if self._agreed is not None:
            return
        if self._attempt.rank.world_size == 1:
            self._agreed = self._wanted()
        elif self.synchronised and is_training:
            self._vote = self._vote or StopVote()
            wanted = self._wanted()
            if (rank := self._vote.asking_rank(wanted is not None)) is not None:
                self._agreed = wanted or f"worker_{rank} asked for it"
        if self._agreed is not None and self.raises:
            self._session.flush()
            raise StopTraining(self._agreed, self._session.clock.step)


class _Poller:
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
