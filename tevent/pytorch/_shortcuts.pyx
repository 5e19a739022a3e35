"""What runs at every step of `tevent.watch`, however thinned. It is compiled since PyTorch's
operators push the interpreter out of the caches, where each Python call costs microseconds."""

cimport cython

import threading

import torch

cdef object Tensor = torch.Tensor, is_grad_enabled = torch.is_grad_enabled
cdef object backward_pass = torch._C._current_graph_task_id, is_tracing = torch._C._is_tracing


class Scope(threading.local):
    inner = None
    """While a loss is being computed: those that it has computed in turn."""


cdef object scope = Scope()
observers = []
cdef list all_observers = observers


cpdef bint is_number(value) except -1:
    """A loss for each example is seldom the one that is trained on, and may be large."""
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


cpdef report(list losses):
    if (outer := scope.inner) is not None:
        outer += losses
    elif not is_tracing():
        for found in losses:
            for observer in all_observers:
                if (shortcuts := observer.shortcuts) is None or not (<Shortcuts>shortcuts).loss_computed(found):
                    observer.loss_computed(found)


def compute(str prefix, module, function, tuple args, dict kwargs):
    """Calls a loss. Of losses that call each other, the outermost one that gives a number counts."""
    outer, scope.inner = scope.inner, (losses := [])
    try:
        result = function(*args, **kwargs)
    finally:
        scope.inner = outer
    is_known = losses and losses[0][1] is result
    report([(prefix, result, module, args)] if is_known or is_number(result) else losses)
    return result


def run_backward(run, tensors, *args, **kwargs):
    if kwargs.get("accumulate_grad") and backward_pass() == -1:
        for observer in all_observers:
            if (routine := observer.routine) is None or not routine.passed():
                observer.backward_begins(tensors)
    return run(tensors, *args, **kwargs)


@cython.final
cdef class Shortcuts:
    """Reports a model's calls, its losses and its optimizer's updates to a `Routine`. Each method
    returns False for an event that must go the usual way."""

    cdef object session, routine, stopwatch, validation, watch, record_rates
    cdef list rates

    def __init__(self, session, validation, watch, list rates, record_rates):
        self.session, self.routine, self.stopwatch = session, session.routine, session.stopwatch
        self.validation, self.watch, self.rates, self.record_rates = validation, watch, rates, record_rates

    def called(self):
        if not is_grad_enabled() or backward_pass() != -1 or is_tracing():
            return False
        self.stopwatch.start()
        try:
            self.validation.losses_without_call = None
            return self.routine.called()
        except Exception as error:
            return self.session.report_fault(error)
        finally:
            self.stopwatch.stop()

    cdef bint loss_computed(self, tuple found) except -1:
        if not found[1].requires_grad or backward_pass() != -1:
            return False
        self.stopwatch.start()
        try:
            return self.routine.loss_computed(found[0], found[1])
        except Exception as error:
            return self.session.report_fault(error)
        finally:
            self.stopwatch.stop()

    def updates(self, optimizer):
        if self.watch.optimizer() is not optimizer or self.watch.is_updating or backward_pass() != -1:
            return False
        self.stopwatch.start()
        try:
            if (recorder := self.session.sink.recorder) is None or not self.routine.updated():
                return False
            self.validation.losses_without_call = set()
            rates = [group.get("lr") for group in optimizer.param_groups]
            if len(rates) == len(self.rates) and all([type(rate) is float for rate in rates]):
                for index in range(len(rates)):
                    recorder.record(self.rates[index], rates[index])
            else:
                self.record_rates(self.watch)
        except Exception as error:
            self.session.report_fault(error)
        finally:
            self.stopwatch.stop()
        return True
