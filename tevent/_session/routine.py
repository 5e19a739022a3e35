"""Takes the steps of the simplest loop without the listeners, while the budget thins them all.

Telling the listeners of a step takes over a hundred calls, which is too much for a step of a
millisecond even if nothing is recorded but its loss.
"""

from __future__ import annotations

from tevent._session.budget import Budget
from tevent._session.counters import GLOBAL, TRAIN
from tevent._session.listener import Listener
from tevent._session.plan import Plan
from tevent._session.session import Session


class Routine(Listener):
    """For a loop in which one model is called with gradients, once or more, and then one optimizer
    updates. The clock stays right throughout, so any event may still go the usual way.

    Args:
        session: The hook's session.
        budget: Its budget.

    Attributes:
        is_on: Whether an adapter may report to this, in place of the clock.

    Example:
        >>> import tevent
        >>> with tevent.Hook("runs/routine") as hook:
        ...     hook.session.find(Routine) is None  # only `watch` makes one
        True
    """

    def __init__(self, session: Session, budget: Budget) -> None:
        self._session, self._clock, self._budget = session, session.clock, budget
        self.is_on = False
        self._steps_left = self._steps_taken = 0

    def start(self) -> bool:
        """Returns whether it has started. Call it when a model's call has just begun a step."""
        session, clock = self._session, self._clock
        plan, is_alone = session.step_plan, session.attempt.rank.world_size == 1
        if (
            not (plan and plan.selection.is_steady and is_alone)
            or session.plan
            or session.needs_every_step
            or not clock.is_routine
        ):
            return False
        self._steps_left, self._counters = self._budget.quiet_steps(), clock.counters
        if self._steps_left > 0:
            self.is_on = True
            session.tell("routine_began")
        return self.is_on

    def called(self) -> bool:
        """The model is about to run. If this returns False, it has stopped: tell the clock."""
        session, clock = self._session, self._clock
        sink, counters = session.sink, clock.counters
        if (
            counters is not self._counters  # the clock has heard of something else
            or not clock.is_routine
            or not (recorder := sink.recorder)
            or self._budget.oddities.is_odd
            or session.planner.is_stale()
            or (clock.has_updated and not self._steps_left)
        ):
            self.is_on = False
            return False
        session.layer_counts.clear()
        if clock.routine_call():
            sink.end_step(counters[GLOBAL], counters)
            counters = self._counters = clock.counters
            step = sink.step = counters[GLOBAL]
            recorder.move_to(step, TRAIN, counters[TRAIN], clock.train_step)
            self._steps_left -= 1
            self._steps_taken += 1
        return True

    def updated(self) -> bool:
        """The optimizer is about to update. If this returns False, tell the clock of that."""
        clock = self._clock
        if clock.counters is not self._counters or clock.has_updated or clock.is_stopped:
            return False
        clock.routine_update()
        self._counters = clock.counters
        return True

    def replanned(self) -> None:
        self.is_on = False

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        self.is_on = False

    def any_step_ending(self) -> None:
        self._session.notice.training_steps_begin(self._steps_taken)
        self.is_on, self._steps_taken = False, 0
