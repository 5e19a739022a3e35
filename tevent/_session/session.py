"""One recording. It says what is due, takes tensors and follows the clock, for any framework."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tevent._core.recorder import Request
from tevent._session import lifetime
from tevent._session.attempt import Attempt
from tevent._session.budget import Budget
from tevent._session.clock import Clock
from tevent._session.counters import GLOBAL, TRAIN_STEP, advanced, counters_before
from tevent._session.layers import record_layer
from tevent._session.listener import Listener
from tevent._session.models import WeakList
from tevent._session.plan import Plan
from tevent._session.planner import Planner, Settings
from tevent._session.routine import Routine
from tevent._session.signals import Notice
from tevent._session.sink import Sink
from tevent._session.stopwatch import Stopwatch
from tevent._store.format import STATE
from tevent._warnings import warn_safely
from tevent.config import CollectionKeys
from tevent.config._hyperparameters import storable_config
from tevent.config._naming import names_a_loss
from tevent.config._validators import tensor_name
from tevent.exceptions import SMDebugError, SMDebugValueError

_L = TypeVar("_L", bound=Listener)
_F = TypeVar("_F", bound=Callable[..., Any])
_EVENTS = [name for name in vars(Listener) if not name.startswith("_")]


class Session:
    """What a hook and its listeners share. A hook builds its own, as `hook.session`.

    Args:
        settings: The hook's collections and schedules, which the script may edit at any time.
        attempt: The hook's part in the run.
        sink_class: The framework's kind of sink.
        strict: Whether a tensor that cannot be recorded raises.

    Attributes:
        clock: Takes the listeners' reports, and counts the steps.
        sink: Takes the tensors.
        planner: Knows which names the collections select.
        plan: What is due. None outside a step, and in a step at which nothing is.
        step_plan: The same for every step, since losses and `save_tensor` need no due collection.
        models: The framework's objects that are registered as models. It keeps none alive.
        layer_counts: How many tensors this step has seen under each prefix, such as `fc1_output`.
        stopwatch: The time spent in the hook. Whatever is `guarded` runs it.
        budget: What thins the steps of `tevent.watch`, or None.
        routine: With a budget, a shorter way to report the steps at which no tensor is due.
        after_end: Called once the run is closed, with what the job failed with, or None.
        needs_every_step: Set by a listener that must hear of each step, even one that is thinned.
        has_new_loss: Whether a loss has been recorded for this micro-batch. Adapters clear it.
        loss_is_given: Whether a trainer's adapter records the loss, so that `watch` looks for none.
        is_failing: Whether the hook is closing because the job has failed.
        warn_once: `Sink.warn_once`.
        report_gap: `Sink.report_gap`.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/session", save_all=True) as hook:
        ...     hook.begin_step()
        ...     request = hook.session.plan.request("w", "parameter")
        ...     hook.session.sink.record(request, [1.0, 2.0])
    """

    def __init__(
        self, settings: Settings, attempt: Attempt, sink_class: type[Sink], strict: bool
    ) -> None:
        self.attempt, self.notice = attempt, Notice()
        self.models, self.stopwatch = WeakList(), Stopwatch()
        self.clock = Clock(self)
        self.clock.counters = attempt.earlier_counters()
        self.sink = sink_class(attempt, self.clock, strict, self.stopwatch)
        self.warn_once, self.report_gap = self.sink.warn_once, self.sink.report_gap
        self.planner = Planner(settings, self._layer_names)
        self.plan: Plan | None = None
        self.step_plan: Plan | None = None
        self.layer_counts: dict[str, int] = {}
        self._numbered: set[Hashable] = set()
        self._applied: tuple[int, dict[str, int]] = 0, {}
        """The step's updates so far, and the counts of the losses that they have applied."""
        self.last_saved_step, self.is_failing = -1, False
        self.budget: Budget | None = None
        self.routine: Routine | None = None
        self.after_end: Callable[[str | None], object] = bool
        self.needs_every_step = self.has_new_loss = self.loss_is_given = False
        self._states: dict[tuple[str, str], float | None] = {}
        self._listeners: list[Listener] = []
        self._handlers: dict[str, list[Callable[..., Any]]] = defaultdict(list)
        self._scalars: dict[str, Request] = {}
        self._losses_raised = 0
        self._is_saved_ahead: dict[str, bool] = {}
        """For each name given to `save_tensor`, whether it is saved before a model's call."""
        self._waiting: set[str] = set()
        """Those of them whose rows wait for the coming step."""

    # Listeners

    def listen(self, listener: _L) -> _L:
        """Attaches a listener until the hook closes, and returns it.

        Args:
            listener: It hears each event after the listeners that were attached earlier.
        """
        self._listeners.append(listener)
        for event in _EVENTS:
            if getattr(type(listener), event) is not getattr(Listener, event):
                self._handlers[event].append(getattr(listener, event))
        return listener

    def find(self, kind: type[_L]) -> _L | None:
        """The attached listener of a class, if there is one.

        Args:
            kind: A subclass of `Listener`.
        """
        return next((each for each in self._listeners if isinstance(each, kind)), None)

    def tell(self, event: str, *arguments: object) -> None:
        """Sends an event to every listener. All events pass through here.

        Args:
            event: The name of a method of `Listener`.
            *arguments: That method's arguments.
        """
        for handler in self._handlers[event]:
            try:
                handler(*arguments)
            except Exception as error:
                self.report_fault(error)

    def guarded(self, callback: _F) -> _F:
        """Wraps a function that the framework will call, so that its faults stay out of training.

        Args:
            callback: If it raises, the wrapper calls `report_fault` and returns None.
        """
        timed = self.stopwatch.timed(callback)

        @functools.wraps(callback)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return timed(*args, **kwargs)
            except Exception as error:
                return self.report_fault(error)

        return guarded  # type: ignore[return-value]

    def report_fault(self, error: Exception) -> None:
        """Turns an exception from a callback into a gap in the record.

        Args:
            error: It is raised again under `on_error="raise"`, and if it is meant for the script:
                a stop, a refused setting, or a warning that the script's filter made an error.
        """
        if self.sink.strict or isinstance(error, SMDebugError | Warning):
            raise error
        cause = f"{type(error).__name__}: {error}"
        self.report_gap(
            ("fault", type(error)),
            f"tensors may be missing from step {self.clock.step} on, since the hook met {cause}",
        )

    def _layer_names(self, layer: Any) -> list[str]:
        return [name for listener in self._listeners for name in listener.layer_names(layer)]

    # Recording

    def require_open(self) -> bool:
        """Whether the hook is open. If not, it warns once that nothing more is recorded."""
        if self.clock.is_stopped:
            self.warn_once("closed", "this hook is closed, so it records nothing more")
        return not self.clock.is_stopped

    def replan(self) -> None:
        """Works out anew what is wanted. Call it when a model has gained or lost layers."""
        if not self.clock.is_stopped:
            self._stop_routine()
            self.planner.update()
            if self.plan:
                self.plan.forget()
            self.tell("replanned")
            self._publish_collections()

    def store_shards(self, holders: set[int]) -> None:
        """From now on this rank stores its shards, even if it leaves all else to rank 0.

        Args:
            holders: As `Sink.holders` gives them for some tensor. If empty, nothing changes.
        """
        clock, attempt = self.clock, self.attempt
        attempt.shard_holders |= holders
        if attempt.begun and not clock.is_stopped and attempt.join_for_shards():
            ended = counters_before(clock.step + (not clock.in_step), clock.counters)[0]
            self._start_recording(ended if clock.in_step else clock.counters, was_told=True)
            if clock.in_step:
                self._move_to(clock.counters, clock.train_step)

    def _publish_collections(self) -> None:
        if writer := self.attempt.writer:
            writer.set_collections(self.planner.documents())

    def plan_for_saving(self) -> Plan | None:
        """The plan for what a script saves by name: the open step's, or else the coming step's.

        Returns:
            None where nothing is recorded.
        """
        clock, is_stale = self.clock, self.planner.is_stale()
        if clock.in_step and not is_stale:
            return self.step_plan
        if not self.require_open():
            return None
        if is_stale:
            self.replan()
        if not clock.in_step:
            if not self.attempt.begun:
                self._begin_attempt(None)
            clock.step_mode = clock.mode
            self._move_to(advanced(clock.counters, clock.mode), clock.counters[TRAIN_STEP])
        elif self.sink.recorder:
            self.step_plan = self._plan_at(clock.counters, clock.step_mode)
        return self.step_plan

    def _plan_at(self, counters: dict[str, int], mode: str) -> Plan:
        """Schedules count global steps, unless the script has named the mode."""
        scheduled = GLOBAL if self.clock.named_mode is None else mode
        due = self.planner.selection.due(scheduled, counters[scheduled])
        if self.budget:
            thinned = self.budget.thinned(mode, counters[mode])
            if self.clock.mode_is_open and self.clock.may_validate:
                thinned &= self.budget.thinned("EVAL", counters["EVAL"] + 1)
            return self.planner.plan_of(due, thinned)
        return self.planner.plan_of(due)

    def widen_step(self, kinds: frozenset[str]) -> None:
        """Records, from now on, kinds that the budget has left out of the open step.

        Args:
            kinds: They include the parameters, which are therefore taken now.
        """
        if (plan := self.step_plan) and not plan.thinned.isdisjoint(kinds):
            self._stop_routine()
            self.plan = self.step_plan = self.planner.plan_of(plan.due, plan.thinned - kinds)
            self.tell("step_widened", plan, self.plan)

    @property
    def next_step_is_due_too(self) -> bool:
        """Whether all that is due now is also due at the next step, if that has the same mode."""
        if not self.plan:
            return False
        mode = self.clock.step_mode
        following = self._plan_at(advanced(self.clock.counters, mode), mode)
        return not self.plan.due & ~following.due and following.thinned <= self.plan.thinned

    def save_tensor(self, name: str, value: Any, collections: tuple[str, ...]) -> None:
        """Records a script's tensor if it is due: in the open step, or with the model's next call.

        Args:
            name: The name that it is stored under.
            value: The tensor.
            collections: As for `Plan.request`.
        """
        clock, sink = self.clock, self.sink
        self.planner.enrol(name, collections)
        if holders := sink.holders(value):
            self.store_shards(holders)
        plan = self.plan_for_saving()
        if (is_ahead := self._is_saved_ahead.get(name)) is None:
            is_ahead = self._is_saved_ahead[name] = clock.is_ahead_of_call()
        waits = is_ahead and name not in self._waiting and clock.next_call_begins_step()
        if plan and waits:
            plan = self._plan_at(advanced(clock.counters, clock.mode), clock.mode)
        if not (plan and sink.recorder and (request := plan.request(name, "custom", collections))):
            return
        if not waits:
            sink.record(request, value)
            return
        self._waiting.add(name)
        sink.recorder.hold(True)
        try:
            sink.record(request, value)
        finally:
            sink.recorder.hold(False)

    def _release_rows(self) -> None:
        self._waiting.clear()
        if recorder := self.sink.recorder:
            recorder.release()

    def number_call(self, model: Hashable) -> None:
        """For each call within an update. When a model comes round again, as in a micro-batch, the
        numbers in the layers' names start anew. A loss after an update is another, and goes on.

        Args:
            model: Tells the models apart.
        """
        counts = self.layer_counts
        if (updates := sum(turn.updates for turn in self.clock.optimizers)) != self._applied[0]:
            losses = filter(self.planner.gives_loss, counts if updates else ())
            self._applied = updates, {prefix: counts[prefix] for prefix in losses}
        if model in self._numbered:
            self._numbered.clear()
            counts.clear()
            counts.update(self._applied[1])
        self._numbered.add(model)

    def record_layer(self, plan: Plan, prefix: str, kind: str, nested: Any) -> None:
        """Offers each tensor as `<prefix>_<k>`, where k counts on through the step.

        Args:
            plan: The step's plan.
            prefix: Such as `fc1_input`.
            kind: `"input"` or `"output"`.
            nested: A tensor, or tuples, lists, dicts and dataclasses of them.
        """
        if not self.clock.is_aside:
            record_layer(self, plan, prefix, kind, nested)

    def record_outputs(self, prefix: str, nested: Any) -> None:
        """Offers a layer's outputs. Call it at every step, since a loss is always examined.

        Args:
            prefix: Such as `fc1_output`.
            nested: What the layer returned.
        """
        plan = self.plan or (self.planner.gives_loss(prefix) and self.step_plan)
        if plan and self.clock.in_step:
            self.record_layer(plan, prefix, "output", nested)

    def record_result(self, name: str, nested: Any) -> None:
        """Offers what a script computed, such as a functional loss, as `<name>_output_<k>`.

        Args:
            name: The script's name for it.
            nested: A tensor, or tuples, lists, dicts and dataclasses of them.
        """
        prefix = f"{tensor_name(name)}_output"
        if plan := self.plan_for_saving():
            self.record_layer(plan, prefix, "output", nested)

    def save_scalar(self, name: str, value: Any, timestamp: float | None = None) -> None:
        """Records one number, whatever the schedules say.

        Args:
            name: Its name, without `scalar/`.
            value: A number, or a tensor of one element.
            timestamp: Seconds since 1970; by default now.
        """
        try:
            request = self._scalars[name]
        except (KeyError, TypeError):
            full_name = f"scalar/{tensor_name(name)}"
            request = self._scalars[name] = Request(full_name, "scalar", keep=True)
            self.planner.scalar_names.add(full_name)
        number = value if type(value) is float else self.sink.number(name, value)
        if number is not None and (self.clock.in_step or self.plan_for_saving()):
            microseconds = None if timestamp is None else round(timestamp * 1e6)
            self.sink.record_number(request, number, microseconds)

    def record_state(self, name: str, value: Any, owner: str = "") -> None:
        """Records a number that holds for this mode's later steps, unless it holds already.

        Args:
            name: Such as `trainable/Net_fc.weight`.
            value: The number. A tensor of one on a device is always stored, without a wait.
            owner: The layer or parameter that it describes, as a key of `Planner.layers`.
        """
        number = None if isinstance(value, self.sink.tensor_types) else float(value)
        key = name, self.clock.step_mode
        if number is None or self._states.get(key) != number:
            self._states[key] = number
            layer, layer_type = self.planner.layers.get(owner, (None, None))
            request = Request(name, STATE, keep=True, layer=layer, layer_type=layer_type)
            self.sink.record(request, value if number is None else number)

    @property
    def has_seen_loss(self) -> bool:
        """Whether a loss has been offered, which would show a NaN at any step."""
        scalars = map(names_a_loss, self._scalars)
        return self.planner.has_matched(CollectionKeys.LOSSES) or any(scalars)

    def flush(self, seconds: float = math.inf) -> None:
        """Stores all that has been recorded. It does not raise if rows have been lost.

        Args:
            seconds: The longest to wait for the store.
        """
        self.tell("flushing")
        self.clock.settle_mode()
        if self._waiting and not self.clock.in_step:
            self._release_rows()
        if self.planner.has_new_names:
            self._publish_collections()
        if writer := self.attempt.writer:
            writer.flush(seconds)
            self.tell("flushed", seconds)

    # Going back. Steps only move forward within an attempt, so going back begins another.

    def begin_step(self, step: int | None) -> None:
        """Begins a step that the script has named.

        Args:
            step: Its global number, or None for the next.
        """
        clock = self.clock
        if step is not None and self.attempt.begun and step <= clock.step:
            if clock.has_stepped:
                raise SMDebugValueError(
                    f"step {step} does not come after step {clock.step}; "
                    "load_state_dict() goes back to a checkpoint"
                )
            self.warn_once(
                "early saves",
                f"what was saved before begin_step({step}) was filed under step "
                f"{clock.step + 1}, which going back to step {step} hides",
            )
            self._go_back()
        clock.step_named(step)

    def load_counters(self, counters: dict[str, int]) -> None:
        """Ends the open step, and goes on from a checkpoint.

        Args:
            counters: The last step of each mode there, as in `Clock.counters`.
        """
        self.clock.end_step()
        if self.attempt.begun and counters[GLOBAL] < self.clock.step:
            self._go_back()
        self.clock.counters_loaded(counters)

    def give_way(self) -> None:
        """Leaves the run to processes that this one starts, until its own next step."""
        self.catch_up()
        self.clock.end_step()
        if self.attempt.begun:
            self._go_back()
        self.clock.was_loaded = False
        self.attempt.give_way()

    def _go_back(self) -> None:
        self._release_rows()
        self._end_attempt(failed=False)
        self._stop_recording()
        self._losses_raised = 0
        self.attempt.restart()
        self.tell("went_back")

    def _begin_attempt(self, step: int | None) -> None:
        clock = self.clock
        self.attempt.settle()
        lifetime.catch_sigterm()  # the script may have set a handler of its own by now
        if not clock.was_loaded:
            clock.counters = self.attempt.earlier_counters(step)
        if step is not None:
            clock.counters, exact = counters_before(step, clock.counters)
            if not exact:
                self.warn_once(
                    "mode steps",
                    f"the run goes back to step {step}, where its modes' own step numbers are not "
                    "known, so they may skip some; load_state_dict() restores them",
                )
        self._start_recording(clock.counters, was_told=clock.was_loaded or step is not None)

    def _start_recording(self, counters: dict[str, int], was_told: bool) -> None:
        settings, collections = self.planner.settings, self.planner.documents()
        problems: dict[object, str] = {}
        self._states.clear()
        config = storable_config(settings.config, problems.__setitem__)
        recorder = self.attempt.begin(counters, collections, config, was_told)
        self.sink.recorder = None if settings.dry_run else recorder
        if writer := self.attempt.writer:
            writer.set_gaps(self.sink.gaps)
            writer.before_taking = self.catch_up
        self.tell("attempt_began")
        for key, message in problems.items():
            self.report_gap(key, message)

    def _end_attempt(self, failed: bool) -> None:
        try:
            if self.sink.scheduler:
                self.sink.scheduler.finish(failed)
            self.tell("attempt_ending", failed)
        finally:
            self.sink.close_devices(failed)

    def catch_up(self) -> None:
        """Has an adapter report the events that it has only noted. Any thread may call it."""
        if catch_up := self.stopwatch.catch_up:
            catch_up()

    def _stop_routine(self) -> None:
        if self.routine:
            self.routine.stop()

    def _stop_recording(self) -> None:
        self._stop_routine()
        self.sink.recorder = self.sink.step = self.step_plan = self.plan = None

    # What the clock calls

    def _before_step(self, step: int | None) -> None:
        is_first = not self.clock.has_stepped
        if is_first or self.planner.is_stale():
            self.replan()
            self.planner.check(strict=is_first)
        elif self.planner.has_new_names:
            self._publish_collections()
        if not self.attempt.begun:
            self._begin_attempt(step)
        self.attempt.look_for_leader()
        if (writer := self.attempt.writer) and writer.stopped:
            self.sink.recorder = None
        self._numbered, self._applied = set(), (0, {})  # a model may have been called between steps
        self.tell("between_steps")

    def _step_began(self) -> None:
        self._move_to(self.clock.counters, self.clock.train_step)
        if self.clock.mode_is_open and self.sink.recorder:
            self.sink.recorder.hold(True)
        elif self._waiting:
            self._release_rows()
        if self.plan:
            self.tell("step_began", self.plan)
        writer = self.attempt.writer
        if self.sink.strict and writer and writer.loss_count > self._losses_raised:
            self._losses_raised = writer.loss_count
            writer.raise_losses()

    def _mode_settled(self) -> None:
        self._move_to(self.clock.counters, self.clock.train_step)
        self._release_rows()

    def _move_to(self, counters: dict[str, int], train_step: int) -> None:
        self.step_plan = self.plan = None
        if recorder := self.sink.recorder:
            mode, self.sink.step = self.clock.step_mode, counters[GLOBAL]
            recorder.move_to(counters[GLOBAL], mode, counters[mode], train_step)
            plan = self.step_plan = self._plan_at(counters, mode)
            if self.clock.in_step and plan.wants_tensors:
                self.plan = plan

    def _step_ending(self) -> None:
        clock = self.clock
        self._stop_routine()
        self.tell("counting")
        if plan := self.plan:
            self.tell("step_ending", plan)
            self.last_saved_step = clock.step
        self.tell("any_step_ending")
        if plan and self.sink.recorder:
            self.sink.recorder.settle()
        self.layer_counts.clear()
        self.has_new_loss = False
        # A warning below may raise, and the step must not then be ended a second time.
        clock.in_step, self.plan = False, None
        self.sink.end_step(clock.step, clock.counters)
        if plan:
            self.planner.review(plan, has_trained=clock.step_mode not in ("EVAL", "PREDICT"))

    def _round_began(self) -> None:
        self.tell("round_began")

    # Ending

    def end(self, error: str | None) -> None:
        """Ends the run. It never raises, since it also runs at exit and amid other exceptions.

        Args:
            error: What the job failed with, or None.
        """
        clock, was_open = self.clock, not self.clock.is_stopped
        error = error or self.notice.cause()
        try:
            if was_open:
                try:
                    self._end_last_step(failed=error is not None)
                finally:
                    self._end_attempt(failed=error is not None)
            else:  # a signal may have interrupted an earlier call, whose work this one finishes
                self.sink.close_devices(failed=True)
        except Exception as problem:
            warn_safely(f"while closing the hook: {problem}")
        finally:
            clock.is_stopped, clock.in_step = True, False
            self._stop_recording()
            self.attempt.close(error)
            self._detach()
            lifetime.release(self)
        if was_open and clock.has_stepped:
            self._warn_if_empty()
        if was_open:
            self.after_end(error)

    def _end_last_step(self, failed: bool) -> None:
        clock, attempt, self.is_failing = self.clock, self.attempt, failed
        if clock.in_step and not failed:
            self.tell("finishing")
        if doubt := clock.doubt_about_last_step():
            warn_safely(doubt)
        if self.planner.is_stale() or self.planner.has_new_names:
            try:
                self.replan()
            except SMDebugError as error:  # a bad edit in place must not cost the last step
                warn_safely(f"while closing the hook: {error}")
        # A restart that did nothing leaves the earlier attempt as it is.
        if attempt.writer and not (
            attempt.begun or attempt.is_tentative or attempt.continuation.attempt
        ):
            self._begin_attempt(None)
        was_in_step = clock.in_step
        clock.end_step()
        if self._waiting:  # the call that they were saved for never came
            self.plan_for_saving()
            self._release_rows()
            was_in_step = False
        if self.step_plan and not was_in_step:  # saved after the last step, or without any
            coming = advanced(clock.counters, clock.step_mode)
            self.sink.end_step(coming[GLOBAL], coming)
        self.planner.check(strict=False)

    def _detach(self) -> None:
        self._handlers.clear()
        while self._listeners:
            self._listeners.pop().detach()
        self.models.clear()
        self.planner.forget_plans()

    def _warn_if_empty(self) -> None:
        writer, settings = self.attempt.writer, self.planner.settings
        collections = list(settings.include_collections)
        if self.attempt.continuation.attempt or self.attempt.shards_only:  # others have written
            return
        if writer and writer.is_empty and not settings.dry_run:
            warn_safely(
                f"{writer.folder.url} is empty: in {self.clock.step + 1} steps, no tensor "
                f"was due in the collections {collections}"
            )
        elif writer and not writer.is_empty and self.clock.optimizers and self.last_saved_step < 0:
            warn_safely(  # its learning rates keep such a run from being empty
                f"{writer.folder.url} holds no more than what is saved at every step: up to step "
                f"{self.clock.step}, none of the collections {collections} was due"
            )

    def disown(self) -> None:
        """For a fork or a copy of the hook, which records nothing and says nothing about that."""
        self.clock.is_stopped, self.clock.in_step = True, False
        self.sink.warned.add("closed")
        self.stopwatch.catch_up = None  # a thread that this process lacks may be in the midst of it
        self._stop_recording()
        self.sink.scheduler = None
        if writer := self.attempt.writer:
            writer.disown()
        self.attempt.writer = None
