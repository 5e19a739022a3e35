"""Finds the optimizers of the registered networks, and reports their updates to the clock."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tevent.adapter import GradientChange, Listener, ModelCalls, OptimizerTurn, Session
from tevent.mindspore._names import OPTIMIZERS
from tevent.mindspore._networks import Networks
from tevent.mindspore._sink import array_of
from tevent.mindspore._taps import is_differentiating


def updates_of(optimizer: Any) -> int | None:
    """Its own count, which a checkpoint restores. Only those of `mindspore.nn` keep one."""
    if optimizer.construct.__module__.startswith("mindspore.nn."):
        return int(optimizer.global_step.asnumpy().item())
    return None


class Optimizers(Listener):
    def __init__(self, session: Session, networks: Networks, calls: ModelCalls) -> None:
        self._session, self._networks, self._calls = session, networks, calls
        self._turns: dict[str, OptimizerTurn] = defaultdict(OptimizerTurn)
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """For as long as no call of an optimizer has been seen, since a graph may hide them all."""
        self._updates_at_first_step: int | None = None
        self._samples: dict[str, bytes] = {}
        """Of some weights at the last pass, for as long as no optimizer has updated."""
        self._has_updated = False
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

    def called(self, names: Iterable[str]) -> None:
        self._counts.clear()
        self._is_expecting = True
        self.updated(names)

    def updated(self, names: Iterable[str]) -> None:
        """These weights have had their update, or a loss scaler has skipped it."""
        self._has_updated, self._samples = True, {}
        self._session.clock.update_ended(self._turns[min(names)])

    def between_steps(self) -> None:
        """Evaluation may be all that is seen of a script whose training step is compiled."""
        clock = self._session.clock
        if not (clock.explicit or clock.calls_seen or is_differentiating()):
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
                self.updated(self.names_in(optimizer))
        if any(self._sample(name) != sample for name, sample in self._samples.items()):
            self._are_hidden, self._samples = True, {}  # the script updates by itself
            self._session.clock.update_ended(self._turns[""])
