"""The Ignite hook."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import Any

import ignite.distributed as idist
from ignite.engine import Engine, Events

import tevent.pytorch
from tevent._session.trainers import all_ranks_stop, resume_at
from tevent._store.files.folder import Location
from tevent.config import _validators
from tevent.config._modes import ModeKeys, checked_mode
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.ignite._attachment import Attachment

__all__ = ["Hook"]

_TIMESTAMP = "{timestamp}"
_TRAIN = ModeKeys.TRAIN.name
_CHECKPOINT_FLUSH_SECONDS = 10.0  # a store that is away must not hold up the checkpoint


def _with_timestamp(out_dir: Location | None) -> Location | None:
    if not isinstance(out_dir, str | os.PathLike) or _TIMESTAMP not in os.fspath(out_dir):
        return out_dir
    own = os.fspath(out_dir).replace(_TIMESTAMP, time.strftime("%Y%m%d-%H%M%S"))
    return str(idist.broadcast(own, src=0))


class Hook(tevent.pytorch.Hook):
    """A PyTorch hook whose steps are the iterations of the engines that it is attached to.

    `{timestamp}` in `out_dir` becomes the time on rank 0, so every rank must then build the hook.
    """

    def __init__(self, out_dir: Location | None = None, *args: Any, **kwargs: Any) -> None:
        super().__init__(_with_timestamp(out_dir), *args, **kwargs)

    def _attach_nothing(self) -> None:
        super()._attach_nothing()
        self._attachments: list[Attachment] = []
        self._guessed: set[Attachment] = set()
        self._step_owner: Attachment | None = None
        self._iteration_offset = 0
        self._step_is_checkpointed = False
        self._idle_engines: list[Engine] = []

    def attach(
        self,
        engine: Engine,
        mode: ModeKeys | None = None,
        tag: str | None = None,
        close: bool | None = None,
    ) -> Attachment:
        """By default the first engine is the trainer and later ones are evaluators, the tag is the
        mode's name in lower case, and the hook closes when the trainer completes."""
        if not isinstance(engine, Engine):
            raise SMDebugTypeError(f"expected an ignite.engine.Engine, not {engine!r}")
        if any(other._engine is engine for other in self._attachments):
            raise SMDebugValueError("the hook is already attached to this engine")
        guess = ModeKeys.EVAL if self._trainers() else ModeKeys.TRAIN
        chosen = guess if mode is None else checked_mode(mode)
        tag = chosen.name.lower() if tag is None else _validators.text(tag, "tag")
        if any(other._tag == tag for other in self._attachments):
            raise SMDebugValueError(
                f"another engine's results are already named {tag!r}; give this one its own tag"
            )
        closes = chosen is ModeKeys.TRAIN if close is None else _validators.flag(close, "close")
        attachment = Attachment(self, engine, chosen, tag, closes)
        self._attachments.append(attachment)
        if mode is None:
            self._guessed.add(attachment)
        self._explicit_steps, self._raises_stop = True, False
        return attachment

    def state_dict(self) -> dict[str, Any]:
        """Also stores what has been recorded, so that a restart from here leaves no gap."""
        if not self._closed:
            self._record_pending_results()
            self._step_is_checkpointed = True
            self._flush_within(_CHECKPOINT_FLUSH_SECONDS)
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._iteration_offset = 0

    def close(self) -> None:
        while self._idle_engines:
            self._idle_engines.pop().remove_event_handler(self._started_too_late, Events.STARTED)
        super().close()

    def _trainers(self) -> list[Engine]:
        return [each._engine for each in self._attachments if each._mode is ModeKeys.TRAIN]

    def _forget(self, attachment: Attachment) -> None:
        if attachment in self._attachments:
            self._attachments.remove(attachment)

    def _detach(self) -> None:
        for attachment in list(self._attachments):
            attachment.remove()
        super()._detach()

    def _close_after_training(self) -> None:
        """The script has not asked for this, so it hears of it if an engine runs again."""
        engines = [attachment._engine for attachment in self._attachments]
        self.close()
        for engine in engines:
            engine.add_event_handler(Events.STARTED, self._started_too_late)
        self._idle_engines = engines

    def _started_too_late(self) -> None:
        self._warn_once(
            "closed",
            "the hook closed when its trainer completed, so it records nothing more; "
            "attach(trainer, close=False) keeps it open",
        )

    # Steps

    def _record_pending_results(self) -> None:
        """For what a handler does before the hook's own has had its turn."""
        if self._step_owner:
            self._step_owner._record_results()

    def _prepare_step(self, attachment: Attachment) -> None:
        """What is saved from now on belongs to the engine's coming step."""
        if self._step_owner is not attachment:
            self._record_pending_results()
        self._end_step()
        if self._step_is_checkpointed:  # a restart goes on after it, so nobody else will end it
            self._step_is_checkpointed = False
            self._flush_within(_CHECKPOINT_FLUSH_SECONDS)
        if attachment._mode is ModeKeys.TRAIN:
            self._follow(attachment._engine.state.iteration)
        self.set_mode(attachment._mode)

    def _begin_iteration(self, attachment: Attachment) -> None:
        self._prepare_step(attachment)  # again, since a handler may have run another engine
        self.begin_step()
        self._step_owner = attachment

    def _end_step(self) -> None:
        super()._end_step()
        self._step_owner = None

    def _follow(self, iteration: int) -> None:
        """Makes `iteration - 1` the coming TRAIN step, unless that would hide what must stay."""
        counters = self._counters
        lead = iteration - 1 + self._iteration_offset - (counters[_TRAIN] + 1)
        # A trainer at its first iteration may have been given a checkpoint's weights alone.
        is_settled = self._has_stepped or self._counters_loaded or self._iteration_offset
        is_resumed = iteration > 1 and not is_settled
        if (lead > 0 or is_resumed) and resume_at(self, iteration - 1 + self._iteration_offset):
            return
        if lead:
            self._iteration_offset -= lead
            if iteration > 1 and not self._counters_loaded:
                self._warn_once(
                    "iteration",
                    f"the trainer went back to iteration {iteration}, which is recorded as TRAIN "
                    f"step {counters[_TRAIN] + 1}; put the hook in the checkpoint to go back too",
                )

    def _model_called(self) -> None:
        super()._model_called()
        if (owner := self._step_owner) and owner in self._guessed and owner._is_working():
            self._guessed.remove(owner)
            self._check_guess(owner._mode)

    def _check_guess(self, mode: ModeKeys) -> None:
        is_training = mode is ModeKeys.TRAIN
        if all(root.module.training != is_training for root in self._roots):
            self._warn_once(
                ("mode", mode),
                f"an engine is recorded as {mode.name}, by the order of attach(), though its model "
                f"is in {'eval' if is_training else 'train'}() mode; pass attach() its mode",
            )

    def _obey_stop(self, running: Engine) -> None:
        """The evaluator of a training job may finish, since its metrics would be wrong."""
        if all_ranks_stop(self):
            never_trained = self._counters[_TRAIN] < 0
            for engine in self._trainers() or ([running] if never_trained else []):
                if not engine.should_terminate:
                    engine.terminate()

    # What a handler does with the model, such as an evaluation, is no part of the step.

    def _is_between_iterations(self) -> bool:
        return self._step_owner is not None and not self._step_owner._is_working()

    def _layer_called(self, prefix: str, args: Any, kwargs: Any) -> None:
        if not self._is_between_iterations():
            super()._layer_called(prefix, args, kwargs)

    def _layer_returned(self, prefix: str, args: Any, output: Any) -> None:
        if not self._is_between_iterations():
            super()._layer_returned(prefix, args, output)

    def _backward_ended(self, parameters: list[Any]) -> None:
        if not self._is_between_iterations():
            super()._backward_ended(parameters)
