"""The callback that a script hands to the Trainer."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from accelerate.state import GradientState
from transformers import PrinterCallback, TrainerCallback

from tevent.adapter import BUDGET, HookSource, TrainerLink, callers
from tevent.config import ModeKeys
from tevent.exceptions import SMDebugValueError
from tevent.huggingface._batches import DATA_PARALLEL, Batches, calling_trainer
from tevent.huggingface._stand_in import StandIn
from tevent.pytorch import Hook

# Where the hook's counters lie among the callbacks' states, which each checkpoint holds.
_STATE_KEY = "tevent"


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(self: TeventCallback, *args: Any, **kwargs: Any) -> None:
        self._start(kwargs.get("model"))
        self.hook.session.guarded(method)(self, *args, **kwargs)

    return guarded


class TeventCallback(TrainerCallback):  # type: ignore[misc]
    """Gives the Trainer's model, optimizer, losses and logs to a hook. The Trainer calls it.

    TRAIN step n is the update that takes `global_step` from n to n + 1.

    Args:
        hook: A `tevent.pytorch.Hook`. Without one it records as `tevent.watch` does.
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        **hook_arguments: Likewise.

    Attributes:
        hook: None until the Trainer first runs, unless it was given. It stays open after `train()`.

    Example:
        >>> callbacks = [TeventCallback(out_dir="runs/trainer")]  # for Trainer(callbacks=...)
    """

    def __init__(
        self,
        hook: Hook | None = None,
        *,
        out_dir: str | os.PathLike[str] | None = None,
        budget: float | None = BUDGET,
        **hook_arguments: Any,
    ) -> None:
        self._source = HookSource(Hook, hook, out_dir, budget, hook_arguments)
        self.hook: Any = None
        self._earlier_updates = 0
        """Those of an earlier `train()`, after which `global_step` began anew."""
        self._waiting: StandIn | None = None
        if hook:
            self._start(None)

    def _start(self, model: Any) -> None:
        if self.hook is None:
            hook = self.hook = self._source.hook_for(model)
            self._link, self._batches = TrainerLink(hook), Batches(hook)
            if self._waiting:
                self._waiting.remove()
                self._waiting = None

    def _meet(self, args: Any, trainer: Any = None) -> bool:
        self._link.offer_config({k: v for k, v in vars(args).items() if not k.startswith("_")})
        return self._batches.watch(self, trainer)

    def on_init_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self.hook:
            self.hook.session.guarded(self._meet)(args)
        elif trainer := calling_trainer():  # no event precedes an evaluation's first batch
            self._waiting = StandIn(trainer, "prediction_step", self._first_prediction)

    def _first_prediction(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        trainer = calling_trainer()
        if trainer is None or self not in trainer.callback_handler.callbacks:
            return run(*args, **kwargs)
        self._start(trainer.model)
        self.hook.session.guarded(self._meet)(trainer.args)
        return trainer.prediction_step(*args, **kwargs)

    @_guarded
    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        hook, link, optimizer = self.hook, self._link, objects["optimizer"]
        if args.n_gpu > 1:
            raise SMDebugValueError(DATA_PARALLEL)
        if not hook.session.require_open():
            return
        self._meet(args)
        self._batches.catch_up()  # an exception may have ended the last `train()`
        self._batches.is_training = True
        self._batches.in_update = self._batches.is_unlogged = False
        link.training_began()
        # Without a state at step 0, the model may have been given a checkpoint's weights alone.
        if _STATE_KEY in state.stateful_callbacks:
            link.resume_from(state.stateful_callbacks[_STATE_KEY])
        elif state.global_step:
            link.resume_at(state.global_step)
        self._earlier_updates = link.updates - state.global_step
        self._remember(state, state.global_step)
        link.take_over(self._batches.precedes_log, lambda: not GradientState().sync_gradients)
        hook.set_mode(ModeKeys.EVAL)
        self._batches.register(objects["model"])
        hook.register_optimizer(optimizer, getattr(optimizer, "scaler", None))

    @_guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._batches.catch_up()
        self._batches.in_update = self._batches.step_is_due = True
        self.hook.set_mode(ModeKeys.TRAIN)

    def on_substep_end(self, *args: Any, **objects: Any) -> None:
        if self.hook and self._batches.has_missed_call:
            self.hook.session.guarded(self._batches.leave_batch)()

    on_pre_optimizer_step = on_substep_end

    @_guarded
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Before any `on_step_end`, in which another callback may draw samples from the model, or
        save a checkpoint, as the Trainer's own does after SIGTERM."""
        self._batches.in_update, self._batches.is_unlogged = False, True
        self.hook.set_mode(ModeKeys.EVAL)
        self._remember(state, state.global_step + 1)

    @_guarded
    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._remember(state, state.global_step)
        if self._link.all_ranks_stop():
            control.should_training_stop = True

    @_guarded
    def on_prediction_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.on_substep_end()
        if not (self._batches.is_training or self._batches.knows(state)) and self._meet(args):
            self.hook.set_mode(ModeKeys.EVAL)
            self.hook.session.report_gap(
                "first batch",
                "the first batch of this evaluation is not recorded, since the callback was added "
                "after the Trainer was built; pass it in Trainer(callbacks=...)",
            )

    @_guarded
    def on_log(
        self,
        args: Any,
        state: Any,
        control: Any,
        logs: Mapping[str, Any] | None = None,
        **objects: Any,
    ) -> None:
        self._batches.record_logs(logs or {})

    @_guarded
    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **objects: Any
    ) -> None:
        """The Trainer does not log these. They also show readers where the data set ends."""
        self._batches.record_logs(metrics)

    @_guarded
    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._batches.is_training and not self._batches.in_update:
            self._remember(state, state.global_step)

    @_guarded
    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """A job that resumes from here will not record the earlier steps again."""
        self.hook.session.flush()

    @_guarded
    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._leave_training()
        if state.global_step >= state.max_steps:
            self._link.training_completed()
        else:  # the checkpoint that follows a signal has no on_save
            self.hook.session.flush()

    def _leave_training(self) -> None:
        self._batches.catch_up()
        self._batches.is_training = self._batches.in_update = False
        self.hook.set_mode(ModeKeys.EVAL)
        self._link.hand_back()

    def _remember(self, state: Any, global_step: int) -> None:
        """The Trainer's count of updates holds also where the hook cannot see the optimizer's."""
        if not self.hook.session.clock.is_stopped:
            self._link.updates = self._earlier_updates + global_step
            state.stateful_callbacks[_STATE_KEY] = self.hook.state_dict()


class _Guest(TeventCallback):
    """The callback that `tevent.watch` adds. A copy of the Trainer gets one that does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return TrainerCallback, ()

    def leave(self, trainer: Any) -> None:
        handler = trainer.callback_handler
        handler.callbacks = [each for each in handler.callbacks if each is not self]


def abandon(hook: Hook, trainer: Any, method: str) -> None:
    """No event tells a callback that an exception has ended `train()`."""
    for each in trainer.callback_handler.callbacks if method == "train" else ():
        if isinstance(each, TeventCallback) and each.hook is hook:
            each._leave_training()


def join(hook: Hook, trainer: Any, method: str, args: Any, kwargs: Any) -> Any:
    """See `tevent.pytorch._trainer_search`."""
    handler = trainer.callback_handler
    present = (each.hook for each in handler.callbacks if isinstance(each, TeventCallback))
    if {None, hook}.intersection(present) or not TrainerLink(hook).watches(trainer.model):
        return None
    others, guest = handler.callbacks, _Guest(hook)
    place = len(others) - any(isinstance(last, PrinterCallback) for last in others[-1:])
    handler.callbacks = [*others[:place], guest, *others[place:]]  # the printer edits the logs
    guest._meet(trainer.args, trainer)
    running = {frame.f_code.co_name for frame in callers()}
    event = trainer.args, trainer.state, trainer.control
    if "_inner_training_loop" in running:
        guest.on_train_begin(*event, model=trainer.model, optimizer=trainer.optimizer)
    if trains := "training_step" in running and guest._batches.is_training:
        guest.on_step_begin(*event)
    if trains or {"evaluation_loop", "prediction_step"} <= running:
        guest._batches.enter_batch(trainer, trains)
    return guest.leave
