"""How several ranks agree to stop, without a collective that a rank with no hook would miss.

A rank that wants to stop calls a meeting. Each rank that sees the call waits a moment, between two
iterations. If all are waiting at once, none is in a collective, so all can leave, however each has
counted its steps. Otherwise they train on, and the next meeting is called. The first rank to know
either outcome writes it down for all.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from tevent._session.attempt import Attempt
from tevent._session.ranks import current_rank
from tevent.hook._boards import Board, FolderBoard, TorchBoard

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 30.0  # far below the timeout of a collective in which the others may wait
MOST_MISSED = 4
PACE_SECONDS = 5.0
_MET, _MISSED = "met", "missed"


def _within(seconds: float, condition: Callable[[], object]) -> bool:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > seconds:
            return False
        time.sleep(min(waited / 4, 0.1))
    return True


class Meetings:
    """One rank's part in the meetings of one attempt.

    Args:
        keeps_pace: Whether the ranks wait for each other before every iteration, so that none
            can pass a call unseen.
    """

    def __init__(self, attempt: Attempt, board: Board, keeps_pace: bool) -> None:
        self._rank, self._keeps_pace = attempt.rank, keeps_pace
        self._number = self._missed = 0
        self._has_called = False
        self._left_at = time.monotonic()
        self.obstacle: str | None = None
        """Why the ranks cannot meet, once this one has called them in vain."""
        self.trains_alone = False
        """Whether it has since made no collective, so that it may leave by itself."""
        self._first_try: tuple[int, int | None] | None = None
        """The iteration of its first call, and its count of collectives then."""
        if self._open_call(board):  # perhaps an earlier hook's; a present one calls again
            self._close(board, _MISSED)
        board.put(f"here-{self._rank.index}", "yes")

    @property
    def has_missed(self) -> bool:
        """If so, try at every step: a rank may take an iteration's first one alone."""
        return 0 < self._missed < MOST_MISSED

    def _open_call(self, board: Board) -> str | None:
        """The call of the meeting that has no outcome yet."""
        while call := board.get(f"call-{self._number}"):
            if board.get(f"outcome-{self._number}") is None:
                return call
            self._number += 1
        return None

    def _close(self, board: Board, outcome: str) -> str:
        self._number += 1
        return board.put(f"outcome-{self._number - 1}", outcome)

    def _ranks(self, board: Board) -> range | set[int]:
        """A launcher's variables prove no peers, so without more only those in the run count."""
        if isinstance(board, FolderBoard) and not current_rank().is_joined:
            return board.ranks("here") | {self._rank.index}
        return range(self._rank.world_size)

    def call(self, board: Board, reason: str, iteration: int) -> None:
        """Calls a meeting, unless one is open, or would be in vain."""
        collectives = board.count_collectives() if isinstance(board, TorchBoard) else None
        first_iteration, before = self._first_try = self._first_try or (iteration, collectives)
        has_gone_round = abs(iteration - first_iteration) > 1
        if self._missed >= MOST_MISSED:
            if has_gone_round:
                self.obstacle = "some ranks begin no more steps, or their hooks are closed"
                self.trains_alone = collectives is not None and collectives == before
        elif board.has_all("here", ranks := self._ranks(board)):
            self.obstacle = None
            if not self._open_call(board):
                # Some ranks have probably begun this iteration, so the first call is for the next.
                is_too_soon = len(ranks) > 1 and not self._has_called
                call = f"{iteration if is_too_soon else ''}/{reason}"
                board.put(f"call-{self._number}", call)
            self._has_called = True
        elif has_gone_round:  # so every rank has begun its first iteration
            self.obstacle = "some ranks have no hook"

    def attend(self, board: Board, wanted: str | None, iteration: int) -> str | None:
        """Call it in each iteration. Returns the reason if all ranks stop now.

        `wanted` is this rank's own reason to stop, if it has one.
        """
        if wanted is not None:
            self.call(board, wanted, iteration)
        elif isinstance(board, FolderBoard):  # there a call comes as a request in the run
            self._left_at = time.monotonic()
            return None
        all_are_here = self._keep_pace(board)
        too_soon, _, reason = (self._open_call(board) or "").partition("/")
        if reason and (all_are_here or too_soon != str(iteration)):
            if self._meet(board):
                return wanted or reason
            if wanted is not None:
                self.call(board, wanted, iteration)
        self._left_at = time.monotonic()
        return None

    def _keep_pace(self, board: Board) -> bool:
        """Returns whether all ranks are here. After one wait in vain it waits no more."""
        if not (self._keeps_pace and isinstance(board, TorchBoard)):
            return False
        size, add = self._rank.world_size, board.store.add
        full = -(-add("pace", 1) // size) * size
        self._keeps_pace = _within(PACE_SECONDS, lambda: add("pace", 0) >= full)
        if not self._keeps_pace:
            add("pace", -1)
        return self._keeps_pace

    def _meet(self, board: Board) -> bool:
        # Ranks that train together are less than an iteration apart.
        seconds = FIRST_WAIT_SECONDS * 2**self._missed + time.monotonic() - self._left_at
        waiting, outcome, ranks = (
            f"at-{self._number}",
            f"outcome-{self._number}",
            self._ranks(board),
        )
        board.drain()
        board.put(f"{waiting}-{self._rank.index}", "yes")
        is_settled = _within(
            min(seconds, LONGEST_WAIT_SECONDS),
            lambda: board.get(outcome) or board.has_all(waiting, ranks),
        )
        self._missed += 1
        return self._close(board, _MET if is_settled else _MISSED) == _MET
