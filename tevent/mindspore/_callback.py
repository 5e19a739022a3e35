"""Drives a hook from `Model.train`, `Model.fit` and `Model.eval`."""

from __future__ import annotations

from typing import Any

from mindspore import Tensor, nn, train

from tevent._session.nested import leaves_of_type
from tevent.adapter._trainer import all_ranks_stop, record_metric, resume_at
from tevent.config._modes import ModeKeys
from tevent.exceptions import SMDebugTypeError
from tevent.mindspore.hook import Hook

__all__ = ["TeventCallback"]


# Model.fit leaves a class that is named Callback out of its evaluations.
class TeventCallback(train.Callback):  # type: ignore[misc]
    """Registers the model's network and loss, sets the mode, and makes each batch a step.

    The hook stays open afterwards, for the next call of the model.
    """

    def __init__(self, hook: Hook) -> None:
        if not isinstance(hook, Hook):
            raise SMDebugTypeError(f"expected a tevent.mindspore.Hook, not {hook!r}")
        self.hook = hook
        self._outside: list[tuple[ModeKeys, bool, bool]] = []  # fit() evaluates inside training

    def __enter__(self) -> TeventCallback:
        hook = self.hook
        self._outside.append((hook.mode, hook._explicit_steps, hook._raises_stop))
        hook._raises_stop = False
        return self

    def __exit__(self, *error: object) -> None:
        hook = self.hook
        mode, hook._explicit_steps, raised_stop = self._outside.pop()
        hook._raises_stop = raised_stop and not hook.should_stop  # else it has been obeyed
        hook.set_mode(mode)

    def on_train_begin(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._register(state.network, state.loss_fn)
        self.hook._stop.notice.trainer_began()

    def on_train_epoch_begin(self, run_context: Any) -> None:
        """A first epoch with a later number comes from `initial_epoch`. One that is numbered 1 may
        follow a checkpoint just as well, so it tells nothing."""
        hook, state = self.hook, run_context.original_args()
        is_untold = not (hook._has_stepped or hook._counters_loaded)
        # With a data sink, a step is any number of batches.
        if is_untold and state.cur_epoch_num > 1 and not state.dataset_sink_mode:
            resume_at(hook, (state.cur_epoch_num - 1) * state.batch_num)

    def on_train_end(self, run_context: Any) -> None:
        if not run_context.get_stop_requested():
            self.hook._stop.notice.trainer_reached_its_end()

    def on_train_step_begin(self, run_context: Any) -> None:
        self._begin_step(ModeKeys.TRAIN)

    def on_train_step_end(self, run_context: Any) -> None:
        state = run_context.original_args()
        self._record_loss(state.loss_fn, state.net_outputs)
        if all_ranks_stop(self.hook):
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
            record_metric(self.hook, f"eval/{name}", value)

    def _register(self, network: Any, loss: Any) -> None:
        if not self.hook._roots:  # else the script has chosen what to record
            self.hook.register_cell(_unwrapped(network))
        if isinstance(loss, nn.Cell):
            self.hook.register_loss(loss)

    def _begin_step(self, mode: ModeKeys) -> None:
        self.hook.set_mode(mode)
        self.hook.begin_step()

    def _record_loss(self, loss: Any, outputs: Any) -> None:
        """It comes first among the outputs. In PyNative mode the hook has seen it already."""
        name = type(loss).__name__ if isinstance(loss, nn.Cell) else "loss"
        if not self.hook._layer_counts.get(f"{name}_output"):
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
