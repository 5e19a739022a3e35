"""What runs at every step of `tevent.watch`, however thinned. It is compiled, and touches little
code, since PyTorch's operators push all else out of the caches between two of its calls."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

import weakref

import torch

cdef object Tensor = torch.Tensor, is_grad_enabled = torch.is_grad_enabled
cdef object backward_pass = torch._C._current_graph_task_id, is_tracing = torch._C._is_tracing
cdef dict compiler = vars(torch.compiler)

observers = []
cdef list all_observers = observers
cdef dict inner_losses = {}  # by the thread, while it computes a loss: those that that one computes
cdef dict last_prefixes = {}  # by a function's own prefix: the one that its last result was given


cdef inline bint is_converting() except -1:
    """Whether tensors may be stand-ins, as under `torch.export`."""
    return compiler.get("_is_compiling_flag") or is_tracing()


cpdef bint is_number(value) except -1:
    """A loss for each example is seldom the one that is trained on, and may be large."""
    return isinstance(value, Tensor) and not value.ndim and value.is_floating_point()


def compute(str prefix, identify, function, tuple args, dict kwargs):
    """Calls a loss. Of losses that call each other, the outermost one that gives a number counts.

    `identify(prefix, args)` gives the prefix to report, and the loss's module or None.
    """
    thread = PyThread_get_thread_ident()
    outer = inner_losses.get(thread)
    losses = inner_losses[thread] = []
    try:
        result = function(*args, **kwargs)
    finally:
        if outer is None:
            del inner_losses[thread]
        else:
            inner_losses[thread] = outer
    if outer is None and len(all_observers) == 1:
        shortcuts = all_observers[0].shortcuts
        if shortcuts is not None and (<Shortcuts>shortcuts).loss_computed(prefix, result):
            return result
    if is_converting():
        return result
    if is_number(result):
        last_prefixes[prefix], module = identify(prefix, args)
        losses = [(last_prefixes[prefix], result, module, args)]
    if outer is not None:
        outer += losses
        return result
    for found in losses:
        for observer in all_observers:
            observer.loss_computed(found)
    return result


@cython.final
cdef class BackwardRunner:
    """Stands in for the function behind `backward` and `autograd.grad`."""

    cdef object run
    cdef dict __dict__

    def __init__(self, run):
        self.run = run

    def __call__(self, *args, **kwargs):
        if kwargs.get("accumulate_grad") and backward_pass() == -1:
            for observer in all_observers:
                if (routine := observer.routine) is None or not routine.passed():
                    observer.backward_begins(args[0])
        return self.run(*args, **kwargs)


@cython.final
cdef class Shortcuts:
    """Reports a model's calls, its losses and its optimizer's updates to a `Routine`.

    As a model's `_compiled_call_impl`, it hears of calls at a fraction of the cost of a hook. When
    the routine refuses one it stops that, which puts the hooks back in time for the same call.
    """

    cdef object session, routine, stopwatch, recorder, lender, model, validation, watch, optimizer, record_rates
    cdef list rates
    cdef set no_losses

    def __init__(self, session, model, validation, watch, list rates, record_rates):
        self.session, self.routine, self.stopwatch = session, session.routine, session.stopwatch
        self.recorder, self.lender, self.model = session.sink.recorder, session.sink.lender, weakref.ref(model)
        self.validation, self.watch, self.optimizer = validation, watch, watch.optimizer
        self.rates, self.record_rates, self.no_losses = rates, record_rates, set()

    def __reduce__(self):
        return type(None), ()

    def __call__(self, *args, **kwargs):
        if backward_pass() == -1:
            self.stopwatch.start()
            try:
                if is_grad_enabled() and not is_converting() and self.routine.called():
                    self.validation.losses_without_call = None
                else:
                    self.routine.stop()
            except Exception as error:
                self.session.report_fault(error)
            finally:
                self.stopwatch.stop()
        return self.model()._call_impl(*args, **kwargs)

    cdef bint loss_computed(self, str prefix, loss) except -1:
        self.stopwatch.start()
        try:
            return (
                (name := last_prefixes.get(prefix)) is not None
                and (number := self.lender.number(loss)) is not None
                and loss.requires_grad
                and backward_pass() == -1
                and self.routine.loss_computed(name, number)
            )
        except Exception as error:
            return self.session.report_fault(error)
        finally:
            self.stopwatch.stop()

    def updates(self, optimizer):
        """Returns False if the update must go the usual way."""
        if self.optimizer() is not optimizer or self.watch.is_updating or backward_pass() != -1:
            return False
        self.stopwatch.start()
        try:
            if not self.routine.updated():
                return False
            self.validation.losses_without_call = self.no_losses
            rates = [group.get("lr") for group in optimizer.param_groups]
            if len(rates) == len(self.rates) and all([type(rate) is float for rate in rates]):
                for index in range(len(rates)):
                    self.recorder.record(self.rates[index], rates[index])
            else:
                self.record_rates(self.watch)
        except Exception as error:
            self.session.report_fault(error)
        finally:
            self.stopwatch.stop()
        return True
