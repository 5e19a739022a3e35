"""Starts a `Routine` when the loop is simple enough, and sends events to it by the shortest way."""

from __future__ import annotations

from tevent.adapter import Listener, Session
from tevent.pytorch._calls import Calls
from tevent.pytorch._losses import Losses
from tevent.pytorch._optimizers import Optimizers
from tevent.pytorch._shortcuts import Shortcuts
from tevent.pytorch._taps import Taps
from tevent.pytorch._updates import Updates, scalar_request


class Routines(Listener):
    def __init__(
        self,
        session: Session,
        calls: Calls,
        optimizers: Optimizers,
        updates: Updates,
        losses: Losses,
    ) -> None:
        self._session, self._calls, self._losses = session, calls, losses
        self._optimizers, self._updates = optimizers, updates
        self._is_plain = False
        """Whether the last update was one call of an optimizer, with no scaler or closure."""
        calls.start_routine = self._start

    def _start(self, taps: Taps) -> bool:
        session, optimizers = self._session, self._optimizers
        if (
            not (self._is_plain and session.routine)
            or optimizers.plan
            or not session.routine.start()
        ):
            return False
        watch, validation = optimizers.watches[0], self._calls.validation
        rates = [scalar_request(watch.learning_rate_name(k)) for k in range(len(watch.groups))]
        shortcuts = Shortcuts(session, validation, watch, rates, self._updates.record_rates)
        optimizers.interception.shortcut = shortcuts.updates
        if self._losses.are_outside_models and not self._calls.needs_returns:
            self._losses.shortcuts, self._calls.running = shortcuts, None
            taps.hurry(shortcuts.called)
        return True

    def any_step_ending(self) -> None:
        optimizers, self._losses.shortcuts = self._optimizers, None
        if events := optimizers.events:
            optimizers.events, watches = [], optimizers.watches
            is_alone = len(watches) == 1 and not (watches[0].has_closure or watches[0].has_wrapper)
            self._is_plain = is_alone and events == ["update_begins", "update_ended"]
