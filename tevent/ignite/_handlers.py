"""The handlers that a hook has on one engine."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from ignite.engine import Engine, Events

from tevent.adapter import callers
from tevent.config import ModeKeys
from tevent.ignite._roles import returns_loss, stock_period

_AT_REST = None, Events.COMPLETED, Events.TERMINATE, Events.INTERRUPT


class Handler:
    """Calls a method behind the session's guard. In a copy of the engine, it does nothing."""

    def __init__(self, method: Any = None, guard: Any = None, is_first: bool = False) -> None:
        self.owner, self.is_first = method and method.__self__, is_first
        self._call: Callable[[], None] | None = method and guard(method)

    def __call__(self) -> None:
        if self._call:
            self._call()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handler, ()


class Handlers:
    """What `Hook.attach` returns. As with Ignite's own handles, a `with` block removes it."""

    def __init__(
        self,
        engines: Any,
        engine: Engine,
        mode: ModeKeys | None,
        tag: str | None,
        closes: bool | None,
    ) -> None:
        """`mode`, `tag` and `closes` are None until the engine has shown whether it trains."""
        self._engines, self._engine = engines, weakref.ref(engine)
        self.mode, self.tag, self._closes = mode, tag, closes
        self.mode_is_found, self.period = mode is None, stock_period(engine)
        self._returns_loss = returns_loss(engine)
        self._last_step, self.has_raised = -1, False
        self._in_iteration = self._output_is_due = self._count_is_due = False
        self._metrics: dict[str, tuple[object, int]] = {}
        """The value last recorded, and the step. A stale metric is still the same object."""
        for event, method, is_first in (
            (Events.STARTED, self._starting, True),
            (Events.STARTED, self._started, False),
            (Events.ITERATION_STARTED, self._iteration_starting, True),
            (Events.ITERATION_STARTED, self._iteration_started, False),
            (Events.ITERATION_COMPLETED, self._iteration_completed, False),
            (Events.EPOCH_COMPLETED, self._epoch_completed, False),
            (Events.TERMINATE, self._terminated, False),
            (Events.COMPLETED, self._completed, False),
        ):
            engine.add_event_handler(event, Handler(method, engines.session.guarded, is_first))
        self._order_handlers()

    @property
    def engine(self) -> Any:
        """None once the script has dropped it."""
        return self._engine()

    def remove(self) -> None:
        """Takes the hook off this engine, and leaves it open."""
        table = self.engine._event_handlers if self.engine else {}
        for event, entries in table.items():
            if any(map(self._place, entries)):
                table[event] = [entry for entry in entries if not self._place(entry)]
        self._in_iteration = False
        self._engines.forget(self)

    def __enter__(self) -> Handlers:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _place(self, entry: tuple[Any, ...]) -> int:
        """A sort key: 0 for the script's handlers. Ours come after those, which may compute metrics
        or change weights. Some come first, so that what those save finds its step prepared."""
        handler = inspect.unwrap(entry[0])  # HandlersTimeProfiler wraps them all
        if not (isinstance(handler, Handler) and handler.owner is self):
            return 0
        return -1 if handler.is_first else 1

    def _order_handlers(self) -> None:
        """Makes new lists, since the engine may be going through an old one."""
        table = self.engine._event_handlers
        for event, entries in table.items():
            if any(map(self._place, entries)):
                table[event] = sorted(entries, key=self._place)

    def is_running(self) -> bool:
        return self.engine.last_event_name not in _AT_REST and not self.has_raised

    def is_working(self) -> bool:
        """An evaluator's work includes its metrics, which compute the loss."""
        event = self.engine.last_event_name if self.engine else None
        if self.mode is None and event == Events.ITERATION_COMPLETED:
            self._engines.conclude(self)
        is_over = self.mode in (ModeKeys.TRAIN, None) and event == Events.ITERATION_COMPLETED
        return self._in_iteration and event is not None and not is_over

    def catch_up(self) -> None:
        """For an engine that is running: one of its handlers, or else its function."""
        self._starting()
        self._started()
        firing = (f.f_locals.get("self") for f in callers() if f.f_code.co_name == "_fire_event")
        if self.engine.last_event_name == Events.ITERATION_STARTED and self.engine not in firing:
            self._iteration_started()

    def _starting(self) -> None:
        self.has_raised = False
        self._engines.take_over()
        self._engines.offer_config()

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
        self._in_iteration = self._output_is_due = self._count_is_due = True

    def _iteration_completed(self) -> None:
        self._in_iteration = False
        self.record_results()
        self._engines.iteration_ended(self)
        self._engines.obey_stop(self)

    def _epoch_completed(self) -> None:
        self.record_results(stale_too=True)
        self._engines.obey_stop(self)

    def _terminated(self) -> None:
        if self.engine.should_terminate == "skip_completed":
            self._completed()

    def _completed(self) -> None:
        self._in_iteration = False
        self.record_results()
        if self.mode is ModeKeys.TRAIN and not self.engine.should_terminate:
            self._engines.link.training_completed()
        if self.mode is ModeKeys.TRAIN if self._closes is None else self._closes:
            self._engines.close_after_training()
        self._engines.engine_completed()

    def record_results(self, stale_too: bool = False) -> None:
        """`stale_too` is for an epoch's end, where a count may be the same int as the last time."""
        self._engines.conclude(self)
        if self not in self._engines.attached or self.tag is None:
            return
        link, state = self._engines.link, self.engine.state
        if self._count_is_due and self.mode is ModeKeys.TRAIN and link.is_watching:
            self._count_is_due = False
            link.record_output(f"{self.tag}/iteration", float(state.iteration))
        if self._output_is_due and state.output is not None:
            self._output_is_due = False
            link.record_output(f"{self.tag}/output", state.output)
            if self._returns_loss and self.mode is ModeKeys.TRAIN and self._engines.lacks_loss():
                link.record_output(f"{self.tag}/output.loss", state.output)  # rules go by names
        for name, value in state.metrics.items():
            last, step = self._metrics.get(name, (None, -1))
            if value is not last or (stale_too and step < self._last_step):
                self._metrics[name] = value, self._engines.hook.step
                link.record_metric(f"{self.tag}/{name}", value)
