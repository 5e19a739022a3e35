"""Finds the optimizers of the registered networks, and reports their updates to the clock."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from typing import Any

from tevent.adapter import GradientChange, ModelCalls, OptimizerTurn, Plan, Session
from tevent.mindspore._names import OPTIMIZERS
from tevent.mindspore._networks import Networks
from tevent.mindspore._sink import array_of
from tevent.mindspore._taps import Tapped, is_differentiating, is_graph_mode
from tevent.mindspore._updates import Updates, rates_of


def updates_of(optimizer: Any) -> int | None:
    """Its own count, which a checkpoint restores. Only those of `mindspore.nn` keep one."""
    if optimizer.construct.__module__.startswith("mindspore.nn."):
        return int(optimizer.global_step.asnumpy().item())
    return None


class Optimizers(Tapped):
    def __init__(self, session: Session, networks: Networks, calls: ModelCalls) -> None:
        super().__init__(session, networks)
        self._session, self._calls = session, calls
        self.updates: Updates | None = None
        """Only `tevent.watch` has it."""
        self._running: OptimizerTurn | None = None
        self._turns: dict[str, OptimizerTurn] = defaultdict(OptimizerTurn)
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For as long as no call of an optimizer has been seen, since a graph may hide them all."""
        self._updates_at_first_step: int | None = None
        self._samples: dict[str, bytes] = {}
        """Of some weights at the last pass, for as long as no optimizer has updated."""
        self._has_updated = self._has_registered = False
        self._has_searched = self._has_trained = self._is_expecting = self._are_hidden = False

    def search(self) -> None:
        """Looks once through all objects, since a parameter does not know its optimizer.

        Without that, the micro-batches before the first update would each count as an iteration.
        """
        if not self._has_searched:
            self._has_searched = True
            for each in gc.get_objects():
                if issubclass(type(each), OPTIMIZERS) and self.names_in(each):
                    self._found.add(each)
                    self._calls.optimized.update(self._networks.models_of(each.parameters))

    def register_found(self, sees_calls: bool = True) -> None:
        """For `watch`, as training begins: the first step must know which updates end it."""
        if not self.updates or self._has_registered:
            return
        self._has_registered = True
        if not self._session.clock.optimizers:
            self._has_searched = False
            self.search()
            order = list(self._networks.parameters).index
            for each in sorted(self._found, key=lambda each: min(map(order, self.names_in(each)))):
                self.register(each, sees_calls)
        self.expect_updates_if_found(sees_calls and not is_graph_mode())

    def register(self, optimizer: Any, sees_calls: bool = True) -> None:
        """Unless a graph may hide its calls, and it keeps no count of them."""
        self._found.add(optimizer)
        self._calls.optimized.update(self._networks.models_of(optimizer.parameters))
        is_seen = (sees_calls and not is_graph_mode()) or updates_of(optimizer) is not None
        if self.updates and is_seen:
            self.updates.register(self.names_in(optimizer), type(optimizer).__name__)

    @property
    def will_be_called(self) -> bool:
        """Whether an optimizer is known whose calls no graph has hidden so far."""
        return self._is_expecting and not self._are_hidden

    def names_in(self, optimizer: Any) -> list[str]:
        return list(filter(None, map(self._networks.name_of, getattr(optimizer, "parameters", ()))))

    def expect_updates(self, sees_calls: bool) -> None:
        """Training has begun. Unless its updates can be seen or counted, each step is one."""
        if not self._has_trained:  # the optimizer may be newer than the first search
            self._has_trained, self._has_searched = True, bool(self._found)
        self.search()
        self.expect_updates_if_found(sees_calls)
        if sees_calls and self._is_expecting and not self._has_updated:
            names = [name for name, p in self._networks.parameters.items() if p.requires_grad]
            self._samples = {name: self._sample(name) for name in names[:: -(len(names) // 8 + 1)]}

    def _sample(self, name: str) -> bytes:
        weight = self._networks.parameters.get(name)
        return b"" if weight is None else GradientChange.sample(array_of(weight)).tobytes()

    def expect_updates_if_found(self, sees_calls: bool = True) -> None:
        if self._found and not self._is_expecting:
            counts = {optimizer: updates_of(optimizer) for optimizer in self._found}
            self._counts.update({key: n for key, n in counts.items() if n is not None})
            if sees_calls or self._counts:
                self._is_expecting = True
                self._session.clock.optimizer_found()
                self._copy_weights()

    def called(self, optimizer: Any, names: list[str]) -> None:
        if self._counts:
            self._counts.clear()
            if self.updates:
                self.updates.forget_copies()  # the script may have changed the weights since
        self._is_expecting = True
        if self.updates:
            turn = self._running = self._turn_of(self.updates, names)
            self._session.clock.update_began(turn)  # which begins the step if a graph hid the call
            self.updates.copy(turn, names)
        self.updated(names, optimizer)

    def returned(self) -> None:
        turn, self._running = self._running, None
        if self.updates and turn:
            self.updates.subtract(turn)

    @staticmethod
    def _turn_of(updates: Updates, names: list[str]) -> OptimizerTurn:
        return updates.turn_of(names) or updates.register(names, "Optimizer")

    def updated(self, names: list[str], optimizer: Any = None, updates_ago: int = 0) -> None:
        """These weights have had their update, or a loss scaler has skipped it."""
        self._has_updated, self._samples = True, {}
        if not self.updates:
            self._session.clock.update_ended(self._turns[min(names)])
            return
        turn = self._turn_of(self.updates, names)
        self.updates.ended(turn, rates_of(optimizer, updates_ago))
        if updates_ago:
            self.updates.subtract(turn)

    def step_began(self, plan: Plan) -> None:
        self._copy_weights()

    def _copy_weights(self) -> None:
        """For the updates that a graph may hide."""
        for names in map(self.names_in, self._counts) if self.updates else ():
            if self.updates and (turn := self.updates.turn_of(names)):
                self.updates.copy(turn, names)

    def graph_ran(self) -> None:
        """Under `watch`, looks for hidden updates at once: the script may then change the rate."""
        if self.updates and not (self._running or is_differentiating()):
            clock = self._session.clock
            if clock.explicit and clock.in_step:
                self.counting()
            elif not clock.calls_seen:
                self._look_for_training()

    def between_steps(self) -> None:
        """Evaluation may be all that is seen of a script whose training step is compiled."""
        clock = self._session.clock
        if clock.explicit and clock.mode not in ("EVAL", "PREDICT"):
            self.register_found(sees_calls=False)
        if not (clock.explicit or clock.calls_seen or is_differentiating()):
            self._look_for_training()

    def _look_for_training(self) -> None:
        if (self.updates and self._has_updated) or "unseen training" in self._session.sink.warned:
            return
        self.search()
        count = sum(updates_of(optimizer) or 0 for optimizer in self._found)
        if self._updates_at_first_step is None:
            self._updates_at_first_step = count
        elif count > self._updates_at_first_step:
            self._session.report_gap(
                "unseen training",
                "training is not recorded: an optimizer has updated, but no call of its "
                "network was seen. If that runs in a compiled graph, call begin_step() before "
                "each step",
            )

    def counting(self) -> None:
        for optimizer, before in list(self._counts.items()):
            self._counts[optimizer] = count = updates_of(optimizer) or 0
            if count > before:
                self._are_hidden = True
                self.updated(self.names_in(optimizer), optimizer, updates_ago=1)
        if any(self._sample(name) != sample for name, sample in self._samples.items()):
            self._are_hidden, self._samples = True, {}  # the script updates by itself
            if self.updates and self._session.clock.optimizers:
                self.updates.ended_by_hand()
            else:
                self._session.clock.update_ended(self._turns[""])
