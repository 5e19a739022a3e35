"""Starts a `Routine` when the loop is simple enough, and sends events to it by the shortest way."""

from __future__ import annotations

from typing import Any

from torch import nn

from tevent.adapter import Listener, Session
from tevent.pytorch._calls import Calls
from tevent.pytorch._loss_calls import Found, has_one_observer, shorten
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
        self._bypassed: tuple[Taps, Shortcuts] | None = None
        self._shortcut = session.guarded(self._update_begins)
        calls.start_routine = self._start

    def _start(self, taps: Taps) -> bool:
        session, optimizers = self._session, self._optimizers
        if (
            not (self._is_plain and session.routine)
            or optimizers.plan
            or self._calls.validation.has_left_training()
            or not session.routine.start()
        ):
            return False
        optimizers.interception.shortcut, validation = self._shortcut, self._calls.validation
        validation.trained(optimizers.watches[0].parameters())  # it will hear of no pass
        validation.losses_without_call = None
        model, loss = taps.module(), self._losses.only_loss
        # Where a tensor has met a device, DataParallel may copy the model's attributes.
        needs_taps = self._calls.needs_taps or session.sink.scheduler or not has_one_observer()
        if loss and model is not None and not (needs_taps or model._compiled_call_impl):
            self._bypass(taps, model, loss)
        return True

    def _bypass(self, taps: Taps, model: nn.Module, found: Found) -> None:
        session, calls, interception = self._session, self._calls, self._optimizers.interception
        watch, report = self._optimizers.watches[0], self._losses.loss_computed
        rates = [scalar_request(watch.learning_rate_name(k)) for k in range(len(watch.groups))]
        shortcuts = Shortcuts(
            *(session, model, calls.validation, watch, rates, found.prefix),
            lambda loss: report(found._replace(loss=loss)),
            interception.update_begins,
        )
        self._bypassed, calls.running = (taps, shortcuts), None
        taps.pause()
        vars(model)["_compiled_call_impl"] = shortcuts
        shorten(found.function, shortcuts)
        interception.divert(shortcuts.updates)

    def routine_ended(self) -> None:
        interception, bypassed, self._bypassed = self._optimizers.interception, self._bypassed, None
        interception.shortcut = None
        if bypassed:
            taps, shortcuts = bypassed
            shortcuts.give_way()
            shorten(None, None)
            interception.divert(None)
            taps.resume()
            attributes: dict[str, Any] = getattr(taps.module(), "__dict__", {})
            if attributes.get("_compiled_call_impl") is shortcuts:
                del attributes["_compiled_call_impl"]

    def any_step_ending(self) -> None:
        optimizers = self._optimizers
        if events := optimizers.events:
            optimizers.events, watches = [], optimizers.watches
            is_alone = len(watches) == 1 and not (watches[0].has_closure or watches[0].has_wrapper)
            self._is_plain = is_alone and events == ["update_begins", "update_ended"]

    def _update_begins(self, optimizer: Any) -> bool:
        routine, watch = self._session.routine, self._optimizers.watches[0]
        is_usual = watch.optimizer() is optimizer and not self._optimizers.events
        if not (routine and is_usual and routine.updated()):
            return False
        self._updates.record_rates(watch)
        self._calls.validation.losses_without_call = set()
        return True
