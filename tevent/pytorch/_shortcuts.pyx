"""Notes the events of a `Routine` in a list, and reports them to it some dozens at a time.

PyTorch's operators push all other code out of the caches. Fetching that which moves the clock and
makes a row takes 2% of a step of a millisecond, so it is done once for many steps.
"""

cimport cython
from cpython.object cimport PyObject_Call
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from tevent._session.stopwatch cimport Stopwatch, now

import time
import weakref

import torch

from tevent.pytorch._terms import is_multiple, mark

cdef object is_grad_enabled = torch.is_grad_enabled, backward_pass = torch._C._current_graph_task_id
cdef dict compiler = vars(torch.compiler)

cdef enum Kind:
    CALL, LOSS, PASS, RATE, UPDATE

ctypedef struct Event:
    Kind kind
    int group
    double number
    int64_t time

cdef enum:
    MOST_GROUPS = 32
    MOST_EVENTS = 512  # before a step begins
    ROOM = 2 * MOST_EVENTS
    LONGEST_DELAY = 100_000_000  # nanoseconds


@cython.final
cdef class BackwardRunner:
    """Stands in for the function behind `backward` and `autograd.grad`."""

    cdef object run, tell
    cdef public Shortcuts shortcuts
    cdef dict __dict__

    def __init__(self, run, tell):
        self.run, self.tell = run, tell

    def __call__(self, *args, **kwargs):
        if kwargs.get("accumulate_grad") and not (self.shortcuts is not None and self.shortcuts.passed(args[0])):
            self.tell(args[0])
        return PyObject_Call(self.run, args, kwargs)  # which copies neither


@cython.final
cdef class Shortcuts:
    """Expects a call of the model, one loss and a backward pass, once or more, and then an update.
    Anything else goes the usual way, which begins with `catch_up`, as each flush does too.

    It is the model's `_compiled_call_impl`, which hears of calls at a fraction of the cost of a
    hook. If it refuses one it stops the routine, which puts the hooks back in time for that call.

    Args:
        session: The hook's session, whose routine has just begun.
        model: The model.
        validation: The hook's `Validation`.
        watch: The `OptimizerWatch` of the only optimizer.
        rates: The request for the learning rate of each of its groups.
        loss: The loss's prefix.
        loss_computed: Takes a loss that must go the usual way.
        update_begins: Likewise the arguments of an optimizer's hook.
    """

    cdef object session, routine, settings, recorder, number_of, model, validation, watch, optimizer
    cdef object loss_computed, update_begins
    cdef object tensor  # the last loss, until its backward pass
    cdef bint is_training
    cdef Stopwatch stopwatch
    cdef list rates
    cdef str loss
    cdef Kind last
    cdef bint is_on
    cdef bint must_check  # whether other code has had the session since the last look at it
    cdef double highest_loss
    cdef Py_ssize_t steps_left, count, reported, passes
    cdef double most_passes
    cdef long reporter  # the thread that is catching up, or 0
    cdef Event events[ROOM]

    def __init__(self, session, model, validation, watch, list rates, str loss, loss_computed, update_begins):
        self.session, self.routine, self.stopwatch = session, session.routine, session.stopwatch
        self.settings, self.recorder = session.planner.snapshot, session.sink.recorder
        self.number_of, self.model = session.sink.lender.number, weakref.ref(model)
        self.validation, self.watch, self.optimizer, self.rates = validation, watch, watch.optimizer, rates
        self.loss, self.loss_computed, self.update_begins = loss, loss_computed, update_begins
        self.last, self.steps_left, self.is_on = CALL, self.routine.steps_left, len(rates) <= MOST_GROUPS
        self.highest_loss = session.budget.oddities.highest_usual(f"{loss}_0")
        self.most_passes = session.clock.most_passes
        self.is_training, self.stopwatch.catch_up = model.training, self.catch_up

    def __reduce__(self):
        return type(None), ()

    @property
    def awaits_loss(self):
        return self.last == CALL and self.is_on

    cdef inline void note(self, Kind kind, double number, int group, int64_t began) noexcept:
        self.events[self.count] = Event(kind, group, number, began)
        self.count, self.last = self.count + 1, kind

    def __call__(self, *args, **kwargs):
        cdef int64_t began = now()
        model = self.model()
        if self.must_check or self.count >= MOST_EVENTS or self.count and began - self.events[0].time > LONGEST_DELAY:
            began = self.check()
        if (
            self.is_on
            and (self.passes < self.most_passes if self.last == PASS else self.last == UPDATE and self.steps_left > 0)
            and is_grad_enabled()
            and model.training == self.is_training
            and not (self.settings.was_edited or compiler.get("_is_compiling_flag"))
        ):
            self.steps_left -= self.last == UPDATE
            self.note(CALL, 0, 0, began)
            self.stopwatch.nanoseconds += now() - began
        else:
            self.session.guarded(self.routine.stop)()
        return PyObject_Call(model._call_impl, args, kwargs)

    cdef int64_t check(self) except -1:
        """Catches up, and returns the time."""
        if not self.session.guarded(self.routine.may_go_on)() or self.watch.is_updating:
            self.is_on = False
        self.must_check = False
        return now()

    def computed(self, loss):
        """Call it only if `awaits_loss`. Returns the loss."""
        cdef int64_t began = now()
        number = self.number_of(loss)
        if number is not None and -INFINITY < <double>number < self.highest_loss and loss.requires_grad:
            self.note(LOSS, number, 0, began)
            self.tensor = loss
            self.stopwatch.nanoseconds += now() - began
        else:
            self.loss_computed(loss)
        return loss

    cdef bint passed(self, tensors) except -1:
        if self.last != LOSS or not self.is_on or len(tensors) != 1 or backward_pass() != -1:
            return False
        if not (tensors[0] is self.tensor or self.tensor is not None and is_multiple(tensors[0], self.tensor)):
            return False
        self.tensor, self.passes = None, self.passes + 1
        self.note(PASS, 0, 0, self.events[self.count - 1].time if self.count else now())
        return True

    cdef bint read_rates(self, groups, double *rates) except -1:
        cdef int index
        if len(groups) != len(self.rates):
            return False
        for index in range(len(groups)):
            if type(rate := groups[index].get("lr")) is not float:
                return False
            rates[index] = rate
        return True

    def updates(self, optimizer, tuple args, dict kwargs):
        """The optimizer's hook."""
        cdef int64_t began = self.check() if self.must_check else now()
        cdef double rates[MOST_GROUPS]
        cdef int index
        if self.last == PASS and self.is_on and self.optimizer() is optimizer and len(args) == 1 and not kwargs:
            if self.read_rates(optimizer.param_groups, rates):
                for index in range(len(self.rates)):
                    self.note(RATE, rates[index], index, began)
                self.note(UPDATE, 0, 0, began)
                self.passes = 0
                self.stopwatch.nanoseconds += now() - began
                return
        self.session.guarded(self.routine.stop)()
        self.update_begins(optimizer, args, kwargs)

    def give_way(self):
        """From now on all goes the usual way."""
        self.is_on, self.stopwatch.catch_up, self.tensor = False, None, None

    def catch_up(self):
        """Any thread may call it. Events that are noted meanwhile are reported too."""
        cdef Event event
        cdef long thread = PyThread_get_thread_ident()
        self.must_check = True
        if self.reporter == thread or not self.count:
            return
        while self.reporter:
            time.sleep(0)
        self.reporter = thread
        cdef int64_t since_1970 = time.time_ns() - now()
        try:
            while self.reported < self.count:
                event, self.reported = self.events[self.reported], self.reported + 1
                microseconds = (since_1970 + event.time) // 1000
                if event.kind == CALL:
                    self.routine.count_call()
                    self.validation.losses_without_call = None
                elif event.kind == LOSS:
                    self.routine.loss_computed(self.loss, event.number, microseconds)
                elif event.kind == PASS:
                    self.routine.passed()
                    self.validation.losses_without_call = set()
                elif event.kind == RATE:
                    self.recorder.record(self.rates[event.group], event.number, microseconds)
                else:
                    self.routine.updated()
            self.count = self.reported = 0
            if (tensor := self.tensor) is not None:
                mark(tensor)
            self.highest_loss = self.session.budget.oddities.highest_usual(f"{self.loss}_0")
        finally:
            self.reporter = 0
