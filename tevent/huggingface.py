"""Records a Hugging Face `Trainer`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from tevent._extras import require

require("transformers", extra="huggingface")
require("accelerate", extra="huggingface")

import torch
from accelerate.state import GradientState
from transformers import TrainerCallback

from tevent._session.nested import leaves_of_type
from tevent.adapter._trainer import resume_at
from tevent.config._modes import ModeKeys
from tevent.exceptions import SMDebugTypeError, SMDebugValueError
from tevent.pytorch import Hook
from tevent.pytorch._names import unwrapped
from tevent.pytorch._stepping import current_backward_pass
from tevent.pytorch._taps import Taps

__all__ = ["TeventCallback"]

# Where the hook's counters lie among the callbacks' states, which each checkpoint holds.
_STATE_KEY = "tevent"


class TeventCallback(TrainerCallback):  # type: ignore[misc]
    """Gives the Trainer's model, optimizer and logs to `hook`. TRAIN step n is the update that
    takes `global_step` from n to n + 1. The hook stays open for whatever follows `train()`."""

    def __init__(self, hook: Hook) -> None:
        if not isinstance(hook, Hook):
            raise SMDebugTypeError(f"expected a tevent.pytorch.Hook, not {hook!r}")
        self.hook = hook
        self._model: torch.nn.Module | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        hook, model, optimizer = self.hook, objects["model"], objects["optimizer"]
        if args.n_gpu > 1:
            raise SMDebugValueError(
                "the Trainer would call this model from one thread for each GPU, which hides its "
                "steps; start the job with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
            )
        hook._raises_stop = False
        hook._stop.notice.trainer_began()
        if not any(root.module is unwrapped(model) for root in hook._roots):
            hook.register_module(model)
        if model is not self._model and not hook._closed:
            self._model = model
            taps = Taps(model, lambda *_: None, self._model_returned)
            taps.compile_as("nothing", "tensors")
            hook._other_taps.append(taps)
        hook.register_optimizer(optimizer, getattr(optimizer, "scaler", None))
        hook._is_accumulating = lambda: not GradientState().sync_gradients
        # At step 0 the model may have been given a checkpoint's weights alone.
        if state.global_step and _STATE_KEY in state.stateful_callbacks:
            hook.load_state_dict(state.stateful_callbacks[_STATE_KEY])
        elif state.global_step:
            resume_at(hook, state.global_step)
        # No event announces an evaluation, so every call outside a training step is taken for one.
        hook.set_mode(ModeKeys.EVAL)

    def _model_returned(self, args: Any, output: Any) -> None:
        """A model that was given labels puts its loss first."""
        if self.hook._in_step and current_backward_pass() == -1:
            tensors = leaves_of_type(output, torch.Tensor)
            if tensors and tensors[0].ndim == 0:
                self.hook.record_tensor_value("loss", tensors[0])

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.hook.set_mode(ModeKeys.TRAIN)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """Before any `on_step_end`, in which another callback may draw samples from the model."""
        self.hook.set_mode(ModeKeys.EVAL)
        self._remember(state)  # or save a checkpoint, as the Trainer's own does after SIGTERM

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._remember(state)
        if not self.hook.should_stop:
            return
        if args.world_size == 1 or self.hook._stop._synchronised:
            control.should_training_stop = True
        else:  # ranks learn of it at different steps, and one that left would hang the others
            self.hook._warn_once(
                "unsynchronised stop",
                "a rule has asked the job to stop, but several ranks stop only with sync_stop=True",
            )

    def on_log(
        self,
        args: Any,
        state: Any,
        control: Any,
        logs: Mapping[str, Any] | None = None,
        **objects: Any,
    ) -> None:
        if self._model is not None and logs and not self.hook._closed:
            for name, value in logs.items():
                if isinstance(value, Real) and name != "learning_rate":  # the hook has its own
                    self.hook.save_scalar(name, float(value))

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._remember(state)

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        """A job that resumes from here will not record the earlier steps again."""
        self.hook._flush_within(math.inf)

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.hook._is_accumulating = None
        if state.global_step >= state.max_steps:
            self.hook._stop.notice.trainer_reached_its_end()

    def _remember(self, state: Any) -> None:
        state.stateful_callbacks[_STATE_KEY] = self.hook.state_dict()
