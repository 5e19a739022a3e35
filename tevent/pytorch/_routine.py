"""Says when a loop is simple enough for a `Routine`, and reports its updates to that."""

from __future__ import annotations

from typing import Any

from tevent.adapter import Listener, Routine, Session
from tevent.pytorch._calls import Calls
from tevent.pytorch._optimizers import Optimizers
from tevent.pytorch._updates import Updates


class RoutineUpdates(Listener):
    def __init__(
        self,
        session: Session,
        routine: Routine,
        calls: Calls,
        optimizers: Optimizers,
        updates: Updates,
    ) -> None:
        self._routine, self._validation = routine, calls.validation
        self._optimizers, self._record_rates = optimizers, updates.record_rates
        self._is_plain = False
        """Whether the last update was one call of an optimizer, with no scaler or closure."""
        self._shortcut = session.guarded(self._update_begins)
        calls.routine, calls.may_take_routine = routine, self._may_begin

    def _may_begin(self) -> bool:
        return self._is_plain and not self._optimizers.plan

    def routine_began(self) -> None:
        self._optimizers.interception.shortcut = self._shortcut

    def any_step_ending(self) -> None:
        optimizers = self._optimizers
        optimizers.interception.shortcut = None
        if events := optimizers.events:
            optimizers.events, watches = [], optimizers.watches
            is_alone = len(watches) == 1 and not (watches[0].has_closure or watches[0].has_wrapper)
            self._is_plain = is_alone and events == ["update_begins", "update_ended"]

    def _update_begins(self, optimizer: Any) -> bool:
        routine, watch = self._routine, self._optimizers.watches[0]
        is_usual = routine.is_on and watch.optimizer() is optimizer and not watch.is_updating
        if not (is_usual and not self._optimizers.events and routine.updated()):
            return False
        self._record_rates(watch)
        self._validation.losses_without_call = set()
        return True
