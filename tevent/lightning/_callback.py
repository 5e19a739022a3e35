"""The callback that a script, or `tevent.watch`, hands to Lightning's Trainer."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import pickle
import re
import sys
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

import torch

from tevent.adapter import (
    BUDGET,
    NO_VALIDATION_LOSS,
    HookSource,
    Patch,
    TrainerLink,
    callers,
    require,
    warn_safely,
)
from tevent.config import ModeKeys
from tevent.pytorch import Hook

_STATE_KEY = "tevent"  # among the callbacks' states, it would make a Trainer without this one warn
_FLUSH_SECONDS = 10.0  # a store that is away must not hold up a checkpoint
_WHOLE_LOSS = re.compile(r"(?i)((val|test|eval)[a-z]*[-_/ ])?loss([-_/ ](val|test|eval)[a-z]*)?")
_SETTINGS = "max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val"
_STEPS = "training_step", "validation_step", "test_step", "predict_step"
_LOOPS = "advance", "_evaluation_step", "_predict_step"
_SPAWNED = (
    "this strategy trains in other processes, where the hook records nothing; "
    "use strategy='ddp', or tevent.watch"
)


def _library() -> Any:
    """The one that the script uses. A Trainer of either takes the other's callbacks."""
    names = "lightning", "pytorch_lightning"
    found = [*filter(sys.modules.get, names), *filter(importlib.util.find_spec, names), names[0]]
    require(found[0], extra="lightning")
    return sys.modules[found[0]]


_Callback: Any = _library().Callback


def _spawns(trainer: Any) -> bool:
    return hasattr(trainer.strategy.launcher, "_start_method")


def _is_tuning() -> bool:
    """The tuner saves a checkpoint, trains with callbacks of its own, and goes back."""
    names = (frame.f_code.co_name for frame in callers())
    return not {"_lr_find", "_scale_batch_size"}.isdisjoint(names)


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def guarded(self: TeventCallback, *args: Any, **kwargs: Any) -> None:
        if self.hook and not self.hook.session.clock.is_stopped:
            self.hook.session.guarded(method)(self, *args, **kwargs)

    return guarded


@functools.cache
def _log_patch(results: Any) -> Patch:
    """An evaluation seldom returns its loss, and Lightning keeps only the sum of what it logs."""

    def log(callbacks: Any, run: Any, *args: Any, **kwargs: Any) -> None:
        run(*args, **kwargs)
        if _WHOLE_LOSS.fullmatch(args[2]):
            for callback in callbacks:  # a metric of torchmetrics keeps its last call's result
                callback._logged_loss = getattr(args[3], "_forward_cache", args[3])

    return Patch(results, "log", log)


class TeventCallback(_Callback):  # type: ignore[misc]
    """Gives the Trainer's model, optimizers, losses and logs to a hook. The Trainer calls it.

    Args:
        hook: A `tevent.pytorch.Hook`. Without one it records as `tevent.watch` does.
        out_dir: As for `tevent.watch`.
        budget: Likewise.
        **hook_arguments: Likewise.

    Attributes:
        hook: None until the Trainer first runs, unless it was given. It stays open after `fit()`.

    Example:
        >>> callbacks = [TeventCallback(out_dir="runs/lightning")]  # for Trainer(callbacks=...)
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
        self.hook: Any = hook
        self._in_batch = self._accumulates = self._is_ready = False
        self._global_step = self._losses = 0
        """As the training batch began, and the number of its backward passes."""
        self._checkpoint: Any = None
        self._logged_loss: Any = None
        self._logs: dict[str, Any] = {}
        self._patch: Patch | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self.hook and self.hook.session.clock.is_stopped and _spawns(trainer):
            warn_safely(_SPAWNED)
        self.hook = self.hook or self._source.hook_for(pl_module)
        self._link = TrainerLink(self.hook)
        self._checkpoint, self._in_batch, self._is_ready, self._logs = None, False, False, {}
        if self.hook.session.require_open():
            self._link.take_over(lambda: not self._in_batch, lambda: self._accumulates)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._checkpoint = {_STATE_KEY: checkpoint.get(_STATE_KEY)}

    @_guarded
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._record_logs(trainer)
        if _is_tuning():
            self.hook.session.clock.end_step()
        checkpoint[_STATE_KEY] = self.hook.state_dict()
        self.hook.session.flush(_FLUSH_SECONDS)  # a restart will not record these steps again

    def _get_ready(self, trainer: Any, module: Any) -> None:
        """At the first batch, when the model, the optimizers and the checkpoint are in place."""
        self._is_ready, hook, link = True, self.hook, self._link
        hook.session.clock.end_step()
        link.offer_config({name: getattr(trainer, name) for name in _SETTINGS} | {**module.hparams})
        if not link.watches(module):
            hook.replace_module(module)
        if trainer.state.fn != "fit":
            return
        link.training_began()
        for optimizer in trainer.optimizers:
            hook.register_optimizer(optimizer, getattr(trainer.precision_plugin, "scaler", None))
        if trainer.ckpt_path and self._checkpoint is None:  # it was loaded before this was added
            with contextlib.suppress(Exception):
                self._checkpoint = torch.load(
                    trainer.ckpt_path, "meta", mmap=True, weights_only=True
                )
        if state := trainer.ckpt_path and (self._checkpoint or {}).get(_STATE_KEY):
            link.resume_from(state)
        elif trainer.ckpt_path and trainer.global_step and module.automatic_optimization:
            link.resume_at(trainer.global_step)
        self._checkpoint = None

    @_guarded
    def _begin_batch(self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:
        """A training batch goes on in the open step, until that has had its update."""
        hook, session, clock = self.hook, self.hook.session, self.hook.session.clock
        if not self._is_ready:
            self._get_ready(trainer, module)
        self._record_logs(trainer)
        if trainer.training and trainer.fit_loop._skip_backward:
            clock.end_step()  # weight averaging's last epoch only refreshes the norms' statistics
            return
        mode = "TRAIN" if trainer.training else "PREDICT" if trainer.predicting else "EVAL"
        has_updated = self._link.updates > clock.train_step
        if has_updated or not (clock.in_step and clock.step_mode == mode == "TRAIN"):
            hook.set_mode(ModeKeys[mode])
            hook.begin_step()
        self._in_batch, self._global_step = True, trainer.global_step
        self._losses, self._logged_loss = 0, None
        is_automatic = mode == "TRAIN" and module.automatic_optimization
        self._accumulates = is_automatic and trainer.fit_loop._should_accumulate()
        if mode == "EVAL":
            self._patch = _log_patch(trainer._results.__class__)
            self._patch.add(self)
        if session.plan and self._link.is_watching:  # the module itself may never be called
            session.planner.layers["batch"] = "", type(module).__name__
            session.layer_counts.pop("batch_input", None)
            session.record_layer(session.plan, "batch_input", "input", batch)

    on_train_batch_start = on_validation_batch_start = _begin_batch
    on_test_batch_start = on_predict_batch_start = _begin_batch

    @_guarded
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        """Lightning has divided the loss among the micro-batches, and its scaler has scaled it."""
        loss, scaler = loss.detach(), getattr(trainer.precision_plugin, "scaler", None)
        if scaler is not None and scaler.is_enabled():
            loss = loss / scaler._scale.reshape(())
        if trainer.accumulate_grad_batches > 1:
            loss = loss * trainer.accumulate_grad_batches
        self._link.record_loss(loss, self._losses)
        self._losses += not pl_module.automatic_optimization

    @_guarded
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        if trainer.fit_loop._skip_backward:
            return
        if not self._losses and not pl_module.automatic_optimization:  # it called `backward` itself
            self._record_result(outputs)
            if self.hook.session.clock.passes:
                self._require_loss("training", "give it to manual_backward, or return it")
        self._end_batch()
        link, done = self._link, self.hook.train_step
        if trainer.global_step != self._global_step or link.updates > done:
            link.updates = done + 1  # however many optimizers have updated, seen or not
            if link.all_ranks_stop():
                trainer.should_stop = True

    @_guarded
    def on_validation_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        self._record_result(outputs)
        if not trainer.testing:
            self._require_loss("validation", "return it, or log the tensor as 'val_loss'")
        self._end_batch()

    on_test_batch_end = on_validation_batch_end

    def _record_result(self, outputs: Any) -> None:
        named = outputs.get("loss") if isinstance(outputs, Mapping) else None
        for loss in named, self._logged_loss, outputs:
            if isinstance(loss, torch.Tensor) and not loss.ndim and loss.is_floating_point():
                self._link.record_loss(loss)
                return

    def _require_loss(self, kind: str, advice: str) -> None:
        session = self.hook.session
        if not session.has_new_loss and session.step_plan and self._link.is_watching:
            message = f"the loss of a {kind} batch is not known, and so not recorded; {advice}"
            session.report_gap(NO_VALIDATION_LOSS if kind == "validation" else "no loss", message)

    def _end_batch(self, *_: Any, **__: Any) -> None:
        self._in_batch = False
        if self._patch:
            self._patch.discard(self)
            self._patch = None

    on_predict_batch_end = _end_batch

    def _record_logs(self, trainer: Any) -> None:
        """Not through `logged_metrics`, which may compute them, and wait for the other ranks."""
        if self._is_ready and self.hook.session.clock.in_step and not trainer.sanity_checking:
            for name, value in trainer._logger_connector._logged_metrics.items():
                known = self._logs.get(name)
                if torch.is_tensor(value) and (
                    known is None or known.data_ptr() != value.data_ptr()
                ):
                    self._logs[name] = value
                    if name != "learning_rate":  # the hook has its own
                        self.hook.save_scalar(name, value)

    @_guarded
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.should_stop:
            self._link.training_completed()

    @_guarded
    def teardown(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        self._end_batch()
        self._record_logs(trainer)
        self.hook.session.clock.end_step()
        self._link.hand_back()

    on_exception = teardown


class _Guest(TeventCallback):
    """The callback that `tevent.watch` adds. A copy of the Trainer gets one that does nothing."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Callback, ()

    def leave(self, trainer: Any) -> None:
        self._end_batch()
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]


class _Envoy(_Callback):  # type: ignore[misc]
    """Opens the hook of `tevent.watch` in each process that the strategy starts."""

    def __init__(self, hook: Hook, module: Any) -> None:
        self.hook, self._pid = hook, os.getpid()
        self._models = [part for part in module.modules() if part in hook.session.models]
        self.open_hook = TrainerLink(hook).hand_over()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (_Callback, ())

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if os.getpid() != self._pid:
            self.leave(trainer)
            self.open_hook(self._models or [pl_module])
            self.hook.session.guarded(join)(self.hook, trainer, "", (), {})

    def leave(self, trainer: Any) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if each is not self]


def _send_envoy(hook: Hook, trainer: Any, module: Any) -> Any:
    envoy = _Envoy(hook, module)
    try:
        if trainer.strategy.launcher._start_method != "fork":
            pickle.dumps(envoy.open_hook)
    except Exception as error:
        warn_safely(f"nothing is recorded, since watch's arguments cannot be pickled: {error}")
        return None
    trainer.callbacks = [envoy, *trainer.callbacks]
    return envoy.leave


def join(hook: Hook, trainer: Any, method: str, args: Any, kwargs: Any) -> Any:
    """See `tevent.pytorch._trainer_search`."""
    module = args[0] if args else kwargs.get("model")
    module = trainer.lightning_module if module is None else module
    ours = [
        c for c in trainer.callbacks if isinstance(c, TeventCallback) and c.hook in (None, hook)
    ]
    for envoy in (c for c in trainer.callbacks if isinstance(c, _Envoy) and c.hook is hook):
        envoy.leave(trainer)
    if not TrainerLink(hook).watches(module):
        for guest in (each for each in ours if isinstance(each, _Guest)):
            guest.leave(trainer)
    elif method and _spawns(trainer):
        return _send_envoy(hook, trainer, module)
    elif _is_tuning():
        if not hook.session.clock.explicit:
            TrainerLink(hook).take_over(lambda: True)
        return NotImplemented
    elif not ours:
        trainer.callbacks = [guest := _Guest(hook), *trainer.callbacks]
        if not method:
            guest.setup(trainer, module, trainer.state.fn)
            frames = (frame.f_locals for frame in callers() if frame.f_code.co_name in _LOOPS)
            batch = next((each["batch"] for each in frames if "batch" in each), None)
            if module._current_fx_name in _STEPS:
                guest._begin_batch(trainer, module, batch)
        return guest.leave
    return None
