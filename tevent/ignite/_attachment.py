"""The handlers that a hook has on one engine."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from ignite.engine import Engine, Events

from tevent.adapter._trainer import is_number, numeric_leaves, record_metric, record_number
from tevent.config._modes import ModeKeys

if TYPE_CHECKING:
    from tevent.ignite.hook import Hook


class Attachment:
    """Like Ignite's own handles, it has `remove()`, and a `with` block removes it at its end."""

    def __init__(self, hook: Hook, engine: Engine, mode: ModeKeys, tag: str, closes: bool) -> None:
        self._hook, self._engine, self._mode = hook, engine, mode
        self._tag, self._closes = tag, closes
        self._last_step = -1
        self._in_iteration = self._output_is_due = False
        self._metrics: dict[str, tuple[object, int]] = {}
        """The value last recorded, and the step. A stale metric is still the same object."""
        for event, handler in (
            (Events.STARTED, self._started),
            (Events.ITERATION_STARTED, self._iteration_starting),
            (Events.ITERATION_STARTED, self._iteration_started),
            (Events.ITERATION_COMPLETED, self._iteration_completed),
            (Events.EPOCH_COMPLETED, self._epoch_completed),
            (Events.TERMINATE, self._terminated),
            (Events.COMPLETED, self._completed),
        ):
            engine.add_event_handler(event, handler)
        self._order_handlers()

    def remove(self) -> None:
        """Takes the hook off this engine, and leaves it open."""
        table = self._engine._event_handlers
        for event, entries in table.items():
            if any(map(self._place, entries)):
                table[event] = [entry for entry in entries if not self._place(entry)]
        self._in_iteration = False
        self._hook._forget(self)

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _place(self, entry: tuple[Any, ...]) -> int:
        """0 for another's handler. The hook's come after those that compute metrics or change
        weights, but for one, without which a handler would save into the iteration before."""
        handler = inspect.unwrap(entry[0])  # HandlersTimeProfiler wraps them all
        if getattr(handler, "__self__", None) is not self:
            return 0
        return -1 if handler == self._iteration_starting else 1

    def _order_handlers(self) -> None:
        """Into new lists, since the engine may be going through an old one."""
        table = self._engine._event_handlers
        for event, entries in table.items():
            if event != Events.STARTED and any(map(self._place, entries)):
                table[event] = sorted(entries, key=self._place)

    def _is_working(self) -> bool:
        """An evaluator's work includes its metrics, which compute the loss."""
        event = self._engine.last_event_name
        is_over = self._mode is ModeKeys.TRAIN and event == Events.ITERATION_COMPLETED
        return self._in_iteration and not is_over

    def _started(self) -> None:
        self._metrics = {name: (value, -1) for name, value in self._engine.state.metrics.items()}
        self._order_handlers()
        if self._mode is ModeKeys.TRAIN:
            self._hook._stop.notice.trainer_began()

    def _iteration_starting(self) -> None:
        self._hook._prepare_step(self)

    def _iteration_started(self) -> None:
        self._hook._begin_iteration(self)
        self._last_step = self._hook.step
        self._in_iteration = self._output_is_due = True

    def _iteration_completed(self) -> None:
        self._in_iteration = False
        self._record_results()
        self._hook._obey_stop(self._engine)

    def _epoch_completed(self) -> None:
        self._record_results(stale_too=True)
        self._hook._obey_stop(self._engine)

    def _terminated(self) -> None:
        if self._engine.should_terminate == "skip_completed":
            self._completed()

    def _completed(self) -> None:
        self._in_iteration = False
        self._record_results()
        if self._mode is ModeKeys.TRAIN and not self._engine.should_terminate:
            self._hook._stop.notice.trainer_reached_its_end()
        if self._closes:
            self._hook._close_after_training()

    def _record_results(self, stale_too: bool = False) -> None:
        """`stale_too` is for an epoch's end, where a count may be the same int as the last time."""
        hook, state = self._hook, self._engine.state
        if self not in hook._attachments:
            return
        if self._output_is_due and state.output is not None:
            self._output_is_due = False
            for name, value in numeric_leaves(f"{self._tag}/output", state.output):
                if is_number(value):
                    record_number(hook, name, value)
                elif (plan := hook._step_plan) and (request := plan.request(name, "output")):
                    hook._record(request, value)
        for name, value in state.metrics.items():
            last, step = self._metrics.get(name, (None, -1))
            if value is not last or (stale_too and step < self._last_step):
                self._metrics[name] = value, hook.step
                record_metric(hook, f"{self._tag}/{name}", value)
