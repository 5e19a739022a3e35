"""Whether a job has been asked to stop, and whether its hook may raise for that."""

from __future__ import annotations

import contextlib
import threading
import time

from tevent._session.counters import EVAL, GLOBAL, TRAIN_STEP
from tevent._session.listener import Listener
from tevent._session.ranks import current_rank
from tevent._session.session import Session
from tevent._store.files.folder import RunFolder
from tevent._store.firings import LOOK_SECONDS, requested_stop
from tevent._store.format import STOPS
from tevent._store.places import Places
from tevent._store.read.roster import Roster
from tevent._warnings import warn_safely
from tevent.exceptions import SMDebugError, StopTraining
from tevent.hook._boards import FolderBoard, board_of
from tevent.hook._meetings import Meetings


class Stop(Listener):
    def __init__(self, session: Session, synchronised: bool) -> None:
        self._session, self._attempt = session, session.attempt
        self.synchronised = synchronised
        self.raises = True
        """False where a trainer asks `all_ranks_stop`, and ends its loop in its own way."""
        self._poller: _Poller | None = None
        self.went_back()

    def went_back(self) -> None:
        """A request applies to one attempt."""
        self.detach()
        self._own: str | None = None
        self._agreed: str | None = None
        self._meetings: Meetings | None = None
        self._obstacle: str | None = None
        """Why the ranks cannot stop together."""
        self._is_cut_off = False
        self._iteration: int | None = None
        self._first_update: int | None = None
        self._poller, self._since = None, time.time()

    def detach(self) -> None:
        if self._poller:
            self._poller.closed.set()

    def request(self, reason: str) -> None:
        if self._own is None:
            self._own = reason or "a rule asked for it"
            if writer := self._attempt.writer:
                writer.request_stop(reason)

    def _wanted(self) -> str | None:
        # After going back, the writer is still the old attempt's until the next step.
        writer = self._attempt.writer if self._attempt.begun else None
        asked = writer.requested_stop if writer else self._poller and self._poller.reason
        return self._own or asked or None

    def _listen(self) -> None:
        """Few ranks are made to list the run, since there may be thousands."""
        attempt = self._attempt
        if not (attempt.writer or self._poller or self._session.clock.is_stopped):
            self._poller = _Poller(attempt.folder, attempt.flush_seconds, self._since)

    @property
    def is_due(self) -> bool:
        """Joined ranks learn of it at the same step, so that a script may leave its loop for it."""
        rank = self._attempt.rank
        if rank.is_joined and rank.world_size > 1 and not self._obstacle:
            return self._agreed is not None
        self._listen()
        return bool(self._agreed or self._wanted())

    def all_ranks_stop(self) -> bool:
        """For a trainer, after an iteration: whether all ranks leave their loops now."""
        if self._agreed is None and self._attempt.begun and not self._session.clock.is_stopped:
            self._agree(may_leave=True)
        return self._agreed is not None

    def between_steps(self) -> None:
        """Raises `StopTraining`, once."""
        clock = self._session.clock
        is_training = clock.mode in ("GLOBAL", "TRAIN")
        if is_training:
            self._session.notice.training_steps_begin()
        if self._agreed is None and (is_training or self._attempt.rank.world_size == 1):
            self._agree(may_leave=self.raises)
            if self._agreed is not None and self.raises:
                self._session.flush()
                raise StopTraining(self._agreed, clock.step, clock.train_step)

    def _agree(self, may_leave: bool) -> None:
        attempt, wanted = self._attempt, self._wanted()
        if attempt.rank.world_size == 1:
            self._agreed = wanted
            return
        iteration = self._count_iterations()
        is_due = iteration != self._iteration or (self._meetings and self._meetings.has_missed)
        if not (is_due or (wanted and not may_leave)):  # a call need not wait for the next look
            return
        if may_leave:
            self._iteration = iteration
        if self._is_cut_off and (self._obstacle or not wanted):
            return
        try:
            obstacle = self._meet(wanted, iteration, may_leave)
        except Exception as error:  # a store has gone, perhaps with a rank that has finished
            obstacle = f"the ranks cannot be reached ({attempt.folder.describe(error)})"
            self._is_cut_off = True
        if wanted and obstacle and may_leave and not self._agreed:
            self._stop_alone_or_warn(wanted, obstacle)

    def _count_iterations(self) -> int:
        """Amid the micro-batches of an update, ranks need not be at one step. Until an update has
        been seen, each training step counts, downwards."""
        counters = self._session.clock.counters
        if self._first_update is None:
            self._first_update = counters[TRAIN_STEP]
        if counters[TRAIN_STEP] != self._first_update:
            return counters[TRAIN_STEP]
        return counters[EVAL] + counters["PREDICT"] - counters[GLOBAL] - 1

    def _meet(self, wanted: str | None, iteration: int, may_leave: bool) -> str | None:
        """Returns what keeps the ranks from meeting, if that is known."""
        attempt = self._attempt
        if isinstance(board := board_of(attempt), FolderBoard):
            self._listen()
            if attempt.rank.is_joined and not current_rank().is_joined:  # its group has ended
                self._agreed = wanted
                return None
        if self._meetings is None:
            self._meetings = Meetings(attempt, board, self.synchronised)
        if may_leave:
            self._agreed = self._meetings.attend(board, wanted, iteration)
        elif wanted:
            self._meetings.call(board, wanted, iteration)
        return self._meetings.obstacle

    def _stop_alone_or_warn(self, wanted: str, obstacle: str) -> None:
        # Unless a library joins the ranks, there is no collective in which a peer could wait.
        if not self._attempt.rank.is_joined or (self._meetings and self._meetings.trains_alone):
            self._agreed = wanted
        elif not self._obstacle:
            self._obstacle = obstacle
            warn_safely(
                f"the job was asked to stop, but goes on, since {obstacle}, and a rank that left "
                "alone would hang the rest; hook.should_stop is true on this rank"
            )


class _Poller:
    """Looks for requests on a rank that has no writer to do so."""

    def __init__(self, folder: RunFolder, seconds: float, since: float) -> None:
        self.reason: str | None = None
        self.closed = threading.Event()
        arguments = folder, min(seconds, LOOK_SECONDS), since
        threading.Thread(
            target=self._listen, args=arguments, name="tevent-stops", daemon=True
        ).start()

    def _listen(self, folder: RunFolder, seconds: float, since: float) -> None:
        roster = Roster(folder, lambda: Places(folder).sample())
        seen: object = {}
        while self.reason is None and not self.closed.wait(seconds):
            with contextlib.suppress(SMDebugError, OSError):  # the writers report an outage
                if (requests := folder.list(STOPS)) != seen:
                    roster.refresh()
                    # Until rank 0 begins, the newest attempt is still the one before this.
                    self.reason = requested_stop(folder, roster.newest_attempt, since)
                    seen = requests
