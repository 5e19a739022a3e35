"""Makes the Trainer's batches a hook's steps, and records their losses."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from transformers import Trainer

from tevent.adapter import Listener, Request, TrainerLink, callers
from tevent.config import ModeKeys
from tevent.huggingface._stand_in import StandIn
from tevent.pytorch import Hook

DATA_PARALLEL = (
    "the Trainer would call this model from one thread for each GPU, which hides its "
    "steps; start the job with torchrun, or set CUDA_VISIBLE_DEVICES to one GPU"
)


def _variable(name: str) -> Any:
    """One of the Trainer's loop."""
    variables = (frame.f_locals for frame in callers())
    owned = (each for each in variables if isinstance(each.get("self"), Trainer))
    return next((each[name] for each in owned if name in each), None)


def calling_trainer() -> Any:
    """A callback is handed many of the Trainer's parts, but not the Trainer."""
    return _variable("self")


def _will_log(trainer: Any) -> bool:
    """Whether the Trainer means to log the training loss before its next update."""
    control = trainer.control
    ends_epoch = control.should_training_stop or float(trainer.state.epoch or 0).is_integer()
    return bool(control.should_log or (ends_epoch and trainer.args.logging_strategy == "epoch"))


class Batches(Listener):
    """Begins the steps, and records the losses.

    No callback hears of a batch before it runs, or gets its loss, so this stands in for methods of
    the Trainer. The model's own loss would not do: the Trainer may rescale or replace it.
    """

    def __init__(self, hook: Hook) -> None:
        self._hook, self._link = hook, TrainerLink(hook)
        self.is_training = False
        """Whether `train()` is running."""
        self.in_update = False
        """Whether the Trainer is between `on_step_begin` and its update."""
        self.step_is_due = self._in_batch = self._loss_is_due = self._was_explicit = False
        self.has_missed_call = False
        """Whether the running batch began before its method had a stand-in."""
        self.is_unlogged = False
        """Whether the Trainer has yet to log the loss of its last update."""
        self.postponed: list[tuple[Any, dict[str, float]]] = []
        """The loss and the logs of each batch that was evaluated before the training step's log.
        That step stays open for its log, and these become steps afterwards."""
        self._stand_ins: weakref.WeakSet[StandIn] = weakref.WeakSet()
        self._trainers: weakref.WeakSet[Any] = weakref.WeakSet()
        hook.session.listen(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self._hook,)

    def knows(self, state: Any) -> bool:
        return any(trainer.state is state for trainer in self._trainers)

    def watch(self, callback: object, trainer: Any = None) -> bool:
        """Returns whether the Trainer that is calling was not watched before."""
        if self._hook.session.clock.is_stopped:
            return False
        if (trainer := trainer or calling_trainer()) is None:
            message = "the loss is not recorded, since no transformers.Trainer runs the callback"
            self._hook.session.report_gap("no trainer", message)
        if trainer is None or trainer in self._trainers:
            return False
        self._trainers.add(trainer)
        for owner, name, around in (
            (trainer, "training_step", self._training_step),
            (trainer, "prediction_step", self._prediction_step),
            (trainer.accelerator, "backward", self._backward),
        ):
            attended = functools.partial(self._attended, around, weakref.ref(trainer), callback)
            self._stand_ins.add(StandIn(owner, name, attended))
        return True

    def detach(self) -> None:
        for stand_in in list(self._stand_ins):
            stand_in.remove()

    @staticmethod
    def _attended(
        around: Any, reference: Any, callback: Any, run: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        trainer = reference()
        if trainer is None or callback not in trainer.callback_handler.callbacks:
            return run(*args, **kwargs)  # the script has removed the callback
        return around(trainer, functools.partial(run, *args, **kwargs))

    def register(self, model: Any) -> None:
        """With `model_init`, each `train()` builds a model, which takes the last one's place."""
        self._hook.session.clock.end_step()  # which a new model had no part in
        if self._link.watches(model):
            return
        if any(each.model_init for each in self._trainers):
            self._hook.replace_module(model)
        else:
            with contextlib.suppress(AssertionError):  # it is registered already
                self._hook.register_module(model)

    # Steps

    def _begin(self, mode: ModeKeys) -> None:
        self._hook.set_mode(mode)
        self._hook.begin_step()

    def _begin_training_step(self) -> None:
        if self.step_is_due:
            self.step_is_due = False
            self._begin(ModeKeys.TRAIN)

    def _begin_evaluation_step(self, trainer: Any) -> None:
        # Once the Trainer itself evaluates, no callback can restore a `should_log` that was reset.
        names = (frame.f_code.co_name for frame in callers())
        if self.postponed and not _will_log(trainer) and "_maybe_log_save_evaluate" in names:
            self.catch_up()
        if self.precedes_log():
            self.postponed.append((None, {}))
            return
        if not self.is_training:
            self._link.raises_stop = False
            if trainer.args.n_gpu > 1:
                self._hook.session.report_gap("threads", f"only losses are saved: {DATA_PARALLEL}")
            else:
                self.register(trainer.model)
        self.step_is_due = self.in_update
        self._begin(ModeKeys.EVAL)

    def precedes_log(self) -> bool:
        """A step begun now would take the Trainer's coming log from the training step."""
        if self.in_update or not (self.is_training and self.is_unlogged):
            return False
        if self._hook.session.clock.step_mode != "TRAIN":
            return False
        return bool(self.postponed) or any(map(_will_log, self._trainers))

    def record_logs(self, logs: Mapping[str, Any]) -> None:
        numbers = {name: float(value) for name, value in logs.items() if isinstance(value, Real)}
        numbers.pop("learning_rate", None)  # the hook has its own
        if self.postponed and "loss" not in logs:
            self.postponed[-1][1].update(numbers)
        elif not self._hook.session.clock.is_stopped:
            for name, value in numbers.items():
                self._hook.save_scalar(name, value)
        if "loss" in logs:
            self.is_unlogged = False
            self.catch_up()

    def catch_up(self) -> None:
        """Makes steps of the postponed batches."""
        session, batches, self.postponed = self._hook.session, self.postponed, []
        for loss, logs in () if session.clock.is_stopped else batches:
            self._begin(ModeKeys.EVAL)
            self._record_loss(loss)
            self.record_logs(logs)
            if (plan := session.plan) and any(
                layer and plan.request(f"{layer}_{side}_0", side)
                for layer, _ in session.planner.layers.values()
                for side in ("input", "output")
            ):
                session.report_gap(
                    "postponed",
                    f"layers' inputs and outputs are not recorded at step {session.clock.step}, "
                    "nor in any other evaluation that precedes the Trainer's log of its loss",
                )

    def model_called(self, model: Any) -> None:
        """A call by another callback is an evaluation."""
        session = self._hook.session
        if self._in_batch or not self.is_training:
            return
        if self.in_update:
            self._begin_training_step()
        elif not self.precedes_log():
            self._begin(ModeKeys.EVAL)
        elif session.plan:
            session.report_gap(
                "aside",
                f"a callback's call of the model after step {session.clock.step} is not "
                "recorded, nor any other that precedes one of the Trainer's logs",
            )

    # Batches

    def enter_batch(self, trainer: Any, trains: bool) -> None:
        """For a batch that is under way. `leave_batch` takes its loss from the Trainer's loop."""
        self.has_missed_call = True
        if trains:
            self._begin_training_step()
            self._loss_is_due = True
        else:
            self._enter_evaluation(trainer)

    def leave_batch(self) -> None:
        self.has_missed_call, trainer = False, calling_trainer()
        if self._in_batch:  # it has been repeated for each example, and gathered
            losses, arguments = _variable("losses"), trainer.args
            if losses is not None:
                self._record_loss(
                    losses.reshape(arguments.world_size, -1)[arguments.process_index, 0]
                )
            self._leave_evaluation()
        elif self._loss_is_due:
            self._record_share(trainer, _variable("tr_loss_step"))

    def _training_step(self, trainer: Any, run: Any) -> Any:
        guarded = self._hook.session.guarded
        guarded(self._begin_training_step)()
        self._loss_is_due = True
        share = run()
        if self._loss_is_due:
            guarded(self._record_share)(trainer, share)
        return share

    def _backward(self, trainer: Any, run: Any) -> Any:
        """Rows are in order of execution, so that a NaN in the loss precedes the gradients'."""
        if self._loss_is_due:
            self._hook.session.guarded(self._before_backward)(trainer, run)
        return run()

    def _before_backward(self, trainer: Any, run: Any) -> None:
        share = run.args[0] if run.args else run.keywords["loss"]
        if type(trainer).training_step is Trainer.training_step:
            self._record_share(trainer, share)
        else:  # it may return another loss, so this one is stored only if it is not finite
            request = Request("loss_output_0", "loss", keep=True, loss=True, due=False)
            self._hook.session.sink.record(request, share)

    def _record_share(self, trainer: Any, share: Any) -> None:
        """The Trainer logs the sum of the micro-batches' shares, and readers take their mean."""
        self._loss_is_due = False
        self._record_loss(share.detach() * trainer.current_gradient_accumulation_steps)

    def _prediction_step(self, trainer: Any, run: Any) -> Any:
        if self._in_batch:
            return run()
        session = self._hook.session
        try:
            session.guarded(self._enter_evaluation)(trainer)
            result = run()
            session.guarded(lambda: self._record_loss(result[0]))()
            return result
        finally:
            self._leave_evaluation()

    def _enter_evaluation(self, trainer: Any) -> None:
        session = self._hook.session
        self._was_explicit, self._in_batch = session.clock.explicit, True
        session.loss_is_given = self._link.is_watching
        self._begin_evaluation_step(trainer)

    def _leave_evaluation(self) -> None:
        if not self.is_training:
            self._link.hand_back()
        self._hook.session.clock.explicit, self._in_batch = self._was_explicit, False

    def _record_loss(self, loss: Any) -> None:
        if not isinstance(loss, torch.Tensor):
            return
        if self.postponed:
            self.postponed[-1] = loss.detach(), {}
        else:
            self._link.record_loss(loss)
