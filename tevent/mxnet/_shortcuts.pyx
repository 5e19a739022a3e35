"""What runs at every step of a `Routine`. It is compiled, and touches little code, since Gluon's
own Python pushes all else out of the caches between two of its calls.

Each function here stands before the usual one, `otherwise`, and leaves all that is unusual to it.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport int64_t

from tevent._session.stopwatch cimport now

import ctypes
import weakref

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


@cython.final
cdef class Shortcuts:
    """They apply until the routine stops, or until others are made or `deactivate` is called.

    `taps` are those that the model's call can do without. `losses` gives, by its id, each known loss
    block with its prefix and request, and `rate` is the request for the Trainer's learning rate.
    """

    cdef object __weakref__
    cdef object session, routine, oddities, sink, recorder, readings, lock, add_seconds
    cdef object blocks, calls, gradients, model, trainer, rate, report_result, turn
    cdef dict losses, layer_counts, spares
    cdef list taps
    cdef unsigned long thread
    cdef bint is_in_model, has_loss, awaits_pass

    def __init__(self, session, blocks, gradients, model, taps, dict losses, trainer, rate):
        global active
        self.session, self.routine = session, session.routine
        self.oddities, self.layer_counts = session.budget.oddities, session.layer_counts
        sink = self.sink = session.sink
        self.recorder, self.readings, self.lock = sink.recorder, sink.readings, sink.lock
        self.blocks, self.calls, self.gradients = blocks, blocks.calls, gradients
        self.model, self.losses, self.trainer, self.rate = model, losses, trainer, rate
        self.report_result = None if blocks.losses.has_layer else blocks.report_result
        self.taps = [(tap.attributes, tap.name, tap, tap.method) for tap in taps]
        self.add_seconds, self.thread = session.stopwatch.add, PyThread_get_thread_ident()
        self.spares, self.turn = {}, session.clock.optimizers[0]
        active = weakref.ref(self)

    cdef int catch_up(self, bint waits) except -1:
        with self.lock:
            if self.readings and (failed := deliver(self.readings, self.recorder, self.sink.skip, waits, self.add_seconds)):
                self.sink.report_failed(failed)
        return 0

    cdef bint call_begins(self) except -1:
        if self.readings and self.turn.updates:  # the step is about to end
            self.catch_up(True)
        if not self.routine.called():
            return False
        self.blocks.awaits_backward = self.awaits_pass = True
        self.has_loss = False
        return True

    cdef bint loss_computed(self, tuple known, result) except -1:
        prefix, request = known
        if not (self.awaits_pass and self.routine.is_on and isinstance(result, Array) and is_recording()):
            return False
        if prefix in self.layer_counts:
            return False
        if (reading := self.spares.get(prefix)) is None or not reading.copy_again(result):
            if (reading := queue([request], [result], copies=True)) is None:
                return False
            self.spares[prefix] = reading
        self.readings.append(reading)
        self.layer_counts[prefix], self.has_loss = 1, True
        return True

    cdef bint passes(self) except -1:
        self.catch_up(False)
        if self.oddities.has_nonfinite_loss or not self.routine.passed():
            return False
        self.blocks.awaits_backward = self.awaits_pass = False
        self.gradients.pass_count += 1
        return True

    cdef bint updated(self) except -1:
        self.awaits_pass = False
        if not self.routine.updated():
            return False
        self.gradients.passes_at_update[id(self.trainer)] = self.gradients.pass_count
        self.recorder.record(self.rate, float(self.trainer._optimizer.learning_rate))
        return True

    cdef bint take(self, int event, known=None, result=None) except -1:
        """As `Session.guarded`. Returns whether the event needs nothing more."""
        cdef int64_t began = now()
        try:
            if event == CALL:
                return self.call_begins()
            if event == LOSS:
                return self.loss_computed(known, result)
            return self.passes() if event == PASS else self.updated()
        except Exception as error:
            self.session.report_fault(error)
            return True
        finally:
            self.add_seconds((now() - began) / 1e9)


cdef enum:
    CALL, LOSS, PASS, UPDATE


def deactivate():
    global active
    active = None


cdef Shortcuts current():
    cdef Shortcuts own = None if active is None else active()
    if own is None or own.thread != PyThread_get_thread_ident():
        return None
    return own if own.routine.is_on and own.sink.recorder is own.recorder else None


def call_block(block, otherwise, forward, *args):
    cdef Shortcuts own = current()
    cdef dict attributes
    is_usual = own is not None and block is own.model and not own.is_in_model and args and isinstance(args[0], Array)
    if not (is_usual and is_recording() and own.take(CALL)):
        return otherwise(block, forward, *args)
    own.calls.is_inside = own.is_in_model = True
    for attributes, name, tap, method in own.taps:
        if attributes.get(name) is tap:
            attributes[name] = method
    try:
        result = forward(*args)
    finally:
        own.calls.is_inside = own.is_in_model = False
        is_closed = not own.routine.is_on and own.session.clock.is_stopped
        for attributes, name, tap, method in own.taps:
            if attributes.get(name) is method:
                attributes[name] = tap
                if is_closed:
                    tap.remove()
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
        if not own.take(LOSS, known[1], result):
            own.blocks.losses.loss_returned(args[0], result)
        return result

    return call


def before_backward(function, otherwise):
    def call(*args):
        cdef Shortcuts own = current()
        is_taken = own is not None and own.has_loss and own.awaits_pass and not args[3] and own.take(PASS)
        return (function if is_taken else otherwise)(*args)

    return call


def before_step(function, otherwise):
    def call(trainer, *args, **kwargs):
        cdef Shortcuts own = current()
        return (function if own is not None and trainer is own.trainer else otherwise)(trainer, *args, **kwargs)

    return call


def before_update(function, otherwise):
    def call(trainer, *args, **kwargs):
        cdef Shortcuts own = current()
        if own is None or trainer is not own.trainer:
            return otherwise(trainer, *args, **kwargs)
        result = function(trainer, *args, **kwargs)
        if not own.take(UPDATE):
            own.gradients.handlers["updated"](trainer)
        return result

    return call
