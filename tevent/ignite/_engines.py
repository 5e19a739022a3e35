"""Makes the iterations of the attached engines a hook's steps."""

from __future__ import annotations

from typing import Any

from ignite.engine import Engine, Events

from tevent.adapter import Clock, Hook, Listener, Session, TrainerLink
from tevent.config import ModeKeys
from tevent.ignite._handlers import Handlers

_CHECKPOINT_FLUSH_SECONDS = 10.0  # a store that is away must not hold up the checkpoint


class Engines(Listener):
    def __init__(self, hook: Hook) -> None:
        self.hook, self.link = hook, TrainerLink(hook)
        self.attached: list[Handlers] = []
        self.iteration_offset = 0
        """The TRAIN step minus the trainer's own count, where the two have parted."""
        self._step_owner: Handlers | None = None
        self._step_is_checkpointed = False
        self._idle: list[Engine] = []

    # Looked up each time, so that a pickled engine holds only the hook's inert copy.

    @property
    def _session(self) -> Session:
        return self.hook.session

    @property
    def _clock(self) -> Clock:
        return self.hook.session.clock

    def add(self, handlers: Handlers) -> None:
        self.attached.append(handlers)
        self._clock.explicit, self.link.raises_stop = True, False
        self._clock.is_between_steps = self._is_between_iterations

    def trainers(self) -> list[Engine]:
        return [each.engine for each in self.attached if each.mode is ModeKeys.TRAIN]

    def _is_between_iterations(self) -> bool:
        """What a handler does with the model, such as an evaluation, is no part of the step."""
        return self._step_owner is not None and not self._step_owner.is_working()

    # Steps

    def checkpoint_begins(self) -> None:
        self._record_pending_results()
        self._step_is_checkpointed = True
        self._session.flush(_CHECKPOINT_FLUSH_SECONDS)

    def _record_pending_results(self) -> None:
        """Another handler may need this step's results before the hook's own has had its turn."""
        if self._step_owner:
            self._step_owner.record_results()

    def prepare_step(self, handlers: Handlers) -> None:
        """What is saved from now on belongs to that engine's coming step."""
        if self._step_owner is not handlers:
            self._record_pending_results()
        self._clock.end_step()
        if self._step_is_checkpointed:  # a restart goes on after it, so nobody else will end it
            self._step_is_checkpointed = False
            self._session.flush(_CHECKPOINT_FLUSH_SECONDS)
        if handlers.mode is ModeKeys.TRAIN:
            self._follow(handlers.engine.state.iteration)
        self.hook.set_mode(handlers.mode)

    def begin_iteration(self, handlers: Handlers) -> None:
        self.prepare_step(handlers)  # again, since a handler may have run another engine
        self.hook.begin_step()
        self._step_owner = handlers

    def any_step_ending(self) -> None:
        self._step_owner = None

    def _follow(self, iteration: int) -> None:
        """Makes `iteration - 1` the coming TRAIN step, unless that would hide what must stay."""
        clock, wanted = self._clock, iteration - 1 + self.iteration_offset
        coming = clock.counters["TRAIN"] + 1
        # A trainer at its first iteration may have been given a checkpoint's weights alone.
        is_settled = clock.has_stepped or clock.was_loaded or self.iteration_offset
        is_resumed = iteration > 1 and not is_settled
        if (wanted > coming or is_resumed) and self.link.resume_at(wanted):
            return
        if wanted != coming:
            self.iteration_offset += coming - wanted
            if iteration > 1 and not clock.was_loaded:
                self._session.warn_once(
                    "iteration",
                    f"the trainer went back to iteration {iteration}, which is recorded as TRAIN "
                    f"step {coming}; put the hook in the checkpoint to go back too",
                )

    def model_called(self, model: Any) -> None:
        """Holds a mode that came from the order of `attach` against the models' own."""
        owner = self._step_owner
        if not (owner and owner.mode_is_guessed and owner.is_working()):
            return
        owner.mode_is_guessed, is_training = False, owner.mode is ModeKeys.TRAIN
        if all(each.training != is_training for each in self._session.models):
            self._session.warn_once(
                ("mode", owner.mode),
                f"an engine is recorded as {owner.mode.name}, by the order of attach(), though its "
                f"model is in {'eval' if is_training else 'train'}() mode; pass attach() its mode",
            )

    # Endings

    def obey_stop(self, running: Engine) -> None:
        """The evaluator of a training job may finish, since its metrics would be wrong."""
        if self.link.all_ranks_stop():
            never_trained = self._clock.counters["TRAIN"] < 0
            for engine in self.trainers() or ([running] if never_trained else []):
                if not engine.should_terminate:
                    engine.terminate()

    def close_after_training(self) -> None:
        """The script has not asked for this, so it gets a warning if an engine runs again."""
        engines = [handlers.engine for handlers in self.attached]
        self.hook.close()
        for engine in engines:
            engine.add_event_handler(Events.STARTED, self._started_too_late)
        self._idle = engines

    def _started_too_late(self) -> None:
        self._session.warn_once(
            "closed",
            "the hook closed when its trainer completed, so it records nothing more; "
            "attach(trainer, close=False) keeps it open",
        )

    def detach(self) -> None:
        self._step_owner = None
        for handlers in list(self.attached):
            handlers.remove()
        while self._idle:
            self._idle.pop().remove_event_handler(self._started_too_late, Events.STARTED)
