"""Starts a `Routine` when the loop is simple enough, and sends events to it by the shortest way."""

from __future__ import annotations

from typing import Any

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
        self._bypassed: Taps | None = None
        calls.start_routine = self._start

    def _start(self, taps: Taps) -> bool:
        session, optimizers, calls = self._session, self._optimizers, self._calls
        routine, model = session.routine, taps.module()
        if not (self._is_plain and routine and model is not None) or optimizers.plan:
            return False
        if not routine.start():
            return False
        watch, record_rates = optimizers.watches[0], self._updates.record_rates
        rates = [scalar_request(watch.learning_rate_name(k)) for k in range(len(watch.groups))]
        shortcuts = Shortcuts(session, model, calls.validation, watch, rates, record_rates)
        optimizers.interception.shortcut = shortcuts.updates
        # Where a tensor has met a device, DataParallel may copy the model's attributes.
        needs_taps = calls.needs_taps or session.sink.scheduler or model._compiled_call_impl
        if self._losses.are_outside_models and not needs_taps:
            self._bypassed, calls.running = taps, None
            taps.pause()
            vars(model)["_compiled_call_impl"] = self._losses.shortcuts = shortcuts
        return True

    def routine_ended(self) -> None:
        taps, self._bypassed = self._bypassed, None
        self._optimizers.interception.shortcut = self._losses.shortcuts = None
        if taps:
            taps.resume()
            attributes: dict[str, Any] = getattr(taps.module(), "__dict__", {})
            if isinstance(attributes.get("_compiled_call_impl"), Shortcuts):
                del attributes["_compiled_call_impl"]

    def any_step_ending(self) -> None:
        optimizers = self._optimizers
        if events := optimizers.events:
            optimizers.events, watches = [], optimizers.watches
            is_alone = len(watches) == 1 and not (watches[0].has_closure or watches[0].has_wrapper)
            self._is_plain = is_alone and events == ["update_begins", "update_ended"]
