"""The handlers that a hook has on one engine."""

from __future__ import annotations

import inspect
from typing import Any

from ignite.engine import Engine, Events

from tevent.config import ModeKeys


class Handlers:
    """What `Hook.attach` returns. As with Ignite's own handles, a `with` block removes it."""

    def __init__(
        self, engines: Any, engine: Engine, mode: ModeKeys, tag: str, closes: bool
    ) -> None:
        self._engines, self.engine, self.mode = engines, engine, mode
        self.tag, self._closes = tag, closes
        self.mode_is_guessed = False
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
        table = self.engine._event_handlers
        for event, entries in table.items():
            if any(map(self._place, entries)):
                table[event] = [entry for entry in entries if not self._place(entry)]
        self._in_iteration = False
        if self in self._engines.attached:
            self._engines.attached.remove(self)

    def __enter__(self) -> Handlers:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _place(self, entry: tuple[Any, ...]) -> int:
        """A sort key: 0 for the script's handlers. Ours come after those, which may compute metrics
        or change weights. One comes first, so that they do not save into the last iteration."""
        handler = inspect.unwrap(entry[0])  # HandlersTimeProfiler wraps them all
        if getattr(handler, "__self__", None) is not self:
            return 0
        return -1 if handler == self._iteration_starting else 1

    def _order_handlers(self) -> None:
        """Makes new lists, since the engine may be going through an old one."""
        table = self.engine._event_handlers
        for event, entries in table.items():
            if event != Events.STARTED and any(map(self._place, entries)):
                table[event] = sorted(entries, key=self._place)

    def is_working(self) -> bool:
        """An evaluator's work includes its metrics, which compute the loss."""
        event = self.engine.last_event_name
        is_over = self.mode is ModeKeys.TRAIN and event == Events.ITERATION_COMPLETED
        return self._in_iteration and not is_over

    def _started(self) -> None:
        self._metrics = {name: (value, -1) for name, value in self.engine.state.metrics.items()}
        self._order_handlers()
        if self.mode is ModeKeys.TRAIN:
            self._engines.link.training_began()

    def _iteration_starting(self) -> None:
        self._engines.prepare_step(self)

    def _iteration_started(self) -> None:
        self._engines.begin_iteration(self)
        self._last_step = self._engines.hook.step
        self._in_iteration = self._output_is_due = True

    def _iteration_completed(self) -> None:
        self._in_iteration = False
        self.record_results()
        self._engines.obey_stop(self.engine)

    def _epoch_completed(self) -> None:
        self.record_results(stale_too=True)
        self._engines.obey_stop(self.engine)

    def _terminated(self) -> None:
        if self.engine.should_terminate == "skip_completed":
            self._completed()

    def _completed(self) -> None:
        self._in_iteration = False
        self.record_results()
        if self.mode is ModeKeys.TRAIN and not self.engine.should_terminate:
            self._engines.link.training_completed()
        if self._closes:
            self._engines.close_after_training()

    def record_results(self, stale_too: bool = False) -> None:
        """`stale_too` is for an epoch's end, where a count may be the same int as the last time."""
        link, state = self._engines.link, self.engine.state
        if self not in self._engines.attached:
            return
        if self._output_is_due and state.output is not None:
            self._output_is_due = False
            link.record_output(f"{self.tag}/output", state.output)
        for name, value in state.metrics.items():
            last, step = self._metrics.get(name, (None, -1))
            if value is not last or (stale_too and step < self._last_step):
                self._metrics[name] = value, self._engines.hook.step
                link.record_metric(f"{self.tag}/{name}", value)
