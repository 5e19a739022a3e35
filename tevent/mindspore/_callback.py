"""Drives a hook from `Model.train`, `Model.fit` and `Model.eval`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mindspore import nn, train

from tevent.adapter import TrainerLink
from tevent.exceptions import SMDebugTypeError
from tevent.mindspore._names import OPTIMIZERS, unwrapping
from tevent.mindspore._optimizers import updates_of
from tevent.mindspore.hook import Hook

__all__ = ["TeventCallback"]

_Event = Callable[["TeventCallback", Any], None]


def _guarded(event: _Event) -> _Event:
    @functools.wraps(event)
    def guarded(self: TeventCallback, run_context: Any) -> None:
        self.hook.session.guarded(event)(self, run_context)

    return guarded


# Model.fit leaves a class that is named Callback out of its evaluations.
class TeventCallback(train.Callback):  # type: ignore[misc]
    """Registers a `Model`'s network and loss, sets the mode, and makes each batch a step.

    The `Model` calls its methods.

    Args:
        hook: A `tevent.mindspore.Hook`. It stays open afterwards, for the next call of the model.

    Example:
        >>> with Hook("runs/model") as hook:
        ...     callbacks = [TeventCallback(hook)]  # for model.train(1, data, callbacks=callbacks)
    """

    def __init__(self, hook: Hook) -> None:
        if not isinstance(hook, Hook):
            raise SMDebugTypeError(f"expected a tevent.mindspore.Hook, not {hook!r}")
        self.hook, self._link = hook, TrainerLink(hook)
        self._outside: list[tuple[str | None, bool, bool]] = []  # fit() evaluates inside training

    def __enter__(self) -> TeventCallback:
        clock = self.hook.session.clock
        self._outside.append((clock.named_mode, clock.explicit, self._link.raises_stop))
        self._link.raises_stop = False
        self.hook._batches.run_began()
        return self

    def __exit__(self, *error: object) -> None:
        hook, clock = self.hook, self.hook.session.clock
        hook._batches.run_ended()
        clock.named_mode, clock.explicit, raised_stop = self._outside.pop()
        clock.mode = clock.named_mode or clock.mode  # without one, the calls give it again
        self._link.raises_stop = raised_stop and not hook.should_stop  # else it has been obeyed

    @_guarded
    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._register(state.network, state.loss_fn)
        self._link.training_began()

    @_guarded
    def on_train_epoch_begin(self, run_context: Any) -> None:
        """A first epoch with a later number comes from `initial_epoch`. One that is numbered 1 may
        follow a checkpoint just as well, so it tells nothing."""
        state, clock = run_context.original_args(), self.hook.session.clock
        if state.cur_step_num:
            return
        done = state.cur_epoch_num - 1
        self._link.offer_config(
            {
                "epoch": done + state.epoch_num,
                "initial_epoch": done,
                "dataset_sink_mode": state.dataset_sink_mode,
                "batch_num": state.batch_num,
                "batch_size": state.train_dataset.get_batch_size(),
            }
        )
        batches, stored = done * state.batch_num, clock.counters["TRAIN"] + 1
        is_retry = self.hook._unfinished_batch_num == state.batch_num and batches <= stored
        is_untold = not (clock.has_stepped or clock.was_loaded)
        # With a data sink, a step is any number of batches.
        if done and (is_untold or is_retry) and not state.dataset_sink_mode:
            size = _batches_in_an_update(state.train_network, batches)
            if self._link.resume_at(batches) and batches != stored and size > 1:
                self._link.updates = batches // size
        is_in_line = clock.counters["TRAIN"] + 1 == batches
        self.hook._unfinished_batch_num = state.batch_num if is_in_line else None

    @_guarded
    def on_train_end(self, run_context: Any) -> None:
        if not run_context.get_stop_requested():
            self.hook._unfinished_batch_num = None
            self._link.training_completed()

    @_guarded
    def on_train_step_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        loss = "loss" if state.loss_fn is None else state.loss_fn
        self._begin_batch("TRAIN", state.train_network, loss)

    @_guarded
    def on_train_step_end(self, run_context: Any) -> None:
        self.hook._batches.end(run_context.original_args().net_outputs)
        if self._link.all_ranks_stop():
            run_context.request_stop()

    @_guarded
    def on_eval_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._register(state.network, _loss_of(state.eval_network))

    @_guarded
    def on_eval_step_begin(self, run_context: Any) -> None:
        network = run_context.original_args().eval_network
        self._begin_batch("EVAL", network, _loss_of(network))

    @_guarded
    def on_eval_step_end(self, run_context: Any) -> None:
        self.hook._batches.end(run_context.original_args().net_outputs)

    @_guarded
    def on_eval_end(self, run_context: Any) -> None:
        for name, value in run_context.original_args().metrics.items():
            self._link.record_metric(f"eval/{name}", value)

    def _register(self, network: Any, loss: Any) -> None:
        if not self.hook.session.models:  # else the script has chosen what to record
            self.hook.register_cell([*unwrapping(network)][-1])
        if isinstance(loss, nn.Cell):
            self.hook.register_loss(loss)

    def _begin_batch(self, mode: str, network: Any, loss: Any) -> None:
        if self.hook.session.require_open():
            self.hook._batches.begin(mode, network, loss)


def _batches_in_an_update(network: Any, batches: int) -> int:
    """By an accumulating cell's setting, or else by the count that a checkpoint has restored."""
    cells = [cell for _, cell in network.cells_and_names()]
    for cell in cells:
        for name in "max_accumulation_step", "_max_accumulation_step":
            if isinstance(size := vars(cell).get(name), int):
                return size
    counts = (updates_of(cell) for cell in cells if isinstance(cell, OPTIMIZERS))
    return round(batches / (next(filter(None, counts), batches)))


def _loss_of(eval_network: Any) -> Any:
    """None for a network of the script's own, whose outputs may be anything."""
    return eval_network._loss_fn if isinstance(eval_network, nn.WithEvalCell) else None
