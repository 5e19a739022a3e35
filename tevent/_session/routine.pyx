"""Takes the steps of the simplest loop without the listeners, while the budget thins them all.

Telling the listeners of a step takes over a hundred Python calls, which is too much for a step of a
millisecond even if nothing is recorded but its loss. So this makes the clock's transitions itself.
"""

cimport cython

from numpy import float32

from tevent._session.clock import MOST_CALLS_IN_A_STEP

cdef int MOST_CALLS = MOST_CALLS_IN_A_STEP // 2


@cython.final
cdef class Routine:
    """For a loop in which one model is called with gradients, once or more, and then one optimizer
    updates. The clock stays right throughout, so any event may still go the usual way, as it must
    whenever a method here returns False.

    Args:
        session: The hook's session, which has a budget.

    Attributes:
        is_on: Whether an adapter may report to this, in place of the clock.
        steps_left: How many more steps it may begin.
    """

    cdef readonly bint is_on
    cdef object session, clock, sink, recorder, note_end, settings, plan, oddities, round, turn
    cdef dict counters, layer_counts, requests
    cdef readonly Py_ssize_t steps_left
    cdef Py_ssize_t steps_taken, calls, passes, passes_owed
    cdef bint has_updated

    def __init__(self, session):
        self.session, self.clock, self.sink = session, session.clock, session.sink
        self.layer_counts = session.layer_counts

    def start(self):
        """Returns whether it has started. Call it when a model's call has just begun a step."""
        session, clock = self.session, self.clock
        self.plan, self.round = session.step_plan, clock._round
        if (
            self.plan is None
            or session.plan is not None
            or session.needs_every_step
            or session.attempt.rank.world_size > 1  # ranks look for each other between steps
            or not (self.plan.selection.is_steady and session.planner.snapshot.tells_of_all)
            or clock.step_mode != "TRAIN"
            or len(clock.optimizers) != 1
            or clock.explicit
            or clock.passes_unapplied
            or clock.calls_missed
            or clock.calls_parts
            or (steps := session.budget.quiet_steps()) <= 0
        ):
            return False
        self.steps_left, self.counters, self.turn = steps, clock.counters, clock.optimizers[0]
        self.oddities, self.calls, self.passes_owed, self.passes = session.budget.oddities, 1, 1, 0
        self.recorder, self.settings, self.requests = self.sink.recorder, session.planner.snapshot, {}
        self.note_end = None if self.sink.scheduler else session.attempt.writer.note_end
        self.is_on, self.has_updated = True, False
        session.tell("routine_began")
        return True

    def stop(self):
        """It also stops by itself, and when the plan changes or the clock ends a step."""
        if self.is_on:
            self.session.catch_up()
        if self.is_on:
            self.session.notice.training_steps_begin(self.steps_taken)
            self.is_on, self.steps_taken = False, 0
            self.session.tell("routine_ended")

    cdef bint goes_on(self) except -1:
        """The counters are replaced whenever the clock hears of an update."""
        if self.is_on and (self.clock.counters is not self.counters or self.sink.recorder is not self.recorder):
            self.stop()
        return self.is_on

    def may_go_on(self):
        """Whether nothing has happened that the listeners should hear of before the next call."""
        return self.goes_on() and not (
            self.calls >= MOST_CALLS or self.oddities.is_odd or self.clock.mode != "TRAIN" or self.settings.was_edited
        )

    def called(self):
        """The model is about to run with gradients. As `Clock.model_called`."""
        if not self.may_go_on() or (not self.steps_left if self.has_updated else self.passes >= self.clock.most_passes):
            self.stop()
            return False
        self.count_call()
        return True

    def count_call(self):
        """As `called`, for an adapter that has made its checks."""
        clock, sink = self.clock, self.sink
        self.layer_counts.clear()
        if not self.passes_owed:
            self.session.has_new_loss = False
        if self.has_updated:
            step, train_step = self.counters["GLOBAL"] + 1, self.counters["train_step"]
            if self.note_end is None:
                sink.end_step(step - 1, self.counters)
            else:
                self.note_end((step - 1, self.counters))
            clock.counters = self.counters = self.counters.copy()
            sink.step = self.counters["GLOBAL"] = step
            mode_step = self.counters["TRAIN"] = self.counters["TRAIN"] + 1
            self.recorder.move_to(step, "TRAIN", mode_step, train_step)
            clock.train_step, clock._calls_before = train_step, self.calls
            if self.passes:
                clock.passes, clock._passes_before = 0, self.passes
            self.round.has_updated, self.turn.updates = False, 0
            self.has_updated, self.calls, self.passes = False, 0, 0
            self.steps_left, self.steps_taken = self.steps_left - 1, self.steps_taken + 1
        self.calls, self.passes_owed = self.calls + 1, self.passes_owed + 1
        clock._calls, clock._calls_awaiting_pass = self.calls, self.passes_owed

    def loss_computed(self, str prefix, double loss, microseconds):
        """Records the last call's first loss, as `Session.record_layer` does.

        Args:
            prefix: Such as `mse_loss_output`.
            loss: From `Lender.number`.
            microseconds: Its time since 1970.
        """
        if (request := self.requests.get(prefix)) is None:
            request = self.requests[prefix] = self.plan.request(f"{prefix}_0", "output")
        self.layer_counts[prefix] = 1
        self.recorder.record(request, float32(loss), microseconds)

    def passed(self):
        """As `Clock.backward_ended`."""
        if not self.goes_on() or self.has_updated:
            return False
        self.passes, self.passes_owed = self.passes + 1, 0
        self.clock.passes, self.clock._calls_awaiting_pass = self.passes, 0
        return True

    def updated(self):
        """The optimizer is about to update. As `Clock.update_began` and `Clock.update_ended`."""
        if not self.goes_on() or self.has_updated:
            return False
        clock = self.clock
        clock.counters = self.counters = self.counters.copy()  # the writer may hold the old one
        self.counters["train_step"] += 1
        self.has_updated = self.round.has_updated = True
        self.turn.updates = 1
        if self.passes_owed:
            clock._calls_awaiting_pass = self.passes_owed = 0
        return True
