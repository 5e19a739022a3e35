"""Says when the optimizers have finished one training iteration between them."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

# How often one optimizer may update while a step waits for another, whose model it calls.
# A WGAN's critic takes 5.
MOST_UPDATES_IN_A_STEP = 16


@dataclass(eq=False)
class OptimizerTurn:
    """One optimizer's part in the current round.

    `Clock.optimizer_added` makes it for an optimizer that the script registers. For one that it has
    found by itself, an adapter makes `OptimizerTurn()`, which counts iterations and ends no step.

    Attributes:
        number: Counts the registered optimizers from 1.
        class_name: What a warning calls the optimizer.
        models: What `Clock.model_called` is given for the models whose parameters it trains.
        updates: How often it has updated in this round.
        is_active: Whether it updated in the last round; None before its first round has ended.
        is_idle: Whether rounds have given up waiting for it.
        has_ever_updated: Whether it has updated in any round.
    """

    number: int = 0
    class_name: str = ""
    models: frozenset[Hashable] = frozenset()
    updates: int = 0
    is_active: bool | None = None
    is_idle: bool = False
    has_ever_updated: bool = False


class Round:
    """Lasts until each registered optimizer that is in use has updated."""

    def __init__(self) -> None:
        self.turns: list[OptimizerTurn] = []
        self.called: set[Hashable] = set()
        """The models that this round has called."""
        self.has_updated = False
        self._is_handed_over = False

    def add(self, class_name: str, replaced: Sequence[OptimizerTurn]) -> OptimizerTurn:
        last = max((turn.number for turn in self.turns), default=0)
        number = replaced[0].number if replaced else last + 1
        added = OptimizerTurn(number, class_name, updates=int(self.is_over()))
        self.turns = [*(turn for turn in self.turns if turn not in replaced), added]
        return added

    def restart(self) -> None:
        self.called.clear()
        if self.has_updated:
            for turn in self.turns:
                turn.is_active, turn.updates = turn.updates > 0, 0
            self.has_updated = self._is_handed_over = False

    def is_over(self, calling: Hashable = None) -> bool:
        """Whether what follows belongs to the next round.

        Args:
            calling: The model whose call follows, if it is a call. An optimizer that has never
                updated is then waited for only if the round calls a model of its own.
        """
        if not self.has_updated:
            return False
        for turn in self.turns:
            if not (turn.updates or turn.is_idle):
                is_due = calling is None if turn.is_active is None else turn.is_active
                if (is_due and not self._is_handed_over) or self._is_in_use(turn, calling):
                    return False
        return True

    def _is_in_use(self, turn: OptimizerTurn, calling: Hashable = None) -> bool:
        """Whether this round calls a model of that optimizer which no other one has updated."""
        own = turn.models.difference(*(other.models for other in self.turns if other.updates))
        is_called_next = calling in own and turn.is_active is not False
        return is_called_next or not own.isdisjoint(self.called)

    def update_ended(self, turn: OptimizerTurn) -> tuple[int, list[OptimizerTurn]]:
        """The iterations that this adds, and the optimizers that have been waited for in vain."""
        is_first = not self.has_updated
        if is_first and not turn.has_ever_updated:  # it begins a new phase of the training
            self._is_handed_over = any(o.is_active and o.has_ever_updated for o in self.turns)
        turn.updates += 1
        turn.is_idle, turn.has_ever_updated, self.has_updated = False, True, True
        if turn.updates == 1:
            return is_first, []
        waiting = [other for other in self.turns if not (other.updates or other.is_idle)]
        if turn.updates < MOST_UPDATES_IN_A_STEP and any(map(self._is_in_use, waiting)):
            return 0, []
        for other in waiting:
            other.is_idle = True
        return (turn.updates - 1 if waiting else 0), waiting


class FoundUpdates:
    """Counts iterations where no optimizer is registered: they are the updates of the leader, which
    is the first optimizer. Others follow it within an iteration, or take over from it."""

    def __init__(self) -> None:
        self.called: set[Hashable] = set()
        """The models that have been called since the last update."""
        self._leader: OptimizerTurn | None = None
        self._opener: OptimizerTurn | None = None
        """The last one that updated right after a call."""
        self._iterations: deque[set[OptimizerTurn]] = deque([set()], maxlen=3)
        """The followers in each of the leader's latest iterations."""

    def iterations_begun(self, turn: OptimizerTurn) -> int:
        """For an update that has just ended."""
        leader, followers = self._leader, self._iterations[-1]
        called, self.called = self.called, set()
        is_new, turn.has_ever_updated = not turn.has_ever_updated, True
        opener, self._opener = self._opener, turn if called else self._opener
        if turn is leader:
            if not called and opener in followers:  # both apply one pass, and the other comes first
                self._leader, self._iterations = opener, deque([{turn}], maxlen=3)
            else:
                self._iterations.append(set())
            return 1
        repeats = turn in followers
        missed = repeats and len(self._iterations) > 1  # its last update was an iteration too
        if leader and not repeats:
            # A generator is trained through its discriminator, which is another model.
            is_adversary = leader.models & called and leader.models.isdisjoint(turn.models)
            if is_adversary or not (is_new and called and len(self._iterations) > 1):
                followers.add(turn)
                return 0
        self._leader, self._iterations = turn, deque([set()], maxlen=3)
        return 1 + missed

    def has_had_turn(self, turn: OptimizerTurn) -> bool:
        return self.is_midway and (turn is self._leader or turn in self._iterations[-1])

    @property
    def is_midway(self) -> bool:
        """Whether a regular follower has yet to update in this iteration."""
        *earlier, followers = self._iterations
        return bool(earlier) and not followers >= set.intersection(*earlier)
