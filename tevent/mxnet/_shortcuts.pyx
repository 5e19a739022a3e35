"""What runs at every step of a `Routine`. It is compiled, and touches little code, since Gluon's
own Python pushes all else out of the caches between two of its calls.

Each function here stands before the usual one, `otherwise`, and leaves all that is unusual to it.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdint cimport int64_t

from tevent._session.stopwatch cimport Stopwatch, now

import ctypes
import weakref
from collections import deque
from time import time_ns

from mxnet.base import _LIB
from mxnet.ndarray import NDArray

from tevent.mxnet._engine import deliver, queue

cdef extern from "<stdbool.h>":
    ctypedef bint c_bool "bool"

ctypedef int (*ask_bool)(c_bool *) noexcept nogil
cdef ask_bool ask_recording = <ask_bool><size_t>ctypes.cast(_LIB.MXAutogradIsRecording, ctypes.c_void_p).value
cdef object Array = NDArray, active = None


cdef bint is_recording() noexcept:
    cdef c_bool answer = False
    ask_recording(&answer)
    return answer


cdef size_t address(name):
    return ctypes.cast(_LIB[name], ctypes.c_void_p).value


ctypedef int (*derive)(size_t, size_t *) noexcept
ctypedef int (*pick)(size_t, unsigned, size_t *) noexcept
ctypedef int (*ask_names)(size_t, unsigned *, const char ***) noexcept
ctypedef int (*ask_attribute)(size_t, const char *, const char **, int *) noexcept
ctypedef int (*release)(size_t) noexcept
cdef derive symbol_of = <derive>address("MXAutogradGetSymbol"), children_of = <derive>address("MXSymbolGetChildren")
cdef pick output_of = <pick>address("MXSymbolGetOutput")
cdef ask_names names_of = <ask_names>address("MXSymbolListOutputs")
cdef ask_attribute attribute_of = <ask_attribute>address("MXSymbolGetAttr")
cdef release free_symbol = <release>address("MXSymbolFree")

cdef int MOST_NODES = 1024
cdef frozenset SUMMING = frozenset(
    b"broadcast_add elemwise_add add_n mean sum _mul_scalar _div_scalar _copyto Cast "
    b"_npi_add _npi_mean _np_sum _npi_multiply_scalar _npi_true_divide_scalar".split()
)


cdef list output_names(size_t symbol):
    cdef unsigned count = 0
    cdef const char **names = NULL
    names_of(symbol, &count, &names)
    return [<bytes>names[index] for index in range(count)]


cpdef bytes node_of(size_t array):
    """The name that autograd's graph has for the array of that handle, if any. No other has it."""
    cdef size_t symbol = 0
    if symbol_of(array, &symbol):
        return None
    try:
        return output_names(symbol)[0]
    finally:
        free_symbol(symbol)


cpdef bint is_sum_of(size_t head, set known) except -1:
    """Whether the array of that handle is a weighted sum of those that have these names."""
    cdef size_t symbol = 0, node = 0, children = 0
    cdef const char *operation = NULL
    cdef int is_found = 0
    if not known or symbol_of(head, &symbol):
        return False
    cdef list symbols = [symbol], waiting = [symbol]
    try:
        while waiting:
            symbol = waiting.pop()
            for index, name in enumerate(output_names(symbol)):
                if name in known:
                    continue
                if len(symbols) > MOST_NODES or output_of(symbol, index, &node):
                    return False
                symbols.append(node)
                if attribute_of(node, b"op_name", &operation, &is_found) or not is_found:
                    return False
                if <bytes>operation not in SUMMING or children_of(node, &children):
                    return False
                symbols.append(children)
                waiting.append(children)
        return True
    finally:
        for symbol in symbols:
            free_symbol(symbol)


cdef enum Kind:
    CALL, LOSS, PASS, UPDATE

cdef int MOST_EVENTS = 64
cdef int64_t LONGEST_DELAY = 100_000_000


@cython.final
cdef class Shortcuts:
    """Expects a call of the model, one loss and a backward pass, once or more, and then an update.
    It only notes those. Every guarded callback and each flush begins with `catch_up`.

    `tap` is the model's own, and keeps what its call can do without. `losses` gives, by its id, each
    known loss block with its prefix, its request and some spare readings. `rate` is the request for
    the Trainer's learning rate.
    """

    cdef object session, routine, settings, sink, recorder, blocks, calls, gradients
    cdef set marks
    cdef object tap, trainer, rate, turn, events, pending, report_result
    cdef Stopwatch stopwatch
    cdef dict losses, highest_losses
    cdef unsigned long thread
    cdef size_t model_id, trainer_id
    cdef int64_t first_time
    cdef Py_ssize_t steps_left, count
    cdef double highest_loss
    cdef Kind last
    cdef bint is_on, has_updated, has_readings, is_in_model, is_reporting
    cdef bint must_check  # whether other code has had the session since the last look at it

    def __init__(self, session, blocks, gradients, model, tap, dict losses, trainer, rate):
        global active
        self.session, self.routine, self.stopwatch = session, session.routine, session.stopwatch
        self.settings, self.sink, self.recorder = session.planner.snapshot, session.sink, session.sink.recorder
        self.blocks, self.calls, self.gradients, self.marks = blocks, blocks.calls, gradients, blocks.losses.marks
        self.model_id, self.tap, self.trainer_id, self.trainer = id(model), weakref.ref(tap), id(trainer), weakref.ref(trainer)
        self.losses, self.rate, self.turn, self.events = losses, rate, session.clock.optimizers[0], deque()
        self.thread, self.must_check = PyThread_get_thread_ident(), True
        self.stopwatch.catch_up, active = self.catch_up, self

    cdef int note(self, Kind kind, int64_t began, subject) except -1:
        if not self.count:
            self.first_time = began
        self.last, self.count = kind, self.count + 1
        self.events.append((kind, began, subject))
        self.stopwatch.nanoseconds += now() - began
        return 0

    def check(self):
        self.is_on = False
        if self.turn.updates:  # the step is about to end, and no listener will hear of that
            self.sink.catch_up()
        self.has_readings = bool(self.sink.readings)
        oddities, losses = self.session.budget.oddities, self.losses.values()
        self.highest_losses = {prefix: oddities.highest_usual(f"{prefix}_0") for _, prefix, _, _ in losses}
        self.report_result = None if self.blocks.losses.has_layer else self.blocks.report_result
        self.has_updated, self.steps_left = self.turn.updates, self.routine.steps_left
        self.is_on, self.must_check = self.routine.may_go_on() and self.trainer() is not None, False

    cdef bint is_loss_usual(self, bint waits) except -1:
        """Whether the last loss gives the budget no cause to act, as far as is known."""
        if self.pending is not None and (mean := self.pending.mean(waits)) is not None:
            self.pending = None
            return -INFINITY < <double>mean < self.highest_loss
        return True

    cdef bint call_begins(self) except -1:
        if not self.is_loss_usual(True):
            return False
        is_full = self.count >= MOST_EVENTS or (self.count and now() - self.first_time > LONGEST_DELAY)
        if self.must_check or self.has_readings or is_full:
            self.session.guarded(self.check)()
        cdef int64_t began = now()
        if not self.is_on or (self.has_updated and self.steps_left <= 0) or self.settings.was_edited or not is_recording():
            return False
        if self.has_updated:
            self.marks.clear()
        self.steps_left, self.has_updated = self.steps_left - self.has_updated, False
        self.note(CALL, began, None)
        return True

    cdef bint loss_computed(self, tuple known, result) except -1:
        cdef int64_t began = now()
        if self.must_check or self.last != CALL or not (isinstance(result, Array) and is_recording()):
            return False
        _, prefix, request, spares = known
        if spares and spares[0].copy_again([result]):
            reading = spares.popleft()
        elif (reading := queue([request], [result], copies=True)) is None:
            return False
        spares.append(reading)
        self.marks.add(node_of(result.handle.value))
        self.pending, self.highest_loss = reading, self.highest_losses[prefix]
        self.note(LOSS, began, (prefix, reading))
        return True

    cdef bint passes(self, heads) except -1:
        cdef int64_t began = now()
        if self.must_check or self.last != LOSS or not self.is_loss_usual(False):
            return False
        if len(heads) != 1 or not is_sum_of(heads[0], self.marks):
            return False
        self.note(PASS, began, None)
        return True

    cdef bint updated(self, trainer) except -1:
        if self.must_check:
            self.session.guarded(self.check)()
        cdef int64_t began = now()
        if self.has_updated or not self.is_on:
            return False
        self.has_updated = True
        self.note(UPDATE, began, float(trainer._optimizer.learning_rate))
        return True

    def catch_up(self):
        """Any thread may call it, since it waits for no operator: each call has done that."""
        self.must_check = True
        if not self.count:
            return
        with self.sink.lock:
            if self.is_reporting:
                return
            self.is_reporting, since_1970 = True, time_ns() - now()
            try:
                while self.events:
                    kind, time, subject = self.events.popleft()
                    self.report(kind, (since_1970 + time) // 1000, subject)
                self.count = 0
            finally:
                self.is_reporting = False

    cdef int report(self, Kind kind, microseconds, subject) except -1:
        if kind == CALL:
            deliver(self.sink.readings, self.recorder, self.sink.skip, False, self.stopwatch.add)
            self.routine.count_call()
            self.blocks.awaits_backward = True
        elif kind == LOSS:
            self.session.layer_counts[subject[0]] = 1
            self.sink.readings.append(subject[1])
        elif kind == PASS:
            self.routine.passed()
            self.blocks.awaits_backward = False
            self.gradients.pass_count += 1
        else:
            self.routine.updated()
            self.gradients.passes_at_update[self.trainer_id] = self.gradients.pass_count
            self.recorder.record(self.rate, subject, microseconds)
        return 0


def deactivate():
    """Nothing more is noted."""
    global active
    active = None


cdef inline Shortcuts current():
    return active if active is not None and (<Shortcuts>active).thread == PyThread_get_thread_ident() else None


def call_block(block, otherwise, forward, *args):
    cdef Shortcuts own = current()
    cdef dict attributes
    is_usual = own is not None and <size_t><void *>block == own.model_id and not own.is_in_model
    if not (is_usual and args and isinstance(args[0], Array) and (own_tap := own.tap()) and own.call_begins()):
        return otherwise(block, forward, *args)
    cdef list taps = own_tap.kept
    own.calls.is_inside = own.is_in_model = True
    for attributes, name, tap, method in taps:
        if attributes.get(name) is tap:
            attributes[name] = method
    try:
        result = forward(*args)
    finally:
        own.calls.is_inside = own.is_in_model = False
        for attributes, name, tap, method in taps:
            if attributes.get(name) is method:
                attributes[name] = tap
                if active is not own:  # the hook may have closed
                    tap.restore()
    if own.report_result is not None:
        own.report_result(block, args, result)
    return result


def before_loss(scope, function, otherwise):
    def call(*args, **kwargs):
        cdef Shortcuts own = current()
        if own is None or not args or (known := own.losses.get(id(args[0]))) is None or scope.is_in_loss:
            return otherwise(*args, **kwargs)
        scope.is_in_loss = True
        try:
            result = function(*args, **kwargs)
        finally:
            scope.is_in_loss = False
        if not (active is own and own.loss_computed(known, result)):
            own.blocks.losses.loss_returned(args[0], result)
        return result

    return call


def before_backward(function, otherwise):
    def call(*args):
        cdef Shortcuts own = current()
        return (function if own is not None and not args[3] and own.passes(args[1]) else otherwise)(*args)

    return call


def before_step(function, otherwise):
    def call(trainer, *args, **kwargs):
        cdef Shortcuts own = current()
        return (function if own is not None and trainer is own.trainer() else otherwise)(trainer, *args, **kwargs)

    return call


def before_update(function, otherwise):
    def call(trainer, *args, **kwargs):
        cdef Shortcuts own = current()
        if own is None or trainer is not own.trainer():
            return otherwise(trainer, *args, **kwargs)
        result = function(trainer, *args, **kwargs)
        if not (active is own and own.updated(trainer)):
            own.gradients.handlers["updated"](trainer)
        return result

    return call
