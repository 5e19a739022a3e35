"""Drives a hook from `Model.train`, `Model.fit` and `Model.eval`."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, nn, train

from tevent.adapter import TrainerLink, leaves_of_type
from tevent.config import ModeKeys
from tevent.exceptions import SMDebugTypeError
from tevent.mindspore.hook import Hook

__all__ = ["TeventCallback"]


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
        self._outside: list[tuple[ModeKeys, bool, bool]] = []  # fit() evaluates inside training

    def __enter__(self) -> TeventCallback:
        self._outside.append(
            (self.hook.mode, self.hook.session.clock.explicit, self._link.raises_stop)
        )
        self._link.raises_stop = False
        return self

    def __exit__(self, *error: object) -> None:
        hook = self.hook
        mode, self.hook.session.clock.explicit, raised_stop = self._outside.pop()
        self._link.raises_stop = raised_stop and not hook.should_stop  # else it has been obeyed
        hook.set_mode(mode)

    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._register(state.network, state.loss_fn)
        self._link.training_began()

    def on_train_epoch_begin(self, run_context: Any) -> None:
        """A first epoch with a later number comes from `initial_epoch`. One that is numbered 1 may
        follow a checkpoint just as well, so it tells nothing."""
        state = run_context.original_args()
        is_untold = not (self.hook.session.clock.has_stepped or self.hook.session.clock.was_loaded)
        # With a data sink, a step is any number of batches.
        if is_untold and state.cur_epoch_num > 1 and not state.dataset_sink_mode:
            self._link.resume_at((state.cur_epoch_num - 1) * state.batch_num)

    def on_train_end(self, run_context: Any) -> None:
        if not run_context.get_stop_requested():
            self._link.training_completed()

    def on_train_step_begin(self, run_context: Any) -> None:
        self._begin_step(ModeKeys.TRAIN)

    def on_train_step_end(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._record_loss(state.loss_fn, state.net_outputs)
        if self._link.all_ranks_stop():
            run_context.request_stop()

    def on_eval_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._register(state.network, _loss_of(state.eval_network))

    def on_eval_step_begin(self, run_context: Any) -> None:
        self._begin_step(ModeKeys.EVAL)

    def on_eval_step_end(self, run_context: Any) -> None:
        state = run_context.original_args()
        if (loss := _loss_of(state.eval_network)) is not None:
            self._record_loss(loss, state.net_outputs)

    def on_eval_end(self, run_context: Any) -> None:
        for name, value in run_context.original_args().metrics.items():
            self._link.record_metric(f"eval/{name}", value)

    def _register(self, network: Any, loss: Any) -> None:
        if not self.hook.session.models:  # else the script has chosen what to record
            self.hook.register_cell(_unwrapped(network))
        if isinstance(loss, nn.Cell):
            self.hook.register_loss(loss)

    def _begin_step(self, mode: ModeKeys) -> None:
        self.hook.set_mode(mode)
        self.hook.begin_step()

    def _record_loss(self, loss: Any, outputs: Any) -> None:
        """The loss comes first among the outputs. In PyNative mode the hook has seen it already."""
        name = type(loss).__name__ if isinstance(loss, nn.Cell) else "loss"
        if not self.hook.session.layer_counts.get(f"{name}_output"):
            for value in leaves_of_type(outputs, Tensor)[:1]:
                self.hook.record_tensor_value(name, value)


def _unwrapped(network: Any) -> Any:
    """The wrappers would change every name, and pass the optimizer's state off as parameters."""
    if isinstance(network, nn.TrainOneStepCell):
        network = network.network
    return network.backbone_network if isinstance(network, nn.WithLossCell) else network


def _loss_of(eval_network: Any) -> Any:
    """None for a network of the script's own, whose outputs may be anything."""
    return eval_network._loss_fn if isinstance(eval_network, nn.WithEvalCell) else None
