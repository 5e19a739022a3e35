"""Writes TensorBoard's files beside the run, as the hook's rows are stored."""

from __future__ import annotations

from tevent._session.attempt import Attempt
from tevent._session.listener import Listener
from tevent._tensorboard import Follower


class Export(Listener):
    def __init__(self, attempt: Attempt, tensorboard_dir: str) -> None:
        self._attempt, self._tensorboard_dir = attempt, tensorboard_dir
        self._follower: Follower | None = None

    def attempt_began(self) -> None:
        self.detach()
        if writer := self._attempt.writer:
            self._follower = Follower(
                writer.folder, writer.id, self._tensorboard_dir, writer.flush_seconds
            )

    def flushed(self, seconds: float) -> None:
        if self._follower:
            self._follower.flush(seconds)

    def detach(self) -> None:
        follower, self._follower = self._follower, None
        if follower and self._attempt.writer:  # a forked child has neither writer nor thread
            follower.close()
