"""Turns what a training loop does into steps and modes. Nothing else decides where a step begins.

docs/adapters.md has the table of transitions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tevent._session.counters import GLOBAL, advanced, counters_at

# So many calls without an update are more likely a mistake than gradient accumulation.
MOST_CALLS_IN_A_STEP = 2048
# How often one optimizer may update while a step waits for another. A WGAN's critic takes 5.
MOST_UPDATES_IN_A_STEP = 16


class Steps(Protocol):
    """What a clock drives: a session, or a stand-in in the tests."""

    def _before_step(self, step: int | None) -> None: ...
    def _step_began(self) -> None: ...
    def _step_ending(self) -> None: ...
    def _round_began(self) -> None: ...
    def warn_once(self, key: object, message: str) -> None: ...


@dataclass(eq=False)
class OptimizerTurn:
    """One optimizer's part in the current round. `Clock.optimizer_added` makes it.

    Attributes:
        number: Counts the optimizers from 1.
        class_name: What a warning calls the optimizer.
        updates: How often it has updated in this round.
        is_idle: Whether rounds have stopped waiting for it.
    """

    number: int
    class_name: str
    updates: int = 0
    is_idle: bool = False


class Clock:
    """Listeners report events to the clock, and the clock begins and ends steps.

    A step stays open until the next step's work begins, so what a script saves after an update
    belongs to that update. A round lasts until every optimizer has updated. It is one step,
    unless the script names its steps.

    Attributes:
        counters: The last step of each mode, by the mode's name; -1 before its first.
        mode: The name of the next step's mode.
        step_mode: The name of the open step's mode.
        modes_named: Each mode that the script has set.
        in_step: Whether a step is open.
        has_stepped: Whether any step has begun.
        explicit: Whether the script or its trainer names the steps, so that calls count none.
        was_loaded: Whether the counters come from a checkpoint.
        is_stopped: Whether the hook has closed, after which no step begins.
        passes: The backward passes of this round.
        calls_seen: Whether a model is being called with gradients on.
        calls_missed: Whether a backward pass has come without such a call.
        is_accumulating: From a trainer that knows whether more backward passes precede its update.
        is_between_steps: From a trainer that knows when calls of a model are no part of the step.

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
        self.mode = self.step_mode = GLOBAL
        self.modes_named: set[str] = set()
        self.in_step = self.has_stepped = self.explicit = False
        self.was_loaded = self.is_stopped = False
        self.optimizers: list[OptimizerTurn] = []
        self.passes = self._passes_before = 0
        self._calls = self._calls_before = 0
        self.calls_seen = self.calls_missed = False
        self.is_accumulating: Callable[[], bool] | None = None
        self.is_between_steps: Callable[[], bool] | None = None

    @property
    def step(self) -> int:
        """The global step: -1 before the first."""
        return self.counters[GLOBAL]

    @property
    def counts_updates(self) -> bool:
        """Whether an update ends a step of the current mode, rather than the next call."""
        return bool(self.optimizers) and self.mode not in ("EVAL", "PREDICT")

    @property
    def has_updated(self) -> bool:
        """Whether any optimizer has updated in this round."""
        return any(turn.updates for turn in self.optimizers)

    @property
    def awaits_call(self) -> bool:
        """Whether a backward pass now would show that a model's call has been missed."""
        return not self.calls_seen or self._round_is_over()

    @property
    def expects_more_passes(self) -> bool:
        """Whether this round has had fewer backward passes than the last one."""
        return bool(self.optimizers) and self.passes < self._passes_before

    # What the script says

    def mode_named(self, mode: str) -> None:
        """The script has set a mode, which applies from the next step on.

        Args:
            mode: `"TRAIN"`, `"EVAL"`, `"PREDICT"` or `"GLOBAL"`.
        """
        self.mode = mode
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
        self.counters, self.was_loaded = counters, True

    def end_step(self) -> None:
        """Ends the open step, if there is one, without beginning the next."""
        if self.in_step:
            self._steps._step_ending()
            self.in_step = False
        self._begin_round()

    # What listeners see

    def model_called(self, with_gradients: bool = True) -> None:
        """A registered model is about to run.

        Args:
            with_gradients: Whether a backward pass can follow this call.
        """
        if self.counts_updates:
            self.work_began()
            self._calls += with_gradients
            if self._calls == MOST_CALLS_IN_A_STEP and self._lacks_updates():
                self._steps.warn_once("no updates", self._describe_lack_of_updates())
        elif not self.explicit:
            self._begin_step()
        if with_gradients and not self.calls_seen:
            self.calls_seen, self.calls_missed = True, False

    def backward_ended(self) -> None:
        """A backward pass has written a registered model's gradients."""
        if self.awaits_call:
            self.calls_seen, self.calls_missed = False, True
        if self.optimizers or self.calls_missed:
            self.work_began()
        self.passes += 1

    def work_began(self) -> None:
        """An optimizer is about to update, or a layer to run while its model's calls are missed."""
        is_over = self._round_is_over() if self.optimizers else self.passes > 0
        if self.explicit:
            if is_over:
                self._begin_round()
        elif is_over or not self.in_step or self.step_mode != self.mode:
            self._begin_step()

    def optimizer_added(
        self, class_name: str, replaced: Sequence[OptimizerTurn] = ()
    ) -> OptimizerTurn:
        """From now on a training step lasts until this optimizer has updated too.

        Args:
            class_name: What a warning calls the optimizer.
            replaced: The optimizers that it takes over from.

        Returns:
            What `update_ended` takes.
        """
        if self.passes and not (self.optimizers or self.explicit):
            self.end_step()  # its forward call began that step, and its update went unseen
        last = max((turn.number for turn in self.optimizers), default=0)
        number = replaced[0].number if replaced else last + 1
        added = OptimizerTurn(number, class_name, updates=int(self._round_is_over()))
        self.optimizers = [*(turn for turn in self.optimizers if turn not in replaced), added]
        return added

    def update_ended(self, turn: OptimizerTurn) -> None:
        """An optimizer has updated, or its loss scaler has skipped the update.

        Args:
            turn: What `optimizer_added` returned.
        """
        turn.updates, turn.is_idle = turn.updates + 1, False
        if turn.updates < MOST_UPDATES_IN_A_STEP:
            return
        for other in self.optimizers:
            if not (other.updates or other.is_idle):
                other.is_idle = True
                if not self.explicit:
                    self._steps.warn_once(
                        ("idle", other.number),
                        f"step {self.step} holds {MOST_UPDATES_IN_A_STEP} updates, because it "
                        f"waited for one by optimizer {other.number} ({other.class_name}); steps "
                        "now go on without it. Register an optimizer when it comes into use",
                    )

    # Transitions

    def _begin_step(self, step: int | None = None) -> None:
        if self.is_stopped:
            return
        self.end_step()
        self._steps._before_step(step)  # may set the counters, or raise StopTraining
        self.step_mode = self.mode
        self.counters = advanced(self.counters, self.mode, step)
        self.in_step = self.has_stepped = True
        self._steps._step_began()

    def _begin_round(self) -> None:
        self.passes, self._passes_before = 0, self.passes or self._passes_before
        self._calls, self._calls_before = 0, self._calls or self._calls_before
        for turn in self.optimizers:
            turn.updates = 0
        self._steps._round_began()

    def _round_is_over(self) -> bool:
        return all(turn.updates or turn.is_idle for turn in self.optimizers) and self.has_updated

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
