"""Records a Hugging Face `Trainer`."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

from tevent.adapter import require

require("transformers", extra="huggingface")
require("accelerate", extra="huggingface")

from accelerate.state import GradientState
from transformers import TrainerCallback

from tevent.adapter import TrainerLink
from tevent.config import ModeKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.pytorch import Hook

__all__ = ["TeventCallback"]

# Where the hook's counters lie among the callbacks' states, which each checkpoint holds.
_STATE_KEY = "tevent"


class TeventCallback(TrainerCallback):  # type: ignore[misc]
    """Gives the Trainer's model, optimizer and logs to a hook. The Trainer calls its methods.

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
        self.hook, self._link = hook, TrainerLink(hook)
        self._has_begun = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        hook, model, optimizer = self.hook, objects["model"], objects["optimizer"]
        if args.n_gpu > 1:
            raise SMDebugValueError(
                "the Trainer would call this model from one thread for each GPU, which hides its "
                "steps; start the job with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        self._has_begun, self._link.raises_stop = True, False
        self._link.training_began()
        hook.register_model_with_loss(model)
        hook.register_optimizer(optimizer, getattr(optimizer, "scaler", None))
        hook.session.clock.is_accumulating = lambda: not GradientState().sync_gradients
        # At step 0 the model may have been given a checkpoint's weights alone.
        if state.global_step and _STATE_KEY in state.stateful_callbacks:
            hook.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        elif state.global_step:
            self._link.resume_at(state.global_step)
        # No event announces an evaluation, so every call outside a training step is taken for one.
        hook.set_mode(ModeKeys.EVAL)

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.hook.set_mode(ModeKeys.TRAIN)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Before any `on_step_end`, in which another callback may draw samples from the model."""
        self.hook.set_mode(ModeKeys.EVAL)
        self._remember(state)  # or save a checkpoint, as the Trainer's own does after SIGTERM

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._remember(state)
        if self._link.all_ranks_stop():
            control.should_training_stop = True

    def on_log(
        self,
        args: Any,
        state: Any,
        control: Any,
        logs: Mapping[str, Any] | None = None,
        **objects: Any,
    ) -> None:
        if self._has_begun and logs and not self.hook.session.clock.is_stopped:
            for name, value in logs.items():
                if isinstance(value, Real) and name != "learning_rate":  # the hook has its own
                    self.hook.save_scalar(name, float(value))

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._remember(state)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """A job that resumes from here will not record the earlier steps again."""
        self.hook.session.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.hook.session.clock.is_accumulating = None
        if state.global_step >= state.max_steps:
            self._link.training_completed()

    def _remember(self, state: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self.hook.state_dict()
