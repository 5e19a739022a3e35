"""The callback that a script hands to the Trainer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from accelerate.state import GradientState
from transformers import TrainerCallback

from tevent.adapter import TrainerLink
from tevent.config import ModeKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.huggingface._batches import DATA_PARALLEL, Batches
from tevent.pytorch import Hook

# Where the hook's counters lie among the callbacks' states, which each checkpoint holds.
_STATE_KEY = "tevent"


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(self: TeventCallback, *args: Any, **kwargs: Any) -> None:
        self.hook.session.guarded(method)(self, *args, **kwargs)

    return guarded


class TeventCallback(TrainerCallback):  # type: ignore[misc]
    """Gives the Trainer's model, optimizer, losses and logs to a hook. The Trainer calls it.

    TRAIN step n is the update that takes `global_step` from n to n + 1.

    Args:
        hook: A `tevent.pytorch.Hook`. It stays open for whatever follows `train()`.

    Example:
        >>> with Hook("runs/trainer") as hook:
        ...     callbacks = [TeventCallback(hook)]  # for Trainer(model, callbacks=callbacks)
    """

    def __init__(self, hook: Hook) -> None:
        if not isinstance(hook, Hook):
            raise SMDebugTypeError(f"expected a tevent.pytorch.Hook, not {hook!r}")
        self.hook, self._link, self._batches = hook, TrainerLink(hook), Batches(hook)
        self._earlier_updates = 0
        """Those of an earlier `train()`, after which `global_step` began anew."""

    def _meet(self, args: Any) -> bool:
        self._link.offer_config({k: v for k, v in vars(args).items() if not k.startswith("_")})
        return self._batches.watch(self)

    @_guarded
    def on_init_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._meet(args)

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
        link.raises_stop = False
        link.training_began()
        # Without a state at step 0, the model may have been given a checkpoint's weights alone.
        if _STATE_KEY in state.stateful_callbacks:
            link.resume_from(state.stateful_callbacks[_STATE_KEY])
        elif state.global_step:
            link.resume_at(state.global_step)
        self._earlier_updates = link.updates - state.global_step
        self._remember(state, state.global_step)
        clock = hook.session.clock
        clock.explicit, clock.is_between_steps = True, self._batches.precedes_log
        clock.is_accumulating = lambda: not GradientState().sync_gradients
        hook.set_mode(ModeKeys.EVAL)
        self._batches.register(objects["model"])
        hook.register_optimizer(optimizer, getattr(optimizer, "scaler", None))

    @_guarded
    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._batches.catch_up()
        self._batches.in_update = self._batches.step_is_due = True
        self.hook.set_mode(ModeKeys.TRAIN)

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
        clock = self.hook.session.clock
        self._batches.catch_up()
        self._batches.is_training = self._batches.in_update = clock.explicit = False
        clock.is_accumulating = clock.is_between_steps = None
        self.hook.set_mode(ModeKeys.EVAL)
        if state.global_step >= state.max_steps:
            self._link.training_completed()
        else:  # the checkpoint that follows a signal has no on_save
            self.hook.session.flush()

    def _remember(self, state: Any, global_step: int) -> None:
        """The Trainer's count of updates holds also where the hook cannot see the optimizer's."""
        self._link.updates = self._earlier_updates + global_step
        state.stateful_callbacks[_STATE_KEY] = self.hook.state_dict()
