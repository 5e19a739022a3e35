"""Turns what a training loop does into steps and modes. Nothing else decides where a step begins.

docs/adapters.md has the table of transitions. routine.pyx repeats those of the simplest loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence, Sized
from typing import Protocol

from tevent._session.counters import EVAL, GLOBAL, TRAIN, TRAIN_STEP, advanced, counters_at
from tevent._session.rounds import FoundUpdates, OptimizerTurn, Round

# So many calls without an update are more likely a mistake than gradient accumulation.
MOST_CALLS_IN_A_STEP = 2048
_MOST_PASSES = 64  # likewise, once updates have shown that far fewer are usual
_NOT_TRAINING = (EVAL, "PREDICT")


class Steps(Protocol):
    """What a clock drives: a session, or a stand-in in the tests."""

    @property
    def models(self) -> Sized: ...
    def _before_step(self, step: int | None) -> None: ...
    def _step_began(self) -> None: ...
    def _mode_settled(self) -> None: ...
    def _step_ending(self) -> None: ...
    def _round_began(self) -> None: ...
    def warn_once(self, key: object, message: str) -> None: ...
    def report_gap(self, key: object, message: str) -> None: ...


class Clock:
    """Listeners report events to the clock, and the clock begins and ends steps.

    A step stays open until the next step's work begins, so what a script saves after an update
    belongs to that update. A round lasts until the registered optimizers have updated. It is one
    step, unless the script names its steps. Until the script sets a mode, the calls give it.

    Attributes:
        counters: The last step of each mode, by the mode's name; -1 before its first.
            Under `"train_step"`, the number of iterations that have updated.
        train_step: The iterations that were complete when the open step began.
        mode: The name of the next step's mode.
        named_mode: The mode that the script last set, or None.
        step_mode: The name of the open step's mode.
        modes_named: Each mode that the script has set.
        in_step: Whether a step is open.
        has_stepped: Whether any step has begun.
        explicit: Whether the script or its trainer names the steps, so that calls count none.
        was_loaded: Whether the counters come from a checkpoint.
        is_stopped: Whether the hook has closed, after which no step begins.
        mode_is_open: Whether the step, which the script named, waits for a call to show its mode.
        may_validate: From an adapter that finds EVAL likely for such a step. A budget serves both.
        presumed_mode: The mode that such a step gets unless a call shows another.
        is_aside: Whether an evaluation runs within such a training step, and so is left out.
        sees_updates: Whether the adapter reports all updates. Else a training step counts as one.
        expects_updates: From a trainer that knows of an optimizer which is not registered.
        passes: The backward passes of this round.
        most_passes: After so many without an update, each pass is a step. Only `watch` limits it.
        passes_unapplied: Those of the earlier rounds since the last update.
        calls_seen: Whether a model is being called with gradients on.
        calls_missed: Whether a backward pass has come without such a call.
        calls_parts: Whether the script calls a model's parts, which then count as several models.
        is_accumulating: From a trainer that knows whether more backward passes precede its update.
        is_between_steps: From a trainer that knows when calls of a model are no part of the step.
        before_call: Runs once, before the next call of a model is counted.
        is_training: From an adapter whose models show, between calls, whether they are training.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/clock") as hook:
        ...     hook.session.clock.model_called()
        ...     hook.save_scalar("loss", 0.5)
        >>> hook.step
        0
    """

    def __init__(self, steps: Steps) -> None:
        """Args:
        steps: The session that is told of each boundary.
        """
        self._steps = steps
        self.counters = counters_at(-1, {})
        self.train_step = 0
        self.mode = self.step_mode = GLOBAL
        self.presumed_mode = TRAIN
        self.named_mode: str | None = None
        self.modes_named: set[str] = set()
        self.in_step = self.has_stepped = self.explicit = False
        self.was_loaded = self.is_stopped = self.may_validate = False
        self.mode_is_open = self.is_aside = self.sees_updates = self.expects_updates = False
        self._round, self._found = Round(), FoundUpdates()
        self.passes = self._passes_before = self.passes_unapplied = self._most_applied = 0
        self.most_passes = math.inf
        self._calls = self._calls_before = 0
        self._calls_awaiting_pass, self._has_trained = 0, False
        self._updaters: set[OptimizerTurn] = set()
        """The found optimizers that have updated in this step."""
        self._calls_of: dict[Hashable, int] = {}
        """How often the step has called each model, in the order of their first calls."""
        self._usual_calls_of: dict[Hashable, float] = {}
        """The same for each backward pass of the last step that had any."""
        self.calls_seen = self.calls_missed = self.calls_parts = False
        self.is_accumulating: Callable[[], bool] | None = None
        self.is_between_steps: Callable[[], bool] | None = None
        self.is_training: Callable[[], bool] | None = None
        self.before_call: Callable[[], None] | None = None

    @property
    def step(self) -> int:
        """The global step: -1 before the first."""
        return self.counters[GLOBAL]

    @property
    def optimizers(self) -> list[OptimizerTurn]:
        """The registered ones."""
        return self._round.turns

    @property
    def counts_updates(self) -> bool:
        """Whether an update ends a step of the current mode, rather than the next call."""
        return bool(self._round.turns) and self.mode not in _NOT_TRAINING

    @property
    def has_updated(self) -> bool:
        """Whether any registered optimizer has updated in this round."""
        return self._round.has_updated

    @property
    def awaits_call(self) -> bool:
        """Whether a backward pass now would show that a model's call has been missed."""
        return not self.calls_seen or self._round.is_over()

    @property
    def expects_more_passes(self) -> bool:
        """Whether this round has had fewer backward passes than the last one."""
        return bool(self._round.turns) and self.passes < self._passes_before

    @property
    def is_stalled(self) -> bool:
        """Whether the script seems not to call its optimizer, so that steps go on without it."""
        is_late = self.passes_unapplied + self.passes >= self.most_passes
        return is_late and bool(self._round.turns) and self._lacks_updates()

    @property
    def awaits_pass(self) -> bool:
        """Whether a call with gradients has yet to be followed by a backward pass or an update."""
        return self._calls_awaiting_pass > 0

    def has_had_turn(self, turn: OptimizerTurn) -> bool:
        """Whether an optimizer has updated in the iteration that is under way.

        Args:
            turn: Stands for the optimizer.
        """
        return turn.updates > 0 if turn.number else self._found.has_had_turn(turn)

    @property
    def _first_model(self) -> Hashable:
        return next(iter(self._calls_of), None)

    def is_ahead_of_call(self) -> bool:
        """Whether what the script saves now precedes the first call of a loop, by all signs."""
        if not self.in_step or self.mode != self.step_mode:
            return True
        if self.named_mode is not None or self.is_training is None:
            return False
        if self.step_mode == EVAL:
            return self.is_training()
        return self._has_trained and not self.is_training()

    def next_call_begins_step(self) -> bool:
        """Whether a model's call will begin the next step, if the loop goes on as it has."""
        if self.explicit or not self._steps.models:
            return False
        if not self.in_step or self.mode != self.step_mode:
            return True
        return self._round.is_over(self._first_model) if self.counts_updates else True

    # What the script says

    def mode_named(self, mode: str) -> None:
        """The script has set a mode, which applies from the next step on.

        Args:
            mode: `"TRAIN"`, `"EVAL"`, `"PREDICT"` or `"GLOBAL"`.
        """
        self.mode = self.named_mode = mode
        self.modes_named.add(mode)

    def step_named(self, step: int | None = None) -> None:
        """The script has begun a step. From now on nothing else does.

        Args:
            step: Its global number; by default the next.
        """
        self.explicit = True
        self._begin_step(step)

    def counters_loaded(self, counters: dict[str, int]) -> None:
        """The script has restored a checkpoint.

        Args:
            counters: The last step of each mode at that checkpoint.
        """
        self.counters, self.was_loaded, self._found = counters, True, FoundUpdates()
        self.train_step = counters[TRAIN_STEP]

    def end_step(self) -> None:
        """Ends the open step, if there is one, without beginning the next."""
        if self.in_step:
            self.settle_mode()
            self._steps._step_ending()
            self.in_step = self.is_aside = False
            if self.passes or self.has_updated:
                passes, calls = self.passes or 1, self._calls_of.items()
                self._usual_calls_of = {model: count / passes for model, count in calls}
            self._calls_of, self._calls_awaiting_pass, self._updaters = {}, 0, set()
        self._begin_round()

    def settle_mode(self, mode: str | None = None) -> None:
        """Gives the open step its mode, if it still waits for one.

        Args:
            mode: What the first call has shown; by default `presumed_mode`.
        """
        mode, self.presumed_mode = mode or self.presumed_mode, TRAIN
        if self.mode_is_open and self.in_step:
            self.mode_is_open = False
            if mode != TRAIN:
                counters = self.counters = {**self.counters, TRAIN_STEP: self.train_step}
                counters[TRAIN], counters[mode] = counters[TRAIN] - 1, counters[mode] + 1
                self.mode = self.step_mode = mode
            self._steps._mode_settled()

    # What listeners see

    def model_called(
        self, with_gradients: bool = True, model: Hashable = 0, evaluates: bool = False
    ) -> None:
        """A registered model is about to run.

        Args:
            with_gradients: Whether a backward pass can follow this call.
            model: Tells the models apart, and keeps none alive: a name or a number.
            evaluates: Whether it runs as in validation: without gradients, not in training mode,
                and not as a teacher of a model that is.
        """
        if before_call := self.before_call:
            self.before_call = None
            before_call()
        if self.named_mode is None:
            self._infer_mode(evaluates)
        if self.counts_updates:
            gives_up = bool(self.passes) and self.is_stalled
            self._continue_round(gives_up or self._round.is_over(model))
        elif not (self.explicit or self._shares_step(model)):
            self._begin_step()
        if self.counts_updates:  # an optimizer may have been added as the step began
            self._round.called.add(model)
            self._calls += with_gradients
            if self._calls == MOST_CALLS_IN_A_STEP and self._lacks_updates():
                self._steps.warn_once("no updates", self._describe_lack_of_updates())
        self._found.called.add(model)
        self._calls_of[model] = self._calls_of.get(model, 0) + 1
        self._calls_awaiting_pass += with_gradients
        if with_gradients and not self.calls_seen:
            self.calls_seen, self.calls_missed = True, False

    def _infer_mode(self, evaluates: bool) -> None:
        if evaluates and self._calls_awaiting_pass and self._has_trained:
            self._calls_awaiting_pass -= 1  # it makes a target for the loss that is yet to come
            evaluates = False
        mode = EVAL if evaluates else TRAIN
        if not (self.explicit and self.in_step):
            self.mode = mode
            return
        self.settle_mode(mode)
        self.is_aside = evaluates and self.step_mode == TRAIN
        if self.is_aside:
            self._steps.report_gap(
                "aside",
                f"the evaluation within training step {self.step} is not recorded, nor any like "
                "it; call begin_step() before each of its batches too",
            )

    def _shares_step(self, model: Hashable) -> bool:
        """Several models share a step until a backward pass, or until they come round again."""
        are_several = len(self._steps.models) > 1 or self.calls_parts
        if not (are_several and self.in_step and self.mode == self.step_mode) or self.passes:
            return False
        if self.awaits_pass and self.mode not in _NOT_TRAINING:
            return bool(self._usual_calls_of or self.calls_parts) or model != self._first_model
        return self._calls_of.get(model, 0) < self._usual_calls_of.get(model, 1)

    def backward_ended(self) -> None:
        """A backward pass has written a registered model's gradients."""
        if self.awaits_call:
            self.calls_seen, self.calls_missed = False, True
        if self._infer_training() or self._round.turns or self.calls_missed:
            self.work_began()
        self.passes, self._calls_awaiting_pass, self._has_trained = self.passes + 1, 0, True

    def _infer_training(self) -> bool:
        """Returns whether that ends an evaluation."""
        self.settle_mode(TRAIN)
        self.is_aside = False
        if (
            self.mode != TRAIN
            and self.named_mode is None
            and not self.explicit
            and self._steps.models
        ):
            was_evaluating, self.mode = self.mode == EVAL, TRAIN
            return was_evaluating
        return False

    def work_began(self) -> None:
        """A layer is about to run while its model's calls are missed."""
        self._continue_round(self._round.is_over() if self._round.turns else self.passes > 0)

    def _continue_round(self, is_over: bool) -> None:
        if self.explicit:
            if is_over:
                self._begin_round()
        elif is_over or not self.in_step or self.step_mode != self.mode:
            self._begin_step()

    def optimizer_added(
        self, class_name: str, replaced: Sequence[OptimizerTurn] = ()
    ) -> OptimizerTurn:
        """From now on a training step lasts until this optimizer has updated too, if it is in use.

        Args:
            class_name: What a warning calls the optimizer.
            replaced: The optimizers that it takes over from.

        Returns:
            What `update_began` and `update_ended` take.
        """
        if self.passes and not (self._round.turns or self.explicit):
            self.end_step()  # its forward call began that step, and it has had its update
        self.sees_updates = True
        return self._round.add(class_name, replaced)

    def optimizer_found(self) -> None:
        """The adapter will report all updates from now on, those of the open step too."""
        if self.in_step and not self.sees_updates:
            self.counters = {**self.counters, TRAIN_STEP: self.train_step}
        self.sees_updates = True

    def update_began(self, turn: OptimizerTurn) -> None:
        """An optimizer is about to update, or its loss scaler to decide whether it may.

        Args:
            turn: Stands for the optimizer.
        """
        if turn.number:
            self._infer_training()
            self._continue_round(turn.updates > 0 and self._round.is_over())

    def update_ended(self, turn: OptimizerTurn) -> None:
        """An optimizer has updated, or its loss scaler has skipped the update.

        Args:
            turn: Stands for the optimizer.
        """
        iterations, self._calls_awaiting_pass, self._has_trained = 0, 0, True
        if turn.number:
            iterations, idle = self._round.update_ended(turn)
            for other in () if self.explicit else idle:
                self._steps.warn_once(
                    ("idle", other.number),
                    f"step {self.step} holds {turn.updates} updates, because it waited for one by "
                    f"optimizer {other.number} ({other.class_name}); steps now go on without it",
                )
        elif not self._round.turns:
            iterations, self.passes = self._found.iterations_begun(turn), self.passes or 1
            self._updaters.add(turn)
            if self.explicit and len(self._updaters) > 1:  # the script has marked the iteration
                iterations = self.train_step + 1 - self.counters[TRAIN_STEP]
        if iterations and self.sees_updates:  # else the step was counted as it began
            self.counters = {**self.counters, TRAIN_STEP: self.counters[TRAIN_STEP] + iterations}
        self.sees_updates = True

    # Transitions

    def _begin_step(self, step: int | None = None) -> None:
        if self.is_stopped:
            return
        self.end_step()
        if self.explicit and self.named_mode is None and self._steps.models:
            self.mode, self.mode_is_open = TRAIN, not (self.is_training and self.is_training())
        self._steps._before_step(step)  # may set the counters, or raise StopTraining
        self.step_mode, last = self.mode, self.step
        counters = self.counters = advanced(self.counters, self.mode, step)
        is_midway = self._found.is_midway and not self._round.turns
        self.train_step = counters[TRAIN_STEP] - is_midway
        if not (self.sees_updates or self.mode in _NOT_TRAINING):
            counters[TRAIN_STEP] += self.step - last
            self.train_step = counters[TRAIN_STEP] - 1
        self.in_step = self.has_stepped = True
        self._steps._step_began()

    def _begin_round(self) -> None:
        self.passes_unapplied += self.passes
        if self.has_updated or not self._round.turns:
            self._most_applied = max(self._most_applied, self.passes_unapplied)
            self.passes_unapplied = 0
            if self._most_applied and self.most_passes < math.inf:
                self.most_passes = max(_MOST_PASSES, 4 * self._most_applied)
        self.passes, self._passes_before = 0, self.passes or self._passes_before
        self._calls, self._calls_before = 0, self._calls or self._calls_before
        self._round.restart()
        self._steps._round_began()

    def _lacks_updates(self) -> bool:
        return not (self.explicit or self.has_updated)

    def _describe_lack_of_updates(self) -> str:
        return (
            f"step {self.step} holds {self._calls} calls of a model, because no registered "
            "optimizer has updated since it began. Register the one whose step() is called"
        )

    def doubt_about_last_step(self) -> str | None:
        """A warning if the open step holds far more calls than the one before, and no update."""
        is_unusual = 2 * max(1, self._calls_before) < self._calls < MOST_CALLS_IN_A_STEP
        return self._describe_lack_of_updates() if is_unusual and self._lacks_updates() else None
