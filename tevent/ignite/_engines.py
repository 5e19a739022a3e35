"""Makes the iterations of the attached engines a hook's steps."""

from __future__ import annotations

import weakref
from typing import Any

from ignite.engine import Engine, Events

from tevent.adapter import (
    Hook,
    Listener,
    TrainerLink,
    checked_flag,
    checked_mode,
    checked_text,
    unused_label,
)
from tevent.config import CollectionKeys, ModeKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.ignite._handlers import Handler, Handlers
from tevent.ignite._roles import (
    Observation,
    calls_backward,
    have_optimizer,
    runs_long,
    stock_mode,
)

_CHECKPOINT_FLUSH_SECONDS = 10.0  # a store that is away must not hold up the checkpoint
TRAIN, EVAL = ModeKeys.TRAIN, ModeKeys.EVAL


class Engines(Listener):
    """It keeps no engine alive."""

    def __init__(self, hook: Hook) -> None:
        self.hook, self.link = hook, TrainerLink(hook)
        self.session, self._clock = hook.session, hook.session.clock
        self.iteration_offset = 0
        """The TRAIN step minus the trainer's own count, where the two have parted."""
        self._attached: list[Handlers] = []
        self._step_owner: Handlers | None = None
        self._observation: Observation | None = None
        """Of the open step, while that has yet to show its engine's mode."""
        self._step_is_checkpointed = self._has_trained = False
        self._updates_before = 0
        self._assumed_updates = 0
        """After a restart that had to take each earlier iteration for an update: their number."""
        self._idle: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._too_late = Handler(self._started_too_late, self.session.guarded)

    @property
    def attached(self) -> list[Handlers]:
        self._attached = [each for each in self._attached if each.engine]
        return self._attached

    def has(self, engine: Engine) -> bool:
        return any(other.engine is engine for other in self.attached)

    def attach(
        self, engine: Engine, mode: ModeKeys | None, tag: str | None, close: bool | None
    ) -> Handlers:
        if not isinstance(engine, Engine):
            raise SMDebugTypeError(f"expected an ignite.engine.Engine, not {engine!r}")
        if self.has(engine):
            raise SMDebugValueError("the hook is already attached to this engine")
        chosen = stock_mode(engine) if mode is None else checked_mode(mode)
        tags = [other.tag for other in self.attached]
        if tag is not None:
            tag = checked_text(tag, "tag")
        elif chosen:
            taken = set(filter(None, tags)) if self.link.is_watching else set()
            tag = unused_label(chosen.name.lower(), taken)
        # Engines of unknown mode will be named by theirs, and there are two such names.
        is_crowded = sum(map([tag, *tags].count, (None, "train", "eval"))) > 2
        if (tag and tag in tags) or (is_crowded and not self.link.is_watching):
            raise SMDebugValueError(
                f"another engine's results are already named {tag or 'eval'!r}; "
                "give this one its own tag"
            )
        closes = None if close is None else checked_flag(close, "close")
        self._attached.append(handlers := Handlers(self, engine, chosen, tag, closes))
        self.take_over()
        return handlers

    def take_over(self) -> None:
        self.link.take_over(self._is_between_iterations, gives_loss=False)

    def engine_completed(self) -> None:
        """What a script that `watch` records does outside its engines has steps of its own."""
        if self.link.is_watching and not any(each.is_running() for each in self.attached):
            self._clock.end_step()
            self.link.hand_back()

    def forget(self, handlers: Handlers) -> None:
        self._attached = [each for each in self._attached if each is not handlers]

    def _with_mode(self, *modes: ModeKeys | None) -> list[Handlers]:
        return [each for each in self.attached if each.mode in modes]

    def _is_between_iterations(self) -> bool:
        """What a handler does with the model, such as an evaluation, is no part of the step."""
        return self._step_owner is not None and not self._step_owner.is_working()

    # Modes

    def _likeliest_trainer(self) -> Handlers | None:
        """Among equals, the first that was attached."""
        return max(
            self._with_mode(TRAIN) or self._with_mode(None),
            key=lambda each: (runs_long(each.engine), calls_backward(each.engine)),
            default=None,
        )

    def _find_mode(self, handlers: Handlers) -> None:
        """Before an engine's first iteration. Where in doubt, it leaves the mode to `conclude`."""
        outer = [e for e in self._with_mode(TRAIN, None) if e is not handlers and e.is_running()]
        if outer and not self._with_mode(TRAIN):
            self._settle(outer[0], TRAIN)
        trainer = self._likeliest_trainer() or handlers
        if outer:
            self._settle(handlers, EVAL)
        elif runs_long(handlers.engine) or calls_backward(handlers.engine):
            if trainer is handlers:
                self._settle(handlers, TRAIN)
        elif trainer.mode or runs_long(trainer.engine) or calls_backward(trainer.engine):
            self._settle(handlers, EVAL)

    def conclude(self, handlers: Handlers) -> None:
        """After the engine's first iteration, which began as a TRAIN step and holds its rows."""
        if self._observation and handlers is self._step_owner:
            has_trained = self._clock.passes or not self._clock.mode_is_open
            guess = TRAIN if self._likeliest_trainer() is handlers else EVAL
            self._settle(handlers, TRAIN if has_trained else self._observation.mode() or guess)

    def _settle(self, handlers: Handlers, mode: ModeKeys) -> None:
        handlers.mode = mode
        if handlers.tag is None:
            handlers.tag = unused_label(mode.name.lower(), {e.tag or "" for e in self.attached})
        if mode is TRAIN:
            self.link.training_began()
        if self._observation and handlers is self._step_owner:
            self._stop_observing()
            self.hook.set_mode(mode)
            self._clock.settle_mode(mode.name)
            if mode is TRAIN:
                own_step, self._has_trained = handlers.engine.state.iteration - 1, True
                self.iteration_offset = self._clock.counters["TRAIN"] - own_step

    def _stop_observing(self) -> None:
        if self._observation:
            self._observation.remove()
            self._observation = None

    def iteration_ended(self, handlers: Handlers) -> None:
        has_updated = handlers is self._step_owner and self.link.updates > self._updates_before
        if has_updated and handlers.mode_is_found and handlers.mode is EVAL:
            self.session.warn_once(
                "mode",
                f"the engine {handlers.tag!r} was taken for an evaluator, but it updates "
                "parameters; pass attach() its mode",
            )

    def offer_config(self) -> None:
        if not self.session.attempt.begun and (trainer := self._likeliest_trainer()):
            names = "max_epochs", "epoch_length"
            self.link.offer_config({name: getattr(trainer.engine.state, name) for name in names})

    def lacks_loss(self) -> bool:
        """Whether no registered loss has run, nor anything else of the collection `losses`."""
        return not self.session.planner.has_matched(CollectionKeys.LOSSES)

    # Steps

    def checkpoint_begins(self) -> None:
        self._record_pending_results()
        self._step_is_checkpointed = True
        self.session.flush(_CHECKPOINT_FLUSH_SECONDS)

    def _record_pending_results(self) -> None:
        """Another handler may need this step's results before the hook's own has had its turn."""
        if self._step_owner:
            self._step_owner.record_results()

    def prepare_step(self, handlers: Handlers) -> None:
        """What is saved from now on belongs to that engine's coming step."""
        if handlers.mode is None:
            self._find_mode(handlers)
        self.offer_config()
        if self._accumulates(handlers):
            return
        if self._step_owner is not handlers:
            self._record_pending_results()
        self._clock.end_step()
        if self._step_is_checkpointed:  # a restart goes on after it, so nobody else will end it
            self._step_is_checkpointed = False
            self.session.flush(_CHECKPOINT_FLUSH_SECONDS)
        if handlers.mode is TRAIN and self.link.is_watching:
            self._resume(handlers)
        elif handlers.mode is TRAIN:
            self._follow(handlers.engine.state.iteration, handlers.period)
        self.hook.set_mode(handlers.mode or TRAIN)

    def _accumulates(self, handlers: Handlers) -> bool:
        """Whether the open step goes on, since a step of `watch` lasts until its update."""
        is_own = self._step_owner is handlers and handlers.mode is TRAIN
        awaits_update = self._clock.optimizers and self.link.updates == self._updates_before
        return bool(is_own and awaits_update and self.link.is_watching)

    def begin_iteration(self, handlers: Handlers) -> None:
        self.prepare_step(handlers)  # again, since a handler may have run another engine
        if self._accumulates(handlers):
            return
        if handlers.mode in (TRAIN, None) and not (self._has_trained or self._clock.optimizers):
            self._clock.expects_updates = have_optimizer(self.session.models)
        self._clock.mode_is_open = handlers.mode is None
        self.hook.begin_step()
        self._step_owner, self._updates_before = handlers, self.link.updates
        self._has_trained |= handlers.mode is TRAIN
        if handlers.period and not (self.session.models or self._clock.optimizers):
            updates = handlers.engine.state.iteration % handlers.period == 0  # nobody will see it
            self.link.updates = self.hook.train_step + updates
        if handlers.mode is None:
            self._observation = Observation(self.session.models)

    def any_step_ending(self) -> None:
        self._stop_observing()
        self._step_owner = None

    def _resume(self, handlers: Handlers) -> None:
        """The run shows which step of `watch` an iteration lay in."""
        iteration, period = handlers.engine.state.iteration, handlers.period
        if iteration > 1 and not (self._has_trained or self._clock.was_loaded):
            step = self.link.step_of(f"{handlers.tag}/iteration", iteration)
            self.link.resume_at(max(step, (iteration - 1) // period) if period else step)

    def _follow(self, iteration: int, period: int | None) -> None:
        """Makes `iteration - 1` the coming TRAIN step, unless that would hide what must stay."""
        clock, link = self._clock, self.link
        wanted = iteration - 1 + self.iteration_offset
        coming = clock.counters["TRAIN"] + 1
        # A trainer at its first iteration may have been given a checkpoint's weights alone.
        is_settled = self._has_trained or clock.was_loaded or self.iteration_offset
        is_resumed = iteration > 1 and not is_settled
        if wanted > coming or is_resumed:
            updates, is_new = period and wanted // period, wanted > coming
            if link.resume_at(wanted, updates):
                self._assumed_updates = wanted if is_new and updates is None else 0
                return
        if 0 < self._assumed_updates < link.updates < wanted:
            self.session.report_gap(
                "updates",
                f"the number of updates in the first {self._assumed_updates} iterations is not "
                "known, so train_step counts one for each; put the hook in the checkpoint",
            )
        if wanted != coming:
            self.iteration_offset += coming - wanted
            if iteration > 1 and not clock.was_loaded:
                self.session.warn_once(
                    "iteration",
                    f"the trainer went back to iteration {iteration}, which is recorded as TRAIN "
                    f"step {coming}; put the hook in the checkpoint to go back too",
                )

    # Endings

    def obey_stop(self, running: Handlers) -> None:
        """The evaluator of a training job may finish, since its metrics would be wrong. Nor does it
        ask, since it may run on one rank alone."""
        has_trainer = self._with_mode(TRAIN, None) or self._clock.counters["TRAIN"] >= 0
        may_stop = running.mode is TRAIN or not has_trainer
        if may_stop and self.link.all_ranks_stop() and not running.engine.should_terminate:
            running.engine.terminate()

    def close_after_training(self) -> None:
        """The script has not asked for this, so it gets a warning if an engine runs again."""
        engines = [handlers.engine for handlers in self.attached]
        self.hook.close()
        for engine in engines:
            engine.add_event_handler(Events.STARTED, self._too_late)
        self._idle.update(engines)

    def _started_too_late(self) -> None:
        self.session.warn_once(
            "closed",
            "the hook closed when its trainer completed, so it records nothing more; "
            "attach(trainer, close=False) keeps it open",
        )

    def detach(self) -> None:
        self.any_step_ending()
        for handlers in list(self.attached):
            handlers.remove()
        while self._idle:
            self._idle.pop().remove_event_handler(self._too_late, Events.STARTED)


def engines_of(hook: Hook) -> Engines:
    return hook.session.find(Engines) or hook.session.listen(Engines(hook))


def abandon(hook: Hook, engine: Engine, method: str) -> None:
    """A handler of `EXCEPTION_RAISED` would keep the exception from the script."""
    if engines := hook.session.find(Engines):
        for handlers in (each for each in engines.attached if each.engine is engine):
            handlers.has_raised = True
            engines.engine_completed()


def join(hook: Hook, engine: Engine, method: str, args: Any, kwargs: Any) -> None:
    """See `tevent.pytorch._trainer_search`. Only a call of the model shows an engine to run it."""
    if not method and not (engines := engines_of(hook)).has(engine):
        engines.attach(engine, None, None, close=False).catch_up()
